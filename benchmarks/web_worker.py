"""A web server's worker: `python web_worker.py URL SHARE`. Each line of input names a method.

It is run by its path, so that it has loaded nothing that a real worker would not.
"""

import json
import queue
import sys
import time
import timeit

import discovery


class WebWorker:
    def __init__(self, url: str, share: str) -> None:
        started = time.perf_counter()
        self._client = discovery.Client(url, share=share)
        self._making = time.perf_counter() - started
        self._heard: queue.SimpleQueue[float] = queue.SimpleQueue()

    def watch(self, *services: str) -> tuple[float, float]:
        """The seconds until it had them all: with making the client, and without."""
        started = time.perf_counter()
        watchers = [self._client.watch_service(name) for name in services]
        for watcher in watchers:
            _ = watcher.status  # any use starts a watcher
        for watcher in watchers:
            watcher.wait_ready(60)
        seconds = time.perf_counter() - started
        return self._making + seconds, seconds

    def ways(self) -> list[bool]:
        return sorted({watcher.status.shared for watcher in self._client.watchers.values()})

    def listen(self, service: str) -> None:
        self._client.watch_service(service).subscribe(lambda _: self._heard.put(time.monotonic()))
        self.heard()

    def heard(self) -> float:
        return self._heard.get(timeout=60)

    def cpu(self) -> float:
        """Seconds used so far, but not by the thread that answers questions."""
        return time.process_time() - time.thread_time()

    def select(self, service: str) -> float:
        timer = timeit.Timer("api.select()", globals={"api": self._client.watch_service(service)})
        return min(timer.repeat(5, 20_000)) / 20_000

    def serve(self) -> None:
        with self._client:
            for line in sys.stdin:
                method, *arguments = json.loads(line)
                print(json.dumps(getattr(self, method)(*arguments)), flush=True)


if __name__ == "__main__":
    WebWorker(*sys.argv[1:]).serve()
