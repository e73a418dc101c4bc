"""Install conda-forge's Valkey: `fetch.py PREFIX`.

It is run as a script, in a process of its own, because py-rattler can crash at interpreter exit.
"""

import asyncio
import os
import sys
import tempfile
from pathlib import Path

from rattler import Gateway, VirtualPackage, install, solve


async def fetch(prefix: Path) -> None:
    with tempfile.TemporaryDirectory(dir=prefix.parent) as name:
        scratch = Path(name)
        records = await solve(
            ["conda-forge"],
            ["valkey-server >=8"],
            gateway=Gateway(cache_dir=scratch / "index"),
            virtual_packages=VirtualPackage.detect(),
        )
        await install(records, scratch / "prefix", cache_dir=scratch / "packages", show_progress=False)
        (scratch / "prefix").rename(prefix)  # The prefix appears only once it is complete.


if __name__ == "__main__":
    try:
        asyncio.run(fetch(Path(sys.argv[1])))
    except Exception as error:
        print(str(error).strip().partition("\n")[0], flush=True)
        os._exit(1)
    os._exit(0)
