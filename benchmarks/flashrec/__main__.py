"""Measures recogem beside FlashRec 0.1.2, on a random Qwen3-1.7B and 1.5 million SIDs.

    python -m benchmarks.flashrec
    python -m benchmarks.flashrec --only recogem --cases B C --beams 50

Each result is one line of JSON. The cases are:

    A       2,465 tokens, all different, at beams 50 and 512
    B       300 tokens, the first 100 in common, at beams 50 and 512
    C       32 users' 2,465 tokens again, and 15 new ones, at beam 50. FlashRec caches only a
            prompt's first 128 tokens, so it also runs C-uncapped, with that limit patched out
    online  NVIDIA's online case, for recogem alone: 5,000 tokens, all different, at beam 256,
            with four in flight. Its softmax is over the whole vocabulary, not over a level

FlashRec is timed in its own process, a wave at a time, and recogem over gRPC on loopback. Kernels
are compiled first, and then each engine has the card to itself.

Put site-packages' nvidia/cu13/lib on LD_LIBRARY_PATH. FlashRec also needs nvcc, and this:

    pip install --no-deps flashrec==0.1.2 flashinfer-python==0.6.13 apache-tvm-ffi==0.1.16
    pip install einops ninja nvidia-ml-py requests tabulate
    export CPLUS_INCLUDE_PATH=<site-packages>/nvidia/cu13/include
    export FLASHINFER_EXTRA_LDFLAGS='-L<folder of libcuda.so> -Wl,-z,lazy'
"""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

from benchmarks.flashrec.inputs import CASES, FULL, TINY, write_inputs
from benchmarks.flashrec.ours import Ours, write_requests
from benchmarks.served import Testbed, keep_going, report

# A FlashRec engine that takes longer has hung.
PEER_SECONDS = 180


def spawn(stack: ExitStack, module: str, *words: object) -> subprocess.Popen[bytes]:
    command = [sys.executable, "-m", f"benchmarks.flashrec.{module}", *map(str, words)]
    process = stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE))
    stack.callback(process.kill)
    return process


def build(versions: list[Ours]) -> None:
    """One at a time, since each uses all cores and finds the earlier ones' kernels in the cache."""
    for version in versions:
        with keep_going(f"recogem {version.name} build"):
            version.build()


def release(peer: subprocess.Popen[bytes]) -> None:
    try:
        peer.communicate(b"\n", timeout=PEER_SECONDS)
    finally:
        peer.kill()
        peer.wait()
    if peer.returncode:
        raise RuntimeError(f"FlashRec ended with {peer.returncode}")


def compare_answers(folder: Path) -> None:
    """Counts the SIDs that each other engine's answers share with recogem's in bf16."""

    def read(file: Path) -> list[list[tuple[int, ...]]]:
        return [list(map(tuple, answer)) for answer in json.loads(file.read_text())]

    reference = folder / "recogem-bf16.sids"
    if not reference.exists():
        return
    for file in sorted(set(folder.glob("*.sids")) - {reference}):
        pairs = list(zip(read(reference), read(file)))
        figures = {
            "with": file.stem,
            "legal": [len(theirs) for _, theirs in pairs],
            "same_first": sum(ours[:1] == theirs[:1] for ours, theirs in pairs),
        }
        for top in (10, 50):
            figures[f"top_{top}"] = [len({*ours[:top]} & {*theirs[:top]}) for ours, theirs in pairs]
        report("overlap", figures)


def measure(args: argparse.Namespace, folder: Path, stack: ExitStack) -> None:
    start, testbed = time.monotonic(), Testbed(args, folder)
    chosen = {beam: [case for case in CASES[beam] if case in args.cases] for beam in args.beams}
    versions = [
        Ours(testbed, precision, beam, cases)
        for precision in ["bf16", *["fp8"] * args.fp8]
        for beam, cases in chosen.items()
        if cases and args.only != "flashrec"
    ]
    variants = ["bf16-fa2", *["fp8-fa2"] * args.fp8, *["bf16-fa3"] * args.fa3]
    peer_runs = [
        (variant, beam, cases)
        for variant in variants
        for beam, cases in chosen.items()
        if cases and "online" not in cases and args.only != "recogem"
    ]

    compiler = spawn(stack, "kernels", *variants) if peer_runs else None
    write_inputs(folder, TINY if args.tiny else FULL, args.device)
    peers = {
        f"flashrec {variant}-{beam}": spawn(stack, "peer", folder, variant, beam, *cases)
        for variant, beam, cases in peer_runs
    }
    with ThreadPoolExecutor() as pool:
        pool.submit(build, versions)
        write_requests(folder, [case for version in versions for case in version.cases])
    if compiler and compiler.wait():
        report("flashrec kernels", {"error": f"compiling ended with {compiler.returncode}"})
    report("prepared", {"after_s": round(time.monotonic() - start)})

    for version in versions:
        with keep_going(f"recogem {version.name}"):
            version.measure()
    for name, peer in peers.items():
        with keep_going(name):
            release(peer)
    compare_answers(folder)
    report("done", {"after_s": round(time.monotonic() - start)})


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    cases = ["A", "B", "C", "online"]
    parser.add_argument("--only", choices=["recogem", "flashrec"])
    parser.add_argument("--cases", nargs="+", choices=cases, default=cases)
    parser.add_argument("--beams", nargs="+", type=int, choices=list(CASES), default=list(CASES))
    parser.add_argument("--fp8", action="store_true", help="also runs both engines in FP8")
    parser.add_argument("--fa3", action="store_true", help="also runs FlashRec with fa3 attention")
    parser.add_argument("--cache-mib", help="limits recogem's context cache, and 0 turns it off")
    parser.add_argument("--rounds", type=int, default=12, help="the most that warm up case C")
    parser.add_argument("--arch", default="sm_90", help="to compile for ahead of time, or ''")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--tiny", action="store_true", help="a toy model, to try this script")
    parser.add_argument("--time-scale", type=float, default=1, help="of each of recogem's loads")
    parser.add_argument("--binary", default="recogem")
    parser.add_argument("--port", type=int, default=18080, help="and the next, on loopback")
    parser.add_argument("--server-cpus", help="pins the server, as taskset does")
    parser.add_argument("--client-cpus", help="pins the load generator")
    args = parser.parse_args()
    # Other benchmarks turn the context cache off, since they repeat requests. This one does not.
    del os.environ["RECOGEM_CONTEXT_CACHE_MIB"]
    if args.cache_mib:
        os.environ["RECOGEM_CONTEXT_CACHE_MIB"] = args.cache_mib
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        measure(args, Path(folder), stack)


if __name__ == "__main__":
    main()
