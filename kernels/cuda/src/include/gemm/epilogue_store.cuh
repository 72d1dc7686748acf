// The GEMM's usual epilogue. It applies an operation to the sums, adds the residual and the routed experts' rows, and
// stores the result in each form that its readers want: bf16, FP8, and sums of squares for the next norm.
#pragma once
#include "activation.cuh"
#include "gemm/epilogue.cuh"

// The operations: one type for each of these variants of `Epilogue` in Rust.
struct Linear {
  static constexpr int SUMS_PER_OUTPUT = 1;

  // A lane's pair number `i` of a row of the result.
  static DEVICE u32 apply(const u32 (&pairs)[COLUMNS / 8], int i) { return activate_pair<ACTIVATION>(pairs[i]); }
  // Runs after row r's vector v is stored.
  template <class E>
  static DEVICE void after_store(const Arguments&, const E& tile, int r, int v) {}
};

struct Gated : Linear {
  static constexpr int SUMS_PER_OUTPUT = 2;

  static DEVICE u32 apply(const u32 (&pairs)[COLUMNS / 8], int i) {
    return gate_pair<ACTIVATION>(pairs[2 * i], pairs[2 * i + 1]);
  }
};

// Also sums up each run of SUMMARY logits, so that selection need not read them all.
template <int kRun>
struct Logits : Linear {
  template <class E>
  static DEVICE void after_store(const Arguments& g, const E& tile, int r, int v) {
    if (32 * v % kRun) return;
    float peak = -INF;
    float sum = 0.f;
    UNROLL
    for (int i = 0; i < kRun / 32; ++i) peak = fmaxf(peak, highest(tile.vec(r, 4 * (v + i))));
    peak = max_lanes<4>(peak);
    float finite = fmaxf(peak, -1e30f);
    UNROLL
    for (int i = 0; i < kRun / 4; ++i)
      sum += exp2_fast((element(tile.vec(r, 4 * (v + i / 8)), i % 8) - finite) * LOG2E);
    sum = sum_lanes<4>(sum);
    if (tile.leads(g, r) && tile.within(v))
      g.summaries[(u64(tile.out_row(r)) * WIDTH + tile.column() + 32 * v) / kRun] = {peak, sum};
  }
};

#if GATED
using Operation = Gated;
#elif SUMMARY
using Operation = Logits<SUMMARY>;
#else
using Operation = Linear;
#endif

constexpr int OUT_COLUMNS = COLUMNS / Operation::SUMS_PER_OUTPUT;
constexpr int VECS = OUT_COLUMNS / 32;
// A tile has OUT_SPANS spans, each with its own FP8 scale and sum of squares.
constexpr int SPAN_VECS = VECS / OUT_SPANS;
constexpr int ROW_SPANS = ceil_div(WIDTH, 32 * SPAN_VECS);
// A piece is one of a lane's vectors; with OUT_FP8 each is visited again once its scale is known.
constexpr int PIECES = 2 * VECS * (OUT_FP8 ? 2 : 1);

DEVICE void add(Vec& x, const Vec& y) {
  UNROLL
  for (int i = 0; i < 4; ++i) asm("add.rn.bf16x2 %0, %0, %1;" : "+r"(x.pair[i]) : "r"(y.pair[i]));
}

DEVICE u32 multiply_add(u32 a, u32 b, u32 c) {
  asm("fma.rn.bf16x2 %0, %1, %2, %0;" : "+r"(c) : "r"(a), "r"(b));
  return c;
}

// Adds `(y * scale + shift) * gain`, where `norm` is the pair of that scale and shift.
DEVICE void add_normalized(Vec& x, const Vec& y, u32 norm, const Vec& gain) {
  u32 scale = __byte_perm(norm, 0, 0x1010);
  u32 shift = __byte_perm(norm, 0, 0x3232);
  UNROLL
  for (int i = 0; i < 4; ++i) x.pair[i] = multiply_add(multiply_add(y.pair[i], scale, shift), gain.pair[i], x.pair[i]);
}

// A load after which L2 may evict the line first.
DEVICE Vec load_evict_first(const bf16* from) {
  uint4 v = __ldcs(reinterpret_cast<const uint4*>(from));
  return {{v.x, v.y, v.z, v.w}};
}

struct Epilogue : PackedTile {
  static constexpr int PIECE_WORDS = 4 * (RESIDUAL + EXPERT_ROWS);
  static constexpr int FETCHED_WORDS = 2 * VECS * PIECE_WORDS;
  Vec residual[2 * VECS], expert_rows[2 * VECS][greater(EXPERT_ROWS, 1)];
  float squares, sum, inverse_scale;
  u32 magnitudes[2][OUT_SPANS];
  // Addresses in the row whose pieces are under way.
  const bf16 *from, *from_experts;
  bf16* to;
  uint2* to_fp8;

  DEVICE u32 column() const { return tile * OUT_COLUMNS + threadIdx.x % 4 * 8; }
  DEVICE bool within(int v) const { return 32 * v + 32 <= (WIDTH - 1) % OUT_COLUMNS + 1 || column() + 32 * v < WIDTH; }
  DEVICE bool inside(const Arguments& g, int r, int v) const { return exists(g, r) && within(v); }

  DEVICE u32 span(int v) const { return tile * OUT_SPANS + v / SPAN_VECS; }
  DEVICE bool leads_span(const Arguments& g, int r, int v) const {
    return leads(g, r) && (ROW_SPANS % OUT_SPANS == 0 || span(v) < ROW_SPANS);
  }

  static DEVICE void prefetch(const Arguments& g, u32 row, u32 tile) {
    u32 column = tile * OUT_COLUMNS;
    u32 bytes = 2 * min(OUT_COLUMNS, WIDTH - column);
    if (RESIDUAL) prefetch_l2(g.residual.at(row, column), bytes);
    UNROLL
    for (int k = 0; k < EXPERT_ROWS; ++k) prefetch_l2(g.expert_rows.at(u64(row) * EXPERT_ROWS + k, column), bytes);
  }

  DEVICE void fetch(const Arguments& g, int piece) {
    if (piece >= 2 * VECS) return;
    int r = piece / VECS;
    int v = piece % VECS;
    if (v == 0) {
      from = g.residual.at(out_row(r), column());
      from_experts = g.expert_rows.at(u64(out_row(r)) * EXPERT_ROWS, column());
    }
    if (RESIDUAL) residual[piece] = inside(g, r, v) ? load(from + 32 * v) : Vec{};
    UNROLL
    for (int k = 0; k < EXPERT_ROWS; ++k) {
      expert_rows[piece][k] =
          inside(g, r, v) ? load_evict_first(from_experts + k * EXPERT_ROWS_STRIDE + 32 * v) : Vec{};
    }
  }

  DEVICE void add_squares(const Arguments& g, int r, int v, const Vec& x) {
    if (!OUT_SQUARES) return;
    bool starts = v % SPAN_VECS == 0;
    bool ends = (v + 1) % SPAN_VECS == 0;
    squares = dot(x, x, starts ? 0.f : squares);
    // Swapping lanes leaves the total as it is, and stops the compiler from putting the sum off.
    squares = ends ? sum_lanes<4>(squares) : __shfl_xor_sync(WARP, squares, 1);
    if (ends && leads_span(g, r, v)) g.out_squares[u64(span(v)) * g.count.all + out_row(r)] = squares;
    if (!OUT_SUMS) return;
    sum = sum_of(x, starts ? 0.f : sum);
    sum = ends ? sum_lanes<4>(sum) : __shfl_xor_sync(WARP, sum, 1);
    if (ends && leads_span(g, r, v)) g.out_squares[u64(ROW_SPANS + span(v)) * g.count.all + out_row(r)] = sum;
  }

  DEVICE void write(const Arguments& g, int r, int v) {
    Vec x;
    UNROLL
    for (int i = 0; i < 4; ++i) x.pair[i] = Operation::apply(pairs[r], 4 * v + i);
    UNROLL
    for (int k = 0; k < EXPERT_ROWS; ++k) add(x, expert_rows[r * VECS + v][k]);
    if (RESIDUAL_PARTIALS) {
      Vec gain = within(v) ? load(g.residual_gain + column() + 32 * v) : Vec{};
      add_normalized(x, residual[r * VECS + v], residual_norms[r], gain);
    } else if (RESIDUAL) {
      add(x, residual[r * VECS + v]);
    }
    if (v == 0) to = g.out.at(out_row(r), column());
    if (OUT_BF16 && inside(g, r, v)) store(to + 32 * v, x, EVICT_OUT);
    // Past its last row, w reads as zeros, except with experts, where the next one's rows begin.
    if ((Grouping::BY_EXPERT || WIDTH % 32) && !within(v)) x = Vec{};
    Operation::after_store(g, *this, r, v);
    if (!OUT_FP8) add_squares(g, r, v, x);
    if (OUT_FP8) {
      u32& largest = magnitudes[r][v / SPAN_VECS];
      largest = v % SPAN_VECS ? larger(largest, larger(x)) : larger(x);
      UNROLL
      for (int i = 0; i < 4; ++i) pairs[r][4 * v + i] = x.pair[i];
    }
  }

  DEVICE void write_fp8(const Arguments& g, int r, int v) {
    if (v % SPAN_VECS == 0) {
      float scale = scale_for(max_lanes<4>(magnitude(magnitudes[r][v / SPAN_VECS])));
      if (leads_span(g, r, v)) g.out_fp8.scale(span(v), out_row(r)) = scale;
      inverse_scale = reciprocal(scale);
    }
    if (v == 0) to_fp8 = g.out_fp8.at(out_row(r), column());
    Vec x = vec(r, 4 * v);
    add_squares(g, r, v, x);
    uint2 bytes = quantize(x, inverse_scale);
    if (inside(g, r, v)) to_fp8[4 * v] = bytes;
  }

  DEVICE void finish(const Arguments& g, int piece) {
    if (piece < 2 * VECS)
      write(g, piece / VECS, piece % VECS);
    else
      write_fp8(g, piece / VECS - 2, piece % VECS);
  }
};
