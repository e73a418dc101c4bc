"""What a ready-made job is to do, in a form that can be hashed and sent to a worker. It holds no secret's value."""

import msgspec

from paceq_cli.builtin_jobs.templates import Field, Template

MAX_RESPONSE = 10 * 1024**2


class HttpSpec(msgspec.Struct, frozen=True, tag="http"):
    url: Template
    method: str = "GET"
    headers: tuple[tuple[str, Template], ...] = ()
    body: Template | None = None
    max_response: int = MAX_RESPONSE
    resend: bool = False
    """The user gave --retries, and so accepts that a POST or PATCH may take effect twice."""


class CommandSpec(msgspec.Struct, frozen=True, tag="exec"):
    words: tuple[tuple[str | Field, ...], ...]
    max_response: int = MAX_RESPONSE


Spec = HttpSpec | CommandSpec
