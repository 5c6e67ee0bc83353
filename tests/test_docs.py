"""The examples that users copy do run."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [
    p
    for p in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if "```python" in p.read_text("utf-8")
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_code_on_a_page_runs_to_a_converged_posterior(page, float32):
    names = {"__name__": __name__}
    for block in re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL):
        exec(block, names)
    assert names["post"].converged


def test_the_main_example_classifies_well_and_saves_its_plot(tmp_path):
    command = [sys.executable, ROOT / "examples" / "breast_cancer.py"]
    printed = subprocess.check_output(command, cwd=tmp_path, text=True)
    assert float(re.search(r"held-out error +([\d.]+)%", printed)[1]) < 6
    assert (tmp_path / "breast_cancer.png").read_bytes().startswith(b"\x89PNG")
