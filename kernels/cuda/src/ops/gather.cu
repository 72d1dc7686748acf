// Embedding lookups, side by side. A warp writes one row.
#include "common.cuh"

// A lane has so many loads in flight.
constexpr int AT_ONCE = PARTS == 1 ? 4 : 1;

struct Part {
  Matrix table;
  const u32* index;  // null: the output's own row number
  u32 index_stride, width;
};

struct Parts {
  Part part[PARTS];
};

extern "C" __global__ void gather(Matrix out, u32 rows, const __grid_constant__ Parts parts) {
  begin();
  u64 row = thread_index() / 32;
  if (row >= rows) return;
  u32 lane = threadIdx.x % 32, start = 0;
  UNROLL for (const Part& part : parts.part) {
    u64 source = part.index ? part.index[row * part.index_stride] : row;
    if (ALIGNED)
      for (u32 first = 8 * lane; first < part.width; first += 256 * AT_ONCE) {
        Vec x[AT_ONCE];
        UNROLL for (int i = 0; i < AT_ONCE; ++i) x[i] = part.table.load(source, min(first + 256 * i, part.width - 8));
        UNROLL for (int i = 0; i < AT_ONCE; ++i)
          if (first + 256 * i < part.width) out.store(row, start + first + 256 * i, x[i]);
      }
    else
      for (u32 c = lane; c < part.width; c += 32) *out.at(row, start + c) = *part.table.at(source, c);
    start += part.width;
  }
  if (lane < -start % 8) *out.at(row, start + lane) = 0;
}
