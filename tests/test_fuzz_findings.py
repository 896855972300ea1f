"""What `make fuzz` has found, and faults of the same kind."""

from marey._chrome import Indexer


def outline(*pieces):
    indexer = Indexer()
    for piece in pieces:
        indexer.feed(piece, False)
    indexer.feed(b"", True)
    return indexer.outline()


def cuts_that_matter(text):
    whole = outline(text)
    return [cut for cut in range(len(text)) if outline(text[:cut], text[cut:]) != whole]


def test_events_after_damaged_metadata_are_found_wherever_a_piece_ends():
    text = b'{"a" b, "traceEvents" : [{"ph": "i", "name": "c", "pid": 1, "tid": 1, "ts": 1}]}'
    has_events, _, tracks, _, _ = outline(text)
    assert has_events and len(tracks) == 1
    assert cuts_that_matter(text) == []


def test_metadata_after_a_damaged_last_event_is_found_wherever_a_piece_ends():
    longer_than_the_look_ahead = b"n" * 4200
    text = b'{"traceEvents": [{"ph" x}], "note": "%s"}' % longer_than_the_look_ahead
    assert [key for key, _ in outline(text)[-1]] == ["note"]
    assert cuts_that_matter(text) == []
