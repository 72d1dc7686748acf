// Rotary positions, after each head's RMS norm if there is one. A lane turns four pairs of columns.
#include "common.cuh"

constexpr int HALF = HEAD_DIM / 2;
constexpr int LANES = ceil_pow2(HALF / 4);

// Heads that are read from one matrix and written to another. Heads are numbered through all tensors.
struct Tensor {
  Matrix input, out;
  const float2* turns;      // [positions, HALF] of (cos, sin); null if the heads are only copied
  const float* gain;        // null without a norm
  const u32* destinations;  // each row's row in `out`, or NONE to leave it out; null if that is its own
  float eps, factor;
  u64 first_head;
};

struct Tensors {
  Tensor tensor[TENSORS];
};

// `index` gives each row's position, or with `spans` its request.
extern "C" __global__ void rotate(const __grid_constant__ Tensors tensors, const u32* index, u32 index_stride,
                                  const u32* spans, u32 step, RowCount count) {
  u32 rows = begin(count);
  u64 row = thread_index() / LANES / HEADS;
  u32 head = thread_index() / LANES % HEADS;
  Tensor own = tensors.tensor[0];
  UNROLL
  for (int i = 1; i < TENSORS; ++i)
    if (head >= u32(tensors.tensor[i].first_head)) own = tensors.tensor[i];
  auto [input, out, turns, gain, destinations, eps, factor, first_head] = own;
  u32 first = threadIdx.x % LANES * 4;
  u32 column = (head - u32(first_head)) * HEAD_DIM + first;
  bool live = row < rows && first < HALF;
  // All loads start before the first is waited for.
  uint2 a = live ? *(const uint2*)input.at(row, column) : uint2{};
  uint2 b = live ? *(const uint2*)input.at(row, column + HALF) : uint2{};
  u32 destination = !live ? NONE : destinations ? destinations[row] : row;
  alignas(16) float2 turn[4] = {};
  alignas(16) float gains[2][4] = {{1.f, 1.f, 1.f, 1.f}, {1.f, 1.f, 1.f, 1.f}};
  if (live && turns) {
    u32 position = index[row * index_stride];
    UNROLL
    for (int i = 0; gain && i < 2; ++i) *(float4*)gains[i] = *(const float4*)(gain + i * HALF + first);
    if (spans) position = position_after(spans, position, step);
    UNROLL
    for (int i = 0; i < 4; i += 2) *(float4*)&turn[i] = *(const float4*)(turns + u64(position) * HALF + first + i);
  }
  Vec x = {{a.x, a.y, b.x, b.y}};
  float squares = sum_lanes<LANES>(dot(x, x));
  if (destination == NONE) return;
  if (turns) {
    float scale = gain ? factor * rsqrtf(squares * (1.f / HEAD_DIM) + eps) : factor;
    float y[8];
    UNROLL
    for (int i = 0; i < 4; ++i) {
      float p = element(x, i) * (scale * gains[0][i]);
      float q = element(x, 4 + i) * (scale * gains[1][i]);
      y[i] = p * turn[i].x - q * turn[i].y;
      y[4 + i] = q * turn[i].x + p * turn[i].y;
    }
    x = vec_of([&](int i) { return y[i]; });
  }
  *(uint2*)out.at(destination, column) = make_uint2(x.pair[0], x.pair[1]);
  *(uint2*)out.at(destination, column + HALF) = make_uint2(x.pair[2], x.pair[3]);
}
