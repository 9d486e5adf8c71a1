"""For real processes that share a job: the stand-in for the network, and what befalls them in their n-th search."""

import time

from helpers.predict_cases import SquareFinder
from sora_det.inference import detector
from sora_det.survey import pairs


def find_squares(searches=None, *actions):
    """After so many searches, take the actions."""
    finder, pending = SquareFinder(), list(actions)
    find = finder._find

    def find_after_actions(*arguments):
        while pending and finder.seen == searches:
            pending.pop(0)()
        return find(*arguments)

    finder._find = find_after_actions
    detector.open_runtimes = lambda *_, **__: [finder]


def in_matching(matches, action):
    find_ties, calls = pairs.find_ties, []

    def counted(*arguments):
        calls.append(1)
        if len(calls) > matches:
            action()
        return find_ties(*arguments)

    pairs.find_ties = counted


def wait_for(path):
    deadline = time.monotonic() + 120
    while not path.exists():
        assert time.monotonic() < deadline, path
        time.sleep(0.02)
