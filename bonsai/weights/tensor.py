"""Packings, and tensors that stay in their file until they are read."""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from bonsai.errors import ModelFileError


@dataclass(frozen=True)
class Packing:
    name: str
    block_weights: int
    block_bytes: int

    @property
    def is_float(self) -> bool:
        return self.block_weights == 1

    def bytes_for(self, weights: int) -> int:
        return weights // self.block_weights * self.block_bytes


F32 = Packing("F32", 1, 4)
F16 = Packing("F16", 1, 2)
BF16 = Packing("BF16", 1, 2)
Q1_0 = Packing("Q1_0", 128, 18)
Q2_0_G64 = Packing("Q2_0_G64", 64, 18)
Q2_0_G128 = Packing("Q2_0_G128", 128, 34)  # also published as PQ2_0
PTQ1_0 = Packing("PTQ1_0", 128, 28)
Q4_0 = Packing("Q4_0", 32, 18)  # only in a draft layer


@dataclass(frozen=True)
class Tensor:
    name: str
    path: Path
    offset: int
    shape: tuple[int, ...]  # as numpy has it: (rows, width)
    packing: Packing

    @property
    def nbytes(self) -> int:
        return self.packing.bytes_for(math.prod(self.shape))

    def read(self, start: int, count: int) -> NDArray[np.uint8]:
        """Read bytes rather than map them, so that the file never counts as our memory."""
        data = np.fromfile(self.path, np.uint8, count, offset=self.offset + start)
        if len(data) < count:
            raise ModelFileError(self.path, f"the file is cut off inside {self.name}")
        return data

    def floats(self) -> NDArray[np.float32]:
        data = self.read(0, self.nbytes)
        if self.packing == BF16:
            data = (data.view("<u2").astype("<u4") << 16).view(np.uint8)
        values = data.view("<f2" if self.packing == F16 else "<f4")
        return values.astype(np.float32).reshape(self.shape)
