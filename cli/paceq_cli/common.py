"""What every command shares: the options that pick the store, and the exit statuses.

`main.py` imports this before anything else, so for start-up time it loads the library only when a broker is opened.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from enum import IntEnum
from typing import TYPE_CHECKING, Any, TypeVar

import click

if TYPE_CHECKING:
    from paceq.broker import Broker
    from paceq.store.local.server import Access

F = TypeVar("F", bound=Callable[..., Any])


class Exit(IntEnum):
    """The command's exit statuses."""

    OK = 0
    FAILED = 1  # Some job or item did not succeed.
    USAGE = 2  # An option, the input or the user's code is wrong.
    STORE = 3  # The store cannot be reached or used.
    INTERRUPTED = 130  # What a shell reports for SIGINT.
    OUTPUT_CLOSED = 141  # What a shell reports for SIGPIPE.


def store_options(command: F) -> F:
    """Add `--url` and `--namespace`. They go to the environment, where the user's modules and children find them."""

    def export(context: click.Context, option: click.Parameter, value: str | None) -> None:
        if value == "":
            raise click.BadParameter("it is empty; give a value, or leave it out")
        if value is not None:
            os.environ[f"PACEQ_{option.name}".upper()] = value

    for name, metavar, text in (
        ("--namespace", "NAME", "Keeps applications on one Redis apart.  [default: PACEQ_NAMESPACE, else paceq]"),
        ("--url", "URL", "The Redis to use.  [default: PACEQ_URL, else the local store in .paceq/]"),
    ):
        command = click.option(name, metavar=metavar, help=text, callback=export, expose_value=False)(command)
    return command


def open_broker(access: Access = "existing") -> Broker:
    """Return the global broker with its store open, until the command ends. `access` is that of `open_local`."""
    from paceq.broker import current_broker

    broker = current_broker()
    broker.store.open(access)
    click.get_current_context().call_on_close(broker.close)
    return broker
