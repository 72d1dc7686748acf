"""Two models that learn a user's next item in seconds. Skipping depends on peaked scores, which
random weights do not give."""

from __future__ import annotations

import json
import math
import statistics
import time
from abc import ABC, abstractmethod
from dataclasses import replace
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.served import Figures
from recogem.lazy_decoder import Config, Field, LazyDecoder, Pathway

MAX_HISTORY = 20
LEARNING_RATE = 5e-4
# The share of the time in which the learning rate rises. It then falls along a cosine.
WARM_UP = 0.1
# All but cuDNN, which takes time to plan each new shape.
ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]

QWEN3 = {
    "hidden_size": 768,
    "intermediate_size": 2816,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "num_key_value_heads": 4,
    "head_dim": 64,
}


class Data:
    """A folder with LETTER's index.json and interactions.json. Items are numbered in order."""

    def __init__(self, folder: Path) -> None:
        index = json.loads((folder / "index.json").read_text())
        numbers = {item: number for number, item in enumerate(index)}
        users = json.loads((folder / "interactions.json").read_text()).values()
        # A code is spelt as in <a_183>.
        self.sids = [[int(token[3:-1]) for token in sid] for sid in index.values()]
        self.vocab = [max(level) + 1 for level in zip(*self.sids)]
        self.users = [[numbers[str(item)] for item in user] for user in users if len(user) > 2]

    def write_catalog(self, file: Path) -> None:
        header = ["item_id", *(f"sid_{level}" for level in range(len(self.vocab)))]
        rows = [",".join(map(str, [item, *sid])) for item, sid in enumerate(self.sids)]
        file.write_text("\n".join([",".join(header), *rows, ""]))


class Learner(ABC):
    """An example is a run of one user's items. No user's last item is in an example."""

    model: nn.Module
    examples: list[list[int]]
    batch: int
    # What the policy must say about this model's input.
    policy: dict[str, object]

    def __init__(self, data: Data, device: str) -> None:
        self.data, self.device = data, device
        torch.manual_seed(0)

    @abstractmethod
    def loss(self, sids: Tensor, lengths: Tensor, last_only: bool) -> Tensor:
        """The mean nats of an item. `sids` is [batch, items, levels], padded on the right."""

    @abstractmethod
    def save(self, folder: Path) -> None: ...

    def padded(self, runs: list[list[int]]) -> tuple[Tensor, Tensor]:
        """The SIDs and lengths of the runs' newest items: a full history and the item after it."""
        size = MAX_HISTORY + 1
        items = torch.tensor([run[-size:] + [0] * (size - len(run)) for run in runs])
        lengths = torch.tensor([min(len(run), size) for run in runs])
        sids = torch.tensor(self.data.sids, device=self.device)[items.to(self.device)]
        return sids, lengths.to(self.device)

    def mixed_loss(self, sids: Tensor, lengths: Tensor, last_only: bool = False) -> Tensor:
        with torch.autocast(self.device, torch.bfloat16), sdpa_kernel(ATTENTION):
            return self.loss(sids, lengths, last_only)

    def train(self, seconds: float) -> Figures:
        sids, lengths = self.padded(self.examples)
        optimizer = torch.optim.AdamW(
            self.model.parameters(), betas=(0.9, 0.98), weight_decay=0.1, fused=True
        )

        def step(rate: float) -> float:
            optimizer.param_groups[0]["lr"] = rate
            rows = torch.randint(len(sids), (self.batch,), device=self.device)
            loss = self.mixed_loss(sids[rows], lengths[rows])
            optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
            optimizer.step()
            return loss.item()

        self.model.train()
        # The first step loads kernels, so it is off the clock.
        losses = [step(0.0)]
        start = time.monotonic()
        while (done := (time.monotonic() - start) / seconds) < 1:
            share = min(done / WARM_UP, 1) * (1 + math.cos(math.pi * done)) / 2
            losses.append(step(LEARNING_RATE * share))
        self.model.eval()
        with torch.no_grad():
            held_out = self.mixed_loss(*self.padded(self.data.users[:2048]), last_only=True)
        return {
            "parameters": sum(weight.numel() for weight in self.model.parameters()),
            "steps": len(losses),
            "epochs": round(len(losses) * self.batch / len(sids), 2),
            "first_loss": round(losses[0], 3),
            "final_loss": round(statistics.mean(losses[-20:]), 3),
            "held_out_loss": round(held_out.item(), 3),
            "uniform_loss": round(math.log(len(self.data.sids)), 3),
        }


class Lazy(Learner):
    """A lazy decoder with the depth and widths of `shape`. It learns an example's last item."""

    model: LazyDecoder
    batch = 512

    def __init__(self, data: Data, device: str, shape: Config) -> None:
        super().__init__(data, device)
        history = Pathway("history", MAX_HISTORY, [Field("item", "sid", 48)])
        config = replace(shape, sid_vocab=data.vocab, pathways=[history])
        with torch.device(device):
            self.model = LazyDecoder(config, dropout=0.1)
        self.examples = [user[:end] for user in data.users for end in range(2, len(user))]
        self.policy = {}

    def loss(self, sids: Tensor, lengths: Tensor, last_only: bool) -> Tensor:
        target = sids[torch.arange(len(sids), device=self.device), lengths - 1]
        context = {"history": {"item": sids[:, :-1], "length": lengths - 1}}
        levels = zip(self.model(context, target[:, :-1]), target.T)
        return torch.stack([F.cross_entropy(logits, codes) for logits, codes in levels]).sum()

    def save(self, folder: Path) -> None:
        self.model.save(folder)


class Qwen3(Learner):
    """Reads a start token, whose ID is 0, and then each item's codes. It learns every item."""

    batch = 128

    def __init__(self, data: Data, device: str, shape: dict[str, int]) -> None:
        # Importing takes seconds, which the other parts need not wait for.
        from transformers import AutoConfig, AutoModelForCausalLM

        super().__init__(data, device)
        self.first_tokens = [1 + sum(data.vocab[:level]) for level in range(len(data.vocab))]
        config = AutoConfig.for_model(
            "qwen3", vocab_size=1 + sum(data.vocab), tie_word_embeddings=True, **shape
        )
        with torch.device(device):
            self.model = self.pretrained = AutoModelForCausalLM.from_config(config)
        self.examples = [user[:-1] for user in data.users]
        self.policy = {
            "tokens": self.first_tokens,
            "prompt": "{#0}{history}",
            "max_history": MAX_HISTORY,
        }

    def loss(self, sids: Tensor, lengths: Tensor, last_only: bool) -> Tensor:
        tokens = (sids + sids.new_tensor(self.first_tokens)).flatten(1)
        logits = self.model(F.pad(tokens[:, :-1], (1, 0)), use_cache=False).logits
        nats = F.cross_entropy(logits.flatten(0, 1), tokens.flatten(), reduction="none")
        age = lengths[:, None] - 1 - torch.arange(sids.shape[1], device=self.device)
        counted = age == 0 if last_only else age >= 0
        return (nats.view_as(sids).sum(-1) * counted).sum() / counted.sum()

    def save(self, folder: Path) -> None:
        self.pretrained.save_pretrained(folder)
