"""Events to the supervisor, by way of the C agent. Importing ctypes and json would cost more than all of the hook."""

from __future__ import annotations

import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_LIBRARY = os.path.join(os.path.dirname(os.path.dirname(os.path.dirname(__file__))), "libfirstfault.so")
_ESCAPES = {code: f"\\u{code:04x}" for code in (*range(32), ord('"'), ord("\\"))}

_ffi: Any = None
_functions: dict[str, int] = {}


def connect() -> None:
    """Find the agent, which loads it if the preload was taken out of the environment."""
    global _ffi
    _ffi = __import__("_ctypes")
    library = _ffi.dlopen(_LIBRARY, os.RTLD_NOW)
    for name in ("emit", "hooked", "never_captured"):
        _functions[name] = _ffi.dlsym(library, f"firstfault_{name}")


def emit(kind: str, data: dict[str, Any], hold: bool = False) -> None:
    """Send an event; with `hold`, wait until the supervisor has handled it. This never raises."""
    try:
        members = _encode(data)[1:-1].encode("utf-8", "replace")
        _ffi.call_function(_functions["emit"], (kind.encode(), members, int(hold)))
    except Exception:
        pass


def set_hooked(hooked: bool) -> None:
    """Tell the agent whether it may call into this interpreter."""
    _ffi.call_function(_functions["hooked"], (int(hooked),))


def never_captured() -> bool:
    """Whether this process is known to have used CUDA without capturing a graph."""
    return bool(_ffi.call_function(_functions["never_captured"], ()))


def _encode(value: Any) -> str:
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, int):
        return int.__repr__(value)
    if isinstance(value, float) and value - value == 0:
        return float.__repr__(value)
    if value is None or isinstance(value, float):
        return "null"
    if isinstance(value, dict):
        return "{" + ",".join([f"{_encode(str(key))}:{_encode(item)}" for key, item in value.items()]) + "}"
    if isinstance(value, (list, tuple, set, frozenset)):
        return "[" + ",".join([_encode(item) for item in value]) + "]"
    return '"' + str(value).translate(_ESCAPES) + '"'
