"""One device's share of the layers. Reading prompts and decoding are both its one kind of work."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import numpy as np
import pyopencl as cl
from numpy.typing import NDArray

from bonsai.device.gpu import GpuOperations
from bonsai.device.graph import Graph
from bonsai.device.kernel_sets import GpuSet
from bonsai.device.operations import Counts
from bonsai.device.plan import MemoryPlan
from bonsai.device.runtime import Dispatch, Runtime
from bonsai.device.step import LIKELIEST, Likeliest, Logits, Span, encode_step
from bonsai.device.transfer import Transfer
from bonsai.weights.model import Model

_DEEP_ATTENTION = 1 << 22  # rows times their context: about 0.1 TFLOP a layer in the 27B


@dataclass
class Work:
    """Passes through every stage in turn."""

    spans: Sequence[Span]
    transfers: Sequence[Transfer] = ()  # done first
    residual: NDArray[np.float32] | None = None  # between stages
    logits: list[Logits] = field(default_factory=list)  # for each output, in the spans' order
    launches: int = 0
    queueing_ms: float = 0.0  # of the host's own time


class Stage:
    """`begin` queues a work and `finish` waits for it. Both block, and they take turns."""

    def __init__(
        self,
        runtime: Runtime,
        model: Model,
        plan: MemoryPlan,
        layers: range,
        progress: Callable[[int], object],
    ) -> None:
        self.runtime = runtime
        self._plan, self._shape = plan, model.shape
        self._graph = Graph(runtime, model, plan, layers, progress)
        self.bytes_read_a_token = self._graph.bytes_read_a_token
        self.deep_from = _DEEP_ATTENTION
        self.dispatches = lru_cache(64)(self._dispatches)
        self._events: list[cl.Event] = []
        self._results: list[NDArray[Any]] = []

    def retune(self, kernels: GpuSet) -> None:
        assert isinstance(self._graph.operations, GpuOperations)
        self.runtime.kernels = self._graph.operations.kernels = kernels
        self.dispatches.cache_clear()

    def begin(self, work: Work) -> None:
        start = time.thread_time()
        for transfer in work.transfers:
            self._copy(transfer)
        if work.spans:
            self._step(work)
        self.runtime.queue.flush()
        work.queueing_ms += 1000 * (time.thread_time() - start)

    def finish(self, work: Work) -> None:
        self.runtime.queue.finish()
        for event in self._events:
            if event.command_execution_status < 0:  # after a reset, finishing may report nothing
                raise RuntimeError(f"a command ended with the status {event.command_execution_status}")
        work.logits = [
            Likeliest(each["ids"], each["logits"], float(each["log_total"]))
            if each.dtype == LIKELIEST
            else each
            for each in self._results
        ]
        self._events, self._results = [], []

    def _copy(self, transfer: Transfer) -> None:
        copy = self.runtime.read if transfer.saving else self.runtime.write
        for buffer, paged, size in self._graph.stores:
            index = transfer.place.page if paged else transfer.place.slot
            if index is not None and (source := transfer.source):
                queue, start = self.runtime.queue, size * ((source.page if paged else source.slot) or 0)
                cl.enqueue_copy(
                    queue, buffer, buffer, src_offset=start, dst_offset=size * index, byte_count=size
                )
            elif index is not None and transfer.data is not None:
                self._events.append(copy(buffer, transfer.data[transfer.copied :][:size], index * size))
                transfer.copied += size

    def _dispatches(self, counts: Counts, outputs: int, picks: bool) -> list[Dispatch]:
        graph = self._graph
        launches = [(launch, counts) for launch in graph.trunk]
        if outputs:
            head = [*graph.head, graph.pick_likeliest] if picks and graph.pick_likeliest else graph.head
            launches += ((launch, counts._replace(rows=outputs)) for launch in head)
        return [dispatch for launch, own in launches for dispatch in launch(own)]

    def _step(self, work: Work) -> None:
        graph, runtime, spans, events = self._graph, self.runtime, work.spans, self._events
        events.append(runtime.write(graph.step, encode_step(spans, self._plan, self._shape.vocabulary)))
        if work.residual is not None:
            events.append(runtime.write(graph.residual, work.residual))
        lengths = [len(span.tokens) for span in spans]
        depth = sum(length * (span.position + length) for span, length in zip(spans, lengths, strict=True))
        counts = Counts(
            sum(lengths), len(spans), lengths[0], min(lengths), max(lengths), depth > self.deep_from
        )
        picks = [
            span.likeliest_suffice and graph.pick_likeliest is not None
            for span in spans
            for _ in range(span.outputs)
        ]
        runtime.launch(dispatches := self.dispatches(counts, len(picks), any(picks)))
        work.launches += len(dispatches)
        if not graph.head:
            work.residual = np.empty((counts.rows, self._shape.width), np.float32)
            events.append(runtime.read(graph.residual, work.residual))
            return
        picked = np.empty(len(picks), LIKELIEST)
        if any(picks):
            events.append(runtime.read(graph.picked, picked))
        for row, pick in enumerate(picks):
            self._results.append(picked[row, ...] if pick else np.empty(self._shape.vocabulary, np.float32))
            if not pick:
                events.append(runtime.read(graph.logits, self._results[-1], 4 * row * graph.logits_stride))
