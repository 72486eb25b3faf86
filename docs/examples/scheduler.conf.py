"""Runs a periodic job in exactly one worker of all hosts: `gunicorn -c scheduler.conf.py APP`."""

import contextlib
import os
import socket
import sqlite3
import threading
import time
from typing import Any

import discovery

bind = f"127.0.0.1:{os.environ.get('PORT', 8000)}"
workers = 2
PERIOD = float(os.environ.get("JOB_PERIOD", 10))


def job(token: int) -> None:
    """The database refuses a leader that has been replaced, even one that does not know it yet."""
    with contextlib.closing(sqlite3.connect(os.environ.get("JOB_DB", "jobs.db"))) as db, db:
        db.execute("CREATE TABLE IF NOT EXISTS runs (token INTEGER, pid INTEGER)")
        db.execute(
            "INSERT INTO runs SELECT ?1, ?2 WHERE NOT EXISTS (SELECT 1 FROM runs WHERE token > ?1)",
            (token, os.getpid()),
        )


def post_worker_init(worker: Any) -> None:
    """Each worker campaigns. One that exits hands over at once."""
    election = discovery.Client().election("scheduler", f"{socket.gethostname()}:{os.getpid()}")

    def run() -> None:
        while worker.alive:
            time.sleep(PERIOD)
            try:
                if token := election.token:
                    job(token)
            except Exception:
                worker.log.exception("the job failed")

    threading.Thread(target=run, name="scheduler", daemon=True).start()
