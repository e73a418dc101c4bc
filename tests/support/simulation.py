"""A worker and a service in simulated time, around the store's real scripts: an hour passes without a sleep."""

import heapq
import itertools
import math
import time
from typing import NamedTuple

import msgspec

from paceq.store import pack
from paceq.store.arguments import ExchangeArgs
from paceq.store.lease import describe
from paceq.store.records import Permit, Report, Result, Timing

SUCCESS = pack(Result("succeeded", 1))


class Reply(NamedTuple):
    seconds: float
    refused: bool = False
    retry_after: float | None = None
    overloaded: bool = False


class Call(NamedTuple):
    time: float
    item: object
    reply: Reply


class Simulation:
    """`service(time, item)` gives each call's `Reply`. Times count from 0; exchanges are at least `tick` apart."""

    def __init__(self, job, service, slots=16, tick=0.02):
        self.store, self.service, self.slots, self.tick = job.broker.store, service, slots, tick
        self.now, self.calls = 0.0, []
        self._origin = time.time()
        self.store.connection.clock = lambda: self._origin + self.now
        self._info = describe(slots, [job.queue_name], [job.actor_name], [])
        self._running, self._order, self._numbers = [], itertools.count(), itertools.count(1)

    def run(self, seconds):
        end = self.now + seconds
        while self.now < end:
            look_again = self._exchange()
            due = min(self.now + look_again, self._running[0][0] if self._running else end, end)
            self.now = max(due, self.now + self.tick)
        return self

    def idle(self, seconds):
        """Let time pass with no worker."""
        self.store.release("simulated", "stopped")
        self._running, self._numbers = [], itertools.count(1)
        self.now += seconds

    def accepted(self, start=0, end=float("inf")):
        return [call for call in self.calls if start <= call.time < end and not call.reply.refused]

    def peak(self, start):
        """The most calls in progress at once, from this time on."""
        edges = [edge for call in self.calls for edge in ((call.time, 1), (call.time + call.reply.seconds, -1))]
        edges.sort()
        levels = itertools.accumulate(change for _, change in edges)
        return max(level for (when, _), level in zip(edges, levels, strict=True) if when >= start)

    def _reports(self):
        reports, plain = [], {}
        while self._running and self._running[0][0] <= self.now:
            _, _, lane, entry, claimed, permit, reply = heapq.heappop(self._running)
            if reply.refused:
                report = Report(lane, [], "throttled", permit=permit, retry_after=reply.retry_after, runs=[])
                reports.append(report)
            else:
                report = plain.setdefault(lane, Report(lane, [], "succeeded", keep=60, runs=[]))
                report.blobs += 1
            report.ids.append(entry.id)
            report.runs.append(Timing(claimed, reply.seconds, reply.overloaded))
        return [*reports, *plain.values()]

    def _exchange(self):
        reports = self._reports()
        free = self.slots - len(self._running)
        args = ExchangeArgs("simulated", next(self._numbers), "nowhere simulated", free, reports, 0.005, self._info)
        reply, entries = self.store.exchange(args, [SUCCESS] * sum(each.blobs for each in reports))
        entries = iter(entries)
        for grant in reply.grants:
            for offset, entry in zip(grant.starts or [0] * grant.count, entries, strict=False):
                start, item = self.now + offset, msgspec.json.decode(entry.payload)
                answer, permit = self.service(start, item), Permit(reply.time + offset, grant.allowance)
                self.calls.append(Call(start, item, answer))
                job = (grant.lane, entry, reply.time, permit, answer)
                heapq.heappush(self._running, (start + answer.seconds, next(self._order), *job))
        return reply.look_again


def metered(quota, seconds=0.02, says_when=True):
    """A service with a quota of examples/service.py."""

    def service(now, _):
        if wait := quota.wait(now, 1):
            return Reply(0.005, refused=True, retry_after=math.ceil(wait) if says_when else None)
        quota.spend(now, 1)
        return Reply(seconds)

    return service


class Capacity:
    """A service that works on `size` calls at once, and queues the rest."""

    def __init__(self, size, duration):
        self._free_at, self.duration = [0.0] * size, duration

    def __call__(self, now, _):
        end = max(now, self._free_at[0]) + self.duration()
        heapq.heapreplace(self._free_at, end)
        return Reply(end - now)
