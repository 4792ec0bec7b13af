"""Write a stand-in: a GGUF file with a Bonsai's architecture and packing, and seeded random weights.

python -m tools.standin full full.gguf
python -m tools.standin slice slice.gguf --packing Q2_0_G64 --rotation 1
"""

import argparse
import math
import re
import string
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import count, islice, product
from pathlib import Path
from typing import Any, cast

import gguf
import numpy as np
from numpy.typing import NDArray

from bonsai.text.tokenizer import BYTE_ALPHABET
from bonsai.weights.draft_layer import draft_layer_shapes
from bonsai.weights.model import (
    EMBEDDING,
    GATES,
    OUTPUT,
    Attention,
    DeltaNet,
    Shape,
    Yarn,
    is_matrix,
    tensor_shapes,
)
from bonsai.weights.projector import IMAGE_TOKENS
from bonsai.weights.shapes_27b import SHAPE_27B
from tools.standin_packings import PACKINGS, pack_floats, pack_weights

SHAPES = {
    "full": SHAPE_27B,
    "slice": replace(SHAPE_27B, layers=4, vocabulary=49152),
    # The vocabulary and the DeltaNet gates fill no whole tile.
    "tiny": replace(
        SHAPE_27B,
        layers=4,
        width=512,
        ffn_width=768,
        vocabulary=397,
        context=4096,
        attention=replace(SHAPE_27B.attention, heads=4, kv_heads=2),
        deltanet=DeltaNet(2, 6, 128, 4, 4),
    ),
    # The least work a token, for long prompts.
    "narrow": replace(
        SHAPE_27B,
        layers=2,
        width=256,
        ffn_width=256,
        vocabulary=49152,
        attention=replace(SHAPE_27B.attention, heads=4, kv_heads=1, head_size=32, rope_dims=32),
        deltanet=DeltaNet(1, 1, 128, 4, 2),
    ),
    "tiny-dense": Shape(
        layers=2,
        width=512,
        ffn_width=768,
        vocabulary=397,
        context=4096,
        epsilon=1e-6,
        attention=Attention(4, 2, 128, 128, 1e6, qk_norm=True, gated=False, yarn=Yarn(4.0, 1024)),
    ),
}
CONTROL = ("<|endoftext|>", "<|im_start|>", "<|im_end|>")
MARKUP = ("<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>")
_TEMPLATE = Path(__file__).with_name("standin_template.jinja")
_IMAGE_MACRO = Path(__file__).with_name("standin_images.jinja")
_SILENCED = ("ssm_out.weight", "attn_output.weight", "ffn_down.weight")


@dataclass(frozen=True)
class Recipe:
    """Recipes that differ only in `packing` or `mtp` hold the same weights."""

    size: str = "tiny"
    packing: str = "Q1_0"  # of PACKINGS, or F32 for the same weights unpacked
    ternary: bool = False  # else the weights are binary, and fit every packing
    rotation: int = 0  # the version, or 0 for none
    gates: str = "packed"  # the type of alpha and beta: packed, BF16 or F32
    tied: bool = False
    mtp: bool = False
    mtp_packing: str = "Q4_0"  # or Q8_0
    outliers: bool = False  # one channel in 256 is 30 times the rest
    seed: int = 0
    # Distinct pieces that the model says in order after a newline, and then ends its turn.
    script: tuple[bytes, ...] = ()
    merges: tuple[str, ...] = ()  # a real tokenizer's, so that text takes a realistic number of tokens
    vision: bool = False  # it has the tokens and the template for images, so a projector may join it
    context: int | None = None  # in place of the size's own


def write_standin(path: Path, recipe: Recipe) -> Path:
    shape = SHAPES[recipe.size]
    shape = replace(shape, context=recipe.context or shape.context)
    writer = gguf.GGUFWriter(path, "qwen35" if shape.deltanet else "qwen3")
    _describe_shape(writer, shape, recipe.mtp)
    script = _describe_vocabulary(writer, shape, recipe)
    shapes = dict(tensor_shapes(shape))
    if not recipe.tied and recipe.rotation != 2:
        shapes[OUTPUT] = shapes[EMBEDDING]
    if recipe.rotation:
        _describe_rotation(writer, shapes, recipe)
    if recipe.mtp:
        shapes |= draft_layer_shapes(shape)

    for name, dims in shapes.items():
        type_id, weights, size = PACKINGS[_packing_of(name, dims, recipe)]
        stored_name = name.replace("ffn_norm", "post_attention_norm") if shape.deltanet else name
        # With any dtype but uint8 the writer takes the shape and the type id as they are given.
        nbytes = math.prod(dims) // weights * size
        writer.add_tensor_info(stored_name, dims, np.dtype(np.float32), nbytes, cast(Any, type_id))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for name, dims in shapes.items():
        writer.write_tensor_data(_tensor_bytes(name, dims, recipe, script))
    writer.close()
    return path


def _describe_shape(writer: gguf.GGUFWriter, shape: Shape, mtp: bool) -> None:
    attention = shape.attention
    writer.add_block_count(shape.layers + mtp)
    if mtp:
        writer.add_nextn_predict_layers(1)
    writer.add_context_length(shape.context)
    writer.add_embedding_length(shape.width)
    writer.add_feed_forward_length(shape.ffn_width)
    writer.add_head_count(attention.heads)
    writer.add_head_count_kv(attention.kv_heads)
    writer.add_key_length(attention.head_size)
    writer.add_value_length(attention.head_size)
    writer.add_layer_norm_rms_eps(shape.epsilon)
    writer.add_rope_freq_base(attention.rope_base)
    if attention.yarn:
        writer.add_rope_scaling_type(gguf.RopeScalingType.YARN)
        writer.add_rope_scaling_factor(attention.yarn.factor)
        writer.add_rope_scaling_orig_ctx_len(attention.yarn.original_context)
    if delta := shape.deltanet:
        writer.add_rope_dimension_count(attention.rope_dims)
        writer.add_rope_dimension_sections([11, 11, 10, 0])
        writer.add_full_attention_interval(delta.attention_interval)
        writer.add_ssm_conv_kernel(delta.conv_kernel)
        writer.add_ssm_state_size(delta.head_size)
        writer.add_ssm_inner_size(delta.value_width)
        writer.add_ssm_group_count(delta.key_heads)
        writer.add_ssm_time_step_rank(delta.value_heads)


def _words() -> Iterator[str]:
    """Every run of letters, with and without a space before it, shortest first."""
    for length in count(1):
        for start in (BYTE_ALPHABET[ord(" ")], *string.ascii_lowercase):
            yield from (start + "".join(rest) for rest in product(string.ascii_lowercase, repeat=length))


def _describe_vocabulary(writer: gguf.GGUFWriter, shape: Shape, recipe: Recipe) -> list[int]:
    """Returns the script as a chain of token ids."""
    control = [*CONTROL, *IMAGE_TOKENS] if recipe.vision else CONTROL
    added = [*control, *MARKUP]
    script = ["".join(BYTE_ALPHABET[byte] for byte in piece) for piece in (b"\n", *recipe.script)]
    spare = shape.vocabulary - len(BYTE_ALPHABET) - len(added)
    merges = list(islice(recipe.merges or (f"{word[:-1]} {word[-1]}" for word in _words()), spare - 64))
    tokens = [*BYTE_ALPHABET, *(merge.replace(" ", "") for merge in merges)]
    tokens += [piece for piece in script if piece not in tokens and piece not in added]
    tokens += [f"[PAD{index}]" for index in range(len(tokens), shape.vocabulary - len(added))]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("qwen35" if shape.deltanet else "qwen2")
    writer.add_token_types([1] * len(tokens) + [3] * len(control) + [4] * len(MARKUP))
    tokens += added
    writer.add_token_list(tokens)
    writer.add_token_merges(merges)
    writer.add_bos_token_id(tokens.index("<|endoftext|>"))
    writer.add_eos_token_id(tokens.index("<|im_end|>"))
    writer.add_add_bos_token(False)
    writer.add_chat_template(_template(recipe))
    if len(set(script)) != len(script) or len(tokens) != shape.vocabulary:
        raise ValueError("a script takes at most 64 new pieces, all distinct and none a lone newline")
    return [tokens.index(piece) for piece in (*script, "<|im_end|>")] if recipe.script else []


def _template(recipe: Recipe) -> str:
    template = _TEMPLATE.read_text("utf-8")
    if not recipe.vision:
        return template
    return _IMAGE_MACRO.read_text("utf-8") + re.sub(
        r"(message|messages\[0\])\.content", r"content_of(\1)", template
    )


def _describe_rotation(writer: gguf.GGUFWriter, shapes: dict[str, tuple[int, ...]], recipe: Recipe) -> None:
    names = [
        name
        for name, dims in shapes.items()
        if is_matrix(name, dims) and name != EMBEDDING and not name.endswith(GATES)
    ]
    widths = sorted({shapes[name][1] for name in names})
    key = "prism.hadamard."
    writer.add_uint32(key + "version", recipe.rotation)
    writer.add_uint32(key + "block_size", math.gcd(1024, *widths))
    writer.add_string(key + "transform", "normalized-sylvester-walsh-hadamard")
    writer.add_string(key + "axis", "input-last-dimension")
    writer.add_string(key + "sign_mode", "explicit")
    writer.add_array(key + "sign_widths", widths)
    writer.add_array(key + "sign_values", _random("signs", recipe).choice([-1, 1], sum(widths)).tolist())
    writer.add_array(key + "weight_names", names)
    writer.add_array(key + "inverse_weight_names", [EMBEDDING])
    writer.add_bool(key + "gdn_v_grouped", True)
    if recipe.rotation == 2:
        writer.add_bool(key + "tied_output", True)


def _random(name: str, recipe: Recipe) -> np.random.Generator:
    return np.random.default_rng([recipe.seed, zlib.crc32(name.encode())])


def _packing_of(name: str, dims: tuple[int, ...], recipe: Recipe) -> str:
    if not is_matrix(name, dims):
        return "F32"
    if name.startswith(SHAPES[recipe.size].draft_prefix):
        return recipe.mtp_packing
    if name.endswith(GATES) and recipe.gates != "packed" and recipe.packing != "F32":
        return recipe.gates
    return recipe.packing


def _tensor_bytes(name: str, dims: tuple[int, ...], recipe: Recipe, script: list[int]) -> NDArray[np.uint8]:
    random, packing = _random(name, recipe), _packing_of(name, dims, recipe)
    if packing in ("Q4_0", "Q8_0"):
        values = random.standard_normal(dims, np.float32) * np.float32(dims[1] ** -0.5)
        if script and name.endswith((*_SILENCED, "eh_proj.weight")):
            # It passes the token's embedding on, and so guesses the script.
            values = np.eye(*dims, dtype=np.float32) * np.float32("eh_proj" in name)
        return gguf.quantize(values, gguf.GGMLQuantizationType[packing])
    if not is_matrix(name, dims):
        return pack_floats(_small_tensor(name, dims, recipe, random), "F32")
    if name.endswith(GATES) and recipe.gates != "packed":
        values = random.normal(0, dims[1] ** -0.5, dims).astype(np.float32)
        if recipe.gates == "BF16":
            values = (values.view(np.uint32) & 0xFFFF0000).view(np.float32)
        return pack_floats(values, packing)
    codes, scales = _random_weights(name, dims, recipe)
    if script and name.endswith(_SILENCED):
        scales[:] = 0
    if script and name == OUTPUT:
        # Nothing adds to the residual, so each token's own embedding picks the next.
        codes[script[1:]] = _random_weights(EMBEDDING, dims, recipe)[0][script[:-1]]
        scales[script[1:]] *= 4
    return pack_weights(codes, scales, recipe.ternary, packing)


def _random_weights(
    name: str, dims: tuple[int, ...], recipe: Recipe
) -> tuple[NDArray[np.uint8], NDArray[np.float16]]:
    """Per row and group of 128: the bytes of Q1_0, or if ternary of Q2_0, and the scale."""
    random, groups = _random(name, recipe), (dims[0], dims[1] // 128)
    if recipe.ternary:
        valid = np.array([byte for byte in range(256) if not byte & byte >> 1 & 0x55], np.uint8)
        codes = valid[random.integers(0, len(valid), (*groups, 32), np.uint8)]
    else:
        codes = random.integers(0, 256, (*groups, 16), np.uint8)
    tied = recipe.tied or recipe.rotation == 2
    size = 1.0 if name == EMBEDDING and not tied else dims[1] ** -0.5
    return codes, (size * random.uniform(0.5, 1.5, groups)).astype(np.float16)


def _small_tensor(
    name: str, dims: tuple[int, ...], recipe: Recipe, random: np.random.Generator
) -> NDArray[Any]:
    if name.endswith("ssm_a"):
        return -np.exp(random.uniform(-4, 0, dims))
    if not name.endswith("norm.weight"):
        return random.normal(0, 0.5, dims)
    weights = random.uniform(0.7, 1.3, dims)
    if name.endswith("attn_q_norm.weight"):
        weights *= 3  # attention as sharp as a trained model's, so that a slip in it shows
        if recipe.vision:  # only RoPE's fastest pairs tell an image's rows from its columns
            weights[:8] *= 4
            weights[32:40] *= 4
    if recipe.outliers and name.endswith(("attn_norm.weight", "ffn_norm.weight", "output_norm.weight")):
        weights[7::256] *= 30
        weights /= np.sqrt(np.mean(weights**2))
    return weights


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("size", choices=SHAPES)
    parser.add_argument("path", type=Path)
    parser.add_argument(
        "--packing", default="Q1_0", choices=["Q1_0", "Q2_0_G64", "Q2_0_G128", "PQ2_0", "PTQ1_0"]
    )
    parser.add_argument("--rotation", type=int, default=0, choices=[0, 1, 2], help="its version; 0 is none")
    parser.add_argument("--gates", choices=["packed", "BF16", "F32"], help="the type of alpha and beta")
    parser.add_argument("--mtp", action="store_true", help="add a draft layer")
    parser.add_argument("--vision", action="store_true", help="add the tokens and the template for images")
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    gates = given.gates or ("BF16" if given.rotation else "packed")
    recipe = Recipe(
        given.size,
        given.packing,
        given.packing != "Q1_0",
        given.rotation,
        gates,
        mtp=given.mtp,
        vision=given.vision,
        seed=given.seed,
    )
    print(f"{write_standin(given.path, recipe)}: {given.path.stat().st_size:,} bytes")


if __name__ == "__main__":
    main()
