// Two warps of the fused product run a tile ahead of the warpgroups, so that those never wait for
// global memory.
#pragma once
#include "tiles.cuh"

// What each row's sums are multiplied by. It is negated where the row's scale changes along K.
__shared__ float factors[ROWS];
// In a group: the row of `a` that is gathered, or else the row of the result. It may be NONE.
__shared__ u32 places[ROWS];
constexpr bool SCALED = PARTIALS || SPANS || GROUPED;

// The row of `a` that a tile's row multiplies, or one that exists.
DEVICE u32 source_row(const Arguments& g, Tile tile, u32 row, u32 place) {
  return GATHER ? min(place, g.groups.rows - 1) : min(tile.row * ROWS + row, g.rows - 1);
}

// kLanes lanes share a row. Loads go past L1, as a product BESIDE another waits for no kernel.
template <int kLanes>
DEVICE float factor_of(const Arguments& g, u32 row) {
  constexpr int IN_FLIGHT = DEFER && WARPGROUPS > 1 ? 20 : 32;
  u32 part = threadIdx.x % kLanes, rows = GATHER ? g.groups.rows : g.rows;
  float squares = 0.f, differing = 0.f, scale = SPANS ? __ldcg(&g.a.scale(SPANS - 1, row)) : 1.f;
  _Pragma("unroll IN_FLIGHT") for (int i = 0; i < PARTIALS; i += kLanes)
    if (i + kLanes <= PARTIALS || i + part < PARTIALS) squares += __ldcg(g.squares + u64(i + part) * rows + row);
  _Pragma("unroll IN_FLIGHT") for (int i = 0; i < SPANS - 1; i += kLanes)
    differing += fabsf(__ldcg(&g.a.scale(i + kLanes <= SPANS ? i + part : min(i + part, SPANS - 1), row)) - scale);
  if (PARTIALS) scale *= rsqrtf(sum_lanes<kLanes>(squares) * (1.f / K) + g.eps);
  return SPANS > 1 && sum_lanes<kLanes>(differing) != 0.f ? -scale : scale;
}

template <class Result>
DEVICE void scout(const Arguments& g, Ring<1> ring, u32 warp) {
  // Where rows are few, lanes share one, which makes for less code to start cold.
  constexpr int LANES = greater(64 / LOADED, 1), EACH = ceil_div(LOADED, 64);
  u32 first = (32 * EACH * warp + threadIdx.x % 32) / LANES;
  float w_scale = SPANS ? tight_scale(*g.w_most) : 1.f;
  auto announce = [&](Tile tile) {
    if (DEFER && tile.row != NONE)
      UNROLL for (int r = 0; r < EACH; ++r) Result::announce(g, min(tile.row * ROWS + first + 32 * r, g.rows - 1), tile.column);
  };
  await_operands();
  Tile before = {NONE, 0};
  each_tile(g, [&](Tile tile) {
    float factor[EACH];
    u32 place[EACH];
    UNROLL for (int r = 0; r < EACH; ++r) {
      u32 choice = GROUPED ? g.groups.choice(g.groups.group(tile.row), first + 32 * r) : 0;
      float share = GROUPED && !GATHER ? g.groups.share(choice) : 1.f;
      place[r] = GATHER ? Groups::row_of<greater(GROUPED, 1)>(choice) : choice;
      factor[r] = factor_of<LANES>(g, source_row(g, tile, first + 32 * r, place[r])) * w_scale * share;
      if (choice == NONE) factor[r] = 0.f;
    }
    ring.await_free();
    UNROLL for (int r = 0; r < EACH; ++r) {
      factors[first + 32 * r] = factor[r];
      if (GROUPED) places[first + 32 * r] = place[r];
    }
    ring.full().arrive_if(true);
    ring.advance();
    // What a tile's pieces read is fetched as its products start: L2 would keep it no longer. Factors
    // are taken at a tile's start if scales may change, and otherwise at its end. PARTS are so much that
    // in bf16 they are better fetched only then.
    announce(SPANS > 1 || PARTS ? before : tile);
    before = tile;
  });
  if (DEFER && SPANS > 1) ring.await_free();
  if (SPANS > 1 || PARTS) announce(before);
}
