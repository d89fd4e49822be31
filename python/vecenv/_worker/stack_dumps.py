"""Makes a worker write its Python stack to the supervisor's file however it ends.

faulthandler covers signals. `os._exit` runs no handler of any kind, so it is patched.
"""

import faulthandler
import os
from os import _exit
from typing import NoReturn


def install(stack_file: int, stack_signal: int) -> None:
    def exit_with_stack(code: int) -> NoReturn:
        faulthandler.dump_traceback(stack_file)
        _exit(code)

    def stop_in_child() -> None:
        faulthandler.disable()
        faulthandler.unregister(stack_signal)
        os._exit = _exit

    faulthandler.enable(stack_file)
    faulthandler.register(stack_signal, stack_file)
    os._exit = exit_with_stack  # type: ignore[assignment]
    os.register_at_fork(after_in_child=stop_in_child)
