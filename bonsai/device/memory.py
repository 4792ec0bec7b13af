"""The memory plan: every byte on the device is counted before the model loads."""

import math
from dataclasses import dataclass

from bonsai.device import layout
from bonsai.device.layout import PAGE, TileFormat, divide_up
from bonsai.errors import BonsaiError
from bonsai.weights.model import Model, is_matrix

_WANTED_CONTEXT = 32768  # slots give way until a context this long fits
_MOST_SLOTS = 8


@dataclass(frozen=True)
class MemoryPlan:
    context: int
    slots: int  # requests that are admitted at once
    states: int  # the slots, and room for reads that are parked
    pages: int  # shared by all
    step_rows: int
    weight_bytes: int
    scratch_bytes: int
    state_bytes: int
    kv_bytes: int

    @property
    def total_bytes(self) -> int:
        return self.weight_bytes + self.scratch_bytes + self.state_bytes + self.kv_bytes


def gigabytes(size: float) -> str:
    return f"{size / 1e9:.2f} GB"


def stays_float(model: Model, name: str) -> bool:
    """Small float tensors keep their precision; all else becomes tiles."""
    tensor = model.tensors[name]
    small = not is_matrix(name, tensor.shape) or name.endswith(("ssm_alpha.weight", "ssm_beta.weight"))
    return small and tensor.packing.is_float


def weight_bytes(model: Model) -> int:
    return sum(
        4 * math.prod(tensor.shape)
        if stays_float(model, name)
        else TileFormat.of(tensor.packing).matrix_bytes(*tensor.shape)
        for name, tensor in model.tensors.items()
    )


def plan_memory(
    model: Model,
    *,
    budget: int,
    largest_buffer: int,
    context: int | None,
    slots: int | None,
    parking: int,
    chunk: int,
    pinned_pages: int = 0,
) -> MemoryPlan:
    """Fit `context` and `slots`, or choose those that are None."""
    shape = model.shape
    if context and context > shape.context:
        raise BonsaiError(f"a context of {context:,} is more than the model's {shape.context:,} tokens")
    weights = weight_bytes(model)
    page_bytes = layout.page_bytes(shape)
    most_pages = largest_buffer // layout.layer_page_bytes(shape) - pinned_pages

    def plan(context: int, slots: int, pages: int) -> MemoryPlan:
        states, pages = slots + parking, pages + pinned_pages
        rows = chunk + states
        scratch = sum(layout.scratch_bytes(shape, rows, states).values())
        state = states * layout.slot_bytes(shape)
        return MemoryPlan(context, slots, states, pages, rows, weights, scratch, state, pages * page_bytes)

    def pages_beside(slots: int) -> int:
        return min(most_pages, (budget - plan(0, slots, 0).total_bytes) // max(page_bytes, 1))

    if slots is None:
        wanted = divide_up(context or min(_WANTED_CONTEXT, shape.context), PAGE)
        slots = next((count for count in range(_MOST_SLOTS, 1, -1) if pages_beside(count) >= wanted), 1)
    pages = pages_beside(slots)
    least_pages = divide_up(context or 1, PAGE)
    if least_pages > most_pages:
        raise BonsaiError(f"the device's largest buffer holds a context of {most_pages * PAGE:,} at most")
    if pages < least_pages:
        needed = plan(0, slots, least_pages).total_bytes
        alone = pages_beside(1) * PAGE
        advice = f"one slot fits a context of up to {alone:,}" if alone > 0 else "try a smaller model"
        raise BonsaiError(
            f"{model.path.name} needs {gigabytes(needed)} here, {gigabytes(needed - budget)} more "
            f"than the {gigabytes(budget)} available; {advice}"
        )
    context = context or min(shape.context, pages * PAGE)
    return plan(context, slots, min(pages, (slots + parking) * divide_up(context, PAGE)))
