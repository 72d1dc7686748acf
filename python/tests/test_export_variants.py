"""Ways of writing a model that the random ones do not draw."""

import math

import pytest
import torch
import torch.nn.functional as F
from exported import USER, assert_serves, history, randomized
from torch import nn

CODES, WIDTH, LENGTH = [6, 6, 6], 16, 4
ACTION = {"name": "action", "kind": "ids", "vocab": 3}
PRICE = {"name": "price", "kind": "dense", "dim": 1}
LIKED = history(3) | {"name": "liked"}
PATHWAYS = [USER, history(LENGTH, ACTION, PRICE), LIKED]


class Model(nn.Module):
    """An encoder and a decoder. Each subclass writes one part in another way."""

    def __init__(self):
        super().__init__()
        self.tables = nn.ModuleList(nn.Embedding(6, WIDTH) for _ in CODES)
        self.users, self.positions = nn.Embedding(50, WIDTH), nn.Parameter(torch.randn(40, WIDTH))
        self.start = nn.Parameter(torch.randn(1, 1, WIDTH))
        self.encoder = nn.TransformerEncoderLayer(WIDTH, 2, 24, batch_first=True)
        self.decoder = nn.TransformerDecoderLayer(WIDTH, 2, 24, batch_first=True)
        self.a, self.b = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.heads = nn.Parameter(torch.randn(3, 6, WIDTH) / 2)

    def embed(self, events):
        x = torch.stack([table(events["item"][..., i]) for i, table in enumerate(self.tables)], 2)
        return x, torch.arange(x.shape[1]) < events["length"][:, None]

    def tokens(self, context):
        x, valid = self.embed(context["history"])
        return x.flatten(1, 2), valid.repeat_interleave(3, 1)

    def targets(self, prefix):
        y = [table(code) for table, code in zip(self.tables, prefix.T)]
        return torch.cat([self.start.repeat(len(prefix), 1, 1), torch.stack(y, 1)], 1)

    def decode(self, x, valid, y):
        memory, future = self.encoder(x, src_key_padding_mask=~valid), torch.ones(3, 3).triu(1)
        return self.decoder(y, memory, future.bool(), memory_key_padding_mask=~valid)

    def logits(self, h):
        return torch.einsum("btd,tvd->btv", h, self.heads)

    def forward(self, context, prefix):
        return self.logits(self.decode(*self.tokens(context), self.targets(prefix)))


class WrittenInPlace(Model):
    def tokens(self, context):
        embedded, valid = self.embed(context["history"])
        x = embedded.new_zeros(len(valid), 1 + 4 * LENGTH, WIDTH)
        x[:, 0] = self.users(context["user"]["id"].squeeze(1))
        for level in range(3):
            x[:, 1 + level :: 4] = embedded[:, :, level]
        x[:, 4::4] = self.start
        x += self.positions[: x.shape[1]]
        return x, F.pad(valid.repeat_interleave(4, 1), (1, 0), value=True)


class ChannelsFirst(Model):
    """A projection as a convolution over single tokens, as in SASRec."""

    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Conv1d(WIDTH, 24, 1), nn.Conv1d(24, WIDTH, 1)

    def tokens(self, context):
        x, valid = super().tokens(context)
        x = x + self.down(self.up(x.transpose(1, 2)).relu()).transpose(1, 2)
        return x * valid[..., None] - x.amin(-1, keepdim=True), valid


class RareFunctions(Model):
    """Operators that the graph lacks, and the export writes with those that it has."""

    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(WIDTH)
        self.norm.running_mean.normal_()
        self.norm.running_var.uniform_(0.5, 2)

    def logits(self, h):
        x, size = self.a(h), 1 + h.square()
        terms = [
            -F.elu(x, 0.7) + F.selu(x) + F.hardtanh(x) + x.clamp(min=0.2),
            torch.sub(size.log2(), size.log10(), alpha=0.5) + size.reciprocal() + size.rsqrt(),
            (-size).expm1() + size.log1p() + x.sign() * x.square() / 4,
            torch.where((x >= 0) & ~(h > 1), x * (h - 1), 0.0) + x * (x <= 0),
            x.cumsum(-1) / 4 + x.var(-1, keepdim=True) + x.max(-1, keepdim=True).values,
            x / x.norm(3, -1, keepdim=True) + self.norm(x.transpose(1, 2)).transpose(1, 2),
        ]
        return super().logits(sum(terms) / 8)


class PaddedOnTheLeft(Model):
    def tokens(self, context):
        x, valid = super().tokens(context)
        order = valid.long().argsort(dim=1, stable=True)
        x = x.gather(1, order[..., None].expand_as(x))
        return x + self.positions[: x.shape[1]], valid.gather(1, order)


class TwoPathwaysAndASummary(Model):
    def tokens(self, context):
        (x, valid), (liked, is_liked) = super().tokens(context), self.embed(context["liked"])
        first, always = self.positions[:1].expand(len(x), 1, -1), valid.new_ones(len(x), 1)
        x = torch.cat([first, self.a(liked.mean(2)), first * 2, x], 1)
        valid = torch.cat([always, is_liked, always, valid], 1)
        return x + self.positions[valid.cumsum(1)], valid

    def decode(self, x, valid, y):
        memory = self.encoder(x, src_key_padding_mask=~valid)
        mean = (memory * valid[..., None]).sum(1) / valid.sum(1, keepdim=True).clamp(min=1)
        return torch.tanh(self.b(y.cumsum(1) + memory[:, :1] + mean[:, None]))


class Features(Model):
    def __init__(self):
        super().__init__()
        self.mix = nn.Linear(WIDTH + 3 + 1 + 8, 2 * WIDTH)

    def tokens(self, context):
        events = context["history"]
        (x, valid), action = self.embed(events), events["action"]
        user = self.users(context["user"]["id"])[..., :8].expand(-1, LENGTH, -1)
        one_hot = F.one_hot(action, 3).to(x.dtype)
        parts = [x.amax(2), one_hot, events["price"].abs().log1p(), user]
        x = F.glu(self.mix(torch.cat(parts, -1)))
        return torch.where((action == 2)[..., None], F.softplus(x), F.elu(x)), valid


class DecoderOnlyWithAGap(Model):
    def decode(self, x, valid, y):
        x, valid = torch.cat([x, y], 1), F.pad(valid, (0, 3), value=True)
        future = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).triu(1)
        return self.encoder(x + self.positions[: x.shape[1]], future, ~valid)[:, -3:]


class CosineAttention(Model):
    def __init__(self):
        super().__init__()
        self.temperature = nn.Parameter(torch.ones(2, 1, 1))

    def decode(self, x, valid, y):
        q, k, v = (t.unflatten(-1, (2, -1)) for t in (self.a(y), self.b(x), x))
        scores = torch.einsum("bqhd,bkhd->bhqk", F.normalize(q, dim=-1), F.normalize(k, dim=-1))
        scores = (scores * self.temperature.exp()).masked_fill(~valid[:, None, None], -math.inf)
        return y + torch.einsum("bhqk,bkhd->bqhd", scores.softmax(-1), v).flatten(2)

    def logits(self, h):
        return [-(h[:, i, None] - t.weight).square().sum(-1) / 4 for i, t in enumerate(self.tables)]


class Hstu(Model):
    def __init__(self):
        super().__init__()
        self.uvqk, self.norm = nn.Linear(WIDTH, 4 * WIDTH, False), nn.LayerNorm(WIDTH)
        self.by_distance = nn.Parameter(torch.randn(2 * (3 * LENGTH + 3) - 1))

    def decode(self, x, valid, y):
        order = valid.long().argsort(dim=1, stable=True)
        x = torch.cat([x.gather(1, order[..., None].expand_as(x)), y], 1)
        valid, n = F.pad(valid.gather(1, order), (0, 3), value=True), x.shape[1]
        bias = self.by_distance[torch.arange(n) - torch.arange(n)[:, None] + n - 1]
        mask = (torch.ones(n, n).tril() * valid[:, None, None]).to(x.dtype)
        for out in (self.a, self.b):
            u, *rest = F.silu(self.uvqk(F.layer_norm(x, [WIDTH]))).split(WIDTH, -1)
            v, q, k = (t.view(len(x), n, 2, -1) for t in rest)
            weights = F.silu(torch.einsum("bnhd,bmhd->bhnm", q, k) + bias) / n * mask
            x = x + out(u * self.norm(torch.einsum("bhnm,bmhd->bnhd", weights, v).flatten(2)))
        return x[:, -3:]


class NewestFirst(Model):
    def tokens(self, context):
        x, valid = self.embed(context["history"])
        order = (context["history"]["length"][:, None] - 1 - torch.arange(LENGTH)).clamp(min=0)
        x = x.sum(2).gather(1, order[..., None].expand(-1, -1, WIDTH))
        return x + self.positions[:LENGTH], valid


class PrefixLanguageModel(Model):
    """One stack, in which the history is read both ways."""

    def decode(self, x, valid, y):
        hidden, count = torch.ones(x.shape[1] + 3, x.shape[1] + 3).triu(1).bool(), x.shape[1]
        hidden[:count, :count] = False
        x, padding = torch.cat([x, y], 1), F.pad(~valid, (0, 3))
        return self.encoder(self.encoder(x, hidden, padding), hidden, padding)[:, count:]


class LearnedQueryAndLstm(Model):
    def __init__(self):
        super().__init__()
        self.pool = nn.MultiheadAttention(WIDTH, 2, batch_first=True)
        self.lstm = nn.LSTM(WIDTH, WIDTH, batch_first=True)

    def decode(self, x, valid, y):
        summary = self.pool(self.start.expand(len(x), 1, -1), x, x, ~valid)[0].transpose(0, 1)
        return self.lstm(y, (summary.contiguous(), summary.tanh().contiguous()))[0]


class RoutedInTheOpen(Model):
    """The router and the experts are in no module of their own."""

    def __init__(self):
        super().__init__()
        self.gate, self.experts = (
            nn.Linear(WIDTH, 5),
            nn.Parameter(torch.randn(5, WIDTH, WIDTH) / 4),
        )

    def logits(self, h):
        top, chosen = self.gate(h).topk(2)
        shares = torch.zeros_like(self.gate(h)).scatter(-1, chosen, top.softmax(-1))
        each = torch.einsum("btd,ewd->btew", h, self.experts).tanh()
        return super().logits(h + (shares.unsqueeze(-2) @ each).squeeze(-2))


@pytest.mark.parametrize("kind", [Model, *Model.__subclasses__()])
def test_variant(kind, tmp_path, report):
    torch.manual_seed(0)
    assert_serves(randomized(kind()), CODES, PATHWAYS, tmp_path, report)
