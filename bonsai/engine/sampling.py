"""Choosing a token from a row of logits."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from bonsai.device.step import KEPT, Likeliest, Logits
from bonsai.weights.model import SamplingDefaults

_GREEDY_BELOW = 1e-5


@dataclass(frozen=True)
class Draw:
    """All that decides one token, so that it is the same whenever and wherever it is drawn."""

    settings: SamplingDefaults
    seed: int
    choice: int
    position: int
    alternatives: int | None

    @property
    def likeliest_suffice(self) -> bool:
        settings = self.settings
        return (settings.temperature < _GREEDY_BELOW or 0 < settings.top_k <= KEPT) and (
            self.alternatives or 0
        ) <= KEPT


@dataclass(frozen=True)
class Sampled:
    token: int
    logprobs: list[tuple[int, float]]  # if asked for: the token's own, then the likeliest


def sample(row: Logits, draw: Draw) -> Sampled | None:
    """None if the logits are not finite."""
    logits = row.logits if isinstance(row, Likeliest) else row
    if not np.isfinite(row.log_total if isinstance(row, Likeliest) else row).all():
        return None
    places = [int(logits.argmax()) if draw.settings.temperature < _GREEDY_BELOW else _draw(logits, draw)]
    places += _likeliest(logits, draw.alternatives or 0).tolist()
    ids = row.ids[places].tolist() if isinstance(row, Likeliest) else places
    if draw.alternatives is None:
        return Sampled(ids[0], [])
    log_total = row.log_total if isinstance(row, Likeliest) else _log_total(row)
    return Sampled(
        ids[0], [(token, float(logits[at]) - log_total) for token, at in zip(ids, places, strict=True)]
    )


def _log_total(logits: NDArray[np.float32]) -> float:
    largest = logits.max()
    return float(largest) + float(np.log(np.exp(logits - largest).sum(dtype=np.float64)))


def _likeliest(logits: NDArray[np.float32], count: int) -> NDArray[np.intp]:
    """Ids in falling order of their logits; the lower id wins a tie."""
    if not (count := min(count, len(logits))):
        return np.empty(0, np.intp)
    ids = np.flatnonzero(logits >= np.partition(logits, -count)[-count])
    return ids[np.argsort(-logits[ids], kind="stable")[:count]]


def _draw(logits: NDArray[np.float32], draw: Draw) -> int:
    settings = draw.settings
    ids = _likeliest(logits, settings.top_k) if settings.top_k > 0 else np.arange(len(logits))
    weights = np.exp((logits[ids] - logits.max()) / np.float32(settings.temperature))
    if settings.top_p < 1:
        total = weights.sum(dtype=np.float64)
        # Tokens this light cannot together fill what top_p leaves out, so they need no sorting.
        heavy = np.flatnonzero(weights >= min((1 - settings.top_p) * total / len(ids), 1))
        order = heavy[np.argsort(-weights[heavy], kind="stable")]
        kept = order[: np.searchsorted(weights[order].cumsum(dtype=np.float64), settings.top_p * total) + 1]
        ids, weights = ids[kept], weights[kept]
    running = np.where(weights >= settings.min_p, weights, 0).cumsum(dtype=np.float64)
    random = np.random.default_rng([draw.position, draw.choice, draw.seed % 2**64]).random()
    return int(ids[np.searchsorted(running, random * running[-1], side="right")])
