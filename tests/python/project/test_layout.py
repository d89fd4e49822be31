"""The rules that the tests themselves keep."""

import re
from pathlib import Path

from support import ROOT

SOURCES = [path for path in (ROOT / "tests").rglob("*") if path.suffix in (".py", ".c", ".h")]
# By a pattern, since the scripts that tests run are in strings.
IMPORT = re.compile(r"^\s*(?:from \S+ import (?:\([^)]*|.*)|import .*)", re.MULTILINE)


def test_no_module_imports_a_test():
    """But for a script that imports the module that holds it."""
    tests = {path.stem for path in SOURCES if path.match("test_*.py")}
    found = [
        (path.name, name)
        for path in SOURCES
        for statement in IMPORT.findall(path.read_text())
        for name in re.findall(r"\w+", statement)
        if name in tests - {path.stem}
    ]
    assert Path(__file__).stem in tests and found == []
