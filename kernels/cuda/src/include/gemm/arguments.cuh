// The GEMM's arguments, and the sizes of its tiles.
//
// A tile is ROWS x COLUMNS of the result. It is summed in K_BLOCKS, each 128 bytes deep. A stage is the
// shared memory for one k-block of `a` and of `w`.
#pragma once
#include "fp8.cuh"
#include "fragment.cuh"
#include "groups.cuh"
#include "hopper.cuh"

constexpr int ROWS = 64 * WARPGROUPS;
constexpr int DEPTH = FP8_SPAN ? 128 : 64;
constexpr int K_BLOCKS = ceil_div(K, DEPTH);
// Only LOADED rows of a tile are loaded. wgmma reads on past them, and those rows' results are dropped.
constexpr int A_BYTES = LOADED * ROW_BYTES;
constexpr int STAGE_BYTES = A_BYTES + COLUMNS * ROW_BYTES;
// How many FP8 scales a row of `a` has.
constexpr int SPANS = FP8_SPAN ? ceil_div(K, FP8_SPAN) : 0;

// How many values the bias has. A search's first step multiplies only two thirds of a weight for attention.
constexpr int BIASES = PREFIX == 1 ? N / 2 * 3 : PREFIX || GATED ? N : WIDTH;

struct AttentionArguments {
  float scale;  // in base 2
  const u32* ancestors;
  u64 ancestors_stride;
  Matrix kv[10];  // each search step's keys and values; this step's is null if it is the last
};

struct Arguments {
  RowCount count;
  Quantized a;               // if it is in FP8
  Matrix gathered;           // `a` in bf16, if its rows are gathered and so TMA does not load it
  const float* w_magnitude;  // what FP8 weights were scaled by
  const float* squares;      // [PARTIALS, rows], adding up to each row of a's sum of squares; see norm.cuh
  const bf16* bias;
  const float* residual_squares;  // [RESIDUAL_PARTIALS, rows], if the residual is a norm's input
  const bf16* residual_gain;
  Matrix residual, expert_rows, out;
  Quantized out_fp8;   // a scale for each span of columns
  float* out_squares;  // [spans of columns, rows], and with OUT_SUMS as many sums
  float2* summaries;   // [rows, WIDTH / SUMMARY]: each run's highest value, and its sum of exponentials below that
  Groups groups;
  u32 backwards;
  float eps, residual_eps;
  AttentionArguments attention;
};
