// The experts' GEMMs on the tensor cores of any card from sm_80 on. A block multiplies one tile of
// an expert's rows by COLUMNS rows of its matrix. The first GEMM, which is GATED, gathers its rows and
// leaves them in tiles; the second weighs each and scatters it to its choice's row.
//
// Two FP8 values are moved as one bf16, and tensor cores expect them in the same places. K and DEPTH count such pairs.
#include "activation.cuh"
#include "fp8.cuh"
#include "fragment.cuh"
#include "groups.cuh"

// STRIDE and STAGE are in bytes.
constexpr int STRIDE = 2 * DEPTH + 16;
constexpr int STEPS = ceil_div(K, DEPTH);
// A warp takes half of the tile's rows, and 64 columns.
constexpr int THREADS = COLUMNS;
constexpr int FRAGMENTS = ROWS / 32;
constexpr int STAGE = (ROWS + COLUMNS) * STRIDE;
constexpr int SHARED_BYTES = STAGES * STAGE;
// The rows of a stage that the block copies at once.
constexpr int SWEEP = THREADS / (DEPTH / 8);

// What multiplies the sums of a row of `a`.
DEVICE float scale_of(Matrix a, Matrix w, u32 row) { return 1.f; }
DEVICE float scale_of(Quantized a, Quantized w, u32 row) { return a.scale(0, row) * tight_scale(*w.scales); }

extern "C" __global__ void __launch_bounds__(THREADS) grouped(Matrix out, Output<FP8> a, Output<FP8> w, Groups groups) {
  extern __shared__ Vec dynamic_shared[];
  u32 tiles = shared_address(dynamic_shared);
  begin();
  u32 tile = blockIdx.x / ceil_div(N, COLUMNS);
  u32 column = blockIdx.x % ceil_div(N, COLUMNS) * COLUMNS;
  if (tile >= groups.tiles()) return;
  Group group = groups.group(tile);
  if (!group.count) return;
  u32 row = tile * ROWS;
  u32 w_row = group.expert * N + column;
  auto choice = [&](u32 r) { return groups.choice(group, r); };
  auto source = [&](u32 r) { return GATED ? Groups::row_of<TOP_K>(choice(r)) : row + r; };

  // Rows past the last of the tile or of the matrix repeat it, and their sums are not stored.
  u32 own_row = threadIdx.x / (DEPTH / 8);
  u32 own_column = threadIdx.x % (DEPTH / 8) * 8;
  const bf16* from[(ROWS + COLUMNS) / SWEEP];
  UNROLL
  for (int i = 0; i < (ROWS + COLUMNS) / SWEEP; ++i) {
    u32 r = i * SWEEP + own_row;
    from[i] = i < ROWS / SWEEP ? as_bf16(a).at(source(min(r, group.count - 1)), own_column)
                               : as_bf16(w).at(w_row + min(r - ROWS, N - 1 - column), own_column);
  }
  auto fetch = [&](int step) {
    u32 to = tiles + step % STAGES * STAGE + own_row * STRIDE + 2 * own_column;
    bool outside = K % DEPTH && step * DEPTH + own_column >= K;
    UNROLL
    for (int i = 0; step < STEPS && i < (ROWS + COLUMNS) / SWEEP; ++i)
      copy_or_zero(to + i * SWEEP * STRIDE, from[i] + step * DEPTH, outside);
    commit_copies();
  };
  UNROLL
  for (int step = 0; step < STAGES - 1; ++step) fetch(step);

  int lane = threadIdx.x % 32;
  int warp_row = threadIdx.x / 32 % 2 * (ROWS / 2);
  int warp_column = threadIdx.x / 64 * 64;
  // The fragments of the next 16 columns are read while those of these are multiplied.
  u32 left[2][FRAGMENTS][4], right[2][4][4];
  auto read = [&](int step, int k) {
    u32 stage = tiles + step % STAGES * STAGE + 32 * k;
    UNROLL
    for (int f = 0; f < FRAGMENTS; ++f)
      load_fragments(left[k % 2][f], stage + (warp_row + 16 * f + lane % 16) * STRIDE + lane / 16 * 16);
    UNROLL
    for (int n = 0; n < 4; ++n) {
      int r = ROWS + warp_column + 16 * n + lane / 16 * 8 + lane % 8;
      load_fragments(right[k % 2][n], stage + r * STRIDE + lane / 8 % 2 * 16);
    }
  };
  float sums[FRAGMENTS][32] = {};
  await_copies<STAGES - 2>();
  read(0, 0);
  NO_UNROLL
  for (int step = 0; step < STEPS; ++step) {
    UNROLL
    for (int k = 0; k < DEPTH / 16; ++k) {
      bool is_last = k == DEPTH / 16 - 1;
      if (is_last) await_copies<STAGES - 2>();
      read(step + is_last, is_last ? 0 : k + 1);
      if (k == 0) fetch(step + STAGES - 1);
      UNROLL
      for (int n = 0; n < 4; ++n) {
        UNROLL
        for (int f = 0; f < FRAGMENTS; ++f) {
          const u32(&b)[4] = right[k % 2][n];
          UNROLL
          for (int half = 0; half < 2; ++half) {
            float* d = sums[f] + 8 * n + 4 * half;
            if (FP8) mma_fp8<WIDENS>(d, left[k % 2][f], b[2 * half], b[2 * half + 1]);
            if (!FP8) mma(d, left[k % 2][f], b[2 * half], b[2 * half + 1]);
          }
        }
      }
    }
  }

  UNROLL
  for (int f = 0; f < FRAGMENTS; ++f) {
    UNROLL
    for (int r = 0; r < 2; ++r) {
      u32 within = warp_row + 16 * f + 8 * r + lane / 4;
      u32 out_row = GATED ? row + within : choice(within);
      float scale = within < group.count ? scale_of(a, w, source(within)) : 0.f;
      float share = GATED ? 1.f : groups.share(out_row);
      UNROLL
      for (int v = 0; v < (GATED ? 1 : 2); ++v) {
        Vec x = gather_block(vec_of([&](int i) {
          auto sum = [&](int block) { return (FP8 ? scale : 1.f) * sums[f][4 * block + 2 * r + i % 2]; };
          return GATED ? activation<SILU>(sum(i / 2 * 2)) * sum(i / 2 * 2 + 1) : share * sum(4 * v + i / 2);
        }));
        u32 c = (column + warp_column) / (GATED ? 2 : 1) + 32 * v + lane % 4 * 8;
        if (within < group.count && c < (GATED ? N / 2 : N)) out.store(out_row, c, x);
      }
    }
  }
}
