"""llama.cpp and transformers vouch for the reference, and the reference for the kernels."""

import hashlib
import json
from dataclasses import replace
from functools import cache

import numpy as np
import pytest

from bonsai.runner.checks.reference import Reference, log_softmax, unpack
from bonsai.weights.open import open_model
from tests.runner.support import EACH_SET, all_logits, has_byte_tables, runner_of, shared_runner
from tools.record_llamacpp import CASES, FIXTURES

LLAMACPP = np.load(FIXTURES / "llamacpp.npz")
TRANSFORMERS = json.loads((FIXTURES / "transformers.json").read_text())
PROMPT = LLAMACPP["prompt"].tolist()


def recorded_part(logprobs):
    return logprobs[LLAMACPP["positions"]][:, LLAMACPP["ids"]]


def rms(errors):
    return np.sqrt(np.mean(errors**2))


@pytest.fixture(scope="module")
def truth_of(model_of):
    """The reference's answer for a case, worked out once."""
    return cache(lambda case: recorded_part(Reference(model_of(CASES[case])).logprobs(PROMPT)))


def error_over_llamacpps(case, logprobs, truth):
    return rms(recorded_part(logprobs) - truth) / rms(LLAMACPP[f"{case}.packed"] - truth)


def engine_logprobs(model, kernels="auto", prompt=PROMPT):
    return log_softmax(all_logits(runner_of(model, kernels), prompt))


@pytest.mark.parametrize("case", CASES)
def test_the_reference_agrees_with_llamacpp(case, standin, truth_of):
    written = hashlib.sha256(standin(CASES[case]).read_bytes()).hexdigest()
    assert written == LLAMACPP[f"{case}.sha256"], "the stand-in changed: run tools.record_llamacpp"
    assert np.abs(truth_of(case) - LLAMACPP[f"{case}.exact"]).max() < 1e-3


@pytest.mark.parametrize("kernels", EACH_SET)
@pytest.mark.parametrize("case", CASES)
def test_the_engine_errs_little_more_than_llamacpp(case, kernels, model_of, truth_of):
    model = model_of(CASES[case])
    assert error_over_llamacpps(case, engine_logprobs(model, kernels), truth_of(case)) <= 1.5


def _with_attention(model, **changes):
    return replace(model, shape=replace(model.shape, attention=replace(model.shape.attention, **changes)))


def _with_rotation(model, **changes):
    return replace(model, rotation=replace(model.rotation, **changes))


BREAKAGES = {
    "rope base": ("binary", lambda model: _with_attention(model, rope_base=1e6)),
    "rope width": ("binary", lambda model: _with_attention(model, rope_dims=128)),
    "no yarn": ("dense-yarn", lambda model: _with_attention(model, yarn=None)),
    "no rotation": ("rotated", lambda model: replace(model, rotation=None)),
    "rotation block": ("rotated", lambda model: _with_rotation(model, block_size=128)),
    "ungrouped heads": ("rotated", lambda model: _with_rotation(model, grouped_values=False)),
}


@pytest.mark.parametrize("breakage", BREAKAGES)
def test_the_bound_catches_a_broken_engine(breakage, model_of, truth_of):
    case, damage = BREAKAGES[breakage]
    model = model_of(CASES[case])
    assert error_over_llamacpps(case, engine_logprobs(damage(model)), truth_of(case)) > 1.5


def test_the_bound_catches_grouped_instead_of_tiled_heads(model_of, truth_of):
    class Grouped(Reference):
        def key_head_of(self, value_heads):
            return value_heads // 3

    model = model_of(CASES["binary"])
    assert error_over_llamacpps("binary", Grouped(model).logprobs(PROMPT), truth_of("binary")) > 1.5


def starter_error(logprobs):
    return np.take_along_axis(logprobs, np.array(TRANSFORMERS["ids"]), 1) - TRANSFORMERS["logprobs"]


def test_the_reference_agrees_with_transformers_on_the_starter(starter):
    assert np.abs(starter_error(Reference(starter).logprobs(TRANSFORMERS["prompt"]))).max() < 1e-3


@pytest.mark.parametrize("kernels", EACH_SET)
def test_on_the_starter_the_engine_errs_little_more_than_llamacpp_at_8_bits(starter, kernels):
    ours = starter_error(engine_logprobs(starter, kernels, TRANSFORMERS["prompt"]))
    assert rms(ours) <= 1.5 * rms(LLAMACPP["starter.packed"] - TRANSFORMERS["logprobs"])


@pytest.mark.parametrize(
    ("packings", "fields"),
    [
        (["Q1_0", "Q2_0_G64", "PTQ1_0"], {}),
        (["Q2_0_G64", "Q2_0_G128", "PQ2_0", "PTQ1_0"], {"ternary": True, "rotation": 1, "gates": "BF16"}),
    ],
)
@pytest.mark.parametrize("kernels", EACH_SET)
def test_every_packing_gives_the_same_bits(kernels, packings, fields, model_of):
    first, *others = (model_of(packing=packing, **fields) for packing in packings)
    expected = all_logits(shared_runner(first.path, kernels), PROMPT[:40])
    for model in others:
        assert np.array_equal(unpack(model.tensors["output.weight"]), unpack(first.tensors["output.weight"]))
    kernel_set = shared_runner(first.path, kernels).stages[0].runtime.kernels
    if packings[0] == "Q1_0" and has_byte_tables(kernel_set, first):
        # The byte tables of 1-bit weights round in a way of their own.
        one_bit, expected = expected, all_logits(runner_of(others.pop(0), kernels), PROMPT[:40])
        assert rms(log_softmax(one_bit) - log_softmax(expected)) < 0.03
    for model in others:
        assert np.array_equal(all_logits(runner_of(model, kernels), PROMPT[:40]), expected)


def test_the_draft_layer_changes_no_logit(model_of):
    plain, with_mtp = (all_logits(shared_runner(model_of(mtp=mtp).path), PROMPT[:8]) for mtp in (False, True))
    assert np.array_equal(plain, with_mtp)


@pytest.mark.parametrize("kernels", EACH_SET)
def test_groups_of_64_may_have_scales_of_their_own(kernels, standin, model_of, tmp_path):
    recipe = CASES["ternary-outliers"]
    data = np.fromfile(standin(recipe), np.uint8)
    tensor = model_of(recipe).tensors["output.weight"]
    data[tensor.offset : tensor.offset + tensor.nbytes].reshape(-1, 36)[:, 19] ^= 0x80  # the second sign
    data.tofile(tmp_path / "halves.gguf")
    model = open_model(str(tmp_path / "halves.gguf"))
    assert rms(engine_logprobs(model, kernels, PROMPT[:16]) - Reference(model).logprobs(PROMPT[:16])) < 0.1
