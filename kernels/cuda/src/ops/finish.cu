// The epilogue that cuBLASLt lacks. It scales each row of a GEMM's sums, adds a bias, applies an activation or a gate,
// and adds a residual. The result is stored in bf16, in FP8 with one scale a row, or both. LANES threads hold a row.
#include "activation.cuh"
#include "fp8.cuh"
#include "norm.cuh"

constexpr int EACH = ceil_div(VECS, LANES);

// The sum of a row's values, or their maximum. A row of several warps has its block to itself, and each kUse has its
// own shared memory.
template <bool kSum, int kUse>
DEVICE float reduce_row(float x) {
  x = kSum ? sum_lanes<32>(x) : max_lanes<32>(x);
  if (LANES == 32) return x;
  __shared__ float of_warps[LANES / 32];
  if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = x;
  __syncthreads();
  x = of_warps[threadIdx.x % (LANES / 32)];
  return kSum ? sum_lanes<LANES / 32>(x) : max_lanes<LANES / 32>(x);
}

// The scale that an RMS norm gives a row of the GEMM's input.
DEVICE float norm_scale(Matrix input, u64 row, float eps) {
  float squares = 0.f;
  UNROLL
  for (int first = 0; first < INPUT_WIDTH; first += 8 * LANES) {
    u32 column = first + threadIdx.x % LANES * 8;
    Vec x = column < INPUT_WIDTH ? input.load(row, column) : Vec{};
    squares = dot(x, x, squares);
  }
  return RowNorm::of<greater(INPUT_WIDTH, 1), false>(reduce_row<true, 0>(squares), 0.f, eps).scale;
}

extern "C" __global__ void finish(Matrix out, Quantized out_fp8, Matrix sums, const float* scales, Matrix input,
                                  float input_eps, const bf16* bias, Matrix residual, float eps_of_row,
                                  RowCount count) {
  u32 rows = begin(count);
  u64 row = reversed_thread_index() / LANES;
  if (row >= rows) return;
  auto column = [](int i) { return (i * LANES + threadIdx.x % LANES) * 8; };
  // Nothing is stored until all is read, so that the loads are in flight together.
  Vec parts[EACH][1 + GATED] = {};
  UNROLL
  for (int i = 0; i < EACH; ++i) {
    UNROLL
    for (int part = 0; part <= GATED; ++part)
      if (column(i) < 8 * VECS) parts[i][part] = sums.load(row, (1 + GATED) * column(i) + 8 * part);
  }
  float factor = INPUT_WIDTH ? norm_scale(input, row, input_eps) : SCALED ? scales[row] : 1.f;
  Vec x[EACH] = {};
  UNROLL
  for (int i = 0; i < EACH; ++i) {
    if (column(i) >= 8 * VECS) continue;
    Vec biases[1 + GATED];
    UNROLL
    for (int part = 0; part <= GATED; ++part)
      biases[part] = BIAS ? load(bias + (1 + GATED) * column(i) + 8 * part) : Vec{};
    Vec base = RESIDUAL ? residual.load(row, column(i)) : Vec{};
    x[i] = vec_of([&](int e) {
      auto sum = [&](int part) { return fmaf(factor, element(parts[i][part], e), element(biases[part], e)); };
      return activation<ACTIVATION>(sum(0)) * (GATED ? sum(GATED) : 1.f) + element(base, e);
    });
  }
  UNROLL
  for (int i = 0; i < EACH; ++i)
    if (BF16 && column(i) < 8 * VECS) out.store(row, column(i), x[i]);
  if (!FP8) return;

  float size = 0.f;
  UNROLL
  for (int i = 0; i < EACH; ++i) size = NORMED ? dot(x[i], x[i], size) : magnitude(x[i], size);
  size = reduce_row<NORMED, 1>(size);
  // No element exceeds its row's length, so that too is a scale under which nothing saturates.
  float scale = tight_scale(NORMED ? sqrtf(size + eps_of_row) : size);
  if (column(0) == 0) out_fp8.scale(0, row) = scale;
  UNROLL
  for (int i = 0; i < EACH; ++i)
    if (column(i) < 8 * (VECS + VECS % 2)) out_fp8.store(row, column(i), x[i], reciprocal(scale));
}
