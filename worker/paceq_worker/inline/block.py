"""One `inline()` block."""

from collections.abc import Iterator
from contextlib import closing, contextmanager

from paceq.broker import Broker, redirect
from paceq.engine import StandIn
from paceq_worker.inline.engine import InlineEngine
from paceq_worker.inline.runner import InlineRunner


@contextmanager
def inline_block(raise_errors: bool) -> Iterator[None]:
    """Give each broker an empty engine of its own, as each would have a namespace of its own."""
    runner, engines = InlineRunner(raise_errors), dict[Broker, StandIn]()

    def engine_of(broker: Broker) -> StandIn:
        return engines.get(broker) or engines.setdefault(broker, InlineEngine(broker, runner))

    # A `setup` ends while the redirect still holds, so what it sends as it closes cannot reach a real store.
    with redirect(engine_of), closing(runner.resources):
        yield
