"""Finding the OpenCL devices, and choosing one."""

import re
import sys
from dataclasses import dataclass

import psutil
import pyopencl as cl

from bonsai.device import pocl
from bonsai.errors import BonsaiError

_DRIVER_ADVICE = {
    "linux": "for Intel graphics install intel-opencl-icd, for another GPU its maker's driver, "
    "and for the CPU pocl-opencl-icd",
    "win32": "install your GPU maker's graphics driver, or Intel's CPU Runtime for OpenCL",
    "darwin": "install PoCL (brew install pocl)",
}


@dataclass(frozen=True)
class Device:
    index: int
    handle: cl.Device

    @property
    def name(self) -> str:
        return self.handle.name.strip()

    @property
    def driver(self) -> str:
        return f"{self.handle.platform.name} {self.handle.driver_version}"

    @property
    def is_cpu(self) -> bool:
        return bool(self.handle.type & cl.device_type.CPU)

    @property
    def shares_host_memory(self) -> bool:
        return self.is_cpu or bool(self.handle.host_unified_memory)

    @property
    def largest_buffer(self) -> int:
        return self.handle.max_mem_alloc_size

    def usable_memory(self, host_cache_bytes: int = 0) -> int:
        """What we may plan with, leaving room for the driver and for other programs."""
        own = int(self.handle.global_mem_size * 0.92)
        host = int(psutil.virtual_memory().available * 0.8) - host_cache_bytes
        return host if self.is_cpu else min(own, host) if self.shares_host_memory else own


def list_devices() -> list[Device]:
    pocl.set_environment()
    try:
        handles = [handle for platform in cl.get_platforms() for handle in platform.get_devices()]
    except cl.Error:
        handles = []
    if not handles:
        advice = _DRIVER_ADVICE.get(sys.platform, _DRIVER_ADVICE["linux"])
        raise BonsaiError(f"no OpenCL device was found; {advice}")
    return [Device(index, handle) for index, handle in enumerate(handles)]


def choose_device(index: int | None) -> Device:
    devices = list_devices()
    if index is None:
        return max(devices, key=_merit)
    if index >= len(devices):
        listing = "; ".join(f"{device.index} is {device.name}" for device in devices)
        raise BonsaiError(f"there is no device {index}: {listing}")
    return devices[index]


def _merit(device: Device) -> tuple[int, ...]:
    """A graphics card, else built-in graphics, else the CPU through the newest PoCL."""
    if not device.is_cpu:
        return 1, not device.shares_host_memory, device.handle.global_mem_size
    version = map(int, re.findall(r"\d+", device.handle.driver_version)[:2])
    return 0, pocl.is_pocl_cpu(device.handle), *version
