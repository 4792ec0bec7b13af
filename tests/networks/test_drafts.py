from functools import cache

import numpy as np
import pytest

from bonsai.batch import AcceptedDrafts, Batch, Span
from bonsai.kernels.layout import PAGE
from bonsai.runner.checks.reference import Reference
from tests.runner.support import CONTEXT, EACH_SET, read_in_chunks, shared_runner

pytestmark = pytest.mark.parametrize("kernels", EACH_SET)
PROMPTS = np.random.default_rng(4).integers(0, 397, (3, 60)).tolist()
PAGES = np.arange(3 * CONTEXT // PAGE).reshape(3, -1).tolist()


def test_drafts_right_or_wrong_change_no_bit(kernels, model_of):
    runner, random = shared_runner(model_of().path, kernels), np.random.default_rng(5)
    expected = [read_in_chunks(runner, prompt, [1] * 60) for prompt in PROMPTS]
    positions, accepted = [0, 0, 0], []
    while max(positions) < 50:
        spans, rights = [], []
        for slot in random.permutation(3).tolist():
            right, wrong = (0, 0) if len(spans) == 2 else (random.integers(5), random.integers(1, 4))
            tokens = PROMPTS[slot][positions[slot] :][: 1 + right] + [1] * wrong
            spans.append(
                Span(tokens, positions[slot], slot, PAGES[slot], len(tokens), has_drafts=bool(wrong))
            )
            rights.append(right)
        logits, accepted, row = runner.run(Batch(spans, accepted=accepted)).logits, [], 0
        for span, right in zip(spans, rights, strict=True):
            for ahead in range(1 + right):
                assert np.array_equal(logits[row + ahead], expected[span.slot][span.position + ahead])
            accepted += [AcceptedDrafts(span.slot, row + 1, right)] if right else []
            positions[span.slot] += 1 + right
            row += span.outputs


@pytest.mark.parametrize(
    "recipe", [{}, {"packing": "PQ2_0", "ternary": True, "rotation": 2, "mtp_packing": "Q8_0"}]
)
def test_the_mtp_layer_drafts_as_the_reference_does(kernels, recipe, model_of):
    model = model_of(mtp=True, **recipe)
    runner, reference = shared_runner(model.path, kernels), Reference(model)
    reference.weights = cache(reference.weights)  # every draft goes through all the layers again
    for slot, prompt in enumerate(PROMPTS):
        read_in_chunks(runner, prompt[:36], [1, 35], slot, PAGES[slot])
    runner.step(
        [Span([*PROMPTS[slot][36:39], 0], 36, slot, PAGES[slot], 4, has_drafts=True) for slot in range(3)]
    )
    spans = [
        Span(
            [PROMPTS[slot][39]] + [0] * count,
            39,
            slot,
            PAGES[slot],
            1 + count,
            has_drafts=True,
            mtp_drafts=True,
        )
        for slot, count in enumerate((2, 4, 3))
    ]
    outputs = runner.run(Batch(spans, accepted=[AcceptedDrafts(slot, 4 * slot + 1, 2) for slot in range(3)]))
    for span, prompt in zip(spans, PROMPTS, strict=True):
        drafts = outputs.mtp_drafts[span.slot]
        assert len(drafts) == len(span.tokens) - 1
        for draft, logprobs in zip(
            drafts, reference.mtp_logprobs(prompt[:40] + drafts, len(drafts)), strict=True
        ):
            # Rounding may decide a near tie, as it moves each logprob by about 0.03.
            assert logprobs.max() - logprobs[draft] < 0.15
