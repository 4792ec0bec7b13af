"""Kernels with their arguments bound, and single launches of them."""

from typing import NamedTuple

import numpy as np
import pyopencl as cl

from bonsai.errors import KernelError
from bonsai.opencl.discovery import Device

Argument = cl.Buffer | int | float | None


class Dispatch(NamedTuple):
    """The arguments of one `clEnqueueNDRangeKernel`."""

    kernel: cl.Kernel
    items: tuple[int, ...]  # the global size
    group: tuple[int, ...] | None  # the local size
    offset: tuple[int, ...] | None = None


class _Kernel(cl.Kernel):
    """OpenCL's kernels do not keep their buffers alive."""

    arguments: tuple[Argument, ...]


class BoundKernel:
    """A kernel with its arguments set once, which makes a launch some twenty times cheaper."""

    def __init__(
        self, device: Device, program: cl.Program, name: str, arguments: tuple[Argument, ...]
    ) -> None:
        self._device = device
        self.name = name
        self.handle = kernel = _Kernel(program, name)
        kernel.arguments = arguments
        for index, argument in enumerate(arguments):
            if isinstance(argument, int):
                kernel.set_arg(index, np.int32(argument))
            elif isinstance(argument, float):
                kernel.set_arg(index, np.float32(argument))
            else:
                kernel.set_arg(index, argument)

        info = cl.kernel_work_group_info
        self._group_size = kernel.get_work_group_info(info.COMPILE_WORK_GROUP_SIZE, device.handle)[0]
        local_bytes = kernel.get_work_group_info(info.LOCAL_MEM_SIZE, device.handle)
        _check_limit(name, "bytes of local memory", local_bytes, device.local_memory)
        _check_limit(name, "work-items in a group", self._group_size, device.handle.max_work_group_size)

    def over_items(self, first: int, second: int) -> Dispatch:
        """A grid of independent work-items."""
        # PoCL compiles a kernel anew for each work-group size, and a CPU gains nothing from one.
        group = (1, 1) if self._device.is_cpu else None
        return Dispatch(self.handle, (first, second), group)

    def over_groups(self, first: int, second: int, third: int = 1, last_from: int = 0) -> Dispatch:
        """A grid of work-groups, of the size that the kernel requires. `last_from` offsets the third axis."""
        size = self._group_size
        offset = (0, 0, last_from) if last_from else None
        return Dispatch(self.handle, (first * size, second, third), (size, 1, 1), offset)


def _check_limit(kernel: str, resource: str, needed: int, limit: int) -> None:
    if needed > limit:
        raise KernelError(f"{kernel} needs {needed:,} {resource}, and the device has {limit:,}")
