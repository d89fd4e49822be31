"""Real vecenv-servers on loopback, for tests."""

import os
import re
import signal
import subprocess
import tempfile
from pathlib import Path

import cloudpickle

from support import TESTS, wait_until
from vecenv._learner import server_program

NATIVE = "native/CartPole-v1"


def run_server(*flags):
    """For a command line that ends by itself."""
    command = [*server_program.command(), *map(str, flags)]
    return subprocess.run(command, capture_output=True, text=True, timeout=60)


def as_served(factories):
    """The --env for a list of factories, which the server finds in the current folder."""
    with tempfile.NamedTemporaryFile("w", suffix=".py", prefix="m", dir=".", delete=False) as file:
        file.write(f"import pickle\nFACTORIES = pickle.loads({cloudpickle.dumps(factories)!r})\n")
    return f"{Path(file.name).stem}:FACTORIES"


class Server:
    def __init__(self, env, *flags, bind="tcp://127.0.0.1:*", launcher=()):
        self._command = [*launcher, *server_program.command(), "--env", env, "--no-trial"]
        self._command += map(str, flags)
        self.endpoint = bind
        self.start()

    def start(self):
        """After the first time, on the same port."""
        variables = {
            "PYTHONPATH": os.pathsep.join([os.getcwd(), str(TESTS)]),
            "XDG_STATE_HOME": os.getcwd(),
        }
        with tempfile.NamedTemporaryFile(suffix=".log", dir=".", delete=False) as log:
            self._log = Path(log.name).resolve()
            self.process = subprocess.Popen(
                [*self._command, "--bind", self.endpoint], stderr=log, env=os.environ | variables
            )
        self.endpoint = self.await_line(r"ready on (\S+)")[1]

    @property
    def log(self):
        return self._log.read_text()

    def await_line(self, pattern):
        wait_until(lambda: self.process.poll() is not None or re.search(pattern, self.log))
        found = re.search(pattern, self.log)
        assert found, self.log
        return found

    def kill(self):
        self.process.kill()
        self.process.wait()

    def stop(self):
        if self.process.poll() is None:
            self.process.send_signal(signal.SIGCONT)
            self.process.terminate()
            assert self.process.wait(90) == 0, self.log
