"""The service that the other examples call, run under `discovery register`."""

from flask import Flask, request

app = Flask(__name__)


@app.get("/")
def index() -> str:
    return f"Hello from port {request.environ['SERVER_PORT']}\n"
