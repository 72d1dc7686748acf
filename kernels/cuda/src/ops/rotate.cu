// Rotary positions, after each head's RMS norm if there is one. A lane turns four pairs of columns.
#include "common.cuh"

constexpr int HALF = HEAD_DIM / 2;
constexpr int LANES = ceil_pow2(HALF / 4);

// Heads that are read from one matrix and written to another. Heads are numbered through all tensors.
struct Tensor {
  Matrix input, out;
  const float* gain;        // null without a norm
  const u32* destinations;  // each row's row in `out`, or NONE to leave it out; null if that is its own
  float eps, factor;
  u64 first_head;
};

struct Tensors {
  Tensor tensor[TENSORS];
};

// `turns` is [positions, HALF] of (cos, sin). `index` gives each row's position, or with `spans` its request.
extern "C" __global__ void rotate(const __grid_constant__ Tensors tensors, const float2* turns, const u32* index,
                                  u32 index_stride, const u32* spans, u32 step, RowCount count) {
  u32 rows = begin(count);
  u64 row = thread_index() / LANES / HEADS;
  u32 head = thread_index() / LANES % HEADS;
  Tensor own = tensors.tensor[0];
  UNROLL
  for (int i = 1; i < TENSORS; ++i)
    if (head >= u32(tensors.tensor[i].first_head)) own = tensors.tensor[i];
  auto [input, out, gain, destinations, eps, factor, first_head] = own;
  u32 first = threadIdx.x % LANES * 4;
  u32 column = (head - u32(first_head)) * HEAD_DIM + first;
  bool live = row < rows && first < HALF;
  uint2 a = {};
  uint2 b = {};
  if (live) {
    a = *(const uint2*)input.at(row, column);
    b = *(const uint2*)input.at(row, column + HALF);
  }
  Vec x = {{a.x, a.y, b.x, b.y}};
  float scale = factor * rsqrtf(sum_lanes<LANES>(dot(x, x)) * (1.f / HEAD_DIM) + eps);
  if (!live) return;
  u32 position = index[row * index_stride];
  if (spans) position = position_after(spans, position, step);
  if (destinations) row = destinations[row];
  if (row == NONE) return;
  float y[8];
  UNROLL
  for (int i = 0; i < 4; ++i) {
    float2 turn = turns[u64(position) * HALF + first + i];
    float p = element(x, i) * (gain ? scale * gain[first + i] : factor);
    float q = element(x, 4 + i) * (gain ? scale * gain[HALF + first + i] : factor);
    y[i] = p * turn.x - q * turn.y;
    y[4 + i] = q * turn.x + p * turn.y;
  }
  *(uint2*)out.at(row, column) = make_uint2(pack(y[0], y[1]), pack(y[2], y[3]));
  *(uint2*)out.at(row, column + HALF) = make_uint2(pack(y[4], y[5]), pack(y[6], y[7]));
}
