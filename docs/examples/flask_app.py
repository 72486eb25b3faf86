"""A Flask app that calls the service `api`: `gunicorn flask_app:app`."""

import os

from flask import Flask

from discovery.contrib import requests
from discovery.contrib.flask import Discovery

app = Flask(__name__)
app.config["DISCOVERY_OPTIONS"] = {"cache_dir": os.environ.get("CACHE_DIR")}
app.config["DISCOVERY_SERVICES"] = ["api"]
app.config["DISCOVERY_HEALTH_PATH"] = "/health"

registry = Discovery(app)  # at $DISCOVERY_URL
http = requests.session(registry.client)


@app.get("/")
def index() -> bytes:
    reply = http.get("http://api.service/")
    reply.raise_for_status()
    return reply.content
