"""The manual's code runs, and its links lead somewhere."""

import json
import os
import re
from pathlib import Path

import pytest
import torch
from peft import LoraConfig
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.models import assert_close, tiny
from tests.ranks import run_unlaunched
from tests.tokenizer import tiny_tokenizer

ROOT = Path(__file__).parent.parent
PAGES = [str(page.relative_to(ROOT)) for page in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])]
FENCED = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def samples(page):
    """The page's `python` blocks, each moved down to its own line number for the sake of tracebacks."""
    text = (ROOT / page).read_text()
    return ["\n" * text.count("\n", 0, m.start(2)) + m[2] for m in FENCED.finditer(text) if m[1] == "python"]


def run_samples(page, folder):
    os.chdir(folder)
    os.environ["PYTHONPATH"] = str(ROOT)
    names = {"__name__": "__main__"}
    for sample in samples(page):
        exec(compile(sample, str(ROOT / page), "exec"), names)


@pytest.mark.parametrize("page", [page for page in PAGES if samples(page)])
def test_samples_run(page, tmp_path):
    run_unlaunched(1, run_samples, page, tmp_path)


def readme_loop_under_each_plugin(folder):
    os.chdir(folder)
    tiny(vocab_size=264).save_pretrained("base")
    tiny_tokenizer().save_pretrained("base")
    (loop,) = (match[2] for match in FENCED.finditer((ROOT / "README.md").read_text()) if match[1] == "py")
    records = ({"prompt": f"Double {7**n}.", "completion": str(2 * 7**n)} for n in range(40))
    Path("train.jsonl").write_text("\n".join(map(json.dumps, records)))
    names = {"torch": torch, "LoraConfig": LoraConfig, "AutoModelForCausalLM": AutoModelForCausalLM}
    for plugin in ("FSDPQLoRAPlugin", "TorchDDPPlugin", "TorchFSDPPlugin", "PipelinePlugin"):
        torch.manual_seed(0)
        swapped = loop.replace("FSDPQLoRAPlugin", plugin).replace('"adapter"', repr(plugin))
        exec(swapped, names | {"name": "base", "AutoTokenizer": AutoTokenizer})
        torch.distributed.destroy_process_group()


def test_swapping_the_readmes_plugin_keeps_the_result(tmp_path):
    run_unlaunched(1, readme_loop_under_each_plugin, tmp_path)
    first, *others = map(load_file, tmp_path.glob("*Plugin/adapter_model.safetensors"))
    assert len(others) == 3 and all(weight.any() for weight in first.values())
    for other in others:
        assert_close(other, first, 1e-4)


def prose(page):
    return FENCED.sub("", page.read_text())


def anchors(page):
    headings = re.findall(r"^#+ (.*)$", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def leads_somewhere(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


@pytest.mark.parametrize("page", PAGES)
def test_relative_links_resolve(page):
    links = re.findall(r"\]\((?!\w+:)([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", prose(ROOT / page)))
    assert [link for link in links if not leads_somewhere(ROOT / page, link)] == []
