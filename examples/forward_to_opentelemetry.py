"""Forwards marey's spans to OpenTelemetry. It needs opentelemetry-sdk, and no capture.

python examples/forward_to_opentelemetry.py
"""

from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from typing import Any, NamedTuple

from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import ConsoleSpanExporter, SimpleSpanProcessor

import marey


class Forwarded(NamedTuple):
    span: trace.Span
    outer: "Forwarded | None"


def forward_spans(tracer: trace.Tracer, sample: float = 1.0) -> Any:
    """Returns the observer's handle."""
    # OpenTelemetry's own current span can only be left on the thread that entered it, and a marey
    # span may end anywhere. So this keeps a chain instead, and passes over what has ended.
    newest: ContextVar[Forwarded | None] = ContextVar("newest_forwarded_span", default=None)

    def on_start(event: Any) -> trace.Span:
        outer = newest.get()
        while outer is not None and not outer.span.is_recording():
            outer = outer.outer
        parent = None if outer is None else trace.set_span_in_context(outer.span)
        span = tracer.start_span(event.name, parent, start_time=event.start_ns)
        newest.set(Forwarded(span, outer))
        return span

    def on_end(event: Any, span: trace.Span) -> None:
        for key, value in event.args.items():
            span.set_attribute(key, value if isinstance(value, str | int | float) else repr(value))
        span.end(event.end_ns)

    return marey.observe(on_start, on_end, sample=sample)


def main() -> None:
    provider = TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(ConsoleSpanExporter()))
    handle = forward_spans(provider.get_tracer("marey"))

    with marey.span("request", user=7), ThreadPoolExecutor() as pool:
        with marey.span("load") as load:
            load.set(rows=128)
        marey.span("sum").end_on(pool.submit(sum, range(100_000)))
    handle.remove()


if __name__ == "__main__":
    main()
