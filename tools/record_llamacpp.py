"""Record llama.cpp's logprobs on tiny stand-ins and the starter, for the tests.

python -m tools.record_llamacpp path/to/llama-server starter-q8_0.gguf

The second file comes from llama.cpp's `convert_hf_to_gguf.py --outtype q8_0`.
"""

import argparse
import hashlib
import json
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import httpx
import numpy as np
from numpy.typing import NDArray

from tools.servers import running_server
from tools.standin import SHAPES, Recipe, write_standin

FIXTURES = Path(__file__).parents[1] / "tests" / "fixtures"
# llama.cpp reads only these two packings.
CASES = {
    "binary": Recipe(),
    "binary-outliers": Recipe(outliers=True),
    "ternary-outliers": Recipe(packing="Q2_0_G64", ternary=True, outliers=True),
    "rotated": Recipe(packing="Q2_0_G64", ternary=True, rotation=1, gates="BF16"),
    "rotated-tied": Recipe(packing="Q2_0_G64", ternary=True, rotation=2, gates="F32", outliers=True),
    "dense-yarn": Recipe("tiny-dense", tied=True),
}
_VOCABULARY = SHAPES["tiny"].vocabulary
_PROMPT = np.random.default_rng(0).integers(0, _VOCABULARY, 170)  # more pages than attention has splits
_POSITIONS = np.arange(1, len(_PROMPT), 4)
_IDS = np.arange(0, _VOCABULARY, 12)


_STANDIN_QUERIES = [(_PROMPT[: position + 1].tolist(), _IDS.tolist()) for position in _POSITIONS]


def _logprobs(
    server_path: Path, model: Path, queries: list[tuple[list[int], list[int]]], *options: str
) -> NDArray[np.float32]:
    """A query is a prompt, and the next tokens whose logprobs are wanted."""
    rows = []
    with running_server([server_path, "--model", model, "--parallel", 1, "--no-warmup", *options]) as server:
        for prompt, ids in queries:
            request = {
                "prompt": prompt,
                "n_predict": 1,
                "n_probs": _VOCABULARY,
                "cache_prompt": False,
                "grammar": 'root ::= "a"',  # it reports nothing for a token that is part of a character
            }
            reply = httpx.post(server.url + "/completion", json=request, trust_env=False, timeout=60).json()
            by_id = {
                each["id"]: each["logprob"] for each in reply["completion_probabilities"][0]["top_logprobs"]
            }
            rows.append([by_id[token] for token in ids])
    return np.array(rows, np.float32)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_server", type=Path)
    parser.add_argument("starter", type=Path)
    given = parser.parse_args()
    server = given.llama_server
    recorded: dict[str, Any] = {"prompt": _PROMPT, "positions": _POSITIONS, "ids": _IDS}
    with tempfile.TemporaryDirectory() as folder:
        for name, recipe in CASES.items():
            packed = write_standin(Path(folder, "packed.gguf"), recipe)
            recorded[f"{name}.sha256"] = hashlib.sha256(packed.read_bytes()).hexdigest()
            recorded[f"{name}.packed"] = _logprobs(server, packed, _STANDIN_QUERIES)
            # The same weights as floats: llama.cpp then rounds neither activations nor KV.
            floats = write_standin(Path(folder, "floats.gguf"), replace(recipe, packing="F32"))
            options = "-ctk", "f32", "-ctv", "f32", "-fa", "off"
            recorded[f"{name}.exact"] = _logprobs(server, floats, _STANDIN_QUERIES, *options)
    chat = json.loads((FIXTURES / "transformers.json").read_text())
    queries = [(chat["prompt"][: position + 1], ids) for position, ids in enumerate(chat["ids"])]
    recorded["starter.packed"] = _logprobs(server, given.starter, queries)
    np.savez_compressed(FIXTURES / "llamacpp.npz", **recorded)


if __name__ == "__main__":
    main()
