"""Ranks that never arrived, as far as recordings alone can tell: who they are, but not what holds them."""

from firstfault.diagnose.collectives.ledger import POINT_TO_POINT
from firstfault.diagnose.collectives.picture import Picture, cite_wait, consequences, edges, last_call, verb
from firstfault.diagnose.collectives.waits import Wait
from firstfault.diagnose.verdict import Standing, Verdict
from firstfault.evidence.findings import Citation, Finding, Related, Remedy
from firstfault.evidence.ranks import name_ranks
from firstfault.evidence.words import count, sentence

_WATCH = Remedy(
    "Dumps do not show what a rank does between collectives. A watched run gives the line that it is stuck on.",
    kind="investigate",
    command="firstfault run -- COMMAND",
)


def absence(picture: Picture) -> Verdict | None:
    recorded = [rank for rank in picture.roots if rank in picture.ledger.calls]
    # A rank whose device has failed may have queued all its calls, and so seem to wait like any other.
    if not picture.roots or any(rank in picture.lagging for rank in recorded):
        recorded = sorted({*recorded, *picture.lagging})
    if not picture.roots and not recorded:
        recorded = _left_behind(picture)
    if recorded:
        finding = _stalled(picture, recorded)
    elif picture.roots and len(picture.ledger.calls) > 1:
        finding = _unrecorded(picture)
    elif picture.waits:
        finding = _unexplained(picture)
    else:
        return None
    followed = consequences(picture, finding.ranks) if finding.ranks else []
    # Any fault that says why the rank stopped explains more; a timeout on another rank explains less.
    time = None if finding.cause == "unknown" else 0.0
    return Verdict(finding, "hung", Standing.SYMPTOM, time, consequences=followed, waits=edges(picture))


def _left_behind(picture: Picture) -> list[int]:
    """Ranks that others wait for, and that alone still show a call which all other members have finished."""
    alone = {
        wait.waiters[0] for wait in picture.waits if not wait.absent and len(wait.waiters) == 1 and wait.call.number
    }
    return sorted(alone & {rank for wait in picture.waits for rank in wait.absent})


def _waits_for(picture: Picture, ranks: list[int]) -> list[Wait]:
    wanted = set(ranks)
    waits = [wait for wait in picture.waits if not wanted.isdisjoint(wait.absent) and not wanted >= set(wait.waiters)]
    return sorted(waits, key=lambda wait: wait.call.operation in POINT_TO_POINT)


def _stalled(picture: Picture, culprits: list[int]) -> Finding:
    waits = _waits_for(picture, culprits)
    failing = [rank for rank in culprits if rank in picture.lagging]
    calls = {wait.what for wait in waits if wait.call.operation not in POINT_TO_POINT}
    what = calls.pop() if len(calls) == 1 and not failing else "the calls that other ranks wait in"
    why = "Following every wait through its group ends here. The other ranks only wait."
    remedies = [Remedy(f"Read what {name_ranks(culprits)} logged last.", kind="investigate"), _WATCH]
    if failing:
        why += (
            f" {sentence(verb(failing, 'shows', 'show'))} calls as unfinished that other ranks have finished, "
            "as happens after an error on the GPU."
        )
        remedies[0].text = f"Look for a CUDA error in the log of {name_ranks(failing)}, and for an Xid in dmesg there."
    return Finding(
        cause="rank-stalled",
        confidence="likely" if any(wait.call.pending for wait in waits) else "possible",
        summary=f"{sentence(name_ranks(culprits))} {'stopped, and ' if failing else ''}never reached {what}.",
        why=why,
        ranks=culprits,
        pid=picture.roster.pid(picture.process(culprits[0])) if len(culprits) == 1 else None,
        related=[Related(f"{verb(w.waiters, 'waits', 'wait')} here", w.location) for w in waits[:1] if w.location],
        evidence=[_standing(picture, rank) for rank in culprits[:3]] + [cite_wait(picture, wait) for wait in waits[:3]],
        remedies=remedies,
    )


def _standing(picture: Picture, rank: int) -> Citation:
    if rank in picture.lagging:
        team, lag = picture.lagging[rank]
        return picture.cite(rank, f"Rank {rank} has not seen {count(lag, 'finished call')} of {team.label} end.")
    if wait := picture.wait_of.get(rank):
        return picture.cite(rank, f"Rank {rank} alone has not seen {wait.what} end.")
    latest = last_call(picture, rank)
    return picture.cite(rank, f"Rank {rank} has no unfinished call{f'; its last was {latest}' if latest else ''}.")


def _unrecorded(picture: Picture) -> Finding:
    """A rank without a dump may have been waiting too. Of several, name only one that alone holds up many."""
    waits = _waits_for(picture, picture.roots)
    telling = [wait for wait in waits if len(wait.absent) == 1 and len(wait.waiters) > 1]
    culprits = sorted({wait.absent[0] for wait in telling}) if len(picture.roots) > 1 else picture.roots
    suspects = culprits or picture.roots
    return Finding(
        cause="rank-stalled" if culprits else "unknown",
        confidence="likely" if len(picture.roots) == 1 else "possible",
        summary=f"Every wait leads to {name_ranks(suspects)}, which left no usable dump.",
        why="A rank that has died, or is stuck too deeply to answer, writes no dump. A lost file looks the same.",
        ranks=culprits,
        evidence=[cite_wait(picture, wait) for wait in (telling or waits)[:3]],
        remedies=[Remedy(f"Read the log of {name_ranks(suspects)}, and dmesg there.", kind="investigate"), _WATCH],
    )


def _unexplained(picture: Picture) -> Finding:
    full = next((wait for wait in picture.waits if not wait.absent and len(wait.waiters) > 1), None)
    if full is None:
        return Finding(
            cause="unknown",
            confidence="possible",
            summary=f"{sentence(verb(picture.wait_of, 'waits', 'wait'))}, and the dumps do not show for whom.",
            evidence=[cite_wait(picture, wait) for wait in picture.waits[:3]],
            remedies=[Remedy("Give the dumps of all ranks together.", kind="investigate"), _WATCH],
        )
    return Finding(
        cause="unknown",
        confidence="possible",
        summary=f"Every rank of {full.team.label} made the same {full.call.operation}, and it had not finished.",
        why="No rank is missing and none disagrees. That leaves the network, a GPU that is stuck in an earlier kernel, "
        "or a dump taken while the job was still running.",
        location=full.location,
        evidence=[cite_wait(picture, full)],
        remedies=[
            Remedy("Look for transport errors in NCCL's own log.", {"NCCL_DEBUG": "INFO"}, kind="investigate"),
            _WATCH,
        ],
    )
