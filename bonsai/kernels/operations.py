"""The operations that a family of kernel sets provides to the networks.

Every family's kernels take the same arguments. They differ in the grids that they are launched over.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple, Protocol

import pyopencl as cl

from bonsai.kernels.layout import TileFormat
from bonsai.opencl.kernel import Argument, Dispatch


class Counts(NamedTuple):
    """The shape of a batch. Its launches depend on nothing else, so they can be cached by it."""

    rows: int  # that a launch works on: all of the batch's, or those that want logits
    spans: int
    first: int  # the rows of the first span
    shortest: int  # the rows of the shortest span
    longest: int
    deep: bool  # its attention is so much work that one launch might reach the driver's time-out
    drafted: int = 0  # the rows of the spans with drafts


Launch = Callable[[Counts], Iterable[Dispatch]]
Arguments = tuple[Argument, ...]
NO_ROTATION: Arguments = 0, None, None  # for a kernel that feeds a product: block size, signs and scratch


class Cost(NamedTuple):
    """For the profile: the fewest bytes that an operation must move for one span, and its multiply-adds."""

    bytes: int = 0  # whatever the number of rows
    row_bytes: int = 0
    row_products: int = 0
    token_bytes: int = 0  # for each token of context
    token_products: int = 0  # for each token of context and each row
    of_bytes: bool = False  # whether it multiplies bytes, or floats


class Operation(NamedTuple):
    name: str
    launch: Launch
    cost: Cost = Cost()


class Operations(Protocol):
    """Each method binds a kernel to `arguments`, and returns what launches it for a batch."""

    def embed(self, tiles: TileFormat, arguments: Arguments) -> Launch:
        """Looks up each row's token, and works out its RoPE angles."""

    def rowwise(self, kernel: str, width: int, arguments: Arguments) -> Launch:
        """A kernel of norm.cl: `norm`, `quantize` or `gather_outputs`."""

    def product(self, tiles: TileFormat, outputs: int, rotation: int, arguments: Arguments) -> Launch:
        """A tiled matrix times the quantized rows. `rotation` is their Hadamard block size, or 0."""

    def float_product(self, outputs: int, arguments: Arguments) -> Launch:
        """A small float matrix times the rows."""

    def convolve(self, arguments: Arguments) -> Launch:
        """DeltaNet's short causal convolution."""

    def recur(self, arguments: Arguments) -> Launch:
        """DeltaNet's gated delta rule."""

    def gate_heads(self, arguments: Arguments) -> Launch:
        """DeltaNet's output norm and gate."""

    def store_kv(self, arguments: Arguments) -> Launch:
        """QK norm and RoPE, then writes keys and values to their pages."""

    def attend(self, arguments: Arguments) -> Launch:
        """Paged attention, with a partial result for each split of the context."""

    def merge_heads(self, arguments: Arguments) -> Launch:
        """Merges attention's splits, and applies the output gate."""

    def top_k(self, logits: Arguments, runs: Argument, picked: Argument) -> Launch | None:
        """Writes each row's top-k logits to `picked`. None if the host does better with all the logits."""

    def join(self, dispatches: list[Dispatch], rows: int) -> list[Dispatch]:
        """The same work as a pass's launches, in fewer of them if that is quicker."""


class VisionOperations(Protocol):
    """The same for the image encoder, whose rows are patches."""

    # Rows times the image's patches, up to which attention stays far from a driver's time-out.
    most_scores: int

    def rowwise(self, kernel: str, width: int, arguments: Arguments) -> Launch:
        """A kernel of vision.cl, or `quantize`."""

    def product(self, outputs: int, arguments: Arguments) -> Launch:
        """A matrix of 8-bit tiles times the quantized rows."""

    def float_product(self, outputs: int, arguments: Arguments) -> Launch:
        """A float matrix times the rows."""

    def store_heads(self, kernel: str, arguments: Arguments) -> Launch:
        """`store_queries` or `store_kv`: adds biases, applies RoPE, and lays the heads out for attention."""

    def attend(
        self, *, step: cl.Buffer, queries: cl.Buffer, pages: cl.Buffer, attended: cl.Buffer, blocks: cl.Buffer
    ) -> Launch:
        """Attention to the whole image, whose result is quantized into `blocks`."""
