// Readies a batch of cuBLASLt with a GEMM for each tile of an expert's rows: it lists each tile's addresses. With
// GATHER a warp also copies each row from `in` to its place in `tiled`, and otherwise a thread takes a tile.
//
// The batch's size is fixed, so tiles that no expert needs multiply whatever they hold by the first expert's weights.
#include "fp8.cuh"
#include "groups.cuh"

extern "C" __global__ void dispatch(const bf16** pointers, u32 tiles, Output<FP8> tiled, Output<FP8> in, Output<FP8> w,
                                    Matrix sums, Groups groups) {
  // cuBLASLt's kernel must not start early, since it might read the addresses before it waits for this one.
  await_inputs();
  u32 row = GATHER ? thread_index() / 32 : thread_index() * TILE;
  u32 lane = GATHER ? threadIdx.x % 32 : 0;
  u32 tile = row / TILE;
  if (tile >= tiles) return;
  Group group = tile < groups.tiles() ? groups.group(tile) : Group{};
  if (row % TILE == 0 && lane == 0) {
    pointers[tile] = as_bf16(w).at(u64(group.expert) * N, 0);
    pointers[tiles + tile] = as_bf16(tiled).at(row, 0);
    pointers[2 * tiles + tile] = sums.at(row, 0);
  }
  if (!GATHER || row % TILE >= group.count) return;
  u32 source = Groups::row_of<TOP_K>(groups.choice(group, row % TILE));
  Vec x[ceil_div(VECS, 32)];
  each_vector<VECS>([&](int i, u32 column) { x[i] = as_bf16(in).load(source, column); });
  each_vector<VECS>([&](int i, u32 column) { as_bf16(tiled).store(row, column, x[i]); });
#if FP8
  if (lane == 0) tiled.scale(0, row) = in.scale(0, source);
#endif
}
