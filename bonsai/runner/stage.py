"""One device's share of the layers. Prefill, decode and draft checking are all its one kind of step."""

import threading
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from typing import Any, Literal

import numpy as np
import pyopencl as cl
from numpy.typing import NDArray

from bonsai.batch import (
    AcceptedDrafts,
    Batch,
    Bytes,
    Encoding,
    Logits,
    Outputs,
    Span,
    TopKLogits,
    Transfer,
    Vectors,
    greedy_token,
)
from bonsai.errors import NotStartedError
from bonsai.kernels.gpu import GpuOperations
from bonsai.kernels.kernel_sets import GpuSet
from bonsai.kernels.layout import TOP_K_RECORD
from bonsai.kernels.operations import Counts, Operation
from bonsai.kernels.runtime import Runtime
from bonsai.kernels.step import encode_accepted, encode_step
from bonsai.networks.decoder import Decoder
from bonsai.networks.vision import VisionEncoder
from bonsai.opencl.copies import Copies, PinnedCopies
from bonsai.opencl.kernel import Dispatch
from bonsai.opencl.waiting import Waiter, Work
from bonsai.runner.encoding import EncoderDriver
from bonsai.runner.plan import MemoryPlan
from bonsai.runner.transfers import allocate_saves, queue_transfer, usual_transfer_bytes
from bonsai.weights.model import Model

_DEEP_ATTENTION = 1 << 22  # rows times their context: about 0.1 TFLOP a layer in the 27B
_MOST_PINNED_FOR_CACHE = 256 << 20
_PINNED_PADDING = 1 << 16  # for the alignment of each copy
_Pass = Literal["step", "accept", "first draft", "next draft"]


@dataclass
class _Pending:
    """What `begin` has queued. The device is still writing into these arrays."""

    saved: Mapping[Transfer, Bytes]
    launches: int
    queueing_ms: float
    started: float  # this and the next three are of the work since the last wait
    passes: list[Hashable]
    depth: int = 0
    end: cl.Event | None = None  # only on a GPU
    rows: list[NDArray[Any]] = field(default_factory=list)  # logits, or TOP_K_RECORDs
    mtp_drafts: dict[int, list[int]] = field(default_factory=dict)
    residual: NDArray[np.float32] | None = None
    image_vectors: Vectors | None = None

    def is_done(self) -> bool:
        """Or failed, for which the status is negative."""
        assert self.end
        return self.end.command_execution_status <= cl.command_execution_status.COMPLETE


class Stage:
    """`begin` queues a batch and `finish` waits for it. Both block, and they take turns."""

    def __init__(
        self,
        runtime: Runtime,
        model: Model,
        plan: MemoryPlan,
        layers: range,
        progress: Callable[[int], object],
    ) -> None:
        self.runtime = runtime
        self.model = model
        self.deep_from = _DEEP_ATTENTION
        self._shape = model.shape
        self._capacity = plan.capacity
        decoder = Decoder(runtime, model, self._capacity, layers, progress)
        self._open_decoder: Decoder | None = decoder
        self._encoder: EncoderDriver | None = None
        if model.vision and layers.start == 0:
            self._encoder = EncoderDriver(VisionEncoder(runtime, model.vision, progress))
        products = [each for each in decoder.trunk + decoder.head if each.name.startswith("product")]
        self.bytes_read_a_token = sum(product.cost.bytes for product in products)
        # Decoding repeats a few shapes of batch, so their launches are worked out once.
        self.dispatches = lru_cache(128)(self._dispatches)
        self._pending: _Pending | None = None
        self._waiter = Waiter() if runtime.on_gpu else None
        # The two are apart, so that large cache copies never leave a step's logits without pinned memory.
        encoder_bytes = self._encoder.copy_bytes if self._encoder else 0
        self._step_copies = _copies(runtime, _step_copy_bytes(decoder) + encoder_bytes)
        cache_bytes = usual_transfer_bytes(decoder, self._capacity.rows)
        self._cache_copies = _copies(runtime, min(cache_bytes, _MOST_PINNED_FOR_CACHE))
        self._in_use = threading.Lock()  # keeps `close` from freeing what another thread is using

    @property
    def _decoder(self) -> Decoder:
        if self._open_decoder is None:
            raise NotStartedError("the model has been unloaded")
        return self._open_decoder

    def close(self) -> None:
        with self._in_use:
            self.runtime.close()
            self._open_decoder = None
            self._encoder = None
            self._pending = None
            self._step_copies = self._cache_copies = Copies(self.runtime)  # drops the pinned memory
            self.dispatches.cache_clear()

    def retune(self, kernels: GpuSet) -> None:
        operations = self._decoder.operations
        assert isinstance(operations, GpuOperations)
        operations.kernels = kernels
        self.runtime.kernels = kernels
        self.dispatches.cache_clear()

    def begin(self, batch: Batch, previous: Outputs | None = None) -> None:
        """`previous` is what the stage before this one made of the batch."""
        start = time.thread_time()
        if previous is None:
            previous = Outputs(saved=allocate_saves(batch.transfers))
        with self._in_use:
            pending = _Pending(
                saved=previous.saved,
                launches=previous.launches,
                queueing_ms=previous.queueing_ms,
                started=time.perf_counter(),
                passes=[("transfers", len(batch.transfers))],
                image_vectors=previous.image_vectors,
            )
            self._pending = pending
            if batch.accepted:
                self._queue_accepted(pending, batch.accepted)
            for transfer in batch.transfers:
                saved = pending.saved.get(transfer)
                queue_transfer(self.runtime, self._cache_copies, self._decoder, transfer, saved)
            if batch.encoding and self._decoder.image_rows:  # only the first stage takes images
                self._queue_encoding(pending, batch.encoding)
            spans = batch.spans
            if any(span.mtp_drafts for span in spans):
                spans = self._fill_in_mtp_drafts(pending, spans)
            if spans:
                self._queue_step(pending, "step", spans, previous.residual)
            self._submit(pending)
            pending.queueing_ms += 1000 * (time.thread_time() - start)

    def finish(self) -> Outputs:
        with self._in_use:
            self._cache_copies.collect()  # they were queued first, so this overlaps with the step
            logits = self._wait()
            pending = self._pending
            self._pending = None
        assert pending
        return Outputs(
            logits=logits,
            mtp_drafts=pending.mtp_drafts,
            saved=pending.saved,
            residual=pending.residual,
            image_vectors=pending.image_vectors,
            launches=pending.launches,
            queueing_ms=pending.queueing_ms,
        )

    def counts(self, spans: Sequence[Span]) -> Counts:
        lengths = [len(span.tokens) for span in spans]
        return Counts(
            rows=sum(lengths),
            spans=len(spans),
            first=lengths[0],
            shortest=min(lengths),
            longest=max(lengths),
            deep=_attention_work(spans) > self.deep_from,
            drafted=sum(len(span.tokens) for span in spans if span.has_drafts),
        )

    def operations(
        self, kind: _Pass, counts: Counts, outputs: int, top_k: bool
    ) -> list[tuple[Operation, Counts]]:
        """A pass's operations in order, each with the counts that it is launched for."""
        decoder = self._decoder
        on_outputs: list[Operation] = []
        if kind == "step":
            on_rows = decoder.trunk
            if outputs:
                on_outputs += decoder.head
        elif kind == "accept":
            on_rows = decoder.accept
        else:
            assert decoder.mtp
            on_rows = decoder.mtp.first_draft if kind == "first draft" else decoder.mtp.next_draft
        if top_k:
            on_outputs += decoder.top_k
        output_counts = counts._replace(rows=outputs)
        return [(each, counts) for each in on_rows] + [(each, output_counts) for each in on_outputs]

    def _dispatches(self, kind: _Pass, counts: Counts, outputs: int, top_k: bool) -> list[Dispatch]:
        dispatches: list[Dispatch] = []
        for operation, its_counts in self.operations(kind, counts, outputs, top_k):
            dispatches += operation.launch(its_counts)
        return self._decoder.operations.join(dispatches, counts.rows)

    def _launch(self, pending: _Pending, dispatches: list[Dispatch]) -> None:
        self.runtime.launch(dispatches)
        pending.launches += len(dispatches)

    def _submit(self, pending: _Pending) -> None:
        if self._waiter:
            pending.end = cl.enqueue_marker(self.runtime.queue)
        self.runtime.queue.flush()

    def _wait(self) -> list[Logits]:
        """Waits for all that was submitted, and takes the logits that it read."""
        queue = self.runtime.queue
        pending = self._pending
        assert pending
        if self._waiter:
            work = Work(shape=tuple(pending.passes), depth=pending.depth, started=pending.started)
            self._waiter.wait(work, is_done=pending.is_done, block=queue.finish)
            assert pending.end
            if (
                status := pending.end.command_execution_status
            ) < 0:  # after a reset, `finish` may say nothing
                raise RuntimeError(f"a step ended with the status {status}")
        else:
            queue.finish()
        self._step_copies.collect()
        logits = [_as_logits(row) for row in pending.rows]
        pending.rows.clear()
        pending.passes.clear()
        pending.started = time.perf_counter()
        return logits

    def _queue_accepted(self, pending: _Pending, accepted: Sequence[AcceptedDrafts]) -> None:
        self._step_copies.write(self._decoder.accepted, encode_accepted(accepted))
        pending.passes.append("accept")
        longest = max(each.rows for each in accepted)
        counts = Counts(rows=0, spans=len(accepted), first=0, shortest=0, longest=longest, deep=False)
        self._launch(pending, self.dispatches("accept", counts, outputs=0, top_k=False))

    def _queue_encoding(self, pending: _Pending, encoding: Encoding) -> None:
        assert self._encoder
        launch = partial(self._launch, pending)
        pending.image_vectors = self._encoder.queue(encoding, self._step_copies, launch)
        is_first = encoding.pass_index == 0
        is_last = pending.image_vectors is not None
        pending.passes.append(("encode", is_first, is_last, len(encoding.patches), encoding.image.tokens))

    def _fill_in_mtp_drafts(self, pending: _Pending, spans: Sequence[Span]) -> list[Span]:
        """Runs the MTP layer once for each draft. Each needs the last, so this waits for the device."""
        drafting = [span for span in spans if span.mtp_drafts]
        tokens = {span.slot: [span.tokens[0]] for span in drafting}
        for ahead in range(max(len(span.tokens) for span in drafting) - 1):
            last_tokens = [
                Span(
                    [tokens[span.slot][ahead]],
                    position=span.position + ahead,
                    slot=span.slot,
                    pages=span.pages,
                    outputs=1,
                    top_k_only=True,
                    rope_positions=[span.row_rope_positions()[ahead]],
                )
                for span in drafting
                if ahead < len(span.tokens) - 1
            ]
            self._queue_step(pending, "next draft" if ahead else "first draft", last_tokens, residual=None)
            self._submit(pending)
            for span, row in zip(last_tokens, self._wait(), strict=True):
                # Logits that are not finite may name no token.
                tokens[span.slot].append(greedy_token(row) % self._shape.vocabulary)
        pending.mtp_drafts = {slot: filled[1:] for slot, filled in tokens.items()}
        return [replace(span, tokens=tokens[span.slot]) if span.mtp_drafts else span for span in spans]

    def _queue_step(
        self, pending: _Pending, kind: _Pass, spans: Sequence[Span], residual: NDArray[np.float32] | None
    ) -> None:
        decoder = self._decoder
        step = encode_step(spans, self._capacity, self._shape.vocabulary)
        self._step_copies.write(decoder.step, step)
        if residual is not None:
            self._step_copies.write(decoder.residual, residual)
        if decoder.image_rows:
            self._write_image_rows(decoder.image_rows, spans)

        counts = self.counts(spans)
        top_k_rows: list[bool] = []  # for each output row
        for span in spans:
            top_k_rows += [span.top_k_only and bool(decoder.top_k)] * span.outputs
        self._launch(pending, self.dispatches(kind, counts, len(top_k_rows), any(top_k_rows)))
        pending.passes.append((kind, counts.rows, counts.spans, len(top_k_rows)))
        pending.depth = _attention_work(spans)

        if decoder.head:
            self._queue_logits_read(pending, top_k_rows)
        else:
            pending.residual = np.empty((counts.rows, self._shape.width), np.float32)
            self._step_copies.read(decoder.residual, pending.residual)

    def _write_image_rows(self, buffer: cl.Buffer, spans: Sequence[Span]) -> None:
        first_row = 0
        for span in spans:
            if span.image_rows:
                self._step_copies.write(buffer, span.image_rows.vectors, 4 * first_row * self._shape.width)
            first_row += len(span.tokens)

    def _queue_logits_read(self, pending: _Pending, top_k_rows: list[bool]) -> None:
        decoder = self._decoder
        records = np.empty(len(top_k_rows), TOP_K_RECORD)
        if any(top_k_rows):
            self._step_copies.read(decoder.top_k_records, records)
        for row, top_k_only in enumerate(top_k_rows):
            if top_k_only:
                pending.rows.append(records[row, ...])  # a view, as the read has not happened yet
                continue
            logits = np.empty(self._shape.vocabulary, np.float32)
            offset = 4 * row * decoder.logits_stride
            self._step_copies.read(decoder.logits, logits, offset)
            pending.rows.append(logits)


def _copies(runtime: Runtime, pinned_bytes: int) -> Copies:
    if runtime.on_gpu:
        return PinnedCopies(runtime, pinned_bytes + _PINNED_PADDING)
    return Copies(runtime)


def _step_copy_bytes(decoder: Decoder) -> int:
    """The most that one step copies. In a layer split the residual comes in, and may go out again."""
    results = [decoder.logits, decoder.top_k_records] if decoder.head else [decoder.residual]
    # Only the first device is given image rows, and only the later ones a residual, which is as large.
    return sum(buffer.size for buffer in (decoder.step, decoder.accepted, decoder.residual, *results))


def _attention_work(spans: Sequence[Span]) -> int:
    return sum(len(span.tokens) * span.end for span in spans)


def _as_logits(row: NDArray[Any]) -> Logits:
    if row.dtype == TOP_K_RECORD:
        return TopKLogits(ids=row["ids"], logits=row["logits"], log_total=float(row["log_total"]))
    return row
