"""Fills in the reference's lines that begin "Generated from", by what each names.

A command gives its output, the options table a class's options, a public header all of its
declarations, and any other source file its opening comment or docstring.
"""

from __future__ import annotations

import ast
import os
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import vecenv
from vecenv._common import options
from vecenv._learner import server_program

ROOT = Path(__file__).resolve().parents[1]
COMMENT = re.compile(r"/\*(.*?)\*/\n?", re.DOTALL)
GENERATED = re.compile(
    r"^Generated from (?:`(?P<command>.+)`|\[.+\]\((?P<file>.+)\)(?:, for `(?P<owner>\w+)`)?)\.$",
    re.MULTILINE,
)


def output_of(command: str) -> str:
    program, *arguments = command.split()
    start = [sys.executable, "-m", "vecenv"] if program == "vecenv" else server_program.command()
    environment = {**os.environ, "COLUMNS": "100", "NO_COLOR": "1"}
    output = subprocess.check_output([*start, *arguments], env=environment, text=True)
    return f"```text\n{output}```"


def options_table(owner: str) -> str:
    if owner != "RayVectorEnv":
        return options.markdown(getattr(vecenv, owner))
    # That class cannot be imported without Ray. Its options are those that no other class takes.
    classes = (vecenv.AsyncVectorEnv, vecenv.RemoteVectorEnv)
    taken = {option.name for cls in classes for option, _ in options.options_of(cls)}
    rest = (option for option in options.OPTIONS.values() if option.name not in taken)
    return "\n".join(f"- `{option.name}`: {option.description}" for option in rest)


def split_comment(code: str) -> tuple[str, str]:
    """The text of the C comment that the code begins with, if any, and the rest of the code."""
    found = COMMENT.match(code)
    if not found:
        return "", code
    return re.sub(r"^ \* ?", "", found[1], flags=re.MULTILINE).strip(), code[found.end() :]


def opening_text(file: Path) -> str:
    source = file.read_text()
    text = (
        ast.get_docstring(ast.parse(source)) if file.suffix == ".py" else split_comment(source)[0]
    )
    if not text:
        raise ValueError(f"{file} has no opening comment for the reference.")
    return text


def paragraphs(code: str) -> Iterator[str]:
    """Splits C at the blank lines that are outside braces."""
    pending = ""
    for part in code.split("\n\n"):
        pending = f"{pending}\n\n{part}".strip()
        bare = COMMENT.sub("", pending)
        if bare.count("{") == bare.count("}"):
            yield pending
            pending = ""


def declarations(header: Path) -> str:
    introduction, code = split_comment(header.read_text())
    inside = re.split(r"#ifdef __cplusplus\n(?:extern \"C\" \{|\})\n#endif\n", code)[1]
    parts = [introduction]
    for paragraph in paragraphs(inside.strip()):
        comment, declaration = split_comment(paragraph)
        parts.append(f"{comment}\n\n```c\n{declaration}\n```" if declaration else f"### {comment}")
    return "\n\n".join(parts)


def expand(markdown: str, folder: Path) -> str:
    """Fills in a page that stands in this folder."""

    def generate(line: re.Match[str]) -> str:
        if line["command"]:
            return output_of(line["command"])
        if line["owner"]:
            return options_table(line["owner"])
        file = (folder / line["file"]).resolve()
        return declarations(file) if file.is_relative_to(ROOT / "include") else opening_text(file)

    return GENERATED.sub(generate, markdown)
