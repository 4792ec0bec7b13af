"""What PoCL, the CPU driver, needs before it will build our kernels."""

import ctypes
import os
import shutil
import struct
from contextlib import suppress
from functools import cache

import pyopencl as cl

from bonsai.errors import BonsaiError
from bonsai.machine.cgroups import cpu_quota
from bonsai.machine.cpu import cpu_flags
from bonsai.opencl import pocl_cache

_DEVICE_RECORD_BYTES = 1024


def is_pocl_cpu(device: cl.Device) -> bool:
    return device.platform.name == "Portable Computing Language" and bool(device.type & cl.device_type.CPU)


def set_environment() -> None:
    """PoCL reads these once, when devices are first listed."""
    if not hasattr(os, "sched_getaffinity") or "POCL_MAX_PTHREAD_COUNT" in os.environ:
        return
    # It would start a thread for every core, even those that this process may not use.
    cores = os.sched_getaffinity(0)
    # A chain's workers spin, so threads beyond a container's quota would spend it on waiting.
    threads = min(len(cores), cpu_quota() or len(cores))
    os.environ["POCL_MAX_PTHREAD_COUNT"] = str(threads)
    if cores == set(range(threads)):  # it can only pin thread n to core n
        os.environ.setdefault("POCL_AFFINITY", "1")


def prepare(device: cl.Device) -> None:
    if not is_pocl_cpu(device):
        return
    if not pocl_cache.prepare():
        raise BonsaiError(pocl_cache.NO_FOLDER)
    if not device.name.startswith("pthread"):  # so named before PoCL 4
        return
    if not shutil.which("ld"):
        raise BonsaiError("the CPU driver needs the linker `ld` on PATH; install binutils")
    if "DISTRO" in device.platform.version and "x86_64" in device.version:
        _retarget(device)


@cache
def _retarget(device: cl.Device) -> None:
    """Make PoCL 3 compile for the CPU that its built-in library was chosen for.

    It picks the library by the CPU's flags but the target by its model, which its LLVM may not
    know: on Zen 5 every build fails, and on Zen 4 512-bit calls abort. No setting names the target
    before PoCL 4, so we replace the name in its device record. We find it by following each word
    of the record through /proc/self/mem, where a bad pointer gives an error instead of a crash.
    """
    if "avx512bw" in cpu_flags():
        target = b"skylake-avx512"
    elif "avx2" in cpu_flags():
        target = b"haswell"
    else:
        return
    guessed_name = device.version.partition("linux-gnu-")[2].encode() + b"\0"
    strdup = ctypes.CDLL(None).strdup  # PoCL owns the name, and may free it
    strdup.restype = ctypes.c_void_p
    with suppress(OSError), open("/proc/self/mem", "rb", buffering=0) as memory:
        record = os.pread(memory.fileno(), _DEVICE_RECORD_BYTES, device.int_ptr)
        for index, (word,) in enumerate(struct.iter_unpack("P", record)):
            with suppress(OSError, OverflowError):
                if (
                    len(guessed_name) > 1
                    and os.pread(memory.fileno(), len(guessed_name), word) == guessed_name
                ):
                    ctypes.c_void_p.from_address(device.int_ptr + 8 * index).value = strdup(target)
                    return
