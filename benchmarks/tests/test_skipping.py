"""Every part of the skipping benchmark runs, with toy models on a CPU."""

import json
import os
import random
import runpy
import sys

import pytest

pytestmark = pytest.mark.skipif("RECOGEM_BIN" not in os.environ, reason="RECOGEM_BIN is not set")


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    rng = random.Random(0)
    index = {item: [f"<{level}_{rng.randrange(8)}>" for level in "abcd"] for item in range(100)}
    users = {user: rng.choices(range(100), k=3 + user) for user in range(24)}
    (tmp_path / "index.json").write_text(json.dumps(index))
    (tmp_path / "interactions.json").write_text(json.dumps(users))

    def run(*flags):
        small = "--tiny --device cpu --batch 2 --beam 16 --top-k 1 16 --users 4 --items 500"
        quick = "--train-seconds 0.1 --time 0.01"
        data = [f"--floor-data={tmp_path}", f"--other-data={tmp_path}"]
        binary = f"--binary={os.environ['RECOGEM_BIN']}"
        words = ["skipping", *small.split(), *quick.split(), *data, binary, *flags]
        monkeypatch.setattr(sys, "argv", words)
        runpy.run_module("benchmarks.skipping", run_name="__main__")
        return [json.loads(line) for line in capsys.readouterr().out.splitlines()]

    return run


def test_each_part_times_its_cases(run):
    lines = run()
    assert not [line for line in lines if "error" in line]
    timed = [line for line in lines if "p50_ms" in line]
    assert [line["run"] for line in timed[::2]] == ["forced", "narrow", "floor", "other"]
    default, legal = timed[:2]
    assert default["context"] == 512
    assert legal["rows"] < default["rows"]
    assert sum("final_loss" in line for line in lines) == 2


def test_a_broken_baseline_costs_only_its_own_results(run):
    lines = run("--parts", "narrow", "--baseline", "false")
    assert [line["binary"] for line in lines if "p50_ms" in line] == ["current"] * 2
    assert [line["run"] for line in lines if "error" in line] == ["narrow baseline"]
