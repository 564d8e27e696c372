from hypothesis import given, settings
from hypothesis import strategies as st

from proberoute.backends.stream import EventSplitter, event_data, is_comment

LINES = st.text(st.characters(exclude_characters="\r\n", exclude_categories=["Cs"])).map(
    lambda text: f"<{text}>"
)


@settings(derandomize=True, deadline=None)
@given(
    st.lists(st.lists(LINES, min_size=1, max_size=3)),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.integers(1, 30),
)
def test_events_come_out_whole_wherever_the_bytes_are_cut(events, newline, size):
    sent = [("".join(f"data: {line}{newline}" for line in lines) + newline).encode() for lines in events]
    stream, splitter = b"".join(sent), EventSplitter()
    received = [
        event for at in range(0, len(stream), size) for event in splitter.feed(stream[at : at + size])
    ]
    assert received == sent
    assert [event_data(event).decode() for event in received] == ["\n ".join(lines) for lines in events]


@given(
    st.lists(st.sampled_from([b"\r", b"\n", b"\r\n", b"data:", b":", b" ", b"a", b"\xff"])), st.integers(1, 5)
)
def test_any_bytes_are_kept_and_give_the_same_events_however_they_are_cut(pieces, size):
    stream, whole, in_pieces = b"".join(pieces), EventSplitter(), EventSplitter()
    events = [event for at in range(0, len(stream), size) for event in in_pieces.feed(stream[at : at + size])]
    assert events == whole.feed(stream)
    assert b"".join(events) + in_pieces.rest == stream
    assert not any(is_comment(event) and event_data(event) is not None for event in events)
