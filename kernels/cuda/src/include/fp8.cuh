// Activations in FP8 (e4m3). Each span of columns in a row has a scale from its own largest value,
// so nothing saturates, and whoever writes a span needs to see no other.
#pragma once
#include "common.cuh"

// Of each half of two pairs, the larger magnitude, with any sign.
DEVICE u32 larger(u32 a, u32 b) {
  asm("max.xorsign.abs.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

DEVICE u32 larger(const Vec& v) { return larger(larger(v.pair[0], v.pair[1]), larger(v.pair[2], v.pair[3])); }
DEVICE float magnitude(u32 pair) { return fmaxf(fabsf(low(pair)), fabsf(high(pair))); }
DEVICE float magnitude(const Vec& v, float largest) { return fmaxf(largest, magnitude(larger(v))); }

// The floor keeps the ratio of two scales, and what it multiplies, finite.
DEVICE float tight_scale(float largest) { return fmaxf(largest, 1e-12f) * (1.f / 448.f); }

// A GEMM must rescale its sums wherever a row's scale changes, so spans of ordinary magnitude share one.
// With that scale, what is lost to subnormals stays below half of what rounding loses anyway.
DEVICE float scale_for(float largest) {
  return largest >= 1.f / 32 && largest <= 448.f / 16 ? 1.f / 16 : tight_scale(largest);
}

DEVICE u32 pack_fp8(float a, float b, float c, float d) {
  unsigned short first, second;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(first) : "f"(b), "f"(a));
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(second) : "f"(d), "f"(c));
  return first | u32(second) << 16;
}

DEVICE uint2 quantize(const Vec& v, float inverse_scale) {
  auto x = [&](int i) { return element(v, i) * inverse_scale; };
  return make_uint2(pack_fp8(x(0), x(1), x(2), x(3)), pack_fp8(x(4), x(5), x(6), x(7)));
}

struct Quantized {
  u8* data;
  u64 stride;
  float* scales;  // [spans, rows]
  u64 rows;
  DEVICE uint2* at(u64 row, u32 column) const { return reinterpret_cast<uint2*>(data + row * stride + column); }
  DEVICE float& scale(u32 span, u32 row) const { return scales[span * rows + row]; }
  DEVICE void store(u64 row, u32 column, const Vec& v, float inverse_scale) const {
    *at(row, column) = quantize(v, inverse_scale);
  }
};

// The rows with each two FP8 values taken for one bf16, for code that only moves them.
DEVICE Matrix as_bf16(Matrix rows) { return rows; }
DEVICE Matrix as_bf16(Quantized rows) { return {reinterpret_cast<bf16*>(rows.data), rows.stride / 2}; }

template <bool kFp8>
struct Output : Matrix {};
template <>
struct Output<true> : Quantized {};

// Stores a span that kLanes lanes hold between them. A lane's first vector is at `column`, and each next
// one follows the other lanes'. The whole warp must call these.
template <int kLanes, int kVecs>
DEVICE void store_span(const Matrix& out, bool live, u32 row, u32 column, const Vec (&x)[kVecs]) {
  UNROLL
  for (int v = 0; v < kVecs; ++v)
    if (live) out.store(row, column + 8 * kLanes * v, x[v]);
}

template <int kLanes, int kVecs>
DEVICE void store_span(const Quantized& out, bool live, u32 row, u32 column, const Vec (&x)[kVecs]) {
  float largest = 0.f;
  UNROLL
  for (int v = 0; v < kVecs; ++v) largest = magnitude(x[v], largest);
  float scale = scale_for(max_lanes<kLanes>(largest));
  if (live && threadIdx.x % kLanes == 0) out.scale(column / (8 * kLanes * kVecs), row) = scale;
  UNROLL
  for (int v = 0; v < kVecs; ++v)
    if (live) out.store(row, column + 8 * kLanes * v, x[v], reciprocal(scale));
}
