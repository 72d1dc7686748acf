// Copies rows, through an activation, to the same rows of `out` or to the listed ones.
#include "activation.cuh"

extern "C" __global__ void activate(Matrix out, Matrix in, const u32* destinations, RowCount count) {
  u32 rows = begin(count);
  u64 row = thread_index() / VECS;
  u32 column = thread_index() % VECS * 8;
  if (row >= rows) return;
  u32 destination = destinations ? destinations[row] : row;
  if (destination == NONE) return;
  Vec x = in.load(row, column);
  UNROLL
  for (int i = 0; i < 4; ++i) x.pair[i] = activate_pair<ACTIVATION>(x.pair[i]);
  out.store(destination, column, x);
}
