"""Imports the native extension, which the plain wheel lacks."""

import os
from glob import glob
from importlib import import_module
from types import ModuleType

# Where NVIDIA's wheels put their libraries. native/build.rs has the extension look there.
_NVIDIA = os.path.join(os.path.dirname(os.path.dirname(__file__)), "nvidia")


def native() -> ModuleType:
    name = f"{__package__}._native"
    try:
        module = import_module(name)
    except ModuleNotFoundError as error:
        if error.name != name:
            raise
    else:
        _load_nvrtc_builtins()
        return module
    raise ImportError(
        "this install of recogem has only the clients and the export. `recogem.load` and the "
        "command need the wheel for Linux, recogem-*-cp310-abi3-*.whl. Install it with "
        "`pip install --force-reinstall --no-deps FILE`, or run `pip install ./python` in a "
        "checkout with Rust 1.95 or later"
    )


def _load_nvrtc_builtins() -> None:
    """NVRTC opens this library by name, and does not look beside itself."""
    for path in glob("*/lib/libnvrtc-builtins.so.*", root_dir=_NVIDIA):
        import ctypes

        ctypes.CDLL(os.path.join(_NVIDIA, path))
