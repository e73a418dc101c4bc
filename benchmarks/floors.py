"""A send and a round trip beside bare loops, which make the same trips to Redis and do nothing else.

The loops keep no priority, limit or lease, and check nothing. So they show how much of paceq's time is that of the
sockets and of Redis itself, which no tuning of paceq can win back. All are timed in short turns, in one run.
"""

import os
import statistics
import sys
import time
from collections import defaultdict

import dramatiq
import hiredis
import redis
from dramatiq.brokers.redis import RedisBroker

import paceq
from benchmarks import work
from benchmarks.harness import daemon, process, row, script_seconds, store, table

TURNS = 15

# `send` has the commands that a send cannot do without: it reads the clock and the stored format, makes sure that the
# job is new, stores it, puts it in line, counts it, and wakes any idle worker.
LIBRARY = """#!lua name=bare
redis.register_function('send', function(_, words)
  local id, time = words[1], redis.call('TIME')
  redis.call('HGET', 'meta', 'format')
  if redis.call('EXISTS', 'done:' .. id) == 1 or redis.call('HSETNX', 'entries', id, words[2]) == 0 then return id end
  redis.call('ZADD', 'waiting', time[1] + time[2] / 1e6, id)
  redis.call('HINCRBY', 'counts', 'waiting', 1)
  if redis.call('ZPOPMIN', 'idle')[1] then redis.call('RPUSH', 'inbox:worker', '') end
  return id
end)
redis.register_function('claim', function()
  local id = redis.call('ZPOPMIN', 'waiting')[1]
  local entry = redis.call('HGET', 'entries', id)
  redis.call('HDEL', 'entries', id)
  redis.call('HSET', 'held', id, entry)
  return {id, entry}
end)
redis.register_function('commit', function(_, words)
  redis.call('HDEL', 'held', words[1])
  redis.call('SET', 'done:' .. words[1], words[2], 'EX', 60)
  redis.call('ZADD', 'idle', 0, 'worker')
  return redis.call('RPUSH', 'inbox:caller', words[2])
end)
"""


class Bare:
    """One socket, with none of a client's work around a command."""

    def __init__(self):
        self._socket = redis.ConnectionPool.from_url(os.environ["PACEQ_URL"], socket_timeout=None).make_connection()

    def call(self, *words):
        self._socket.send_packed_command([hiredis.pack_command(words)], False)
        return self._socket.read_response()

    def send(self):
        self.call("FCALL", "send", 0, os.urandom(18).hex(), "e" * 100)

    def round_trip(self):
        self.send()
        self.call("BLPOP", "inbox:caller", 0)

    def serve(self):
        """Be a worker of one thread. Like paceq's, it is woken, claims the job, and commits it."""
        while self.call("BLPOP", "inbox:worker", 0):
            self.call("FCALL", "commit", 0, *self.call("FCALL", "claim", 0))


def in_turns(server, calls, count, pause=0):
    """Return the microseconds of each call by its name: the median of all its time, and the mean of its time in Lua."""
    whole, in_lua = defaultdict(list), defaultdict(float)
    for _ in range(TURNS):
        for name, call in calls.items():
            before = script_seconds(server)
            for _ in range(count):
                if pause:
                    time.sleep(pause)
                began = time.perf_counter()
                call()
                whole[name].append(time.perf_counter() - began)
            in_lua[name] += script_seconds(server) - before
    return {name: (1e6 * statistics.median(whole[name]), 1e6 * in_lua[name] / len(whole[name])) for name in calls}


def rows(what, times):
    for name, (whole, in_lua) in times.items():
        yield row(f"{what}: {name}", "", f"{whole:,.0f} µs, of which {in_lua:,.0f} in Lua", None)


def sends():
    with store() as server:
        bare, stock = Bare(), dramatiq.actor(print, broker=RedisBroker(url=server.url))
        bare.call("FUNCTION", "LOAD", LIBRARY)
        calls = {"paceq": lambda: work.echo.send(1), "Dramatiq": lambda: stock.send(1), "a bare loop": bare.send}
        yield from rows("One send", in_turns(server, calls, 300))


def round_trips():
    with store() as server, daemon(server, "benchmarks.work"):
        bare = Bare()
        bare.call("FUNCTION", "LOAD", LIBRARY)
        bare.call("ZADD", "idle", 0, "worker")
        with process(sys.executable, "-c", "from benchmarks.floors import Bare; Bare().serve()"):
            bare.round_trip()
            calls = {"paceq": lambda: paceq.result(work.echo.send(1)), "a bare loop": bare.round_trip}
            yield from rows("One job's round trip", in_turns(server, calls, 15, pause=0.005))


def measure():
    return [*sends(), *round_trips()]


if __name__ == "__main__":
    print(table(measure()))
