"""Measuring how fast a CPU can multiply, as a floor for the profile."""

from functools import cache
from typing import NamedTuple

from bonsai.kernels.kernel_sets import KernelSet, SimdSet
from bonsai.kernels.runtime import Runtime
from bonsai.kernels.simd_products import simd_program
from bonsai.opencl.discovery import Device
from bonsai.opencl.pocl import is_pocl_cpu
from bonsai.weights.model import Model

_CHAINS = 12  # independent sums, enough to keep the multipliers busy
_ROUNDS = 1 << 16
_ITEMS_A_CORE = 32
_PASSES = 8


class Peak(NamedTuple):
    """Multiply-adds a second."""

    of_bytes: float
    of_floats: float


def measure_peak(device: Device, kernels: KernelSet, model: Model) -> Peak | None:
    """The best of several short passes. Its kernel needs an x86 set, and PoCL's inline assembly."""
    if not isinstance(kernels, SimdSet) or "X86" not in kernels.macros or not is_pocl_cpu(device.handle):
        return None
    return _measure(device, kernels, kernels.table_bits(model))


@cache
def _measure(device: Device, kernels: SimdSet, table_bits: int) -> Peak:
    runtime = Runtime(device, kernels)
    program = simd_program(runtime, kernels, table_bits, "sums", "peak", BITS=2, CHAINS=_CHAINS)
    items = _ITEMS_A_CORE * device.handle.max_compute_units
    sink = runtime.allocate(4 * kernels.lanes * items)
    lanes_a_pass = items * _ROUNDS * _CHAINS * kernels.lanes

    def lanes_a_second(kernel: str) -> float:
        dispatch = runtime.bind(program, kernel, (_ROUNDS, sink)).over_items(items, 1)
        best_ms = min(runtime.time_each([dispatch] * _PASSES))
        return 1000 * lanes_a_pass / best_ms

    # A lane takes four bytes at once. Each is one weight, or a table's entry for four bits of weights.
    weights_a_lane = 16 // table_bits if table_bits else 4
    return Peak(
        of_bytes=weights_a_lane * lanes_a_second("multiply_bytes"),
        of_floats=lanes_a_second("multiply_floats"),
    )
