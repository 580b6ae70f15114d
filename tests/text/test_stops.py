from hypothesis import given, settings
from hypothesis import strategies as st

from skipstone.text.stops import StopMatcher


def naive_cut(text, stops, include_stop):
    for end in range(1, len(text) + 1):
        if found := [stop for stop in stops if text[:end].endswith(stop)]:
            stop = max(found, key=len)
            return text[: end if include_stop else end - len(stop)], stop
    return text, None


@settings(derandomize=True, deadline=None, max_examples=400)
@given(
    st.lists(st.text("abc", max_size=4), max_size=8),
    st.lists(st.text("abc", min_size=1, max_size=4), max_size=3),
    st.booleans(),
)
def test_any_cutting_of_a_text_gives_the_same_result(pieces, stops, include_stop):
    matcher, shown, stop = StopMatcher(stops, include_stop=include_stop), "", None
    for piece in pieces:
        text, stop = matcher.push(piece)
        shown += text
        if stop:
            break
    assert (shown + matcher.flush(), stop) == naive_cut("".join(pieces), stops, include_stop)


def test_only_what_could_begin_a_stop_is_held_back():
    matcher = StopMatcher(["le app"])
    pieces = [" apple", " pie", " apple", " apple"]
    assert [matcher.push(piece) for piece in pieces] == [
        (" app", None),
        ("le pie", None),
        (" app", None),
        ("", "le app"),
    ]


def test_a_match_that_ended_while_unarmed_is_not_found_later():
    matcher = StopMatcher(["ab", "abcd"])
    assert matcher.push("ab", armed=False) == ("", None)
    assert matcher.push("x") == ("abx", None)
