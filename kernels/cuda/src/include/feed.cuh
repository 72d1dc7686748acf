// Fills the fused product's stages: one thread with TMA, or two warps if it must GATHER its rows.
#pragma once
#include "tiles.cuh"

struct Weights {
  u32 row;
  // Whether the cluster's blocks multiply the same, and so each loads its share for both.
  bool common;

  DEVICE Weights(const Arguments& g, Tile tile) {
    u32 expert = GROUPED ? g.groups.group(tile.row).expert : 0;
    row = expert * N + tile.w_row(), common = !GROUPED || CLUSTER == 1 || g.groups.group(tile.row ^ 1).expert == expert;
  }

  DEVICE void load(const TensorMap& w, u32 stages, const Ring<STAGES>& at, int step) const {
    u32 to = stages + at.slot * STAGE_BYTES + A_BYTES, share = blockIdx.x % CLUSTER * (COLUMNS / CLUSTER);
    at.full().expect(GATHER ? STAGE_BYTES - A_BYTES : STAGE_BYTES);
    if (common) return share_tile<CLUSTER>(to + share * ROW_BYTES, w, at.full(), step * DEPTH, row + share);
    UNROLL for (share = 0; share < COLUMNS; share += COLUMNS / CLUSTER) load_tile(to + share * ROW_BYTES, w, at.full(), step * DEPTH, row + share);
  }
};

// The other block of a cluster still arrives at this one's barriers.
DEVICE void outlast(Ring<STAGES> ring) {
  if (CLUSTER > 1)
    for (int i = 0; i < STAGES; ++i, ring.advance()) ring.await_free();
}

DEVICE void feed(const TensorMap& a, const TensorMap& w, const Arguments& g, u32 stages, Ring<STAGES> ring) {
  // So many of the first weights load while the kernel before this one is still running.
  int early = lesser(STAGES, STEPS);
  each_tile(g, [&](Tile tile) {
    Weights weights(g, tile);
    auto load_a = [&](int step) { load_tile(stages + ring.slot * STAGE_BYTES, a, ring.full(), step * DEPTH, tile.row * ROWS, BRIEF_A); };
    if (early) {
      Ring<STAGES> at = ring;
      _Pragma("unroll 1") for (int step = 0; step < early; ++step, at.advance()) weights.load(w, stages, at, step);
      await_operands();
      _Pragma("unroll 1") for (int step = 0; step < early; ++step, ring.advance()) load_a(step);
    }
    _Pragma("unroll 1") for (int step = early; step < STEPS; ++step, ring.advance())
      ring.await_free(), weights.load(w, stages, ring, step), load_a(step);
    early = 0;
  });
  outlast(ring);
}

// While rows are routed, memory is idle. Where nearly every expert will get one tile, the weights that
// the first tiles then start with are fetched into L2 meanwhile.
DEVICE void foresee(const TensorMap& w, const Arguments& g) {
  if (blockIdx.x >= g.groups.experts * ACROSS) return;
  Tile tile = Tile::nth(blockIdx.x, g.groups.experts, false);
  _Pragma("unroll 1") for (int step = 0; step < lesser(FORESEEN, STEPS); ++step) fetch_into_l2(w, step * DEPTH, tile.row * N + tile.w_row());
}

// Eight lanes copy a row, swizzled as TMA would, and so eight rows are copied at once. Rows that fill a
// tile up are zeros.
DEVICE void gather(const TensorMap& w, const Arguments& g, u32 stages, Ring<STAGES> ring, u32 warp) {
  constexpr int EACH = LOADED / 8, BYTES = FP8_SPAN ? K : 2 * K;
  u32 lane = threadIdx.x % 32, first = 4 * warp + lane / 8, byte = lane % 8 * 16;
  u32 stride = FP8_SPAN ? g.a.stride : 2 * g.gathered.stride;
  const u8* all = (FP8_SPAN ? g.a.data : reinterpret_cast<const u8*>(g.gathered.data)) + byte;
  // Those eight lanes look their rows up between them, a tile ahead.
  struct Rows {
    Weights weights;
    u32 count, choices[ceil_div(EACH, 8)];
  };
  auto look_up = [&](Tile tile) {
    Group group = g.groups.group(tile.row);
    Rows rows = {Weights(g, tile), group.count};
    UNROLL for (int i = 0; 8 * i < EACH; ++i) rows.choices[i] = g.groups.choice(group, first + 8 * (8 * i + lane % 8));
    return rows;
  };
  Walk walk(g);
  if (walk.ended()) return;
  for (Rows next = look_up(walk.tile(g)); !walk.ended();) {
    auto [weights, count, rows] = next;
    walk.advance();
    UNROLL for (u32& row : rows) row = min(row / greater(GROUPED, 1), g.groups.rows - 1);
    // Addresses stay as they are for a RUN of steps: a copy holds up the next write to its registers.
    constexpr int RUN = 4;
    _Pragma("unroll 1") for (int from_step = 0; from_step < STEPS; from_step += RUN) {
      const u8* from[EACH];
      UNROLL for (int i = 0; i < EACH; ++i) from[i] = all + from_step * ROW_BYTES + u64(__shfl_sync(WARP, rows[i / 8], i % 8, 8)) * stride;
      UNROLL for (int nth = 0; nth < RUN; ++nth) {
        int step = from_step + nth;
        if (STEPS % RUN && nth == STEPS % RUN && step == STEPS) break;
        u32 to = stages + ring.slot * STAGE_BYTES + first * ROW_BYTES + (byte ^ 16 * first);
        u32 bytes = BYTES % ROW_BYTES ? min(max(BYTES - int(step * ROW_BYTES + byte), 0), 16) : 16;
        ring.await_free();
        if (warp == 0 && elected()) weights.load(w, stages, ring, step);
        UNROLL for (int i = 0; i < EACH; ++i) copy_or_zero(to + 8 * i * ROW_BYTES, from[i] + nth * ROW_BYTES, bytes, first + 8 * i >= count);
        ring.full().arrive_after_copies();
        ring.advance();
      }
      if (from_step == 0 && !walk.ended()) next = look_up(walk.tile(g));
    }
  }
  await_all_copies(), outlast(ring);
}
