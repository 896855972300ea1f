"""Each greenlet's spans nest by themselves."""

import time

import greenlet
from support import rows
from support.spans import assert_lanes_nest, record_spans

import marey


def test_spans_of_greenlets_that_take_turns_keep_their_own_parents_and_self_times():
    main = greenlet.getcurrent()

    def handle(number):
        with marey.span("request", number=number), marey.span("query", number=number):
            main.switch()

    with record_spans("out.marey") as capture, marey.span("serve"):
        handlers = [greenlet.greenlet(handle) for _ in range(3)]
        for number, each in enumerate(handlers):
            each.switch(number)
        with marey.span("wait"):
            time.sleep(0.05)
        for each in handlers:
            each.switch()

    trace = capture.trace()
    [serve], [wait] = rows(trace, name="serve"), rows(trace, name="wait")
    requests = rows(trace, name="request")
    assert [each["parent_id"] for each in (*requests, wait)] == [serve["id"]] * 4
    for request, query in zip(requests, rows(trace, name="query"), strict=True):
        assert (query["parent_id"], query["args"]) == (request["id"], request["args"])
        assert query["self_ns"] == query["duration_ns"] > 0.05e9
    assert_lanes_nest(trace)
