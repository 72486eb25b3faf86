"""Run a command with ETCD_BIN and its kin set: `with_servers.py etcd consul -- pytest`.

A server that is neither named by its variable nor on PATH is installed from conda-forge into
.servers/, which needs neither root nor conda.
"""

import asyncio
import os
import shutil
import sys
from pathlib import Path

FOLDER = Path(__file__).resolve().parent.parent / ".servers"
PACKAGES = {"kube-apiserver": "kubernetes-server"}  # the others are named after their program


async def install(name: str, prefix: Path) -> None:
    import rattler

    print(f"Installing {name} from conda-forge into {prefix}", file=sys.stderr)
    cache = FOLDER / "cache"
    records = await rattler.solve(
        ["conda-forge"],
        [name],
        gateway=rattler.Gateway(cache_dir=cache / "index"),
        virtual_packages=rattler.VirtualPackage.detect(),
    )
    await rattler.install(records, prefix, cache_dir=cache / "packages", show_progress=False)


def locate(name: str, variable: str) -> str:
    if found := shutil.which(os.environ.get(variable) or name):
        return os.path.abspath(found)
    if os.environ.get(variable):
        sys.exit(f"{variable} is {os.environ[variable]!r}, which is not a program")
    package = PACKAGES.get(name, name)
    program = FOLDER / package / "bin" / name
    if not program.exists():
        try:
            asyncio.run(install(package, FOLDER / package))
        except Exception as error:
            sys.exit(f"Cannot install {name}: {error}\nPut it on PATH, or set {variable}.")
    return str(program)


def main(arguments: list[str]) -> None:
    split = arguments.index("--")
    for name in arguments[:split]:
        variable = f"{name.upper().replace('-', '_')}_BIN"
        os.environ[variable] = locate(name, variable)
    command = arguments[split + 1 :]
    os.execvp(command[0], command)


if __name__ == "__main__":
    main(sys.argv[1:])
