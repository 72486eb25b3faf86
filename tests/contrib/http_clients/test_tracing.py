"""The HTTP clients under OpenTelemetry."""

import pytest
from opentelemetry import trace
from opentelemetry.instrumentation.httpx import HTTPXClientInstrumentor
from opentelemetry.instrumentation.requests import RequestsInstrumentor

from tests.support.tracing import traced
from tests.support.upstreams import URL

PATH = "users/a%2Fb?q=1"


@pytest.mark.parametrize("library", ["httpx", "async"])
def test_with_httpx_each_attempt_has_a_span_with_its_real_url(bad_then_good):
    with traced(HTTPXClientInstrumentor()) as (spans, parent):
        bad, good, call = bad_then_good(503)
        assert str(call(url=URL + PATH).url) == URL + PATH
        assert [(span.attributes["http.url"], span.parent) for span in spans()] == [
            (f"http://{server.address}/{PATH}", parent.context) for server in (bad, good)
        ]
        assert f"{spans()[1].context.span_id:016x}" in good.headers[0]["traceparent"]


@pytest.mark.parametrize("library", ["requests"])
def test_with_requests_the_call_has_one_span_in_which_attempts_are_reported(bad_then_good):
    def report(attempt):
        trace.get_current_span().add_event("attempt", {"ok": attempt.ok})

    with traced(RequestsInstrumentor()) as (spans, _):
        _, good, call = bad_then_good(503, on_attempt=report)
        call(url=URL + PATH)
        (span,) = spans()
    assert span.attributes["http.url"] == URL + PATH and good.headers[0]["traceparent"]
    assert [event.attributes["ok"] for event in span.events] == [False, True]
