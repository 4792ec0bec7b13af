"""Sizes that the host and the kernels agree on, and the bytes that follow from them."""

from dataclasses import dataclass, replace

from bonsai.weights.model import Shape
from bonsai.weights.tensor import Q1_0, Packing

PAGE = 32  # tokens in a page of KV
TILE = 32  # output rows in a tile of weights
STRIP = 16  # half a tile: the unit in which tensors are stacked or interleaved
SPLITS = 4  # parts in which attention reduces a context
FLOAT_OUTPUTS = 4  # outputs of a float matrix that one work-item makes


def divide_up(count: int, unit: int) -> int:
    return -(-count // unit)


def round_up(count: int, unit: int) -> int:
    return divide_up(count, unit) * unit


@dataclass(frozen=True)
class TileFormat:
    bits: int
    group: int  # weights that share a scale

    @staticmethod
    def of(packing: Packing) -> "TileFormat":
        if packing.is_float:
            return TileFormat(8, 32)
        return TileFormat(1 if packing == Q1_0 else 2, packing.block_weights)

    def with_merged_groups(self) -> "TileFormat":
        return replace(self, group=2 * self.group)

    def matrix_bytes(self, rows: int, width: int) -> int:
        return round_up(rows, TILE) * width // self.group * (2 + self.group * self.bits // 8)


def layer_page_bytes(shape: Shape) -> int:
    return PAGE * 2 * shape.attention.kv_heads * shape.attention.head_size * 2


def layer_state_bytes(shape: Shape) -> tuple[int, int]:
    """One slot's recurrent state and convolution history in one DeltaNet layer."""
    if not (delta := shape.deltanet):
        return 0, 0
    return delta.value_width * delta.head_size * 4, (delta.taps - 1) * delta.channels * 4


def page_bytes(shape: Shape) -> int:
    return shape.attention_layers * layer_page_bytes(shape)


def slot_bytes(shape: Shape) -> int:
    return (shape.layers - shape.attention_layers) * sum(layer_state_bytes(shape))


def projected_width(shape: Shape) -> int:
    """Columns for a mixer's input projections, each of at most four padded to a tile."""
    attention, delta = shape.attention, shape.deltanet
    columns = attention.heads * attention.query_step + 2 * attention.kv_heads * attention.head_size
    if delta:
        columns = max(columns, delta.channels + delta.value_width + 2 * delta.value_heads)
    return round_up(columns, TILE) + 4 * TILE


def scratch_bytes(shape: Shape, rows: int, outputs: int) -> dict[str, int]:
    """The buffers that all layers share, for steps of up to `rows` rows."""
    attention, delta = shape.attention, shape.deltanet
    value_width = delta.value_width if delta else 0
    widest = max(shape.width, shape.ffn_width, attention.heads * attention.head_size, value_width)
    floats_a_row = {
        "residual": shape.width,
        "angles": attention.rope_dims,
        "values": widest,  # what the next product takes
        "rotated": widest,
        "blocks": widest // 32 * 10,
        "projected": projected_width(shape),
        "mixed": delta.channels if delta else 0,
        "recalled": value_width,
        "partials": SPLITS * attention.heads * (attention.head_size + 16),
    }
    return {name: 4 * rows * floats for name, floats in floats_a_row.items()} | {
        "gathered": 4 * outputs * shape.width,
        "logits": 4 * outputs * round_up(shape.vocabulary, TILE),
    }
