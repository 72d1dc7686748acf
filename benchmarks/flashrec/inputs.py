"""The checkpoint, catalog and prompts that both engines get."""

from __future__ import annotations

import json
import random
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import torch
from safetensors.torch import save_file
from tokenizers import AddedToken, Tokenizer, models, pre_tokenizers

# The vocabulary is the words, then three levels of codes, then the two tokens around a SID.
WORDS, CODES = 151_936, 8192
BEGIN = WORDS + 3 * CODES
VOCAB = -(-(BEGIN + 2) // 128) * 128
HEAD_DIM = 128

# The cases that run at each beam. FlashRec does not run `online`.
CASES = {50: ["A", "B", "C"], 512: ["A", "B"], 256: ["online"]}
MAX_CONTEXT = 2560
# Case C's users, whose histories are case A's first prompts.
USERS = 32
# The cases and numbers of the prompts whose answers are compared, at this beam.
CHECKED = [(case, number) for case in "AB" for number in range(4)]
CHECKED_BEAM = 50


@dataclass(frozen=True)
class Size:
    layers: int
    width: int
    ffn_width: int
    heads: int
    kv_heads: int
    items: int


FULL = Size(layers=28, width=2048, ffn_width=6144, heads=16, kv_heads=8, items=1_500_000)
TINY = Size(layers=2, width=32, ffn_width=32, heads=1, kv_heads=1, items=20_000)


def words(seed: str, count: int) -> list[int]:
    return random.Random(seed).choices(range(WORDS), k=count)


@cache
def history(user: int) -> list[int]:
    return prompt("A", user)


def prompt(case: str, number: int) -> list[int]:
    seed = f"{case}{number}"
    if case == "B":
        return [*words("instruction", 100), *words(seed, 199), BEGIN]
    if case == "C":
        return [*history(number % USERS), *words(seed, 14), BEGIN]
    return [*words(seed, 2464 if case == "A" else 4999), BEGIN]


def write_model(folder: Path, size: Size, device: str) -> None:
    config = {
        "architectures": ["Qwen3ForCausalLM"],
        "model_type": "qwen3",
        "vocab_size": VOCAB,
        "hidden_size": size.width,
        "intermediate_size": size.ffn_width,
        "num_hidden_layers": size.layers,
        "num_attention_heads": size.heads,
        "num_key_value_heads": size.kv_heads,
        "head_dim": HEAD_DIM,
        "hidden_act": "silu",
        "rms_norm_eps": 1e-6,
        "rope_theta": 1e6,
        "max_position_embeddings": 40960,
        "tie_word_embeddings": True,
    }
    (folder / "config.json").write_text(json.dumps(config))
    layer = {
        "self_attn.q_proj": [size.heads * HEAD_DIM, size.width],
        "self_attn.k_proj": [size.kv_heads * HEAD_DIM, size.width],
        "self_attn.v_proj": [size.kv_heads * HEAD_DIM, size.width],
        "self_attn.o_proj": [size.width, size.heads * HEAD_DIM],
        "mlp.gate_proj": [size.ffn_width, size.width],
        "mlp.up_proj": [size.ffn_width, size.width],
        "mlp.down_proj": [size.width, size.ffn_width],
        "self_attn.q_norm": [HEAD_DIM],
        "self_attn.k_norm": [HEAD_DIM],
        "input_layernorm": [size.width],
        "post_attention_layernorm": [size.width],
    }
    shapes = {"embed_tokens": [VOCAB, size.width], "norm": [size.width]}
    for index in range(size.layers):
        shapes |= {f"layers.{index}.{name}": shape for name, shape in layer.items()}

    def draw(shape: list[int]) -> torch.Tensor:
        values = torch.ones(shape) if len(shape) == 1 else torch.randn(shape, device=device) * 0.02
        return values.bfloat16().cpu()

    torch.manual_seed(0)
    tensors = {f"model.{name}.weight": draw(shape) for name, shape in shapes.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    torch.cuda.empty_cache()


def write_tokenizer(folder: Path) -> None:
    tokenizer = Tokenizer(models.WordLevel({f"w{word}": word for word in range(WORDS)}, "w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    codes = [f"<s_{level}_{code}>" for level in "abc" for code in range(CODES)]
    added = [*codes, "<|sid_begin|>", "<|sid_end|>"]
    tokenizer.add_tokens([AddedToken(token, normalized=False) for token in added])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')


def write_catalogs(folder: Path, items: int) -> None:
    """The same SIDs twice: as CSV for recogem, and as JSON for FlashRec."""
    drawn = random.Random(0).sample(range(CODES**3), items)
    sids = [f"{n // CODES**2},{n // CODES % CODES},{n % CODES}" for n in drawn]
    rows = "".join(f"{item},{sid}\n" for item, sid in enumerate(sids))
    (folder / "catalog.csv").write_text(f"item_id,sid_0,sid_1,sid_2\n{rows}")
    (folder / "catalog.json").write_text(json.dumps(dict.fromkeys(sids, 0)))


def write_inputs(folder: Path, size: Size, device: str) -> None:
    (folder / "model").mkdir()
    write_model(folder / "model", size, device)
    write_tokenizer(folder / "model")
    write_catalogs(folder, size.items)
