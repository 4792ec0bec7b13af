"""The kernel sets, and which of them a device can run."""

import platform
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from bonsai.errors import BonsaiError
from bonsai.kernels.layout import BAND, TileFormat
from bonsai.machine.cpu import cpu_flags
from bonsai.opencl import pocl
from bonsai.opencl.discovery import MATRIX_EXTENSION, Device
from bonsai.weights.model import Model

_LOOKED_UP_BITS = {"VBMI": 1, "SHUFFLES=1": 1, "SHUFFLES=2": 2}  # by the macro that selects such products


@dataclass(frozen=True)
class SimdSet:
    """Kernels for CPUs: a work-item computes on vectors, with no barriers or local memory."""

    name: str
    lanes: int  # floats in a vector
    row_group: int  # rows that share one pass over a tile's weights
    vectors: int  # vectors of outputs that a product keeps in registers for each of those rows
    macros: tuple[str, ...] = ()
    # Left out of the repr, which keys kept results, because a set's order differs between processes.
    cpu_flags: frozenset[str] = field(default=frozenset(), repr=False)
    has_bands: bool = False  # whether on a CPU its low-bit products take rows as a vector's lanes

    @property
    def label(self) -> str:
        return f"{self.name} with vbmi" if "VBMI" in self.macros else self.name

    @property
    def row_unit(self) -> int:
        """Steps of a multiple of this waste nothing."""
        return BAND if self.has_bands else self.row_group

    def looks_up(self, tiles: TileFormat) -> bool:
        """Whether products with such weights look their sums up in tables, instead of multiplying."""
        return tiles.bits <= max((_LOOKED_UP_BITS.get(macro, 0) for macro in self.macros), default=0)

    def table_bits(self, model: Model) -> int:
        """The most bits of the model's weights that need tables beside their inputs, or 0 if none do."""
        formats = {TileFormat.of(each.packing) for each in model.tensors.values()}
        return max((tiles.bits for tiles in formats if self.looks_up(tiles)), default=0)


@dataclass(frozen=True)
class Tuning:
    """How a GPU's products divide their work. None of it changes a bit of their results.

    There is one kernel for few rows (decode) and one for many (prefill). The fields' names are the keys
    of a saved tuning, in which a team is a sub-group.
    """

    few_teams: int = 8  # in a work-group
    few_depth: int = 3  # groups of weights that a team loads at a time
    few_up_to: int = 24  # rows
    many_rows: int = 16  # that a work-group takes
    many_teams: int = 8
    many_tiles: int = 1  # that a team takes; only the tensor cores' kernel can take more than one


@dataclass(frozen=True)
class GpuSet:
    """Kernels that use work-groups and local memory."""

    name: str
    label: str  # tells the variants of one name apart
    product_files: tuple[str, ...]  # in kernels_cl/gpu
    sub_group_size: int  # work-items that share a tile of a product
    tuning: Tuning
    macros: tuple[str, ...] = ()
    large_register_options: tuple[str, ...] = ()  # for the kernels that keep many sums in registers
    row_unit: int = 32

    @property
    def has_tensor_cores(self) -> bool:
        return "MMA" in self.macros

    @property
    def has_xmx(self) -> bool:
        return "xmx" in self.product_files

    @property
    def has_matrix_units(self) -> bool:
        return self.has_tensor_cores or self.has_xmx

    def emulated(self) -> "GpuSet":
        """For Intel's CPU runtime, which has sub-groups but no maker's instructions."""
        macros = [macro for macro in self.macros if macro != "NVIDIA"]
        label = f"{self.label} (emulated)"
        return replace(self, label=label, macros=(*macros, "EMULATED"), large_register_options=())


KernelSet = SimdSet | GpuSet

_AVX2 = frozenset({"avx2", "fma", "f16c"})
_VNNI512 = SimdSet(
    name="vnni512",
    lanes=16,
    row_group=6,
    vectors=2,
    macros=("X86", "VNNI_EVEX"),
    cpu_flags=_AVX2 | {"avx512bw", "avx512_vnni"},
)
_X86_SETS = (
    replace(_VNNI512, macros=(*_VNNI512.macros, "VBMI"), cpu_flags=_VNNI512.cpu_flags | {"avx512vbmi"}),
    _VNNI512,
    SimdSet(
        name="vnni",
        lanes=8,
        row_group=4,
        vectors=2,
        macros=("X86", "VNNI_VEX", "SHUFFLES=1"),
        cpu_flags=_AVX2 | {"avx_vnni"},
    ),
    SimdSet(
        name="avx2",
        lanes=8,
        row_group=4,
        vectors=2,
        macros=("X86", "AVX2", "SHUFFLES=2"),
        cpu_flags=_AVX2 | {"bmi2"},
    ),
)
_SDOT = SimdSet(
    name="sdot",
    lanes=8,
    row_group=8,
    vectors=1,
    macros=("ARM", "SHUFFLES=1"),
    cpu_flags=frozenset({"asimddp"}),
)
_ARM_SETS = (replace(_SDOT, name="i8mm", cpu_flags=_SDOT.cpu_flags | {"i8mm"}), _SDOT)
_NATIVE_SETS = _ARM_SETS if platform.machine().lower() in ("aarch64", "arm64") else _X86_SETS
PLAIN = SimdSet(name="plain", lanes=8, row_group=2, vectors=1, has_bands=True)

XMX16 = GpuSet(
    name="xmx16",
    label="xmx16",
    product_files=("cells", "sub_group", "xmx", "matmul"),
    sub_group_size=16,
    tuning=Tuning(many_rows=32),
    macros=("XMX=16",),
    large_register_options=("-cl-intel-256-GRF-per-thread",),
)
XMX8 = replace(
    XMX16, name="xmx8", label="xmx8", sub_group_size=8, tuning=Tuning(few_depth=2), macros=("XMX=8",)
)
GPU = GpuSet(
    name="gpu",
    label="gpu",
    product_files=("cells", "dot", "matmul"),
    sub_group_size=16,
    tuning=Tuning(many_rows=8),
)
GPU_DP4A = replace(GPU, label="gpu with dp4a", tuning=Tuning(few_teams=16), macros=("NVIDIA",))
GPU_AMD_MIXED = replace(GPU, label="gpu with v_dot4_i32_iu8", macros=("AMD_MIXED_DOT",))
GPU_AMD_SIGNED = replace(GPU, label="gpu with v_dot4_i32_i8", macros=("AMD_SIGNED_DOT",))
# AMD's drivers name a device by its architecture, such as gfx1100 or gfx90a:xnack-.
_AMD_SETS = {
    r"gfx1[12]\w\w\b": GPU_AMD_MIXED,  # RDNA 3 and 4
    r"gfx(103\w|101[12]|90[68a]|9[45]\w)\b": GPU_AMD_SIGNED,  # RDNA 2, some of RDNA, Vega 20 and CDNA
}
GPU_MMA = GpuSet(
    name="gpu",
    label="gpu with mma.sync",
    product_files=("warp", "mma", "mma_matmul"),
    sub_group_size=32,
    tuning=Tuning(few_teams=8, few_depth=5, few_up_to=32, many_rows=32, many_teams=4, many_tiles=2),
    macros=("NVIDIA", "MMA"),
)
NAMES = tuple(dict.fromkeys(each.name for each in (XMX16, XMX8, GPU, *_X86_SETS, *_ARM_SETS, PLAIN)))


def candidates(device: Device, name: str) -> Iterator[tuple[KernelSet, str | None]]:
    """The sets that `name` may mean, fastest first, each with why the device cannot run it."""
    if name not in ("auto", *NAMES):
        raise BonsaiError(f"there is no kernel set {name!r}; choose from auto, {', '.join(NAMES)}")
    for kernels, obstacle in _all_sets(device):
        suits = kernels is PLAIN or (
            kernels in _NATIVE_SETS if device.is_cpu else isinstance(kernels, GpuSet)
        )
        if name == kernels.name or (name == "auto" and suits):
            yield kernels, obstacle


def _all_sets(device: Device) -> Iterator[tuple[KernelSet, str | None]]:
    for xmx in (XMX16, XMX8):
        obstacle = _matrix_obstacle(device, xmx.sub_group_size)
        yield (xmx.emulated() if device.is_cpu else xmx), obstacle
    if capability := device.nvidia_capability:
        yield GPU_MMA, _nvidia_obstacle(capability, needed=(8, 0))
        yield GPU_DP4A, _nvidia_obstacle(capability, needed=(6, 1))
    for architectures, amd in _AMD_SETS.items():
        if re.match(architectures, device.name):
            yield amd, None
    yield GPU, None
    for x86 in _X86_SETS:
        yield x86, _x86_obstacle(device, x86)
    for arm in _ARM_SETS:
        yield arm, _lacking_flags(arm) if pocl.is_pocl_cpu(device.handle) else "it needs a CPU driven by PoCL"
    yield PLAIN, None


def _nvidia_obstacle(capability: tuple[int, int], needed: tuple[int, int]) -> str | None:
    if capability >= needed:
        return None
    major, minor = needed
    return f"it needs compute capability {major}.{minor}"


def _x86_obstacle(device: Device, kernels: SimdSet) -> str | None:
    on_intel_runtime = device.is_cpu and device.handle.platform.name.startswith("Intel")
    if not pocl.is_pocl_cpu(device.handle) and not on_intel_runtime:
        return "it needs a CPU driven by PoCL or by Intel's runtime"
    return _lacking_flags(kernels)


def _lacking_flags(kernels: SimdSet) -> str | None:
    missing = kernels.cpu_flags - cpu_flags()
    return f"the CPU lacks {', '.join(sorted(missing))}" if missing else None


def _matrix_obstacle(device: Device, size: int) -> str | None:
    if device.is_cpu:
        return None if size in device.sub_group_sizes else "emulating it needs Intel's CPU runtime"
    if MATRIX_EXTENSION not in device.extensions:
        return "the device has no XMX matrix engines"
    # A kernel of the wrong size may build without a warning, and then not use them.
    own = min(device.sub_group_sizes, default=0)
    return None if own == size else f"the device's matrix engines are {own} wide"
