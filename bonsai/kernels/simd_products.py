"""The two matrix product kernels of kernels_cl/simd, and which of a batch's rows each takes.

`matmul` takes any number of rows. `matmul_bands` takes them in bands of eight, one row in each lane of
a vector, which is quicker on some CPUs once there are enough rows. Both give the same bits.
"""

from collections.abc import Iterator
from functools import cache

import numpy as np
import pyopencl as cl
import structlog

from bonsai.kernels.kernel_sets import NO_BANDS, SimdSet
from bonsai.kernels.layout import BAND, TILE, TileFormat, blocks_bytes, divide_up
from bonsai.kernels.operations import Arguments
from bonsai.kernels.runtime import Runtime
from bonsai.opencl.discovery import Device
from bonsai.opencl.kernel import Dispatch

_log = structlog.get_logger()
_SHARED_FILES = ("tiles", "kv", "patches")  # they are in kernels_cl itself, as the GPU sets use them too
_CACHED_ROWS = 12  # whose inputs stay in a CPU's caches while all the tiles pass
_TILES_A_TABLE = 4  # tiles that share one read of the rows' look-up tables
_LEAST_ITEMS_A_CORE = 8  # so that the cores finish at about the same time
_MOST_BAND_TILES = 80  # their sums take 160 KB of a work-item's stack
_BAND_TABLES_COST = 4  # making a band's tables takes about as long as multiplying this many tiles
_TIMED_OUTPUTS = 5120
_TIMED_WIDTH = 1024
_TIMED_TURNS = 12


def simd_program(
    runtime: Runtime, kernels: SimdSet, tables: bool, *files: str, **constants: int
) -> cl.Program:
    """`tables` says whether quantized rows carry look-up tables for 1-bit products."""
    opening = ("arm", "vectors") if "ARM" in kernels.macros else ("vectors", "x86")
    names = *opening, "activations", "byte_tables", "feed", *files
    paths = [name if name in _SHARED_FILES else f"simd/{name}" for name in names]
    constants |= {"LANES": kernels.lanes, "ROW_GROUP": kernels.row_group, "TABLES": int(tables)}
    return runtime.program(*paths, options=(), **constants)


def product_parts(kernels: SimdSet, tables: bool, tiles: TileFormat) -> tuple[list[str], dict[str, int]]:
    """The files and constants of `matmul`."""
    looks_up = tables and tiles.bits == 1
    inner = ["sums", "tile_products"]
    if "ARM" in kernels.macros:
        matrices = ["arm_matrices"] if "i8mm" in kernels.cpu_flags else []
        inner = ["arm_dots", "arm_tables", *matrices, "arm_products"]
    elif looks_up:
        inner = ["sums", "tile_permutes"] if "VBMI" in kernels.macros else ["tile_shuffles"]
    constants = {"BAND": BAND, "VECTORS": kernels.vectors, "ITEM_TILES": _TILES_A_TABLE if looks_up else 1}
    return ["tiles", "products", *inner, "matmul"], tiles.constants | constants


class Product:
    """Both kernels, bound to one matrix. `least_band` is the fewest rows that go as a band."""

    def __init__(
        self,
        runtime: Runtime,
        kernels: SimdSet,
        *,
        tables: bool,
        tiles: TileFormat,
        outputs: int,
        arguments: Arguments,
        least_band: int,
    ) -> None:
        files, constants = product_parts(kernels, tables, tiles)
        self._tiles = outputs // TILE
        self._least_band = least_band
        self._cores = runtime.device.handle.max_compute_units
        self._item_rows = _CACHED_ROWS if runtime.device.is_cpu else kernels.row_group
        self._item_tiles = constants["ITEM_TILES"]
        arguments = (*arguments, self._tiles, least_band)

        by_rows = simd_program(runtime, kernels, tables, *files, **constants)
        self.by_rows = runtime.bind(by_rows, "matmul", arguments)
        if least_band != NO_BANDS:
            constants = tiles.constants | {"BAND": BAND, "MOST_TILES": _MOST_BAND_TILES}
            by_bands = simd_program(
                runtime, kernels, tables, "tiles", "products", "matmul_bands", **constants
            )
            self._by_bands = runtime.bind(by_bands, "matmul_bands", arguments)

    def dispatches(self, rows: int) -> Iterator[Dispatch]:
        bands = self._bands_in(rows)
        if bands:
            yield self._by_bands.over_items(_items_a_band(self._tiles, bands, self._cores), bands)
        other_rows = rows - bands * BAND
        if other_rows > 0:
            row_items = divide_up(other_rows, self._item_rows)
            yield self.by_rows.over_items(self._tile_items(other_rows, row_items), row_items)

    def _tile_items(self, rows: int, row_items: int) -> int:
        """Tiles share a work-item to share their rows' tables, if that leaves every core several items."""
        if rows == 1:  # its tables stay in the cache anyway
            return self._tiles
        for_the_cores = divide_up(_LEAST_ITEMS_A_CORE * self._cores, row_items)
        return max(divide_up(self._tiles, self._item_tiles), min(for_the_cores, self._tiles))

    def _bands_in(self, rows: int) -> int:
        """The last band may be short. This must agree with `banded_rows` in products.cl."""
        if self._least_band == NO_BANDS:
            return 0
        full_bands, left_over = divmod(rows, BAND)
        return full_bands + 1 if left_over >= self._least_band else full_bands


@cache
def _items_a_band(tiles: int, bands: int, cores: int) -> int:
    """More work-items share the work better among the cores, but each must make its own tables."""

    def time_with(items: int) -> int:
        rounds = divide_up(items * bands, cores)
        return rounds * (divide_up(tiles, items) + _BAND_TABLES_COST)

    fewest = divide_up(tiles, _MOST_BAND_TILES)
    return min(range(fewest, min(fewest + cores, tiles + 1)), key=time_with)


@cache
def least_band(device: Device, kernels: SimdSet, tables: bool, tiles: TileFormat) -> int:
    """The fewest rows for which a band is quicker. A band takes the same time however few rows it has."""
    looks_up = tables and tiles.bits == 1  # which is quicker still, and rounds in another way
    if not device.is_cpu or tiles.bits == 8 or looks_up:
        return NO_BANDS
    if kernels.least_band:
        return kernels.least_band
    band_ms, row_ms = _time_both_kernels(device, kernels, tables, tiles)
    _log.debug("bands timed", kernels=kernels.label, bits=tiles.bits, band_ms=band_ms, row_ms=row_ms)
    for rows in range(1, BAND + 1):
        if band_ms <= rows * row_ms:
            return rows
    return NO_BANDS


def _time_both_kernels(
    device: Device, kernels: SimdSet, tables: bool, tiles: TileFormat
) -> tuple[float, float]:
    """The milliseconds of one band in `matmul_bands`, and of one row in `matmul`."""
    runtime = Runtime(device, kernels)
    weight_bytes = tiles.matrix_bytes(_TIMED_OUTPUTS, _TIMED_WIDTH)
    weights = np.random.default_rng(0).integers(0, 256, weight_bytes, np.uint8)
    # Makes every byte valid as ternary codes, and as part of a finite scale.
    weights &= ~(weights >> 1 & 0x55)

    step = runtime.upload(np.array([BAND, BAND, 0, 0], np.int32))  # only a header
    only_outputs = 0
    matrix = runtime.upload(weights), _TIMED_WIDTH
    blocks = runtime.upload(np.zeros(blocks_bytes(BAND, _TIMED_WIDTH, tables), np.uint8))
    store_mode = 0
    target = runtime.allocate(4 * BAND * _TIMED_OUTPUTS), 0, _TIMED_OUTPUTS
    arguments = step, only_outputs, *matrix, blocks, store_mode, *target

    one_turn: list[Dispatch] = []
    for least in (1, NO_BANDS):
        product = Product(
            runtime,
            kernels,
            tables=tables,
            tiles=tiles,
            outputs=_TIMED_OUTPUTS,
            arguments=arguments,
            least_band=least,
        )
        one_turn += product.dispatches(BAND)
    times = runtime.time_each(one_turn * _TIMED_TURNS)
    return min(times[0::2]), min(times[1::2]) / BAND
