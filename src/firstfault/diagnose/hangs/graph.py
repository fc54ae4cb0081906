"""One wait-for graph over threads, processes and ranks."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from firstfault.diagnose import collectives, mpi
from firstfault.diagnose.hangs.components import dead_ends, shortest_path
from firstfault.diagnose.hangs.waiters import ON_RANKS, Waiter, Waiters
from firstfault.diagnose.roster import Roster
from firstfault.evidence.case import Evidence

_ENDS_THE_CHAIN = ("running", "sleep", "user", "idle", "parked", "stopped", "file", "socket", "unknown")


@dataclass(eq=False)
class Meeting:
    """A call that cannot end without the `absent` ranks. As a node of its own, it keeps the edges as few as the ranks.

    Without a `source` that recorded the call, the absent ranks are inferred from where the ranks stand.
    """

    what: str
    absent: Sequence[int]
    source: str | None = None


Node = Waiter | Meeting


class Graph:
    """An edge leads from a waiter to each thread that is likely to be the one that it waits for."""

    def __init__(self, evidence: Evidence) -> None:
        self.evidence = evidence
        self.roster = Roster(evidence)
        self.waiters = Waiters(evidence.stalls)
        self.picture = collectives.analyse(evidence) if evidence.recordings else None
        self.mains = {rank: root for root in self.waiters.roots if (rank := self.rank(root)) is not None}
        self._meetings: dict[object, Meeting] = {}
        self._in_mpi = {(wait.process, wait.tid): wait for wait in (mpi.waits(evidence) if evidence.mpi else ())}
        self._edges: dict[Node, list[Node]] = {}
        self._children = defaultdict(list)
        for process in evidence.processes:
            self._children[process.parent].append(process.key)

    def rank(self, waiter: Waiter) -> int | None:
        process = self.roster.get(waiter.key)
        return process.rank if process else None

    def successors(self, node: Node) -> list[Node]:
        if node not in self._edges:
            if isinstance(node, Meeting):
                self._edges[node] = [self.mains[rank] for rank in node.absent if rank in self.mains]
            else:
                meeting = self.meeting(node)
                self._edges[node] = [meeting] if meeting else list(self._awaited(node))
        return self._edges[node]

    def ends(self, others: list[Waiter]) -> list[list[Node]]:
        """The cycles and the single nodes at which the waits of the main threads and of `others` end."""
        return dead_ends([*self.waiters.roots, *others], self.successors)

    def involved(self) -> list[Waiter]:
        """The main threads, and every thread that `ends` found them to wait for."""
        return threads_in(list(self._edges))

    def path_to(self, goal: Waiter) -> list[Waiter]:
        """The threads through which the nearest main thread waits for `goal`, which comes last."""
        path = shortest_path(list[Node](self.waiters.roots), goal, self.successors)
        return [node for node in path if isinstance(node, Waiter)] or [goal]

    def meeting(self, waiter: Waiter) -> Meeting | None:
        """The call in which a thread waits for other ranks."""
        wait, rank = waiter.wait, self.rank(waiter)
        call = self._in_mpi.get((waiter.key, waiter.thread.tid))
        polls_mpi = call and wait.kind == "spin" and wait.noun != "file" and not self._able(waiter, [waiter.key])
        may_be_recorded = wait.kind == "gpu" or wait.noun == "a torch future"
        if waiter.thread.moving or not (polls_mpi or may_be_recorded or wait.kind in ON_RANKS):
            return None
        if call and not may_be_recorded:
            key: object = call.what, id(call.ranks)
            return self._meetings.setdefault(key, Meeting(call.what, call.ranks, "the MPI call's arguments"))
        if self.picture and rank is not None and (recorded := self.picture.wait_of.get(rank)):
            what = recorded.what_for(rank)
            if (key := (recorded, what)) not in self._meetings:
                self._meetings[key] = Meeting(what, recorded.absent, self.picture.ledger.source(rank))
            return self._meetings[key]
        if may_be_recorded:
            return self._unrecorded if wait.kind == "gpu" and waiter.key in self._behind_nccl else None
        key = wait.kind, wait.subject, wait.noun
        if key not in self._meetings:
            what = wait.subject or wait.noun or "a torch.distributed call"
            self._meetings[key] = Meeting(what, self._elsewhere(waiter))
        return self._meetings[key]

    @cached_property
    def _behind_nccl(self) -> set[str]:
        if not self.evidence.gpus:
            return set()
        from firstfault.diagnose.gpu.backlog import behind_nccl

        return behind_nccl(self.evidence)

    @cached_property
    def _unrecorded(self) -> Meeting | None:
        """An NCCL kernel that nothing counts, as in a graph's replay. It lacks the ranks that have launched none."""
        absent = [
            rank
            for rank, main in self.mains.items()
            if main.wait.kind not in (*ON_RANKS, "gpu") and main.key not in self._behind_nccl
        ]
        return Meeting("an NCCL call", absent, "the launches in the CUDA driver") if absent else None

    def missed_by(self, waiter: Waiter) -> str | None:
        """A call in which other ranks wait for this thread's rank."""
        rank = self.rank(waiter)
        return self._missed.get(rank) if rank is not None else None

    @cached_property
    def _missed(self) -> dict[int, str]:
        meetings = {meeting: rank for rank, main in self.mains.items() if (meeting := self.meeting(main))}
        missed = {}
        for meeting, waiting in reversed(meetings.items()):
            # A send or receive is named after its peer, who knows it better by its caller.
            call = re.sub(r"^(.*?) (from|to) rank \d+", rf"rank {waiting}'s \1", meeting.what)
            missed.update(dict.fromkeys(meeting.absent, call))
        return missed

    def _elsewhere(self, waiter: Waiter) -> list[int]:
        """The ranks that are not seen to wait for other ranks too."""
        kinds = ("rendezvous",) if waiter.wait.kind == "rendezvous" else ON_RANKS
        process = self.roster.get(waiter.key)
        size = (process and process.world_size) or 0
        waiting = {rank for rank, main in self.mains.items() if main.wait.kind in kinds and not main.process.leaving}
        return sorted({*self.mains, *range(size)} - waiting - {self.rank(waiter)})

    def _awaited(self, waiter: Waiter) -> list[Waiter]:
        wait = waiter.wait
        if waiter.thread.moving or wait.kind in _ENDS_THE_CHAIN or wait.orphaned or wait.noun == "file":
            return []
        if wait.holders:
            named = [other for party in wait.holders if party.tid for other in self.waiters.named(party)]
            named += self._able(waiter, [party.process for party in wait.holders if not party.tid])
            return named or ([waiter] if [party.process for party in wait.holders] == [waiter.key] else [])
        if wait.kind == "gpu":  # the device may be waiting for a thread that the driver has locked out
            return [other for other in self._able(waiter, [waiter.key]) if other.wait.kind == "lock"]
        return self._able(waiter, self.family(waiter) if wait.shared else [waiter.key])

    def _able(self, waiter: Waiter, processes: list[str]) -> list[Waiter]:
        """The other threads of some processes that have work of their own, and so may be awaited."""
        return [
            other
            for key in processes
            for other in self.waiters.of(key)
            if other is not waiter and not other.thread.periodic and other.wait.kind not in ("parked", "idle")
            if not _is_idle_helper(other)
        ]

    def family(self, waiter: Waiter) -> list[str]:
        """The principal that a thread works for, and all that it has started."""
        line = [waiter.key, *(process.key for process in self.roster.ancestors(waiter.key))]
        family = [next((key for key in line if any(each.process.principal for each in self.waiters.of(key))), line[0])]
        for key in family:
            family += self._children.get(key, [])
        return family


def _is_idle_helper(waiter: Waiter) -> bool:
    """A native library's own thread that waits for work, such as an allocator's or Arrow's."""
    is_foreign = bool(waiter.frames) and all(frame.native and not frame.user for frame in waiter.frames)
    return is_foreign and not waiter.is_main and waiter.wait.noun == "condition variable"


def threads_in(nodes: list[Node]) -> list[Waiter]:
    return [node for node in nodes if isinstance(node, Waiter)]
