// The queries of Hopper's attention: a tile in shared memory. With PROJECT they are made here, in
// registers, from rows of that width, which saves a small batch one kernel and a trip to memory.
#pragma once
#include "hopper.cuh"
#include "softmax.cuh"
#include "wgmma.cuh"

constexpr int QUERIES = 64 * WARPGROUPS / SPLIT, SLABS = HEAD_DIM / 64, STEPS = ceil_div(PROJECT, 64);
// A slot holds a tile of queries, or 64 columns of LOADED rows and of one head's weights.
constexpr int QUERY_BYTES = (PROJECT ? LOADED + HEAD_DIM : SLABS * QUERIES) * ROW_BYTES;

struct Projection {
  const float* squares;  // [PARTIALS, rows], as in fused.cu
  u32 rows;
  float eps;
};

struct Queries {
  u32 tiles;
  Ring<QUERY_STAGES> ring;

  DEVICE u32 tile() const { return tiles + ring.slot * QUERY_BYTES; }

  // So many of a projection's first weights can load before the rows exist.
  static constexpr int EARLY = lesser(STEPS, QUERY_STAGES);

  DEVICE void feed_weights(const TensorMap& weights, int head, int step) const {
    ring.await_free();
    ring.full().expect(QUERY_BYTES);
    load_tile(tile() + LOADED * ROW_BYTES, weights, ring.full(), 64 * step, head * HEAD_DIM);
  }

  DEVICE void feed(const TensorMap& rows, const TensorMap& weights, int head, int row, int early, bool briefly) {
    auto feed_rows = [&](int step) { load_tile(tile(), rows, ring.full(), 64 * step, row), ring.advance(); };
    _Pragma("unroll 1") for (int step = 0; step < early; ++step) feed_rows(step);
    _Pragma("unroll 1") for (int step = early; step < STEPS; ++step) feed_weights(weights, head, step), feed_rows(step);
    if (PROJECT) return;
    ring.await_free();
    ring.full().expect(QUERY_BYTES);
    UNROLL for (int s = 0; s < SLABS; ++s)
      load_tile(tile() + s * QUERIES * ROW_BYTES, rows, ring.full(), head * HEAD_DIM + 64 * s, row, briefly);
    ring.advance();
  }

  DEVICE void release() {
    ring.free().arrive_if(threadIdx.x % 32 == 0);
    ring.advance();
  }

  // `row` is the lane's first, and `live` how many rows exist from there on.
  DEVICE void project(const Projection& p, u32 warp, u32 row, int live, u32 (&operands)[HEAD_DIM / 16][4]) {
    float sums[HEAD_DIM / 2], parts[2][8] = {};
    // The first loads are not waited for until the products are over.
    UNROLL for (int r = 0; r < 2; ++r)
      UNROLL for (int nth = 0; 4 * nth < PARTIALS; ++nth)
        if (u32 i = 4 * nth + threadIdx.x % 4; i < PARTIALS && 8 * r < live) {
          float part = p.squares[u64(i) * p.rows + row + 8 * r];
          parts[r][nth % 8] = nth < 8 ? part : parts[r][nth % 8] + part;
        }
    // So many steps' products are in flight: each is over before the next can be issued.
    constexpr int LAG = lesser(3, STEPS);
    u64 first_a = operand(tiles + warp / 4 * 64 * ROW_BYTES), first_w = operand(tiles + LOADED * ROW_BYTES);
    _Pragma("unroll 1") for (int step = 0; step < STEPS; ++step, ring.advance()) {
      u32 slot = ring.slot * (QUERY_BYTES / 16);
      ring.await_full();
      begin_products();
      UNROLL for (int i = 0; i < 4; ++i) multiply_head(sums, onward(first_a, slot + 2 * i), onward(first_w, slot + 2 * i), step || i);
      commit_products();
      await_products<LAG>();
      ring.behind(LAG).free().arrive_if(step >= LAG && threadIdx.x % 32 == 0);
    }
    await_products<0>();
    pin(sums);
    ring.behind(1 + threadIdx.x % 32).free().arrive_if(threadIdx.x % 32 < LAG);
    UNROLL for (int r = 0; r < 2; ++r) {
      float squares = 0.f;
      UNROLL for (float part : parts[r]) squares += part;
      float factor = PARTIALS ? rsqrtf(sum_lanes<4>(squares) / PROJECT + p.eps) : 1.f;
      // The weight's rows are dealt as the fused product's are, and this deals them back.
      UNROLL for (int v = 0; v < HEAD_DIM / 32; ++v) {
        Vec x = gather_block(vec_of([&](int i) { return 8 * r < live ? sums[16 * v + i / 2 * 4 + 2 * r + i % 2] * factor : 0.f; }));
        UNROLL for (int i = 0; i < 4; ++i) operands[2 * v + i / 2][i % 2 * 2 + r] = x.pair[i];
      }
    }
  }
};
