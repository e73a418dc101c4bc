"""The Dramatiq broker."""

import logging
import time
from collections.abc import Callable
from numbers import Real
from typing import Any, NamedTuple

import dramatiq
import msgspec
from dramatiq import Actor, Message, Middleware
from dramatiq.common import q_name
from dramatiq.errors import QueueJoinTimeout
from dramatiq.middleware import default_middleware

from paceq import lazy
from paceq.context import running
from paceq.errors import BacklogFull, InvalidInput
from paceq.options.call import FOLLOW_UPS
from paceq.options.middleware import RateLimit
from paceq.options.policy import KEEP_FAILED, Policy, parse_when_full
from paceq.results import ResultBackend
from paceq.store import Store, pack
from paceq.store.connection.urls import Client
from paceq.store.records import Entry, Route, Send
from paceq.store.waits import Wait
from paceq.units import is_amount
from paceq.values import messages, notes
from paceq.values.signature import Signature

# Jobs declared with no broker of their own, by name. They follow whichever broker is the global one.
unbound_jobs: dict[str, Actor[Any, Any]] = {}

# Each is called with the broker, the job's name and a count, whenever this process adds jobs to a store.
on_sent: list[Callable[["Broker", str, int], None]] = []

# Each is called with a broker's store just before it closes, so that higher layers can end their use of it.
on_close: list[Callable[[Store], None]] = []

# Outcomes report failures. Without this, a program that sets up no logging gets a bare line for each as well.
logging.getLogger("dramatiq.middleware.retries").addHandler(logging.NullHandler())

# These have no hook around a send. Calling them all the same would take a tenth of its time.
_NO_ENQUEUE_HOOKS = {RateLimit, *(kind for kind in default_middleware if kind.__module__.startswith("dramatiq."))}


class Full(NamedTuple):
    """A send that is to wait for room in its backlog. `look` tries it again."""

    topic: str
    look: Callable[[str], Message[Any] | None]
    timeout: float | None
    error: BacklogFull


class Broker(dramatiq.Broker):
    """Keeps jobs in Redis, and lets them out only as their limits allow. It touches no server until it is used.

    >>> dramatiq.set_broker(paceq.Broker(url="redis://localhost:6379/0"))

    `url` defaults to PACEQ_URL, else the local store; `namespace` to PACEQ_NAMESPACE, else "paceq".
    """

    # Only on the default broker: Dramatiq's `Broker.__init__` as it was last seen, and the middleware that it gave.
    _made_by: object = None
    _given: set[type]

    def __init__(
        self,
        url: str | None = None,
        namespace: str | None = None,
        client: Client | None = None,
        middleware: list[Middleware] | None = None,
    ) -> None:
        self.store = Store(url, namespace, client)
        self.on_declared: list[Callable[[], None]] = []  # for the workers that are running
        middleware = [kind() for kind in default_middleware] if middleware is None else list(middleware)
        self._limits = next((each for each in middleware if isinstance(each, RateLimit)), RateLimit())
        super().__init__(middleware if self._limits in middleware else [*middleware, self._limits])
        self._results = ResultBackend(self)

    def _follow_patches(self) -> None:
        """Give the default broker any middleware that a new broker would now get.

        Sentry, for one, adds its middleware by patching `Broker.__init__`. An application cannot do that before
        the default broker is made, since a worker makes it before it imports the application.
        """
        if self._made_by is None or self._made_by is (current := vars(dramatiq.Broker)["__init__"]):
            return
        self._made_by = current
        for place, each in enumerate(Broker().middleware):
            if type(each) not in {*self._given, *map(type, self.middleware)}:
                self._given.add(type(each))
                self.add_middleware(each)
                self.middleware.insert(place, self.middleware.pop())

    # Actors

    def declare_actor(self, actor: Actor[Any, Any]) -> None:
        self._limits.adopt(actor)
        super().declare_actor(actor)
        for notify in list(self.on_declared):
            notify()

    def declare_alias(self, alias: str, actor_name: str) -> None:
        """Run the jobs that were sent as `alias` as this actor's, under its limits."""
        self.actors[alias] = self.get_actor(actor_name)
        self._limits.policies[alias] = self._limits.policies[actor_name]

    def declare_queue(self, queue_name: str) -> None:
        # No delay queues: delayed jobs wait in Redis.
        if queue_name not in self.queues:
            self.emit_before("declare_queue", queue_name)
            self.queues[queue_name] = None
            self.emit_after("declare_queue", queue_name)

    def bind_jobs(self) -> None:
        """If this is the global broker, declare the jobs that were made before it was."""
        self._follow_patches()
        if dramatiq.broker.global_broker is self:
            for name, job in list(unbound_jobs.items()):
                if name not in self.actors:
                    self.declare_actor(job)

    def get_actor(self, actor_name: str) -> Actor[Any, Any]:
        if actor_name not in self.actors:
            self.bind_jobs()
        return super().get_actor(actor_name)

    def policy_of(self, actor_name: str) -> Policy | None:
        if actor_name not in self.actors:
            self.bind_jobs()
        return self._limits.policies.get(actor_name)

    def signature_of(self, actor_name: str) -> Signature | None:
        policy = self.policy_of(actor_name)
        return policy.signature if policy else None

    # Producing

    def enqueue(self, message: Message[Any], *, delay: int | None = None) -> Message[Any]:
        """Store a message, or raise. With the option `unique`, the message returned may be the job that exists."""
        full = self.offer(message, delay)
        if not isinstance(full, Full):
            return full
        if sent := Wait(self.store, "room", full.topic).block(full.look, full.timeout):
            return sent
        raise full.error

    def offer(self, message: Message[Any], delay: int | None) -> Message[Any] | Full:
        """`enqueue`, with any waiting left to the caller."""
        if delay is not None and not (isinstance(delay, Real) and is_amount(abs(delay))):
            raise InvalidInput(f"delay {delay!r} is not a number of milliseconds; pass one, or a timedelta")
        seconds = delay / 1000 if delay else None
        if self._has_listeners():
            self.emit_before("enqueue", message, delay)
        context = running.get()
        if not (context and context.defer_retry(message, seconds)):
            try:
                send, entry = self.prepare(message, seconds)
            except Exception as error:
                if context:
                    context.defer_send(message, error, b"")  # Dramatiq would only log the error of a hook
                raise
            if not (context and context.defer_send(message, send, entry)):
                return self._store(message, delay, send, entry) or self._full(message, delay, send, entry)
            self.note_sent(message.actor_name)
        self._tell_of_sent(message, delay)
        return message

    def prepare(self, message: Message[Any], delay: float | None = None) -> tuple[Send, bytes]:
        """Return where a message goes, and its entry."""
        queue, policy = q_name(message.queue_name), self.policy_of(message.actor_name)
        converts = bool(policy and policy.signature)
        payload = messages.encode(message, converts)
        costs: list[float] = []
        if policy is None:
            send = Send(Route(queue, message.actor_name, 0, KEEP_FAILED, unresolved=True), delay=delay)
        else:
            send = Send(policy.route(queue), delay=delay, max_pending=policy.max_pending)
            if policy.varies or policy.unique:
                fields = messages.decode(payload, converts)
                arguments = tuple(fields["args"]), fields["kwargs"]
                noted = message.options.get(notes.OPTION, ())
                send.keys, costs = policy.weigh(arguments, noted)
                if policy.unique and not any(map(message.options.get, FOLLOW_UPS)):
                    sender = running.get()
                    send.unique, send.sender = policy.unique_key(arguments, noted), sender.id if sender else None
        if (priority := message.options.get("priority")) is not None:
            if not (isinstance(priority, int | float) and is_amount(abs(priority))):
                raise InvalidInput(f"priority {priority!r} is not a number; lower ones run first")
            send.route = msgspec.structs.replace(send.route, priority=priority)
        attempts = int(message.options.get("retries") or 0)
        return send, pack(Entry(message.message_id, attempts, 0, time.time() + (delay or 0), 0, costs, payload))

    def _store(
        self, message: Message[Any], delay: int | None, send: Send, entry: bytes, address: str | None = None
    ) -> Message[Any] | None:
        if not (job_id := self.store.send(send, entry, address)):
            return None
        if job_id != message.message_id:
            # Changed in place, because Dramatiq's groups and pipelines read results through the message that they gave.
            object.__setattr__(message, "message_id", job_id)
        elif on_sent:
            self.note_sent(message.actor_name)
        self._tell_of_sent(message, delay)
        return message

    def note_sent(self, actor_name: str, count: int = 1) -> None:
        for listener in list(on_sent):
            listener(self, actor_name, count)

    def _has_listeners(self) -> bool:
        return not _NO_ENQUEUE_HOOKS.issuperset(map(type, self.middleware))

    def _tell_of_sent(self, message: Message[Any], delay: int | None) -> None:
        """Hooks get a job's arguments as they were stored, so that they can encode the message, as in Dramatiq."""
        if not self._has_listeners():
            return
        if isinstance(message, Message) and self.signature_of(message.actor_name):
            fields = messages.decode(messages.encode(message, True), True)
            message = message.copy(args=fields["args"], kwargs=fields["kwargs"], options=fields["options"])
        self.emit_after("enqueue", message, delay)

    def _full(self, message: Message[Any], delay: int | None, send: Send, entry: bytes) -> Full:
        name = message.actor_name
        error = BacklogFull(f"{name} has {send.max_pending} unfinished jobs, which is its max_pending; try again later")
        choice = parse_when_full(message.options.get("when_full") or self._limits.policies[name].when_full)
        if choice == "raise":
            raise error
        timeout = None if choice == "wait" else choice
        return Full(name, lambda address: self._store(message, delay, send, entry, address), timeout, error)

    def get_results_backend(self) -> ResultBackend:
        return self._results

    # Dramatiq's own worker

    def emit_before(self, signal: str, *args: Any, **kwargs: Any) -> None:
        super().emit_before(signal, *args, **kwargs)
        if signal == "worker_boot":
            # Any Dramatiq worker runs its jobs in paceq's slots, so there is one way to run a job.
            lazy.load("Worker").equip(args[0])

    def consume(self, queue_name: str, prefetch: int = 1, timeout: int = 30000) -> dramatiq.Consumer:
        return _NoMessages()

    def flush(self, queue_name: str) -> None:
        """Drop the single jobs that wait in a queue. Batches have `delete`."""
        self.store.upkeep(flush=queue_name)

    def flush_all(self) -> None:
        self.bind_jobs()
        for queue_name in self.get_declared_queues():
            self.flush(queue_name)

    def join(self, queue_name: str, *, interval: int = 20, timeout: int | None = None) -> None:
        """For tests: wait until the queue has no waiting, delayed or running job. Times are milliseconds."""
        deadline = time.monotonic() + (timeout or float("inf")) / 1000
        while self.store.queue_size(queue_name):
            if time.monotonic() > deadline:
                raise QueueJoinTimeout(queue_name)
            time.sleep(interval / 1000)

    def close(self) -> None:
        for listener in on_close:
            listener(self.store)
        self.store.close()


class _NoMessages(dramatiq.Consumer):
    """Keeps a stock worker's consumer threads idle: prefetching would take jobs that no limit has admitted."""

    def __next__(self) -> None:
        time.sleep(0.1)


def current_broker() -> Broker:
    """Return the global broker, which is a new `paceq.Broker` if none was set."""
    if dramatiq.broker.global_broker is None:
        default = Broker()
        default._made_by, default._given = vars(dramatiq.Broker)["__init__"], set(map(type, default.middleware))
        dramatiq.set_broker(default)
    broker = dramatiq.get_broker()
    if not isinstance(broker, Broker):
        raise InvalidInput(
            f"Dramatiq's global broker is a {type(broker).__name__}; "
            "call dramatiq.set_broker(paceq.Broker()) before any actor is declared"
        )
    broker._follow_patches()
    return broker
