"""`vecenv run`, mostly against what `python` does with the same command line."""

import inspect
import json
import os
import re
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

import vecenv
from support import is_gone, wait_until
from vecenv._cli import run
from vecenv._cli.flags import _value
from vecenv._common.options import OPTIONS

RUN = [str(Path(sys.executable).with_name("vecenv")), "run"]
UNUSED = re.compile("vecenv run: nothing was switched.*--sync.\n")

SELF_PORTRAIT = """
    import os, pickle, sys

    class Own:
        pass

    assert type(pickle.loads(pickle.dumps(Own()))) is Own
    ours = ("PYTHONPATH", "VECENV_RUN", "VECENV_RUN_USES")
    print(sys.argv, sys.path, __name__, __file__, __package__, sorted(globals()))
    print(sorted(item for item in os.environ.items() if item[0] not in ours))
    print("numpy" in sys.modules, getattr(sys, "customized", None), input())
    print(sys.flags, sys.stdout.write_through, sys.warnoptions)
    raise KeyError("the end")
"""


def write(name, source):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text(textwrap.dedent(source))


def outcome(*command, verbatim=False, **variables):
    # Importing Gymnasium has set these here.
    environment = {k: v for k, v in os.environ.items() if not k.startswith(("SDL_", "PYGAME_"))}
    done = subprocess.run(
        command, env={**environment, **variables}, input="typed", capture_output=True, text=True
    )
    return done.returncode, done.stdout, done.stderr if verbatim else UNUSED.sub("", done.stderr)


def output(*command, **variables):
    code, printed, errors = outcome(*command, **variables)
    assert (code, errors) == (0, "")
    return printed


@pytest.mark.parametrize("target", ["app/__main__.py", "-m app", "-- app"])
def test_a_script_cannot_tell_it_from_python(target):
    write("app/__main__.py", SELF_PORTRAIT)
    command = [*target.split(), "--num-workers", "x", "--", "-m", "", "--help", "a b"]
    expected = outcome(sys.executable, *command)
    assert expected[0] == 1 and expected[2].endswith("KeyError: 'the end'\n")
    assert outcome(*RUN, "--num-workers", "2", "--no-replay", *command) == expected


def test_pythons_flags_and_the_users_sitecustomize_still_count():
    write("script.py", SELF_PORTRAIT)
    write("site/sitecustomize.py", "import sys; sys.customized = 'yes'")
    python = [sys.executable, "-u", "-b", "-Wonce"]
    expected = outcome(*python, "script.py", PYTHONPATH="site")
    assert "False yes typed" in expected[1]
    assert outcome(*python, "-m", "vecenv", "run", "script.py", PYTHONPATH="site") == expected


@pytest.mark.parametrize("command", [["-c", "raise SystemExit(7)"], ["missing.py"]])
def test_exit_codes(command):
    code, _, errors = outcome(*RUN, *command)
    expected_code, _, expected_errors = outcome(sys.executable, *command)
    assert code == expected_code != 0
    assert errors.partition(":")[2] == expected_errors.partition(":")[2]


def test_an_unedited_script_survives_a_kill_and_an_exception():
    write(
        "flaky.py",
        """
        import os, pathlib, gymnasium

        class Glitch(Exception):
            pass

        class Flaky(gymnasium.Wrapper):
            steps = 0

            def step(self, action):
                self.steps += 1
                mark = pathlib.Path(str(self.steps))
                if "FLAKY" in os.environ and self.steps in (5, 25) and not mark.exists():
                    mark.touch()
                    if self.steps == 5:
                        os.kill(os.getpid(), 9)
                    raise Glitch
                return super().step(action)
        """,
    )
    write(
        "train.py",
        """
        from flaky import Flaky
        import gymnasium

        envs = gymnasium.make_vec("CartPole-v1", 3, "async", wrappers=[Flaky])
        envs.reset(seed=0)
        print([envs.step([step % 2] * 3)[0].tolist() for step in range(50)])
        envs.close()
        """,
    )
    flags = ["--num-workers=1", "--restart-on", "flaky.Glitch", "--worker-env", "FLAKY=1"]
    code, printed, errors = outcome(*RUN, *flags, "train.py")
    assert (code, printed) == (0, output(sys.executable, "train.py"))
    assert "SIGKILL" in errors and "Glitch" in errors


def test_flags_become_defaults():
    flags = (
        "--context spawn --autoreset-mode SameStep --max-concurrency 3 --num-workers auto "
        "--batch-size 4 --pin-workers --on-fault raise --no-replay --replay-bytes 1e6 "
        "--crash-dir 2024 --step-timeout .5 --heartbeat-timeout none --memory-limit 2GiB "
        "--worker-env A=1 --worker-env B=x=y --restart-on OSError --restart-on __main__.Own"
    )
    # vecenv is imported first here, and is what loads Gymnasium.
    code = """if True:
        import vecenv, gymnasium, inspect, json
        class Own(Exception): pass
        assert gymnasium.vector.AsyncVectorEnv is vecenv.AsyncVectorEnv
        options = inspect.signature(vecenv.AsyncVectorEnv).parameters
        print(json.dumps({name: option.default for name, option in options.items()}, default=repr))
    """
    defaults = json.loads(output(*RUN, *flags.split(), "-c", code))
    expected = {
        "context": "spawn",
        "autoreset_mode": "SameStep",
        "max_concurrency": 3,
        "num_workers": "auto",
        "batch_size": 4,
        "pin_workers": True,
        "on_fault": "raise",
        "replay": False,
        "replay_bytes": 1_000_000,
        "crash_dir": os.path.abspath("2024"),
        "step_timeout": 0.5,
        "heartbeat_timeout": None,
        "memory_limit": "2GiB",
        "worker_env": {"A": "1", "B": "x=y"},
        "restart_on": ["<class 'OSError'>", "<class '__main__.Own'>"],
        "max_restarts": 5,
    }
    assert {name: defaults[name] for name in expected} == expected


def test_a_list_of_integers_is_written_with_commas():
    values = [_value(OPTIONS["gpus"], text) for text in ("0,2", "1", "", "none", "a")]
    assert values == [[0, 2], [1], [], None, "a"]


@pytest.mark.long
def test_the_scripts_children_switch_too():
    write(
        "train.py",
        """
        import multiprocessing, subprocess, sys

        def work():
            from gymnasium.vector import AsyncVectorEnv
            import gymnasium

            class Own(AsyncVectorEnv):
                pass

            envs = Own([lambda: gymnasium.make("CartPole-v1")] * 3)
            print(envs.num_workers, envs.context, flush=True)
            envs.close()

        if __name__ == "__main__":
            for method in ("fork", "spawn", "forkserver"):
                child = multiprocessing.get_context(method).Process(target=work)
                child.start()
                child.join()
            nested = ["-m", "vecenv", "run", "--context", "spawn"]
            subprocess.run([sys.executable, *nested, "-c", "import train; train.work()"])
        """,
    )
    assert output(*RUN, "--num-workers", "1", "train.py") == "1 None\n" * 3 + "1 spawn\n"


def test_a_child_that_lacks_vecenv_says_so_and_goes_on():
    write("gymnasium.py", "print('loaded')")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", "bare"], check=True)
    write("app/train.py", "import os; os.system('bare/bin/python -c \"import gymnasium\"')")
    code, printed, errors = outcome(*RUN, "app/train.py")
    assert (code, printed) == (0, "loaded\n")
    assert "bare/bin/python) keeps Gymnasium's" in errors and "No module named 'vecenv'" in errors


MAKE = "import gymnasium; gymnasium.make_vec('CartPole-v1', 2, {!r}).close()"
ASYNC = MAKE.format("async")


@pytest.mark.parametrize(
    ("flags", "code", "count"),
    [
        ([], "import os; os.fork() and os.wait()", 1),
        ([], MAKE.format("sync"), 1),
        (["--sync"], MAKE.format("sync"), 0),
        ([], f"import subprocess, sys; subprocess.run([sys.executable, '-c', {ASYNC!r}])", 0),
    ],
)
def test_it_says_so_if_no_process_switched_anything(flags, code, count):
    status, _, errors = outcome(*RUN, *flags, "-c", code, verbatim=True)
    assert (status, UNUSED.subn("", errors)) == (0, ("", count))


def test_a_file_that_took_the_number_of_ours_is_left_alone():
    code = f"""if True:
        import os
        number = int(os.environ["VECENV_RUN_USES"].rpartition("/")[2])
        os.dup2(os.open("own", os.O_RDWR), number)
        {ASYNC}
    """
    write("own", "precious")
    output(*RUN, "-c", code)
    assert Path("own").read_text() == "precious"


def test_ctrl_c():
    write(
        "train.py",
        """
        import gymnasium

        envs = gymnasium.make_vec("CartPole-v1", 2, "async")
        envs.reset()
        print(*envs.worker_pids, flush=True)
        while True:
            envs.step([0, 0])
        """,
    )
    with subprocess.Popen(
        [*RUN, "train.py"],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        workers = [int(pid) for pid in process.stdout.readline().split()]
        os.killpg(process.pid, signal.SIGINT)
        errors = process.stderr.read()
    assert process.returncode == -signal.SIGINT and errors.count("KeyboardInterrupt") == 1
    assert len(workers) == 2 and wait_until(lambda: all(map(is_gone, workers)))


@pytest.fixture
def exit_of(monkeypatch, capsys):
    """For command lines that must not get as far as the script."""
    monkeypatch.setattr(os, "execve", lambda *_: pytest.fail("the script was started"))
    monkeypatch.setattr(sys, "path", list(sys.path))

    def exit_of(command):
        with pytest.raises(SystemExit) as caught:
            run.main(command.split())
        return caught.value.code, "".join(capsys.readouterr())

    return exit_of


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("", "give a script"),
        ("--no-replay -m", "give a script"),
        ("--num-workers train.py", "give a script"),
        ("--num-workers", "expected one argument"),
        ("--num-worker 2 train.py", "unrecognized arguments: --num-worker"),
        ("--num-workers 1.5 train.py", "argument --num-workers: `num_workers` must be"),
        ("--memory-limit lots train.py", 'such as "2GiB"'),
        ("--step-timeout -1 train.py", "positive number of seconds"),
        ("--step-timeout nan train.py", "positive number of seconds"),
        ("--max-restarts none train.py", "`max_restarts` must be"),
        ("--on-fault ignore train.py", "`on_fault` must be"),
        ("--context thread train.py", "argument --context"),
        ("--autoreset-mode Never train.py", "argument --autoreset-mode"),
        ("--crash-dir /dev/null/crashes train.py", "Not a directory"),
        ("--worker-env A train.py", "must be NAME=VALUE"),
        ("--restart-on nowhere.Error train.py", "nowhere.Error cannot be imported"),
        ("--restart-on os.path train.py", "must hold exception types"),
        ("--restart-on train.Glitch train.py", "is called __main__.Glitch"),
        ("--restart-on app.train.Glitch -mapp.train", "is called __main__.Glitch"),
        ("app/train.py", "app/vecenv.py would hide the vecenv package"),
    ],
)
def test_a_bad_command_line_is_refused(exit_of, command, message):
    write("app/vecenv.py", "")
    code, errors = exit_of(command)
    assert code == 2 and message in errors


def test_an_isolated_python_is_refused():
    code, _, errors = outcome(sys.executable, "-I", "-m", "vecenv", "run", "-c", "pass")
    assert code == 2 and "PYTHONPATH" in errors


def test_help_has_each_option_of_ours(exit_of, monkeypatch):
    monkeypatch.setenv("COLUMNS", "1000")
    code, text = exit_of("--help")
    assert (
        code == 0 and "Seconds that a worker may be frozen. None turns it off. Default: 60." in text
    )
    assert "and recycle the workers" in text
    for name, option in inspect.signature(vecenv.AsyncVectorEnv).parameters.items():
        assert option.kind != option.KEYWORD_ONLY or f"--{name.replace('_', '-')}" in text
