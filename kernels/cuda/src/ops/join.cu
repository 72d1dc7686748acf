// Joins the results of attention over the RUNS of each context, by their normalisers. A few lanes take
// one head of one beam.
#include "attention/heads.cuh"

extern "C" __global__ void join(Output<FP8> out, Matrix partial, const float* normalizers, RowCount count) {
  u32 rows = begin(count);
  auto [row, head, first, live] = HeadLane::of(blockIdx.x, rows);
  if (!__any_sync(WARP, live)) return;
  u32 column = head * HEAD_DIM + first;
  Vec parts[RUNS];
  // The peak starts finite so that an empty context gives zeros and not NaNs.
  float weights[RUNS];
  float peak = -1e30f;
  float total = 0.f;
  UNROLL
  for (int run = 0; run < RUNS; ++run) {
    u64 from = u64(run) * count.all + row;
    parts[run] = partial.load(from, column);
    weights[run] = normalizers[from * HEADS + head];
    peak = fmaxf(peak, weights[run]);
  }
  UNROLL
  for (float& weight : weights) total += weight = exp2_fast(weight - peak);
  float inverse = total == 0.f ? 0.f : reciprocal(total);
  Vec result = vec_of([&](int i) {
    float sum = 0.f;
    UNROLL
    for (int run = 0; run < RUNS; ++run) sum = fmaf(weights[run], element(parts[run], i), sum);
    return sum * inverse;
  });
  store_span<LANES>(out, live, row, column, {result});
}
