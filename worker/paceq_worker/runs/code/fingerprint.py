"""What a journal records of its job's code, so that results of other code are never reused unasked.

A fingerprint holds a digest for each part of the code, under a name that an error can show. For `paceq run`, the parts
are files. For `paceq.run`, they are the function and what it reaches: see `reach.py`.
"""

import dis
import linecache
import sys
from bisect import bisect_left
from contextlib import suppress
from functools import lru_cache
from inspect import CO_ASYNC_GENERATOR, CO_COROUTINE, CO_GENERATOR, CO_VARARGS, CO_VARKEYWORDS
from pathlib import Path
from types import CodeType
from typing import Any

from paceq_worker.runs.code.syntax import digest, digest_of_module, digests_of_functions

Fingerprint = dict[str, str]

_STATE = ""  # Stands for the digest of a value that the job itself changes, such as a counter or a cache.
_FLAGS = CO_ASYNC_GENERATOR | CO_COROUTINE | CO_GENERATOR | CO_VARARGS | CO_VARKEYWORDS
_JUMPS = {*dis.hasjrel, *dis.hasjabs}


def changed_part(recorded: Fingerprint | None, present: Fingerprint) -> str | None:
    """The name of the first part that differs. A journal that records no code counts as unchanged.

    A part that only one side has needs no check, since whatever holds it differs too.
    """
    for name, now in present.items():
        if (then := (recorded or {}).get(name, _STATE)) != _STATE and not _is_same(then, now):
            return name
    return None


def without_state(before: Fingerprint, other: Fingerprint) -> Fingerprint:
    """`before`, with each part marked as state that `other`, taken after the job ran, has another digest for."""
    return {name: _STATE if other.get(name, then) != then else then for name, then in before.items()}


def with_known_state(present: Fingerprint, recorded: Fingerprint | None) -> Fingerprint:
    """`present`, with each part marked as state that an earlier run found to be so."""
    return present | {name: then for name, then in (recorded or {}).items() if then == _STATE}


def digest_of_file(path: Path) -> str:
    source = path.read_bytes()
    if path.suffix == ".py":
        with suppress(SyntaxError, ValueError, RecursionError):
            return digest_of_module(source)
    return digest(source.hex())


def digest_of_code(code: CodeType) -> str:
    """Three words: the version of Python, a digest of the bytecode, and one of the source, or "-" if there is none.

    Bytecode is what really runs, whereas a file may have been edited since it was imported. The source is for
    comparing across versions of Python, whose bytecode differs.
    """
    linecache.checkcache(code.co_filename)
    functions = _functions_in("".join(linecache.getlines(code.co_filename)))
    version = ".".join(map(str, sys.version_info[:3]))
    return f"{version} {digest(_text_of(code))} {functions.get((code.co_name, code.co_firstlineno), '-')}"


def _is_same(then: str, now: str) -> bool:
    if " " not in then or " " not in now:
        return then == now
    (old_version, old_bytecode, old_source), (version, bytecode, source) = then.split(), now.split()
    return old_bytecode == bytecode if old_version == version else old_source == source != "-"


@lru_cache(maxsize=16)
def _functions_in(source: str) -> dict[tuple[str, int], str]:
    with suppress(SyntaxError, ValueError, RecursionError):
        return digests_of_functions(source)
    return {}


def _text_of(constant: Any) -> str:
    """Code or one of its constants, without what depends on the layout of the source or on the process."""
    if isinstance(constant, frozenset):
        return f"{{{','.join(sorted(map(_text_of, constant)))}}}"
    if not isinstance(constant, CodeType):
        return ascii(constant)
    code, bytecode = constant, dis.Bytecode(constant)
    steps = [step for step in bytecode if step.opname not in ("NOP", "EXTENDED_ARG")]
    offsets = [step.offset for step in steps]

    def position(offset: int) -> int:
        return bisect_left(offsets, offset)

    def operand(step: dis.Instruction) -> Any:
        if step.opcode in dis.hasconst:
            return _text_of(code.co_consts[step.arg or 0])
        return position(step.argval) if step.opcode in _JUMPS else step.argrepr or step.arg

    entries = bytecode.exception_entries  # type: ignore[attr-defined]
    handlers = [(position(each.start), position(each.end), position(each.target)) for each in entries]
    parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    return ascii([parameters, code.co_flags & _FLAGS, handlers, [(step.opname, operand(step)) for step in steps]])
