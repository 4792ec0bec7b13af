"""The forward pass as a list of launches, built once while the weights load."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from itertools import groupby
from typing import NamedTuple

import pyopencl as cl

from bonsai.device import layout
from bonsai.device.layout import FLOAT_OUTPUTS, SPLITS, TILE, divide_up, round_up
from bonsai.device.matrices import Matrix, TensorLoader
from bonsai.device.memory import MemoryPlan, stays_float
from bonsai.device.rope import rope_turns
from bonsai.device.runtime import Argument, BoundKernel, Runtime
from bonsai.device.step import most_step_bytes
from bonsai.weights.model import EMBEDDING, DeltaNet, Model


class Counts(NamedTuple):
    rows: int  # that a launch works on: all of the step's, or those that want logits
    spans: int


Grid = Callable[[Counts], tuple[int, int]]


@dataclass(frozen=True)
class Launch:
    kernel: BoundKernel
    grid: Grid


class LayerStore(NamedTuple):
    """A layer's memory of its sequences."""

    buffer: cl.Buffer
    paged: bool  # else it is divided into slots
    part_bytes: int


class _Store(IntEnum):
    PLAIN = 0
    ADD = 1
    SWIGLU = 2


def _each_row(counts: Counts) -> tuple[int, int]:
    return counts.rows, 1


class Graph:
    """`trunk` runs on all of a step's rows, and `head` on those that want logits."""

    def __init__(
        self, runtime: Runtime, model: Model, plan: MemoryPlan, progress: Callable[[int], object]
    ) -> None:
        self._runtime, self._model, self._plan = runtime, model, plan
        self._shape = shape = model.shape
        self._loader = TensorLoader(runtime, progress)
        sizes = layout.scratch_bytes(shape, plan.step_rows, plan.states)
        self._scratch = {name: runtime.allocate(size) for name, size in sizes.items()}
        signs = model.rotation.signs if model.rotation else {}
        self._signs = {width: runtime.upload(values) for width, values in signs.items()}
        self._stride = layout.projected_width(shape)
        self._row_kernels = runtime.program("activations", "norm")
        self.step = runtime.allocate(most_step_bytes(plan))
        self.logits = self._scratch["logits"]
        self.logits_stride = round_up(shape.vocabulary, TILE)
        self.trunk: list[Launch] = []
        self.head: list[Launch] = []
        self.bytes_read_a_token = 0
        self.stores: list[LayerStore] = []
        self._launches = self.trunk
        self._residual = self._scratch["residual"]
        self._build()
        del self._loader  # and its staging buffer

    def _build(self) -> None:
        model, shape = self._model, self._shape
        embedding = self._loader.tiles([model.tensors[EMBEDDING]])
        self._embed(embedding)
        for layer in range(shape.layers):
            prefix = f"blk.{layer}."
            if delta := shape.deltanet_at(layer):
                self._deltanet(prefix, delta)
            else:
                self._attention(prefix)
            if layer == shape.layers - 1:
                self._keep_only_outputs()
            self._feed_forward(prefix)
        name = model.output_name
        self._norm("output_norm.weight", name)
        output = embedding if name == EMBEDDING else self._loader.tiles([model.tensors[name]])
        self._multiply(output, _Store.PLAIN, self.logits, 0, self.logits_stride)

    def _add(self, program: cl.Program, name: str, grid: Grid, *arguments: Argument) -> None:
        self._launches.append(Launch(BoundKernel(self._runtime, program, name, *arguments), grid))

    def _remember(self, paged: bool, part_bytes: int) -> cl.Buffer:
        buffer = self._runtime.allocate(part_bytes * (self._plan.pages if paged else self._plan.states))
        self.stores.append(LayerStore(buffer, paged, part_bytes))
        return buffer

    def _floats(self, name: str) -> cl.Buffer:
        return self._loader.floats(self._model.tensors[name])

    def _rotation(self, matrix: str) -> tuple[int, cl.Buffer | None]:
        if self._model.rotation and self._model.is_rotated(matrix):
            return self._model.rotation.block_size, self._signs[self._model.tensors[matrix].shape[1]]
        return 0, None

    def _feeding(self, matrix: str) -> tuple[Argument, ...]:
        """The closing arguments of a kernel whose result goes into `matrix`."""
        return *self._rotation(matrix), self._scratch["rotated"], self._scratch["blocks"]

    def _embed(self, table: Matrix) -> None:
        assert table.format
        turns, magnitude = rope_turns(self._shape.attention)
        program = self._runtime.program(
            "tiles", "activations", "embed", BITS=table.format.bits, GROUP=table.format.group
        )
        self._add(
            program, "embed", _each_row,
            self.step, table.buffer, table.width, *self._rotation(EMBEDDING), self._residual,
            len(turns), self._runtime.upload(turns), magnitude, self._scratch["angles"],
        )  # fmt: skip

    def _keep_only_outputs(self) -> None:
        self._launches = self.head
        residual, self._residual = self._residual, self._scratch["gathered"]
        arguments = self.step, residual, self._shape.width, self._residual
        self._add(self._row_kernels, "gather_outputs", _each_row, *arguments)

    def _norm(self, weights: str, matrix: str) -> None:
        self._add(
            self._row_kernels, "norm", _each_row,
            self._residual, self._shape.width, self._floats(weights), self._shape.epsilon,
            self._scratch["values"], *self._feeding(matrix),
        )  # fmt: skip

    def _quantize(self, matrix: str) -> None:
        arguments = self._scratch["values"], self._model.tensors[matrix].shape[1], *self._feeding(matrix)
        self._add(self._row_kernels, "quantize", _each_row, *arguments)

    def _multiply(self, matrix: Matrix, store: _Store, out: cl.Buffer, column: int, stride: int) -> None:
        self.bytes_read_a_token += matrix.buffer.size
        runtime = self._runtime
        if not matrix.format:
            self._add(
                runtime.program("matmul_floats", OUTPUTS=FLOAT_OUTPUTS), "matmul_floats",
                lambda counts: (counts.rows, matrix.rows // FLOAT_OUTPUTS),
                matrix.buffer, matrix.width, self._scratch["values"], out, column, stride,
            )  # fmt: skip
            return
        program = runtime.program(
            "tiles", "activations", "matmul",
            BITS=matrix.format.bits, GROUP=matrix.format.group, VECTORS=runtime.kernels.vectors,
        )  # fmt: skip
        rows_an_item = self._plan.step_rows if runtime.device.is_cpu else runtime.kernels.row_group
        self._add(
            program, "matmul", lambda counts: (matrix.rows // TILE, divide_up(counts.rows, rows_an_item)),
            self.step, int(self._launches is self.head), matrix.buffer, matrix.width,
            self._scratch["blocks"], store, out, column, stride,
        )  # fmt: skip

    def _project_input(self, prefix: str, *parts: str) -> list[int]:
        """Norm the residual and multiply it into `projected`. Returns each part's first column."""
        model = self._model
        names = [f"{prefix}{part}.weight" for part in parts]
        fed = names[0]
        self._norm(prefix + "attn_norm.weight", fed)
        columns: list[int] = []
        column = 0
        # Neighbours that are alike become one matrix, and so one launch.
        for (_, rotated, floats), alike in groupby(
            names,
            lambda name: (model.tensors[name].packing, model.is_rotated(name), stays_float(model, name)),
        ):
            run = list(alike)
            tensors = [model.tensors[name] for name in run]
            matrix = self._loader.float_matrix(tensors) if floats else self._loader.tiles(tensors)
            if not floats and rotated != model.is_rotated(fed):
                self._quantize(fed := run[0])
            self._multiply(matrix, _Store.PLAIN, self._scratch["projected"], column, self._stride)
            columns += (column + row for row in matrix.first_rows)
            column += round_up(matrix.rows, TILE)
        return columns

    def _add_to_residual(self, name: str) -> None:
        matrix = self._loader.tiles([self._model.tensors[name]])
        self._multiply(matrix, _Store.ADD, self._residual, 0, self._shape.width)

    def _feed_forward(self, prefix: str) -> None:
        gate, up, down = (f"{prefix}ffn_{part}.weight" for part in ("gate", "up", "down"))
        self._norm(prefix + "ffn_norm.weight", gate)
        matrix = self._loader.tiles([self._model.tensors[gate], self._model.tensors[up]], interleave=True)
        self._multiply(matrix, _Store.SWIGLU, self._scratch["values"], 0, self._shape.ffn_width)
        self._quantize(down)
        self._add_to_residual(down)

    def _deltanet(self, prefix: str, delta: DeltaNet) -> None:
        runtime, scratch, epsilon = self._runtime, self._scratch, self._shape.epsilon
        projected = scratch["projected"], self._stride
        columns = 4 * runtime.kernels.lanes
        program = runtime.program(
            "activations", "deltanet", HEAD=delta.head_size, TAPS=delta.taps, STATE_COLUMNS=columns
        )
        state, history = (self._remember(False, size) for size in layout.layer_state_bytes(self._shape))
        _, gate, alpha, beta = self._project_input(prefix, "attn_qkv", "attn_gate", "ssm_alpha", "ssm_beta")
        self._add(
            program, "convolve", lambda counts: (delta.channels // delta.head_size, counts.spans),
            self.step, *projected, self._floats(prefix + "ssm_conv1d.weight"), history,
            delta.key_heads, epsilon, scratch["mixed"],
        )  # fmt: skip
        self._add(
            program, "recur", lambda counts: (delta.value_width // columns, counts.spans),
            self.step, scratch["mixed"], delta.key_heads, *projected, alpha, beta,
            self._floats(prefix + "ssm_a"), self._floats(prefix + "ssm_dt.bias"), state, scratch["recalled"],
        )  # fmt: skip
        output, rotation = prefix + "ssm_out.weight", self._model.rotation
        grouped = rotation and rotation.grouped_values and self._model.is_rotated(output)
        self._add(
            program, "gate_heads", _each_row,
            scratch["recalled"], delta.value_heads, self._floats(prefix + "ssm_norm.weight"), epsilon,
            *projected, gate, delta.key_heads if grouped else 1, scratch["values"], *self._feeding(output),
        )  # fmt: skip
        self._add_to_residual(output)

    def _attention(self, prefix: str) -> None:
        runtime, scratch, attention = self._runtime, self._scratch, self._shape.attention
        queries = scratch["projected"], self._stride, attention.query_step
        rows_an_item = 8 if runtime.device.is_cpu else 1
        program = runtime.program(
            "activations", "attention",
            HEAD=attention.head_size, SHARING=attention.heads // attention.kv_heads,
            SPLITS=SPLITS, ATTENTION_ROWS=rows_an_item,
        )  # fmt: skip
        pages = self._remember(True, layout.layer_page_bytes(self._shape))
        _, key, value = self._project_input(prefix, "attn_q", "attn_k", "attn_v")
        norms = [
            self._floats(f"{prefix}attn_{part}_norm.weight") if attention.normed else None for part in "qk"
        ]
        self._add(
            program, "store_kv", lambda counts: (counts.rows, attention.kv_heads),
            self.step, *queries, key, value, *norms, self._shape.epsilon,
            scratch["angles"], attention.rope_dims // 2, pages,
        )  # fmt: skip
        self._add(
            program, "attend",
            lambda counts: (divide_up(counts.rows, rows_an_item), attention.kv_heads * SPLITS),
            self.step, *queries, pages, scratch["partials"],
        )  # fmt: skip
        output = prefix + "attn_output.weight"
        self._add(
            program, "merge_heads", _each_row,
            self.step, scratch["partials"], attention.heads, *queries,
            scratch["values"], *self._feeding(output),
        )  # fmt: skip
        self._add_to_residual(output)
