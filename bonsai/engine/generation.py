"""One reply being made: what to draw next, and what each token means for the client."""

import secrets
from dataclasses import asdict, replace

from bonsai.cache.chain import Chain
from bonsai.cache.placement import Mark
from bonsai.engine.events import ChosenLogprob, Logprob, Progress, Token
from bonsai.engine.job import Job, now_ms
from bonsai.engine.loading import Loaded
from bonsai.engine.sampling import Draw, Sampled
from bonsai.schedule.sequence import Sequence
from bonsai.text.reply import ReplyText


class Generation:
    def __init__(self, job: Job, chain: Chain, marks: dict[int, Mark], loaded: Loaded) -> None:
        request, model, prompt = job.request, loaded.model, chain.tokens
        self.job = job
        job.prompt_tokens = len(prompt)
        slo_ms = loaded.config.default_slo_ms if request.slo_ms is None else request.slo_ms
        self.sequence = Sequence(
            chain=chain,
            marks=marks,
            pins_for_good=job.pins,
            number=job.number,
            deadline_ms=job.arrived_ms + slo_ms,
            offline=request.offline,
        )
        self.queue_position = 0
        self._tokenizer = loaded.tokenizer
        self._text = ReplyText(loaded.tokenizer, request.stop, prompt if request.messages else None)
        room = loaded.plan.context - len(prompt)
        self._most_tokens = min(request.max_tokens or room, room)
        defaults = model.sampling_without_thinking if request.enable_thinking is False else model.sampling
        self._settings = replace(
            defaults, **request.model_dump(include=set(asdict(defaults)), exclude_none=True)
        )
        self._seed = secrets.randbits(64) if request.seed is None else request.seed

    def begin(self) -> None:
        """Called at each of its steps; the first is the one that counts."""
        job, sequence = self.job, self.sequence
        if job.started_ms is None:
            job.started_ms, job.cached_tokens, job.matched_tokens = (
                now_ms(),
                sequence.cached,
                sequence.matched,
            )
            job.tell(Progress(sequence.cached, sequence.computed, len(sequence.tokens)))

    def next_draw(self) -> Draw:
        return Draw(self._settings, self._seed, 0, len(self.sequence.tokens), self.job.request.alternatives)

    def take(self, sampled: Sampled) -> bool:
        """All that the next step needs. True if it can tell, without the text, that there is none."""
        self.sequence.tokens.append(sampled.token)
        return self._ends_turn(sampled) or self.job.completion_tokens + 1 == self._most_tokens

    def _ends_turn(self, sampled: Sampled) -> bool:
        return sampled.token in self._tokenizer.endings and not self.job.request.ignore_eos

    def tell(self, sampled: Sampled) -> None:
        job, ends_turn = self.job, self._ends_turn(sampled)
        job.completion_tokens += 1
        if job.first_token_ms is None:
            job.first_token_ms = now_ms()
        if not ends_turn:
            channel, text = self._text.push(sampled.token)
            if text or sampled.logprobs:
                job.tell(Token(text, channel, self._logprobs(sampled)))
        if ends_turn or self._text.stopped or job.completion_tokens == self._most_tokens:
            channel, text = self._text.finish()
            if text:
                job.tell(Token(text, channel, [] if sampled.logprobs else None))
            job.finish("stop" if ends_turn or self._text.stopped else "length")

    def _logprobs(self, sampled: Sampled) -> list[ChosenLogprob] | None:
        if not sampled.logprobs:
            return None
        chosen, *likeliest = (
            Logprob(token, data.decode(errors="replace"), list(data), logprob)
            for token, logprob in sampled.logprobs
            for data in [self._tokenizer.token_bytes(token)]
        )
        return [ChosenLogprob(**vars(chosen), top_logprobs=likeliest)]
