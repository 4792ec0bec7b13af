"""For `python -m tools.check_windows`, which installs the wheel under Wine."""

# ruff: noqa: F811 (the fixture is imported)

import json
import os
import re

import pytest
from websockets.sync.client import connect

from bonsai.server.static import FILES
from tests.conftest import SCRIPT
from tests.weights.mock_hub import hub  # noqa: F401
from tests.windows.support import PATIENCE_S, bonsai, console, server
from tools.standin import Recipe, write_standin
from tools.windows.wine import PYTHON, windows_path

pytestmark = pytest.mark.timeout(3 * PATIENCE_S)
PROMPT = "Grüße, 世界 🌳"  # not all of it is in Windows' code page
ANSWER = "One 🌳 grows here."
SMALL = "--context", 1024, "--slots", 2
GREEDY = "--temperature", 0
ENDLESS = "--ignore-eos", "--context", 4096, "--slots", 1, *GREEDY
MEDIA_TYPES = {
    ".woff2": "font/woff2",
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("windows") / "Мои 模型"
    path.mkdir()
    return path


@pytest.fixture(scope="module")
def scripted(folder):
    return write_standin(folder / "scripted.gguf", Recipe(script=SCRIPT))


@pytest.fixture(scope="module")
def unscripted(folder):
    """Its reply depends on the whole prompt."""
    return write_standin(folder / "盆栽.gguf", Recipe())


@pytest.fixture(scope="module")
def client(unscripted):
    with server(unscripted, *SMALL) as client:
        yield client


def complete(client, prompt, **fields):
    response = client.post("/v1/completions", json={"prompt": prompt, "temperature": 0} | fields)
    assert response.status_code == 200, response.text
    return response.json()


def test_doctor_finds_the_runtime_that_pip_installed_and_a_tuned_set_passes():
    report = bonsai("doctor").decode()
    print(report)
    assert "Intel(R) OpenCL" in report
    chosen = re.findall(r"gets (\w+).*, which passed its self-test", report)
    assert chosen and set(chosen) <= {"avx2", "vnni", "vnni512"}


def test_without_the_runtime_doctor_says_how_to_get_it():
    [record] = PYTHON.parents[1].glob("Lib/site-packages/intel_opencl_rt-*.dist-info")
    hidden = record.rename(record.with_name("hidden"))  # quicker than pip's uninstall and install
    try:
        assert b"pip install intel-opencl-rt" in bonsai("doctor", status=1)
    finally:
        hidden.rename(record)


def test_a_model_is_pulled_listed_run_and_removed_with_no_symlinks(hub, scripted, folder):
    home = folder / "hub"
    hub.contents = {"Bonsai-27B-Q1_0.gguf": scripted.read_bytes()}
    environment = hub.environment(HF_HOME=windows_path(home))

    pulled = bonsai("pull", "bonsai-27b", "--mmproj", "off", env=environment)
    assert windows_path(home) in pulled.decode()
    [copy] = [path for path in home.rglob("*") if path.stat().st_size == scripted.stat().st_size]
    assert copy.read_bytes() == scripted.read_bytes()
    assert re.search(rb"bonsai-27b .* yes", bonsai("list", env=environment))

    answer = bonsai("run", "--mmproj", "off", *SMALL, *GREEDY, "Well?", env=environment)
    assert answer.decode() == ANSWER + "\r\n"

    assert b"removed bonsai-27b" in bonsai("rm", "bonsai-27b", env=environment)
    assert not list(home.glob("hub/models--*"))


def test_text_that_is_not_ascii_survives_arguments_pipes_and_files(client, unscripted, folder):
    expected = complete(client, PROMPT, max_tokens=24)["choices"][0]["text"]
    assert expected != complete(client, "Grüße, ?? ??", max_tokens=24)["choices"][0]["text"]
    expected = (expected + "\n").replace("\n", "\r\n").encode()
    run = "run", "--raw", "--max-tokens", 24, *GREEDY

    assert bonsai(*run, "--model", unscripted, *SMALL, PROMPT) == expected
    with (folder / "out.txt").open("wb") as file:
        bonsai(*run, "--server", str(client.base_url), input=PROMPT.encode(), stdout=file)
    assert (folder / "out.txt").read_bytes() == expected


def test_an_error_names_a_file_that_is_not_ascii(folder):
    missing = folder / "没有.gguf"
    assert windows_path(missing) in bonsai("run", "--model", missing, "Hi", status=1).decode()


def test_a_reader_that_leaves_ends_the_command_quietly():
    reading, writing = os.pipe()
    os.close(reading)
    with open(writing, "wb") as pipe:
        assert bonsai("list", stdout=pipe, status=141) == b""


def test_the_page_and_its_scripts_have_their_media_types(client):
    assert "/static/main.js" in FILES
    for url, path in FILES.items():
        response = client.get(url)
        assert response.content == path.read_bytes()
        assert response.headers["content-type"].startswith(MEDIA_TYPES.get(path.suffix, "text/plain"))


def test_the_pages_socket_and_the_metrics_answer(client):
    with connect(f"ws://127.0.0.1:{client.base_url.port}/ws", proxy=None) as socket:
        socket.send(json.dumps({"type": "generate", "id": "a", "prompt": PROMPT, "max_tokens": 4}))
        last = next(frame for frame in map(json.loads, socket) if frame["type"] in ("done", "error"))
    assert last["type"] == "done"
    assert "bonsai_" in client.get("/metrics").text


def test_a_grammar_holds_the_reply(client):
    reply = complete(client, PROMPT, grammar='root ::= "naïve " ("木" | "林")', max_tokens=40)
    assert reply["choices"][0]["text"] in ("naïve 木", "naïve 林")


def test_a_port_that_is_taken_is_named(client, unscripted):
    error = bonsai("serve", unscripted, "--port", client.base_url.port, status=1)
    assert b"choose another --port" in error


def test_the_disk_cache_outlives_a_restart(unscripted, folder):
    replies = []
    for _ in range(2):
        with server(unscripted, *SMALL, "--cache-dir", folder / "кэш") as client:
            replies.append(complete(client, PROMPT * 30, max_tokens=8))
    cold, warm = (reply["usage"]["prompt_tokens_details"]["cached_tokens"] for reply in replies)
    assert cold == 0 and warm > 500
    assert replies[0]["choices"] == replies[1]["choices"]


def test_a_chat_on_the_console_shows_any_text_and_ctrl_c_stops_only_the_reply(scripted):
    with console("chat", scripted, *ENDLESS) as chat:
        chat.wait_for(">")
        chat.terminal.send("Grüße, мир\r".encode())
        chat.wait_for("here.")
        assert "Grüße, мир" in chat.text
        chat.press_ctrl_c()
        chat.wait_for("[stopped;")
        chat.terminal.send(b"/bye\r")
        assert chat.status() == 0


def test_ctrl_c_ends_a_run(scripted):
    with console("run", "--model", scripted, *ENDLESS, "Well?") as run:
        run.wait_for("here.")
        run.press_ctrl_c()
        assert run.status() == 130, run.text
