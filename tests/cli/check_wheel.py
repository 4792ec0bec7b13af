"""The README's uses of an installed wheel, with tiny stand-ins and a hub on loopback."""

# ruff: noqa: F811 (the fixtures are imported)

import json
import os
import random
import re
import subprocess
import sys
from pathlib import Path

import trio

from tests.host.check_switching import CLIENTS, _outside_the_checkout, answers_to, loads, serve, site  # noqa: F401
from tests.weights.mock_hub import hub  # noqa: F401
from tools.trials.fronts import FRONTS, ask, fields_for, words

ROOT = Path(__file__).parents[2]
MODELS = "bonsai-1.7b", "ternary-bonsai-1.7b"
RUN = "run", "Hello", "--no-thinking", "--ignore-eos", "--max-tokens", "16", "--seed", "1"


def question(number):
    """The fronts are an odd number, so each is asked of both models."""
    front = FRONTS[number % len(FRONTS)]
    fields = fields_for(front, words(random.Random(number), 20), 16, model=MODELS[number % 2])
    (fields.get("options") or fields)["seed"] = number  # Ollama's API has it among the options
    return front, fields | {"stream": number % 3 == 0}


async def test_pull_list_switch_under_every_kind_of_client_unload_and_remove(site, hub, standin):
    hub.contents = {
        "Bonsai-1.7B-Q1_0.gguf": standin().read_bytes(),
        "Ternary-Bonsai-1.7B-PQ2_0.gguf": standin(seed=1, packing="PQ2_0", ternary=True).read_bytes(),
    }
    hub.files = list(hub.contents)
    program = [site / "bin" / "bonsai"]
    environment = hub.environment()

    async def bonsai(*arguments):
        done = await trio.run_process([*program, *arguments], env=environment, capture_stdout=True)
        return done.stdout.decode()

    async def downloaded():
        return {entry["name"] for entry in json.loads(await bonsai("list", "--json")) if entry["downloaded"]}

    await bonsai("pull", *MODELS)
    assert await downloaded() == set(MODELS)

    questions = [question(number) for number in range(CLIENTS)]
    alone = {}
    for model in MODELS:
        alone[model] = await bonsai(*RUN, "--model", model)
        async with serve(program, model, environment=environment) as client:
            for number, (front, fields) in enumerate(questions):
                if fields["model"] == model:
                    alone[number] = await ask(client.http, front, fields)
    assert len(set(alone.values())) == len(alone)

    flags = "--models", MODELS[1], "--idle-unload-ms", "1s"
    async with serve(program, MODELS[0], *flags, environment=environment) as client:
        mixed = {}

        async def ask_in_a_terminal(model):
            mixed[model] = await bonsai(*RUN, "--model", model, "--server", client.url)

        async with trio.open_nursery() as nursery:
            for model in MODELS:
                nursery.start_soon(ask_in_a_terminal, model)
            mixed.update(await answers_to(questions, client))
        assert mixed == alone and await loads(client) >= 1
        while (await client.http.get("/api/ps")).json()["models"]:
            await trio.sleep(0.1)
        assert await bonsai(*RUN, "--server", client.url) == alone[MODELS[0]]

    await bonsai("rm", *MODELS)
    assert not await downloaded()
    assert not list(hub.home.rglob("*.gguf"))


def python_in_the_checkout(site, *arguments):
    """With -S, the editable install that the tests have is not set up, and only the wheel is installed."""
    libraries = [path for path in sys.path if path.endswith("-packages")]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(site), *libraries])}
    command = [sys.executable, "-S", *arguments]
    return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)


def test_the_readmes_python_example_runs_in_the_checkouts_folder(site, standin):
    [example] = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    model = standin(script=(b"Hm", b"</think>", b"Yes."))
    done = python_in_the_checkout(site, "-c", example.replace('"starter"', repr(str(model))))
    assert done.stdout == "Yes.\n", done.stderr


def test_the_load_test_says_what_to_install(site):
    without_httpx = "import sys; sys.modules['httpx'] = None; import tools.loadtest"
    done = python_in_the_checkout(site, "-c", without_httpx)
    assert done.returncode == 1 and re.fullmatch(r".*needs httpx; .*pip install .*\n", done.stderr)


def test_the_wheel_has_the_page_with_its_libraries_fonts_and_licences(site):
    def files(root):
        page = root / "bonsai/server/page"
        return {path.relative_to(page).as_posix() for path in page.rglob("*.*")}

    assert files(site) == files(ROOT) >= {"vendor/katex/fonts/LICENSE.txt", "vendor/highlight.js"}
