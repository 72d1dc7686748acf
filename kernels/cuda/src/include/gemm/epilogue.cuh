// What every epilogue has in common. An epilogue is a `PackedTile` with these members:
//
//   PIECES              how many pieces its work on a tile is cut into
//   PIECE_WORDS         the registers that one piece loads from global memory
//   FETCHED_WORDS       the registers that all pieces load
//   prefetch(row, tile) starts to bring what a row's pieces will load into L2
//   fetch(piece)        starts a piece's loads
//   finish(piece)       computes and stores a piece
#pragma once
#include "gemm/grouping.cuh"

// A lane's two rows of a finished tile, as pairs of bf16. The weight's rows are permuted so that four pairs in
// turn are eight neighbouring columns, and so no shuffle is needed before a store. Until the first tile is
// finished, it is a tile outside the result.
struct PackedTile {
  u32 pairs[2][COLUMNS / 8] = {};
  u32 row = NONE - 8;
  u32 tile = 0;
  u32 indices[2] = {NONE, NONE};  // see grouping.cuh
  u32 residual_norms[2] = {};     // see row_factors.cuh

  DEVICE u32 out_row(int r) const { return Grouping::out_row(row + 8 * r, indices[r]); }
  DEVICE Vec vec(int r, int first) const {
    return {{pairs[r][first], pairs[r][first + 1], pairs[r][first + 2], pairs[r][first + 3]}};
  }
  DEVICE bool exists(const Arguments& g, int r) const { return out_row(r) < g.count.all; }
  // True in one of the four lanes that share a row.
  DEVICE bool leads(const Arguments& g, int r) const { return exists(g, r) && threadIdx.x % 4 == 0; }
};

DEVICE void store(bf16* to, Vec v, bool evict_first) {
  if (evict_first)
    __stcs(reinterpret_cast<uint4*>(to), make_uint4(v.pair[0], v.pair[1], v.pair[2], v.pair[3]));
  else
    store(to, v);
}
