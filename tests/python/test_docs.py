"""The manual's programs run, and what it names exists."""

import ast
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import vecenv
from support import ROOT, run_script
from support.manual import PAGES, expanded
from support.servers import run_server

GUIDES = ROOT / "docs/guides"
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def commands(block):
    return [shlex.split(line, comments=True) for line in block.splitlines()]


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
    """A `py` block cannot run by itself: it needs a server, a GPU or the reader's own code."""
    for code in blocks(page, "py"):
        ast.parse(code)
    names = set(re.findall(r"(?<![\w/.-])vecenv\.([A-Z]\w+|\w+(?=\())", page.read_text()))
    assert names <= set(dir(vecenv))


def test_the_servers_guide(serve):
    page = GUIDES / "servers.md"
    [(_, _, env)] = commands(blocks(page, "sh")[0])
    run_script(blocks(page, "py")[0].replace("tcp://127.0.0.1:5555", serve(env).endpoint))


def test_the_servers_keys(serve, closing):
    page = GUIDES / "servers.md"
    *keygens, (_, _, env, _, _, *flags) = commands(blocks(page, "sh")[1])
    for command in keygens:
        assert run_server(*command[1:]).returncode == 0
    code = re.sub(r"tcp://\w+:5555", lambda _: serve(env, *flags).endpoint, blocks(page, "py")[1])
    made = {"vecenv": vecenv}
    exec(code, made)
    assert len(closing(made["envs"]).reset()[0]) == 8


def test_the_plug_in_builds_and_passes_its_checks():
    Path("examples").symlink_to(ROOT / "examples")
    script = "".join(blocks(GUIDES / "native-envs.md", "sh"))
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    # Older sanitizers cannot start with a new kernel's address randomization.
    subprocess.check_call(["setarch", "-R", "sh", "-ec", script], env={**os.environ, "PATH": path})


def test_the_c_learner():
    Path("learner.c").write_text(blocks(GUIDES / "c-learner.md", "c")[0])
    library = Path(vecenv.get_include()).parent
    linking = [library / "libvecenv.so.0", f"-Wl,-rpath,{library}"]
    subprocess.check_call(["cc", "-Wall", "-Werror", "learner.c", f"-I{ROOT}/include", *linking])
    assert subprocess.check_output("./a.out", text=True) == "reward: 1\n"


def test_the_doctors_first_command():
    [_, *arguments] = commands(blocks(GUIDES / "doctor.md", "sh")[0])[0]
    command = [sys.executable, "-m", "vecenv", *arguments, "--seconds", "1"]
    assert "num_workers" in subprocess.check_output(command, text=True)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each_page
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors(target)), (path, anchor)


@each_page
def test_named_files_exist(page):
    folders = "bench|docs|envs|examples|include|ipc|net|python|runtime|scripts|tests"
    paths = re.findall(rf"`((?:{folders})/[a-z0-9_./-]*)`", page.read_text())
    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_the_reference_has_every_public_name():
    python = "".join(page.read_text() for page in ROOT.glob("docs/reference/*.md"))
    assert [name for name in vecenv.__all__ if f"::: vecenv.{name}\n" not in python] == []
    shown = expanded("c-api.md") + expanded("native-envs.md")
    headers = "".join(header.read_text() for header in ROOT.glob("include/vecenv/*.h"))
    names = set(re.findall(r"\b(?:vecenv|VECENV)_(?!(?:\w+_)?H\b)\w+", headers))
    assert len(names) > 100 and names <= set(re.findall(r"\w+", shown))


def test_the_chinese_readme_is_in_step():
    def outline(name):
        page = ROOT / name
        programs = [ast.dump(ast.parse(code)) for code in blocks(page, "python")]
        links = set(re.findall(r"\]\((?!README)(.*?)\)", page.read_text()))
        ratios = re.findall(r"[\d.]+x\b", page.read_text())
        return programs, commands(blocks(page, "sh")[0]), links, ratios

    assert outline("README.zh.md") == outline("README.md")
