// How the fused product is cut into tiles and steps, and which tiles a block takes.
#pragma once
#include "product.cuh"

constexpr int ROWS = 64 * WARPGROUPS, DEPTH = FP8_SPAN ? 128 : 64, STEPS = ceil_div(K, DEPTH);
// Only LOADED rows of a tile are loaded. The product reads on past them, for results that nobody keeps.
constexpr int A_BYTES = LOADED * ROW_BYTES, STAGE_BYTES = A_BYTES + COLUMNS * ROW_BYTES;
constexpr int COLUMN_TILES = ceil_div(N, COLUMNS), ACROSS = COLUMN_TILES >> PAIRED, SPANS = FP8_SPAN ? ceil_div(K, FP8_SPAN) : 0;

// Tiles go down a band of rows and then across, so that those in flight share operands in L2. Rows
// with a NARROW tile are short, and are taken one by one, starting a column further in each wave, so
// that every block gets its share of those tiles.
struct Tile {
  u32 row, column;

  // The first of its rows of the weight, or of an expert's. A first step skips each head's queries.
  DEVICE u32 w_row() const { return PREFIX == 1 ? (3 * column + 1) * (COLUMNS / 2) : column * COLUMNS; }

  static DEVICE Tile nth(u32 index, u32 row_tiles, bool backwards) {
    constexpr u32 BAND = NARROW ? 1 : (GROUPED ? 8 : 16) / CLUSTER;
    u32 first = index / (BAND * ACROSS) * BAND, height = min(BAND, row_tiles - first);
    index %= BAND * ACROSS;
    u32 row = first + index % height, column = index / height;
    if (NARROW && gridDim.x / CLUSTER % ACROSS == 0) column = (column + row * ACROSS * CLUSTER / gridDim.x) % ACROSS;
    return {(backwards ? row_tiles - 1 - row : row) * CLUSTER + blockIdx.x % CLUSTER, column << PAIRED};
  }
};

// A place among this block's tiles. Unless it is to DEFER, it has at most one.
struct Walk {
  // `at` is twice a pair's number for its first tile. One loop needs fewer registers than two.
  u32 row_tiles, at = DEFER ? blockIdx.x / CLUSTER << PAIRED : 0;

  DEVICE Walk(const Arguments& g) : row_tiles(GROUPED ? (g.groups.tiles() + CLUSTER - 1) / CLUSTER : (g.rows + ROWS * CLUSTER - 1) / (ROWS * CLUSTER)) {}
  DEVICE bool ended() const { return DEFER ? at >> PAIRED >= row_tiles * ACROSS : at || GROUPED && blockIdx.y >= row_tiles; }
  DEVICE void advance() { at += !DEFER || (at & PAIRED) < PAIRED ? 1 : (gridDim.x / CLUSTER << PAIRED) - PAIRED; }
  DEVICE Tile tile(const Arguments& g) const {
    // A cluster lies along x, and the tiles that experts do not need come last.
    if (!DEFER) return GROUPED ? Tile{blockIdx.y, blockIdx.x} : Tile{blockIdx.x, blockIdx.y};
    Tile first = Tile::nth(at >> PAIRED, row_tiles, !FORESEEN && g.backwards);
    return {first.row, first.column + (at & PAIRED)};
  }
};

template <class F>
DEVICE void each_tile(const Arguments& g, F f) {
  for (Walk walk(g); !walk.ended(); walk.advance()) f(walk.tile(g));
}

// A product that runs BESIDE the kernel before it reads nothing of that one's.
DEVICE void await_operands() {
  if (!BESIDE) await_inputs();
}
