"""Launching the image encoder's kernels of kernels_cl/simd."""

from collections.abc import Iterable

import pyopencl as cl

from bonsai.kernels.kernel_sets import SimdSet
from bonsai.kernels.layout import BYTE_TILES, FLOAT_OUTPUTS, TILE, divide_up
from bonsai.kernels.operations import NO_ROTATION, Arguments, Counts, Launch
from bonsai.kernels.runtime import Runtime
from bonsai.kernels.simd_products import Product, simd_program
from bonsai.opencl.kernel import Dispatch
from bonsai.weights.vision import VisionShape

_CPU_ITEM_TILES = 8  # of queries, which share the widening of each page
_PAIR_TILES = 6  # that a work-item of matmul_pairs.cl takes
_PAIR_ROWS = 128
_LEAST_PAIR_ROWS = 8  # with fewer, widening the weights costs more than it saves


class SimdVisionOperations:
    """The `VisionOperations` of the SIMD sets."""

    most_scores = 1 << 22

    def __init__(self, runtime: Runtime, kernels: SimdSet, shape: VisionShape) -> None:
        self._runtime = runtime
        self._kernels = kernels
        self._shape = shape
        self._query_vectors = 2 if runtime.device.is_cpu else 1
        self._item_tiles = _CPU_ITEM_TILES if runtime.device.is_cpu else 1

    def rowwise(self, kernel: str, width: int, arguments: Arguments) -> Launch:
        program = self._program("norm", "patches", "vision", VISION_HEAD=self._shape.head_size)
        return self._over_rows(program, kernel, arguments, items=1)

    def product(self, outputs: int, arguments: Arguments) -> Launch:
        product = Product(
            self._runtime,
            self._kernels,
            table_bits=0,
            tiles=BYTE_TILES,
            outputs=outputs,
            arguments=arguments,
        )
        if "AVX2" not in self._kernels.macros:
            return lambda counts: product.dispatches(counts.rows)

        tiles = outputs // TILE
        constants = BYTE_TILES.constants | {"ITEM_TILES": _PAIR_TILES, "ITEM_ROWS": _PAIR_ROWS}
        program = self._program("tiles", "products", "matmul_pairs", **constants)
        by_pairs = self._runtime.bind(program, "matmul_pairs", (*arguments, tiles))

        def launch(counts: Counts) -> Iterable[Dispatch]:
            if counts.rows < _LEAST_PAIR_ROWS:
                return product.dispatches(counts.rows)
            return [by_pairs.over_items(divide_up(tiles, _PAIR_TILES), divide_up(counts.rows, _PAIR_ROWS))]

        return launch

    def float_product(self, outputs: int, arguments: Arguments) -> Launch:
        program = self._program("matmul_floats", OUTPUTS=FLOAT_OUTPUTS)
        return self._over_rows(program, "matmul_floats", arguments, items=outputs // FLOAT_OUTPUTS)

    def store_heads(self, kernel: str, arguments: Arguments) -> Launch:
        return self._over_rows(self._attention(), kernel, arguments, items=self._shape.heads)

    def attend(
        self, *, step: cl.Buffer, queries: cl.Buffer, pages: cl.Buffer, attended: cl.Buffer, blocks: cl.Buffer
    ) -> Launch:
        shape = self._shape
        kernel = self._runtime.bind(self._attention(), "attend", (step, queries, pages, attended))
        item_rows = self._item_tiles * self._query_vectors * self._kernels.lanes
        quantize = self.rowwise("quantize", shape.width, (attended, shape.width, *NO_ROTATION, blocks))
        return lambda counts: [
            kernel.over_items(divide_up(counts.rows, item_rows), shape.heads),
            *quantize(counts),
        ]

    def _over_rows(self, program: cl.Program, name: str, arguments: Arguments, items: int) -> Launch:
        kernel = self._runtime.bind(program, name, arguments)
        return lambda counts: [kernel.over_items(counts.rows, items)]

    def _program(self, *files: str, **constants: int) -> cl.Program:
        return simd_program(self._runtime, self._kernels, 0, *files, **constants)

    def _attention(self) -> cl.Program:
        return self._program(
            "patches",
            "vision_attention",
            VISION_HEAD=self._shape.head_size,
            QUERY_VECTORS=self._query_vectors,
            ITEM_TILES=self._item_tiles,
            AT_ONCE=self._kernels.lanes // 2,  # their sums fill half of the registers
        )
