"""Launching the kernels of kernels_cl/simd, in which each work-item computes alone on vectors."""

from collections.abc import Callable

import pyopencl as cl

from bonsai.kernels.kernel_sets import SimdSet
from bonsai.kernels.layout import FLOAT_OUTPUTS, TileFormat, divide_up
from bonsai.kernels.operations import Arguments, Counts, Launch
from bonsai.kernels.runtime import Runtime
from bonsai.kernels.simd_chain import Chains
from bonsai.kernels.simd_products import Product, product_parts, simd_program
from bonsai.opencl.kernel import Argument, Dispatch
from bonsai.weights.model import Model

_SPLITS = 4  # parts in which attention reduces a context
_LEAST_PART = 512  # columns of a row that are worth another core's while

_Grid = Callable[[Counts], tuple[int, int]]


def partial_places(rows: int, spans: int) -> int:
    """How many partial results attention may need room for."""
    return rows * _SPLITS


def _each_row(counts: Counts) -> tuple[int, int]:
    return counts.rows, 1


class SimdOperations:
    def __init__(self, runtime: Runtime, kernels: SimdSet, model: Model) -> None:
        self._runtime = runtime
        self._kernels = kernels
        self._shape = model.shape
        self._table_bits = kernels.table_bits(model)
        self._state_columns = 4 * kernels.lanes  # of a DeltaNet head, for one work-item
        self._attention_rows = 8 if runtime.device.is_cpu else 1  # for one work-item
        # `plain` keeps to portable OpenCL, which chains are not.
        self._chains = Chains(runtime) if kernels.cpu_flags else None

    def embed(self, tiles: TileFormat, arguments: Arguments) -> Launch:
        program = self._program("tiles", "embed", **tiles.constants)
        return self._bind(program, "embed", arguments, grid=_each_row)

    def rowwise(self, kernel: str, width: int, arguments: Arguments) -> Launch:
        grid = _each_row if kernel == "gather_outputs" else self._parts_of_rows(width)
        return self._bind(self._program("norm"), kernel, arguments, grid=grid)

    def product(self, tiles: TileFormat, outputs: int, rotation: int, arguments: Arguments) -> Launch:
        product = Product(
            self._runtime,
            self._kernels,
            table_bits=self._table_bits,
            tiles=tiles,
            outputs=outputs,
            arguments=arguments,
        )
        if self._chains:
            self._chains.allow(product.kernel, self._chain(tiles))
        return lambda counts: product.dispatches(counts.rows)

    def float_product(self, outputs: int, arguments: Arguments) -> Launch:
        program = self._program("matmul_floats", OUTPUTS=FLOAT_OUTPUTS)
        items = outputs // FLOAT_OUTPUTS
        return self._bind(program, "matmul_floats", arguments, grid=lambda counts: (counts.rows, items))

    def convolve(self, arguments: Arguments) -> Launch:
        heads = self._shape.recurrent.channels // self._shape.recurrent.head_size
        return self._bind(self._deltanet(), "convolve", arguments, grid=lambda counts: (heads, counts.spans))

    def recur(self, arguments: Arguments) -> Launch:
        items = self._shape.recurrent.value_width // self._state_columns
        return self._bind(self._deltanet(), "recur", arguments, grid=lambda counts: (items, counts.spans))

    def gate_heads(self, arguments: Arguments) -> Launch:
        grid = self._parts_of_rows(self._shape.recurrent.value_width)
        return self._bind(self._deltanet(), "gate_heads", arguments, grid=grid)

    def store_kv(self, arguments: Arguments) -> Launch:
        heads = self._shape.attention.kv_heads
        return self._bind(self._attention(), "store_kv", arguments, grid=lambda counts: (counts.rows, heads))

    def attend(self, arguments: Arguments) -> Launch:
        def grid(counts: Counts) -> tuple[int, int]:
            return divide_up(counts.rows, self._attention_rows), self._shape.attention.kv_heads * _SPLITS

        return self._bind(self._attention(), "attend", arguments, grid=grid)

    def merge_heads(self, arguments: Arguments) -> Launch:
        return self._bind(self._attention(), "merge_heads", arguments, grid=_each_row)

    def top_k(self, logits: Arguments, runs: Argument, picked: Argument) -> None:
        """On a CPU the logits are already in host memory."""
        return None

    def join(self, dispatches: list[Dispatch], rows: int) -> list[Dispatch]:
        return self._chains.join(dispatches, rows) if self._chains else dispatches

    def _parts_of_rows(self, width: int) -> _Grid:
        """Few rows are divided, so that every core has work."""
        cores = self._runtime.device.handle.max_compute_units
        most_parts = divide_up(width, _LEAST_PART)
        return lambda counts: (counts.rows, min(divide_up(cores, max(counts.rows, 1)), most_parts))

    def _bind(self, program: cl.Program, name: str, arguments: Arguments, grid: _Grid) -> Launch:
        kernel = self._runtime.bind(program, name, arguments)
        if self._chains:
            self._chains.allow(kernel)
        return lambda counts: [kernel.over_items(*grid(counts))]

    def _program(self, *files: str, **constants: int) -> cl.Program:
        return simd_program(self._runtime, self._kernels, self._table_bits, *files, **constants)

    def _chain(self, tiles: TileFormat) -> cl.Program:
        files, constants = product_parts(self._kernels, tiles)
        files += "norm", "matmul_floats"
        if self._shape.deltanet:
            files.append("deltanet")
            constants |= self._deltanet_constants()
        return self._program(*files, "chain", CHAINED=1, OUTPUTS=FLOAT_OUTPUTS, **constants)

    def _deltanet(self) -> cl.Program:
        return self._program("deltanet", **self._deltanet_constants())

    def _deltanet_constants(self) -> dict[str, int]:
        delta = self._shape.recurrent
        return {"HEAD": delta.head_size, "TAPS": delta.conv_kernel, "STATE_COLUMNS": self._state_columns}

    def _attention(self) -> cl.Program:
        attention = self._shape.attention
        return self._program(
            "kv",
            "attention",
            KV_BITS=attention.kv_bits,
            HEAD=attention.head_size,
            SHARING=attention.gqa_ratio,
            SPLITS=_SPLITS,
            ATTENTION_ROWS=self._attention_rows,
        )
