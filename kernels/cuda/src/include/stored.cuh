// The fused product's usual result: gated or activated, added to the residual and to the PARTS
// that experts gave, and stored in the forms that its readers want.
#pragma once
#include "activation.cuh"
#include "product.cuh"

constexpr int OUT_COLUMNS = GATED ? COLUMNS / 2 : COLUMNS, VECS = OUT_COLUMNS / 32;
// A piece is one of a lane's vectors; with OUT_FP8 each is visited again once its scale is known.
constexpr int PIECES = 2 * VECS * (OUT_FP8 ? 2 : 1);

DEVICE void add(Vec& x, const Vec& y) {
  UNROLL for (int i = 0; i < 4; ++i) asm("add.rn.bf16x2 %0, %0, %1;" : "+r"(x.pair[i]) : "r"(y.pair[i]));
}

// A load after which L2 may give the line up first.
DEVICE Vec load_last(const bf16* from) {
  uint4 v = __ldcs(reinterpret_cast<const uint4*>(from));
  return {{v.x, v.y, v.z, v.w}};
}

struct Result : Finished {
  static constexpr int PIECE_WORDS = 4 * (RESIDUAL + PARTS), FETCHED_WORDS = 2 * VECS * PIECE_WORDS;
  Vec residual[2 * VECS], parts[2 * VECS][greater(PARTS, 1)];
  float squares, inverse_scale;
  u32 most[2];
  // Of the row whose turn it is.
  const bf16 *from, *from_parts;
  bf16* to;
  uint2* to_fp8;

  DEVICE u32 column() const { return tile * OUT_COLUMNS + threadIdx.x % 4 * 8; }
  DEVICE bool within(int v) const { return 32 * v + 32 <= (WIDTH - 1) % OUT_COLUMNS + 1 || column() + 32 * v < WIDTH; }
  DEVICE bool inside(const Arguments& g, int r, int v) const { return exists(g, r) && within(v); }

  static DEVICE void announce(const Arguments& g, u32 row, u32 tile) {
    u32 column = tile * OUT_COLUMNS, bytes = 2 * min(OUT_COLUMNS, WIDTH - column);
    if (RESIDUAL) fetch_into_l2(g.residual.at(row, column), bytes);
    UNROLL for (int k = 0; k < PARTS; ++k) fetch_into_l2(g.parts.at(u64(row) * PARTS + k, column), bytes);
  }

  DEVICE void fetch(const Arguments& g, int piece) {
    if (piece >= 2 * VECS) return;
    int r = piece / VECS, v = piece % VECS;
    if (v == 0) from = g.residual.at(row_at(r), column()), from_parts = g.parts.at(u64(row_at(r)) * PARTS, column());
    if (RESIDUAL) residual[piece] = inside(g, r, v) ? load(from + 32 * v) : Vec{};
    UNROLL for (int k = 0; k < PARTS; ++k) parts[piece][k] = inside(g, r, v) ? load_last(from_parts + k * PARTS_STRIDE + 32 * v) : Vec{};
  }

  DEVICE void add_squares(const Arguments& g, int r, int v, const Vec& x) {
    if (!OUT_SQUARES) return;
    squares = dot(x, x, v ? squares : 0.f);
    // Swapping lanes leaves the total as it is, and stops the compiler from putting the sum off.
    squares = v == VECS - 1 ? sum_lanes<4>(squares) : __shfl_xor_sync(WARP, squares, 1);
    if (v == VECS - 1 && leads(g, r)) g.out_squares[u64(tile) * g.rows + row_at(r)] = squares;
  }

  // Of a head's logits, so that selection need not read them all. `v` is the first of the run's vectors.
  DEVICE void summarize(const Arguments& g, int r, int v) const {
    float peak = -INF, sum = 0.f;
    UNROLL for (int i = 0; i < SUMMARY / 32; ++i) peak = fmaxf(peak, highest(four(r, 4 * (v + i))));
    peak = max_lanes<4>(peak);
    float finite = fmaxf(peak, -1e30f);
    UNROLL for (int i = 0; i < SUMMARY / 4; ++i) sum += exp2_fast((element(four(r, 4 * (v + i / 8)), i % 8) - finite) * LOG2E);
    sum = sum_lanes<4>(sum);
    if (leads(g, r) && within(v)) g.summaries[(u64(row_at(r)) * WIDTH + column() + 32 * v) / greater(SUMMARY, 1)] = {peak, sum};
  }

  DEVICE void write(const Arguments& g, int r, int v) {
    Vec x;
    UNROLL for (int i = 0; i < 4; ++i) {
      int block = 4 * v + i;
      x.pair[i] = GATED ? gate_pair<ACTIVATION>(held[r][2 * block], held[r][2 * block + 1])
                        : activate_pair<ACTIVATION>(held[r][block]);
    }
    UNROLL for (int k = 0; k < PARTS; ++k) add(x, parts[r * VECS + v][k]);
    if (RESIDUAL) add(x, residual[r * VECS + v]);
    if (v == 0) to = g.out.at(row_at(r), column());
    if (OUT_BF16 && inside(g, r, v)) store(to + 32 * v, x, BRIEF_OUT);
    // Past its last row, w reads as zeros, except in a group, where the next expert begins.
    if ((GROUPED || WIDTH % 32) && !within(v)) x = Vec{};
    if (SUMMARY && 32 * v % greater(SUMMARY, 1) == 0) summarize(g, r, v);
    if (!OUT_FP8) add_squares(g, r, v, x);
    if (OUT_FP8) {
      most[r] = v ? larger(most[r], larger(x)) : larger(x);
      UNROLL for (int i = 0; i < 4; ++i) held[r][4 * v + i] = x.pair[i];
    }
  }

  DEVICE void write_fp8(const Arguments& g, int r, int v) {
    if (v == 0) {
      float scale = scale_for(max_lanes<4>(magnitude(most[r])));
      if (leads(g, r)) g.out_fp8.scale(tile, row_at(r)) = scale;
      inverse_scale = reciprocal(scale);
      to_fp8 = g.out_fp8.at(row_at(r), column());
    }
    Vec x = four(r, 4 * v);
    add_squares(g, r, v, x);
    uint2 bytes = quantize(x, inverse_scale);
    if (inside(g, r, v)) to_fp8[4 * v] = bytes;
  }

  DEVICE void finish(const Arguments& g, int piece) {
    piece < 2 * VECS ? write(g, piece / VECS, piece % VECS) : write_fp8(g, piece / VECS - 2, piece % VECS);
  }
};
