// The epilogue that cuBLASLt lacks. It scales each row of a GEMM's sums, adds a bias, applies an activation or a gate,
// and adds a residual. The result is stored in bf16, in FP8 with one scale a row, or both, and with SQUARES so is each
// row's sum of squares. LANES threads hold a row.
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

DEVICE float squares_of(Matrix input, u64 row) {
  float squares = 0.f;
  UNROLL
  for (int first = 0; first < INPUT_WIDTH; first += 8 * LANES) {
    u32 column = first + threadIdx.x % LANES * 8;
    Vec x = column < INPUT_WIDTH ? input.load(row, column) : Vec{};
    squares = dot(x, x, squares);
  }
  return reduce_row<true, 0>(squares);
}

extern "C" __global__ void finish(Matrix out, Quantized out_fp8, float* out_squares, Matrix sums, const float* scales,
                                  Matrix input, const float* input_squares, float eps, const bf16* bias,
                                  Matrix residual, RowCount count) {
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
  float factor = SCALED ? scales[row] : 1.f;
  if (INPUT_WIDTH) {
    float squares = INPUT_SQUARES ? input_squares[row] : squares_of(input, row);
    factor *= RowNorm::of<greater(INPUT_WIDTH, 1), false>(squares, 0.f, eps).scale;
  }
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
  if (SQUARES) {
    float squares = 0.f;
    UNROLL
    for (int i = 0; i < EACH; ++i) squares = dot(x[i], x[i], squares);
    squares = reduce_row<true, 1>(squares);
    if (column(0) == 0) out_squares[row] = squares;
  }
  if (!FP8) return;

  float largest = 0.f;
  UNROLL
  for (int i = 0; i < EACH; ++i) largest = magnitude(x[i], largest);
  // Under this scale the row's largest value is exact. In an LLM that is an outlier, whose rounding would add
  // about a tenth to the scores' error.
  float scale = tight_scale(reduce_row<false, 2>(largest));
  if (column(0) == 0) out_fp8.scale(0, row) = scale;
  UNROLL
  for (int i = 0; i < EACH; ++i)
    if (column(i) < 8 * (VECS + VECS % 2)) out_fp8.store(row, column(i), x[i], reciprocal(scale));
}
