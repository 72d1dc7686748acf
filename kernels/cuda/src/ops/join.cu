// Joins the results of attention over the RUNS of each context, by their normalisers. A few lanes take
// one head of one beam.
#include "fp8.cuh"

#if FP8
using Output = Quantized;
#else
using Output = Matrix;
#endif

constexpr int LANES = ceil_pow2(HEAD_DIM / 8);

extern "C" __global__ void join(Output out, float* joined, Matrix seen, const float* normalizers, u32 rows) {
  begin();
  u32 first = threadIdx.x % LANES * 8, head = thread_index() / LANES % HEADS, row = thread_index() / LANES / HEADS;
  // Idle lanes stay for the shuffles, on addresses that exist.
  bool live = row < rows && first < HEAD_DIM;
  if (!live) row = 0, first = 0;
  u32 column = head * HEAD_DIM + first;
  Vec parts[RUNS];
  // The peak starts finite so that an empty context gives zeros and not NaNs.
  float weights[RUNS], peak = -1e30f, total = 0.f;
  UNROLL for (int run = 0; run < RUNS; ++run) {
    u64 from = (row / BEAMS * RUNS + run) * BEAMS + row % BEAMS;
    parts[run] = seen.load(from, column), weights[run] = normalizers[from * HEADS + head];
    peak = fmaxf(peak, weights[run]);
  }
  UNROLL for (float& weight : weights) total += weight = exp2_fast(weight - peak);
  float inverse = total == 0.f ? 0.f : reciprocal(total);
  Vec result = vec_of([&](int i) {
    float sum = 0.f;
    UNROLL for (int run = 0; run < RUNS; ++run) sum = fmaf(weights[run], element(parts[run], i), sum);
    return sum * inverse;
  });
  if (live && joined && first == 0) joined[u64(row) * HEADS + head] = peak + __log2f(total);
#if FP8
  float scale = scale_for(max_lanes<LANES>(magnitude(result, 0.f)));
  if (live && first == 0) out.scale(head, row) = scale;
  if (live) out.store(row, column, result, reciprocal(scale));
#else
  if (live) out.store(row, column, result);
#endif
}
