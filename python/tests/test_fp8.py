"""The trained checkpoints with every step in FP8."""

import json
from pathlib import Path
from statistics import mean

import pytest
from agreement import assert_ranked, errors, overlap
from binary import DEVICE, recommend, run
from test_beauty import BEAUTY


@pytest.mark.skipif(not BEAUTY or DEVICE != "cuda", reason="needs RECOGEM_BEAUTY and an FP8 card")
@pytest.mark.parametrize("name", ["lazy-moe", "lazy-moe-early", "t5", "qwen3"])
def test_fp8_keeps_results_and_recall(name, tmp_path, report):
    beauty = Path(BEAUTY)
    folder, policy = beauty / name, tmp_path / "policy.yaml"
    policy.write_text((folder / "policy.yaml").read_text() + "precision: fp8\n")
    rows = [json.loads(line) for line in (folder / "expected.jsonl").read_text().splitlines()]
    requests = [{"history": r["history"], "beam": r["beam"], "top_k": 1000} for r in rows]
    answers = recommend(tmp_path, folder, beauty / "index.json", policy, requests)
    expected = [dict(zip(map(tuple, row["sids"]), row["scores"])) for row in rows]

    quality = json.loads((folder / "quality.json").read_text())
    version = ["--store", tmp_path / "store", "--version", "test", "--device", DEVICE]
    cases = ["--sequences", beauty / "interactions.json", "--beam", str(quality["beam"])]
    recall = json.loads(run("eval", "--json", *version, *cases))["results"][0]["recall@10"]

    found, error = overlap(answers, expected), mean(errors(answers, expected))
    report(overlap=found, error=error, recall=recall, f32_recall=quality["recall@10"])
    assert_ranked(answers, expected)
    assert found >= 0.89
    assert error <= 0.09
    assert recall == pytest.approx(quality["recall@10"], rel=0.03)
