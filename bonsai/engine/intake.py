"""The intake actor: template, tokenize and check each request, in order of arrival."""

import structlog
import trio

from bonsai.cache.chain import Chain
from bonsai.cache.placement import Mark, place_marks
from bonsai.engine.events import Failed
from bonsai.engine.generation import Generation
from bonsai.engine.job import Job
from bonsai.engine.loading import Loaded
from bonsai.engine.request import Request
from bonsai.errors import RequestError

_log = structlog.get_logger()
_TEMPLATE_FIELDS = {"messages", "tools", "enable_thinking", "preserve_thinking"}


async def run_intake(
    loaded: Loaded, jobs: trio.MemoryReceiveChannel[Job], prepared: trio.abc.SendChannel[Generation]
) -> None:
    async for job in jobs:
        if job.ended:
            continue
        try:
            chain, marks = await trio.to_thread.run_sync(_prepare, job, loaded, abandon_on_cancel=True)
        except RequestError as error:
            job.fail(Failed(error.code, str(error)))
        except Exception:
            _log.exception("intake failed", request=job.number)
            job.fail(Failed("internal", "the prompt could not be prepared; the server's log has the cause"))
        else:
            await prepared.send(Generation(job, chain, marks, loaded))


def _prepare(job: Job, loaded: Loaded) -> tuple[Chain, dict[int, Mark]]:
    tokens, cache = _prompt_tokens(job.request, loaded), loaded.cache
    # A dense model can go on from any block, and needs no checkpoints along the way.
    marks = place_marks(tokens, loaded.tokenizer, loaded.config.checkpoint_every if cache.state_bytes else 0)
    if job.pins:
        marks = {len(tokens) - 1: Mark.SYSTEM}
    return Chain(cache.fingerprint, job.request.cache_salt, tokens), marks


def _prompt_tokens(request: Request, loaded: Loaded) -> list[int]:
    tokenizer, context = loaded.tokenizer, loaded.plan.context
    if request.messages:
        tokens = loaded.template.encode(**request.model_dump(include=_TEMPLATE_FIELDS, exclude_none=True))
    elif isinstance(request.prompt, str):
        tokens = tokenizer.encode(request.prompt, control=True)
    else:
        tokens = list(request.prompt or ())
    if not tokens:
        raise RequestError("bad_request", "the prompt is empty")
    if len(tokens) >= context:
        raise RequestError(
            "context_length_exceeded",
            f"the prompt has {len(tokens)} tokens, and the context of {context} must also hold a reply",
        )
    if not 0 <= min(tokens) <= max(tokens) < len(tokenizer):
        raise RequestError("bad_request", f"prompt: token ids must lie between 0 and {len(tokenizer) - 1}")
    return tokens
