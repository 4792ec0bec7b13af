"""The kernel sets, and which of them a device can run."""

from dataclasses import dataclass

from bonsai.device import pocl
from bonsai.device.discovery import Device
from bonsai.errors import BonsaiError


@dataclass(frozen=True)
class KernelSet:
    name: str
    lanes: int  # floats in a vector
    row_group: int  # rows that share one pass over a tile's weights
    vectors: int  # vectors of outputs that a product keeps in registers for each of those rows
    macros: tuple[str, ...] = ()
    cpu_flags: frozenset[str] = frozenset()

    def obstacle(self, device: Device) -> str | None:
        """Why the device cannot run this set, if it cannot."""
        if not self.cpu_flags:
            return None
        if not pocl.is_pocl_cpu(device.handle):
            return "it needs a CPU driven by PoCL"
        if missing := self.cpu_flags - pocl.cpu_flags():
            return f"the CPU lacks {', '.join(sorted(missing))}"
        return None


_AVX2 = frozenset({"avx2", "fma", "f16c"})
# Fastest first.
KERNEL_SETS = (
    KernelSet("vnni512", 16, 6, 2, ("X86", "VNNI_EVEX"), _AVX2 | {"avx512bw", "avx512_vnni"}),
    KernelSet("vnni", 8, 4, 2, ("X86", "VNNI_VEX"), _AVX2 | {"avx_vnni"}),
    KernelSet("avx2", 8, 4, 2, ("X86", "AVX2"), _AVX2),
    KernelSet("plain", 8, 2, 1),
)


def choose_kernel_set(device: Device, name: str) -> tuple[KernelSet, dict[str, str]]:
    """The set to use, and why each faster one is off."""
    names = [kernels.name for kernels in KERNEL_SETS]
    if name not in ("auto", *names):
        raise BonsaiError(f"there is no kernel set {name!r}; choose from auto, {', '.join(names)}")
    passed_over = {}
    for kernels in KERNEL_SETS:
        obstacle = kernels.obstacle(device)
        if name in ("auto", kernels.name) and not obstacle:
            break
        if name == kernels.name:
            raise BonsaiError(f"the kernel set {name} cannot run on {device.name}: {obstacle}")
        passed_over[kernels.name] = obstacle or f"{name} was asked for"
    return kernels, passed_over
