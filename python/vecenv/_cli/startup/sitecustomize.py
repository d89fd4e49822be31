"""`vecenv run` puts this folder on PYTHONPATH, so each Python under it runs this as it starts.

That may be another Python than ours, so the syntax here is plain. Nothing is imported until the
script asks for Gymnasium or another stack: it may first want to set variables that NumPy reads as
it loads.
"""

import atexit
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# Those of ../switches.py, other than Gymnasium's own.
_STACKS = (
    "lerobot.sim.local_vector_env",
    "mo_gymnasium.wrappers.vector.wrappers",
    "stable_baselines3.common.vec_env.dummy_vec_env",
    "stable_baselines3.common.vec_env.subproc_vec_env",
    "tianshou.env.venvs",
    "torchrl.envs.batched_envs",
)


def _switch() -> None:
    try:
        from vecenv._cli.run import adopt_options
    except ImportError as error:
        print(
            f"vecenv run: process {os.getpid()} ({sys.executable}) keeps Gymnasium's "
            f"AsyncVectorEnv, since it cannot import vecenv: {error}",
            file=sys.stderr,
        )
    else:
        adopt_options()


def _switch_stack(module: str) -> None:
    try:
        # First by itself, so that the hook below has switched Gymnasium.
        __import__("vecenv")
        from vecenv._cli.run import switch_stack
    except ImportError:
        if "gymnasium" not in sys.modules:
            _switch()
    else:
        switch_stack(module)


def _report(pid: int, uses: str) -> None:
    """`uses` is a file that grows when any process of the run makes a vector env of ours."""
    try:
        is_unused = os.getpid() == pid and os.stat(uses).st_size == 0
    except OSError:
        return
    if is_unused:
        print(
            "vecenv run: nothing was switched, as the script made no vector env that vecenv "
            "replaces. See `vecenv run --help` for which those are, and for --sync.",
            file=sys.stderr,
        )


class _ImportHook:
    """An import finder that switches classes once their module has loaded.

    If vecenv is what imports Gymnasium, it waits for vecenv, which is only half there by then.
    """

    awaits_gymnasium = True

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "Any":
        if name not in _STACKS and not (self.awaits_gymnasium and name in ("gymnasium", "vecenv")):
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None:
                if hasattr(spec.loader, "exec_module"):
                    self._follow(name, spec.loader)
                return spec
        return None

    def _follow(self, name: str, loader: "Any") -> None:
        load = loader.exec_module

        def load_stack(module: "Any") -> None:
            loader.exec_module = load
            load(module)
            _switch_stack(name)

        def load_and_switch(module: "Any") -> None:
            loader.exec_module = load
            was_waiting, self.awaits_gymnasium = self.awaits_gymnasium, False
            try:
                load(module)
            finally:
                self.awaits_gymnasium = was_waiting
            if was_waiting and "gymnasium" in sys.modules:
                self.awaits_gymnasium = False
                _switch()

        loader.exec_module = load_stack if name in _STACKS else load_and_switch


sys.path[:] = [entry for entry in sys.path if entry != os.path.dirname(__file__)]
if "VECENV_RUN" in os.environ:
    _hook = _ImportHook()
    sys.meta_path.insert(0, _hook)
    if "gymnasium" in sys.modules:
        _hook.awaits_gymnasium = False
        _switch()
    _uses = os.environ.get("VECENV_RUN_USES", "").rpartition(" ")[2]
    if _uses.startswith(f"/proc/{os.getpid()}/"):
        atexit.register(_report, os.getpid(), _uses)

# Runs the module that this one hides. If there is none, Python takes the error to mean just that.
del sys.modules[__name__]
__import__(__name__)
