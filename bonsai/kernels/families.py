"""Where the two families of kernel sets differ for a network: who launches them, and their scratch memory."""

from typing import NamedTuple

from bonsai.kernels import gpu, gpu_attention, gpu_vision, simd, simd_vision
from bonsai.kernels.kernel_sets import GpuSet, KernelSet
from bonsai.kernels.layout import (
    DRAFT_ROWS,
    PAGE,
    RUN_LOGITS,
    TOP_K_RECORD,
    blocks_bytes,
    divide_up,
    layer_state_bytes,
    round_up,
)
from bonsai.kernels.operations import Operations, VisionOperations
from bonsai.kernels.runtime import Runtime
from bonsai.kernels.step import Capacity
from bonsai.weights.model import Model, Shape
from bonsai.weights.vision import VisionShape

_RUN_BYTES = 272  # what the top-k kernels keep of each run of logits


def operations_for(runtime: Runtime, model: Model) -> Operations:
    if isinstance(runtime.kernels, GpuSet):
        return gpu.GpuOperations(runtime, runtime.kernels, model)
    return simd.SimdOperations(runtime, runtime.kernels, model)


def declare_scratch(kernels: KernelSet, model: Model, capacity: Capacity, input_width: int) -> dict[str, int]:
    """Bytes by name. `input_width` is that of the widest matrix.

    `blocks` holds a product's quantized input, and `partials` attention's result for each split of a context.
    """
    attention = model.shape.attention
    partial_bytes = 4 * attention.heads * (attention.head_size + 16)
    if isinstance(kernels, GpuSet):
        return {
            "blocks": blocks_bytes(capacity.rows, input_width, tables=False),
            "partials": partial_bytes * gpu_attention.partial_places(capacity.rows, capacity.states),
        }
    scratch = {
        "blocks": blocks_bytes(capacity.rows, input_width, tables=kernels.table_bits(model) > 0),
        "partials": partial_bytes * simd.partial_places(capacity.rows, capacity.states),
        "rotated": 4 * capacity.rows * input_width,  # a GPU rotates in local memory instead
    }
    if model.shape.deltanet:
        # Drafts run on a copy of their span's state, which a GPU keeps in registers instead.
        state_bytes, _ = layer_state_bytes(model.shape)
        scratch["trial"] = state_bytes * min(capacity.states, DRAFT_ROWS // 2)
    return scratch


def declare_top_k_scratch(shape: Shape, capacity: Capacity) -> dict[str, int]:
    return {
        "top k runs": _RUN_BYTES * capacity.outputs * divide_up(shape.vocabulary, RUN_LOGITS),
        "top k records": TOP_K_RECORD.itemsize * capacity.outputs,
    }


def vision_operations_for(runtime: Runtime, shape: VisionShape) -> VisionOperations:
    if isinstance(runtime.kernels, GpuSet):
        return gpu_vision.GpuVisionOperations(runtime, runtime.kernels, shape)
    return simd_vision.SimdVisionOperations(runtime, runtime.kernels, shape)


class HeadBytes(NamedTuple):
    """Of one of the image encoder's heads."""

    query: int  # for one patch
    attended: int  # for one patch
    kv: int  # for a whole image, in one layer


def vision_head_bytes(kernels: KernelSet, shape: VisionShape, patches: int) -> HeadBytes:
    head = shape.head_size
    attended = head
    if isinstance(kernels, GpuSet):
        head = gpu_vision.padded_head(kernels, shape)
        attended = head + 16  # a Partial of pages.cl
    return HeadBytes(query=4 * head, attended=4 * attended, kv=2 * 2 * head * round_up(patches, PAGE))
