"""Every whole program in the docs runs, and prints what its comments say."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PROGRAMS = [
    pytest.param(code, id=f"{page.name}-{index}")
    for page in PAGES
    for index, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
    if "asyncio.run(" in code
]


def run(*arguments):
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, cwd=ROOT)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("code", PROGRAMS)
def test_a_program_runs(code):
    printed = run("-c", code)
    assert printed
    for promised in re.findall(r"print\(.*\)  # (.*)", code):
        assert promised in printed.splitlines()


def test_the_readme_holds_only_whole_programs():
    assert PAGES[0].read_text().count("```python") == sum("README" in p.id for p in PROGRAMS) > 0


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else []
        slugs = [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
        assert not anchor or anchor in slugs, f"{path}#{anchor}"


def test_interleaved_lstm_streams_equal_the_same_streams_alone():
    equal, counts = run("examples/lstm.py").splitlines()
    steps, batches = map(int, re.findall(r"\d+", counts))
    assert equal.startswith("All 200 streams equal") and batches < steps
