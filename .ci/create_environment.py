"""Creates an environment of conda-forge's packages: `create_environment.py DIRECTORY SPECIFICATION...`."""

import asyncio
import sys

import rattler


async def create_environment(directory, *specifications):
    records = await rattler.solve(["conda-forge"], specifications, virtual_packages=rattler.VirtualPackage.detect())
    await rattler.install(records, directory, show_progress=False)


if __name__ == "__main__":
    asyncio.run(create_environment(*sys.argv[1:]))
