"""The table in docs/models.md."""

import re
from collections import defaultdict
from pathlib import Path

import transformers

PAGE = Path(__file__).parents[2] / "docs/models.md"
_TABLE = re.compile(r"^With transformers (\S+), .*?(?=^## )", re.MULTILINE | re.DOTALL)


def _listed(model_types):
    return ", ".join(f"`{name}`" for name in sorted(model_types))


def write(rows, untried):
    groups = defaultdict(list)
    for model_type, cells in rows.items():
        groups[cells].append(model_type)
    lines = [
        f"With transformers {transformers.__version__}, these {len(rows)} pass:\n",
        "| Packed samples | Fast paths | Long rows | Pipeline | `model_type` |\n|---|---|---|---|---|",
        *(
            f"| {packing} | {paths or 'none'} | {long} | {cut} | {_listed(groups[packing, paths, long, cut])} |"
            for packing, paths, long, cut in sorted(groups)
        ),
        f"\nNot tried, as their tiny models don't run under stock transformers: {_listed(untried)}.\n\n",
    ]
    PAGE.write_text(_TABLE.sub("\n".join(lines), PAGE.read_text()))


def read():
    """The version of transformers, and each architecture's cells."""
    table = _TABLE.search(PAGE.read_text())
    _header, *lines = re.findall(r"^\| (.+) \| (.+) \| (.+) \| (.+) \| (`.+`) \|$", table[0], re.MULTILINE)
    rows = {
        name: (packing, paths.replace("none", ""), long, cut)
        for packing, paths, long, cut, names in lines
        for name in names.split("`")[1::2]
    }
    return table[1], rows
