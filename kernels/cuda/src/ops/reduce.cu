// The sum, or with MAXIMUM the maximum, of each run of RUN columns. LANES lanes take one column of the result.
#include "common.cuh"

constexpr int PADDED = ceil_div(WIDTH, 8) * 8;

extern "C" __global__ void reduce(Matrix out, Matrix in, RowCount count) {
  u32 rows = begin(count);
  u64 row = thread_index() / LANES / PADDED;
  u32 column = thread_index() / LANES % PADDED;
  u32 lane = threadIdx.x % LANES;
  bool live = row < rows && column < WIDTH;
  float result = MAXIMUM ? -INF : 0.f;
  if (RUN % 8 == 0) {
    for (u32 c = 8 * lane; live && c < RUN; c += 8 * LANES) {
      Vec x = in.load(row, column * RUN + c);
      result = MAXIMUM ? fmaxf(result, highest(x)) : sum_of(x, result);
    }
  } else {
    for (u32 c = lane; live && c < RUN; c += LANES) {
      float x = low(*in.at(row, column * RUN + c));
      result = MAXIMUM ? fmaxf(result, x) : result + x;
    }
  }
  result = MAXIMUM ? max_lanes<LANES>(result) : sum_lanes<LANES>(result);
  if (row < rows && lane == 0) *out.at(row, column) = live ? pack(result, 0.f) : 0;
}
