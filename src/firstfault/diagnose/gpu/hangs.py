"""Hangs that end in the CUDA driver: a lock inside it, a lazy load behind a running kernel, or the kernel itself.

These sharpen the verdict of the wait graph, and so never call a job hung that it does not. None is proven, since a
kernel may end at any time.
"""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import takewhile

from firstfault.diagnose import hangs
from firstfault.diagnose.gpu import launches, nccl
from firstfault.diagnose.gpu.backlog import waited_s
from firstfault.diagnose.gpu.clients import Client, thread_phrase, users_line
from firstfault.diagnose.hangs.views import name_test
from firstfault.diagnose.roster import Roster, place
from firstfault.diagnose.verdict import Standing, Verdict
from firstfault.evidence.case import Evidence
from firstfault.evidence.findings import Cause, Citation, Finding, Related, Remedy
from firstfault.evidence.stacks import Frame
from firstfault.evidence.stalls import Stall, StalledThread
from firstfault.evidence.words import duration, sentence

_DRIVER_CALL = re.compile(r"_*(cu(?:da)?[A-Z][A-Za-z]+)")
_LOCKING = re.compile(r"pthread_(rwlock|mutex)_\w*lock|lll_lock_wait")
_POLLS = re.compile(r"(Stream|Event)Query|\.query\(")


@dataclass
class _Caller:
    """A thread that stands inside the driver, in `call`."""

    thread: StalledThread
    is_main: bool
    frames: list[Frame]
    call: str

    @property
    def name(self) -> str:
        return thread_phrase("MainThread" if self.is_main else self.thread.name, self.thread.tid)

    @property
    def is_locked_out(self) -> bool:
        return self.thread.wait.kind == "lock" or any(_LOCKING.search(frame.function) for frame in self.frames[:4])

    def cite(self) -> Citation:
        line = users_line(self.frames)
        state = "waits for a lock" if self.is_locked_out else "waits for the GPU"
        return Citation(
            f"{sentence(self.name)} {state} in {self.call}{f' at {place(line)}' if line else ''}", "its stack"
        )


class _Stuck:
    """A stalled process: its threads `inside` the driver, and the user's kernels that may still be running."""

    def __init__(self, client: Client, stall: Stall, inside: list[_Caller]) -> None:
        self.client, self.inside = client, inside
        self.suspects = launches.distinct(launches.users_own(client.cuda.unfinished))
        self.waited = duration(waited_s(client.cuda, stall.time, stall.seconds))

    def is_among(self, ranks: list[int]) -> bool:
        return self.client.process.rank in ranks

    def finding(self, cause: Cause, summary: str) -> Finding:
        finding = self.client.finding(cause, "likely", summary)
        finding.library, finding.evidence = "CUDA", [caller.cite() for caller in self.inside[:4]]
        for card in [card for card in self.client.cards if card.busy is not None][:1]:
            finding.evidence.append(Citation(f"GPU {card.index} is {card.busy}% busy after {self.waited}", "NVML"))
        return finding


def verdicts(evidence: Evidence, clients: list[Client]) -> Iterator[Verdict]:
    general = next(iter(hangs.verdicts(evidence)), None) if evidence.stalls else None
    if general is None or general.finding.severity != "error" or general.proven_hang:
        return
    blamed, callers = general.finding, _callers(evidence)
    stalls = {stall.host: stall for stall in evidence.stalls}
    stuck = [
        _Stuck(client, stall, callers.get(client.process.key, []))
        for client in clients
        if (stall := stalls.get(client.state.host))
    ]
    if blamed.cause in ("transport", "unknown"):
        findings = list(_odd_ones_out(stuck))
    elif blamed.cause in ("deadlock", "rank-stalled") and _ends_on_gpu(blamed):
        culprits = [each for each in stuck if each.client.process.key == general.process or each.is_among(blamed.ranks)]
        findings = [finding for each in culprits if (finding := _lock(each) or _lazy_load(each) or _runs_on(each))]
        in_collective = [each for each in culprits if nccl.waits_in_collective(each.client) and not _lock(each)]
        if culprits and in_collective == culprits:
            findings = [nccl.stuck_kernels(clients, evidence.recordings)]
    else:
        return
    if findings:
        finding = min(findings, key=lambda each: each.cause != "deadlock")
        finding.ranks = sorted({rank for each in findings if each.cause == finding.cause for rank in each.ranks})
        if test := next((each.test for stall in evidence.stalls for each in stall.processes if each.test), None):
            name_test(finding, test)
        consequences = [each for each in general.consequences if not set(each.ranks) & set(finding.ranks)]
        yield replace(general, finding=finding, standing=Standing.UNDERLYING, consequences=consequences)


def _ends_on_gpu(finding: Finding) -> bool:
    return bool(_driver_call(finding.stack) or (finding.location and _POLLS.search(finding.location.code or "")))


def _odd_ones_out(stuck: list[_Stuck]) -> Iterator[Finding]:
    """Every rank has queued the collective. One may be held up by its driver, or by a kernel that the others lack."""
    queued = [each for each in stuck if each.client.cuda.unfinished]
    holders = Counter(kernel for each in queued for kernel in {launch.kernel for launch in each.suspects})
    for each in queued:
        each.suspects = [launch for launch in each.suspects if 2 * holders[launch.kernel] <= len(queued)]
        if finding := _lock(each):
            yield finding
        elif each.suspects and (finding := _runs_on(each)):
            finding.confidence = "possible"
            yield finding


def _driver_call(frames: list[Frame]) -> str | None:
    """The outermost call of CUDA under the user's code, if the thread is inside the driver."""
    if not any("/libcuda.so" in (frame.library or "") for frame in frames):
        return None
    inner = takewhile(lambda frame: not (frame.user and frame.line), frames)
    calls = [match[1] for frame in inner if frame.native and (match := _DRIVER_CALL.match(frame.function))]
    return calls[-1] if calls else None


def _callers(evidence: Evidence) -> dict[str, list[_Caller]]:
    callers: dict[str, list[_Caller]] = {}
    roster = Roster(evidence)
    for stall in evidence.stalls:
        for process, thread, frames in stall.threads():
            if not thread.moving and (call := _driver_call(frames)):
                callers.setdefault(process, []).append(_Caller(thread, thread.tid == roster.pid(process), frames, call))
    return callers


def _eager_loading(client: Client) -> list[Remedy]:
    if client.cuda.settings.get("CUDA_MODULE_LOADING") == "EAGER":
        return []
    return [Remedy("Load all kernels at start-up, with CUDA_MODULE_LOADING=EAGER.", {"CUDA_MODULE_LOADING": "EAGER"})]


def _lock(stuck: _Stuck) -> Finding | None:
    client, inside = stuck.client, stuck.inside
    waiters = [caller for caller in inside if caller.is_locked_out]
    others = [caller for caller in inside if not caller.is_locked_out]
    if not waiters or not others:
        return None
    waiter = waiters[0]
    owners = {party.tid for party in waiter.thread.wait.holders}
    holder = next((caller for caller in others if caller.thread.tid in owners), others[0])
    summary = (
        f"Deadlock inside libcuda{client.suffix('in')}: {holder.name} holds the driver's lock in {holder.call}, "
        f"and {waiter.name} needs it for {waiter.call}."
    )
    finding = stuck.finding("deadlock", summary)
    if holder.thread.tid not in owners and len(others) > 1:
        finding.confidence = "possible"
    finding.thread, finding.stack = holder.thread.name, holder.frames
    finding.location = users_line(holder.frames) or users_line(waiter.frames)
    finding.why = (
        f"{holder.call} keeps the lock while it waits for the GPU. "
        f"If a running kernel waits for what {waiter.name} is about to do, neither can end."
    )
    finding.related = [Related(f"{sentence(waiter.name)} waits for the lock.", users_line(waiter.frames))]
    finding.related += launches.related(stuck.suspects[:3], ", and may still be running")
    is_load = re.search("Launch|Module|Library|Func|Kernel", holder.call)
    fix = Remedy(f"Make the call to {holder.call} before such a kernel starts, or after it has ended.")
    finding.remedies = [*(_eager_loading(client) if is_load else []), fix]
    if "Free" in holder.call:
        fix.text += " cudaFreeAsync, or a pool of buffers, does not wait for the device."
    return finding


def _lazy_load(stuck: _Stuck) -> Finding | None:
    """Loading waits for running kernels, and holds up all later work. That matters only for work on another stream."""
    client, remedies = stuck.client, _eager_loading(stuck.client)
    blocked = [
        (running, load.use)
        for load in client.cuda.loads
        for running in reversed(stuck.suspects)
        if running.sequence < load.use.sequence and set(load.streams) - {running.stream}
    ]
    # A load on the running kernel's own stream is likelier to be that of the stuck kernel, than to be stuck itself.
    blocked.sort(key=lambda pair: pair[0].stream == pair[1].stream)
    if not blocked or not remedies:
        return None
    running, loaded = blocked[0]
    summary = (
        f"Deadlock{client.suffix('in')}: {launches.name(loaded)} cannot be loaded while {launches.name(running)} runs, "
        "and later work queues behind the load."
    )
    finding = stuck.finding("deadlock", summary)
    finding.location, finding.stack = users_line(loaded.frames), loaded.frames
    finding.why = (
        "CUDA loads a kernel lazily, at its first use, and loading waits for the device to fall idle. If the running "
        "kernel waits for work that was queued after the load, nothing can move."
    )
    finding.related = launches.related([running], ", and has not been seen to end")
    finding.remedies = [
        *remedies,
        Remedy("Or use each kernel once, or call cudaFuncGetAttributes on it, before one that waits starts."),
    ]
    return finding


def _runs_on(stuck: _Stuck) -> Finding | None:
    client, inside, seconds = stuck.client, stuck.inside, stuck.waited
    if not (suspects := stuck.suspects or launches.distinct(client.cuda.unfinished)):
        return None
    line = users_line(suspects[0].frames) if len(suspects) == 1 else None
    if len(suspects) == 1:
        summary = f"{sentence(launches.name(suspects[0]))}{client.suffix('in')} has been running for {seconds}."
    else:
        summary = f"A kernel{client.suffix('in')} runs on: the GPU has not finished its work for {seconds}."
    finding = stuck.finding("rank-stalled", summary)
    waiting = inside[0].frames if inside else []
    finding.location, finding.stack = line or users_line(waiting), suspects[0].frames if line else waiting
    finding.why = "The line shown launched it." if line else "The line shown only waits for it."
    finding.why += " This is no proven hang: the kernel may be in an endless loop, or wait for a flag, or only be slow."
    finding.related = [] if line else launches.related(suspects[:6], ", and may be the one")
    finding.remedies = [
        Remedy("Check the kernel's loop bounds, and whatever it waits for. If it is only slow, raise --stall.")
    ]
    if not line and not client.cuda.launches_block:
        text = "With CUDA_LAUNCH_BLOCKING=1 the job stops at the line that launches it."
        finding.remedies.append(Remedy(text, {"CUDA_LAUNCH_BLOCKING": "1"}, kind="investigate"))
    return finding
