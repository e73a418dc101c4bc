"""Which proxy a request goes through, by the environment variables that curl reads.

aiohttp's `trust_env` is not used. It would also send logins from `~/.netrc`, and go round a proxy that it cannot use.
"""

import ipaddress
import urllib.request
from contextlib import suppress

from yarl import URL

from paceq.errors import Fail


class Proxies:
    """`http_proxy`, `https_proxy`, `all_proxy` and `no_proxy`, in either case, as they stand when this is made."""

    def __init__(self) -> None:
        self._settings = urllib.request.getproxies_environment()
        self._direct_networks = []
        for entry in self._settings.get("no", "").split(","):
            with suppress(ValueError):  # The entry is a host's name.
                self._direct_networks.append(ipaddress.ip_network(entry.strip(), strict=False))

    def for_url(self, url: URL) -> URL | None:
        """The proxy to use, or None for a direct connection."""
        scheme = url.scheme if url.scheme in self._settings else "all"
        if scheme not in self._settings or self._is_exempt(url):
            return None
        text = self._settings[scheme]
        with suppress(ValueError):
            proxy = URL(text if "://" in text else f"http://{text}")
            if proxy.scheme in ("http", "https") and proxy.host:
                return proxy
        # The value is not quoted, since it may hold a password.
        raise Fail(f"{scheme}_proxy is not an http:// or https:// proxy; correct it, or list the host in no_proxy")

    def _is_exempt(self, url: URL) -> bool:
        with suppress(ValueError):  # The host is a name, not an address.
            address = ipaddress.ip_address(url.host or "")
            if any(address in network for network in self._direct_networks):
                return True
        host = f"{url.raw_host}:{url.port}"
        return bool(urllib.request.proxy_bypass_environment(host, self._settings))  # type: ignore[attr-defined]
