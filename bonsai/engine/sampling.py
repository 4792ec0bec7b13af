"""Choosing a token from a row of logits."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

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


@dataclass(frozen=True)
class Sampled:
    token: int
    logprobs: list[tuple[int, float]]  # if asked for: the token's own, then the likeliest


def sample(logits: NDArray[np.float32], draw: Draw) -> Sampled | None:
    """None if the logits are not finite."""
    if not np.isfinite(logits).all():
        return None
    token = int(logits.argmax()) if draw.settings.temperature < _GREEDY_BELOW else _draw(logits, draw)
    if draw.alternatives is None:
        return Sampled(token, [])
    largest = logits.max()
    log_total = float(largest) + np.log(np.exp(logits - largest).sum(dtype=np.float64))
    reported = [token, *_likeliest(logits, draw.alternatives).tolist()]
    return Sampled(token, [(each, float(logits[each] - log_total)) for each in reported])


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
