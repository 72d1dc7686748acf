// Readies rows for the GEMM, where their writer did not. A warp reads one row.
#include "prepared.cuh"

extern "C" __global__ void prepare(Matrix in, float* squares, Quantized out, RowCount count) {
  u32 rows = begin(count);
  u64 row = reversed_thread_index() / 32;
  if (row >= rows) return;
  Vec x[EACH] = {};
  each_vector<VECS>([&](int i, u32 column) { x[i] = in.load(row, column); });
  prepare_row(x, row, count.all, squares, out);
}
