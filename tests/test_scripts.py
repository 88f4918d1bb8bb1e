import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.mark.slow
def test_the_accelerator_check_runs_its_logic_on_cpu():
    command = [sys.executable, ROOT / "scripts/gpu_check.py", "--device", "cpu", "--small"]
    assert subprocess.check_output(command, text=True).count("\nok  ") == 6


def test_links_in_the_docs_lead_somewhere():
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("recipe/*/README.md")]
    links = [(page, link) for page in pages for link in re.findall(r"\]\((?!http)([^)#]+)", page.read_text())]
    assert links and not [(page.name, link) for page, link in links if not (page.parent / link).exists()]
