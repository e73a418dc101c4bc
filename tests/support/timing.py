"""Judging limits by what jobs saw for themselves."""

import threading
import time


def busiest(times, period, costs=None):
    """The most starts, or the most cost, in any window of `period`."""
    events = sorted(zip(times, costs or [1] * len(times), strict=True))
    most = total = first = 0
    for when, cost in events:
        total += cost
        while events[first][0] <= when - period:
            total -= events[first][1]
            first += 1
        most = max(most, total)
    return most


class Gauge:
    """Counts how many threads are in `hold` at once.

    With `expect`, the first threads stay until so many are inside together. A test can then assert that a bound was
    reached, however slowly the machine starts threads.
    """

    def __init__(self, expect=0):
        self.now = self.peak = 0
        self._expect = expect
        self._changed = threading.Condition()

    def hold(self, seconds):
        with self._changed:
            self.now += 1
            self.peak = max(self.peak, self.now)
            self._changed.notify_all()
            if not self._changed.wait_for(lambda: self.peak >= self._expect, 30):
                self._expect = 0  # The test will fail on the peak, so the others need not wait too.
        time.sleep(seconds)
        with self._changed:
            self.now -= 1
