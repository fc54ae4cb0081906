"""A stuck NCCL kernel of which no record tells: NCCL's RAS thread counts only launches, and may not answer at all.

A rank that waits in such a kernel waits for its peers, and is not to blame for that.
"""

from collections import defaultdict

from firstfault.diagnose.gpu import launches
from firstfault.diagnose.gpu.clients import Client, users_line
from firstfault.evidence.collectives import Recording
from firstfault.evidence.findings import Citation, Finding, Related
from firstfault.evidence.ranks import name_ranks
from firstfault.evidence.words import listing, sentence
from firstfault.knowledge import remedies


def waits_in_collective(client: Client) -> bool:
    unfinished = client.cuda.unfinished
    return bool(client.ranks) and any(map(launches.is_nccl, unfinished)) and not launches.users_own(unfinished)


def stuck_kernels(clients: list[Client], recordings: list[Recording]) -> Finding:
    """For a job in which at least one rank `waits_in_collective`."""
    ranks_in: dict[str, list[int]] = defaultdict(list)
    related = []
    for client in filter(waits_in_collective, clients):
        launch = next(filter(launches.is_nccl, reversed(client.cuda.unfinished)))
        operation = "".join((launch.kernel or "").split("_")[1:2]) or "a collective"  # ncclDevKernel_AllReduce_Sum...
        if operation not in ranks_in:
            related.append(Related(f"{sentence(client.name)} launched {operation} here.", users_line(launch.frames)))
        ranks_in[operation] += client.ranks
    sides = listing([f"{name_ranks(ranks)} in {operation}" for operation, ranks in ranks_in.items()])
    gone = sorted({rank for client in clients if client.process.status == 0 for rank in client.ranks})
    fewest, *others = sorted(ranks_in.values(), key=len)

    finding = Finding(cause="collective-mismatch", confidence="likely", summary="", library="NCCL", related=related)
    finding.evidence = [Citation(f"NCCL's kernels have not ended: {sides}", "the CUDA driver")]
    finding.remedies = [remedies.named("same-collectives")]
    if gone:
        finding.summary, finding.ranks = f"{sentence(name_ranks(gone))} ended, and left {sides} waiting.", gone
    elif others:
        finding.summary = f"The ranks wait in different collectives: {sides}."
        finding.ranks = sorted(fewest) if len(fewest) < len(others[0]) else []
    elif len(turns := _turns(clients, recordings)) > 1:
        standing = listing([f"{name_ranks(ranks)} in #{number}" for number, ranks in sorted(turns.items())])
        finding.summary = f"The ranks are out of step in {next(iter(ranks_in))}: {standing}."
        finding.why = (
            f"Collective #{min(turns)} has ended on some ranks and not on others, as happens when its count or data "
            "type differs. NCCL records neither, so nothing tells which side is right."
        )
        finding.location = related[0].location
    else:
        finding.cause, finding.confidence = "unknown", "possible"
        finding.summary = f"A collective does not finish: {sides}."
        unread = "" if recordings else "NCCL's counts could not be read. "
        finding.why = f"{unread}A peer may be missing, or sizes differ, or the network is down."
        finding.remedies = remedies.for_cause("transport")
    return finding


def _turns(clients: list[Client], recordings: list[Recording]) -> dict[int, list[int]]:
    """The ranks by the number of the collective that they are stuck in, where a single communicator leaves no doubt."""
    issued = {each.process: each.groups[0].issued for each in recordings if len(each.groups) == 1}
    turns: dict[int, list[int]] = defaultdict(list)
    for client in filter(waits_in_collective, clients):
        queued = [launch for launch in client.cuda.unfinished if launches.is_nccl(launch)]
        if sum(launch.count for launch in queued) == 1 and (number := issued.get(client.process.key)):
            turns[number] += client.ranks
    return turns
