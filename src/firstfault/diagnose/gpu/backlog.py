"""Tells a GPU that works through a long queue from one that is stuck in a kernel.

The host cannot see kernels end without waiting for them. But if N launches are unfinished after T seconds, one of them
has run for T/N. Until that is long for a kernel, the wait proves nothing.
"""

from firstfault.diagnose.gpu.launches import is_nccl
from firstfault.evidence.case import Evidence
from firstfault.evidence.gpu import CudaProcess, GpuState

LONG_KERNEL_S = 2.0
KERNELS_IN_A_REPLAY = 64
# A queue of real work keeps the card's memory busy, so beyond this length an idle memory means a kernel that spins.
MOST_WITH_IDLE_MEMORY = 16


def working(evidence: Evidence) -> set[str]:
    """The stalled processes whose GPU may well be getting on with its work."""
    stalls = {stall.host: stall for stall in evidence.stalls}
    return {
        cuda.process
        for state in evidence.gpus
        if (stall := stalls.get(state.host))
        for cuda in state.processes
        if waited_s(cuda, stall.time, stall.seconds) < LONG_KERNEL_S * _queued(state, cuda)
    }


def behind_nccl(evidence: Evidence) -> set[str]:
    """The processes whose queue may hold a kernel of NCCL that no recording shows, on a card that does no other work.

    A launch counts as unfinished until a wait has seen it end, so a recording knows better. But it omits replays.
    """
    recorded = {recording.process for recording in evidence.recordings}
    return {
        cuda.process
        for state in evidence.gpus
        for cuda in state.processes
        if any(map(is_nccl, cuda.in_graphs + ([] if cuda.process in recorded else cuda.unfinished)))
        and not any(card.memory_busy for card in state.cards_of(cuda))
    }


def waited_s(cuda: CudaProcess, now: float, stalled_s: float) -> float:
    """How long the process has been inside the driver."""
    return max((now - call.time for call in cuda.pending if call.time), default=stalled_s)


def _queued(state: GpuState, cuda: CudaProcess) -> int:
    cards = state.cards_of(cuda)
    if cards and all(card.busy == 0 for card in cards):
        return 0
    queued = sum(launch.count * (KERNELS_IN_A_REPLAY if launch.kernel is None else 1) for launch in cuda.unfinished)
    memory_is_idle = cards and all(card.memory_busy == 0 for card in cards)
    return min(queued, MOST_WITH_IDLE_MEMORY) if memory_is_idle else queued
