"""Tracers wrap each plain channel, and the application can have each attempt reported."""

import gc
import queue
import threading

import grpc
import pytest
from opentelemetry.instrumentation.grpc import GrpcInstrumentorClient

from tests.support.greeter import FIRST, KINDS, Code, code_of, in_flight, invoke, stubs, unavailable
from tests.support.tracing import traced
from tests.support.upstreams import reserve_port
from tests.support.waiting import eventually


@pytest.mark.parametrize("kind", KINDS)
def test_under_opentelemetry_a_call_fails_over_and_each_attempt_has_its_span(
    serve, dial, prefer, client, discovery_registry, keep, kind
):
    discovery_registry.add("api", f"127.0.0.1:{reserve_port(keep)}", **FIRST)
    good = serve()
    with traced(GrpcInstrumentorClient()) as (spans, parent):
        assert invoke(dial(**prefer()), kind) == f"hi@{good.port}"
        eventually(lambda: len(spans()) == 2)
        assert [span.parent for span in spans()] == [parent.context] * 2
    assert in_flight(client) == 0


def test_under_opentelemetry_a_stream_can_fail_end_and_be_cancelled(serve, dial, client):
    server = serve()
    with traced(GrpcInstrumentorClient()):
        stub = dial()
        whole, cancelled = stub.Spell(stubs.Text()), stub.Spell(stubs.Text())
        assert len(list(whole)) == 2 and whole.code() is Code.OK and whole.exception() is None
        assert next(cancelled) is not None and cancelled.cancel()
        assert code_of(next, cancelled) is cancelled.code() is Code.CANCELLED
        server.fault = lambda context: context.abort(Code.NOT_FOUND, "no such thing")
        failed = stub.Spell(stubs.Text())
        assert code_of(list, failed) is Code.NOT_FOUND and failed.details() == "no such thing"
    assert in_flight(client) == 0


class PassOn(
    grpc.UnaryUnaryClientInterceptor,
    grpc.UnaryStreamClientInterceptor,
    grpc.StreamUnaryClientInterceptor,
    grpc.StreamStreamClientInterceptor,
):
    def intercept_unary_unary(self, continuation, details, request):
        return continuation(details, request)

    intercept_unary_stream = intercept_stream_unary = intercept_unary_unary
    intercept_stream_stream = intercept_unary_unary


@pytest.mark.parametrize("kind", KINDS)
def test_so_it_does_under_grpcs_own_interceptors_which_other_tracers_use(
    serve, dial, prefer, discovery_registry, keep, kind, monkeypatch
):
    def wrapped(*arguments, plain=grpc.insecure_channel):
        return grpc.intercept_channel(plain(*arguments), PassOn(), PassOn())

    monkeypatch.setattr(grpc, "insecure_channel", wrapped)
    discovery_registry.add("api", f"127.0.0.1:{reserve_port(keep)}", **FIRST)
    good = serve()
    assert invoke(dial(**prefer()), kind) == f"hi@{good.port}"


@pytest.mark.parametrize("kind", KINDS)
def test_each_attempt_is_reported_on_the_callers_thread(serve, dial, prefer, kind):
    def report(attempt):
        reports.append((attempt.instance, attempt.ok, attempt.retry, threading.current_thread()))
        errors.append(attempt.error)
        raise RuntimeError("a bug in the application")

    bad, good, reports, errors = serve(unavailable(), **FIRST), serve(), [], []
    stub = dial(**prefer(), idempotent=["Greet", "Spell", "Join", "Echo"], on_attempt=report)
    assert invoke(stub, kind) == f"hi@{good.port}"
    me = threading.current_thread()
    assert reports == [(bad.instance, False, False, me), (good.instance, True, True, me)]
    assert (errors[0].code(), errors[1]) == (Code.UNAVAILABLE, None)


@pytest.mark.parametrize("use", ["callback", "drop"])
def test_so_are_those_of_a_future_whose_result_is_never_asked_for(serve, dial, client, use):
    serve()
    events = queue.SimpleQueue()
    future = dial(on_attempt=lambda attempt: events.put(attempt.ok)).Greet.future(stubs.Text())
    if use == "callback":
        future.add_done_callback(lambda _: events.put("done"))
    else:
        eventually(future.done)
        del future
        gc.collect()
    assert events.get(timeout=10) is True
