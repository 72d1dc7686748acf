// Adds each row's TOP_K expert results, which are already weighted, to the residual. A warp takes a row.
#include "prepared.cuh"

extern "C" __global__ void __launch_bounds__(256, 2)
    combine(Matrix out, float* squares, Quantized out_fp8, Matrix residual, Matrix expert_rows, RowCount count) {
  u32 rows = begin(count);
  u64 row = thread_index() / 32;
  if (row >= rows) return;
  // Nothing is stored until all is read, so that the loads are in flight together.
  Vec x[EACH] = {};
  each_vector<VECS>([&](int v, u32 column) {
    Vec base = RESIDUAL ? residual.load(row, column) : Vec{};
    Vec rows_of_experts[TOP_K];
    UNROLL
    for (int k = 0; k < TOP_K; ++k) rows_of_experts[k] = expert_rows.load(row * TOP_K + k, column);
    x[v] = vec_of([&](int i) {
      float sum = element(base, i);
      UNROLL
      for (const Vec& expert_row : rows_of_experts) sum += element(expert_row, i);
      return sum;
    });
  });
  each_vector<VECS>([&](int v, u32 column) { out.store(row, column, x[v]); });
  prepare_row(x, row, count.all, squares, out_fp8);
}
