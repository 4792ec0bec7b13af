"""The x86 sets' look-ups, one product at a time. On other CPUs these hold whatever product is chosen."""

import numpy as np
import pytest

from bonsai.kernels.kernel_sets import PLAIN, SimdSet, candidates
from bonsai.weights.tensor import Q1_0, Q2_0_G64, Q2_0_G128
from tests.kernels.support import random_product
from tests.runner.support import DEVICE

SETS = [each for each, obstacle in candidates(DEVICE, "auto") if isinstance(each, SimdSet) and not obstacle]
OUTPUTS = 288  # more tiles than one work-item takes
# The last ends in half a span of inputs.
MATRICES = [(Q1_0, 2048), (Q2_0_G128, 2048), (Q2_0_G64, 1088)]


@pytest.fixture(scope="module", params=MATRICES, ids=lambda matrix: matrix[0].name)
def matrix(request):
    return request.param


@pytest.fixture(scope="module", params=SETS, ids=lambda kernels: kernels.label)
def product(request, matrix):
    packing, width = matrix
    return random_product(request.param, packing, OUTPUTS, width)


@pytest.mark.parametrize("outlier", [1, 30, 1000])
def test_looking_up_errs_no_more_than_multiplying(product, matrix, outlier):
    packing, width = matrix
    product_of, weights = product
    multiplied, _ = random_product(PLAIN, packing, OUTPUTS, width)
    inputs = np.random.default_rng(0).standard_normal((9, width)).astype(np.float32)
    inputs[:, ::256] *= outlier
    errors = [np.linalg.norm(each(inputs) - inputs @ weights.T) for each in (product_of, multiplied)]
    assert errors[0] <= 1.001 * errors[1]  # a set that multiplies too may differ in its floats' last bits
    assert errors[1] < 0.02 * np.linalg.norm(inputs @ weights.T)


def test_the_largest_sums_do_not_overflow(product):
    """Row n agrees in sign with every weight of output n, or with none. Some have huge inputs."""
    product_of, weights = product
    rows = np.arange(OUTPUTS)
    random = np.random.default_rng(1)
    inputs = np.sign(weights) * random.uniform(0.9, 1, weights.shape) * (-1.0) ** rows[:, None]
    inputs[rows % 3 == 0, ::128] *= 1e4
    np.testing.assert_allclose(product_of(inputs).diagonal(), (inputs * weights).sum(axis=1), rtol=0.02)


def test_zeros_give_zeros_and_a_nan_stays_in_its_row(product):
    product_of, weights = product
    inputs = np.zeros((3, weights.shape[1]))
    inputs[1, -1] = np.nan
    results = product_of(inputs)
    assert not results[[0, 2]].any()
    assert np.isnan(results[1]).all()


def test_a_row_gets_the_same_bits_among_any_number_of_rows(product):
    """The counts leave a group of rows short, and a work-item with a single row."""
    product_of, weights = product
    inputs = np.random.default_rng(2).standard_normal((50, weights.shape[1]))
    together = product_of(inputs)
    for rows in (1, 2, 5, 13, 24, 25, 26, 49):
        assert np.array_equal(product_of(inputs[:rows]), together[:rows]), rows
