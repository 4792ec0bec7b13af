from pathlib import Path

import numpy as np
import pyopencl as cl

from bonsai.batch import Span
from bonsai.kernels.layout import blocks_bytes
from bonsai.kernels.operations import NO_ROTATION
from bonsai.kernels.runtime import Runtime
from bonsai.kernels.simd_products import Product, simd_program
from bonsai.networks.matrices import TiledMatrix, WeightLoader
from bonsai.networks.vision import VisionEncoder, declare_scratch
from bonsai.opencl.copies import Copies
from bonsai.runner.checks.images import random_image, relative_error
from bonsai.runner.checks.probe import _RandomTensor, random_vision
from bonsai.runner.checks.reference import Reference, log_softmax, unpack
from bonsai.runner.checks.vision_reference import VisionReference
from bonsai.runner.encoding import EncoderDriver, whole_passes
from tests.runner.support import DEVICE, read_in_chunks

_PROMPT = np.random.default_rng(7).integers(0, 397, 75).tolist()


def _fill_pages_with_nan(runner):
    [stage] = runner.stages
    for store, buffer in stage._decoder.stores:
        if store.paged:
            # All ones is a NaN as a half, and as a float scale.
            cl.enqueue_fill_buffer(stage.runtime.queue, buffer, np.uint8(0xFF), 0, buffer.size)


def encoder_of(runner):
    return runner.stages[0]._encoder._encoder


def fill_encoder_scratch_with_nan(runner):
    runtime = runner.stages[0].runtime
    for name in declare_scratch(runner.model.vision, runtime.kernels).keys() - {"angles"}:
        buffer = encoder_of(runner)._buffers[name]
        cl.enqueue_fill_buffer(runtime.queue, buffer, np.uint8(0xFF), 0, buffer.size)


def encoder_error(kernels, shape, grid):
    """Of an image encoder alone, so that no language model's programs are built."""
    image = random_image(shape, grid)
    runtime, vision = Runtime(DEVICE, kernels), random_vision(shape, max_tokens=image.tokens)
    driver, copies = EncoderDriver(VisionEncoder(runtime, vision, int)), Copies(runtime)
    for encoding in whole_passes(image, shape):
        vectors = driver.queue(encoding, copies, runtime.launch)
        copies.collect()
    return relative_error(vectors, VisionReference(vision).vectors(image.pixels()))


def check_attention_on_stale_pages(runner, model, most_nats):
    """A page's unused part holds whatever its last owner left. The chunks reach every attention kernel."""
    _fill_pages_with_nan(runner)
    [whole] = runner.step([Span(_PROMPT, position=0, slot=0, pages=[2, 0, 1], outputs=1)])
    errors = log_softmax(whole) - Reference(model).logprobs(_PROMPT)[-1]
    assert np.sqrt(np.mean(errors**2)) < most_nats

    _fill_pages_with_nan(runner)
    chunked = read_in_chunks(runner, _PROMPT, [1, 2, 14, 8, 49, 1], slot=1, pages=[1, 2, 0])
    assert np.array_equal(chunked[len(_PROMPT) - 1], whole)


def random_product(kernels, packing, outputs, width):
    """A function that quantizes rows and multiplies them by a random matrix on a CPU set, and that matrix."""
    tensor = _RandomTensor("output.weight", Path(), 0, (outputs, width), packing)
    runtime = Runtime(DEVICE, kernels)
    matrix = WeightLoader(runtime).matrix(TiledMatrix((tensor,)))
    table_bits = matrix.format.bits if kernels.looks_up(matrix.format) else 0
    norm = simd_program(runtime, kernels, table_bits, "norm")

    def product_of(inputs):
        rows = len(inputs)
        blocks = runtime.allocate(blocks_bytes(rows, width, tables=table_bits > 0))
        values = runtime.upload(inputs.astype(np.float32))
        quantize = runtime.bind(norm, "quantize", (values, width, *NO_ROTATION, blocks))

        header = runtime.upload(np.array([rows, rows, 0, 0], np.int32))
        results = np.full((rows, outputs), np.nan, np.float32)
        target = runtime.upload(results)
        only_outputs, store_mode, first_column = 0, 0, 0
        sources = header, only_outputs, matrix.buffer, width, blocks
        arguments = *sources, store_mode, target, first_column, outputs
        product = Product(
            runtime, kernels, table_bits=table_bits, tiles=matrix.format, outputs=outputs, arguments=arguments
        )
        runtime.launch([quantize.over_items(rows, 1), *product.dispatches(rows)])
        runtime.read(target, results).wait()
        return results

    return product_of, unpack(tensor).astype(np.float64)
