// The fused product's result where a tile is one head's queries, keys and values: the head's
// attention over the SID prefix. Queries never reach memory, nor do the last step's keys and values.
// The first step attends to one position, so its tiles have no queries.
//
// If PAIRED, a tile is half a head, and a block takes the two halves one after the other.
//
// Only this code reads what earlier steps kept, so that stays in the order of a lane's registers.
#pragma once
#include "product.cuh"

constexpr int HEAD_DIM = COLUMNS / (PREFIX > 1 ? 3 : 2), VECS = HEAD_DIM / 32, EARLIER = PREFIX - 1;
// Keeping the keys and values; then for each of a lane's two rows, its weights and each half's result.
constexpr int ROW_PIECES = PAIRED ? 3 : 2, PIECES = 1 + 2 * ROW_PIECES;

struct Result : Finished {
  static constexpr int PIECE_WORDS = 4 * EARLIER * VECS, FETCHED_WORDS = 2 * ROW_PIECES * PIECE_WORDS;
  enum { QUERIES, KEYS, VALUES };
  enum { WEIGH, MIX, MIX_FIRST_HALF };
  u32 ancestors[2][PREFIX];
  Vec earlier[PIECES][PREFIX][VECS], first_values[2][VECS] = {};
  float weights[PREFIX], first_scores[2][PREFIX] = {};

  static DEVICE int row_of(int piece) { return (piece - 1) / ROW_PIECES; }
  static DEVICE int job_of(int piece) { return (piece - 1) % ROW_PIECES; }
  DEVICE bool ends_head() const { return !PAIRED || tile % 2; }
  DEVICE u32 tile_of(int piece) const { return tile - (job_of(piece) == MIX_FIRST_HALF); }
  DEVICE Vec own(int r, int kind, int v) const { return four(r, 4 * ((kind - !EARLIER) * VECS + v)); }
  static DEVICE u32 column(u32 tile, int kind, int v) { return (2 * tile + kind - KEYS) * HEAD_DIM + 32 * v + threadIdx.x % 4 * 8; }

  // Position t of the prefix: the keys or values that this piece reads.
  DEVICE Vec at(int piece, int t, int v) const {
    if (t < EARLIER) return earlier[piece][t][v];
    return job_of(piece) == MIX_FIRST_HALF ? first_values[row_of(piece)][v] : own(row_of(piece), job_of(piece) == MIX ? VALUES : KEYS, v);
  }

  static DEVICE void announce(const Arguments& g, u32 row, u32 tile) {
    UNROLL for (int t = 0; t < EARLIER; ++t)
      fetch_into_l2(g.steps[t].at(g.ancestors[row * g.ancestors_stride + t], 2 * tile * HEAD_DIM), 4 * HEAD_DIM);
  }

  DEVICE void fetch(const Arguments& g, int piece) {
    bool weighs = job_of(piece) == WEIGH;
    UNROLL for (int t = 0; t < EARLIER; ++t)
      if (piece == 0)
        UNROLL for (int r = 0; r < 2; ++r) ancestors[r][t] = exists(g, r) ? g.ancestors[(row + 8 * r) * g.ancestors_stride + t] : 0;
      else
        UNROLL for (int v = 0; v < VECS; ++v)
          earlier[piece][t][v] = weighs || ends_head() ? g.steps[t].load(ancestors[row_of(piece)][t], column(tile_of(piece), weighs ? KEYS : VALUES, v)) : Vec{};
  }

  DEVICE void keep(const Arguments& g) const {
    UNROLL for (int r = 0; r < 2; ++r)
      if (g.steps[EARLIER].data && exists(g, r))
        UNROLL for (int i = 0; i < 2 * VECS; ++i)
          store(g.steps[EARLIER].at(row + 8 * r, column(tile, KEYS + i / VECS, i % VECS)), own(r, KEYS + i / VECS, i % VECS), BRIEF_OUT);
  }

  DEVICE void weigh(const Arguments& g, int piece, int r) {
    float peak = -INF, total = 0.f;
    UNROLL for (int t = 0; t < PREFIX; ++t) {
      float score = PAIRED && ends_head() ? first_scores[r][t] : 0.f;
      UNROLL for (int v = 0; EARLIER && v < VECS; ++v) score = dot(own(r, QUERIES, v), at(piece, t, v), score);
      first_scores[r][t] = score;
      peak = fmaxf(peak, weights[t] = EARLIER ? sum_lanes<4>(score) * g.attention_scale : 0.f);
    }
    UNROLL for (int t = 0; t < PREFIX; ++t) total += weights[t] = exp2_fast(weights[t] - peak);
    UNROLL for (int t = 0; t < PREFIX; ++t) weights[t] *= reciprocal(total);
  }

  DEVICE void mix(const Arguments& g, int piece, int r) const {
    Vec seen[VECS];
    UNROLL for (int v = 0; v < VECS; ++v)
      seen[v] = vec_of([&](int i) {
        float sum = 0.f;
        UNROLL for (int t = 0; t < PREFIX; ++t) sum = fmaf(weights[t], element(at(piece, t, v), i), sum);
        return sum;
      });
    u32 to = tile_of(piece) * HEAD_DIM + threadIdx.x % 4 * 8;
    if (OUT_BF16) store_span<4>(g.out, exists(g, r), row + 8 * r, to, seen);
    if (OUT_FP8) store_span<4>(g.out_fp8, exists(g, r), row + 8 * r, to, seen);
  }

  DEVICE void finish(const Arguments& g, int piece) {
    if (piece == 0) return keep(g);
    int r = row_of(piece);
    if (job_of(piece) == WEIGH) weigh(g, piece, r);
    else if (ends_head()) mix(g, piece, r);
    if (job_of(piece) == MIX_FIRST_HALF)
      UNROLL for (int v = 0; v < VECS; ++v) first_values[r][v] = own(r, VALUES, v);
  }
};
