"""The only code that speaks to Redis. `lua/lib/keys.lua` names every key."""

from paceq.store.connection.connection import pack
from paceq.store.store import PAGE, Store

__all__ = ["PAGE", "Store", "pack"]
