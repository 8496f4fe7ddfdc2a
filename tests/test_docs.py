"""The manual's examples run, and its links lead somewhere. See docs/contributing.md."""

import json
import re
import shlex
import shutil
import subprocess
import sys
from functools import cache
from itertools import pairwise
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from IPython.core.interactiveshell import InteractiveShell
from markdown_it import MarkdownIt
from traitlets.config import Config

ROOT = Path(__file__).resolve().parent.parent
README = ROOT / "README.md"
PAGES = [README, *sorted(ROOT.glob("docs/**/*.md"))]
TUTORIALS = sorted(ROOT.glob("notebooks/*.ipynb"))
REPOSITORY_PATH = re.compile(
    r"(?<![\w./-])(?:\.ci|benchmarks|docs|jaxinspect|notebooks|scripts|tests)/[\w./-]*"
)
TRAINING_SCRIPT = "import jax\nprint(jax.jit(jax.grad(lambda w: w**2))(1.0))\n"


@cache
def tokens(page):
    text = page.read_text(encoding="utf-8")
    if page in TUTORIALS:
        cells = json.loads(text)["cells"]
        text = "\n\n".join("".join(x["source"]) for x in cells if x["cell_type"] == "markdown")
    parsed = MarkdownIt("commonmark").enable("table").parse(text)
    return [token for block in parsed for token in (block, *(block.children or ()))]


def blocks(page, language):
    return [x.content for x in tokens(page) if x.type == "fence" and x.info == language]


def commands(page):
    """The arguments of each `jaxinspect` command, but for synopses, which have [OPTIONS]."""
    lines = re.findall(r"^(?:python -m )?jaxinspect (.*)", "".join(blocks(page, "sh")), re.M)
    return [shlex.split(line, comments=True) for line in lines if "[" not in line]


def links(page):
    """The file and the anchor of each link or image within the repository."""
    targets = [x.attrGet("href") or x.attrGet("src") for x in tokens(page)]
    urls = [urlsplit(unquote(target)) for target in targets if target]
    return [
        ((page.parent / url.path).resolve() if url.path else page, url.fragment)
        for url in urls
        if not url.scheme
    ]


def anchors(page):
    """As GitHub makes them from the headings."""
    titles = [b.content for a, b in pairwise(tokens(page)) if a.type == "heading_open"]
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def each(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: str(page.relative_to(ROOT)))


def python(*arguments):
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, f"{arguments}\n{done.stdout}\n{done.stderr}"


def run_as_cells(examples):
    shell = InteractiveShell.instance(config=Config(HistoryManager={"hist_file": ":memory:"}))
    try:
        for example in examples:
            shell.run_cell(example, store_history=True).raise_error()
    finally:
        shell.run_cell("%unload_ext jaxinspect")
        InteractiveShell.clear_instance()


def run_as_script(examples):
    script, source = Path("example.py").resolve(), "\n".join(examples)
    script.write_text(source, encoding="utf-8")
    exec(compile(source, script, "exec"), {"__name__": "example"})
    if "\ndef test_" in source:
        python("-m", "pytest", "--strict-markers", script)


@each([page for page in PAGES if blocks(page, "python")])
def test_python_examples_run_and_print_what_the_page_shows(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    examples = blocks(page, "python")
    has_magics = any(re.search(r"^%", example, re.M) for example in examples)

    (run_as_cells if has_magics else run_as_script)(examples)

    printed = re.sub(" +", " ", capsys.readouterr().out)
    for line in "".join(blocks(page, "text output")).splitlines():
        pieces = [re.escape(" ".join(piece.split())) for piece in line.split("...")]
        assert re.search(".*".join(pieces), printed), f"{line!r} is not in:\n{printed}"


@each([page for page in PAGES if commands(page)])
def test_commands_succeed(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("train.py").write_text(TRAINING_SCRIPT, encoding="utf-8")
    shutil.copy(ROOT / "tests/storage/samples/format-1.jir", "before.jir")

    for arguments in commands(page):
        python("-m", "jaxinspect", *arguments)


@each(PAGES + TUTORIALS)
def test_no_example_is_marked_so_that_it_would_not_run(page):
    languages = {x.info for x in tokens(page) if x.type == "fence"}
    runnable = {"python", "sh", "text output"} if page in PAGES else set()
    assert languages <= {"", "text", "json", "toml", *runnable}
    assert blocks(page, "python") or not blocks(page, "text output")


@each(PAGES + TUTORIALS)
def test_links_and_anchors_lead_somewhere(page):
    assert [file for file, _ in links(page) if not file.exists()] == []
    assert [(file, at) for file, at in links(page) if at and at not in anchors(file)] == []


@each(PAGES)
def test_the_files_that_a_page_names_exist(page):
    code = [x.content for x in tokens(page) if x.type == "code_inline"] + blocks(page, "sh")
    paths = REPOSITORY_PATH.findall("\n".join(code))
    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_the_readme_leads_to_every_page_tutorial_and_picture():
    reached = [README]
    for page in reached:
        if page in PAGES:
            reached += {file for file, _ in links(page)} - {*reached}

    assert {*PAGES, *TUTORIALS, *ROOT.glob("docs/images/*")} - {*reached} == set()


def test_each_tutorial_leads_to_the_next():
    for tutorial, following in pairwise(TUTORIALS):
        assert (following, "") in links(tutorial), tutorial.name
