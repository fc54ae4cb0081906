"""Faults on the GPU and in its driver. CUDA reports an error to whoever asks next: these go back to its source."""

from collections.abc import Iterator

from firstfault.diagnose.gpu import capture, devices, hangs, hardware, kernels, memory, refusals
from firstfault.diagnose.gpu.clients import clients_of
from firstfault.diagnose.verdict import Verdict
from firstfault.evidence.case import Evidence


def verdicts(evidence: Evidence) -> Iterator[Verdict]:
    clients = clients_of(evidence)
    for family in (hardware, capture, kernels, memory, refusals, devices, hangs):
        yield from family.verdicts(evidence, clients)
