from itertools import product

from hypothesis import given
from hypothesis import strategies as st

from bonsai.cache.fold import fold, unfold


def needs(length, windows, ranks):
    return {
        (group, span, rank)
        for (group, window), span, rank in product(windows.items(), range(length), range(ranks))
        if window == 0 or length - span <= window
    }


@given(
    windows=st.dictionaries(st.sampled_from("abc"), st.integers(0, 3), min_size=1),
    spans=st.integers(0, 9),
    ranks=st.integers(1, 3),
    missing=st.sets(st.tuples(st.sampled_from("abc"), st.integers(0, 8), st.integers(0, 2)), max_size=20),
)
def test_fold_and_unfold_against_brute_force(windows, spans, ranks, missing):
    present = set(product(windows, range(spans), range(ranks))) - missing
    lengths = range(spans + 1)
    assert fold(present, windows, spans, ranks) == max(
        n for n in lengths if needs(n, windows, ranks) <= present
    )
    assert all(unfold(n, windows, ranks) == needs(n, windows, ranks) for n in lengths)
