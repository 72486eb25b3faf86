"""A real gRPC server for the example's service, and ways to call it."""

import types
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

Code = grpc.StatusCode


KINDS = ["call", "with_call", "future", "Spell", "Join", "Join.future", "Echo"]


stubs = types.SimpleNamespace()  # the fixture `generated` fills it


class Server:
    """It answers with its port. `fault` gets each call's context first."""

    def __init__(self, fault=None, credentials=None, port=0):
        self.fault, self.calls = fault or (lambda context: None), []
        self._pool = ThreadPoolExecutor(8)
        self._server = server = grpc.server(self._pool)
        stubs.add_servicer(self, server)
        address = f"127.0.0.1:{port}"
        self.port = (
            server.add_secure_port(address, credentials)
            if credentials
            else server.add_insecure_port(address)
        )
        server.start()

    def _note(self, context, text):
        self.calls.append(text)
        context.set_trailing_metadata([("echo", dict(context.invocation_metadata()).get("k", ""))])
        self.fault(context)

    def Greet(self, request, context):
        self._note(context, request.text)
        return stubs.Text(text=f"{request.text}@{self.port}")

    def Spell(self, request, context):
        self._note(context, request.text)
        yield from (stubs.Text(text=each) for each in (request.text, f"@{self.port}"))

    def Join(self, requests, context):
        self._note(context, text := "".join(each.text for each in requests))
        return stubs.Text(text=f"{text}@{self.port}")

    def Echo(self, requests, context):
        self._note(context, "echo")
        yield from requests
        yield stubs.Text(text=f"@{self.port}")

    def close(self, grace=None):
        self._server.stop(grace).wait()
        self._pool.shutdown()


def letters(text):
    message = stubs.Text()
    for message.text in text:  # one object, as a thrifty caller would have it
        yield message


def invoke(stub, kind, text="hi", **options):
    if kind in ("Spell", "Echo"):
        request = stubs.Text(text=text) if kind == "Spell" else letters(text)
        return "".join(each.text for each in getattr(stub, kind)(request, **options))
    method, request = (
        (stub.Join, letters(text)) if "Join" in kind else (stub.Greet, stubs.Text(text=text))
    )
    if "future" in kind:
        return method.future(request, **options).result().text
    return (
        method.with_call(request, **options)[0]
        if kind == "with_call"
        else method(request, **options)
    ).text


def code_of(function, *arguments, **options):
    with pytest.raises(grpc.RpcError) as caught:
        function(*arguments, **options)
    return caught.value.code()


def unavailable(details="overloaded"):
    return lambda context: context.abort(Code.UNAVAILABLE, details)


def in_flight(client):
    return sum(each.in_flight for each in client.watch_service("api").balancer.explain())


FIRST = {"meta": {"zone": "first"}}
