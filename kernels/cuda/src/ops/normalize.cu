// RMS norm, or if CENTERED LayerNorm, over RUNS runs of RUN columns in a row. A run stays in registers between its
// uses. With PREPARES a warp holds the whole row, and also writes what prepare.cu would.
#include "common.cuh"

constexpr int VECS = ceil_div(RUN, 8);
#include "prepared.cuh"

extern "C" __global__ void normalize(Matrix out, Matrix in, const float* gain, const float* bias, float eps,
                                     float* out_squares, Quantized out_fp8, RowCount count) {
  u32 rows = begin(count);
  u64 run = reversed_thread_index() / LANES;
  u64 row = run / RUNS;
  u32 start = run % RUNS * RUN;
  auto column = [](int i) { return (i * LANES + threadIdx.x % LANES) * 8; };
  Vec x[EACH] = {};
  UNROLL
  for (int i = 0; i < EACH; ++i)
    if (row < rows && column(i) < RUN) x[i] = in.load(row, start + column(i));
  float mean = 0.f;
  if (CENTERED) {
    UNROLL
    for (int i = 0; i < EACH; ++i) mean = sum_of(x[i], mean);
    mean = sum_lanes<LANES>(mean) * (1.f / RUN);
  }
  auto centered = [&](int i, int e) {
    bool is_padding = CENTERED && RUN % (8 * LANES) && column(i) + e >= RUN;
    return is_padding ? 0.f : element(x[i], e) - mean;
  };
  float squares = 0.f;
  UNROLL
  for (int i = 0; i < 8 * EACH; ++i) squares = fmaf(centered(i / 8, i % 8), centered(i / 8, i % 8), squares);
  float scale = rsqrtf(sum_lanes<LANES>(squares) * (1.f / RUN) + eps);
  if (row >= rows) return;
  gain = static_cast<const float*>(__builtin_assume_aligned(gain, 16));
  bias = static_cast<const float*>(__builtin_assume_aligned(bias, 16));
  UNROLL
  for (int i = 0; i < EACH; ++i) {
    u32 c = column(i);
    if (c >= RUN) continue;
    x[i] = vec_of([&](int e) {
      float y = centered(i, e) * (GAIN ? scale * gain[c + e] : scale);
      return BIAS ? y + bias[c + e] : y;
    });
    out.store(row, start + c, x[i]);
  }
  if (PREPARES) prepare_row(x, row, count.all, out_squares, out_fp8);
}
