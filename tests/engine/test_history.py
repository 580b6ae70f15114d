from itertools import product

import pytest

from skipstone.engine.history import TokenHistory


@pytest.mark.parametrize(("known", "tail"), [([5, 6, 7], [8, 9]), ([5], []), ([], [8])])
def test_it_reads_as_the_joined_list(known, tail):
    view, joined = TokenHistory(known, tail), known + tail
    assert (len(view), list(view)) == (len(joined), joined)
    assert [view[at] for at in range(-len(joined), len(joined))] == joined * 2
    for start, stop in product([None, *range(-7, 7)], repeat=2):
        assert view[start:stop] == joined[start:stop]
    with pytest.raises(IndexError):
        view[len(joined)]
