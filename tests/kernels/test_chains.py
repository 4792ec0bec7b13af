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


def test_a_decoded_token_takes_few_launches_on_a_tuned_cpu_set(model_of):
    runner = shared_runner(model_of(CASES["binary"]).path)
    [stage] = runner.stages
    launches = []
    with pytest.MonkeyPatch.context() as patch:
        launch = stage.runtime.launch
        patch.setattr(stage.runtime, "launch", lambda each: (launches.extend(each), launch(each))[1])
        runner.step([Span([1], 0, 0, range(CONTEXT // PAGE), 1)])
    names = {each.kernel.function_name for each in launches}
    kernels = stage.runtime.kernels
    is_tuned = isinstance(kernels, SimdSet) and kernels is not PLAIN
    assert ("chain" in names) == is_tuned
    assert ("matmul" in names) != is_tuned


_CHILD = """
import sys, numpy
from bonsai.weights.open import open_model
from tests.kernels.test_chains import logits_of, runner_of
numpy.save(sys.argv[2], logits_of(runner_of(open_model(sys.argv[1]))))
"""


@pytest.mark.parametrize("threads", [1, 16])
def test_any_number_of_threads_gives_the_same_bits(threads, model_of, tmp_path):
    """With more threads than cores, workers lose their cores, and the others give up waiting."""
    path = model_of(CASES["binary"]).path
    environment = os.environ | {"POCL_MAX_PTHREAD_COUNT": str(threads), "POCL_AFFINITY": "0"}
    saved = tmp_path / "logits.npy"
    subprocess.run([sys.executable, "-c", _CHILD, path, saved], env=environment, check=True)
    assert np.array_equal(np.load(saved), logits_of(shared_runner(path)))
