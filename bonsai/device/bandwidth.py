"""Measuring how fast a device reads its memory."""

import time

import numpy as np
import pyopencl as cl

from bonsai.device.runtime import Runtime

_BUFFER_BYTES = 512 << 20  # well past any cache
_PASSES = 8


def read_bandwidth(runtime: Runtime) -> float:
    """Bytes a second, the best of several passes."""
    on_cpu = runtime.device.is_cpu
    items, lanes = (256, 16) if on_cpu else (1 << 18, 4)
    vector_bytes = 4 * lanes
    vectors = min(_BUFFER_BYTES, runtime.device.largest_buffer) // (items * vector_bytes)
    data = runtime.allocate(items * vectors * vector_bytes)
    # Memory that was never written is one shared page of zeros.
    cl.enqueue_fill_buffer(runtime.queue, data, np.arange(16, dtype=np.uint32), 0, data.size)
    sink = runtime.allocate(items * vector_bytes)
    program = runtime.program("bandwidth", LANES=lanes, CPU=int(on_cpu))
    kernel = runtime.bind(program, "read_memory", (data, vectors, sink))
    seconds = []
    for _ in range(_PASSES):
        runtime.queue.finish()
        start = time.perf_counter()
        runtime.launch([kernel.over_items(items, 1)])
        runtime.queue.finish()
        seconds.append(time.perf_counter() - start)
    return data.size / min(seconds)
