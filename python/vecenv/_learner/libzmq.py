"""Finds the libzmq for vecenv-server and vecenv-gateway, which is pyzmq's."""

from __future__ import annotations

import ctypes
import os
import sys
from typing import Any


class _SymbolInfo(ctypes.Structure):
    """The C struct Dl_info."""

    _fields_ = (("file", ctypes.c_char_p), ("rest", ctypes.c_void_p * 3))


def _file_with(function: Any) -> str:
    info = _SymbolInfo()
    ctypes.CDLL(None).dladdr(function, ctypes.byref(info))
    return os.path.realpath(os.fsdecode(info.file))


def files() -> str:
    """Its libsodium and its libzmq, as the server's --libzmq takes them.

    It asks the dynamic linker, since pip, conda and Debian each keep them in another place.
    """
    import zmq.backend  # only now, so that a local pool does without it

    extension = ctypes.CDLL(sys.modules[zmq.backend.Context.__module__].__file__)
    try:
        return f"{_file_with(extension.sodium_init)}:{_file_with(extension.zmq_ctx_new)}"
    except AttributeError as error:
        raise ImportError(
            "vecenv uses pyzmq's libzmq and libsodium, but this pyzmq was built without sharing "
            "them. Run `pip install --force-reinstall --only-binary pyzmq pyzmq`."
        ) from error
