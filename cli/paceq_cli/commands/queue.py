"""`paceq queue`: stopping and restarting claims from a queue."""

import click

from paceq.inspection import Inspector
from paceq.options.declared_limit import check_name
from paceq_cli.common import open_broker, store_options


def _set_paused(name: str, paused: bool) -> None:
    check_name(name, "the queue's name")
    inspector = Inspector(open_broker())
    known = [each.name for each in inspector.queues()]
    inspector.broker.store.pause_queue(name, paused)
    click.echo(f"Queue {name!r} is {'paused; jobs that are running finish' if paused else 'open'}.")
    if name not in known:
        others = f" Queues in use: {', '.join(map(repr, known))}." if known else ""
        click.echo(f"No running worker or unfinished job uses queue {name!r}.{others}", err=True)


@click.group()
def queue() -> None:
    """Stop or restart claims from one queue.

    \b
    Example:
      paceq queue pause default
    """


@queue.command()
@click.argument("name")
@store_options
def pause(name: str) -> None:
    """Start no more jobs of a queue. It still takes new ones.

    \b
    Example:
      paceq queue pause default
    """
    _set_paused(name, True)


@queue.command()
@click.argument("name")
@store_options
def resume(name: str) -> None:
    """Undo a pause.

    \b
    Example:
      paceq queue resume default
    """
    _set_paused(name, False)
