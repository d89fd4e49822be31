import collections
import os
import resource
import sys
from pathlib import Path

import pytest

import report

ROOT = Path(__file__).resolve().parents[2]
sys.path[:0] = [str(ROOT / folder) for folder in ("python", "tests/python", "examples")]

resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
# No display, sound card or GPU is needed, and one that is there must not change the results.
os.environ.update(
    SDL_VIDEODRIVER="dummy", SDL_AUDIODRIVER="dummy", MUJOCO_GL="disable", JAX_PLATFORMS="cpu"
)

TABLES = collections.defaultdict(dict)


def pytest_addoption(parser):
    parser.addoption("--seed", type=int, default=0, help="of the envs, the actions and the kills")
    parser.addoption("--tables", type=Path, help="a file of rows to add to, and to print")


def pytest_configure(config):
    for part in ("light", "heavy"):
        config.addinivalue_line("markers", f"{part}: needs the packages in {part}.txt")


def pytest_terminal_summary(terminalreporter, config):
    path = config.getoption("tables")
    for title, rows in (report.with_earlier(TABLES, path) if path else TABLES).items():
        terminalreporter.section(title)
        terminalreporter.line(report.markdown(list(rows.values())))


@pytest.fixture
def tabulate():
    """Takes a table's title and a row, which is printed at the end even if the test fails."""
    return lambda title, cells: TABLES[title].update({cells["Env"]: cells})


@pytest.fixture
def seed(request):
    return request.config.getoption("seed")


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
