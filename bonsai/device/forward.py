"""A model on a device. Reading prompts and decoding are both its one `step`."""

from collections.abc import Callable, Sequence

import numpy as np
import pyopencl as cl
from numpy.typing import NDArray

from bonsai.device.graph import Counts, Graph
from bonsai.device.memory import MemoryPlan
from bonsai.device.runtime import Runtime
from bonsai.device.step import Span, encode_step
from bonsai.device.transfer import Transfer
from bonsai.errors import BonsaiError
from bonsai.weights.model import Model


class Forward:
    def __init__(
        self, runtime: Runtime, model: Model, plan: MemoryPlan, progress: Callable[[int], object] = int
    ) -> None:
        self.runtime = runtime
        self.plan = plan
        self._vocabulary = model.shape.vocabulary
        try:
            self._graph = Graph(runtime, model, plan, progress)
            # Drivers finish compiling at a kernel's first launch; no request should wait for that.
            self.step([Span([0], position=0, slot=0, pages=[0], outputs=1)])
        except (cl.Error, MemoryError) as error:
            raise BonsaiError(
                f"{runtime.device.name} failed while loading ({error}); "
                "a smaller --context or fewer --slots may help"
            ) from None
        self.bytes_read_a_token = self._graph.bytes_read_a_token

    def copy(self, transfer: Transfer) -> None:
        """Blocks until done."""
        assert transfer.data is not None
        queue, start, copies = self.runtime.queue, 0, []
        for buffer, paged, size in self._graph.stores:
            if (index := transfer.place.page if paged else transfer.place.slot) is not None:
                part, start = transfer.data[start : start + size], start + size
                if transfer.saving:
                    copies.append(
                        cl.enqueue_copy(queue, part, buffer, src_offset=index * size, is_blocking=False)
                    )
                else:
                    copies.append(
                        cl.enqueue_copy(queue, buffer, part, dst_offset=index * size, is_blocking=False)
                    )
        cl.wait_for_events(copies)

    def step(self, spans: Sequence[Span]) -> NDArray[np.float32]:
        """Blocks until done. Returns a row of logits for each output, in the spans' order."""
        graph = self._graph
        self.runtime.write(graph.step, encode_step(spans, self.plan, self._vocabulary))
        counts = Counts(sum(len(span.tokens) for span in spans), len(spans))
        for launch in graph.trunk:
            launch.kernel.launch(launch.grid(counts))
        outputs = sum(span.outputs for span in spans)
        logits = np.empty((outputs, graph.logits_stride), np.float32)
        if outputs:
            counts = counts._replace(rows=outputs)
            for launch in graph.head:
                launch.kernel.launch(launch.grid(counts))
            self.runtime.read(graph.logits, logits)
        else:
            self.runtime.queue.finish()
        return logits[:, : self._vocabulary]
