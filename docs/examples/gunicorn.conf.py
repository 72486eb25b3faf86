"""Starts each worker's watches as it boots, and registers this server as the service `web`."""

import os

import discovery
from discovery.contrib.gunicorn import install

port = int(os.environ.get("PORT", 8000))
bind = f"127.0.0.1:{port}"
workers = 2
threads = 4

install(globals(), register=discovery.Instance("web", "127.0.0.1", port), drain=1)
