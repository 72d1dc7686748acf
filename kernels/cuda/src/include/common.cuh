// What every kernel shares. NVRTC has no CUDA headers, so the types and intrinsics are our own.
//
// Names in capitals that a kernel does not define are its shape: macros, set by the Rust file beside
// it. Template parameters in headers are spelt kLikeThis to stay out of their way.
#pragma once

using u8 = unsigned char;
using u32 = unsigned int;
using u64 = unsigned long long;
using bf16 = unsigned short;

#define DEVICE __device__ __forceinline__
#define INLINE __attribute__((always_inline))
#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("unroll 1")
#define INF __int_as_float(0x7f800000)

constexpr u32 NONE = 0xffffffffu;
constexpr u32 WARP = 0xffffffffu;
constexpr float LOG2E = 1.4426950408889634f;

constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }
// NVRTC's `min` and `max` are not constexpr.
constexpr int lesser(int a, int b) { return a < b ? a : b; }
constexpr int greater(int a, int b) { return a > b ? a : b; }
constexpr int ceil_pow2(int n) { return n <= 1 ? 1 : 2 * ceil_pow2((n + 1) / 2); }

template <int kValue>
struct Constant {
  constexpr operator int() const { return kValue; }
};

// Calls f with each `Constant` below kCount, for bodies so large that UNROLL would give up.
template <int kCount, int kFirst = 0, class F>
DEVICE void repeat(F f) {
  if constexpr (kFirst < kCount) {
    f(Constant<kFirst>{});
    repeat<kCount, kFirst + 1>(f);
  }
}

// Eight bf16s: the unit of every wide load and store.
struct alignas(16) Vec {
  u32 pair[4];
};

DEVICE Vec load(const bf16* from) {
  uint4 v = *reinterpret_cast<const uint4*>(from);
  return {{v.x, v.y, v.z, v.w}};
}

DEVICE void store(bf16* to, Vec v) {
  *reinterpret_cast<uint4*>(to) = make_uint4(v.pair[0], v.pair[1], v.pair[2], v.pair[3]);
}

// Rows start at multiples of eight columns. Columns between a row's width and that are zero.
struct Matrix {
  bf16* data;
  u64 stride;
  DEVICE bf16* at(u64 row, u32 column) const { return data + row * stride + column; }
  DEVICE Vec load(u64 row, u32 column) const { return ::load(at(row, column)); }
  DEVICE void store(u64 row, u32 column, Vec v) const { ::store(at(row, column), v); }
};

DEVICE float low(u32 pair) { return __uint_as_float(pair << 16); }
DEVICE float high(u32 pair) { return __uint_as_float(pair & 0xffff0000u); }
DEVICE float element(const Vec& v, int i) { return i % 2 ? high(v.pair[i / 2]) : low(v.pair[i / 2]); }

DEVICE u32 pack(float first, float second) {
  u32 pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  return pair;
}

// The vector whose element i is f(i).
template <class F>
DEVICE Vec vec_of(F f) {
  Vec v;
  UNROLL
  for (int i = 0; i < 4; ++i) v.pair[i] = pack(f(2 * i), f(2 * i + 1));
  return v;
}

DEVICE float dot(const Vec& a, const Vec& b, float sum = 0.f) {
  UNROLL
  for (int i = 0; i < 8; ++i) sum = fmaf(element(a, i), element(b, i), sum);
  return sum;
}

DEVICE float sum_of(const Vec& v, float sum = 0.f) {
  UNROLL
  for (int i = 0; i < 8; ++i) sum += element(v, i);
  return sum;
}

DEVICE float highest(const Vec& x) {
  u32 a, b;
  asm("max.bf16x2 %0, %1, %2;" : "=r"(a) : "r"(x.pair[0]), "r"(x.pair[1]));
  asm("max.bf16x2 %0, %1, %2;" : "=r"(b) : "r"(x.pair[2]), "r"(x.pair[3]));
  asm("max.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return fmaxf(low(a), high(a));
}

DEVICE float exp2_fast(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

DEVICE float reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Reductions over aligned groups of kLanes lanes. The whole warp must call them.
template <int kLanes>
DEVICE float sum_lanes(float x) {
  UNROLL
  for (int d = kLanes / 2; d; d /= 2) x += __shfl_xor_sync(WARP, x, d);
  return x;
}

template <int kLanes>
DEVICE float max_lanes(float x) {
  UNROLL
  for (int d = kLanes / 2; d; d /= 2) x = fmaxf(x, __shfl_xor_sync(WARP, x, d));
  return x;
}

// The sum over the lanes up to this one.
DEVICE u32 sum_through_lane(u32 x) {
  UNROLL
  for (int d = 1; d < 32; d *= 2) {
    u32 before = __shfl_up_sync(WARP, x, d);
    if (threadIdx.x % 32 >= d) x += before;
  }
  return x;
}

// The rows of a kernel's values. In a step of the search only the first are live, and the rest may hold anything.
// Their count is final before any kernel of the step starts, so it may be read before `await_inputs`.
struct RowCount {
  const u32* count;  // null if all are live
  u32 all;
  DEVICE u32 live() const { return count ? __ldcg(count) : all; }
};

// The position that lies `step` after the last token of a request's context. A request that only pads a batch has none.
DEVICE u32 position_after(const u32* spans, u32 request, u32 step) {
  return max(spans[2 * request + 1] - spans[2 * request] + step, 1u) - 1;
}

DEVICE u64 thread_index() { return u64(blockIdx.x) * blockDim.x + threadIdx.x; }
// The same with the blocks in reverse. A kernel then starts with the rows that the one before has left in L2.
DEVICE u64 reversed_thread_index() { return u64(gridDim.x - 1 - blockIdx.x) * blockDim.x + threadIdx.x; }
DEVICE u32 shared_address(const void* p) { return u32(__cvta_generic_to_shared(p)); }

// For a row of kVecs vectors that one warp holds, calls f with the number and the column of each of this lane's.
template <int kVecs, class F>
DEVICE void each_vector(F f) {
  UNROLL
  for (int i = 0; 32 * i < kVecs; ++i)
    if (32 * i + threadIdx.x % 32 < kVecs) f(i, (32 * i + threadIdx.x % 32) * 8);
}

// With dependent launch a kernel starts while the one before it still runs. It may read weights
// at once, but must touch nothing else until `await_inputs` returns.
DEVICE void launch_dependents() {
#if DEPENDENT_LAUNCH
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

DEVICE void await_inputs() {
#if DEPENDENT_LAUNCH
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// How most kernels start.
DEVICE void begin() {
  launch_dependents();
  await_inputs();
}

// The same, and gives the number of live rows.
DEVICE u32 begin(RowCount rows) {
  u32 live = rows.live();
  begin();
  return live;
}
