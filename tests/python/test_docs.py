"""The docs' examples run, their drawings are true, and their links lead somewhere.

A page's `python` blocks and `softfuse run` commands run in order, in one namespace and one empty
directory. To leave a block out, put `<!-- not run: the reason -->` on the line above it.
"""

import doctest
import inspect
import re
import shlex
from pathlib import Path

import numpy as np
import pytest

import softfuse as sf
from softfuse.cli import main

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(
    r"^(?P<not_run><!-- not run: [^\n]+ -->\n)?```(?P<language>\w*)\n(?P<code>.*?)^```$",
    re.MULTILINE | re.DOTALL,
)
# These pages' examples need a downloaded model, or are excerpts of the source.
NOT_RUN = {"CHANGELOG.md", "transformers.md", "architecture.md", "extending.md"}
WITHOUT_EXAMPLES = {
    "Sample",
    "ScoreOptions",
    "TopK",
    "Verified",
    "get_num_threads",
    "set_num_threads",
}


def blocks(page, *languages):
    found = BLOCK.finditer(page.read_text())
    return [each for each in found if each["language"] in languages and not each["not_run"]]


def prose(page):
    return BLOCK.sub("", page.read_text())


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.+)$", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}


def name(page):
    return page.name


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if page.name not in NOT_RUN and blocks(page, "python")],
    ids=name,
)
def test_a_pages_examples_run(page, tmp_path, monkeypatch):
    if page.name == "jax.md":
        pytest.importorskip("jax")
    pytest.importorskip("torch").manual_seed(0)
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "example"}
    for block in blocks(page, "python", "sh"):
        if block["language"] == "python":
            # So that a traceback gives the line in the page.
            padding = "\n" * block.string.count("\n", 0, block.start("code"))
            exec(compile(padding + block["code"], page, "exec"), namespace)
            continue
        for command in re.findall(r"^softfuse (run .+)$", block["code"], re.MULTILINE):
            assert main([*shlex.split(command, comments=True), "--device", "cpu"]) == 0, command


@pytest.mark.parametrize("public", sorted(set(sf.__all__) - WITHOUT_EXAMPLES))
def test_a_docstrings_example_gives_what_it_shows(public):
    pytest.importorskip("torch")
    text = inspect.getdoc(getattr(sf, public))
    example = doctest.DocTestParser().get_doctest(text, {}, public, None, 0)
    failed, attempted = doctest.DocTestRunner(verbose=False).run(example)
    assert attempted > 0
    assert failed == 0


@pytest.mark.parametrize("page", [ROOT / "docs/api.md", ROOT / "docs/attention.md"], ids=name)
def test_the_drawn_masks_are_the_real_ones(page):
    [drawing] = [each["code"] for each in blocks(page, "text") if each["code"].startswith("causal")]
    titles, *rows = [re.split(r" {2,}", line) for line in drawing.splitlines() if line]
    for title, *lines in zip(titles, *rows, strict=True):
        drawn = np.array([line.split() for line in lines]) == "x"
        visible = sf.softmax(np.zeros(drawn.shape), **eval(f"dict({title})")) > 0
        assert visible.tolist() == drawn.tolist(), title


def test_the_excerpts_are_the_sources():
    sources = {"cpp": "src/ops/topk/bindings.h", "python": "python/softfuse/_ops/topk.py"}
    excerpts = blocks(ROOT / "docs/extending.md", *sources)
    assert excerpts
    for excerpt in excerpts:
        assert excerpt["code"] in (ROOT / sources[excerpt["language"]]).read_text()


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_relative_links_resolve(page):
    def resolves(link):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        return target.exists() and (not anchor or anchor in anchors(target))

    links = re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", prose(page)))
    assert [link for link in links if "://" not in link and not resolves(link)] == []
