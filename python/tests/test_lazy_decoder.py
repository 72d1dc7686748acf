"""Random lazy decoders against the PyTorch reference, over every option and ragged batches."""

import json
import random

import pytest
import torch
from agreement import assert_agrees
from binary import recommend, write_json
from oracle import Search, random_sids

from recogem.lazy_decoder import Config, Field, LazyDecoder, Moe, Pathway

HISTORY = [Pathway("history", 11, [Field("item", "sid", 7)])]
PATHWAYS = [
    Pathway("profile", 3, [Field("age", "ids", 5, 9), Field("taste", "dense", 3)]),
    Pathway(
        "recent",
        9,
        [Field("dwell", "dense", 2), Field("item", "sid", 6), Field("action", "ids", 3, 4)],
    ),
    Pathway("lifelong", 150, [Field("item", "sid", 5)]),
]


def config(**changes):
    sizes = dict(d_model=72, layers=2, heads=3, ffn_width=53, sid_vocab=[19, 37, 11], kv_groups=3)
    return Config(**{**sizes, "pathways": HISTORY, **changes})


CASES = {
    "plain": (config(), torch.float32, {"beam": 13}),
    "pathways": (config(pathways=PATHWAYS, kv_groups=1), torch.float16, {"beam": [5, 23, 9]}),
    "grouped-split-layers": (
        config(d_model=48, heads=6, kv_groups=2, layers=5, kv_layers=3, kv_split=2, norm_eps=0.01),
        torch.bfloat16,
        {"beam": 17, "softmax": "legal"},
    ),
    "experts": (
        config(layers=3, kv_layers=2, moe=Moe(1, 7, 3, 21, 13), pathways=PATHWAYS[:2]),
        torch.bfloat16,
        {"beam": 31, "softmax": "level"},
    ),
    "one-expert-each": (
        config(moe=Moe(0, 3, 1, 40, 9), kv_split=2, sid_vocab=[5, 3, 7, 4, 6]),
        torch.float32,
        {"beam": 6, "constrain": False},
    ),
    "wide-heads-and-beam": (
        config(d_model=272, heads=2, kv_groups=1, layers=1, ffn_width=601, sid_vocab=[301, 75]),
        torch.bfloat16,
        {"beam": 157, "constrain": False},
    ),
    "one-level": (config(sid_vocab=[45], layers=1), torch.float16, {"beam": 64}),
    # On Hopper, small batches project their queries inside the attention.
    "heads-of-64": (
        config(d_model=192, kv_groups=1, pathways=PATHWAYS[2:], sid_vocab=[97, 37, 11]),
        torch.bfloat16,
        {"beam": 90, "max_batch": 2},
    ),
    # On a GPU, few beams attend to a long context in runs.
    "long-context": (
        config(pathways=[Pathway("lifelong", 1100, [Field("item", "sid", 5)])], kv_groups=1),
        torch.bfloat16,
        {"beam": 9, "max_batch": 2},
    ),
    # Two requests have enough rows for Hopper's tiles of half a head, and its narrow last tiles.
    "heads-of-128": (
        config(
            d_model=1408,
            heads=11,
            kv_groups=1,
            layers=1,
            sid_vocab=[67, 61, 11],
            moe=Moe(0, 4, 2, 64, 32),
        ),
        torch.bfloat16,
        {"beam": 4000, "max_batch": 2, "constrain": False},
    ),
}
# A request asks for no wider a beam, which keeps the reference quick.
WIDEST = 160


def random_model(config):
    torch.manual_seed(0)
    model = LazyDecoder(config).eval()
    for name, tensor in model.state_dict().items():
        if tensor.ndim == 1:  # Norms start at one and router biases at zero, which hides mistakes.
            tensor += 0.2 * torch.randn_like(tensor)
        elif name.startswith("heads."):
            tensor.normal_(std=2 * config.d_model**-0.5)
    return model


def random_features(rng, config, items, fill):
    def value(field):
        if field.kind == "dense":
            return [rng.randint(-64, 64) / 32 for _ in range(field.dim)]
        return rng.choice(items) if field.kind == "sid" else rng.randrange(field.vocab)

    def events(pathway):
        length = fill(pathway.max_len)
        return {field.name: [value(field) for _ in range(length)] for field in pathway.fields}

    return {pathway.name: events(pathway) for pathway in config.pathways}


def context(config, features, catalog, dtype):
    """A batch of one. The reference needs a column of padding where a pathway is empty."""

    def tensor(field, values):
        if field.kind == "dense":
            return torch.tensor([values + [[0] * field.dim]], dtype=dtype)
        if field.kind == "sid":
            return torch.tensor([[catalog[i] for i in values] + [[0] * len(config.sid_vocab)]])
        return torch.tensor([values + [0]])

    def events(pathway):
        given = features[pathway.name]
        length = torch.tensor([len(given[pathway.fields[0].name])])
        return {"length": length} | {f.name: tensor(f, given[f.name]) for f in pathway.fields}

    return {pathway.name: events(pathway) for pathway in config.pathways}


@pytest.mark.parametrize("case", CASES)
def test_random_checkpoint(case, tmp_path, report):
    config, dtype, policy = CASES[case]
    rng = random.Random(case)
    random_model(config).to(dtype).save(tmp_path / "model")
    codes = [range(size) for size in config.sid_vocab]
    sids = random_sids(rng, codes, 500)
    catalog = {f"item-{i}": sid for i, sid in enumerate(sorted(sids))}
    beam = policy["beam"] if isinstance(policy["beam"], list) else [policy["beam"]]
    how = {key: value for key, value in policy.items() if key != "max_batch"} | {"beam": beam}
    search = Search([{c: c for c in level} for level in codes], sids, **how)

    def ragged(most):
        return rng.choice([0, 1, *rng.choices(range(most + 1), k=4)])

    fills = [lambda most: most, lambda _: 0] + [ragged] * 30
    features = [random_features(rng, config, list(catalog), fill) for fill in fills]
    widest = min(max(beam), WIDEST)
    caps = [widest, widest, 1, 2, *rng.choices([widest, widest, 5], k=28)]
    answers = recommend(
        tmp_path,
        tmp_path / "model",
        write_json(tmp_path / "catalog.json", catalog),
        write_json(tmp_path / "policy.yaml", {"max_batch": 7, "top_k": widest} | policy),
        [{"features": given, "beam": cap} for given, cap in zip(features, caps)],
    )

    def bind(model, request):
        one = context(config, features[request], catalog, model.heads[0].weight.dtype)

        def logits(prefixes):
            def repeat(events):
                return {k: v.expand(len(prefixes), *v.shape[1:]) for k, v in events.items()}

            return model({name: repeat(events) for name, events in one.items()}, prefixes)[-1]

        return logits

    assert_agrees(answers, search, LazyDecoder.load(tmp_path / "model"), bind, caps, report)


def test_a_checkpoint_with_a_sid_space_label_loads(tmp_path):
    LazyDecoder(config()).save(tmp_path)
    saved = json.loads((tmp_path / "config.json").read_text())
    write_json(tmp_path / "config.json", saved | {"sid_space": "march"})
    assert LazyDecoder.load(tmp_path).config == config()
