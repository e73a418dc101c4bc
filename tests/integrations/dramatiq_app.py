"""An application written for Dramatiq. Only `make_broker` knows of paceq."""

import asyncio
import json
import os
import time
from types import SimpleNamespace

import dramatiq
import redis
from dramatiq.brokers.redis import RedisBroker
from dramatiq.middleware import AsyncIO, CurrentMessage, GroupCallbacks, Shutdown, SkipMessage
from dramatiq.rate_limits import ConcurrentRateLimiter
from dramatiq.rate_limits.backends import RedisBackend as LimiterBackend
from dramatiq.results import Results
from dramatiq.results.backends import RedisBackend

import paceq


def make_broker(url, name, engine, flavour):
    """The "json" flavour has `AsyncIO` and Dramatiq's result backend. "pickle" has no `AsyncIO`, and paceq's."""
    broker = RedisBroker(url=url, namespace=name) if engine == "reference" else paceq.Broker(url, name)
    if flavour == "json":
        broker.add_middleware(AsyncIO())
    client = redis.Redis.from_url(url, socket_timeout=None)  # the backend blocks for longer than the default allows
    backend = RedisBackend(client=client, namespace=name) if flavour == "json" else paceq.ResultBackend()
    broker.add_middleware(Results(backend=backend, store_results=True))
    return broker


def build(url, name, engine, flavour):
    encoder = dramatiq.JSONEncoder() if flavour == "json" else dramatiq.PickleEncoder()
    dramatiq.set_encoder(encoder)
    broker, client = make_broker(url, name, engine, flavour), redis.Redis.from_url(url)
    dramatiq.set_broker(broker)
    limiters = LimiterBackend(client=client)

    def note(topic, fact):
        return client.rpush(f"{name}-notes:{topic}", json.dumps(fact))

    def notes(topic):
        return [json.loads(fact) for fact in client.lrange(f"{name}-notes:{topic}", 0, -1)]

    def recorder(label):
        """A middleware that notes each of its hooks, for a message with the option `topic`."""

        def hook(event):
            def record(self, broker, message, **details):
                if topic := message.options.get("topic"):
                    note(topic, f"{label} {event}" + (" error" if details.get("exception") else ""))

            return record

        events = ["before_process_message", "after_process_message", "after_skip_message"]
        events += ["before_ack", "after_ack", "before_nack", "after_nack"]
        return type(label, (dramatiq.Middleware,), {event: hook(event) for event in events})()

    class Meddle(dramatiq.Middleware):
        @property
        def actor_options(self):
            return {"meddle"}

        def before_process_message(self, broker, message):
            match message.options.get("meddle"):
                case "skip":
                    raise SkipMessage("not wanted")
                case "fail":
                    message.fail()
                case "crash":
                    raise RuntimeError("a hook's own bug")
                case "inject":
                    message.kwargs["b"] = 100
                case "keep":
                    message.options["store_results"] = True
                case "postpone":
                    del message.options["meddle"]
                    broker.enqueue(message, delay=10)
                    raise SkipMessage("later")

    for middleware in CurrentMessage(), GroupCallbacks(limiters), recorder("outer"), recorder("inner"), Meddle():
        broker.add_middleware(middleware)

    @dramatiq.actor
    def add(a, b=0):
        return a + b

    @dramatiq.actor
    def tell(topic, fact=None):
        note(topic, fact)

    @dramatiq.actor(queue_name="other")
    def callback(message, detail):
        note(message["args"][0], detail)

    @dramatiq.actor(min_backoff=1, max_backoff=10, max_retries=2, throws=KeyError)
    def flaky(topic, failures, error="ValueError"):
        retries = CurrentMessage.get_current_message().options.get("retries", 0)
        if note(f"{topic} tries", retries) <= failures:
            raise {"ValueError": ValueError, "KeyError": KeyError}[error]("no")
        return "fine"

    @dramatiq.actor(min_backoff=3_600_000)
    def come_back(topic):
        if note(topic, time.time()) == 1:
            raise dramatiq.Retry(delay=100)

    @dramatiq.actor
    def whoami():
        message = CurrentMessage.get_current_message()
        return [message.message_id, message.actor_name, message.queue_name, message.message_timestamp]

    @dramatiq.actor
    def extend():
        CurrentMessage.get_current_message().options["pipe_target"] = tell.message("extended").asdict()
        return "step"

    @dramatiq.actor(max_retries=0, notify_shutdown=True)
    def spin(topic):
        try:
            note(topic, "started")
            while True:
                time.sleep(0.01)
        except Shutdown:
            note(topic, "notified")

    @dramatiq.actor(max_retries=0)
    async def nap(seconds):
        await asyncio.sleep(seconds)
        return CurrentMessage.get_current_message().message_id

    def overlap(topic):
        note(topic, client.incr(f"{name}-inside:{topic}"))
        time.sleep(0.02)
        client.decr(f"{name}-inside:{topic}")

    @dramatiq.actor(min_backoff=10, max_backoff=30, max_retries=None)
    def locked(topic):
        with ConcurrentRateLimiter(limiters, f"{name}-mutex", limit=1).acquire():
            overlap(topic)

    if engine != "reference":
        limited = dramatiq.actor(overlap, concurrency=1)

    class Base(dramatiq.GenericActor):
        class Meta:
            abstract = True

        def perform(self, n):
            return n * self.factor

    class Triple(Base):
        factor = 3

        class Meta:
            queue_name = "other"

    class Loud(dramatiq.Actor):
        def __call__(self, *args, **kwargs):
            return super().__call__(*args, **kwargs).upper()

    @dramatiq.actor(actor_class=Loud)
    def greet(who):
        return f"hello {who}"

    return SimpleNamespace(**locals())


if "DRAMATIQ_APP" in os.environ:
    globals().update(vars(build(*json.loads(os.environ["DRAMATIQ_APP"]))))
