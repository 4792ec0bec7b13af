"""Joining a CPU's launches into chains, which kernels_cl/simd/chain.cl runs with no trip to the driver."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import pyopencl as cl
from numpy.typing import NDArray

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
_FIRST_LINK = 1  # PoCL would compile the kernel a second time for an offset of 0
# A chain's links times its rows. A worker that gives up waiting is idle until the chain ends, so
# chains are kept to some milliseconds.
_MOST_LINK_ROWS = 256


class _Linkable(NamedTuple):
    kernel_index: int
    arguments: NDArray[np.uint64]
    address: int  # of the arguments
    program: cl.Program | None  # None if any chain can run it


class Chains:
    """A chain's program has one `matmul`, so there is one program for each format of tiles."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._linkable: dict[cl.Kernel, _Linkable] = {}
        self._programs: list[cl.Program] = []

    def allow(self, kernel: BoundKernel, program: cl.Program | None = None) -> None:
        """From now on `join` takes this kernel's launches, if chain.cl has it. A product names its chain."""
        if kernel.name not in _KERNELS:
            return
        arguments = np.array([self._as_word(each) for each in kernel.handle.arguments], np.uint64)
        index = _KERNELS.index(kernel.name)
        self._linkable[kernel.handle] = _Linkable(index, arguments, arguments.ctypes.data, program)
        if program and program not in self._programs:
            self._programs.append(program)

    def join(self, dispatches: list[Dispatch], rows: int) -> list[Dispatch]:
        """The same work in fewer launches. They must be kept until they have run."""
        runs = list(self._runs(dispatches, longest=_MOST_LINK_ROWS // max(rows, 1)))
        # A driver may copy what it borrows, so the links are written first.
        links = self._runtime.borrow(self._links(run for run, program in runs if program), writable=True)
        chains = {each: self._runtime.bind(each, "chain", (links,)) for each in self._programs}
        workers = self._runtime.device.handle.max_compute_units
        joined = []
        first = _FIRST_LINK
        for run, program in runs:
            if program:
                joined.append(chains[program].over_items(workers, 1)._replace(offset=(0, first)))
                first += len(run)
            else:
                joined += run
        return joined

    def _runs(
        self, dispatches: list[Dispatch], longest: int
    ) -> Iterator[tuple[list[Dispatch], cl.Program | None]]:
        """Each chain with its program, and each other launch by itself with None."""
        run: list[Dispatch] = []
        program = self._programs[0]
        for dispatch in dispatches:
            linkable = self._linkable.get(dispatch.kernel)
            fits = linkable and (linkable.program is None or linkable.program is program)
            if run and (not fits or len(run) >= longest):
                yield run, program
                run = []
            if linkable:
                run.append(dispatch)
                program = linkable.program or program
            else:
                yield [dispatch], None
        if run:
            yield run, program

    def _links(self, chains: Iterable[list[Dispatch]]) -> NDArray[np.void]:
        links = [(0, (0, 0), 0, False, 0)] * _FIRST_LINK
        for chain in chains:
            for place, dispatch in enumerate(chain, start=1):
                linkable = self._linkable[dispatch.kernel]
                first, second = dispatch.items
                is_last = place == len(chain)
                links.append((linkable.address, (first, second), linkable.kernel_index, is_last, 0))
        return np.array(links, _LINK)

    def _as_word(self, argument: Argument) -> int:
        if isinstance(argument, int):
            return int(np.int32(argument).view(np.uint32))
        if isinstance(argument, float):
            return int(np.float32(argument).view(np.uint32))
        return 0 if argument is None else self._runtime.host_address(argument)
