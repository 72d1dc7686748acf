// Row-tiled attention over the SID prefix. A block takes many (beam, head) rows, a few lanes each.
// PREFIX is a constant, so all of a row's loads are in flight at once and its softmax stays in
// registers. Keys and values are read where their step wrote them, through the beam's ancestors.
// Steps before FIRST lie outside the sliding window.
// With an ACTIVATION, that gives each key its weight, and there is no softmax.
#include "activation.cuh"
#include "attention/heads.cuh"

struct KeysValues {
  Matrix keys, values;
};

struct Steps {
  KeysValues step[PREFIX];
};

// `context_output` and `normalizers` are the same queries' attention over each of the context's RUNS, if it has any.
// One softmax spans those and the prefix. `scale` and `normalizers` are in base 2.
extern "C" __global__ void prefix(Output<FP8_SPAN != 0> out, Matrix queries, const __grid_constant__ Steps steps,
                                  const u32* ancestors, u32 ancestors_stride, Matrix context_output,
                                  const float* normalizers, const float* bias, float scale, RowCount count,
                                  u32 backwards) {
  u32 rows = begin(count);
  auto [row, head, first, live] = HeadLane::of(backwards ? gridDim.x - 1 - blockIdx.x : blockIdx.x, rows);
  if (!__any_sync(WARP, live)) return;
  u32 column = head * HEAD_DIM + first;
  u32 shared_column = head / (HEADS / GROUPS) * HEAD_DIM + first;

  constexpr bool ALONE = PREFIX == 1 && !RUNS && !ACTIVATION;
  Vec query = ALONE ? Vec{} : queries.load(row, column);
  Vec keys[PREFIX];
  Vec values[PREFIX];
  UNROLL
  for (int t = FIRST; t < PREFIX; ++t) {
    u32 source = t == PREFIX - 1 ? row : ancestors[u64(row) * ancestors_stride + t];
    keys[t] = ALONE ? Vec{} : steps.step[t].keys.load(source, shared_column);
    values[t] = steps.step[t].values.load(source, shared_column);
  }
  RunResults<!ACTIVATION> runs;
  float peak = runs.load(context_output, normalizers, count.all, row, head, column, -INF);

  float weights[PREFIX];
  UNROLL
  for (int t = FIRST; t < PREFIX; ++t) {
    weights[t] = ALONE ? 0.f : sum_lanes<LANES>(live ? dot(query, keys[t]) : 0.f) * scale;
    if (BIAS) weights[t] = fmaf(bias[head * (2 * PREFIX - 1) + t], LOG2E, weights[t]);
    peak = fmaxf(peak, weights[t]);
  }
  float total = runs.weigh(peak);
  UNROLL
  for (int t = FIRST; t < PREFIX; ++t) {
    weights[t] = ACTIVATION ? pointwise_weight<ACTIVATION>(weights[t]) : exp2_fast(weights[t] - peak);
    total += weights[t];
  }
  float inverse = ACTIVATION ? 1.f : reciprocal(total);
  Vec result = vec_of([&](int i) {
    float sum = runs.sum(i);
    UNROLL
    for (int t = FIRST; t < PREFIX; ++t) sum = fmaf(weights[t], element(values[t], i), sum);
    return sum * inverse;
  });
  store_span<FP8_SPAN / 8>(out, live, row, column, {result});
}
