// What the GEMM needs of its input, for a row that one warp holds: its sum of squares, with SUMS its sum, and with
// FP8 the row under one scale.
#pragma once
#include "fp8.cuh"

constexpr int EACH = ceil_div(VECS, 32);

DEVICE void prepare_row(const Vec (&x)[EACH], u32 row, u32 rows, float* squares, Quantized out) {
  if (squares) {
    float sum = 0.f;
    UNROLL
    for (int i = 0; i < EACH; ++i) sum = dot(x[i], x[i], sum);
    sum = sum_lanes<32>(sum);
    if (threadIdx.x % 32 == 0) squares[row] = sum;
  }
  if (SUMS) {
    float sum = 0.f;
    UNROLL
    for (int i = 0; i < EACH; ++i) sum = sum_of(x[i], sum);
    sum = sum_lanes<32>(sum);
    if (threadIdx.x % 32 == 0) squares[rows + row] = sum;
  }
  if (!FP8) return;
  float largest = 0.f;
  UNROLL
  for (int i = 0; i < EACH; ++i) largest = magnitude(x[i], largest);
  float scale = scale_for(max_lanes<32>(largest));
  if (threadIdx.x % 32 == 0) out.scale(0, row) = scale;
  each_vector<VECS>([&](int i, u32 column) { out.store(row, column, x[i], reciprocal(scale)); });
  if (VECS % 2 && threadIdx.x % 32 == 0) out.store(row, 8 * VECS, Vec{}, 0.f);
}
