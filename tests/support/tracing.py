"""The real OpenTelemetry instrumentations, for the length of a block."""

import contextlib
from unittest import mock

from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter


@contextlib.contextmanager
def traced(instrumentor):
    """Gives a function for the spans that have ended, and the span that the block runs in."""
    provider, exporter = TracerProvider(shutdown_on_exit=False), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    with mock.patch("opentelemetry.trace.get_tracer_provider", return_value=provider):
        instrumentor.instrument()
        try:
            with provider.get_tracer("tests").start_as_current_span("view") as parent:
                yield exporter.get_finished_spans, parent
        finally:
            instrumentor.uninstrument()
