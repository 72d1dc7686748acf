// Gives each word of a filter's bits the count of bits before it. A warp takes 128 words, whose own count is known.
#include "common.cuh"

extern "C" __global__ void mask(uint2* out, const uint4* bits, const u32* before, u32 words) {
  u32 first = 4 * thread_index();
  bool reads = first / 128 * 128 < words;
  uint4 four = reads ? bits[first / 4] : uint4{};
  u32 count = reads ? before[first / 128] : 0;
  begin();
  u32 own[4] = {four.x, four.y, four.z, four.w};
  u32 set = __popc(four.x) + __popc(four.y) + __popc(four.z) + __popc(four.w);
  count += sum_through_lane(set) - set;
  UNROLL
  for (u32 i = 0; i < 4; count += __popc(own[i++]))
    if (first + i < words) out[first + i] = {own[i], count};
}
