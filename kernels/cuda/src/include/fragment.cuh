// Tensor-core fragments. Of 16 rows, a lane holds rows lane / 4 and lane / 4 + 8. Of each block of
// eight columns it holds two, from 2 * (lane % 4): accumulator 4 * block + 2 * half + column.
#pragma once
#include "common.cuh"

// Takes a lane's pairs of four blocks in one row, and gives it the whole of block lane % 4.
DEVICE Vec gather_block(Vec v) {
  UNROLL
  for (int bit = 1; bit <= 2; bit *= 2) {
    bool upper = threadIdx.x & bit;
    UNROLL
    for (int i = 0; i < 4; ++i) {
      if (i & bit) continue;
      u32 got = __shfl_xor_sync(WARP, upper ? v.pair[i] : v.pair[i + bit], bit);
      v.pair[i] = upper ? got : v.pair[i];
      v.pair[i + bit] = upper ? v.pair[i + bit] : got;
    }
  }
  return v;
}

// Of row r's 32 columns from 32 * v, times `factor`, gives a lane the eight from 8 * (lane % 4). A row that is
// not `live` is zeros.
template <int kCount>
DEVICE Vec gather_row(const float (&sums)[kCount], int r, int v, float factor, bool live = true) {
  return gather_block(vec_of([&](int i) {
    int index = 16 * v + i / 2 * 4 + 2 * r + i % 2;
    return index < kCount && live ? sums[index] * factor : 0.f;
  }));
}

#define MMA(kind, d, a, b0, b1)                                                             \
  asm("mma.sync.aligned." kind ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                                      \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))

// d[0..4] += a (16 x 16) · b (16 x 8)
DEVICE void mma(float* d, const u32 (&a)[4], u32 b0, u32 b1) { MMA("m16n8k16.row.col.f32.bf16.bf16", d, a, b0, b1); }

// The same in FP8, where those registers hold twice the depth. With kWidens, the tensor cores get it as f16.
template <bool kWidens>
DEVICE void mma_fp8(float* d, const u32 (&a)[4], u32 b0, u32 b1) {
  if constexpr (kWidens) {
    UNROLL
    for (int half = 0; half < 2; ++half) {
      auto widen = [&](u32 four) {
        unsigned short pairs[2];
        asm("mov.b32 {%0, %1}, %2;" : "=h"(pairs[0]), "=h"(pairs[1]) : "r"(four));
        asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(four) : "h"(pairs[half]));
        return four;
      };
      u32 wide[4] = {widen(a[0]), widen(a[1]), widen(a[2]), widen(a[3])};
      MMA("m16n8k16.row.col.f32.f16.f16", d, wide, widen(b0), widen(b1));
    }
  } else {
    MMA("m16n8k32.row.col.f32.e4m3.e4m3", d, a, b0, b1);
  }
}

// Four 8 x 8 matrices; lanes 8 * i.. give the shared addresses of the rows of matrix i.
template <bool kTranspose = false>
DEVICE void load_fragments(u32 (&r)[4], u32 row) {
  if (kTranspose) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
                 : "r"(row)
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
                 : "r"(row)
                 : "memory");
  }
}

// Starts a copy of 16 bytes into shared memory, of which those from `bytes` on, or all, are zeros.
DEVICE void copy_or_zero(u32 to, const void* from, u32 bytes, bool zero) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(zero ? 0 : bytes) : "memory");
}

// The same for all 16 or none, which takes fewer instructions. With `zero`, `from` is not read.
DEVICE void copy_or_zero(u32 to, const void* from, bool zero) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; cp.async.cg.shared.global [%0], [%1], 16, p; }" ::"r"(to),
               "l"(from), "r"(u32(zero))
               : "memory");
}

DEVICE void await_all_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }
DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int kPending>
DEVICE void await_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
  __syncthreads();
}
