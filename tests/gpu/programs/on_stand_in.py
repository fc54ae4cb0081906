"""Calls the stand-in driver as the CUDA runtime would. Runs on every Python that the agent can read."""

import ctypes
import sys
import threading

driver = ctypes.CDLL(sys.argv[1])
with_gil = ctypes.PyDLL(sys.argv[1])  # as torch's Event.query() calls it
address = ctypes.c_void_p()
driver.cuGetProcAddress_v2(b"cuLaunchKernel", ctypes.byref(address), 13000, ctypes.c_ulong(0), None)
signature = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p, *[ctypes.c_uint] * 7, *[ctypes.c_void_p] * 3)
launch = signature(address.value)
ARGUMENTS = 1, 2, 3, 4, 5, 6, 7, 8, 9, 10


def étape(kernel):
    launch(kernel, *ARGUMENTS)  # CULPRIT fault


def fault():
    launch(b"good", *ARGUMENTS)
    driver.cuCtxSynchronize()
    étape(b"bad_scatter")
    return driver.cuCtxSynchronize()


def late_fault():
    for _ in range(100_000):  # uses up the budget for stacks
        launch(b"good", *ARGUMENTS)
    return fault()


def on_stream(stream):
    return launch(b"usual", *ARGUMENTS[:7], stream, *ARGUMENTS[8:])  # CULPRIT usual


def after_many(stream):
    for _ in range(500_000):  # uses up the budget for stacks
        on_stream(8)
    driver.cuCtxSynchronize()
    return on_stream(stream) or driver.cuCtxSynchronize()


def usual_fault():
    return after_many(13)


def usual_refusal():
    return after_many(14)


def tuning():
    for _ in range(1000):
        launch(b"huge", *ARGUMENTS)
    return launch(b"good", *ARGUMENTS)


def runs_on():
    launch(b"endless", *ARGUMENTS)  # CULPRIT runs_on
    driver.cuCtxSynchronize()


def poll():
    with_gil.cuEventQuery(None)  # CULPRIT capture


def capture():
    driver.cuStreamBeginCapture_v2(ctypes.c_void_p(8), 0)  # CAPTURE
    thread = threading.Thread(target=poll, name="watchdog")
    thread.start()
    thread.join()
    return driver.cuStreamEndCapture(ctypes.c_void_p(8), None)  # NOTICED


driver.cuInit(0)
sys.exit(1 if globals()[sys.argv[2]]() else 0)
