// Copies rows between a batch's contexts and the context cache. A block of threads takes one value of one copy.
#include "common.cuh"

// Sizes are in vectors.
struct KeptValue {
  uint4* rows;
  u32 stride, start;  // where its rows start in a slot
};

struct BlockCopy {
  u32 slot, row, rows;
};

constexpr int THREADS = 256;
constexpr int AT_ONCE = 8;

DEVICE bool is_finite(uint4 x) {
  // Adding one to an exponent of all ones carries into the sign's place.
  auto carries = [](u32 pair) { return (pair & 0x7f807f80u) + 0x00800080u; };
  return !((carries(x.x) | carries(x.y) | carries(x.z) | carries(x.w)) & 0x80008000u);
}

// With `overflowed` it stores into the cache, and sets that word if some number is not finite.
extern "C" __global__ void __launch_bounds__(THREADS)
    blocks(uint4* slots, u64 slot_size, const KeptValue* values, const BlockCopy* copies, u32* overflowed) {
  KeptValue value = values[blockIdx.y];
  BlockCopy copy = copies[blockIdx.x];
  begin();
  uint4* in_batch = value.rows + u64(copy.row) * value.stride;
  uint4* in_cache = slots + copy.slot * slot_size + value.start;
  const uint4* from = overflowed ? in_batch : in_cache;
  uint4* to = overflowed ? in_cache : in_batch;
  u32 size = copy.rows * value.stride;
  for (u32 first = threadIdx.x; first < size; first += AT_ONCE * THREADS) {
    uint4 x[AT_ONCE];
    UNROLL
    for (int i = 0; i < AT_ONCE; ++i) x[i] = __ldcs(from + min(first + i * THREADS, size - 1));
    UNROLL
    for (int i = 0; i < AT_ONCE; ++i) {
      if (first + i * THREADS < size) to[first + i * THREADS] = x[i];
      if (overflowed && !is_finite(x[i])) *overflowed = 1;
    }
  }
}
