"""From an `--http` template to an item's URL.

The template is split once into login, host, path segments and query. Each value is escaped or checked for the part that
it lands in, so that no item can reach another host or resource than the template means. A template that starts with a
bare placeholder takes a whole URL from the item.
"""

import re
import string
from typing import Any
from urllib.parse import quote, urlsplit

from yarl import URL

from paceq.errors import Fail, InvalidInput
from paceq_cli.builtin_jobs.templates import MARK, Field, Secret, Template, fields, unmark

_SHAPE = re.compile(rf"({MARK}|https?://[^/?]+)(/[^?]*)?(?:\?(.*))?", re.IGNORECASE | re.DOTALL)
_BEFORE_PATH = re.compile(r"([^/?]*://)?[^/?]*")
_HOST = re.compile(r"[\w.:-]+")


class UrlTemplate:
    """Makes each item's URL. Creating it raises `InvalidInput` if the template is no URL."""

    def __init__(self, template: Template) -> None:
        text = _marked(template)
        if "#" in text:
            raise InvalidInput("--http has a #, and what follows one is never sent; remove it, or write %23")
        if not (shape := _SHAPE.fullmatch(text)):
            raise InvalidInput("--http is not a URL; start it with http:// or https://, or write {} if items are URLs")
        start, path, query = shape.groups("")
        if re.search(rf"\w{MARK}+(:[\d{MARK}]+)?$", start):
            raise InvalidInput("--http has a placeholder that would lengthen the host's name; put a / before it")
        pending = fields(template)
        # The field that gives a whole URL, if the template starts with one.
        self._whole = pending.pop(0) if start == MARK else None
        login, at, host = ("" if self._whole else start).rpartition("@")
        self._login = unmark(login + at, pending)
        self._host = unmark(host, pending)
        self._segments = [_quote_template(segment, pending) for segment in path.split("/")[1:]]
        self._query = _quote_template(query, pending)
        sample = None if self._whole else _http_url(start.replace(MARK, "1"))
        if not (self._whole or sample):
            raise InvalidInput("--http has no valid host and port; write it like https://example.com:8443/users/{}")
        self.origin = None if MARK in start else sample
        """The scheme, login, host and port, if they are the same for every item."""
        self._start = str(self.origin).rstrip("/")

    def render(self, item: Any) -> URL:
        path = "".join([f"/{_segment(segment, item)}" for segment in self._segments])
        query = _fill(self._query, item)
        start = self._start
        if self.origin is None:
            text = self._whole.text(item).strip() if self._whole else self._fill_origin(item)
            if not (url := _http_url(text)):
                subject = repr(text[:100]) if self._whole else "the host that the item gives"
                raise Fail(f"{subject} is not a valid http:// or https:// URL")
            start, _, own_query = str(url).partition("?")
            start = start.rstrip("/") if path else start
            query = "&".join(filter(None, (own_query, query)))
        # Told that it is encoded, yarl leaves the escapes as they are.
        return URL(f"{start}{path}?{query}" if query else start + path, encoded=True)

    def _fill_origin(self, item: Any) -> str:
        return _fill(self._login, item) + "".join(
            part if isinstance(part, str) else _host_text(part, item) for part in self._host
        )


def _marked(template: Template) -> str:
    """The template with its secrets filled in, and MARK for each field."""
    text = ""
    for index, part in enumerate(template):
        if not isinstance(part, Secret):
            text += part if isinstance(part, str) else MARK
        elif not _BEFORE_PATH.fullmatch(text):
            text += quote(part.read(), safe="/:")
        elif text and re.match(r"[^/?]*@", "".join(p for p in template[index:] if isinstance(p, str))):
            text += quote(part.read(), safe="")
        else:  # A base URL or a host.
            text += part.read()
    return text


def url_as_given(text: str, base: URL | None = None) -> URL:
    """The URL that `text` names, relative to `base`. Raises ValueError if it is none.

    The escapes of its path and query stay as they are, since a signature may cover them. yarl alone would decode some.
    As with curl, the fragment is dropped, and the segments `.` and `..` are resolved.
    """
    given = urlsplit(re.sub(r"[\t\r\n]", lambda found: quote(found[0]), text))  # urlsplit would drop these.
    path, query = _quote_text(given.path), _quote_text(given.query)
    if base is None or given.netloc or given.scheme not in ("", base.scheme):
        origin = URL(f"{given.scheme or (base.scheme if base else '')}://{given.netloc}")
    else:
        origin = base
        if not path:
            path, query = base.raw_path, query or base.raw_query_string
        elif not path.startswith("/"):
            path = f"{base.raw_path.rpartition('/')[0]}/{path}"
    return origin.join(URL.build(path=path or "/", query_string=query, encoded=True))


def _http_url(text: str) -> URL | None:
    try:
        url = url_as_given(text)
        return url if url.scheme in ("http", "https") and url.host and url.port and " " not in url.host else None
    except ValueError:
        return None


def _quote_text(text: str) -> str:
    """Escape only what a request cannot carry: spaces, control codes, and whatever is outside ASCII."""
    return quote(text, safe=string.punctuation, errors="surrogateescape")


def _quote_template(text: str, pending: list[Field]) -> tuple[str | Field, ...]:
    return tuple(_quote_text(part) if isinstance(part, str) else part for part in unmark(text, pending))


def _fill(parts: tuple[str | Field, ...], item: Any) -> str:
    return "".join([part if isinstance(part, str) else quote(part.text(item), safe="") for part in parts])


def _segment(parts: tuple[str | Field, ...], item: Any) -> str:
    text = _fill(parts, item)
    # These are refused, since escaping does not help: servers read %2E%2E as "..", and an empty segment would turn
    # DELETE /users/{} into a request about all users.
    if text in ("", ".", "..") and (found := fields(parts)):
        raise Fail(f"{found[0]} makes the path segment {text!r}, which would name another resource")
    return text


def _host_text(field: Field, item: Any) -> str:
    if not _HOST.fullmatch(text := field.text(item)):
        raise Fail(f"{field} is {text[:100]!r}, which cannot be part of a host's name")
    return text
