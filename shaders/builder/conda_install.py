"""Installs conda-forge packages with py-rattler: `python conda_install.py CACHE PREFIX SPEC...`.

This is a process of its own so that py-rattler can come from a directory that the caller does not import from.
"""

import asyncio
import os
import sys
from pathlib import Path

import rattler


async def install(cache: Path, prefix: Path, specs: list[str]) -> None:
    channel = os.environ.get("VKINFER_CONDA_CHANNEL", "conda-forge")
    gateway = rattler.Gateway(cache_dir=cache / "index")
    records = await rattler.solve([channel], specs, gateway=gateway, virtual_packages=rattler.VirtualPackage.detect())
    await rattler.install(records, prefix, cache_dir=cache / "packages", show_progress=False)


if __name__ == "__main__":
    asyncio.run(install(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3:]))
    # Rattler's worker threads can crash an interpreter that is shutting down.
    os._exit(0)
