"""The `discovery` command, with a module for each subcommand."""

import click

from .demo import demo
from .doctor import doctor
from .drain import drain, undrain
from .keys import get, write
from .lock import lock
from .members import members
from .options import Commands
from .register import register
from .relay import relay, status
from .services import services
from .watch import list_, watch


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="discovery-watch")
def main() -> None:
    """Watch and register services, and use keys and locks, on etcd, Consul or Kubernetes."""


for command in (
    watch,
    list_,
    services,
    members,
    get,
    write,
    register,
    drain,
    undrain,
    lock,
    relay,
    status,
    doctor,
    demo,
):
    main.add_command(command)

__all__ = ["main"]
