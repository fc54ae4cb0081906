"""Talking about launches, and telling the user's own kernels from those of well-tried libraries."""

import re

from firstfault.diagnose.gpu.clients import users_line
from firstfault.evidence.findings import Related
from firstfault.evidence.gpu import Launch
from firstfault.evidence.words import sentence

_OF_LIBRARY = re.compile(
    r"^_ZN\d*(2at6native|3cub|6thrust|7cutlass|5cudnn|\d+_GLOBAL__N_\w+?_(SoftMax|Activation\w*|layer_norm\w*)_cu_)"
    r"|cublas|cudnn|cutlass|xmma|nvjet|^(volta|turing|ampere|hopper|sm\d+)_|gem[mv]\w*_kernel|splitKreduce|ncclDevKernel"
    r"|^cupy_"
)


def is_nccl(launch: Launch) -> bool:
    return (launch.kernel or "").startswith("nccl")


def has_replay(launches: list[Launch]) -> bool:
    return any(launch.kernel is None for launch in launches)


def short_name(function: str) -> str:
    return function.rpartition("::")[2]


def users_own(launches: list[Launch]) -> list[Launch]:
    """Replays count too: a graph may hold anything."""
    return [launch for launch in launches if not _OF_LIBRARY.search(launch.symbol) and not is_nccl(launch)]


def distinct(launches: list[Launch]) -> list[Launch]:
    """One for each kernel and line, however often and by whatever path it was reached."""
    return list({(launch.kernel, users_line(launch.frames)): launch for launch in launches}.values())


def name(launch: Launch) -> str:
    """`kernel scatter`, or what stands for it."""
    if launch.kernel is None:
        return "a kernel in a replayed CUDA graph"
    return f"kernel {short_name(launch.kernel)}" if launch.kernel else "a kernel"


def related(launches: list[Launch], remark: str = "") -> list[Related]:
    return [
        Related(f"{sentence(name(launch))} was launched {'here' if line else 'by a library'}{remark}.", line)
        for launch in launches
        for line in [users_line(launch.frames)]
    ]
