"""Where `.paceq/` is: the folder of the local store's data and of run journals."""

from __future__ import annotations

import os
from pathlib import Path

from paceq.errors import StoreError

NAME = ".paceq"


def find_directory(create: bool) -> Path:
    """Return `PACEQ_DIR`, else the nearest `.paceq/` upward from the working directory. It starts no server.

    Where there is none, `create` makes one (in the working directory); without it, this raises `StoreError`.
    """
    try:
        named = os.environ.get("PACEQ_DIR")
        directory = Path(named).expanduser().resolve() if named else _nearest()
        if create:
            prepare_directory(directory)
        elif not directory.is_dir():
            missing = f"PACEQ_DIR names {directory}, which is no folder" if named else f"no {NAME}/ is here or above"
            raise StoreError(f"there is no store: PACEQ_URL is not set, and {missing}; set PACEQ_URL to your Redis")
    except OSError as error:
        raise StoreError(f"cannot use paceq's folder: {error}; set PACEQ_DIR to a folder you can write") from error
    return directory


def _nearest() -> Path:
    """Return the nearest `.paceq/` that is this user's own, or else where a new one would go."""
    here = Path.cwd()
    for parent in (here, *here.parents):
        directory = parent / NAME
        if not directory.is_dir():
            continue
        # Whoever can write to a shared parent such as /tmp could otherwise receive our jobs.
        if directory.stat().st_uid == os.geteuid():
            return directory
        if parent == here:
            raise StoreError(f"{directory} belongs to another user; set PACEQ_DIR to a folder of yours, or PACEQ_URL")
    return here / NAME


def prepare_directory(directory: Path) -> None:
    """Make the folder if need be, private and hidden from git."""
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    # PACEQ_DIR may name a folder with the user's own files, which git must go on seeing.
    if not any(directory.iterdir()):
        (directory / ".gitignore").write_text("*\n")
        if directory.stat().st_uid == os.geteuid():
            directory.chmod(0o700)
