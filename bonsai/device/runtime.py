"""One device's queue, programs and buffers."""

import warnings
from functools import cache
from importlib import resources
from typing import Any, cast

import numpy as np
import pyopencl as cl
from numpy.typing import NDArray

from bonsai.device import pocl
from bonsai.device.discovery import Device
from bonsai.device.kernel_sets import KernelSet
from bonsai.device.layout import PAGE, TILE
from bonsai.errors import BonsaiError

Argument = cl.Buffer | int | float | None
_HOST_ALIGNMENT = 4096


@cache
def _context(device: Device) -> cl.Context:
    pocl.prepare(device.handle)
    return cl.Context([device.handle])


@cache
def _program(device: Device, files: tuple[str, ...], options: tuple[str, ...]) -> cl.Program:
    folder = resources.files("bonsai.kernels_cl")
    source = "\n".join((folder / f"{name}.cl").read_text("utf-8") for name in files)
    with warnings.catch_warnings(action="ignore", category=cl.CompilerWarning):
        try:
            return cast(cl.Program, cl.Program(_context(device), source).build(list(options)))
        except cl.Error as error:
            raise BonsaiError(
                f"{device.driver} could not build {files[-1]}.cl for {device.name}; "
                f"try a newer driver, or another --device or --kernels.\n{error}"
            ) from None


class Runtime:
    def __init__(self, device: Device, kernels: KernelSet) -> None:
        self.device = device
        self.kernels = kernels
        self._context = _context(device)
        self.queue = cl.CommandQueue(self._context)

    def program(self, *files: str, **constants: int) -> cl.Program:
        """The named files of kernels_cl, after common.cl, built once for these constants."""
        constants |= {"LANES": self.kernels.lanes, "ROW_GROUP": self.kernels.row_group}
        constants |= {"PAGE": PAGE, "TILE": TILE}
        constants |= dict.fromkeys(self.kernels.macros + ("CPU",) * self.device.is_cpu, 1)
        # Decaying state drifts into denormals, which some CPUs handle a hundred times slower.
        options = ["-cl-denorms-are-zero", *(f"-D{name}={value}" for name, value in constants.items())]
        return _program(self.device, ("common", *files), tuple(options))

    def allocate(self, size: int) -> cl.Buffer:
        size = max(size, 1)
        if not self.device.is_cpu:
            return cl.Buffer(self._context, cl.mem_flags.READ_WRITE, size)
        # numpy asks for huge pages, which the CPU drivers do not.
        host = np.empty(size + _HOST_ALIGNMENT, np.uint8)
        start = -host.ctypes.data % _HOST_ALIGNMENT
        flags = cl.mem_flags.READ_WRITE | cl.mem_flags.USE_HOST_PTR
        return cl.Buffer(self._context, flags, hostbuf=host[start : start + size])

    def upload(self, values: NDArray[Any]) -> cl.Buffer:
        buffer = self.allocate(values.nbytes)
        self.write(buffer, values)
        return buffer

    def write(self, buffer: cl.Buffer, values: NDArray[Any]) -> None:
        cl.enqueue_copy(self.queue, buffer, np.ascontiguousarray(values))

    def read(self, buffer: cl.Buffer, into: NDArray[Any]) -> None:
        """Waits for all that is queued."""
        cl.enqueue_copy(self.queue, into, buffer)


class BoundKernel:
    """A kernel with its arguments set once, which makes a launch some twenty times cheaper."""

    def __init__(self, runtime: Runtime, program: cl.Program, name: str, *arguments: Argument) -> None:
        self.name = name
        self._queue = runtime.queue
        self._one_item_groups = runtime.device.is_cpu
        self._arguments = arguments  # a kernel does not keep its buffers alive
        self._kernel = cl.Kernel(program, name)
        for index, argument in enumerate(arguments):
            if isinstance(argument, int):
                self._kernel.set_arg(index, np.int32(argument))
            elif isinstance(argument, float):
                self._kernel.set_arg(index, np.float32(argument))
            else:
                self._kernel.set_arg(index, argument)

    def launch(self, grid: tuple[int, int]) -> None:
        # PoCL compiles a kernel anew for each work-group size, and a CPU gains nothing from one.
        group = (1, 1) if self._one_item_groups else None
        cl.enqueue_nd_range_kernel(self._queue, self._kernel, grid, group)
