import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bonsai.schedule import rules
from bonsai.schedule.speed import Speed, measure_speed


@pytest.mark.parametrize(
    ("piece_ms", "share", "cap_ms", "floor_ms", "budget_ms"),
    [
        (400, 0.5, 0, 0, 200),
        (400, 0.5, -5, 0, 200),
        (400, 0.5, 150, 0, 150),
        (400, 0.5, 0, 300, 300),
        (400, 0.5, 100, 300, 300),
        (400, 0.5, 100, -300, 100),
        (400, -1, 0, 0, 0),
        (-400, -1, 0, -1, 0),
    ],
)
def test_the_decode_budget(piece_ms, share, cap_ms, floor_ms, budget_ms):
    assert rules.decode_budget(piece_ms, share, cap_ms, floor_ms) == budget_ms


@pytest.mark.parametrize(("tokens", "chunks"), [(None, 1), (1, 1), (191, 2), (10**6, 32), (0, math.inf)])
def test_a_piece_is_whole_chunks(tokens, chunks):
    assert rules.piece_chunks(tokens, 64, 32) == chunks


def test_the_edges_of_lead_in_and_give_way():
    assert rules.leads_in(1200, 200, 1000) and not rules.leads_in(1201, 200, 1000)
    assert rules.gives_way(101, 50, 0.5) and not rules.gives_way(101, 51, 0.5)


def measured(fixed_ms, row_ms):
    return measure_speed(
        lambda rows, depth: fixed_ms + rows * row_ms * (1 + depth / 8000), 4, 512, 32768, 250
    )


def test_a_chunk_aims_at_its_time_and_shrinks_with_depth():
    assert [measured(1, 2).chunk(depth, 0, 250, 0.9, 512) for depth in (0, 8000, 24000)] == [124, 60, 28]


def test_a_slow_device_keeps_an_efficient_chunk():
    speed = Speed({2: 250, 4: 400, 8: 680, 16: 1270, 32: 2500}, 0)
    assert speed.chunk(0, 0, 250, 0.9, 512) == 8


def test_chunks_follow_a_device_that_slows_down():
    speed = measured(0, 2)
    for _ in range(20):
        speed.observe(64, 0, 64 * 4)
    assert speed.chunk(0, 0, 250, 0.9, 512) == 60


@given(
    st.floats(0, 500), st.floats(0.01, 200), st.integers(0, 260_000), st.integers(0, 64), st.integers(1, 512)
)
def test_a_chunk_is_never_empty_or_past_its_limit(fixed_ms, row_ms, depth, riders, most):
    assert 1 <= measured(fixed_ms, row_ms).chunk(depth, riders, 250, 0.9, most) <= most
