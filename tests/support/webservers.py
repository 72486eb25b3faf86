"""The example apps under real gunicorn and uWSGI."""

import contextlib
import os
import signal
import sys
from pathlib import Path

import psutil

from discovery._cli.local.http import request

from .commands import running
from .manual import EXAMPLES
from .upstreams import reserve_port
from .waiting import TTL, eventually

APPS = {"flask": "flask_app:app", "django": "django_app.wsgi:application"}


def gunicorn(app, *options):
    return [
        Path(sys.executable).with_name("gunicorn"),
        "--no-control-socket",
        *options,
        APPS.get(app, app),
    ]


def uwsgi(app):
    options = "--master --processes=2 --threads=4 --die-on-term --need-app --disable-logging"
    program = Path(sys.executable).with_name("pyuwsgi")
    return [
        program,
        "--http-socket=127.0.0.1:$(PORT)",
        f"--module={APPS[app]}",
        *options.split(),
    ]


class WebServer:
    def __init__(self, keep, command, url, share="", **env):
        self.port = reserve_port(keep)
        url = f"{url}?ttl={TTL}&share={share}"
        env = {**os.environ, "PORT": str(self.port), "DISCOVERY_URL": url, **env}
        self.process = keep(running(command, cwd=EXAMPLES, env=env, start_new_session=True))
        self.master = psutil.Process(self.process.pid)
        keep(contextlib.closing(self))

    @property
    def log(self):
        return "".join(self.process.lines)

    def get(self, path="/"):
        return request(self.port, path, timeout=20)

    def wait_healthy(self):
        try:
            eventually(lambda: self.get("/health")[0] == 200)
        except AssertionError:
            raise AssertionError(self.log) from None
        return self

    def children(self, sidecars=False, of=None):
        found = []
        for child in (of or self.master).children():
            with contextlib.suppress(psutil.Error):
                if (line := " ".join(child.cmdline())) and ("_sidecar" in line) == sidecars:
                    found.append(child)
        return found

    def close(self):
        """Its process group holds every master and worker. A sidecar then ends by itself."""
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
