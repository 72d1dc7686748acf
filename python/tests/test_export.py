"""PyTorch's and transformers' own modules, exported and served, and what the export refuses."""

import json
import subprocess
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
import transformers
from binary import BINARY, run, write_json
from exported import USER, assert_serves, history, operators, randomized
from safetensors.torch import load_file, save_file
from test_lazy_decoder import CASES, random_model
from torch import nn

import recogem

CODES, WIDTH, LENGTH = [9, 9, 9], 32, 5
PATHWAYS = [history(LENGTH)]


class Base(nn.Module):
    """A token for each code, after a padding token. `decode` gives a state for each level."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.tokens, self.head = nn.Embedding(29, WIDTH), nn.Linear(WIDTH, 9)

    def forward(self, context, prefix):
        items, offsets = context["history"]["item"], 1 + 9 * torch.arange(3)
        valid = torch.arange(3 * LENGTH) < 3 * context["history"]["length"][:, None]
        source, target = (items + offsets).flatten(1) * valid, prefix + offsets[:-1]
        return self.head(self.decode(source, target, context))


class Transformer(Base):
    def __init__(self, **options):
        super().__init__()
        self.positions = nn.Embedding(3 * LENGTH, WIDTH)
        self.net = nn.Transformer(WIDTH, 4, 2, 2, 48, **options)

    def embed(self, ids):
        x = self.tokens(ids) * WIDTH**0.5 + self.positions(torch.arange(ids.shape[1]))
        return x if self.net.batch_first else x.transpose(0, 1)

    def decode(self, source, target, _):
        x, y = self.embed(source), self.embed(F.pad(target, (1, 0), value=28))
        masks = {"src_key_padding_mask": source == 0, "memory_key_padding_mask": source == 0}
        causal = self.net.generate_square_subsequent_mask(3, dtype=x.dtype)
        h = self.net(x, y, tgt_mask=causal, **masks)
        return h if self.net.batch_first else h.transpose(0, 1)


class T5(Base):
    def __init__(self, **options):
        super().__init__()
        sizes = dict(vocab_size=29, d_model=WIDTH, d_kv=8, d_ff=48, num_layers=2, num_heads=4)
        self.net = transformers.T5Model(transformers.T5Config(**sizes, **options))

    def decode(self, source, target, _):
        start = F.pad(target, (1, 0))
        return self.net(source, source != 0, start, use_cache=False).last_hidden_state


class Seq2Seq(Base):
    """A whole model, which shifts its labels itself. An end token follows the history."""

    def __init__(self):
        super().__init__()
        sizes = dict(vocab_size=29, d_model=WIDTH, d_kv=8, d_ff=48, num_layers=1, num_heads=4)
        config = transformers.T5Config(**sizes, decoder_start_token_id=0)
        self.net, self.head = transformers.T5ForConditionalGeneration(config), nn.Identity()

    def decode(self, source, target, context):
        source = F.pad(source, (0, 1)).scatter(1, 3 * context["history"]["length"][:, None], 28)
        logits = self.net(source, (source != 0).long(), labels=F.pad(target, (0, 1))).logits
        return [logits[:, i, 1 + 9 * i : 10 + 9 * i] for i in range(3)]


class DecoderOnly(Base):
    """The prefix follows the history: `left` of padding moved to the front, `packed` with padding
    moved to the end, or `gap` with padding between them."""

    def __init__(self, family, padding, attention="sdpa", **options):
        super().__init__()
        sizes = dict(vocab_size=29, hidden_size=WIDTH, num_hidden_layers=2, num_attention_heads=4)
        config = transformers.AutoConfig.for_model(
            family, **sizes, **options, initializer_range=0.2
        )
        self.net = transformers.AutoModel.from_config(config, attn_implementation=attention)
        self.padding = padding

    def decode(self, source, target, _):
        count, places = (source != 0).sum(1, keepdim=True), torch.arange(3 * LENGTH)
        if self.padding == "left":
            source = source.gather(1, (places + count) % len(places))
        ids, rows = (
            torch.cat([source, target], 1),
            len(places) + torch.arange(-1, 2).expand(len(count), 3),
        )
        if self.padding == "packed":
            rows = count + torch.arange(-1, 2)
            ids = F.pad(source, (0, 2)).scatter(1, rows[:, 1:], target)
        elif self.padding == "gap":
            rows = torch.cat([count - 1, rows[:, 1:]], 1)
        mask = ids != 0
        positions = (mask.cumsum(1) - 1).clamp(min=0) if self.padding == "gap" else None
        mask = None if self.padding == "packed" else mask
        h = self.net(
            inputs_embeds=self.tokens(ids),
            attention_mask=mask,
            position_ids=positions,
            use_cache=False,
        )
        return h.last_hidden_state.gather(1, rows[..., None].expand(-1, -1, WIDTH))


class Pooled(Base):
    """No attention: the history's mean, the newest item and a user, and a GRU over the levels."""

    def __init__(self):
        super().__init__()
        self.users, self.gru = nn.Embedding(50, WIDTH), nn.GRUCell(WIDTH, WIDTH)
        self.norm = nn.BatchNorm1d(WIDTH)

    def decode(self, source, target, context):
        x = self.tokens(source.view(-1, LENGTH, 3)).sum(2)
        valid = (source[:, ::3] != 0)[..., None]
        newest = x[torch.arange(len(x)), context["history"]["length"] - 1]
        mean = (x * valid).sum(1) / valid.sum(1)
        states = [self.norm(mean + newest * self.users(context["user"]["id"][:, 0]))]
        for code in target.T:
            states.append(self.gru(self.tokens(code), states[-1]))
        return F.normalize(torch.stack(states, 1), dim=-1) / 0.1


LLAMA = dict(intermediate_size=48, num_key_value_heads=2)
EXPERTS = dict(num_experts=4, num_experts_per_tok=2, moe_intermediate_size=24, head_dim=8)
MODELS = {
    "post-norm": lambda: Transformer(batch_first=True),
    "pre-norm-sequence-first": lambda: Transformer(norm_first=True, activation="gelu"),
    "t5": lambda: T5(feed_forward_proj="gated-gelu"),
    "t5-with-labels": Seq2Seq,
    "gpt2-left": lambda: DecoderOnly("gpt2", "left"),
    "gpt2-packed-eager": lambda: DecoderOnly("gpt2", "packed", "eager"),
    "llama-gap": lambda: DecoderOnly("llama", "gap", **LLAMA),
    "llama-left-eager": lambda: DecoderOnly("llama", "left", "eager", **LLAMA),
    "mistral-window": lambda: DecoderOnly("mistral", "left", sliding_window=4, **LLAMA),
    "qwen3-experts": lambda: DecoderOnly("qwen3_moe", "packed", **LLAMA, **EXPERTS),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_stock_module_is_served_by_the_fast_operators(name, tmp_path, report):
    graph = assert_serves(randomized(MODELS[name]()), CODES, PATHWAYS, tmp_path, report)
    used = Counter(operators(graph))
    assert not used.keys() & {"reduce", "select", "concat", "activate"}
    # At most the sum of a token's and a position's rows, once in each part.
    assert used["map"] <= 4 and used["ffn"] + used["experts"] > 0


def test_a_model_with_no_attention(tmp_path, report):
    graph = assert_serves(randomized(Pooled()), CODES, [USER, *PATHWAYS], tmp_path, report)
    assert [sequence["min_len"] for sequence in graph["sequences"]] == [1, 1]


@pytest.mark.parametrize("case", ["plain", "grouped-split-layers", "experts", "one-level"])
def test_the_lazy_decoder_has_its_importers_operators(case, tmp_path, report):
    config = CASES[case][0]
    model = random_model(config).eval()
    model.save(tmp_path / "saved")
    pathways = json.loads((tmp_path / "saved/config.json").read_text())["pathways"]
    graph = assert_serves(model, config.sid_vocab, pathways, tmp_path, report)
    version = ["--store", tmp_path / "store", "--version", "imported"]
    run("build", tmp_path / "saved", "--catalog", tmp_path / "catalog.json", *version)
    imported = json.loads(run("inspect", "--json", *version))["graph"]
    assert Counter(n["op"] for n in graph["steps"][-1]) - Counter(["constant"]) == Counter(
        n["op"] for n in imported["step"] if n["op"] != "token" or len(config.sid_vocab) > 1
    )
    assert all(sequence["min_len"] == 0 for sequence in graph["sequences"])
    assert recogem.compare(model, tmp_path / "store", "imported") < 1e-4


def test_the_softmax_may_span_a_shared_vocabulary(tmp_path, report):
    class Shared(Transformer):
        def forward(self, context, prefix):
            log_probabilities = super().forward(context, prefix).log_softmax(-1)
            return [log_probabilities[:, i, 1 + 9 * i : 10 + 9 * i] for i in range(3)]

    model = Shared(batch_first=True)
    model.head = nn.Linear(WIDTH, 29)
    assert_serves(randomized(model), CODES, PATHWAYS, tmp_path, report, normalized=True)
    assert recogem.compare(model, tmp_path / "store", "test") < 1e-4


def build(folder, *args):
    command = [BINARY, "build", *args, "--store", folder / "store"]
    return subprocess.run(command, capture_output=True, text=True)


def test_a_refit_keeps_the_contract_and_changed_weights_are_refused(tmp_path):
    model = DecoderOnly("gpt2", "left")
    for parameter in model.net.parameters():
        parameter.zero_()
    recogem.export(model, tmp_path / "untrained", codes=CODES, pathways=PATHWAYS)
    assert model.training
    for parameter in model.parameters():
        parameter.normal_(std=0.3)
    recogem.export(model.bfloat16(), tmp_path / "trained", codes=CODES, pathways=PATHWAYS)
    graphs = {(tmp_path / name / "graph.json").read_text() for name in ("untrained", "trained")}
    assert len(graphs) == 1
    catalog = write_json(tmp_path / "catalog.json", {"a": [1, 2, 3], "b": [4, 5, 6]})
    first = build(tmp_path, tmp_path / "untrained", "--catalog", catalog, "--version", "v1")
    file = tmp_path / "trained/model.safetensors"
    refit = build(tmp_path, file, "--from", "v1", "--version", "v2")
    assert (first.returncode, refit.returncode) == (0, 0), first.stderr + refit.stderr
    assert recogem.compare(model, tmp_path / "store", "v2") < 1e-3
    with pytest.raises(ValueError, match="v1 is not this model"):
        recogem.compare(model, tmp_path / "store", "v1")

    weights = {name: tensor.clone() for name, tensor in load_file(file).items()}
    weights["head.bias"][0] += 0.1
    save_file(weights, file)
    changed = build(tmp_path, tmp_path / "trained", "--from", "v1", "--version", "v3")
    assert changed.returncode == 1 and "does not reproduce the exported model" in changed.stderr


def test_a_folder_with_other_weights_is_left_alone(tmp_path):
    (tmp_path / "model.safetensors").write_text("trained for a week")
    with pytest.raises(FileExistsError, match="name another folder"):
        recogem.export(Transformer(), tmp_path, codes=CODES, pathways=PATHWAYS)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["trained for a week"]


def test_a_version_that_reads_tokens_is_compared_with_transformers(tmp_path):
    sizes = dict(vocab_size=29, d_model=WIDTH, d_kv=8, d_ff=48, num_layers=1, num_heads=2)
    config = transformers.T5Config(**sizes, decoder_start_token_id=0)
    model = transformers.T5ForConditionalGeneration(config)
    model.save_pretrained(tmp_path / "model")
    catalog = write_json(tmp_path / "catalog.json", {"a": [1, 2, 3], "b": [4, 5, 6]})
    policy = {"tokens": [1, 10, 19], "max_history": 4, "softmax": "legal", "temperature": 2}
    files = ["--catalog", catalog, "--policy", write_json(tmp_path / "policy.yaml", policy)]
    run("build", tmp_path / "model", *files, "--store", tmp_path / "store", "--version", "v1")
    assert recogem.compare(model, tmp_path / "store", "v1") < 1e-4
    stored = json.loads(run("inspect", "--json", "--store", tmp_path / "store", "--version", "v1"))
    assert recogem.compare(model, tmp_path / "store", stored["digest"]) < 1e-4
    model.decoder.register_forward_hook(lambda _, __, out: type(out)(2 * out.last_hidden_state))
    with pytest.raises(ValueError, match="v1 is not this model"):
        recogem.compare(model, tmp_path / "store", "v1")


class Faulty(Base):
    def __init__(self, fault):
        super().__init__()
        self.fault, self.layer = fault, nn.TransformerDecoderLayer(WIDTH, 4, 48, batch_first=True)

    def decode(self, source, target, _):
        x, y = self.tokens(source), self.tokens(F.pad(target, (1, 0)))
        causal, padding = nn.Transformer.generate_square_subsequent_mask(3), source == 0
        if self.fault == "branch" and source.max() > 5:
            x = 2 * x
        elif self.fault == "sort":
            x = x.sort(-1).values
        elif self.fault == "neighbour":
            x = x + F.pad(x, (0, 0, 3, -3))
        elif self.fault == "combined":
            y = self.tokens(F.pad(target.cumsum(1) % 29, (1, 0)))
        elif self.fault == "content":
            padding = source < 3
        elif self.fault == "numpy":
            x = x + torch.from_numpy(source.numpy())[..., None]
        elif self.fault == "dropout":
            x = F.dropout(x, 0.1)
        causal = None if self.fault == "future" else causal
        padding = None if self.fault == "padding" else padding
        h = self.layer(y, x, tgt_mask=causal, memory_key_padding_mask=padding)
        return h[:, :2] if self.fault == "levels" else h


FAULTS = {
    "branch": r"control flow .*\n.*test_export.py:\d+: `if self.fault == \"branch\"",
    "sort": r"aten.sort.*\n.*test_export.py:\d+: `x = x.sort",
    "neighbour": r"different ways for different events.*\n.*test_export.py:\d+: `x = x \+ F.pad",
    "combined": r"several of a request's IDs.*\n.*module `tokens`.*test_export.py:\d+: `y = ",
    "content": r"depends on the events themselves\n.*module `layer.multihead_attn`",
    "numpy": r"cannot trace this.*\n.*test_export.py:\d+: `x = x \+ torch.from_numpy",
    "dropout": r"random even in eval mode\n.*`x = F.dropout",
    "future": r"not yet chosen.*\n.*module `layer.self_attn`.*\n.*causal mask",
    "padding": r"include padding.*\n.*module `layer.multihead_attn`.*\n.*Mask the padding",
    "levels": r"logits of the shapes",
}


@pytest.mark.parametrize("fault", FAULTS)
def test_what_cannot_run_is_refused_with_its_place(fault, tmp_path):
    with pytest.raises(recogem.ExportError, match=FAULTS[fault]):
        recogem.export(Faulty(fault), tmp_path / "model", codes=CODES, pathways=PATHWAYS)
    assert not (tmp_path / "model").exists()
