"""The name of a job: its module and function, the same however the module was loaded."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

# The prefix under which a worker loads a file whose module name is taken, such as queue.py. Job names leave it out.
ASIDE = "_paceq_file_"


def module_name(path: Path) -> str:
    """Return the name under which a file is imported from the folder above its outermost package."""
    parts = [] if path.stem == "__init__" else [path.stem]
    folder = path.resolve().parent
    while (folder / "__init__.py").exists():
        parts.insert(0, folder.name)
        folder = folder.parent
    return ".".join(parts)


def job_name(function: Callable[..., Any]) -> str:
    """Return `module.function`. A partial is named after its function, and a callable object after its class."""
    named = function if hasattr(function, "__qualname__") else getattr(function, "func", type(function))
    module = getattr(named, "__module__", None) or "builtins"
    # A script that sends its own jobs is imported under its real name by the worker.
    if module in ("__main__", "__mp_main__") and (file := getattr(sys.modules[module], "__file__", None)):
        module = module_name(Path(file))
    return f"{module.removeprefix(ASIDE)}.{named.__qualname__.replace('<locals>.', '')}"
