"""`paceq dashboard`."""

import os
import socket

import click

from paceq import logs
from paceq.errors import InvalidInput
from paceq_cli.common import open_broker, store_options


@click.command()
@click.option("--host", default="127.0.0.1", show_default=True, help="Any but loopback needs PACEQ_DASHBOARD_PASSWORD.")
@click.option("--port", type=click.IntRange(0, 65535), default=8765, show_default=True, help="0 picks a free one.")
@click.option("--read-only", is_flag=True, help="Show everything, and change nothing.")
@click.option(
    "--allowed-host",
    "allowed_hosts",
    metavar="NAME",
    multiple=True,
    help="A name by which the page is reached, beside localhost and IP addresses. Can be repeated.",
)
@store_options
def dashboard(host: str, port: int, read_only: bool, allowed_hosts: tuple[str, ...]) -> None:
    """Serve the web page, and Prometheus metrics at /metrics.

    \b
    Examples:
      paceq dashboard
      PACEQ_DASHBOARD_PASSWORD=... paceq dashboard --host 0.0.0.0 --allowed-host jobs.example.com
    """
    try:  # These come with an optional extra.
        import uvicorn

        from paceq_dashboard import create_app
        from paceq_dashboard.guard import is_loopback
    except ModuleNotFoundError:
        raise InvalidInput("the dashboard needs an extra: pip install 'paceq[dashboard]'") from None

    if not is_loopback(host) and not os.environ.get("PACEQ_DASHBOARD_PASSWORD"):
        raise InvalidInput(f"--host {host!r} can be reached from other machines; set PACEQ_DASHBOARD_PASSWORD first")
    broker = open_broker()
    app = create_app(broker, read_only=read_only, allowed_hosts=[*allowed_hosts, *filter(None, [host])])
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise InvalidInput(
            f"cannot listen on {host}:{port} ({error.strerror}); choose another --host or --port"
        ) from None

    logs.configure("WARNING")
    with listener:
        address = f"[{host}]" if ":" in host else host
        click.echo(f"Dashboard of {broker.store.location} at http://{address}:{listener.getsockname()[1]}/", err=True)
        config = uvicorn.Config(app, log_config=None, access_log=False, ws="none", timeout_graceful_shutdown=5)
        uvicorn.Server(config).run([listener])
