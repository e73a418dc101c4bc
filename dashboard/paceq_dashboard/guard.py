"""Who may see the page and act on it. Every request passes through here, whoever serves the app.

1. The request's host name must be a known one, which defeats DNS rebinding.
2. It must have the password. If none is set, it must come from this machine, or from behind the user's own login.
3. An action must come from the dashboard's own pages, which defeats cross-site request forgery.
"""

import base64
import hmac
from collections.abc import Iterable
from contextlib import suppress
from fnmatch import fnmatchcase
from ipaddress import ip_address
from urllib.parse import urlsplit

from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "Cache-Control": "no-store",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",  # With no-referrer, a browser would send "Origin: null" for our own forms.
    "X-Content-Type-Options": "nosniff",
}
_SIGNS_OF_A_PROXY = ("forwarded", "x-forwarded-for", "x-real-ip")


def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        address = ip_address(host)
        return (getattr(address, "ipv4_mapped", None) or address).is_loopback
    return host == "localhost"


class Guard:
    def __init__(
        self, app: ASGIApp, password: str | None, allowed_hosts: Iterable[str], read_only: bool, behind_login: bool
    ) -> None:
        self._app, self._password, self._read_only, self._behind_login = app, password, read_only, behind_login
        self._hosts = ["localhost", *(host.lower() for host in allowed_hosts)]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
            await send(message)

        return await (self._refusal(Request(scope)) or self._app)(scope, receive, send_with_headers)

    def _refusal(self, request: Request) -> Response | None:
        if not self._knows(request.headers.get("host", "")):
            return PlainTextResponse(
                "This host name is not allowed. Add it with --allowed-host or allowed_hosts=.", 400
            )
        if self._password:
            if not hmac.compare_digest(_password_in(request), self._password.encode()):
                challenge = {"WWW-Authenticate": 'Basic realm="paceq", charset="UTF-8"'}
                return PlainTextResponse("Give the dashboard's password, with any user name.", 401, challenge)
        elif not (self._behind_login or _is_local(request)):
            return PlainTextResponse(
                "With no password, the dashboard serves only its own machine. Set PACEQ_DASHBOARD_PASSWORD.", 403
            )
        if request.method not in ("GET", "HEAD"):
            if self._read_only:
                return PlainTextResponse("This dashboard is read-only.", 403)
            if not _is_same_origin(request):
                return PlainTextResponse("Actions are accepted only from the dashboard's own pages.", 403)
        return None

    def _knows(self, host: str) -> bool:
        """Whether the host is an allowed name, or an IP address.

        Another site can point a name of its own at this server and so read it, but cannot do that with an address.
        """
        with suppress(ValueError):
            name = urlsplit(f"//{host}").hostname or ""
            return any(fnmatchcase(name, pattern) for pattern in self._hosts) or bool(ip_address(name))
        return False


def _password_in(request: Request) -> bytes:
    scheme, _, credentials = request.headers.get("authorization", "").partition(" ")
    with suppress(ValueError):
        if scheme.lower() == "basic":
            return base64.b64decode(credentials).partition(b":")[2]
    return b""


def _is_local(request: Request) -> bool:
    proxied = any(name in request.headers for name in _SIGNS_OF_A_PROXY)
    return request.client is not None and is_loopback(request.client.host) and not proxied


def _is_same_origin(request: Request) -> bool:
    if site := request.headers.get("sec-fetch-site"):
        return site == "same-origin"
    # Browsers send Sec-Fetch-Site only over HTTPS and to loopback, so elsewhere the Origin decides.
    return request.headers.get("origin", "").partition("://")[2] == request.headers["host"]
