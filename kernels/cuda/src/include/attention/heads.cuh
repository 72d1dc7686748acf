// For kernels in which a few lanes take one head of one row, eight columns each.
#pragma once
#include "fp8.cuh"

constexpr int LANES = ceil_pow2(HEAD_DIM / 8);

struct HeadLane {
  u32 row, head, first;
  bool live;

  // Idle lanes stay for the shuffles, on addresses that exist.
  static DEVICE HeadLane of(u32 block, u32 rows) {
    u64 index = (u64(block) * blockDim.x + threadIdx.x) / LANES;
    u32 row = index / HEADS;
    u32 first = threadIdx.x % LANES * 8;
    bool live = row < rows && first < HEAD_DIM;
    return {live ? row : 0, u32(index % HEADS), live ? first : 0, live};
  }
};

// A lane's part of the attention over each of the context's RUNS, if it has any (see run.cuh). Without kSoftmax, the
// runs have no normalisers and are simply added.
template <bool kSoftmax>
struct RunResults {
  Vec results[greater(RUNS, 1)];
  float weights[greater(RUNS, 1)];

  // Each run has `rows` rows. Returns the highest of `peak` and the runs' normalisers.
  DEVICE float load(Matrix partial, const float* normalizers, u32 rows, u32 row, u32 head, u32 column, float peak) {
    UNROLL
    for (int run = 0; run < RUNS; ++run) {
      u64 from = u64(run) * rows + row;
      results[run] = partial.load(from, column);
      weights[run] = kSoftmax ? normalizers[from * HEADS + head] : -INF;
      peak = fmaxf(peak, weights[run]);
    }
    return peak;
  }

  // Turns the normalisers into weights relative to `peak`, and returns their sum.
  DEVICE float weigh(float peak) {
    float total = 0.f;
    UNROLL
    for (int run = 0; run < RUNS; ++run) total += weights[run] = kSoftmax ? exp2_fast(weights[run] - peak) : 1.f;
    return total;
  }

  // The weighted sum of the lane's column `i`.
  DEVICE float sum(int i) const {
    float sum = 0.f;
    UNROLL
    for (int run = 0; run < RUNS; ++run) sum = fmaf(weights[run], element(results[run], i), sum);
    return sum;
  }
};
