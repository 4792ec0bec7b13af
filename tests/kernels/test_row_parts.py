"""Many cores divide a row among them, which the cores that run these tests may be too few to do."""

from dataclasses import replace

import numpy as np
import pytest

from bonsai.kernels.kernel_sets import SimdSet, candidates
from bonsai.kernels.simd import SimdOperations
from bonsai.runner.checks.probe import PROBES_27B, probe_model
from bonsai.runner.checks.reference import Reference, log_softmax
from bonsai.runner.checks.self_test import _load
from bonsai.weights.tensor import Q1_0, Q2_0_G64
from tests.runner.support import DEVICE, read_in_chunks

KERNELS = next(
    each for each, obstacle in candidates(DEVICE, "auto") if isinstance(each, SimdSet) and not obstacle
)
PROMPT = np.random.default_rng(0).integers(0, 1000, 9).tolist()


@pytest.mark.parametrize(
    ("packing", "rotation", "ffn_width"),
    [(Q1_0, 0, 896), (Q2_0_G64, 64, 832), (Q2_0_G64, 256, 768)],  # 832 ends in half a span of tables
    ids=["1-bit", "short rotations", "long rotations"],
)
def test_any_number_of_parts_gives_the_same_bits(packing, rotation, ffn_width, monkeypatch):
    """Heads of 192 straddle the parts, and with the most parts some are empty."""
    probe = PROBES_27B["1-bit"]
    probe = replace(
        probe, deltanet=replace(probe.deltanet, head_size=192), packing=packing, rotation=rotation
    )

    def logits_in(parts):
        monkeypatch.setattr(SimdOperations, "_parts_of_rows", lambda *_: lambda counts: (counts.rows, parts))
        with _load(DEVICE, KERNELS, probe, ffn_width, len(PROMPT)) as runner:
            return read_in_chunks(runner, PROMPT, [1, 5, 3], pages=[0])

    whole = logits_in(1)
    expected = Reference(probe_model(probe, ffn_width)).logprobs(PROMPT)[-1]
    assert np.sqrt(np.mean((log_softmax(whole[len(PROMPT) - 1]) - expected) ** 2)) < 0.08
    for parts in (2, 5, 23):
        np.testing.assert_equal(logits_in(parts), whole)
