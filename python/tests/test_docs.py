"""The manual's graph, its arrays, its export and its Python examples work."""

import json
import re
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from binary import BINARY, DEVICE, ROOT, recommend, run, write_json
from loaded import build_demo
from safetensors.torch import save_file


def first_block(page, language):
    return re.search(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.S)[1]


@pytest.fixture
def checkpoint(tmp_path):
    graph = json.loads(first_block("docs/graph.md", "json"))
    write_json(tmp_path / "graph.json", graph)
    weights = {name: torch.zeros(shape) for name, shape in graph["weights"].items()}
    save_file(weights, tmp_path / "model.safetensors")


def test_the_manuals_graph_ranks_its_catalog(checkpoint, tmp_path):
    catalog = write_json(tmp_path / "catalog.json", {"a": [3, 31], "b": [15, 0]})
    policy = write_json(tmp_path / "policy.yaml", {"beam": 4, "max_batch": 1})
    [answer] = recommend(tmp_path, tmp_path, catalog, policy, [{"history": ["a"]}])
    assert list(answer) == [(3, 31), (15, 0)]
    assert all(abs(torch.tensor(-score).exp() - 16 * 32) < 1 for score in answer.values())


def test_more_items_than_beams_may_share_a_sid(checkpoint, tmp_path):
    items = [str(item) for item in range(65)]
    catalog = write_json(tmp_path / "catalog.json", dict.fromkeys(items, [3, 31]))
    policy = write_json(tmp_path / "policy.yaml", {"beam": 4, "max_batch": 1, "top_k": 100})
    version = ["--store", tmp_path / "store", "--version", "shared"]
    run("build", tmp_path, "--catalog", catalog, "--policy", policy, *version)
    answer = run("recommend", *version, "--device", DEVICE, stdin='{"history": ["0"]}')
    assert [item["id"] for item in json.loads(answer)["items"]] == items


def test_the_manuals_arrays_give_each_row_its_id(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    codes = torch.cartesian_prod(torch.arange(8), torch.arange(8), torch.arange(3))
    np.save("codes.npy", codes.numpy())
    torch.save(codes.T, "sids.pt")
    torch.save({"model": {"codebooks": codes}}, "checkpoint.pt")
    Path("items.txt").write_text("".join(f"item-{row}\n" for row in range(len(codes))))
    commands = first_block("docs/catalogs.md", "sh").splitlines()
    for command, item in zip(commands, ["5", "item-4", "4"], strict=True):
        version = ["--store", "store", "--version", item]
        flags = command.removeprefix("recogem build …").split("#")[0].split()
        run("build", ROOT / "demo/v1", *flags, *version)
        assert json.loads(run("lookup", *version, item))["sids"] == [codes[4].tolist()]


def test_the_manuals_export_learns_and_is_served(tmp_path, monkeypatch):
    for folder in ("demo", "python"):
        (tmp_path / folder).symlink_to(ROOT / folder)
    monkeypatch.setenv("PATH", f"{Path(BINARY).parent}:{Path(sys.executable).parent}", prepend=":")
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "python"))
    commands = re.sub(r"^pip install.*", "", first_block("docs/export.md", "sh"))
    answer = json.loads(
        subprocess.check_output(["bash", "-ec", commands], cwd=tmp_path).splitlines()[-1]
    )
    assert [item["id"].split("/")[0] for item in answer["items"]] == ["camping"] * 3

    request = '{"history": ["photo/pro-lens"], "top_k": 3}'
    answer = run(
        "recommend",
        "--store",
        tmp_path / "store",
        "--version",
        "mine",
        "--device",
        DEVICE,
        stdin=request,
    )
    assert [item["id"].split("/")[0] for item in json.loads(answer)["items"]] == ["photo"] * 3


def test_the_readmes_export_is_served(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = runpy.run_path(ROOT / "python/examples/own_model.py")["Recommender"]()
    exec(first_block("README.md", "python"), {"model": model})
    files = ROOT / "demo/catalog.json", ROOT / "demo/policy.yaml"
    [answer] = recommend(tmp_path, "exported", *files, [{"history": ["camping/pro-tent"]}])
    assert len(answer) == 3


def test_the_python_example_runs(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    build_demo("store", "v1")
    names = {}
    exec(first_block("docs/python.md", "python"), names)
    names["engine"].close()
    printed = capsys.readouterr().out.splitlines()
    assert len(printed) == 10 and printed[0].startswith("camping/")
