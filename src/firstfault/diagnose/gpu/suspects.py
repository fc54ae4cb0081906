"""Narrows a kernel's fault down among the launches that no synchronisation had seen end."""

import re
from dataclasses import dataclass
from pathlib import PurePosixPath

from firstfault.diagnose.gpu import launches
from firstfault.diagnose.gpu.clients import users_line
from firstfault.evidence.findings import Confidence, Location
from firstfault.evidence.gpu import CudaProcess, KernelReport, Launch

_SAYS_NOTHING = {"kernel", "kernels", "operator", "cuda", "impl", "lambda", "unknown", "native", "at"}
_WITNESSES = {
    "assert": "The assert that failed belongs to this kernel",
    "core dump": "The GPU core dump names this kernel",
    "compute-sanitizer": "It is the kernel that compute-sanitizer names",
}


@dataclass
class Suspects:
    """Where they all come from one `line`, `confidence` and `why` say how that was singled out."""

    launches: list[Launch]
    confidence: Confidence = "likely"
    why: str = ""

    @property
    def line(self) -> Location | None:
        lines = {users_line(launch.frames) for launch in self.launches}
        return lines.pop() if len(lines) == 1 else None


def narrow(cuda: CudaProcess, report: KernelReport | None) -> Suspects:
    unfinished = launches.distinct(cuda.unfinished)
    if report and (named := _named_by(report, unfinished + launches.distinct(cuda.in_graphs))):
        is_sure = cuda.launches_block or all(launch.exact and _is_named(launch, report) for launch in named)
        in_graph = "" if named[0] in unfinished else ", which ran when the graph that captured it was replayed"
        return Suspects(named, "certain" if is_sure else "likely", f"{_WITNESSES[report.source]}{in_graph}.")
    if cuda.launches_block:
        confidence: Confidence = "likely" if launches.has_replay(unfinished) else "certain"
        return Suspects(unfinished, confidence, "Launches were blocking, and this one failed.")
    only = Suspects(unfinished, "likely", "No other line had launched anything since the last synchronisation.")
    if only.line and not cuda.truncated:
        return only
    own = [] if _is_in_torch(report) else launches.users_own(unfinished)
    if len(own) == 1:
        return Suspects(own, "likely", "All other kernels since the last synchronisation are those of libraries.")
    if len(since := [launch for launch in own if launch.sequence > cuda.freed or launch.count != 1]) == 1:
        why = "The others came before memory was freed without an error, and freeing usually waits for the device."
        return Suspects(since, "possible", why)
    untried = [launch for launch in own if launch.first]
    if len(untried) == 1 and sum(launch.kernel == untried[0].kernel for launch in own) == 1:
        return Suspects(untried, "possible", "Of those since the last synchronisation, it alone had never run before.")
    return Suspects(own or unfinished)


def _named_by(report: KernelReport, candidates: list[Launch]) -> list[Launch]:
    """An assert in a lambda or a helper does not name its kernel, but in torch its file shares words with it."""
    named = [launch for launch in candidates if _is_named(launch, report)]
    if named or not (report.frame and _is_in_torch(report)):
        return named
    words = _words(f"{PurePosixPath(report.frame.file or '').stem} {report.function}")
    scores = [
        2 * len(words & _words(launch.kernel or "")) + any(word in launch.symbol.lower() for word in words)
        for launch in candidates
    ]
    best = max(scores, default=0)
    return [launch for launch, score in zip(candidates, scores, strict=True) if score == best > 0]


def _is_named(launch: Launch, report: KernelReport) -> bool:
    return launches.short_name(launch.kernel or "") == launches.short_name(report.function)


def _is_in_torch(report: KernelReport | None) -> bool:
    return bool(report and report.frame and "/aten/" in (report.frame.file or ""))


def _words(text: str) -> set[str]:
    return {word.lower() for word in re.findall(r"[A-Z]?[a-z]{2,}", text)} - _SAYS_NOTHING
