"""The thread that fires cron schedules.

Every worker has one, so no process is special. The store keeps the time of each schedule's last run. A worker that
finds a later run due asks to fire it, and the store queues the job only for the first to ask.
"""

import logging
import threading
import time
from collections.abc import Iterable

from paceq.broker import Broker
from paceq.errors import PaceqError, StoreError
from paceq.options.policy import Policy
from paceq.values import messages

log = logging.getLogger("paceq.worker")

# Seconds. It looks again this often, since the store's clock may be set or this machine suspended.
_LONGEST_SLEEP = 60.0
_RETRY_DELAY = 2.0  # Seconds before trying again after the store failed.


class Scheduler:
    """Fires the schedules of the jobs whose queues its worker serves. A run's worker therefore fires none."""

    def __init__(self, broker: Broker) -> None:
        self._broker = broker
        self._policies: list[Policy] = []
        self._changed = threading.Event()
        self._stopped = False
        self._thread = threading.Thread(target=self._run, name="paceq-cron", daemon=True)
        self._starting = threading.Lock()

    def follow(self, policies: Iterable[Policy], queues: list[str]) -> None:
        """Fire the schedules of these jobs from now on, in place of any others."""
        with self._starting:
            self._policies = [policy for policy in policies if policy.cron and policy.actor.queue_name in queues]
            self._changed.set()
            if self._policies and self._thread.ident is None:
                self._thread.start()

    def stop(self) -> None:
        self._stopped = True
        self._changed.set()
        if self._thread.is_alive():
            self._thread.join(1)

    def _run(self) -> None:
        due: dict[Policy, float] = {}  # The monotonic time at which to look at each schedule again.
        while not self._stopped:
            due = {policy: due.get(policy, 0) for policy in self._policies}
            if self._changed.wait(min(due.values()) - time.monotonic() if due else None):
                self._changed.clear()
                continue
            policy = min(due, key=due.__getitem__)
            try:
                delay = self.tick(policy)
            except Exception as error:
                name, trace = policy.actor.actor_name, not isinstance(error, PaceqError)
                log.error("The schedule of %s cannot fire: %s", name, error, exc_info=trace)
                delay = _RETRY_DELAY if isinstance(error, StoreError) else _LONGEST_SLEEP
            due[policy] = time.monotonic() + min(delay, _LONGEST_SLEEP)

    def tick(self, policy: Policy) -> float:
        """Fire once if any run is due, however many were missed. Returns the seconds until the next."""
        cron, actor, store = policy.cron, policy.actor, self._broker.store
        assert cron
        name = f"{actor.actor_name} {cron.expression} {cron.timezone}"
        schedule = store.look_at_schedule(name)
        if due := cron.latest(schedule.last, schedule.time):
            message = actor.message()
            if policy.signature:
                message = message.copy(message_id=messages.new_id(store.namespace))
            schedule = store.fire_schedule(name, due, *self._broker.prepare(message))
            if schedule.full:
                log.warning("A scheduled run of %s is skipped: it is at its max_pending.", actor.actor_name)
        return cron.next_after(schedule.last) - schedule.time
