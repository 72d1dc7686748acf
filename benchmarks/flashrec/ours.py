"""recogem's side: a version for each precision and beam, timed over gRPC on loopback."""

from __future__ import annotations

import json
import subprocess
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from benchmarks.flashrec.inputs import (
    BEGIN,
    CHECKED,
    CHECKED_BEAM,
    MAX_CONTEXT,
    USERS,
    history,
    prompt,
)
from benchmarks.served import Figures, Testbed, get, keep_going, metrics, post, report

RAMP_SECONDS = 0.5
# Timed prompts are numbered from here. Lower numbers are for checks, users and warm-ups.
FIRST_TIMED = 100_000


@dataclass(frozen=True)
class Load:
    case: str
    concurrency: int
    seconds: float
    # More requests a second than a server answers. It sets the length of the file.
    max_qps: int

    @property
    def prompts(self) -> int:
        return round(self.max_qps * (RAMP_SECONDS + self.seconds))

    def file(self, folder: Path) -> Path:
        return folder / f"{self.case}-{self.concurrency}.jsonl"


LOADS = [
    Load("A", 1, 1, max_qps=200),
    Load("A", 8, 2, max_qps=250),
    Load("A", 32, 4, max_qps=250),
    Load("B", 1, 1, max_qps=500),
    Load("B", 8, 2, max_qps=2000),
    Load("B", 32, 4, max_qps=2000),
    Load("C", 1, 1, max_qps=500),
    Load("C", 8, 2, max_qps=1500),
    Load("C", 32, 4, max_qps=1500),
    Load("online", 4, 4, max_qps=100),
]


def write_requests(folder: Path, cases: list[str]) -> None:
    """Gives each load prompts of its own, so that a server never gets one twice."""
    first = FIRST_TIMED
    for load in LOADS:
        if load.case in cases:
            with load.file(folder).open("w") as file:
                # `recogem bench` sends its first line twice: as a probe, and to start the ramp.
                print(json.dumps({"input_ids": [*range(7), BEGIN]}), file=file)
                for number in range(first, first + load.prompts):
                    print(json.dumps({"input_ids": prompt(load.case, number)}), file=file)
        first += load.prompts


def policy(precision: str, beam: int, online: bool) -> str:
    keys = {
        "beam": beam,
        "precision": precision,
        "softmax": "level",
        "max_batch": 16,
        "max_context": MAX_CONTEXT,
        "max_history": 400,
        "prompt": "{history}<|sid_begin|>",
        "item": "<|sid_begin|>{sid}<|sid_end|>",
        "tokens": [f"<s_{level}_{{code}}>" for level in "abc"],
    }
    if online:
        keys |= {"softmax": "model", "max_batch": 4, "max_context": 5000}
    return json.dumps(keys)


class Ours:
    """One version, and the server that runs it."""

    def __init__(self, testbed: Testbed, precision: str, beam: int, cases: list[str]) -> None:
        self.testbed, self.precision, self.beam, self.cases = testbed, precision, beam, cases
        self.name, self.http = f"{precision}-{beam}", testbed.addresses["http"]

    def report(self, figures: Figures) -> None:
        report("recogem", {"precision": self.precision, "beam": self.beam, **figures})

    def build(self) -> None:
        folder, arch, start = self.testbed.folder, self.testbed.args.arch, time.monotonic()
        text = policy(self.precision, self.beam, "online" in self.cases)
        words = [folder / "model", "--catalog", folder / "catalog.csv"]
        try:
            self.testbed.build(self.name, text, *words, *(["--arch", arch] if arch else []))
        except subprocess.CalledProcessError:
            if not arch:
                raise
            self.report({"error": f"--arch {arch} failed, so the server will compile the kernels"})
            self.testbed.build(self.name, text, *words)
        self.report({"build_s": round(time.monotonic() - start, 1)})

    @contextmanager
    def serving(self) -> Iterator[None]:
        args, start = self.testbed.args, time.monotonic()
        ports = ["--http", self.http, "--grpc", self.testbed.addresses["grpc"]]
        words = ("serve", "--version", self.name, "--device", args.device, *ports)
        with subprocess.Popen(self.testbed.command(words, args.server_cpus)) as server:
            try:
                while not self.is_ready():
                    if server.poll() is not None or time.monotonic() > start + 180:
                        raise RuntimeError("the server did not become ready")
                    time.sleep(0.1)
                self.report({"ready_s": round(time.monotonic() - start, 1)})
                yield
            finally:
                server.kill()

    def is_ready(self) -> bool:
        try:
            get(self.http, "/readyz")
        except OSError:
            return False
        return True

    def ask(self, tokens: list[int]) -> list[list[int]]:
        answer = post(self.http, "/v1/recommend", {"input_ids": tokens})
        return [item["sid"] for item in answer["items"]]

    def hit_rate(self, before: dict[str, float]) -> float | None:
        """The share of tokens that the context cache found since `before`, if it looked for any."""
        now = metrics(self.http)
        names = "context_tokens_reused_total", "context_tokens_total"
        found, wanted = (now.get(name, 0) - before.get(name, 0) for name in names)
        return round(found / wanted, 3) if wanted else None

    def save_answers(self) -> None:
        answers = [self.ask(prompt(case, number)) for case, number in CHECKED]
        assert all(len(answer) == self.beam for answer in answers)
        if self.beam == CHECKED_BEAM:
            file = self.testbed.folder / f"recogem-{self.precision}.sids"
            file.write_text(json.dumps(answers))

    def meet_users(self) -> None:
        """Sends each user's history, and then rounds of case C until the cache holds them."""
        rates: list[float | None] = []
        with ThreadPoolExecutor(8) as pool:
            for turn in range(self.testbed.args.rounds):
                before = metrics(self.http)
                numbers = range(turn * USERS, (turn + 1) * USERS)
                prompts = [prompt("C", number) if turn else history(number) for number in numbers]
                list(pool.map(self.ask, prompts))
                rate = self.hit_rate(before)
                rates.append(rate)
                if rate and rate > 0.97:
                    break
        self.report({"case": "C", "warm_up_hit_rates": rates})

    def run(self, load: Load) -> None:
        args, before = self.testbed.args, metrics(self.http)
        seconds = load.seconds * args.time_scale
        flags = {
            "--endpoint": f"grpc://{self.testbed.addresses['grpc']}",
            "--requests": load.file(self.testbed.folder),
            "--concurrency": load.concurrency,
            "--duration": f"{seconds * 1000:.0f}ms",
            "--ramp": f"{RAMP_SECONDS * args.time_scale * 1000:.0f}ms",
        }
        pin = ["taskset", "-c", args.client_cpus] if args.client_cpus else []
        words = [f"{flag}={value}" for flag, value in flags.items()]
        command = [*pin, args.binary, "bench", "--json", *words]
        # Failed requests are a figure too.
        result = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=False).stdout)
        figures = {
            "case": load.case,
            "concurrency": load.concurrency,
            "qps": round(result["qps"], 1),
            "p50_ms": round(result["latency_ms"]["p50"], 2),
            "hit_rate": self.hit_rate(before),
            "seconds": seconds,
            "refused": result["refused"],
            "failed": result["failed"],
        }
        # Each client walks the file at its own pace, so the fastest is ahead of the mean.
        if result["offered_qps"] * args.time_scale > 0.8 * load.max_qps:
            figures["error"] = "prompts may have been sent twice; raise this load's max_qps"
        self.report(figures)

    def measure(self) -> None:
        with self.serving():
            with keep_going(f"recogem {self.name} answers"):
                self.save_answers()
            for case in self.cases:
                with keep_going(f"recogem {self.name} {case}"):
                    if case == "C":
                        self.meet_users()
                    for load in LOADS:
                        if load.case == case:
                            self.run(load)
