"""Runs every Python example of the README and the manual, as a job of two ranks."""

import contextlib
import importlib
import re
import runpy
from pathlib import Path

import pytest
from conftest import run

ROOT = Path(__file__).parents[2]


def examples():
    for page in sorted([*ROOT.glob("README.md"), *ROOT.glob("docs/*.md")]):
        text = page.read_text(encoding="utf-8")
        for block in re.finditer(r"^```python\n(.*?)^```", text, re.MULTILINE | re.DOTALL):
            lines_before = text.count("\n", 0, block.start(1))
            # With the padding, a traceback shows the page's own lines.
            yield pytest.param(page, "\n" * lines_before + block[1], id=f"{page.name}:{lines_before}")


def test_the_examples_are_found():
    assert {"README.md", "tutorial.md"} <= {example.values[0].name for example in examples()}


@pytest.mark.parametrize(("page", "source"), list(examples()))
def test_an_example_runs(page, source, tmp_path):
    if "import torch" in source:
        importlib.import_module("torch._dynamo")  # Otherwise each forked rank imports it again.
    with contextlib.chdir(tmp_path):
        (script := tmp_path / "example.py").write_text(source)
        run(lambda rank: runpy.run_path(script, run_name="__main__") and None)


def test_a_cancelled_request_leaves_its_slots_to_the_next(link):
    run(lambda rank: runpy.run_path(ROOT / "examples/kv_cache.py", run_name="__main__") and None, link=link)
