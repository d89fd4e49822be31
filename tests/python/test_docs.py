"""The manual's examples run, and its links lead somewhere."""

import ast
import os
import re
import shlex

import pytest

import vecenv
from support import ROOT, run_script
from support.servers import run_server
from support.versions import needs

PAGES = [*sorted(ROOT.glob("README*.md")), *sorted(ROOT.glob("docs/*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.mark.parametrize(
    "code",
    [
        pytest.param(code, id=f"{page.stem}-{index}")
        for page in PAGES
        for index, code in enumerate(blocks(page, "python"))
    ],
)
def test_whole_programs_run(code):
    run_script(code)


@each_page
def test_fragments_parse_and_name_what_exists(page):
    """A `py` block needs what a test lacks: a GPU, a cluster, or the reader's own code."""
    for code in blocks(page, "py"):
        ast.parse(code)
    names = set(re.findall(r"(?<![\w/.-])vecenv\.([A-Z]\w+|\w+(?=\())", page.read_text()))
    assert names <= set(dir(vecenv))


@needs("mujoco")
def test_the_servers_keys(serve, closing):
    page = ROOT / "docs/server.md"
    *keygens, (_, _, env, _, _, *flags) = (
        shlex.split(line, comments=True) for line in blocks(page, "sh")[1].splitlines()
    )
    for command in keygens:
        assert run_server(*command[1:]).returncode == 0
    given = {}
    exec(blocks(page, "py")[1], given)
    closing(vecenv.RemoteVectorEnv(serve(env, *flags).endpoint, **given["keys"])).reset()


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each_page
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert os.path.exists(target) and (not anchor or anchor in anchors(target)), (path, anchor)
