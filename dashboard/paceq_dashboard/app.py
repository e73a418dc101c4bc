"""The ASGI app: its routes, and the response that each error becomes."""

import os
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from urllib.parse import parse_qsl, quote, unquote

from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import HTMLResponse, PlainTextResponse, RedirectResponse, Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles

from paceq.broker import Broker
from paceq.errors import InvalidInput, NotFound, PaceqError, StoreError
from paceq.inspection import Inspector
from paceq_dashboard import actions, pages
from paceq_dashboard.guard import Guard
from paceq_dashboard.render import render

_LARGEST_FORM = 16_384  # The most bytes in a posted form.
# The cookie that carries an action's result to the next page. In the URL, any link could put words on the page.
_NOTICE = "paceq_notice"


def create_app(
    broker: Broker | None = None,
    *,
    password: str | None = None,
    read_only: bool = False,
    allowed_hosts: Iterable[str] = (),
    behind_login: bool = False,
) -> Starlette:
    """Return the dashboard of `broker`, or of the global one. It touches no server until a page is asked for.

    >>> app.mount("/jobs", create_app(allowed_hosts=["admin.example.com"]))

    With no `password`, and no PACEQ_DASHBOARD_PASSWORD, it serves only its own machine. `behind_login` lifts that:
    it is your word that every request has passed your own authentication.
    """
    site = _Site(Inspector(broker), read_only)
    routes = [Route(f"/{path}", partial(site.serve, path), methods=["GET", "POST"]) for path in pages.PAGES]
    guard = Middleware(
        Guard,
        password or os.environ.get("PACEQ_DASHBOARD_PASSWORD"),
        [allowed_hosts] if isinstance(allowed_hosts, str) else list(allowed_hosts),
        read_only,
        behind_login,
    )
    static = Mount("/static", StaticFiles(directory=Path(__file__).with_name("static")))
    return Starlette(routes=[*routes, Route("/metrics", site.metrics), static], middleware=[guard])


class _Site:
    def __init__(self, inspector: Inspector, read_only: bool) -> None:
        self._inspector, self._read_only = inspector, read_only

    async def serve(self, path: str, request: Request) -> Response:
        """Show a page, or carry out its form. A form posts to its own page, so no request can choose the redirect."""
        root = quote(request.scope.get("root_path", "").rstrip("/")) + "/"
        if request.method != "POST":
            return await run_in_threadpool(self._show, path, request, root)
        body = b""
        async for chunk in request.stream():
            body += chunk
            if len(body) > _LARGEST_FORM:
                return PlainTextResponse(f"A form can hold at most {_LARGEST_FORM:,} bytes.", 413)
        return await run_in_threadpool(self._act, path, request, root, dict(parse_qsl(body.decode(errors="replace"))))

    def _show(self, path: str, request: Request, root: str) -> Response:
        query, status = dict(request.query_params), 200
        try:
            template, context = pages.PAGES[path](self._inspector, query)
            context["store"] = self._inspector.store()
        except PaceqError as error:
            status = 503 if isinstance(error, StoreError) else 404 if isinstance(error, NotFound) else 400
            template, context = "problem", {"status": status, "error": str(error)}
        tone, _, notice = unquote(request.cookies.get(_NOTICE, "")).partition(" ")
        frame = {"root": root, "path": path, "query": query, "read_only": self._read_only}
        response = HTMLResponse(render(template, **frame, notice=notice, refused=tone != "done", **context), status)
        # A notice is shown once, but the live update of another tab must not use it up.
        if notice and "paceq-live" not in request.headers:
            response.delete_cookie(_NOTICE, root)
        return response

    def _act(self, path: str, request: Request, root: str, form: dict[str, str]) -> Response:
        location = root + path + (f"?{request.url.query}" if request.url.query else "")
        try:
            notice = "done " + actions.perform(self._inspector, form)
            if path == "status" and form["do"].endswith(".delete"):
                location = root  # The page of what was deleted is gone.
        except (InvalidInput, NotFound, StoreError) as error:
            notice = f"refused {error}"
        response = RedirectResponse(location, 303)
        response.set_cookie(_NOTICE, quote(notice[:300], safe=""), 30, path=root, httponly=True, samesite="strict")
        return response

    def metrics(self, request: Request) -> Response:
        try:
            from paceq.prometheus import exposition  # It is imported here because it needs an optional extra.
        except ModuleNotFoundError as error:
            return PlainTextResponse(str(error), 501)
        body, kind = exposition(self._inspector.broker, request.headers.get("accept", ""))
        return Response(body, headers={"Content-Type": kind})
