"""The only code that speaks to Redis.

store.py       `Store`, with one method for each script; arguments.py has what each script takes
views/         a function for each script that only inspects
records/       the structs that cross between Python and Lua
lease.py       a process's hold on jobs and slots, kept by numbered exchanges; events.py and outgoing.py
               hold what waits for the next one
formats.py     when a namespace is raised to a newer stored format
payloads.py    large items, arguments and values, which are stored apart so that Lua never touches them
inbox.py       wake-ups, so that nothing polls
connection/    reaching the server, calling a script, and outlasting an outage
local/         the server that starts itself when no URL is given
lua/           the scripts; lua/lib/core/keys.lua names every key
"""

from paceq.store.connection.wire import pack
from paceq.store.constants import PAGE
from paceq.store.store import Store

__all__ = ["PAGE", "Store", "pack"]
