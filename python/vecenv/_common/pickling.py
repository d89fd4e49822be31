"""Pickles for what C cannot read, and for exceptions.

cloudpickle copies a class from the main module or from inside a function. The receiver would then
have two classes of one name, and `except` and `isinstance` would miss. So such a class or function
is sent by address as well, and the copy is used only if the receiver lacks the original. In
another learner's processes, which may load a saved state, the original is found by its name.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import io
import os
import pickle
import sys
import traceback
import types
import zlib
from collections.abc import Iterable
from typing import Any

import cloudpickle
from gymnasium.error import ResetNeeded

from vecenv._common.errors import VecEnvError

# The types that the native runtime reports by name.
_NATIVE_ERRORS: dict[str, type[Exception]] = {
    kind.__name__: kind
    for kind in (AttributeError, ImportError, MemoryError, ResetNeeded, TypeError, ValueError)
}


_NONCE = os.urandom(8)
_served_learner = b""


def learner_id() -> bytes:
    """The same in a learner and in the workers of all its pools."""
    return _served_learner or _NONCE + os.getpid().to_bytes(4, "little")


def work_for(learner: bytes) -> None:
    global _served_learner
    _served_learner = learner


def all_classes() -> Iterable[type]:
    found: dict[int, type] = {}
    pending = [object]
    while pending:
        new = {
            id(kind): kind for kind in type.__subclasses__(pending.pop()) if id(kind) not in found
        }
        found.update(new)
        pending += new.values()
    return found.values()


@functools.lru_cache(maxsize=256)
def _class_at(address: int, name: str) -> type | None:
    return next((k for k in all_classes() if id(k) == address and k.__qualname__ == name), None)


@functools.lru_cache(maxsize=256)
def _only_one_named(module: str, name: str) -> Any:
    """No module holds what a function defines, or what came in a factory's pickle."""
    # Each time that cloudpickle loads a class again, it leaves an empty twin as garbage.
    gc.collect()
    every: list[Any] = [own for own in gc.get_objects() if type(own) is types.FunctionType]
    every += all_classes()
    found = [own for own in every if own.__qualname__ == name and own.__module__ == module]
    return found[0] if len(found) == 1 else None


def find_original(
    module: str,
    name: str,
    address: int,
    trust_name: bool,
    copy: bytes | None,
    learner: bytes | None = None,
) -> Any:
    """Unpickles a class or function: as this process's own if it has it, else from the copy."""
    named: Any = sys.modules.get(module)
    for part in name.split("."):
        named = getattr(named, part, None)
    if learner in (None, learner_id()):
        found = named if id(named) == address else _class_at(address, name)
    else:
        is_own = getattr(named, "__module__", None) == module
        found = named if is_own else _only_one_named(module, name)
    if found is not None:
        return found
    if named is not None and (trust_name or copy is None):
        return named
    if copy is None:
        raise pickle.UnpicklingError(f"{module}.{name} is unknown here, and could not be copied")
    return pickle.loads(copy)


def _copy_of(definition: Any) -> bytes | None:
    with contextlib.suppress(Exception):
        return bytes(cloudpickle.dumps(definition))
    return None


_cached_copy_of = functools.lru_cache(maxsize=256)(_copy_of)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    to_learner = False
    refused: tuple[type, ...] = ()

    def reducer_override(self, obj: Any) -> Any:
        if issubclass(type(obj), self.refused):
            raise pickle.PicklingError(f"a {type(obj).__name__} is not to be copied")
        is_class = isinstance(obj, type)
        if is_class or isinstance(obj, types.FunctionType):
            name = obj.__qualname__
            if is_class if "<" in name else obj.__module__ == "__main__":
                # The learner has the original, so a stale copy will do for it.
                copy = (_cached_copy_of if self.to_learner else _copy_of)(obj)
                place = obj.__module__, name, id(obj)
                return find_original, (*place, self.to_learner, copy, learner_id())
        return super().reducer_override(obj)


def _dumps(value: Any, to_learner: bool, refused: tuple[type, ...] = ()) -> bytes:
    file = io.BytesIO()
    pickler = _Pickler(file)
    pickler.to_learner, pickler.refused = to_learner, refused
    pickler.dump(value)
    return file.getvalue()


def dumps_for_worker(value: Any) -> bytes:
    return _dumps(value, to_learner=False)


def dumps_for_learner(value: Any) -> bytes:
    with contextlib.suppress(Exception):
        # Several times faster, and the same unless it names something in the main module.
        plain = pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
        if b"__main__" not in plain:
            return plain
    return _dumps(value, to_learner=True)


def dumps_without(value: Any, refused: tuple[type, ...]) -> bytes:
    """For the learner. It fails if the value holds an instance of one of these."""
    return _dumps(value, True, refused)


def pack_traits(traits: dict[str, Any]) -> tuple[bool, bytes]:
    """Pickles an env's spaces and metadata. An image space holds four arrays of the image's size,
    which compress to almost nothing."""
    pickled = dumps_for_learner(traits)
    is_large = len(pickled) > 1 << 14
    return is_large, zlib.compress(pickled, 1) if is_large else pickled


def unpack_traits(packed: tuple[bool, bytes]) -> Any:
    is_compressed, data = packed
    return pickle.loads(zlib.decompress(data) if is_compressed else data)


def _unconstructed(kind: type[BaseException], args: Any, attributes: Any) -> BaseException:
    error = kind.__new__(kind)
    error.args = args
    vars(error).update(attributes)
    return error


class _WithoutConstructor:
    """Pickle rebuilds an exception by calling its class, which may want other arguments."""

    def __init__(self, error: BaseException) -> None:
        self.error = error

    def __reduce__(self) -> tuple[Any, ...]:
        return _unconstructed, (type(self.error), self.error.args, vars(self.error))


def _text_of(error: BaseException) -> str:
    with contextlib.suppress(Exception):
        return str(error)
    return "<str() failed>"


def format_error(error: BaseException) -> str:
    return "".join(traceback.format_exception(type(error), error, error.__traceback__))


def error_texts(error: BaseException) -> dict[str, Any]:
    """The error as the C API gives it."""
    texts = {
        "type": type(error).__qualname__,
        "message": _text_of(error),
        "traceback": format_error(error),
    }
    return {key: text.encode(errors="backslashreplace").decode() for key, text in texts.items()}


def describe_error(error: BaseException) -> dict[str, Any]:
    """The error's texts, and a pickle of it if one loads as the same type."""
    description = error_texts(error)
    for form in (_WithoutConstructor(error), error):
        with contextlib.suppress(Exception):
            pickled = dumps_for_learner(form)
            copy = pickle.loads(pickled)
            is_faithful = _text_of(copy) == _text_of(error)
            if type(copy) is type(error) and (is_faithful or "pickle" not in description):
                description["pickle"] = pickled
    return description


class RemoteTraceback(Exception):
    """Shows a worker's traceback, as the cause of the exception that it raised."""


def rebuild_error(env: int, description: dict[str, Any]) -> BaseException:
    kind, message = description["type"], description["message"]
    if "traceback" not in description:
        return _NATIVE_ERRORS.get(kind, RuntimeError)(f"env {env}: {message}")
    try:
        error: BaseException = pickle.loads(description["pickle"])
    except Exception:
        return VecEnvError(
            f"env {env} raised {kind}: {message}\nIt could not be pickled, so here is its "
            f"traceback instead.\n{description['traceback']}"
        )
    return with_origin(error, env, description)


def with_origin(error: BaseException, env: int, description: dict[str, Any]) -> BaseException:
    error.__cause__ = RemoteTraceback(f"in env {env}:\n{description['traceback']}")
    with contextlib.suppress(AttributeError, TypeError):
        error.__notes__ = [*getattr(error, "__notes__", ()), f"Raised in env {env}."]
    return error
