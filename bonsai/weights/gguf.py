"""The GGUF container: metadata and the table of tensors."""

import math
import mmap
import struct
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from bonsai.errors import ModelFileError
from bonsai.weights.tensor import BF16, F16, F32, PTQ1_0, Q1_0, Q2_0_G64, Q2_0_G128, Q4_0, Packing, Tensor

_SCALARS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_PACKINGS = {0: F32, 1: F16, 30: BF16, 41: Q1_0, 142: Q2_0_G128, 143: PTQ1_0}
_Q4_0, _EITHER_Q2_0 = 2, 42


class _Entry(NamedTuple):
    offset: int
    name: str
    shape: tuple[int, ...]
    type_id: int


@dataclass(frozen=True)
class GgufFile:
    metadata: dict[str, Any]
    tensors: dict[str, Tensor]
    unknown_types: dict[str, int]  # by tensor name: an error only if the model needs the tensor
    four_bit: dict[str, Tensor]  # those of them that are Q4_0


class _Cursor:
    def __init__(self, path: Path, data: mmap.mmap) -> None:
        self._path = path
        self._data = data
        self.position = 0

    def take(self, size: int) -> bytes:
        if size > len(self._data) - self.position:
            raise ModelFileError(self._path, "the file is cut off inside its header; download it again")
        self.position += size
        return self._data[self.position - size : self.position]

    def scalar(self, code: str) -> Any:
        return struct.unpack("<" + code, self.take(struct.calcsize("<" + code)))[0]

    def count(self, what: str, least_bytes_each: int, code: str = "Q") -> int:
        count: int = self.scalar(code)
        if count * least_bytes_each > len(self._data) - self.position:
            raise ModelFileError(
                self._path,
                f"the header counts {count:,} {what}, more than the file can hold; it is cut off or damaged",
            )
        return count

    def string(self) -> str:
        return self.take(self.count("bytes of text", 1)).decode(errors="replace")

    def value(self, key: str, kind: int) -> Any:
        if kind in _SCALARS:
            return self.scalar(_SCALARS[kind])
        if kind == _STRING:
            return self.string()
        if kind == _ARRAY:
            kind = self.scalar("I")
            if kind == _STRING:
                return [self.string() for _ in range(self.count(f"items in {key!r}", 8))]
            if kind in _SCALARS:
                dtype = np.dtype("<" + _SCALARS[kind])
                count = self.count(f"items in {key!r}", dtype.itemsize)
                return np.frombuffer(self.take(count * dtype.itemsize), dtype)
        raise ModelFileError(self._path, f"the key {key!r} has the unknown value type {kind}")

    def entry(self) -> _Entry:
        name = self.string()
        axes = self.scalar("I")
        if axes > 4:
            raise ModelFileError(self._path, f"the tensor {name!r} counts {axes:,} dimensions")
        shape = tuple(reversed([self.scalar("Q") for _ in range(axes)]))
        type_id = self.scalar("I")
        return _Entry(self.scalar("Q"), name, shape, type_id)


def read_gguf(path: Path) -> GgufFile:
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        cursor = _Cursor(path, data)
        if data[:4] != b"GGUF":
            raise ModelFileError(path, f"not a GGUF file: it starts with {data[:8]!r}")
        cursor.take(4)
        if (version := cursor.scalar("I")) not in (2, 3):
            raise ModelFileError(path, f"GGUF version {version} is unknown; 2 and 3 are supported")
        tensor_count = cursor.count("tensors", 24)
        metadata: dict[str, Any] = {}
        for _ in range(cursor.count("metadata keys", 13)):
            key = cursor.string()
            if key in metadata:
                raise ModelFileError(path, f"the key {key!r} appears twice; the file is damaged")
            metadata[key] = cursor.value(key, cursor.scalar("I"))
        entries: dict[str, _Entry] = {}
        for _ in range(tensor_count):
            entry = cursor.entry()
            if entries.setdefault(entry.name, entry) is not entry:
                raise ModelFileError(path, f"the tensor {entry.name!r} appears twice; the file is damaged")
        return _place_tensors(path, metadata, sorted(entries.values()), cursor.position, len(data))


def _place_tensors(
    path: Path, metadata: dict[str, Any], entries: list[_Entry], header_bytes: int, file_bytes: int
) -> GgufFile:
    alignment = metadata.get("general.alignment", 32)
    if not isinstance(alignment, int) or alignment < 1:
        raise ModelFileError(path, "general.alignment is not a positive whole number")
    start = header_bytes + -header_bytes % alignment
    packings = _PACKINGS | {_EITHER_Q2_0: _q2_0_geometry(path, entries, alignment)}
    result = GgufFile(metadata, {}, {}, {})
    end = start
    for entry in entries:
        if start + entry.offset < end:
            raise ModelFileError(path, f"the tensor {entry.name!r} overlaps another; the file is damaged")
        end = start + entry.offset
        if packing := packings.get(entry.type_id):
            result.tensors[entry.name] = Tensor(entry.name, path, end, entry.shape, packing)
        else:
            result.unknown_types[entry.name] = entry.type_id
        if entry.type_id == _Q4_0:
            result.four_bit[entry.name] = Tensor(entry.name, path, end, entry.shape, packing := Q4_0)
        if packing:
            end += packing.bytes_for(math.prod(entry.shape))
    if end > file_bytes:
        raise ModelFileError(
            path, f"the file is cut off: it has {file_bytes:,} of {end:,} bytes; download it again"
        )
    return result


def _q2_0_geometry(path: Path, entries: list[_Entry], alignment: int) -> Packing:
    """Two layouts share one type id, and only the distance between tensors tells them apart."""
    gaps = [
        (math.prod(entry.shape), following.offset - entry.offset)
        for entry, following in pairwise(entries)
        if entry.type_id == _EITHER_Q2_0
    ]
    for packing in (Q2_0_G64, Q2_0_G128):
        if all(0 <= gap - packing.bytes_for(weights) < alignment for weights, gap in gaps):
            return packing
    raise ModelFileError(path, "unknown packing: its Q2_0 tensors fit groups of neither 64 nor 128")
