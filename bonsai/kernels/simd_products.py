"""The two matrix product kernels of kernels_cl/simd, and how each divides its work.

`matmul` takes any number of rows. `matmul_bands` takes them in bands of eight, one row in each lane of
a vector, which is quicker where no CPU's own instructions can be used. Both give the same bits.
"""

from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

import pyopencl as cl

from bonsai.kernels.kernel_sets import SimdSet
from bonsai.kernels.layout import BAND, TILE, TileFormat, divide_up
from bonsai.kernels.operations import Arguments
from bonsai.kernels.runtime import Runtime
from bonsai.opencl.kernel import Dispatch

_SHARED_FILES = ("tiles", "kv", "patches")  # they are in kernels_cl itself, as the GPU sets use them too
_LEAST_ITEMS_A_CORE = 8  # so that the cores finish at about the same time
_MOST_BAND_TILES = 80  # their sums take 160 KB of a work-item's stack
_BAND_TABLES_COST = 4  # making a band's tables takes about as long as multiplying this many tiles


def simd_program(
    runtime: Runtime, kernels: SimdSet, table_bits: int, *files: str, **constants: int
) -> cl.Program:
    """`table_bits` is `SimdSet.table_bits`, or 0 for quantized rows with no tables."""
    opening = ("arm", "vectors") if "ARM" in kernels.macros else ("vectors", "x86")
    names = *opening, "activations", "byte_tables", "feed", *files
    paths = [name if name in _SHARED_FILES else f"simd/{name}" for name in names]
    constants |= {"LANES": kernels.lanes, "ROW_GROUP": kernels.row_group, "TABLES": table_bits}
    return runtime.program(*paths, options=(), **constants)


class _Item(NamedTuple):
    """The most that a work-item of `matmul` owns on a CPU."""

    rows: int  # whose inputs stay in the caches while its tiles pass
    tiles: int  # that share one read of those rows' tables
    pass_tiles: int = 1  # that are multiplied together, and so stay in one work-item


_MULTIPLYING = _Item(rows=12, tiles=1)
_LOOKING_UP = _Item(rows=12, tiles=4)
_SHUFFLING = _Item(rows=24, tiles=8, pass_tiles=4)


def _item_of(kernels: SimdSet, tiles: TileFormat) -> _Item:
    if not kernels.looks_up(tiles):
        return _MULTIPLYING
    return _LOOKING_UP if "ARM" in kernels.macros or "VBMI" in kernels.macros else _SHUFFLING


def product_parts(kernels: SimdSet, tiles: TileFormat) -> tuple[list[str], dict[str, int]]:
    """The files and constants of `matmul`."""
    item = _item_of(kernels, tiles)
    constants = {"VECTORS": kernels.vectors, "ITEM_TILES": item.tiles}
    if item is _SHUFFLING:
        files = ["matmul_shuffles"]
        constants |= {"ITEM_ROWS": item.rows, "PASS_TILES": item.pass_tiles}
    elif "ARM" in kernels.macros:
        matrices = ["arm_matrices"] if "i8mm" in kernels.cpu_flags else []
        files = ["arm_dots", "arm_tables", *matrices, "arm_products", "matmul"]
    else:
        files = ["sums", "tile_permutes" if item is _LOOKING_UP else "tile_products", "matmul"]
    return ["tiles", "products", *files], tiles.constants | constants


class Product:
    """One of the two kernels, bound to one matrix."""

    def __init__(
        self,
        runtime: Runtime,
        kernels: SimdSet,
        *,
        table_bits: int,
        tiles: TileFormat,
        outputs: int,
        arguments: Arguments,
    ) -> None:
        self._tiles = outputs // TILE
        self._cores = runtime.device.handle.max_compute_units
        self._item = _item_of(kernels, tiles) if runtime.device.is_cpu else _Item(kernels.row_group, tiles=1)
        self._by_bands = kernels.has_bands and runtime.device.is_cpu and tiles.bits < 8
        if self._by_bands:
            files = ["tiles", "products", "matmul_bands"]
            constants = tiles.constants | {"BAND": BAND, "MOST_TILES": _MOST_BAND_TILES}
        else:
            files, constants = product_parts(kernels, tiles)
        program = simd_program(runtime, kernels, table_bits, *files, **constants)
        name = "matmul_bands" if self._by_bands else "matmul"
        self.kernel = runtime.bind(program, name, (*arguments, self._tiles))

    def dispatches(self, rows: int) -> Iterator[Dispatch]:
        if not rows:
            return
        if self._by_bands:
            bands = divide_up(rows, BAND)
            yield self.kernel.over_items(_items_a_band(self._tiles, bands, self._cores), bands)
        else:
            row_items = divide_up(rows, self._item.rows)
            yield self.kernel.over_items(self._tile_items(rows, row_items), row_items)

    def _tile_items(self, rows: int, row_items: int) -> int:
        """Tiles share a work-item to share their rows' tables, if that leaves every core several items."""
        if rows == 1:  # its tables stay in the cache anyway
            return self._tiles
        for_the_cores = divide_up(_LEAST_ITEMS_A_CORE * self._cores, row_items)
        fewest = divide_up(self._tiles, self._item.tiles)
        most = divide_up(self._tiles, self._item.pass_tiles)
        return min(max(for_the_cores, fewest), most)


@cache
def _items_a_band(tiles: int, bands: int, cores: int) -> int:
    """More work-items share the work better among the cores, but each must make its own tables."""

    def time_with(items: int) -> int:
        rounds = divide_up(items * bands, cores)
        return rounds * (divide_up(tiles, items) + _BAND_TABLES_COST)

    fewest = divide_up(tiles, _MOST_BAND_TILES)
    return min(range(fewest, min(fewest + cores, tiles + 1)), key=time_with)
