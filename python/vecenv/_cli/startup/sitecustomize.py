"""`vecenv run` puts this folder on PYTHONPATH, so each Python under it runs this as it starts.

That may be another Python than ours, so the syntax here is plain. Nothing is imported until the
script asks for Gymnasium: it may first want to set variables that NumPy reads as it loads.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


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


class _ImportHook:
    """An import finder that switches classes once Gymnasium has loaded.

    If vecenv is what imports Gymnasium, it waits for vecenv, which is only half there by then.
    """

    is_active = True

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "Any":
        if name not in ("gymnasium", "vecenv") or not self.is_active:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None:
                if hasattr(spec.loader, "exec_module"):
                    self._follow(spec.loader)
                return spec
        return None

    def _follow(self, loader: "Any") -> None:
        load = loader.exec_module

        def load_and_switch(module: "Any") -> None:
            loader.exec_module = load
            was_active, self.is_active = self.is_active, False
            try:
                load(module)
            finally:
                self.is_active = was_active
            if was_active and "gymnasium" in sys.modules:
                self.is_active = False
                _switch()

        loader.exec_module = load_and_switch


sys.path[:] = [entry for entry in sys.path if entry != os.path.dirname(__file__)]
if "VECENV_RUN" in os.environ:
    if "gymnasium" in sys.modules:
        _switch()
    else:
        sys.meta_path.insert(0, _ImportHook())

# Runs the module that this one hides. If there is none, Python takes the error to mean just that.
del sys.modules[__name__]
__import__(__name__)
