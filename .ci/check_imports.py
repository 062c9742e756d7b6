"""Fails if a module imports from a layer that isn't below its own, or finetune from a private part of the library."""

import ast
import importlib.util
import sys
from pathlib import Path

PACKAGE = Path(__file__).parent.parent / "colossal_lite"
# From the top down.
LAYERS = [
    ["__main__"],
    ["cli"],
    ["planning", "doctor"],
    ["finetune"],
    ["", "booster"],
    ["data"],
    ["plugins"],
    ["checkpoint_io"],
    ["transforms", "optim"],
    ["quantization"],
    ["comm"],
    ["kernels"],
    ["interface"],
    ["distributed"],
    ["initialize", "testing"],
    ["cluster", "accelerator"],
    ["_compat", "digest", "disk", "errors", "plots"],
]
DEPTH = {name: depth for depth, names in enumerate(LAYERS) for name in names}
PUBLIC = {"", "accelerator", "checkpoint_io", "cluster", "interface", "optim", "plugins", "quantization"}
# What any program that runs on ranks needs beside the public API.
FINETUNES_TOOLS = {"data", "distributed", "disk", "errors", "plots"}


def imported_modules(path):
    """Dotted names below the package; "" is the package itself."""
    package = ".".join(path.relative_to(PACKAGE.parent).parts[:-1])
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        if isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            is_top = module == PACKAGE.name
            names = [f"{module}.{alias.name}" if is_top and alias.name in DEPTH else module for alias in node.names]
        for name in names:
            if name.split(".")[0] == PACKAGE.name:
                yield name.partition(".")[2]


def problems():
    for path in sorted(PACKAGE.rglob("*.py")):
        own = path.relative_to(PACKAGE).parts[0].removesuffix(".py").replace("__init__", "")
        for module in set(imported_modules(path)):
            other = module.split(".")[0]
            if DEPTH[other] < DEPTH[own] or (DEPTH[other] == DEPTH[own] and own not in ("", other)):
                yield f"{path}: {own} imports {other or PACKAGE.name}, which isn't below it"
            elif own == "finetune" and other not in {own, *FINETUNES_TOOLS} and module not in PUBLIC:
                yield f"{path}: finetune imports {module}, which isn't public"


sys.exit("\n".join(problems()) or None)
