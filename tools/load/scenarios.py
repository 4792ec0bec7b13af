"""Seeded loads. What a client sends does not depend on the order in which the server answers."""

import random
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from typing import Any

import trio
from tqdm import tqdm

from tools.load.clients import FAULTS, Record, open_client

_WORDS = "the of and to in is it on as at by we or an be do if my no so up go he me us".split()  # noqa: SIM905
_TOKEN_IDS = range(256, 320)  # ordinary tokens in any vocabulary
_SHORT_TOKENS = 16
_SHORT_AFTER_S = 0.1


@dataclass(frozen=True)
class Load:
    scenario: str = "chat"
    clients: int = 8
    concurrency: int = 4
    rate: float | None = None  # Poisson arrivals a second, instead of a fixed concurrency
    prompt_tokens: int | None = None  # each scenario has its own default
    reply_tokens: int = 32
    turns: int = 4
    seed: int = 0
    model: str | None = None
    timeout_s: float = 600


class Run:
    """Each scenario's method plays one client, and adds the figures that only it knows."""

    def __init__(self, load: Load, send: Callable[[dict[str, Any], Record], Awaitable[None]]) -> None:
        self.load, self._send = load, send
        self.records: list[Record] = []
        self.shares: dict[str, list[tuple[float, float]]] = {}  # parts and their wholes, by name

    def _record(self, label: str) -> Record:
        self.records.append(Record(label, trio.current_time()))
        return self.records[-1]

    async def _ask(self, record: Record, fields: dict[str, Any]) -> Record:
        common = {"max_tokens": self.load.reply_tokens, "ignore_eos": True, "seed": self.load.seed}
        try:
            with trio.fail_after(self.load.timeout_s):
                await self._send(
                    common | ({"model": self.load.model} if self.load.model else {}) | fields, record
                )
        except* (*FAULTS, trio.TooSlowError) as faults:
            record.error = type(faults.exceptions[0]).__name__
        finally:
            record.ended_s = trio.current_time()
            record.answering.set()
        return record

    def _share(self, name: str, part: float, whole: float) -> None:
        self.shares.setdefault(name, []).append((part, whole))

    async def chat(self, index: int, chance: random.Random) -> None:
        words = round((self.load.prompt_tokens or 64) * chance.lognormvariate(0, 0.5)) + 1
        await self._ask(self._record("chat"), {"messages": [_message("user", words, chance)]})

    async def burst(self, index: int, chance: random.Random) -> None:
        await self._ask(self._record("burst"), _raw(self.load.prompt_tokens or _SHORT_TOKENS, chance))

    async def agents(self, index: int, chance: random.Random) -> None:
        system = _message("system", self.load.prompt_tokens or 1024, random.Random(self.load.seed))
        messages = [system, _message("user", 2, chance)]
        reusable = None
        for _ in range(self.load.turns):
            record = await self._ask(self._record("turn"), {"messages": messages})
            if record.error:
                return
            # At most all of the last prompt; and of a first one, all if another agent went before.
            tokens = record.usage.get("prompt_tokens", 0)
            if reusable is None:
                reusable = tokens if index else 0
            cached = (record.usage.get("prompt_tokens_details") or {}).get("cached_tokens", 0)
            self._share("reusable tokens reused", min(cached, reusable), reusable)
            reusable = tokens
            messages = [
                *messages,
                {"role": "assistant", "content": record.content},
                _message("user", 96, chance),
            ]

    async def long_beside_short(self, index: int, chance: random.Random) -> None:
        async with trio.open_nursery() as streaming:
            stream = self._record("stream")
            streaming.start_soon(self._ask, stream, _raw(_SHORT_TOKENS, chance) | {"max_tokens": 100_000})
            await stream.answering.wait()
            async with trio.open_nursery() as readers:
                long = self._record("long")
                readers.start_soon(self._ask, long, _raw(self.load.prompt_tokens or 1536, chance))
                await trio.sleep(_SHORT_AFTER_S)
                short = await self._ask(self._record("short"), _raw(_SHORT_TOKENS, chance))
            streaming.cancel_scope.cancel()
        if not (stream.error or long.error or short.error):
            self._share("short wait over long read", short.first_token_s, long.first_token_s)
            self._share("longest stall over long read", max(stream.gaps_s, default=0), long.first_token_s)


SCENARIOS = {
    "chat": Run.chat,
    "long-beside-short": Run.long_beside_short,
    "agents": Run.agents,
    "burst": Run.burst,
}


def _message(role: str, words: int, chance: random.Random) -> dict[str, str]:
    return {"role": role, "content": " ".join(chance.choices(_WORDS, k=words))}


def _raw(tokens: int, chance: random.Random) -> dict[str, Any]:
    return {"prompt": chance.choices(_TOKEN_IDS, k=tokens)}


async def run_load(url: str, load: Load, api_key: str | None = None) -> Run:
    if load.scenario == "burst":
        load = replace(load, concurrency=load.clients, rate=None)
    elif load.scenario == "long-beside-short":
        load = replace(load, concurrency=1, rate=None)
    arrivals, places = (
        random.Random(load.seed),
        trio.Semaphore(load.clients if load.rate else load.concurrency),
    )

    async def play(index: int) -> None:
        await SCENARIOS[load.scenario](run, index, random.Random(f"{load.scenario} {load.seed} {index}"))
        places.release()
        progress.update()

    with tqdm(desc=load.scenario, total=load.clients, unit="client", leave=False, disable=None) as progress:
        async with open_client(url, api_key) as send, trio.open_nursery() as nursery:
            run = Run(load, send)
            for index in range(load.clients):
                await places.acquire()
                nursery.start_soon(play, index)
                if load.rate:
                    await trio.sleep(arrivals.expovariate(load.rate))
    return run
