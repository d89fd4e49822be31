"""Ids on a command line, where no script has imported the package that registers them."""

import subprocess
import sys
from pathlib import Path

import pytest

from support import run_script


@pytest.mark.parametrize("name", ["ALE/Pong-v5", "PongNoFrameskip-v4", "own_envs/Own-v0"])
def test_the_package_is_imported(name):
    Path("own_envs.py").write_text(
        "import gymnasium; gymnasium.register('own_envs/Own-v0', 'support:Counter')"
    )
    script = f"""
        import sys
        from vecenv._common import named_envs

        named_envs.make("CartPole", {{}}, 0)
        assert "ale_py" not in sys.modules
        print(named_envs.make("{name}", {{}}, 0).spec.id)
    """
    assert run_script(script) == f"{name}\n"


def test_a_server_takes_an_atari_id(serve, connect):
    envs = connect(serve("ALE/Pong-v5"), 1)
    assert envs.reset(seed=0)[0].shape == (1, 210, 160, 3)


@pytest.mark.long
def test_the_doctor_takes_an_atari_id():
    command = [sys.executable, "-m", "vecenv", "doctor", "ALE/Pong-v5", "--seconds", "0.5"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
