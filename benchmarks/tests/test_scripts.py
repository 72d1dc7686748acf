"""Each script starts from a checkout, with only what requirements.txt installs."""

import re
import runpy
import sys

import pytest

from benchmarks import ROOT, WORKLOADS

SCRIPTS = [
    "batches",
    "candidates",
    "compare_policies",
    "contexts",
    "cpu_load",
    "cpu_peers",
    "exported",
    "figures",
    "flashrec",
    "in_process",
    "live_updates",
    "prompts",
    "skipping",
    "torch_baseline",
    "transformer",
    "waits",
]


@pytest.mark.filterwarnings("ignore:.*found in sys.modules")
@pytest.mark.parametrize("script", SCRIPTS)
def test_a_script_shows_its_usage(script, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [script, "--help"])
    with pytest.raises(SystemExit, match="0"):
        runpy.run_module(f"benchmarks.{script}", run_name="__main__")
    assert "usage:" in capsys.readouterr().out


def test_the_workloads_are_found():
    assert "lazy-0.2b" in WORKLOADS.read_text()


def test_each_import_is_required():
    required = re.findall(r"^\w+", (ROOT / "benchmarks/requirements.txt").read_text(), re.MULTILINE)
    source = "".join(file.read_text() for file in (ROOT / "benchmarks").rglob("*.py"))
    statements = re.findall(r"^ *(?:import (\w+)|from (\w+)\S* import )", source, re.MULTILINE)
    modules = {"".join(names) for names in statements} - sys.stdlib_module_names
    assert "ctranslate2" in modules
    # `python -m benchmarks.flashrec --help` says how to install these.
    modules -= {"flashinfer", "flashrec", "triton"}
    assert modules - {"benchmarks", "recogem", "pytest", "yaml"} == set(required) - {"pyyaml"}
