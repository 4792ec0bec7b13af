"""Joining a CPU's launches into chains, which kernels_cl/simd/chain.cl runs with no trip to the driver."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import pyopencl as cl
from numpy.typing import NDArray

from bonsai.kernels.layout import TileFormat
from bonsai.kernels.runtime import Runtime
from bonsai.opencl.kernel import Argument, BoundKernel, Dispatch

# These two must agree with chain.cl.
_KERNELS = (
    "norm",
    "quantize",
    "gather_outputs",
    "matmul",
    "matmul_floats",
    "convolve",
    "recur",
    "gate_heads",
)
_LINK = np.dtype(
    [
        ("arguments", np.uint64),
        ("size", np.int32, 2),
        ("kernel_index", np.int16),
        ("is_last", np.int16),
        ("counts", np.int32, 3),
    ]
)
# A chain's links times its rows. A worker that gives up waiting is idle until the chain ends, so
# chains are kept to some milliseconds.
_MOST_LINK_ROWS = 256


class _Linkable(NamedTuple):
    kernel_index: int
    arguments: NDArray[np.uint64]
    address: int  # of the arguments
    tiles: TileFormat | None  # of a product


class Chains:
    """`program_for` builds the chain whose products read one format of tiles."""

    def __init__(self, runtime: Runtime, program_for: Callable[[TileFormat], cl.Program]) -> None:
        self._runtime = runtime
        self._program_for = program_for
        self._linkable: dict[cl.Kernel, _Linkable] = {}
        self._programs: dict[TileFormat, cl.Program] = {}

    def allow(self, kernel: BoundKernel, tiles: TileFormat | None = None) -> None:
        """From now on `join` takes this kernel's launches, if chain.cl has it."""
        if kernel.name not in _KERNELS:
            return
        arguments = np.array([self._as_word(each) for each in kernel.arguments], np.uint64)
        index = _KERNELS.index(kernel.name)
        self._linkable[kernel.handle] = _Linkable(index, arguments, arguments.ctypes.data, tiles)
        if tiles and tiles not in self._programs:
            self._programs[tiles] = self._program_for(tiles)

    def join(self, dispatches: list[Dispatch], rows: int) -> list[Dispatch]:
        """The same work in fewer launches. They must be kept until they have run."""
        # PoCL would compile the kernel a second time for an offset of 0, so the first link is not used.
        links = np.zeros(1 + len(dispatches), _LINK)
        buffer = self._runtime.borrow(links, writable=True)
        chains = {
            tiles: self._runtime.bind(each, "chain", (buffer,)) for tiles, each in self._programs.items()
        }
        workers = self._runtime.device.handle.max_compute_units
        joined = []
        first = 1
        for run, tiles in self._runs(dispatches, longest=_MOST_LINK_ROWS // max(rows, 1)):
            if tiles is None:
                joined += run
                continue
            for place, dispatch in enumerate(run, start=first):
                linkable = self._linkable[dispatch.kernel]
                links[place] = linkable.address, dispatch.items, linkable.kernel_index, dispatch is run[-1], 0
            joined.append(chains[tiles].over_items(workers, 1)._replace(offset=(0, first)))
            first += len(run)
        return joined

    def _runs(
        self, dispatches: list[Dispatch], longest: int
    ) -> Iterator[tuple[list[Dispatch], TileFormat | None]]:
        """Each chain with its products' format, and each other launch by itself with None."""
        run: list[Dispatch] = []
        tiles = next(iter(self._programs))
        for dispatch in dispatches:
            linkable = self._linkable.get(dispatch.kernel)
            if run and (not linkable or linkable.tiles not in (None, tiles) or len(run) >= longest):
                yield run, tiles
                run = []
            if linkable:
                run.append(dispatch)
                tiles = linkable.tiles or tiles
            else:
                yield [dispatch], None
        if run:
            yield run, tiles

    def _as_word(self, argument: Argument) -> int:
        if isinstance(argument, int):
            return int(np.int32(argument).view(np.uint32))
        if isinstance(argument, float):
            return int(np.float32(argument).view(np.uint32))
        return 0 if argument is None else self._runtime.host_address(argument)
