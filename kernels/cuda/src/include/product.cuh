// What the fused product's pipeline shares with the two kinds of result that it can have.
#pragma once
#include "fp8.cuh"
#include "fragment.cuh"
#include "groups.cuh"
#include "hopper.cuh"

struct Arguments {
  Quantized a;           // if it is in FP8
  Matrix gathered;       // if it is not, and TMA does not load it
  const float* w_most;   // the magnitude that FP8 weights were scaled by
  const float* squares;  // [PARTIALS, rows], adding up to each row of a's sum of squares
  const u32* bias;       // pairs of bf16
  Matrix residual, parts, out;
  Quantized out_fp8;   // a scale for each tile of columns
  float* out_squares;  // [tiles of columns, rows]
  float2* summaries;   // [rows, WIDTH / SUMMARY]: each run's highest value, and its sum of exponentials below that
  Groups groups;
  u32 rows, backwards;
  float eps;
#if PREFIX
  float attention_scale;  // in base 2
  const u32* ancestors;
  u64 ancestors_stride;
  Matrix steps[PREFIX];  // each step's keys and values; this step's is null if it is the last
#endif
};

// A lane's part of a finished tile, in bf16. The weight's rows are dealt so that four pairs in turn are
// eight neighbouring columns. Before the first tile, it is one that lies outside the result.
struct Finished {
  u32 held[2][COLUMNS / 8] = {}, row = NONE - 8, tile = 0, places[2] = {NONE, NONE};

  // The experts' last product writes each row where its choice is.
  DEVICE u32 row_at(int r) const { return GROUPED && !GATHER ? places[r] : row + 8 * r; }
  DEVICE Vec four(int r, int first) const { return {{held[r][first], held[r][first + 1], held[r][first + 2], held[r][first + 3]}}; }
  DEVICE bool exists(const Arguments& g, int r) const { return row_at(r) < g.rows; }
  DEVICE bool leads(const Arguments& g, int r) const { return exists(g, r) && threadIdx.x % 4 == 0; }
};

DEVICE void store(bf16* to, Vec v, bool briefly) {
  briefly ? __stcs(reinterpret_cast<uint4*>(to), make_uint4(v.pair[0], v.pair[1], v.pair[2], v.pair[3])) : store(to, v);
}
