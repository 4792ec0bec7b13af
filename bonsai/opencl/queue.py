"""A command queue on one device, and the buffers that it owns."""

import ctypes
from collections.abc import Iterable
from contextlib import AbstractContextManager, suppress
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import pyopencl as cl
from numpy.typing import NDArray

from bonsai.errors import BonsaiError, NotStartedError
from bonsai.opencl.context import Context
from bonsai.opencl.host_memory import HostMemory
from bonsai.opencl.kernel import Argument, BoundKernel, Dispatch

# Some drivers hold launches back until a flush. An early one starts the device, and later ones keep it fed.
_FIRST_FLUSH = 16
_FLUSH_EVERY = 64
_FORCE_HOST_MEMORY_INTEL = 1 << 20


class _Buffer(cl.Buffer):
    """pyopencl keeps a buffer's host memory even after `release`, so we own that memory instead."""

    host_memory: NDArray[np.uint8] | None = None


class Queue:
    """Commands run in order. After `close`, using it raises NotStartedError."""

    def __init__(self, context: Context) -> None:
        self.device = context.device
        self._host_memory = HostMemory()
        self._pinned: list[NDArray[np.uint8]] = []
        self._context: Context | None = context
        self._queue: cl.CommandQueue | None = cl.CommandQueue(context.handle)
        # Held weakly, so that a temporary buffer is freed as soon as its user drops it.
        self._buffers: WeakValueDictionary[int, _Buffer] = WeakValueDictionary()

    @property
    def context(self) -> Context:
        if self._context is None:
            raise NotStartedError("the model has been unloaded")
        return self._context

    @property
    def queue(self) -> cl.CommandQueue:
        if self._queue is None:
            raise NotStartedError("the model has been unloaded")
        return self._queue

    @property
    def on_gpu(self) -> bool:
        """Whether steps use pinned memory, and sleep while they wait."""
        return not self.device.is_cpu

    @property
    def allocated_bytes(self) -> int:
        return sum(buffer.size for buffer in self._buffers.values())

    def close(self) -> None:
        """Waits for the queue, then frees it and every buffer. A lost device's errors are ignored."""
        if self._queue is None:
            return
        while self._pinned:
            _unmap(self._pinned.pop())
        with suppress(cl.Error):
            self._queue.finish()
        self._queue = None
        for buffer in list(self._buffers.values()):
            with suppress(cl.Error):
                buffer.release()
            buffer.host_memory = None
        self._buffers.clear()
        self._context = None

    def bind(self, program: cl.Program, name: str, arguments: tuple[Argument, ...]) -> BoundKernel:
        return BoundKernel(self.device, program, name, arguments)

    def launch(self, dispatches: list[Dispatch]) -> None:
        # Looked up once, as a token takes hundreds of launches.
        enqueue = cl.enqueue_nd_range_kernel
        queue = self.queue
        for count, dispatch in enumerate(dispatches, start=1):
            enqueue(queue, *dispatch)
            if count % _FLUSH_EVERY == _FIRST_FLUSH:
                queue.flush()

    def time_each(self, dispatches: list[Dispatch]) -> list[float]:
        """Milliseconds, by the device's own clock."""
        queue = cl.CommandQueue(self.queue.context, properties=cl.command_queue_properties.PROFILING_ENABLE)
        events = [cl.enqueue_nd_range_kernel(queue, *dispatch) for dispatch in dispatches]
        queue.finish()
        return [(event.profile.end - event.profile.start) / 1e6 for event in events]

    def allocate(self, size: int) -> cl.Buffer:
        limit = self.device.largest_buffer
        if size > limit:
            raise BonsaiError(
                f"{self.device.name} takes buffers of up to {limit:,} bytes, and one needs {size:,}"
            )
        if self.device.is_cpu:
            buffer = self._allocate_on_host(size)
        else:
            buffer = _Buffer(self.queue.context, cl.mem_flags.READ_WRITE, size)
        self._buffers[id(buffer)] = buffer
        return buffer

    def expecting(self, sizes: Iterable[int]) -> AbstractContextManager[None]:
        """For a block that allocates and fills buffers of these sizes. A CPU prepares them meanwhile."""
        return self._host_memory.prefaulting(sizes if self.device.is_cpu else ())

    def _allocate_on_host(self, size: int) -> _Buffer:
        memory = self._host_memory.take(size)
        borrowed = (ctypes.c_uint8 * size).from_address(memory.ctypes.data)  # does not keep `memory` alive
        flags = cl.mem_flags.READ_WRITE | cl.mem_flags.USE_HOST_PTR
        buffer = _Buffer(self.queue.context, flags, hostbuf=borrowed)
        buffer.host_memory = memory
        return buffer

    def allocate_pinned(self, size: int) -> NDArray[np.uint8]:
        """Host memory that the device can copy to and from directly. It must not be used after `close`."""
        flags = cl.mem_flags.READ_WRITE | cl.mem_flags.ALLOC_HOST_PTR
        if "cl_intel_mem_force_host_memory" in self.device.extensions:
            flags |= _FORCE_HOST_MEMORY_INTEL  # otherwise Arc takes as much of the card's memory too
        buffer = cl.Buffer(self.queue.context, flags, size)
        access: Any = cl.map_flags.READ | cl.map_flags.WRITE
        mapped: Any = cl.enqueue_map_buffer(self.queue, buffer, access, 0, (size,), np.dtype(np.uint8))
        pinned: NDArray[np.uint8] = mapped[0]
        self._pinned.append(pinned)
        return pinned

    def borrow(self, values: NDArray[Any], *, writable: bool = False) -> cl.Buffer:
        """A buffer that is `values` itself. It must be kept until its kernels have run."""
        access = cl.mem_flags.READ_WRITE if writable else cl.mem_flags.READ_ONLY
        return cl.Buffer(self.queue.context, access | cl.mem_flags.USE_HOST_PTR, hostbuf=values)

    def host_address(self, buffer: cl.Buffer) -> int:
        """Of a buffer that `allocate` gave on a CPU. Its drivers compute in that very memory."""
        memory = self._buffers[id(buffer)].host_memory
        assert memory is not None
        return memory.ctypes.data

    def upload(self, values: NDArray[Any]) -> cl.Buffer:
        buffer = self.allocate(values.nbytes)
        self.write(buffer, np.ascontiguousarray(values)).wait()
        return buffer

    # Keep these events until they are done: dropping one waits for it, with the GIL held.

    def write(self, buffer: cl.Buffer, values: NDArray[Any], offset: int = 0) -> cl.Event:
        return cl.enqueue_copy(self.queue, buffer, values, dst_offset=offset, is_blocking=False)

    def read(self, buffer: cl.Buffer, into: NDArray[Any], offset: int = 0) -> cl.Event:
        return cl.enqueue_copy(self.queue, into, buffer, src_offset=offset, is_blocking=False)


def _unmap(pinned: NDArray[np.uint8]) -> None:
    """The mapping holds the only reference to its buffer, which is freed with the last view of it."""
    mapping: Any = pinned.base
    try:
        mapping.release()
    except cl.Error:
        # The device is lost. pyopencl's destructor would try again and abort the process, so it must not run.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(mapping))
