// Two warps of the GEMM run a tile ahead of the warpgroups, so that those never wait for global memory. They work out
// what each row's sums are multiplied by (the norm, the FP8 scales and an expert's share), and prefetch into L2 what
// the epilogue will load. FP8 GEMMs with a residual are bound by memory, and gain about 3% from that.
#pragma once
#include "gemm/schedule.cuh"
#include "norm.cuh"

// What each row's sums are multiplied by. It is negated where the row's scale changes along K.
__shared__ float factors[ROWS];
// Each row's index, as in grouping.cuh.
__shared__ u32 indices[ROWS];
// For a residual that is still to be normalised, each row's scale and shift as a pair of bf16.
__shared__ u32 residual_norms[ROWS];
constexpr bool SCALED = PARTIALS || SPANS || Grouping::BY_EXPERT;

// The row of `a` that a tile's row multiplies.
DEVICE u32 source_row(const Arguments& g, Tile tile, u32 row, u32 index) {
  return Grouping::a_row(g, tile.row * ROWS + row, index);
}

constexpr int IN_FLIGHT = PERSISTENT && WARPGROUPS > 1 ? 20 : 32;

// kLanes lanes share a row. Loads bypass L1, which may be stale in a GEMM that waits for no kernel.
template <int kLanes, int kParts, int kWidth, bool kCentered>
DEVICE RowNorm norm_of(const float* parts, u32 rows, u32 row, float eps) {
  constexpr int AT_ONCE = IN_FLIGHT >> kCentered;
  u32 part = threadIdx.x % kLanes;
  float squares = 0.f;
  float sum = 0.f;
#pragma unroll AT_ONCE
  for (int i = 0; i < kParts; i += kLanes) {
    if (i + kLanes <= kParts || i + part < kParts) {
      squares += __ldcg(parts + u64(i + part) * rows + row);
      if (kCentered) sum += __ldcg(parts + u64(kParts + i + part) * rows + row);
    }
  }
  return RowNorm::of<greater(kWidth, 1), kCentered>(sum_lanes<kLanes>(squares),
                                                    kCentered ? sum_lanes<kLanes>(sum) : 0.f, eps);
}

template <int kLanes>
DEVICE float factor_of(const Arguments& g, u32 row) {
  u32 part = threadIdx.x % kLanes;
  float differing = 0.f;
  float last = SPANS ? __ldcg(&g.a.scale(SPANS - 1, row)) : 1.f;
#pragma unroll IN_FLIGHT
  for (int i = 0; i < SPANS - 1; i += kLanes)
    differing += fabsf(__ldcg(&g.a.scale(i + kLanes <= SPANS ? i + part : min(i + part, SPANS - 1), row)) - last);
  float scale = last;
  if (PARTIALS) scale *= norm_of<kLanes, PARTIALS, K, CENTERED>(g.squares, Grouping::a_rows(g), row, g.eps).scale;
  return SPANS > 1 && sum_lanes<kLanes>(differing) != 0.f ? -scale : scale;
}

template <int kLanes>
DEVICE u32 residual_norm_of(const Arguments& g, u32 row) {
  auto [mean, scale] = norm_of<kLanes, RESIDUAL_PARTIALS, RESIDUAL_WIDTH, RESIDUAL_CENTERED>(
      g.residual_squares, g.count.all, row, g.residual_eps);
  // The shift must cancel the mean under the scale as it is rounded.
  return pack(scale, -mean * low(pack(scale, 0.f)));
}

// A block with a single tile reads its bias and its residual's gain only at its very end, where a miss would be all
// lost time.
DEVICE void prefetch_vectors(const Arguments& g, Tile tile) {
  u32 column = tile.w_row() + threadIdx.x % 32 * 16;
  if (threadIdx.x % 32 * 16 >= COLUMNS || column >= BIASES) return;
  if (BIAS) asm volatile("prefetch.global.L1 [%0];" ::"l"(g.bias + column));
  if (RESIDUAL_PARTIALS) asm volatile("prefetch.global.L1 [%0];" ::"l"(g.residual_gain + column));
}

// `warp` is 0 or 1.
template <class Epilogue>
DEVICE void write_row_factors(const Arguments& g, Ring<1> ring, u32 warp) {
  // Where rows are few, lanes share one, which leaves less code to load into a cold instruction cache.
  constexpr int LANES = greater(64 / LOADED, 1);
  constexpr int EACH = ceil_div(LOADED, 64);
  u32 first = (32 * EACH * warp + threadIdx.x % 32) / LANES;
  float w_scale = SPANS ? tight_scale(*g.w_magnitude) : 1.f;
  auto prefetch = [&](Tile tile) {
    if (PERSISTENT && tile.row != NONE) {
      UNROLL
      for (int r = 0; r < EACH; ++r)
        Epilogue::prefetch(g, min(tile.row * ROWS + first + 32 * r, g.count.all - 1), tile.column);
    }
  };
  if (!PERSISTENT && (BIAS || RESIDUAL_PARTIALS) && warp == 0) prefetch_vectors(g, Schedule(g).tile(g));
  await_operands();
  Tile before = {NONE, 0};
  each_tile(g, [&](Tile tile) {
    float factor[EACH];
    u32 index[EACH];
    u32 residual_norm[EACH];
    UNROLL
    for (int r = 0; r < EACH; ++r) {
      u32 choice = Grouping::choice(g, tile.row, first + 32 * r);
      float share = Grouping::share(g, choice);
      index[r] = Grouping::index(choice);
      u32 row = source_row(g, tile, first + 32 * r, index[r]);
      factor[r] = factor_of<LANES>(g, row) * w_scale * share;
      if (RESIDUAL_PARTIALS) residual_norm[r] = residual_norm_of<LANES>(g, row);
      if (choice == NONE) factor[r] = 0.f;
    }
    ring.await_free();
    UNROLL
    for (int r = 0; r < EACH; ++r) {
      factors[first + 32 * r] = factor[r];
      if (Grouping::BY_EXPERT) indices[first + 32 * r] = index[r];
      if (RESIDUAL_PARTIALS) residual_norms[first + 32 * r] = residual_norm[r];
    }
    ring.full().arrive_if(true);
    ring.advance();
    // The prefetch should come as a tile's mainloop starts, since L2 would not keep the data any longer. The ring frees
    // up when the mainloop takes its factors: at a tile's start if scales may change, and otherwise at its end.
    // Experts' rows are so much data that they are better prefetched late in either case.
    prefetch(SPANS > 1 || EXPERT_ROWS ? before : tile);
    before = tile;
  });
  if (PERSISTENT && SPANS > 1) ring.await_free();
  if (SPANS > 1 || EXPERT_ROWS) prefetch(before);
}
