"""The kernels that FlashRec runs on. As a script, it compiles FlashInfer's ahead of time.

python -m benchmarks.flashrec.kernels bf16-fa2 fp8-fa2
"""

import re
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import flashinfer
import torch
import triton
import triton.language as tl
from flashinfer.jit import attention, gen_act_and_mul_module, norm, rope
from flashinfer.jit.attention import modules
from torch import Tensor

from benchmarks.flashrec.inputs import HEAD_DIM


def skip_unused_kernels() -> None:
    """FlashInfer compiles eight kinds of attention for each module, which takes minutes. FlashRec
    calls two. The others stay unbound, so the modules must be linked with `-z lazy`."""
    stock = modules.gen_jit_spec
    unused = re.compile(r"ragged.*kernel_mask|mask_[23]|sm90_kernel_mask_0")

    def gen_jit_spec(name: str, sources: list[Path], **options: object) -> object:
        return stock(name, [file for file in sources if not unused.search(file.name)], **options)

    modules.gen_jit_spec = gen_jit_spec


def compile_modules(variants: list[str]) -> None:
    bf16, shape = torch.bfloat16, (torch.int32, HEAD_DIM, HEAD_DIM, 0, False, False)
    specs = [
        attention.gen_batch_decode_module(bf16, bf16, bf16, *shape),
        norm.gen_norm_module(),
        rope.gen_rope_module(),
        gen_act_and_mul_module("silu"),
    ]
    for variant in variants:
        precision, backend = variant.split("-")
        cached = torch.float8_e4m3fn if precision == "fp8" else bf16
        specs.append(attention.gen_batch_prefill_module(backend, bf16, cached, bf16, *shape, False))
    with ThreadPoolExecutor(len(specs)) as pool:
        list(pool.map(lambda spec: spec.build(verbose=False), specs))


@triton.jit
def quantize_rows(x: tl.tensor, out: tl.tensor, scales: tl.tensor, WIDTH: tl.constexpr) -> None:
    at = tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)
    row = tl.load(x + at).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(row), 0), 1e-12) / 448
    tl.store(out + at, (row / scale).to(tl.float8e4nv))
    tl.store(scales + tl.program_id(0), scale)


@triton.jit
def store_rows(
    keys: tl.tensor,
    values: tl.tensor,
    key_stride: tl.tensor,
    value_stride: tl.tensor,
    key_cache: tl.tensor,
    value_cache: tl.tensor,
    slots: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:
    row, at = tl.program_id(0), tl.arange(0, WIDTH)
    slot = tl.load(slots + row) * WIDTH + at
    tl.store(key_cache + slot, tl.load(keys + row * key_stride + at))
    tl.store(value_cache + slot, tl.load(values + row * value_stride + at))


def rotate_and_store(
    positions: Tensor,
    query: Tensor,
    key: Tensor,
    head_size: int,
    cos_sin_cache: Tensor,
    fused_set_kv_buffer_arg: Any = None,
) -> None:
    flashinfer.apply_rope_with_cos_sin_cache_inplace(
        positions, query, key, head_size, cos_sin_cache
    )
    if kv := fused_set_kv_buffer_arg:
        strides = key.stride(0), kv.value.stride(0)
        store_rows[(len(key),)](
            key, kv.value, *strides, kv.k_buffer, kv.v_buffer, kv.cache_loc, key.shape[1]
        )


def quantize(x: Tensor, out: Tensor, scales: Tensor) -> None:
    quantize_rows[(len(x),)](x, out, scales, x.shape[1], num_warps=8)


def scaled_mm(
    a: Tensor, b: Tensor, a_scales: Tensor, b_scales: Tensor, dtype: torch.dtype, bias: None
) -> Tensor:
    scales = a_scales, b_scales.view(1, -1)
    return torch._scaled_mm(a, b, *scales, out_dtype=dtype, use_fast_accum=True)


def sgl_kernel() -> SimpleNamespace:
    """Stands in for sgl-kernel, a wheel of 536 MB."""
    return SimpleNamespace(
        rmsnorm=flashinfer.rmsnorm,
        fused_add_rmsnorm=flashinfer.fused_add_rmsnorm,
        silu_and_mul=flashinfer.silu_and_mul,
        apply_rope_with_cos_sin_cache_inplace=rotate_and_store,
        FusedSetKVBufferArg=SimpleNamespace,
        sgl_per_token_quant_fp8=quantize,
        fp8_scaled_mm=scaled_mm,
    )


if __name__ == "__main__":
    skip_unused_kernels()
    compile_modules(sys.argv[1:])
