"""Launching the kernels of kernels_cl/gpu."""

import pyopencl as cl

from bonsai.errors import KernelError
from bonsai.kernels.gpu_attention import attend, attention_program
from bonsai.kernels.gpu_products import GpuProduct, float_product
from bonsai.kernels.gpu_programs import gpu_program
from bonsai.kernels.kernel_sets import GpuSet
from bonsai.kernels.layout import RUN_LOGITS, TOP_K, WIDE_BLOCK, TileFormat, divide_up
from bonsai.kernels.operations import Arguments, Counts, Launch
from bonsai.kernels.runtime import Runtime
from bonsai.opencl.kernel import Argument, Dispatch
from bonsai.weights.model import Model, Shape

_LEAST_RUN = 1024  # values of a row that one work-group of feed.cl takes
_DELTANET_BATCH = 8  # rows that the DeltaNet kernels take at a time
_STATE_COLUMNS = 32  # of a head's state, that one work-group of `recur` takes


def _supports(shape: Shape) -> bool:
    if shape.attention.head_size not in (64, 128, 256):
        return False
    delta = shape.deltanet
    return not delta or (delta.head_size == 128 and delta.conv_kernel <= _DELTANET_BATCH)


class GpuOperations:
    """The `Operations` of the GPU sets."""

    def __init__(self, runtime: Runtime, kernels: GpuSet, model: Model) -> None:
        if not _supports(model.shape):
            raise KernelError("it is not written for this model's head sizes")
        self.kernels = kernels  # `bonsai bench --tune` replaces it
        self._runtime = runtime
        self._shape = model.shape
        # A Hadamard block is rotated in one work-group's local memory.
        self._run = max(_LEAST_RUN, model.rotation.block_size if model.rotation else 0)

    def embed(self, tiles: TileFormat, arguments: Arguments) -> Launch:
        program = gpu_program(self._runtime, "tiles", "feed", "embed", RUN=self._run, **tiles.constants)
        return self._over_runs(program, "embed", self._shape.width, arguments)

    def rowwise(self, kernel: str, width: int, arguments: Arguments) -> Launch:
        program = gpu_program(self._runtime, "feed", "norm", RUN=self._run)
        return self._over_runs(program, kernel, width, arguments)

    def product(self, tiles: TileFormat, outputs: int, rotation: int, arguments: Arguments) -> Launch:
        product = GpuProduct(self._runtime, tiles, outputs, arguments, wide_scales=rotation >= WIDE_BLOCK)
        return lambda counts: [product.dispatch(self.kernels, counts.rows)]

    def float_product(self, outputs: int, arguments: Arguments) -> Launch:
        return float_product(self._runtime, outputs, arguments)

    def convolve(self, arguments: Arguments) -> Launch:
        kernel = self._runtime.bind(self._deltanet_program(), "convolve", arguments)
        heads = self._shape.recurrent.channels // self._shape.recurrent.head_size

        def launch(counts: Counts) -> list[Dispatch]:
            batches = divide_up(counts.longest, _DELTANET_BATCH)
            return [kernel.over_groups(heads, batches, counts.spans)]

        return launch

    def recur(self, arguments: Arguments) -> Launch:
        kernel = self._runtime.bind(self._deltanet_program(), "recur", arguments)
        column_sets = self._shape.recurrent.value_width // _STATE_COLUMNS
        return lambda counts: [kernel.over_groups(column_sets, counts.spans)]

    def gate_heads(self, arguments: Arguments) -> Launch:
        width = self._shape.recurrent.value_width
        return self._over_runs(self._deltanet_program(), "gate_heads", width, arguments)

    def store_kv(self, arguments: Arguments) -> Launch:
        attention = self._shape.attention
        kernel = self._runtime.bind(self._attention_ends_program(), "store_kv", arguments)
        queries_and_key = attention.gqa_ratio + 1
        return lambda counts: [kernel.over_groups(queries_and_key, attention.kv_heads, counts.rows)]

    def attend(self, arguments: Arguments) -> Launch:
        return attend(self._runtime, self.kernels, self._shape.attention, arguments)

    def merge_heads(self, arguments: Arguments) -> Launch:
        width = self._shape.attention.heads * self._shape.attention.head_size
        return self._over_runs(self._attention_ends_program(), "merge_heads", width, arguments)

    def top_k(self, logits: Arguments, runs: Argument, picked: Argument) -> Launch | None:
        if not TOP_K <= self._shape.vocabulary <= RUN_LOGITS**2:
            return None
        program = gpu_program(self._runtime, "top_k", TOP_K=TOP_K)
        reduce = self._runtime.bind(program, "reduce_runs", (*logits, runs))
        pick = self._runtime.bind(program, "pick_top_k", (*logits, runs, picked))
        run_count = divide_up(self._shape.vocabulary, RUN_LOGITS)
        return lambda counts: [reduce.over_groups(run_count, counts.rows), pick.over_groups(1, counts.rows)]

    def join(self, dispatches: list[Dispatch], rows: int) -> list[Dispatch]:
        """A GPU's work-groups cannot wait for each other."""
        return dispatches

    def _over_runs(self, program: cl.Program, name: str, width: int, arguments: Arguments) -> Launch:
        """For a kernel built on feed.cl: a work-group for each run of each row."""
        kernel = self._runtime.bind(program, name, arguments)
        runs = divide_up(width, self._run)
        return lambda counts: [kernel.over_groups(runs, counts.rows)]

    def _deltanet_program(self) -> cl.Program:
        return gpu_program(
            self._runtime,
            "feed",
            "deltanet",
            RUN=self._run,
            HEAD=self._shape.recurrent.head_size,
            TAPS=self._shape.recurrent.conv_kernel,
            BATCH=_DELTANET_BATCH,
            STATE_COLUMNS=_STATE_COLUMNS,
        )

    def _attention_ends_program(self) -> cl.Program:
        return attention_program(
            self._runtime, self._shape.attention, "feed", "attention_ends", RUN=self._run
        )
