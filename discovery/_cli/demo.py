"""`discovery demo`: requests are routed while a server crashes and the registry goes away."""

import collections
import contextlib
import time
import uuid
from collections.abc import Callable

import click

from discovery import Client, Instance, NotReady, ServiceWatcher, StaleSnapshot, State

from .demo_registry import TTL, Registry, local_registry
from .demo_web import WebServer
from .local.cluster import HOST
from .local.http import request
from .options import json_option
from .output import Output

REQUESTS = 6


@click.command()
@click.option(
    "--backend",
    type=click.Choice(["memory", "etcd", "consul", "kubernetes"]),
    help="The kind of temporary registry to start. Except for memory, the default, its server"
    " program must be installed.",
)
@click.option("--url", metavar="URL", help="Use this running registry, and skip the outage.")
@json_option
def demo(backend: str | None, url: str | None, as_json: bool) -> None:
    """Show how requests survive a server crash and a registry outage."""
    if backend and url:
        raise click.UsageError("Give either --backend or --url.")
    with contextlib.ExitStack() as stack:
        if url is None or url.rstrip("/") == "memory:":
            service, registry = "web", stack.enter_context(local_registry(backend or "memory"))
        else:
            service, registry = f"discovery-demo-{uuid.uuid4().hex[:8]}", Registry(url)
        client = stack.enter_context(Client(registry.url, ttl=TTL))

        def start(name: str) -> Callable[[], None]:
            """Start and register a web server. Return a function that crashes it."""
            server = stack.enter_context(contextlib.closing(WebServer(name)))
            instance = Instance(service, HOST, server.port, id=name)
            lose_record = stack.enter_context(registry.listing(instance))

            def crash() -> None:
                lose_record()
                server.close()

            return crash

        Story(client.watch_service(service), Output(as_json)).tell(start, registry)


class Story:
    def __init__(self, web: ServiceWatcher, output: Output) -> None:
        self._web = web
        self._output = output

    def tell(self, start: Callable[[str], Callable[[], None]], registry: Registry) -> None:
        web = self._web
        self._chapter(f"Three HTTP servers {registry.how}.")
        web.wait_ready()
        with web.subscribe_state(self._output.status), web.subscribe(self._output.change):
            crashes = [start(name) for name in ("web-1", "web-2", "web-3")]
            self._route(once=lambda: len(web.snapshot()) == 3)

            self._chapter("web-2 crashes, without a word to the registry.")
            crashes[1]()
            self._route(once=lambda: set(web.snapshot()) == {"web-1", "web-3"})
            if registry.outage is None:
                return
            stop_registry, start_registry = registry.outage

            self._chapter("The registry goes away. The watcher says so, and keeps serving.")
            stop_registry()
            self._route(once=lambda: web.status.state is State.STALE)
            try:
                web.snapshot(max_age=TTL)
            except StaleSnapshot:
                self._output.event("refused", f"snapshot(max_age={TTL:g}) raises StaleSnapshot")

            self._chapter("web-4 starts during the outage. Then the registry returns.")
            start("web-4")
            start_registry()
            expected = {"web-1", "web-3", "web-4"}
            self._route(
                once=lambda: web.status.state is State.LIVE and set(web.snapshot()) == expected
            )
        self._chapter("No request failed, and the watcher was never stale without saying so.")

    def _chapter(self, text: str) -> None:
        self._output.event("chapter", f"== {text}", "cyan", title=text)

    def _route(self, once: Callable[[], bool]) -> None:
        deadline, settled = time.monotonic() + 20, 0
        while settled < 6:  # `once` must stay true for a moment, which lets the listeners print
            settled = settled + 1 if once() else 0
            if time.monotonic() > deadline:
                raise NotReady(f"the demo is stuck: {self._web.status.last_error}")
            time.sleep(0.05)
        answers: collections.Counter[str] = collections.Counter()
        for _ in range(REQUESTS):
            instance = self._web.select()
            status, body = request(instance.port, "/")
            if status != 200:
                raise NotReady(f"the demo's request to {instance.id} failed: {body.decode()}")
            answers[body.decode()] += 1
        shares = ", ".join(f"{count} to {name}" for name, count in sorted(answers.items()))
        self._output.event("requests", f"{REQUESTS} requests went {shares}", answers=answers)
