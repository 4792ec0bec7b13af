import os
from functools import cache

import numpy as np
import pytest

from bonsai.batch import Span
from bonsai.config import Config
from bonsai.engine.loading import load_runner
from bonsai.kernels.kernel_sets import candidates
from bonsai.kernels.layout import PAGE
from bonsai.opencl.discovery import choose_devices, list_devices
from bonsai.weights.open import open_model

CONTEXT = 256
_DRIVER = os.environ.get("TEST_DRIVER")
DEVICE = (
    next(each for each in list_devices() if _DRIVER in each.driver) if _DRIVER else choose_devices(None)[0]
)
# The GPU sets are slow to build and to emulate, so tools.check_kernels names them here.
RUNNABLE_SETS = os.environ.get("TEST_KERNELS", "").split() or list(
    dict.fromkeys(kernels.name for kernels, obstacle in candidates(DEVICE, "auto") if not obstacle)
)


EACH_SET = [pytest.param(name, marks=pytest.mark.each_set) for name in RUNNABLE_SETS]


def runner_of(model, kernels="auto", context=CONTEXT):
    config = Config(device=DEVICE.index, kernels=kernels, context=context, slots=8, chunk=CONTEXT)
    return load_runner(config, model)


def shared_runner(path, kernels="auto"):
    """A model file, loaded once for each kernel set. Tests must neither close it nor change it."""
    return _load_once(path, RUNNABLE_SETS[0] if kernels == "auto" else kernels)


@cache
def _load_once(path, kernels):
    return runner_of(open_model(str(path)), kernels)


def read_in_chunks(runner, tokens, sizes, slot=0, pages=range(CONTEXT // PAGE)):
    """The logits at each chunk's last position, by position."""
    logits, position = {}, 0
    for size in sizes:
        if chunk := list(tokens[position : position + size]):
            row = runner.step([Span(chunk, position, slot, pages, 1)])[0]
            position += len(chunk)
            logits[position - 1] = row
    return logits


def all_logits(runner, tokens):
    tokens, size = list(tokens), 8
    spans = [
        Span(chunk, start, 0, range(CONTEXT // PAGE), len(chunk))
        for start in range(0, len(tokens), size)
        for chunk in [tokens[start : start + size]]
    ]
    return np.concatenate([runner.step([span]) for span in spans])


def has_byte_tables(kernels, model):
    return "X86" in kernels.macros and kernels.table_bits(model) > 0
