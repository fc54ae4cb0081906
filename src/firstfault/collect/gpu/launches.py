"""Which launches may still be on the device, and where each came from."""

from collections import defaultdict

from firstfault.collect.gpu.journal import PENDING, Entry, Journal
from firstfault.collect.gpu.sites import Sites
from firstfault.evidence.gpu import CudaProcess, DriverCall, Launch, Load
from firstfault.evidence.stacks import Frame
from firstfault.unwind.names import readable

PER_THREAD_STREAM = 2
MOST_LAUNCHES = 256
MOST_LOADS = 16
_MOST_USUAL_SITES = 4
_LONGEST_SYMBOL = 400


class Launches:
    def __init__(self, journal: Journal, sites: Sites) -> None:
        self._journal, self._sites = journal, sites
        self._usual: dict[int, list[int]] = defaultdict(list)
        self._captured: list[tuple[int, int]] = []
        for site, kernel, captured in journal.sites():
            if captured:
                self._captured.append((kernel, site))
            else:
                self._usual[kernel].append(site)

    def describe(self, calls: list[Entry], facts: CudaProcess) -> None:
        """Fill in what `facts` says about launches, as things stood after `calls`."""
        pending = [call for call in calls if call.result == PENDING]
        facts.pending = [
            DriverCall(call.name, call.tid, call.time, self._group([call])[0] if call.launches or call.loads else None)
            for call in pending
        ]
        launched, facts.truncated = unfinished(calls)
        if facts.launches_block:
            launched, facts.truncated = [call for call in pending if call.launches and not call.captured], False
        groups: dict[tuple[int, int, int], list[Entry]] = defaultdict(list)
        for entry in launched:
            groups[entry.subject, entry.site, entry.stream].append(entry)
        latest = sorted(groups.values(), key=lambda group: group[-1].sequence)[-MOST_LAUNCHES:]
        facts.truncated |= len(latest) < len(groups)
        facts.unfinished = [launch for group in sorted(latest) for launch in self._group(group)]
        if any(launch.kernel is None for launch in facts.unfinished):
            facts.in_graphs = [self._launch(kernel, site) for kernel, site in self._captured[-MOST_LAUNCHES:]]
        frees = [call.sequence for call in calls if call.name == "cuMemFree" and call.subject and call.result == 0]
        facts.freed = max(frees, default=0)
        later = [call for call in calls if launched and call.sequence > launched[0].sequence]
        facts.loads = [
            Load(self._group([load])[0], sorted({call.stream for call in later[index:] if call.stream}))
            for index, load in [(index, call) for index, call in enumerate(later) if call.loads][-MOST_LOADS:]
        ]

    def _group(self, entries: list[Entry]) -> list[Launch]:
        """One launch; or, where no stack was taken, one for each place that the kernel is known to be launched from."""
        first = entries[0]
        sites = [first.site] if first.site else self._usual[first.subject][:_MOST_USUAL_SITES] or [0]
        launches = [self._launch(first.subject, site) for site in sites]
        for launch in launches:
            launch.count = len(entries) if launch is launches[0] else 0
            launch.sequence, launch.stream = first.sequence, first.stream
            launch.exact, launch.first = bool(first.site), first.loads
        return launches

    def _launch(self, kernel: int, site: int) -> Launch:
        symbol = self._journal.text(kernel)
        frames = _around_users_code(self._sites.frames(site))
        return Launch(readable(symbol) if kernel else None, symbol[:_LONGEST_SYMBOL], frames)


def _around_users_code(frames: list[Frame]) -> list[Frame]:
    """There may be hundreds of launches, so keep the user's innermost frames, and nvcc's stub inside them."""
    return [frame for frame in frames if (frame.user and frame.line) or "device_stub" in frame.function][:5]


def unfinished(calls: list[Entry]) -> tuple[list[Entry], bool]:
    """The launches that no later wait has seen end, and whether there may be more from before `calls` begin."""
    launches: list[Entry] = []
    waited: set[tuple[int, int]] = set()
    for call in reversed(calls):
        if call.result != 0 or call.captured:
            continue
        if call.name == "cuCtxSynchronize":
            return launches[::-1], False
        if call.name in ("cuStreamSynchronize", "cuMemcpyDtoH"):
            waited.add(_stream(call))
        elif call.launches and _stream(call) not in waited:
            launches.append(call)
    lost_some = bool(calls) and calls[0].sequence > 1
    return launches[::-1], lost_some and any(_stream(launch) not in waited for launch in launches)


def _stream(call: Entry) -> tuple[int, int]:
    return call.stream, call.tid if call.stream == PER_THREAD_STREAM else 0
