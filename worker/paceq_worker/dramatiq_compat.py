"""Everything that the worker assumes about Dramatiq beyond its documented interface.

Each function here has a test in `tests/worker/test_dramatiq_compat.py`. Run those first when Dramatiq is upgraded.
"""

from collections.abc import Mapping
from typing import Any

from dramatiq import Actor, Broker
from dramatiq.middleware import Retries


def would_retry(
    broker: Broker, actor: Actor[Any, Any], options: Mapping[str, Any], retries: int, error: BaseException
) -> bool:
    """Predict whether `Retries` will send a message with these `options` again. It cannot be asked without acting."""
    middleware = next((each for each in broker.middleware if isinstance(each, Retries)), None)
    if middleware is None or isinstance(error, options.get("throws") or actor.options.get("throws") or ()):
        return False
    if retry_when := actor.options.get("retry_when", middleware.retry_when):
        return bool(retry_when(retries, error))
    most = {"max_retries": middleware.max_retries, **actor.options, **options}["max_retries"]
    return most is None or retries < most
