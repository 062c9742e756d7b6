"""Draws 256×256 tables as an SVG, with no plotting library."""

import base64
import html
import struct
import zlib

import torch
import torch.nn.functional as F
from torch import Tensor

_LOW_TO_HIGH = [(40, 20, 90), (50, 100, 150), (40, 165, 135), (150, 210, 70), (255, 230, 40)]
_PANEL_WIDTH = 330


def heat_map_svg(title: str, panels: dict[str, Tensor]) -> str:
    """One panel for each table, coloured on a log scale. Cells that are NaN stay white."""
    width = _PANEL_WIDTH * len(panels)
    drawn = "".join(
        f'<g transform="translate({index * _PANEL_WIDTH + 55} 60)">{_panel(label, table)}</g>\n'
        for index, (label, table) in enumerate(panels.items())
    )
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="400" viewBox="0 0 {width} 400" '
        'font-family="sans-serif" font-size="12" text-anchor="middle">\n'
        f'<rect width="{width}" height="400" fill="white"/>\n'
        f'<text x="{width // 2}" y="24" font-size="15">{html.escape(title)}</text>\n{drawn}</svg>\n'
    )


def _panel(label: str, table: Tensor) -> str:
    logs = table.log10()
    finite = logs[logs.isfinite()]
    low, high = (finite.min().item(), finite.max().item()) if len(finite) else (0.0, 0.0)
    shades = ((logs - low) / max(high - low, 1e-9)).clamp(0, 1)
    return (
        f'<text x="128" y="-8">{html.escape(label)}</text>'
        f"{_image(shades.flip(0), top=0, height=256)}"
        '<rect x="-3" y="-3" width="262" height="262" fill="none" stroke="gray"/>'
        '<text x="-14" y="256">0</text><text x="-17" y="10">255</text>'
        '<text transform="translate(-14 128) rotate(-90)">first moment code</text>'
        '<text x="4" y="272">0</text><text x="246" y="272">255</text><text x="128" y="272">second moment code</text>'
        f"{_image(torch.linspace(0, 1, 256)[None], top=290, height=12)}"
        f'<text y="318" text-anchor="start">{10**low:.2g}</text><text x="128" y="318">log scale</text>'
        f'<text x="256" y="318" text-anchor="end">{10**high:.2g}</text>'
    )


def _image(shades: Tensor, top: int, height: int) -> str:
    stops = torch.tensor(_LOW_TO_HIGH, dtype=torch.float32).T[None]
    palette = F.interpolate(stops, size=255, mode="linear", align_corners=True)[0].T.round().int()
    # Colour 255 is white. Each row of a PNG begins with its filter, 0 for none.
    rows = F.pad((shades * 254).round().nan_to_num(255).int(), (1, 0))
    chunks = {
        b"IHDR": struct.pack(">IIBBBBB", shades.shape[1], shades.shape[0], 8, 3, 0, 0, 0),
        b"PLTE": bytes([*palette.flatten().tolist(), 255, 255, 255]),
        b"IDAT": zlib.compress(bytes(rows.flatten().tolist())),
        b"IEND": b"",
    }
    png = b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))
        for kind, body in chunks.items()
    )
    return (
        f'<image y="{top}" width="256" height="{height}" preserveAspectRatio="none" '
        f'style="image-rendering:pixelated" href="data:image/png;base64,{base64.b64encode(png).decode()}"/>'
    )
