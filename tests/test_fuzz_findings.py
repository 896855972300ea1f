"""What `make fuzz` has found, each as small as it goes."""

from marey._chrome import Indexer


def outline(*pieces):
    indexer = Indexer()
    for piece in pieces:
        indexer.feed(piece, False)
    indexer.feed(b"", True)
    return indexer.outline()


def test_events_after_damaged_metadata_are_found_wherever_a_piece_ends():
    text = b'{"a" b, "traceEvents" : [{"ph": "i", "name": "c", "pid": 1, "tid": 1, "ts": 1}]}'
    has_events, _, tracks, _, _ = whole = outline(text)
    assert has_events and len(tracks) == 1
    assert [cut for cut in range(len(text)) if outline(text[:cut], text[cut:]) != whole] == []
