"""Install one of conda-forge's Pythons, and any other packages of its: `fetch_python.py VERSION PREFIX PACKAGE...`."""

import asyncio
import os
import sys

from rattler import VirtualPackage, install, solve


async def fetch(version: str, prefix: str, *packages: str) -> None:
    specs = [f"python {version}.*", "python-gil", *packages]
    records = await solve(["conda-forge"], specs, virtual_packages=VirtualPackage.detect())
    await install(records, os.path.abspath(prefix), show_progress=False)


asyncio.run(fetch(*sys.argv[1:]))
os._exit(0)  # py-rattler can crash while the interpreter exits.
