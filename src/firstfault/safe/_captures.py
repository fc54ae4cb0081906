"""Knows when torch captures a graph, since the driver can crash if a stream is touched just as its capture begins."""

import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch

# Held while a capture begins or ends. A finaliser may ask for it in the thread that has it.
turn = threading.RLock()
_open: "weakref.WeakSet[Any]" = weakref.WeakSet()


def under_way() -> bool:
    """The answer holds for as long as the caller has `turn`."""
    return bool(_open)


@functools.cache
def watch() -> None:
    """Torch has no hook for this, so its two methods are wrapped."""
    for graph in (torch.cuda.CUDAGraph, getattr(getattr(torch, "accelerator", None), "Graph", None)):
        if graph is not None:
            graph.capture_begin = _in_turn(graph.capture_begin, opens=True)  # type: ignore[method-assign]
            graph.capture_end = _in_turn(graph.capture_end, opens=False)  # type: ignore[method-assign]


def _in_turn(method: Callable[..., Any], opens: bool) -> Callable[..., Any]:
    @functools.wraps(method)
    def in_turn(graph: Any, *arguments: Any, **options: Any) -> Any:
        with turn:
            _open.discard(graph)
            result = method(graph, *arguments, **options)
            if opens:
                _open.add(graph)
            return result

    return in_turn
