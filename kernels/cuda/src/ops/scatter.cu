// Weighs each row of the experts' tiles by its share, and writes it to its choice's row. A warp takes a row.
#include "groups.cuh"

// In FP8, `scales` are those of the rows that were multiplied.
extern "C" __global__ void scatter(Matrix out, Matrix sums, const float* scales, Groups groups) {
  begin();
  u32 row = reversed_thread_index() / 32;
  if (row / TILE >= groups.tiles()) return;
  u32 choice = groups.choice(groups.group(row / TILE), row % TILE);
  if (choice == NONE) return;
  Vec x[ceil_div(VECS, 32)];
  each_vector<VECS>([&](int i, u32 column) { x[i] = sums.load(row, column); });
  float factor = groups.share(choice) * (scales ? scales[row] : 1.f);
  each_vector<VECS>(
      [&](int i, u32 column) { out.store(choice, column, vec_of([&](int e) { return factor * element(x[i], e); })); });
}
