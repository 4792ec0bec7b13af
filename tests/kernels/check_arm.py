"""For `python -m tools.check_arm`, which emulates a CPU. TEST_KERNELS names the set that it must get."""

import numpy as np
import pytest

from bonsai.kernels.kernel_sets import candidates
from bonsai.weights.tensor import Q1_0, Q2_0_G128, Q8_0
from tests.kernels.support import random_product
from tests.runner.support import DEVICE, RUNNABLE_SETS

pytestmark = pytest.mark.each_set

KERNELS = next(kernels for kernels, obstacle in candidates(DEVICE, "auto") if not obstacle)
OUTPUTS = 160  # more tiles than one work-item takes
WIDTH = 2048  # more groups than one slab of tables holds
ROWS = 19


def test_the_flags_choose_the_set():
    assert [KERNELS.name] == RUNNABLE_SETS


def inputs_that_quantize_exactly(weights):
    """The first two rows give the first output the largest and the smallest sums that a block can have."""
    random = np.random.default_rng(0)
    blocks = random.integers(-127, 128, (ROWS, WIDTH // 32, 32))
    blocks[..., 0] = 127
    blocks[0] = np.where(weights[0] < 0, -127, 127).reshape(-1, 32)
    blocks[1] = -blocks[0]
    scales = 2.0 ** random.integers(-9, -5, (ROWS, WIDTH // 32, 1))
    return (blocks * scales).reshape(ROWS, WIDTH).astype(np.float32)


@pytest.mark.parametrize("packing", [Q1_0, Q2_0_G128, Q8_0], ids=lambda packing: packing.name)
def test_products_match_numpy_with_the_same_bits_for_any_number_of_rows(packing):
    product_of, weights = random_product(KERNELS, packing, OUTPUTS, WIDTH)
    inputs = inputs_that_quantize_exactly(weights)

    together = product_of(inputs)
    np.testing.assert_allclose(together, inputs @ weights.T, rtol=1e-6, atol=1e-5)
    for rows in range(1, ROWS):
        assert np.array_equal(product_of(inputs[:rows]), together[:rows]), rows
