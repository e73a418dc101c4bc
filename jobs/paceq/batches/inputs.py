"""What a batch needs to know about the iterable that its items come from."""

import sys


def check_items(items: object) -> None:
    """Refuse a string or a table. Both can be iterated, but do not give the items that the caller means."""
    if isinstance(items, str | bytes):
        raise TypeError("items is a single string, and would be taken a character at a time; pass a list")
    if hasattr(items, "to_dict") and hasattr(items, "columns"):
        raise TypeError('items is a table, and would give its column names; pass items.to_dict("records")')


def is_tied_to_caller(items: object) -> bool:
    """Whether another thread could not read `items`, or would read something else."""
    if hasattr(items, "fetchmany"):  # It is a database cursor, which may refuse any other thread.
        return True
    # Django gives each thread its own connection, which would silently miss the rows of the caller's transaction.
    connections = getattr(sys.modules.get("django.db"), "connections", None)
    if connections is None or not sys.modules["django.conf"].settings.configured:
        return False
    return any(connection.in_atomic_block for connection in connections.all(initialized_only=True))


def explain(error: BaseException) -> BaseException:
    """Add the remedy to the error of an input that objects to being read on another thread."""
    if "thread" in str(error):
        error.add_note("paceq reads this input on a thread of its own; pass a list of its items, or use submit()")
    return error
