"""`paceq import-dramatiq`."""

import click

from paceq_cli.common import Exit, open_broker, store_options


@click.command("import-dramatiq")
@click.argument("source", metavar="URL")
@click.option("--from-namespace", default="dramatiq", show_default=True, metavar="NAME", help="Dramatiq's namespace.")
@store_options
def import_dramatiq(source: str, from_namespace: str) -> None:
    """Move messages over from Dramatiq's own Redis broker.

    Waiting messages keep their order and delayed ones their time; dead ones go to `paceq failed`. It is safe to
    interrupt and to repeat. Stop Dramatiq's workers first: the exit status is 1 if any message had to stay.

    \b
    Example:
      paceq import-dramatiq redis://old-host:6379/0 --url redis://new-host:6379/0
    """
    from paceq.store.dramatiq_import import HEARTBEAT, move_messages  # It is imported here for start-up time.

    broker = open_broker()
    counts = move_messages(source, from_namespace, broker.store, broker.prepare)
    notes = {
        "abandoned": "Also moved {} unacked, whose worker is gone. They may have run in part.",
        "repeated": "Removed {} that paceq has already.",
        "held": "Left {} unacked with Dramatiq workers that were alive in the last "
        f"{HEARTBEAT} s. Stop those workers, and run this again.",
        "unreadable": "Left {} that are not JSON messages, or are too large. Let a Dramatiq worker drain them.",
    }
    lines = [f"Moved {counts['waiting']} waiting, {counts['delayed']} delayed and {counts['dead']} dead messages."]
    lines += [note.format(counts[kind]) for kind, note in notes.items() if counts[kind]]
    if not counts:
        lines += [f"There are none in the namespace {from_namespace!r}; --from-namespace names another."]
    click.echo("\n".join(lines), err=True)
    if counts["held"] or counts["unreadable"]:
        raise SystemExit(Exit.FAILED)
