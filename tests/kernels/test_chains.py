"""A CPU's chains give the bits of separate launches, however many threads share the work."""

import os
import subprocess
import sys

import numpy as np
import pytest

from bonsai.batch import Span
from bonsai.kernels.kernel_sets import PLAIN, SimdSet
from bonsai.kernels.layout import PAGE
from bonsai.kernels.simd import SimdOperations
from tests.runner.support import CONTEXT, EACH_SET, read_in_chunks, runner_of, shared_runner
from tools.record_llamacpp import CASES

PROMPT = np.random.default_rng(3).integers(0, 397, 100).tolist()
SIZES = [1, 1, 2, 7, 40, 1, 7, 40, 1]  # a size that comes again runs the same chains again


def logits_of(runner):
    return np.array(list(read_in_chunks(runner, PROMPT, SIZES).values()))


@pytest.mark.parametrize("kernels", EACH_SET)
@pytest.mark.parametrize("case", ["binary", "rotated"])
def test_chains_give_the_bits_of_separate_launches(case, kernels, model_of, monkeypatch):
    model = model_of(CASES[case])
    chained = logits_of(shared_runner(model.path, kernels))
    monkeypatch.setattr(SimdOperations, "join", lambda self, dispatches, rows: dispatches)
    assert np.array_equal(logits_of(runner_of(model, kernels)), chained)


def test_only_a_tuned_cpu_set_chains_a_token_into_few_launches(model_of):
    [stage] = shared_runner(model_of(CASES["binary"]).path).stages
    counts = stage.counts([Span([1], 0, 0, range(CONTEXT // PAGE), 1)])
    names = [each.kernel.function_name for each in stage.dispatches("step", counts, 1, False)]
    kernels = stage.runtime.kernels
    if isinstance(kernels, SimdSet) and kernels is not PLAIN:
        assert names == ["embed", "chain", "store_kv", "attend", "merge_heads", "chain"]
    else:
        assert "chain" not in names


_CHILD = """
import sys, numpy
from bonsai.weights.open import open_model
from tests.kernels.test_chains import logits_of, runner_of
numpy.save(sys.argv[2], logits_of(runner_of(open_model(sys.argv[1]))))
"""


@pytest.mark.parametrize(("threads", "case"), [(1, "binary"), (2, "binary"), (16, "binary"), (16, "rotated")])
def test_any_number_of_threads_gives_the_same_bits(threads, case, model_of, tmp_path):
    """With more threads than cores, workers lose their cores, and the others give up waiting."""
    path = model_of(CASES[case]).path
    environment = os.environ | {"POCL_MAX_PTHREAD_COUNT": str(threads), "POCL_AFFINITY": "0"}
    saved = tmp_path / "logits.npy"
    subprocess.run([sys.executable, "-c", _CHILD, path, saved], env=environment, check=True)
    assert np.array_equal(np.load(saved), logits_of(shared_runner(path)))
