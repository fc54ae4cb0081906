"""The turn that keeps pinning out of the driver while a capture begins or ends. test_on_gpu.py has the real race."""

import threading

import pytest

from firstfault.safe import _captures


class Graph:
    def begin(self, meanwhile=lambda: None):
        return meanwhile()

    def end(self, meanwhile=lambda: None):
        return meanwhile()

    begin, end = _captures._in_turn(begin, opens=True), _captures._in_turn(end, opens=False)


def another_thread_is_kept_out():
    got = []
    thread = threading.Thread(target=lambda: got.append(_captures.turn.acquire(blocking=False)))
    thread.start()
    thread.join()
    return got == [False]


def test_no_other_thread_has_the_turn_while_a_capture_begins_or_ends():
    graph = Graph()
    assert graph.begin(another_thread_is_kept_out)
    assert _captures.under_way()
    assert graph.end(meanwhile=another_thread_is_kept_out)
    assert not _captures.under_way()


def test_a_capture_that_fails_or_is_dropped_does_not_stay_open():
    graph = Graph()
    with pytest.raises(ZeroDivisionError):
        graph.begin(lambda: 1 / 0)
    assert not _captures.under_way()
    graph.begin()
    with pytest.raises(ZeroDivisionError):
        graph.end(lambda: 1 / 0)
    assert not _captures.under_way()
    Graph().begin()
    assert not _captures.under_way()
