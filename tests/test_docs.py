"""The Python in the README, the manual and the docstrings runs as it is written."""

import doctest
import os
import pkgutil
import re
import subprocess
import sys
import textwrap
from importlib import import_module
from pathlib import Path

import pytest

import mlejax

ROOT = Path(__file__).resolve().parents[1]
PYTHON_BLOCK = re.compile(r"^( *)```python\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# These pages show irregular fits on purpose. Elsewhere one means that the example is poor.
PAGES_THAT_WARN = {"fits.md", "troubleshooting.md"}


def script_of(page: Path) -> str:
    """The page's Python blocks, each on its own lines so that a traceback points into the page."""
    text = page.read_text(encoding="utf-8")
    script = ""
    for block in PYTHON_BLOCK.finditer(text):
        script += "\n" * (text.count("\n", 0, block.start(2)) - script.count("\n"))
        script += textwrap.dedent(block[2])
    return script


@pytest.mark.parametrize("page", [p for p in PAGES if script_of(p)], ids=lambda page: page.name)
def test_page_runs_from_top_to_bottom(page, tmp_path):
    script = tmp_path / "page.py"
    script.write_text(script_of(page), encoding="utf-8")
    # A process for each page: a reader starts afresh too, and some pages change JAX's settings.
    environment = os.environ | {"MPLBACKEND": "agg", "XDG_CACHE_HOME": str(tmp_path)}

    run = subprocess.run(
        [sys.executable, script], cwd=tmp_path, env=environment, capture_output=True, text=True
    )

    assert run.returncode == 0, run.stderr
    assert "RuntimeWarning" not in run.stderr
    assert "FitWarning" not in run.stderr or page.name in PAGES_THAT_WARN, run.stderr


def test_docstring_examples_print_what_they_show():
    modules = pkgutil.walk_packages(mlejax.__path__, "mlejax.")
    results = [doctest.testmod(import_module(module.name)) for module in modules]

    assert sum(result.attempted for result in results) > 0
    assert sum(result.failed for result in results) == 0


def test_reference_lists_every_public_name():
    reference = (ROOT / "docs" / "reference.md").read_text(encoding="utf-8")

    listed = set(re.findall(r"^::: mlejax\.(\w+)$", reference, re.MULTILINE))

    assert listed == set(mlejax.__all__)
