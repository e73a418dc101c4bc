"""Puts the Lua together: the library in `lua/lib/`, and a script for each file in `lua/`.

It is installed as Redis functions, which are set up once. Where a server offers none, each script is sent with the
whole library, and setting that up again costs every call about as much as a small script itself does.
"""

import hashlib
from functools import cache
from pathlib import Path
from typing import Any

from redis.exceptions import ResponseError

from paceq.store.constants import FOR_LUA

_FOLDER = Path(__file__).parents[1] / "lua"
# The others only fill in modules that `base` declares, so their order is free.
_FIRST = ["base", "keys", "records", "timers", "admit"]
_MOST_VERSIONS = 8
# Lua cannot ask whether the server is full. So each of these has a twin, `<name>_when_full`, that runs the same code
# once the server has refused the plain one. See `lua/lib/memory.lua`.
_WITH_TWINS = ["batch_append", "exchange", "send"]


@cache
def _library() -> str:
    paths = {path.stem: path for path in _FOLDER.glob("lib/*/*.lua")}
    constants = [f"local {name} = {value}" for name, value in FOR_LUA.items()]
    return "\n".join(constants + [paths[name].read_text("utf-8") for name in _FIRST + sorted(paths.keys() - _FIRST)])


@cache
def _scripts() -> dict[str, tuple[list[str], str]]:
    """Each script's flags, and a Lua function of a call's keys and words that runs it."""
    scripts = {}
    for path in sorted([*_FOLDER.glob("commands/*.lua"), *_FOLDER.glob("queries/*.lua")]):
        shebang, _, body = path.read_text("utf-8").partition("\n")
        flags = shebang.partition("flags=")[2].split()
        writes = "false" if "no-writes" in flags else "true"
        scripts[path.stem] = flags, f"function(...) return run(function()\n{body}\nend, {writes}, ...) end"
    return scripts | {f"{name}_when_full": (["allow-oom"], scripts[name][1]) for name in _WITH_TWINS}


def _sha(source: str) -> str:
    return hashlib.sha1(source.encode(), usedforsecurity=False).hexdigest()


@cache
def version() -> str:
    """The library's name, and the start of its functions' names. Releases that share a server do not collide."""
    return f"paceq_{_sha(_library() + repr(_scripts()))[:12]}"


@cache
def function_name(name: str) -> bytes:
    """A script's name for FCALL."""
    return f"{version()}_{name}".encode()


@cache
def standalone(name: str) -> tuple[str, str]:
    """A script for EVAL: its hash and its source."""
    flags, function = _scripts()[name]
    source = f"#!lua flags={','.join(flags)}\n{_library()}\nreturn ({function})(KEYS, ARGV)"
    return _sha(source), source


def install(server: Any) -> None:
    """Load the functions, through a client of one server."""
    # Lua's own libraries cannot be used while loading, so the first call sets ours up.
    lines = [f"#!lua name={version()}", "local function build()", _library(), "return {"]
    lines += [f"{name} = {function}," for name, (_, function) in _scripts().items()]
    lines += ["} end", "local built"]
    for name, (flags, _) in _scripts().items():
        callback = f"function(...) built = built or build() return built.{name}(...) end"
        listed = ", ".join(map(repr, flags))
        lines += [
            f"redis.register_function{{function_name='{version()}_{name}', callback={callback}, flags={{{listed}}}}}"
        ]

    others = server.function_list("paceq_*")
    # Those of past releases would stay for ever. One that is still in use is loaded again by its user.
    for other in others if len(others) >= _MOST_VERSIONS else ():
        try:
            server.function_delete(other[b"library_name"] if isinstance(other, dict) else other[1])
        except ResponseError:
            break  # another process is at it
    server.function_load("\n".join(lines), replace=True)
