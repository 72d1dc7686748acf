"""Models drawn at random from the parts that people write, each spelt as they would spell it."""

import math

import torch
import torch.nn.functional as F
from binary import DEVICE
from exported import USER, history
from torch import nn

# A GPU takes only multiples of 8.
HEAD_SIZES = [8, 12 if DEVICE == "cpu" else 24, 16]


class SpeltRms(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(width))

    def forward(self, x):
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-5) * (1 + self.weight)


class SpeltLayerNorm(nn.Module):
    """As in the Annotated Transformer. Its epsilon is outside the root, so no `norm` is equal."""

    def __init__(self, width):
        super().__init__()
        self.a, self.b = nn.Parameter(torch.ones(width)), nn.Parameter(torch.zeros(width))

    def forward(self, x):
        return self.a * (x - x.mean(-1, keepdim=True)) / (x.std(-1, keepdim=True) + 1e-2) + self.b


def spelt_gelu(x):
    return 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


NORMS = [nn.LayerNorm, lambda width: nn.RMSNorm(width, 1e-6), SpeltRms, SpeltLayerNorm]
ACTIVATIONS = [F.relu, F.gelu, F.silu, spelt_gelu, F.mish, F.leaky_relu, lambda x: F.relu(x) ** 2]


class Ffn(nn.Module):
    def __init__(self, rng, width):
        super().__init__()
        self.gated, self.activation = rng.random() < 0.5, rng.choice(ACTIVATIONS)
        hidden, bias = rng.choice([20, 48]), rng.random() < 0.5
        self.up = nn.Linear(width, hidden * (1 + self.gated), bias)
        self.down = nn.Linear(hidden, width, bias)

    def forward(self, x):
        if not self.gated:
            return self.down(self.activation(self.up(x)))
        gate, up = self.up(x).chunk(2, -1)
        return self.down(self.activation(gate) * up)


class SwiGlu(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.w1, self.w2 = nn.Linear(width, 24, False), nn.Linear(24, width, False)
        self.w3 = nn.Linear(width, 24, False)

    def forward(self, x):
        return self.w2(F.silu(self.w1(x)) * self.w3(x))


class Mixture(nn.Module):
    """Sends each row to its experts with a loop that cannot be traced, or weighs all of them."""

    def __init__(self, rng, width):
        super().__init__()
        self.top_k, self.normalize = rng.choice([None, 1, 2]), rng.random() < 0.5
        is_swiglu, state = rng.random() < 0.6, rng.getstate()
        self.experts = nn.ModuleList()
        for _ in range(4):
            rng.setstate(state)
            self.experts.append(SwiGlu(width) if is_swiglu else Ffn(rng, width))
        self.router = nn.Linear(width, 4, bias=rng.random() < 0.3)

    def forward(self, x):
        shares = self.router(x).softmax(-1)
        if not self.top_k:
            return (torch.stack([e(x) for e in self.experts], -1) * shares[..., None, :]).sum(-1)
        shares, chosen = shares.flatten(0, -2).topk(self.top_k)
        shares = shares / shares.sum(-1, keepdim=True) if self.normalize else shares
        rows = x.flatten(0, -2)
        out = torch.zeros_like(rows)
        for number, expert in enumerate(self.experts):
            row, slot = torch.where(chosen == number)
            if len(row):
                out.index_add_(0, row, expert(rows[row]) * shares[row, slot, None])
        return out.view_as(x)


def rotate(x, positions, style):
    """`x` is [batch, heads, tokens, width]."""
    turned = x.shape[-1] // 4 * 2 if style == "partial" else x.shape[-1]
    angles = positions[:, None, :, None] * 100 ** (-torch.arange(0, turned, 2) / turned)
    cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
    if style == "complex":
        pairs = torch.view_as_complex(x.float().unflatten(-1, (-1, 2)).contiguous())
        turns = torch.polar(torch.ones_like(angles), angles)
        return torch.view_as_real(pairs * turns).flatten(-2).type_as(x)
    if style == "interleaved":
        a, b = x[..., 0::2], x[..., 1::2]
        return torch.stack([a * cos - b * sin, a * sin + b * cos], -1).flatten(-2)
    (a, b), rest = x[..., :turned].chunk(2, -1), x[..., turned:]
    cos, sin = torch.cat([cos, cos], -1), torch.cat([sin, sin], -1)
    return torch.cat([x[..., :turned] * cos + torch.cat([-b, a], -1) * sin, rest], -1)


class Attention(nn.Module):
    def __init__(self, rng, width, positions=None):
        super().__init__()
        self.positions, self.heads = positions, rng.choice([2, 4])
        styles = ["sdpa", "matmul", "einsum", "pointwise"]
        self.style = rng.choice(styles + ["module"] * (positions not in ROTARY))
        if positions == "relative":
            self.table = nn.Embedding(11, self.heads)
        if self.style == "module":
            self.module = nn.MultiheadAttention(width, self.heads, batch_first=True)
            self.need_weights = rng.random() < 0.5
            return
        self.groups, self.dim = rng.choice([1, 2, self.heads]), rng.choice(HEAD_SIZES)
        inner, bias = self.heads * self.dim, rng.random() < 0.5
        self.q, self.out = nn.Linear(width, inner, bias), nn.Linear(inner, width, bias)
        self.kv = nn.Linear(width, 2 * self.groups * self.dim, rng.random() < 0.5)
        self.head_norm = rng.choice(NORMS)(self.dim) if rng.random() < 0.25 else nn.Identity()
        self.gate = (
            nn.Linear(width, rng.choice([self.heads, inner])) if rng.random() < 0.3 else None
        )

    def bias(self, positions, like):
        if self.positions not in ("relative", "alibi"):
            return like.new_zeros(())
        distance = positions[:, None, :] - positions[:, :, None]
        if self.positions == "relative":
            return self.table(distance.clamp(-5, 5) + 5).permute(0, 3, 1, 2)
        slopes = 0.5 ** torch.arange(1, self.heads + 1)
        return (-distance.abs()[:, None] * slopes[:, None, None]).to(like.dtype)

    def forward(self, x, memory, visible, positions):
        """`visible` is [batch, queries, keys]."""
        bias, hidden = self.bias(positions, x), ~visible[:, None]
        if self.style == "module":
            mask = torch.where(hidden, -1e9, bias).expand(-1, self.heads, x.shape[1], -1)
            options = {"attn_mask": mask.flatten(0, 1), "need_weights": self.need_weights}
            return self.module(x, memory, memory, **options)[0]
        q = self.head_norm(self.q(x).unflatten(-1, (self.heads, -1))).transpose(1, 2)
        k, v = self.kv(memory).unflatten(-1, (2, self.groups, -1)).permute(2, 0, 3, 1, 4)
        if self.positions in ROTARY:
            q, k = rotate(q, positions, self.positions), rotate(k, positions, self.positions)
        if self.style == "sdpa":
            mask = torch.where(hidden, -math.inf, bias) if bias.ndim else ~hidden
            y = F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)
        else:
            k, v = (t.repeat_interleave(self.heads // self.groups, 1) for t in (k, v))
            if self.style == "matmul":
                scores = q @ k.transpose(-2, -1) / math.sqrt(self.dim) + bias
                y = scores.masked_fill(hidden, -1e9).softmax(-1) @ v
            elif self.style == "einsum":
                scores = (
                    torch.einsum("bhqd,bhkd->bhqk", q * 0.3, k) + bias - 1e4 * hidden.to(x.dtype)
                )
                y = torch.einsum("bhqk,bhkd->bhqd", scores.softmax(-1), v)
            else:
                y = (F.silu(q @ k.mT + bias) / 10 * ~hidden) @ v
        y = y.transpose(1, 2)
        if self.gate:
            y = y * self.gate(x).sigmoid().unflatten(-1, (self.heads, -1))
        return self.out(y.flatten(2))


ROTARY = ("half", "interleaved", "complex", "partial")


class Block(nn.Module):
    def __init__(self, rng, width, positions, cross):
        super().__init__()
        self.attention = Attention(rng, width, positions)
        self.cross = Attention(rng, width) if cross else None
        self.ffn = Mixture(rng, width) if rng.random() < 0.3 else Ffn(rng, width)
        self.norms = nn.ModuleList(rng.choice(NORMS)(width) for _ in range(3))
        self.norm_first = rng.random() < 0.5
        self.scale = nn.Parameter(torch.ones(rng.choice([1, width]))) if rng.random() < 0.3 else 1

    def add(self, x, norm, layer):
        return x + self.scale * layer(norm(x)) if self.norm_first else norm(x + layer(x))

    def forward(self, x, visible, positions, memory=None, memory_visible=None):
        x = self.add(x, self.norms[0], lambda x: self.attention(x, x, visible, positions))
        if self.cross:
            x = self.add(x, self.norms[1], lambda x: self.cross(x, memory, memory_visible, None))
        return self.add(x, self.norms[2], self.ffn)


class RandomModel(nn.Module):
    def __init__(self, rng):
        super().__init__()
        width = self.width = rng.choice([16, 24, 32])
        self.codes = [rng.choice([7, 12, 33]) for _ in range(rng.choice([2, 3, 3, 4]))]
        self.decoder_only, self.window = rng.random() < 0.5, rng.choice([None, None, 4])
        self.events = rng.choice(["tokens", "tokens", "sum", "concat"])
        self.separator = self.events == "tokens" and rng.random() < 0.5
        self.actions, self.user = rng.random() < 0.5, rng.choice([None, "token", "added"])
        self.start_token = not self.decoder_only or rng.random() < 0.5
        self.positions = rng.choice([None, "learned", "sinusoid", "relative", "alibi", *ROTARY])
        self.head = rng.choice(["shared", "tied", "each"])

        actions = [{"name": "action", "kind": "ids", "vocab": 4}] * self.actions
        prices = [{"name": "price", "kind": "dense", "dim": 3}] * (self.events == "concat")
        self.pathways = [USER] * bool(self.user) + [history(rng.choice([3, 6]), *actions, *prices)]
        offsets = torch.tensor([0, *self.codes[:-1]]).cumsum(0) + 1
        self.register_buffer("offsets", offsets)
        self.starts = offsets.tolist()
        self.tokens = nn.Embedding(1 + sum(self.codes), width)
        self.action, self.users = nn.Embedding(4, width), nn.Embedding(7, width)
        self.mix = nn.Linear(len(self.codes) * width + 3, width)
        self.special = nn.Parameter(torch.randn(2, width))
        self.learned = nn.Embedding(64, width)
        layers = range(rng.choice([1, 2]))
        self.encoder = nn.ModuleList(Block(rng, width, self.positions, False) for _ in layers)
        self.decoder = nn.ModuleList(Block(rng, width, self.positions, True) for _ in layers)
        self.norm = rng.choice(NORMS)(width)
        self.shared = nn.Linear(width, 1 + sum(self.codes))
        self.heads = nn.ModuleList(nn.Linear(width, n, rng.random() < 0.5) for n in self.codes)

    def embed_history(self, events):
        x = self.tokens(events["item"] + self.offsets)
        valid = torch.arange(x.shape[1]) < events["length"][:, None]
        if self.events == "sum":
            x = x.sum(2, keepdim=True)
        elif self.events == "concat":
            x = self.mix(torch.cat([x.flatten(2), events["price"]], -1))[:, :, None]
        if self.separator:
            x = torch.cat([x, self.special[0].expand(*x.shape[:2], 1, -1)], 2)
        if self.actions:
            x = x + self.action(events["action"])[:, :, None]
        return x.flatten(1, 2), valid.repeat_interleave(x.shape[2], 1)

    def run(self, blocks, x, valid, causal, *memory):
        positions = (valid.cumsum(1) - 1).clamp(min=0)
        if self.positions == "learned":
            x = x + self.learned(positions)
        elif self.positions == "sinusoid":
            angles = positions[..., None] * 100 ** (-torch.arange(0, self.width, 2) / self.width)
            x = x * 2 + torch.stack([angles.sin(), angles.cos()], -1).flatten(2).to(x.dtype)
        visible = valid[:, None, :]
        if causal:
            visible = visible & torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).tril()
            if self.window:
                visible = visible & (positions[:, :, None] - positions[:, None, :] < self.window)
        for block in blocks:
            x = block(x, visible, positions, *memory)
        return x

    def forward(self, context, prefix):
        x, valid = self.embed_history(context["history"])
        y = self.tokens(prefix + self.offsets[:-1])
        if self.start_token:
            y = torch.cat([self.special[1].expand(len(y), 1, -1), y], 1)
        always = torch.ones(y.shape[:2], dtype=torch.bool)
        user = self.users(context["user"]["id"] % 7) if self.user else None
        if self.user == "token":
            x, valid = torch.cat([user, x], 1), torch.cat([always[:, :1], valid], 1)
        elif self.user == "added":
            x, y = x + user, y + user
        if not self.decoder_only:
            memory = self.run(self.encoder, x, valid, False)
            h = self.run(self.decoder, y, always, True, memory, valid[:, None])
        else:
            h = self.run(self.encoder, torch.cat([x, y], 1), torch.cat([valid, always], 1), True)
            last = h[torch.arange(len(h)), valid.sum(1) - 1][:, None]
            h = h[:, x.shape[1] :] if self.start_token else torch.cat([last, h[:, x.shape[1] :]], 1)
        h = self.norm(h)
        if self.head == "each":
            return [head(h[:, level]) for level, head in enumerate(self.heads)]
        logits = self.shared(h) if self.head == "shared" else h @ self.tokens.weight.T / 4
        levels = enumerate(zip(self.starts, self.codes))
        return [logits[:, level, start : start + size] for level, (start, size) in levels]
