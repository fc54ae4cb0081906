"""The few driver calls that pinning needs, made so that they cannot break a graph capture on any thread."""

import contextlib
import ctypes
import functools
from collections.abc import Iterator
from ctypes import byref, c_int, c_size_t, c_uint, c_void_p

import torch

from firstfault.safe import _captures

_CAPTURE_MODE_RELAXED = 2
_REGISTER_PORTABLE_AND_MAPPED = 3
_EVENT_DISABLE_TIMING = 2
_ERROR_NOT_READY = 600
_LEGACY_STREAM = 1
_POOL_SIZE, _POOL_PRIORITIES = 32, 4  # kStreamsPerPool and max_compile_time_stream_priorities in c10/cuda/CUDAStream.h


def usable() -> bool:
    """Whether this process can use NVIDIA's driver, which a child forked after CUDA started cannot."""
    if torch.version.cuda is None:
        return False
    return not torch.cuda._is_in_bad_fork() and torch.cuda.is_available()


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _check(status: int) -> None:
    if status:
        name = ctypes.c_char_p()
        _driver().cuGetErrorName(status, byref(name))
        raise OSError(f"the CUDA driver answered {(name.value or b'an unknown error').decode()}")


@contextlib.contextmanager
def relaxed() -> Iterator[None]:
    """Declare this thread's calls unrelated to any capture. By default, pinning would invalidate other threads'."""
    mode = c_int(_CAPTURE_MODE_RELAXED)
    _check(_driver().cuThreadExchangeStreamCaptureMode(byref(mode)))
    try:
        yield
    finally:
        _driver().cuThreadExchangeStreamCaptureMode(byref(mode))


@functools.cache
def _primary_context(device: int) -> c_void_p:
    context = c_void_p()
    _check(_driver().cuDevicePrimaryCtxRetain(byref(context), device))
    return context


@contextlib.contextmanager
def _on(device: int) -> Iterator[ctypes.CDLL]:
    with _captures.turn, relaxed():
        _check(_driver().cuCtxPushCurrent_v2(_primary_context(device)))
        try:
            yield _driver()
        finally:
            _driver().cuCtxPopCurrent_v2(byref(c_void_p()))


def _devices_in_use() -> list[int]:
    return list(filter(torch._C._cuda_hasPrimaryContext, range(torch.cuda.device_count())))  # type: ignore[attr-defined]


def register(address: int, size: int) -> int:
    """Pin a range for all devices, and return the device to unregister it with.

    A new thread's current device is 0, where another rank may need the memory that a context would take.
    """
    torch.cuda.init()  # type: ignore[no-untyped-call]
    _captures.watch()
    device = (_devices_in_use() or [torch.cuda.current_device()])[0]
    with _on(device) as driver:
        _check(driver.cuMemHostRegister_v2(c_void_p(address), c_size_t(size), c_uint(_REGISTER_PORTABLE_AND_MAPPED)))
    return device


def unregister(address: int, device: int) -> None:
    with _on(device) as driver:
        _check(driver.cuMemHostUnregister(c_void_p(address)))


@functools.cache
def _markers(device: int) -> list[tuple[c_void_p, c_void_p]]:
    """Every stream that torch can hand out on a device, each with an event. A full turn leaves its pool as it was."""
    streams = {_LEGACY_STREAM}
    for priority in range(_POOL_PRIORITIES):
        streams |= {torch.cuda.Stream(device, -priority).cuda_stream for _ in range(_POOL_SIZE)}  # type: ignore[no-untyped-call]
    markers = [(c_void_p(stream), c_void_p()) for stream in streams]
    for _, event in markers:
        _check(_driver().cuEventCreate(byref(event), _EVENT_DISABLE_TIMING))
    return markers


class Fence:
    """Passes once the work that is now queued on torch's streams is done. Fences share events: use one at a time.

    Torch tracks copies only for memory of its own, and waiting for a whole device or context invalidates every
    capture on it, in any mode. So each stream gets an event, and nothing ever waits.
    """

    def __init__(self) -> None:
        self._unmarked: dict[int, list[tuple[c_void_p, c_void_p]]] = {}
        self._marked: dict[int, list[c_void_p]] = {}
        for device in _devices_in_use():
            with _on(device):
                self._unmarked[device], self._marked[device] = _markers(device), []

    def passed(self) -> bool:
        """Mark the streams that have no mark yet, and tell whether all have reached theirs."""
        for device, marked in self._marked.items():
            with _on(device) as driver:
                if _captures.under_way():
                    return False
                self._unmarked[device] = _mark(driver, self._unmarked[device], marked)
                while marked and driver.cuEventQuery(marked[-1]) != _ERROR_NOT_READY:
                    marked.pop()
        return not any(self._unmarked.values()) and not any(self._marked.values())


def _mark(
    driver: ctypes.CDLL, markers: list[tuple[c_void_p, c_void_p]], marked: list[c_void_p]
) -> list[tuple[c_void_p, c_void_p]]:
    """Record each stream's event into `marked`, and return the markers that must wait for a capture to end.

    Those are captures that did not begin in torch's Python. An event that was recorded in one must not be queried, so
    the check follows the record. The legacy stream is checked first too: a blocking stream's capture forbids it.
    """
    status = c_int()
    status_pointer, record, is_capturing = byref(status), driver.cuEventRecord, driver.cuStreamIsCapturing
    postponed = []
    for stream, event in markers:
        off_limits = stream.value == _LEGACY_STREAM and is_capturing(stream, status_pointer)
        if off_limits or record(event, stream) or is_capturing(stream, status_pointer) or status.value:
            postponed.append((stream, event))
        else:
            marked.append(event)
    return postponed
