"""What the page's buttons do. Each returns the sentence that the next page shows."""

from urllib.parse import parse_qsl

from paceq import control
from paceq.batches.handle import Batch
from paceq.errors import InvalidInput
from paceq.inspection import Inspector
from paceq.limits.limit import Limit
from paceq.units import plural

_PAST = {"cancel": "Cancelled", "retry": "Queued", "delete": "Deleted", "pause": "Paused", "resume": "Resumed"}


def perform(inspector: Inspector, form: dict[str, str]) -> str:
    """Carry out a posted form. Its field `do` is `subject.verb`, such as `batch.cancel`."""
    # The subject's name and key come URL-encoded in `target`, since a browser rewrites line breaks in a field.
    form = form | dict(parse_qsl(form.get("target", ""), keep_blank_values=True))
    subject, _, verb = form.get("do", "").partition(".")
    name, broker = form.get("name", ""), inspector.broker

    match subject, verb:
        case "failed", "retry" | "delete":
            count = inspector.control_failed("retry" if verb == "retry" else "delete", form.get("actor") or None)
            return f"{_PAST[verb]} {plural(count, 'failed job')}."
        case "batch", "cancel" | "retry" if name:
            count = getattr(Batch(name, broker), verb)()
            return f"{_PAST[verb]} {plural(count, 'item')} of batch {name}."
        case "batch", "delete" if name:
            Batch(name, broker).delete()
        case "job", "cancel" | "retry" | "delete" if name:
            if getattr(control, verb)(name, broker) is False:
                raise InvalidInput(f"job {name} has changed state meanwhile, so there was nothing to {verb}")
        case "queue", "pause" | "resume" if name:
            broker.store.pause_queue(name, verb == "pause")
        case "key", _ if "key" not in form:
            raise InvalidInput(f"type the key to {verb}")
        case "limit" | "key", "set" | "reset" | "pause" | "resume":
            numbers = {field: form.get(field, "").strip() or None for field in ("rate", "burst", "concurrency")}
            key = form.get("key")
            getattr(Limit(name, broker=broker), verb)(key=key, **(numbers if verb == "set" else {}))
            subject = "limit" if key is None else f"key {key!r} of limit"
        case _:
            raise InvalidInput("the form names no action that this page has; load the page again")
    return f"{_PAST.get(verb, verb.capitalize())} {subject} {name}."
