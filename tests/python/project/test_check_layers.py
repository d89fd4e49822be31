"""The linter's rule that the C sources depend on each other in one direction."""

from __future__ import annotations

import subprocess
import sys
from pathlib import Path

import pytest

from support import ROOT


def include(header: str) -> str:
    return f'#include "{header}"\n'


def function(name: str, body: str) -> str:
    return f"void {name}(void)\n{{\n    {body}\n}}\n"


def check(root: Path, files: dict[str, str]) -> tuple[int, str]:
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    command = [sys.executable, str(ROOT / "scripts/check_layers.py"), str(root)]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    return result.returncode, result.stderr.strip()


def test_downward_uses_pass(tmp_path: Path) -> None:
    files = {
        "ipc/a.h": "",
        "ipc/a.c": include("ipc/a.h") + function("low", 'self->high("high"); /* high() */'),
        "ipc/b.c": "static " + function("high", "") + function("other", "high();"),
        "runtime/worker/c.c": include("ipc/a.h") + function("high", "low();"),
        "python/bridge/d.c": include("d.h") + include("runtime/worker/embed.h"),
        "python/bridge/d.h": "",
    }
    assert check(tmp_path, files) == (0, "")


@pytest.mark.parametrize(
    ("files", "problem"),
    [
        (
            {"ipc/a.h": include("runtime/os/b.h")},
            "ipc/a.h uses runtime/os/b.h, which is not below it",
        ),
        (
            {"runtime/learner/a.c": include("runtime/worker/b.h")},
            "runtime/learner/a.c uses runtime/worker/b.h, which is not below it",
        ),
        (
            {
                "runtime/supervisor/a.c": function("a", "b();"),
                "runtime/worker/b.c": function("b", ""),
            },
            "runtime/supervisor/a.c uses runtime/worker/b.c, which is not below it",
        ),
        (
            {"ipc/a.c": include("ipc/b.h"), "ipc/b.c": include("ipc/a.h")},
            "a cycle: ipc/a -> ipc/b -> ipc/a",
        ),
        (
            {"ipc/a.c": function("a", "b();"), "ipc/b.c": function("b", "a();")},
            "a cycle: ipc/a -> ipc/b -> ipc/a",
        ),
        (
            {"python/bridge/a.c": include("ipc/b.h")},
            "python/bridge/a.c includes ipc/b.h, which is not an embed.h",
        ),
        ({"runtime/new/a.c": ""}, "runtime/new has no place in LAYERS"),
    ],
)
def test_a_broken_rule_fails(tmp_path: Path, files: dict[str, str], problem: str) -> None:
    assert check(tmp_path, files) == (1, problem)
