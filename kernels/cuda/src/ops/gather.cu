// Embedding lookups, side by side. A warp writes one row.
#include "common.cuh"

// How many loads a lane has in flight.
constexpr int AT_ONCE = LOOKUPS == 1 ? 4 : 1;

struct Lookup {
  Matrix table;
  const u32 *index, *spans;
  u32 index_stride, width, rows_each, step;

  // See `Index` in Rust.
  DEVICE u32 source(u32 row) const {
    u32 own = index ? index[u64(row) * index_stride] : row / rows_each;
    return spans ? position_after(spans, own, step) : own;
  }
};

struct Lookups {
  Lookup lookup[LOOKUPS];
};

extern "C" __global__ void gather(Matrix out, RowCount count, const __grid_constant__ Lookups lookups) {
  u32 rows = begin(count);
  u64 row = thread_index() / 32;
  if (row >= rows) return;
  u32 lane = threadIdx.x % 32;
  u32 start = 0;
  UNROLL
  for (const Lookup& lookup : lookups.lookup) {
    u64 source = lookup.source(row);
    if (ALIGNED) {
      for (u32 first = 8 * lane; first < lookup.width; first += 256 * AT_ONCE) {
        Vec x[AT_ONCE];
        UNROLL
        for (int i = 0; i < AT_ONCE; ++i) x[i] = lookup.table.load(source, min(first + 256 * i, lookup.width - 8));
        UNROLL
        for (int i = 0; i < AT_ONCE; ++i)
          if (first + 256 * i < lookup.width) out.store(row, start + first + 256 * i, x[i]);
      }
    } else {
      for (u32 c = lane; c < lookup.width; c += 32) *out.at(row, start + c) = *lookup.table.at(source, c);
    }
    start += lookup.width;
  }
  if (lane < -start % 8) *out.at(row, start + lane) = 0;
}
