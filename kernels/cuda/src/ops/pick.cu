// Copies the listed columns of each row. A thread writes one vector.
#include "common.cuh"

extern "C" __global__ void pick(Matrix out, Matrix in, const u32* columns, RowCount count) {
  u32 rows = begin(count);
  u64 row = thread_index() / VECS;
  u32 first = thread_index() % VECS * 8;
  if (row >= rows) return;
  auto value = [&](int i) {
    u32 column = columns[first + i];
    return column == NONE ? 0.f : low(*in.at(row, column));
  };
  out.store(row, first, vec_of(value));
}
