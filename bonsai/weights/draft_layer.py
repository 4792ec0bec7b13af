"""The extra layer of an `-mtp` file, which guesses the tokens to come."""

from dataclasses import dataclass, replace

import numpy as np
import structlog
from numpy.typing import NDArray

from bonsai.weights.model import Model, Shape, is_matrix, layer_shapes
from bonsai.weights.tensor import F16, Q4_0, Tensor

_log = structlog.get_logger()
_JOINED = "nextn.eh_proj.weight"
FROM_TOKEN, FROM_HIDDEN = "nextn.e_proj.weight", "nextn.h_proj.weight"  # its two halves


@dataclass(frozen=True)
class _Widened(Tensor):
    """Columns of a Q4_0 matrix that read as halves, in whole rows. So the kernels need not know Q4_0."""

    source: Tensor
    first_column: int

    def read(self, start: int, count: int) -> NDArray[np.uint8]:
        width, stored = self.shape[1], Q4_0.bytes_for(self.source.shape[1])
        first, rows = (size // F16.bytes_for(width) for size in (start, count))
        blocks = self.source.read(first * stored, rows * stored).reshape(rows, -1, Q4_0.block_bytes)
        blocks = blocks[:, self.first_column // Q4_0.block_weights :][:, : width // Q4_0.block_weights]
        codes = np.concatenate([blocks[..., 2:] & 15, blocks[..., 2:] >> 4], -1)
        scales = blocks[..., :2].copy().view("<f2").astype(np.float32)
        return ((codes - np.float32(8)) * scales).astype("<f2").reshape(-1).view(np.uint8)


def draft_layer_shapes(shape: Shape) -> dict[str, tuple[int, ...]]:
    """As the file has them."""
    shapes = layer_shapes(shape, None) | {_JOINED: (shape.width, 2 * shape.width)}
    shapes |= {f"nextn.{part}.weight": (shape.width,) for part in ("enorm", "hnorm", "shared_head_norm")}
    return {shape.draft_prefix + name: dims for name, dims in shapes.items()}


def with_draft_layer(model: Model, found: dict[str, Tensor]) -> Model:
    """No answer depends on the layer, so one that is not as expected is left out."""
    shape, tensors = model.shape, dict(model.tensors)
    for name, dims in draft_layer_shapes(shape).items():
        tensor, matrix = found.get(name), is_matrix(name, dims)
        if not (
            tensor
            and tensor.shape == dims
            and (tensor.packing == Q4_0 if matrix else tensor.packing.is_float)
        ):
            _log.warning("the draft layer is left out", reason=f"{name} is missing, or of an unknown form")
            return model
        if name.endswith(_JOINED):
            for half, column in ((FROM_TOKEN, 0), (FROM_HIDDEN, shape.width)):
                square = shape.width, shape.width
                tensors[shape.draft_prefix + half] = _Widened(
                    name, model.path, 0, square, F16, tensor, column
                )
        else:
            tensors[name] = _Widened(name, model.path, 0, dims, F16, tensor, 0) if matrix else tensor
    return replace(model, shape=replace(shape, draft_layer=True), tensors=tensors)
