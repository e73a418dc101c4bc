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
    """Counts how many threads are in `hold` at once."""

    def __init__(self):
        self.now = self.peak = 0
        self._lock = threading.Lock()

    def hold(self, seconds):
        with self._lock:
            self.now += 1
            self.peak = max(self.peak, self.now)
        time.sleep(seconds)
        with self._lock:
            self.now -= 1
