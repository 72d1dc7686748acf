"""Measures what the engine gains by skipping rows, at batch 32 and beam 512.

    python -m benchmarks.skipping --floor-data beauty --other-data instruments
    python -m benchmarks.skipping --parts forced narrow --baseline older/recogem

Each result is one line of JSON, with a batch's milliseconds and the rows that a request ran.

    floor   lazy-0.2b, trained briefly: real users' histories, with top_k 10, 100 and 512
    other   the same with a Qwen3 of 0.1 B parameters, and other data
    forced  lazy-0.2b with random weights and ten million items: `softmax: legal` and the default
    narrow  that model: requests with `beam` 64, and a profile whose beam is 64

A folder of data holds LETTER's index.json and interactions.json. Losses are in nats an item.
Versions are built and their kernels compiled while the models train. The timing comes last.
"""

from __future__ import annotations

import argparse
import json
import random
import subprocess
import tempfile
import time
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch

from benchmarks import WORKLOADS
from benchmarks.catalogs import item_id, write_catalog
from benchmarks.served import Figures, keep_going, report
from benchmarks.skipping.training import MAX_HISTORY, QWEN3, Data, Lazy, Learner, Qwen3
from benchmarks.torch_baseline import random_model
from recogem.lazy_decoder import Config, Pathway

PARTS = ["floor", "other", "forced", "narrow"]
TINY_QWEN3 = QWEN3 | {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}


@dataclass
class Subject:
    """A model and what is timed on it. Its folder has the catalog, the policy and the requests."""

    folder: Path
    # For each part, the fields that each of its files sets in every request.
    cases: dict[str, list[Figures]]
    # The version to time.
    version: str = "initial"
    # For each binary, the job that builds its version. It must succeed before any timing.
    builds: dict[str, Future[None]] = field(default_factory=dict)

    def files(self, part: str) -> list[Path]:
        return [self.folder / f"{part}-{index}.jsonl" for index in range(len(self.cases[part]))]

    def write(self, policy: Figures, requests: list[Figures]) -> None:
        (self.folder / "policy.yaml").write_text(json.dumps(policy))
        for part, cases in self.cases.items():
            for file, fields in zip(self.files(part), cases):
                file.write_text("".join(json.dumps(one | fields) + "\n" for one in requests))


@dataclass
class Binary:
    """Each binary has its own store, since an older one may not read what a newer one builds."""

    name: str
    path: str
    args: argparse.Namespace

    def run(self, subject: Subject, words: Iterable[object], background: bool) -> str:
        # Training is bound by one core's launches, so work beside it must give way.
        nice = ["nice"] if background else []
        store = ["--store", str(subject.folder / f"{self.name}-store")]
        command = [*nice, self.path, *map(str, words), *store]
        done = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, timeout=300)
        return done.stdout

    def bench(self, subject: Subject, version: str, files: list[Path], ms: float = 0) -> Figures:
        """With no `ms`, it only compiles the kernels for these files, which are then cached."""
        words = ["bench", "--json", "--version", version, "--device", self.args.device]
        words += ["--batch", self.args.batch, "--time", f"{max(ms, 1):.0f}ms", "--requests"]
        return json.loads(self.run(subject, [*words, *files], background=not ms))

    def build_initial(self, subject: Subject) -> None:
        folder = subject.folder
        inputs = ["--catalog", folder / "catalog.csv", "--policy", folder / "policy.yaml"]
        words = ["build", folder / "initial", *inputs, "--version", "initial"]
        self.run(subject, words, background=True)
        with keep_going(f"{folder.name} {self.name} compile"):
            files = [file for part in subject.cases for file in subject.files(part)]
            self.bench(subject, "initial", files)

    def build_trained(self, subject: Subject, initial: Future[None]) -> None:
        initial.result()
        words = ["build", subject.folder / "trained", "--from", "initial", "--version", "trained"]
        self.run(subject, words, background=True)

    def measure(self, subject: Subject, part: str) -> None:
        subject.builds[self.name].result()
        timed = self.bench(subject, subject.version, subject.files(part), self.args.time * 1000)
        for fields, result in zip(subject.cases[part], timed["results"]):
            keys = ["p50_ms", "p99_ms", "qps", "rows", "context"]
            figures = {key: round(result[key], 2) for key in keys if key in result}
            report(part, {"binary": self.name, **fields, **figures, "device": timed["device"]})


def random_events(pathway: Pathway, items: int, rng: random.Random) -> Figures:
    """A pathway at its full length."""
    events: Figures = {}
    for one in pathway.fields:
        if one.kind == "sid":
            drawn = rng.choices(range(items), k=pathway.max_len)
            events[one.name] = [item_id(item, items) for item in drawn]
        else:
            events[one.name] = rng.choices(range(one.vocab), k=pathway.max_len)
    return events


class Experiment:
    def __init__(self, args: argparse.Namespace, folder: Path, pool: ThreadPoolExecutor) -> None:
        self.args, self.folder, self.pool = args, folder, pool
        paths = {"current": args.binary, "baseline": args.baseline}
        self.binaries = [Binary(name, path, args) for name, path in paths.items() if path]
        self.policy: Figures = {"beam": args.beam, "max_batch": args.batch}
        self.shape = Config.parse(json.loads(WORKLOADS.read_text())["lazy-0.2b"]["config"])
        if args.tiny:
            self.shape = replace(self.shape, d_model=32, layers=1, heads=2, kv_groups=2)
            self.shape = replace(self.shape, ffn_width=32, sid_vocab=[64] * 4)
        self.subjects: list[Subject] = []

    def subject(self, name: str, cases: dict[str, list[Figures]]) -> Subject:
        (self.folder / name).mkdir()
        return Subject(self.folder / name, cases)

    def start_builds(self, subject: Subject) -> None:
        for binary in self.binaries:
            subject.builds[binary.name] = self.pool.submit(binary.build_initial, subject)

    def prepare_random(self, parts: list[str]) -> None:
        args, shape, rng = self.args, self.shape, random.Random(0)
        narrow = args.beam // 8
        cases: dict[str, list[Figures]] = {
            "forced": [{"profile": "default"}, {"profile": "legal"}],
            "narrow": [{"beam": narrow, "top_k": narrow}, {"profile": "narrow", "top_k": narrow}],
        }
        subject = self.subject("random", {part: cases[part] for part in parts})
        catalog = subject.folder / "catalog.csv"
        written = self.pool.submit(write_catalog, catalog, args.items, shape.sid_vocab, 0)
        torch.manual_seed(0)
        random_model(shape, args.device, torch.bfloat16).save(subject.folder / "initial")
        requests: list[Figures] = [
            {"features": {one.name: random_events(one, args.items, rng) for one in shape.pathways}}
            for _ in range(4 * args.batch)
        ]
        profiles: Figures = {}
        if "forced" in parts:
            profiles["legal"] = {"softmax": "legal"}
        if "narrow" in parts:
            profiles["narrow"] = {"beam": narrow}
        subject.write(self.policy | {"profiles": profiles}, requests)
        written.result()
        self.start_builds(subject)
        self.subjects.append(subject)

    def prepare_learner(self, part: str) -> tuple[Subject, Learner]:
        """New weights compile nothing, so the untrained model stands in until training ends."""
        args = self.args
        learner: Learner
        if part == "floor":
            learner = Lazy(Data(args.floor_data), args.device, self.shape)
        else:
            learner = Qwen3(Data(args.other_data), args.device, TINY_QWEN3 if args.tiny else QWEN3)
        subject = self.subject(part, {part: [{"top_k": top_k} for top_k in args.top_k]})
        learner.save(subject.folder / "initial")
        learner.data.write_catalog(subject.folder / "catalog.csv")
        users = random.Random(0).sample(learner.data.users, args.users)
        requests: list[Figures] = [{"history": user[:-1][-MAX_HISTORY:]} for user in users]
        subject.write(self.policy | learner.policy, requests)
        self.start_builds(subject)
        return subject, learner

    def train(self, subject: Subject, learner: Learner) -> None:
        report(f"{subject.folder.name} training", learner.train(self.args.train_seconds))
        learner.save(subject.folder / "trained")
        subject.version = "trained"
        for binary in self.binaries:
            initial = subject.builds[binary.name]
            subject.builds[binary.name] = self.pool.submit(binary.build_trained, subject, initial)
        self.subjects.append(subject)

    def prepare(self) -> None:
        if parts := [part for part in ("forced", "narrow") if part in self.args.parts]:
            with keep_going(" and ".join(parts)):
                self.prepare_random(parts)
        untrained = []
        for part in ("floor", "other"):
            if part in self.args.parts:
                with keep_going(part):
                    untrained.append(self.prepare_learner(part))
        for subject, learner in untrained:
            with keep_going(f"{subject.folder.name} training"):
                self.train(subject, learner)

    def measure(self) -> None:
        for subject in self.subjects:
            for part in subject.cases:
                for binary in self.binaries:
                    with keep_going(f"{part} {binary.name}"):
                        binary.measure(subject, part)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--floor-data", type=Path, help="the folder that `floor` trains on")
    parser.add_argument("--other-data", type=Path, help="the folder that `other` trains on")
    parser.add_argument("--binary", default="recogem")
    parser.add_argument("--baseline", help="another binary, timed on the same models and requests")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--train-seconds", type=float, default=25, help="for each model")
    parser.add_argument("--time", type=float, default=1, help="seconds, after as long a warm-up")
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--beam", type=int, default=512, help="`narrow` takes an eighth of it")
    parser.add_argument("--top-k", type=int, nargs="+", default=[10, 100, 512])
    parser.add_argument("--users", type=int, default=512, help="whose histories are the requests")
    parser.add_argument("--items", type=int, default=10_000_000, help="of the random catalog")
    parser.add_argument("--tiny", action="store_true", help="toy models, to try this script")
    args = parser.parse_args()
    for part, data in [("floor", args.floor_data), ("other", args.other_data)]:
        if part in args.parts and not data:
            parser.error(f"give --{part}-data, or leave `{part}` out of --parts")
    torch.set_num_threads(1 if args.tiny else 2)
    start = time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        with ThreadPoolExecutor(max_workers=16) as pool:
            experiment = Experiment(args, Path(folder), pool)
            experiment.prepare()
        torch.cuda.empty_cache()
        report("prepared", {"after_s": round(time.monotonic() - start)})
        experiment.measure()
        report("done", {"after_s": round(time.monotonic() - start)})


if __name__ == "__main__":
    main()
