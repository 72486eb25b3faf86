"""Starts each worker's watches as it boots, and registers this server as the service `web`."""

import os

from discovery.contrib.gunicorn import install

bind = f"127.0.0.1:{os.environ.get('PORT', 8000)}"
workers = 2
threads = 4

install(globals(), register="web", drain=1)
