"""Telling a call that is too large for the server from a server that has gone away.

Most servers just close the connection on a command that is past their cap on size, as they do when they stop. Such a
call would be retried for ever. So after a large call fails, a script that does nothing is sent, small and large in
turn. Only a cap makes the large ones fail and lets the small ones through.
"""

from redis import exceptions

from paceq.errors import EncodeError
from paceq.store.connection.functions import Functions
from paceq.store.connection.sockets import Sockets
from paceq.store.connection.wire import ScriptArgs, pack

# A call of this many bytes fits every server, since no cap can be set below twice as many.
ALWAYS_FITS = 500_000


def raise_if_too_large(
    error: Exception, functions: Functions, sockets: Sockets, words: tuple[bytes, ...], location: str
) -> None:
    """Raise `EncodeError` if the call with these `words` failed with `error` because of its size."""

    def takes(probe: tuple[bytes, ...]) -> bool:
        try:
            functions.run(sockets, "probe", probe)
        except (exceptions.ConnectionError, exceptions.ResponseError):
            return False
        return True

    keys, size = words[:2], sum(map(len, words[2:]))
    unexplained = isinstance(error, exceptions.ConnectionError) or type(error) is exceptions.ResponseError
    if size <= ALWAYS_FITS or not unexplained:
        return
    # The large probe is padded, because its name may be shorter than that of the script which failed.
    small, large = (*keys, pack(ScriptArgs())), (*words, bytes(100))
    if all(takes(small) and not takes(large) for _ in range(2)) and takes(small):
        raise EncodeError(
            f"{size / 1e6:.1f} MB is more than the store at {location} takes in one request; keep large "
            "data elsewhere and pass its address, or raise the server's proto-max-bulk-len and "
            "client-query-buffer-limit"
        ) from None
