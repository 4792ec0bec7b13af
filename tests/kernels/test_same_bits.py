from dataclasses import replace

import numpy as np
import pytest

from bonsai.batch import Span
from bonsai.kernels.kernel_sets import PLAIN, SimdSet, candidates
from bonsai.kernels.layout import PAGE
from bonsai.kernels.runtime import Runtime
from bonsai.runner.checks.reference import Reference, log_softmax
from bonsai.runner.runner import Runner
from tests.runner.support import (
    CONTEXT,
    DEVICE,
    EACH_SET,
    all_logits,
    has_byte_tables,
    read_in_chunks,
    shared_runner,
)
from tools.record_llamacpp import CASES

PROMPTS = np.random.default_rng(1).integers(0, 397, (3, 150)).tolist()


@pytest.fixture(scope="module", params=EACH_SET)
def kernels(request):
    return request.param


@pytest.fixture(scope="module", params=["binary", "rotated", "dense-yarn"])
def alone(request, kernels, model_of):
    """A model on the device, and each prompt's logits when read a token at a time."""
    runner = shared_runner(model_of(CASES[request.param]).path, kernels)
    return runner, [read_in_chunks(runner, prompt, [1] * len(prompt)) for prompt in PROMPTS]


def test_chunks_of_any_size(alone):
    runner, expected = alone
    for sizes in ([150], [2] * 75, [PAGE] * 5, [33] * 5, range(1, 18)):
        for position, logits in read_in_chunks(runner, PROMPTS[0], sizes).items():
            assert np.array_equal(logits, expected[0][position]), (sizes, position)


def test_beside_other_sequences_on_used_slots_and_scattered_pages(alone):
    runner, expected = alone
    random = np.random.default_rng(2)
    pages = random.permutation(3 * CONTEXT // PAGE).reshape(3, -1).tolist()
    positions = [0, 0, 0]
    while unfinished := [index for index in random.permutation(3) if positions[index] < 150]:
        spans = [
            Span(
                PROMPTS[index][start : start + random.choice([1, 1, 5, 40])],
                start,
                2 - index,
                pages[index],
                1,
            )
            for index in unfinished
            for start in [positions[index]]
        ]
        for index, span, logits in zip(unfinished, spans, runner.step(spans), strict=True):
            positions[index] += len(span.tokens)
            assert np.array_equal(logits, expected[index][positions[index] - 1])


@pytest.mark.parametrize("case", ["binary", "binary-outliers", "ternary-outliers"])
def test_looking_sums_up_is_as_exact_as_multiplying(model_of, case):
    """It also runs `vnni512` as CPUs without VBMI get it."""
    model = model_of(CASES[case])
    prompt = PROMPTS[0][:17]
    for kernels, obstacle in candidates(DEVICE, "auto"):
        if not obstacle and isinstance(kernels, SimdSet) and kernels.table_bits(model):
            plan = shared_runner(model.path).plan
            sets = kernels, replace(kernels, macros=kernels.macros[:-1])
            looked_up, multiplied = (
                all_logits(Runner([Runtime(DEVICE, each)], model, plan), prompt) for each in sets
            )
            if has_byte_tables(kernels, model):  # they are rounded from the floats
                truth = Reference(model).logprobs(prompt)
                errors = [np.linalg.norm(log_softmax(each) - truth) for each in (looked_up, multiplied)]
                assert errors[0] < errors[1]
            else:
                assert np.array_equal(looked_up, multiplied)


@pytest.mark.parametrize("case", ["binary-outliers", "rotated"])
def test_bands_give_the_bits_of_single_rows(model_of, case):
    """The sizes leave short bands."""
    model = model_of(CASES[case])
    plan = shared_runner(model.path).plan
    banded, by_rows = (
        read_in_chunks(Runner([Runtime(DEVICE, kernels)], model, plan), PROMPTS[0], [1, 4, 5, 8, 12, 13, 27])
        for kernels in (PLAIN, replace(PLAIN, has_bands=False))
    )
    np.testing.assert_equal(banded, by_rows)
