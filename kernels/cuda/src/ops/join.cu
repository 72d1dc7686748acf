// Joins the results of attention over the RUNS of each context, by their normalisers. A few lanes take
// one head of one beam.
#include "attention/heads.cuh"

extern "C" __global__ void join(Output<FP8> out, Matrix partial, const float* normalizers, RowCount count) {
  u32 rows = begin(count);
  auto [row, head, first, live] = HeadLane::of(blockIdx.x, rows);
  if (!__any_sync(WARP, live)) return;
  u32 column = head * HEAD_DIM + first;
  RunResults<true> runs;
  // The peak starts finite so that an empty context gives zeros and not NaNs.
  float total = runs.weigh(runs.load(partial, normalizers, count.all, row, head, column, -1e30f));
  float inverse = total == 0.f ? 0.f : reciprocal(total);
  Vec result = vec_of([&](int i) { return runs.sum(i) * inverse; });
  store_span<LANES>(out, live, row, column, {result});
}
