"""Record what transformers makes of the starter, for the tests. It needs torch and transformers.

python tools/record_transformers.py
"""

import importlib
import json
from pathlib import Path

_STARTER = "HuggingFaceTB/SmolLM2-135M-Instruct"
_MESSAGES = [
    {"role": "user", "content": "Name a tree that people keep in pots."},
    {"role": "assistant", "content": "The bonsai (盆栽) 🌳: some are 800 years old."},
    {"role": "user", "content": "What is the capital of France?"},
]
_TEXTS = [
    "Hello,  world!\n\n\tIt's 2048 o'clock",
    " naïve café — 盆栽 🌳",
    "def f(x):\r\n    return x**2  \n",
]


def main() -> None:
    transformers, torch = map(importlib.import_module, ("transformers", "torch"))
    tokenizer = transformers.AutoTokenizer.from_pretrained(_STARTER)
    model = transformers.AutoModelForCausalLM.from_pretrained(_STARTER, dtype=torch.float32)
    prompt = tokenizer.apply_chat_template(_MESSAGES, add_generation_prompt=True, return_tensors="pt")
    with torch.no_grad():
        likeliest = model(**prompt).logits[0].log_softmax(-1).topk(4)
    recorded = {
        "messages": _MESSAGES,
        "prompt": prompt["input_ids"][0].tolist(),
        "ids": likeliest.indices.tolist(),
        "logprobs": likeliest.values.double().round(decimals=5).tolist(),
        "texts": {text: tokenizer.encode(text, add_special_tokens=False) for text in _TEXTS},
    }
    path = Path(__file__).parents[1] / "tests" / "fixtures" / "transformers.json"
    path.write_text(json.dumps(recorded, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    main()
