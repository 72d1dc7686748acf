"""One FlashRec engine, timed in its own process, a wave of requests at a time.

    python -m benchmarks.flashrec.peer FOLDER VARIANT BEAM CASE...

It reads its catalog at once, and waits for a line on standard input before it takes the GPU.
"""

from __future__ import annotations

import gc
import inspect
import json
import logging
import math
import os
import statistics
import sys
import textwrap
import time
from collections import Counter
from pathlib import Path
from types import MethodType
from typing import Any

import torch
from flashrec.config import BeamRecConfig
from flashrec.core import BeamRequest
from flashrec.kernel import sglops
from flashrec.scheduler import scheduler

from benchmarks.flashrec import kernels
from benchmarks.flashrec.inputs import (
    BEGIN,
    CHECKED,
    CHECKED_BEAM,
    CODES,
    MAX_CONTEXT,
    USERS,
    WORDS,
    prompt,
)
from benchmarks.served import report

# The sizes of the waves at each beam.
WAVES = {50: [1, 8, 16, 32], 512: [1, 8, 16]}


class Peer:
    def __init__(self, folder: Path, variant: str, beam: int) -> None:
        """Does all that needs no memory on the GPU."""
        precision, backend = variant.split("-")
        self.folder, self.variant, self.beam = folder, variant, beam
        self.labels = {"precision": precision, "attention": backend, "beam": beam}
        # The number of each case's next prompt.
        self.sent: Counter[str] = Counter()
        self.config = config = BeamRecConfig(
            str(folder / "model"),
            quantization=precision,
            flashinfer_variant=backend,
            beam_width=beam,
            max_seq_len=MAX_CONTEXT,
            sid_vocab_file=str(folder / "catalog.json"),
            cuda_graph_max_bs=max(WAVES[beam]) * beam,
            max_batch_requests=max(WAVES[beam]),
        )
        # Only the waves that run get a CUDA graph.
        config.cuda_graph_capture_sizes = [size * beam for size in WAVES[beam]]
        config.resolved_cuda_graph_sizes = lambda: config.cuda_graph_capture_sizes
        trie = scheduler.build_beam_valid_path(
            sid_file=config.sid_vocab_file,
            codebook_sizes=[CODES] * 3,
            special_token_ids=range(WORDS, BEGIN),
        )
        tokenizer = scheduler.TokenizerAdapter(config.model_path)
        scheduler.build_beam_valid_path = lambda **_: trie
        scheduler.TokenizerAdapter = lambda _: tokenizer
        scheduler.try_load_beam_trie()
        # FlashRec's own server treats the garbage collector the same way.
        gc.freeze()
        gc.set_threshold(20_000, 50, 100)

    def start(self) -> None:
        self.engine = scheduler.BeamRecEngine(self.config)
        self.engine.ensure_cuda_graph()
        gc.freeze()
        assert sorted(self.engine.runner.graph.graphs) == self.config.cuda_graph_capture_sizes

    def generate(self, prompts: list[list[int]]) -> tuple[float, list[Any]]:
        """Returns the seconds that one wave takes, and its results."""
        requests = [self.engine.make_request(input_ids=tokens) for tokens in prompts]
        self.engine.inflight.preferred = [len(requests)]
        start = time.perf_counter()
        results = self.engine.generate_many(requests)
        return time.perf_counter() - start, results

    def wave(self, case: str, size: int) -> tuple[float, list[Any]]:
        first = self.sent[case]
        self.sent[case] += size
        return self.generate([prompt(case, number) for number in range(first, first + size)])

    def save_answers(self) -> None:
        """FlashRec masks only the best 2 x beam codes of each row. With random weights few of those
        are legal, so it also answers with all codes as candidates."""
        stock = BeamRequest.beam_candidates
        for candidates in (CODES, 2 * self.beam):
            BeamRequest.beam_candidates = candidates
            answers = []
            for case, number in CHECKED:
                _, [result] = self.generate([prompt(case, number)])
                self.sent[case] = number + 1
                legal = [one.tokens for one in result.sequences if math.isfinite(one.cum_logprob)]
                answers.append([[(token - WORDS) % CODES for token in sid[1:4]] for sid in legal])
            file = self.folder / f"flashrec-{self.variant}-{candidates}.sids"
            file.write_text(json.dumps(answers))
        BeamRequest.beam_candidates = stock

    def measure(self, case: str, name: str) -> None:
        if case == "C":
            self.generate([prompt("A", user) for user in range(USERS)])
        for size in WAVES[self.beam]:
            self.wave(case, size)
            times: list[float] = []
            while sum(times) < 1 or len(times) < 2:
                seconds, results = self.wave(case, size)
                times.append(seconds)
            figures = {
                "case": name,
                "concurrency": size,
                "qps": round(size * len(times) / sum(times), 1),
                "p50_ms": round(1e3 * statistics.median(times), 2),
                "waves": len(times),
                "cached_tokens": statistics.mean(result.cached_tokens for result in results),
            }
            report("flashrec", self.labels | figures)

    def measure_uncapped(self) -> None:
        """Case C, with the limit of 128 cached tokens a prompt patched out."""
        stock, scope = self.engine._radix_cache_finished, dict(vars(scheduler))
        source = textwrap.dedent(inspect.getsource(stock))
        source = source.replace("max_ins = 128", "max_ins = 4096")
        exec(source.replace("cap = 49152", "cap = 1 << 30"), scope)
        self.engine._radix_cache_finished = MethodType(scope["_radix_cache_finished"], self.engine)
        self.measure("C", "C-uncapped")
        self.engine._radix_cache_finished = stock

    def profile(self) -> None:
        """Shows what share of the time the stand-ins for sgl-kernel take."""
        self.sent["A"] = 1 << 20
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            self.wave("A", 8)
        events = profile.key_averages()
        times = [(round(event.device_time_total / 1e3, 2), event.key[:70]) for event in events]
        figures = {
            "profile": "a wave of 8 of A",
            "gpu_ms": round(sum(ms for ms, _ in times), 1),
            "kernels": sorted(times, reverse=True)[:12],
        }
        report("flashrec", self.labels | figures)


def main() -> None:
    folder, variant, beam, *cases = sys.argv[1:]
    logging.basicConfig(level="INFO")
    # FlashRec logs its fallbacks to slower code as debug lines.
    logging.getLogger("flashrec").setLevel("DEBUG")
    kernels.skip_unused_kernels()
    sglops.SGL = kernels.sgl_kernel()
    peer = Peer(Path(folder), variant, int(beam))
    input()
    peer.start()
    if peer.beam == CHECKED_BEAM:
        peer.save_answers()
    for case in cases:
        peer.measure(case, case)
    if "C" in cases:
        peer.measure_uncapped()
    peer.profile()
    # The results are flushed, and the next engine should not wait for this one's teardown.
    os._exit(0)


if __name__ == "__main__":
    main()
