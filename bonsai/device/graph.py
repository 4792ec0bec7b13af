"""The forward pass as a list of launches, built once while the weights load."""

from collections.abc import Callable
from enum import IntEnum
from itertools import groupby
from typing import NamedTuple

import pyopencl as cl

from bonsai.device import layout
from bonsai.device.gpu import GpuOperations
from bonsai.device.kernel_sets import GpuSet
from bonsai.device.layout import TILE, TileFormat, round_up
from bonsai.device.matrices import Matrix, TensorLoader
from bonsai.device.memory import scratch_bytes, stays_float
from bonsai.device.operations import Arguments, Launch, Operations
from bonsai.device.plan import MemoryPlan
from bonsai.device.rope import rope_turns
from bonsai.device.runtime import Runtime
from bonsai.device.simd import SimdOperations
from bonsai.device.step import most_step_bytes
from bonsai.weights.model import EMBEDDING, DeltaNet, Model


class LayerStore(NamedTuple):
    """A layer's memory of its sequences."""

    buffer: cl.Buffer
    paged: bool  # else it is divided into slots
    part_bytes: int


class _Store(IntEnum):
    PLAIN = 0
    ADD = 1
    SWIGLU = 2


def operations_of(runtime: Runtime, model: Model) -> Operations:
    if isinstance(kernels := runtime.kernels, GpuSet):
        return GpuOperations(runtime, kernels, model)
    return SimdOperations(runtime, kernels, model.shape)


class Graph:
    """`trunk` runs on all of a step's rows. `head`, which only the last layers have, runs on the outputs."""

    def __init__(
        self,
        runtime: Runtime,
        model: Model,
        plan: MemoryPlan,
        layers: range,
        progress: Callable[[int], object],
    ) -> None:
        self._runtime, self._model, self._plan = runtime, model, plan
        self._shape = shape = model.shape
        self.operations = operations_of(runtime, model)
        self._loader = TensorLoader(runtime, progress)
        sizes = scratch_bytes(shape, runtime.kernels, plan.step_rows, plan.states)
        self._scratch = scratch = {name: runtime.allocate(size) for name, size in sizes.items()}
        signs = model.rotation.signs if model.rotation else {}
        self._signs = {width: runtime.upload(values) for width, values in signs.items()}
        self._stride = layout.projected_width(shape)
        self.step = runtime.allocate(most_step_bytes(plan))
        self.residual, self.logits, self.picked = scratch["residual"], scratch["logits"], scratch["picked"]
        self.logits_stride = round_up(shape.vocabulary, TILE)
        self.trunk: list[Launch] = []
        self.head: list[Launch] = []
        self.pick_likeliest: Launch | None = None
        self.bytes_read_a_token = 0
        self.stores: list[LayerStore] = []
        self._launches, self._residual = self.trunk, self.residual
        self._build(layers)
        del self._loader  # and its staging buffer

    def _build(self, layers: range) -> None:
        model, shape = self._model, self._shape
        embedding = self._loader.tiles([model.tensors[EMBEDDING]]) if layers.start == 0 else None
        self._embed(embedding)
        for layer in layers:
            prefix = f"blk.{layer}."
            if delta := shape.deltanet_at(layer):
                self._deltanet(prefix, delta)
            else:
                self._attention(prefix)
            if layer == shape.layers - 1:
                self._keep_only_outputs()
            self._feed_forward(prefix)
        if self.head:
            name = model.output_name
            self._norm("output_norm.weight", name)
            output = (
                embedding if embedding and name == EMBEDDING else self._loader.tiles([model.tensors[name]])
            )
            self._multiply(output, _Store.PLAIN, self.logits, 0, self.logits_stride)
            logits = self.logits, self.logits_stride, shape.vocabulary
            self.pick_likeliest = self.operations.likeliest(logits, self._scratch["runs"], self.picked)

    def _add(self, launch: Launch) -> None:
        self._launches.append(launch)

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

    def _feeding(self, matrix: str) -> Arguments:
        """The closing arguments of a kernel whose result goes into `matrix`."""
        return *self._rotation(matrix), self._scratch["rotated"], self._scratch["blocks"]

    def _embed(self, table: Matrix | None) -> None:
        turns, magnitude = rope_turns(self._shape.attention)
        arguments = (
            self.step, table.buffer if table else None, self._shape.width, *self._rotation(EMBEDDING),
            self._residual, len(turns), self._runtime.upload(turns), magnitude, self._scratch["angles"],
        )  # fmt: skip
        tiles = (
            table.format if table and table.format else TileFormat.of(self._model.tensors[EMBEDDING].packing)
        )
        self._add(self.operations.embed(tiles, arguments))

    def _keep_only_outputs(self) -> None:
        self._launches, self._residual, width = self.head, self._scratch["gathered"], self._shape.width
        self._add(
            self.operations.rowwise(
                "gather_outputs", width, (self.step, self.residual, width, self._residual)
            )
        )

    def _norm(self, weights: str, matrix: str) -> None:
        width, epsilon = self._shape.width, self._shape.epsilon
        arguments = self._residual, width, self._floats(weights), epsilon, self._scratch["values"]
        self._add(self.operations.rowwise("norm", width, (*arguments, *self._feeding(matrix))))

    def _quantize(self, matrix: str) -> None:
        width = self._model.tensors[matrix].shape[1]
        self._add(
            self.operations.rowwise(
                "quantize", width, (self._scratch["values"], width, *self._feeding(matrix))
            )
        )

    def _multiply(self, matrix: Matrix, store: _Store, out: cl.Buffer, column: int, stride: int) -> None:
        self.bytes_read_a_token += matrix.buffer.size
        weights, to = (matrix.buffer, matrix.width), (out, column, stride)
        if matrix.format:
            arguments = (
                self.step,
                int(self._launches is self.head),
                *weights,
                self._scratch["blocks"],
                store,
                *to,
            )
            self._add(self.operations.product(matrix.format, matrix.rows, arguments))
        else:
            self._add(
                self.operations.float_product(
                    matrix.rows, (self.step, *weights, self._scratch["values"], *to)
                )
            )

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
        operations, scratch, epsilon = self.operations, self._scratch, self._shape.epsilon
        projected, mixed, recalled = (
            (scratch["projected"], self._stride),
            scratch["mixed"],
            scratch["recalled"],
        )
        state, history = (self._remember(False, size) for size in layout.layer_state_bytes(self._shape))
        _, gate, alpha, beta = self._project_input(prefix, "attn_qkv", "attn_gate", "ssm_alpha", "ssm_beta")
        taps, rates, biases, norm = (
            self._floats(f"{prefix}ssm_{name}") for name in ("conv1d.weight", "a", "dt.bias", "norm.weight")
        )
        self._add(
            operations.convolve((self.step, *projected, taps, history, delta.key_heads, epsilon, mixed))
        )
        gates = *projected, alpha, beta, rates, biases
        self._add(operations.recur((self.step, mixed, delta.key_heads, *gates, state, recalled)))
        output, rotation = prefix + "ssm_out.weight", self._model.rotation
        groups = (
            delta.key_heads if rotation and rotation.grouped_values and self._model.is_rotated(output) else 1
        )
        heads = recalled, delta.value_heads, norm, epsilon, *projected, gate, groups
        self._add(operations.gate_heads((*heads, scratch["values"], *self._feeding(output))))
        self._add_to_residual(output)

    def _attention(self, prefix: str) -> None:
        operations, scratch, attention = self.operations, self._scratch, self._shape.attention
        queries, partials = (scratch["projected"], self._stride, attention.query_step), scratch["partials"]
        pages = self._remember(True, layout.layer_page_bytes(self._shape))
        _, key, value = self._project_input(prefix, "attn_q", "attn_k", "attn_v")
        norms = [
            self._floats(f"{prefix}attn_{part}_norm.weight") if attention.normed else None for part in "qk"
        ]
        rope = scratch["angles"], attention.rope_dims // 2
        self._add(
            operations.store_kv((self.step, *queries, key, value, *norms, self._shape.epsilon, *rope, pages))
        )
        self._add(operations.attend((self.step, *queries, pages, partials)))
        output = prefix + "attn_output.weight"
        heads = self.step, partials, attention.heads, *queries
        self._add(operations.merge_heads((*heads, scratch["values"], *self._feeding(output))))
        self._add_to_residual(output)
