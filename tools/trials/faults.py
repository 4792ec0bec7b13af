"""Faults of the device and the disk. Each ends in a clear error or a recovery, and never a wrong answer."""

import random
import signal
import sys
from contextlib import AbstractAsyncContextManager

import httpx
import psutil
import trio
from websockets.exceptions import ConnectionClosed

from tools.trials.fronts import FRONTS, Fields, RefusedError, expect
from tools.trials.subject import Subject, Trial, subject_of
from tools.trials.traffic import Question, expect_answer, solo_answers

_FATAL = {"error": "the device failed", "allocation": "the device failed", "hang": "stall_timeout_ms"}


def _faulty(trial: Trial, fault: str) -> AbstractAsyncContextManager[Subject]:
    program = sys.executable, "-m", "tools.trials.faulty", fault, trial.folder / fault
    return subject_of(trial, program, stall_timeout_ms=3000 if fault == "hang" else 120_000)


async def _questions(subject: Subject, trial: Trial) -> list[Question]:
    return await solo_answers(subject.http, random.Random(trial.seed), len(FRONTS))


async def _refusals(subject: Subject, questions: list[Question]) -> list[str]:
    """Asks them all at once. Any that is answered must be answered rightly."""
    refusals = []

    async def one(question: Question) -> None:
        try:
            await expect_answer(subject.http, question)
        except (RefusedError, ConnectionClosed, httpx.TransportError) as error:
            refusals.append(str(error))

    async with trio.open_nursery() as nursery:
        for question in questions:
            nursery.start_soon(one, question)
    return refusals


async def lost_device(trial: Trial) -> Fields:
    found = {}
    for fault, cause in _FATAL.items():
        async with _faulty(trial, fault) as subject:
            questions = await _questions(subject, trial)
            (trial.folder / fault).touch()
            refusals = await _refusals(subject, questions)
            # A socket that opens after the loss is closed at once.
            clear = [each for each in refusals if cause in each or "1011 (internal error)" in each]
            expect(len(clear) == len(questions), f"{fault}: {refusals}")
            health = await subject.http.get("/health")
            expect(health.status_code == 503, f"{fault}: /health says {health.text}")
            status = await trio.to_thread.run_sync(subject.server.process.wait, 30)
            expect(status == 1, f"{fault}: the server exited with {status}")
            found[fault] = health.json()["cause"]
    return found


async def bad_logits(trial: Trial) -> Fields:
    async with _faulty(trial, "nan") as subject:
        questions = await _questions(subject, trial)
        (trial.folder / "nan").touch()
        refusals = await _refusals(subject, questions)
        expect(refusals and all("not finite" in each for each in refusals), f"refused: {refusals}")
        expect(not await _refusals(subject, questions), "the server did not recover")
        await subject.expect_all_back()
    return {"refused": len(refusals)}


async def full_disk(trial: Trial) -> Fields:
    """No file of the server's can grow, its log included."""
    async with subject_of(trial) as subject:
        questions = await _questions(subject, trial)
        process = psutil.Process(subject.server.process.pid)
        limits = process.rlimit(psutil.RLIMIT_FSIZE)
        for limit in (0, limits[1]), limits:
            process.rlimit(psutil.RLIMIT_FSIZE, limit)
            for _ in range(2):
                expect(not (refusals := await _refusals(subject, questions)), f"refused: {refusals}")
        await subject.expect_all_back()
    return {"answered": 4 * len(questions)}


async def killed_writing(trial: Trial) -> Fields:
    async with _faulty(trial, "kill") as subject:
        questions = await _questions(subject, trial)
        await subject.http.delete("/cache")
        await _refusals(subject, questions[:3])
        (trial.folder / "kill").touch()
        await _refusals(subject, questions[3:])
        status = await trio.to_thread.run_sync(subject.server.process.wait, 30)
        expect(status == -signal.SIGKILL, f"the server exited with {status}")
    async with subject_of(trial) as subject:
        expect(not (refusals := await _refusals(subject, questions)), f"refused: {refusals}")
        hits = (await subject.metrics())["cache_hits_total"]
        await subject.expect_all_back()
    return {"hits after the restart": hits}
