"""The manual's programs run and print what their comments say, and its links lead somewhere."""

import re
import socket
import subprocess
import sys
import time
from pathlib import Path

import httpx
import pytest

ROOT = Path(__file__).parent.parent
DOCS = ROOT / "docs"
README, INDEX, TUTORIAL = ROOT / "README.md", DOCS / "README.md", DOCS / "tutorial.md"
PAGES = [README, *sorted(DOCS.rglob("*.md"))]
LONGEST_CELL = 140


def name_of(path):
    return path.relative_to(ROOT).as_posix()


def python_blocks(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def links(page):
    """The (file, anchor) of each link that stays in the repository."""
    found = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page))
    return [((page.parent / path).resolve() if path else page, anchor) for path, anchor in found]


def resolves(path, anchor):
    if not anchor or not path.exists():
        return path.exists()
    headings = re.findall(r"^#+ (.*)", prose(path), re.MULTILINE)
    return anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]


def run(*arguments):
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, cwd=ROOT)
    assert done.returncode == 0, done.stderr
    return done.stdout


def check_program(code):
    printed = run("-c", code)
    assert printed
    for promised in re.findall(r"print\(.*\)  # (.*)", code):
        assert promised in printed.splitlines()


# A whole program starts a loop, or an engine with a loop of its own.
PROGRAMS = [
    pytest.param(code, id=f"{name_of(page)}-{index}")
    for page in PAGES
    for index, code in enumerate(python_blocks(page))
    if page != TUTORIAL and re.search(r"asyncio\.run\(|^with gr\.Engine\(.*\.sync", code, re.M)
]


@pytest.mark.parametrize("code", PROGRAMS)
def test_a_program_runs(code):
    check_program(code)


def test_the_readme_holds_only_whole_programs():
    assert len(python_blocks(README)) == sum(p.id.startswith("README") for p in PROGRAMS) > 0


def test_the_tutorial_ends_with_a_service_whose_dashboard_shows_its_batches(tmp_path):
    files = {re.match(r"# (\w+\.py)\n", code)[1]: code for code in python_blocks(TUTORIAL)}
    for name, code in files.items():
        (tmp_path / name).write_text(code)
    check_program(files["first.py"])

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    command = [sys.executable, "-m", "uvicorn", "service:app", "--port", port, "--no-access-log"]
    server = subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True)
    try:
        with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=60) as client:
            while True:
                assert server.poll() is None, server.stderr.read()
                try:
                    reply = client.post("/embed", json={"text": "Five minutes, please"})
                    break
                except httpx.ConnectError:
                    time.sleep(0.1)
            assert len(reply.json()) == 384
            check_program(files["load.py"].replace("8000", port))
            assert "<html" in client.get("/dashboard/").text
            [model] = client.get("/dashboard/api/overview").json()["models"]
            assert model["batches"] < model["succeeded"] == 641
        server.terminate()
        assert "Traceback" not in server.communicate(timeout=30)[1]
    finally:
        server.kill()
        server.communicate()


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=name_of)
def test_links_lead_somewhere(page):
    assert [link for link in links(page) if not resolves(*link)] == []


def test_the_index_lists_every_page():
    assert set(PAGES) - {path for path, _ in links(INDEX)} == {README, INDEX}


def test_pages_that_the_code_names_exist():
    folders = "greenroom", "actors", "runtime", "cuda_kernels", "examples", "benchmarks"
    named = [
        (name_of(source), page, anchor)
        for folder in folders
        for source in (ROOT / folder).rglob("*.py")
        for page, anchor in re.findall(r"\b(docs/[\w/-]+\.md)#?([\w-]*)", source.read_text())
    ]
    assert named
    assert [each for each in named if not resolves(ROOT / each[1], each[2])] == []


def test_no_table_cell_holds_a_paragraph():
    cells = [
        (name_of(page), cell)
        for page in PAGES
        for row in re.findall(r"^\|.*", prose(page), re.MULTILINE)
        for cell in re.sub(r"\]\([^)]*\)|[`*\[]", "", row).split("|")
    ]
    assert [each for each in cells if len(each[1]) > LONGEST_CELL] == []


def test_interleaved_lstm_streams_equal_the_same_streams_alone():
    equal, counts = run("examples/lstm.py").splitlines()
    steps, batches = map(int, re.findall(r"\d+", counts))
    assert equal.startswith("All 200 streams equal") and batches < steps
