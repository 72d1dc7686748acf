"""A card must prove itself against f32 before it serves a contract."""

import hashlib
import math
import re
import struct
import subprocess

import pytest
from binary import BINARY, DEVICE, ROOT, run

DEMO = ROOT / "demo"


def plant_fault(cache):
    """Changes the base of the exponential in the cached kernels that sum up a softmax."""
    right, wrong = struct.pack("f", math.log2(math.e)), struct.pack("f", 0.01)
    planted = 0
    for file in cache.iterdir():
        cubin = file.read_bytes()[hashlib.sha256().digest_size :]
        if b".text.precut" in cubin and right in cubin:
            cubin = cubin.replace(right, wrong)
            file.write_bytes(hashlib.sha256(cubin).digest() + cubin)
            planted += 1
    assert planted


@pytest.mark.skipif(DEVICE != "cuda", reason="needs a GPU")
def test_a_wrong_kernel_is_refused_with_the_figures(tmp_path, monkeypatch, report):
    monkeypatch.setenv("RECOGEM_KERNEL_CACHE", str(tmp_path / "kernels"))
    (tmp_path / "policy.yaml").write_text("{beam: 8, max_batch: 1}")
    version = ["--store", tmp_path / "store", "--version", "v1"]
    files = ["--catalog", DEMO / "catalog.json", "--policy", tmp_path / "policy.yaml"]
    run("build", DEMO / "v1", *files, *version)

    def recommend():
        command = [BINARY, "recommend", *version, "--device", "cuda"]
        request = '{"history": ["camping/pro-tent"]}'
        return subprocess.run(command, input=request, capture_output=True, text=True, check=False)

    assert recommend().returncode == 0
    plant_fault(tmp_path / "kernels")
    refused = recommend()
    assert (refused.returncode, refused.stdout) == (1, "")
    figures = re.search(r"are off by (\S+) from f32's, and rounding explains (\S+)", refused.stderr)
    error, allowed = map(float, figures.groups())
    report(error=error, allowed=allowed)
    assert error > allowed
