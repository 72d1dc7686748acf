// Which tiles a block takes: one that its index names, or if it is PERSISTENT, every gridDim.x-th.
#pragma once
#include "gemm/grouping.cuh"

constexpr int COLUMN_TILES = ceil_div(N, COLUMNS);
// If PAIRED, a block takes two neighbouring tiles in turn, and the pair counts as one here.
constexpr int ACROSS = COLUMN_TILES >> PAIRED;

struct Tile {
  u32 row, column;

  // Its first row of the weight, or of an expert's. Attention in a search's first step skips each head's queries.
  DEVICE u32 w_row() const { return PREFIX == 1 ? (3 * column + 1) * (COLUMNS / 2) : column * COLUMNS; }

  // Tiles go down a band of rows and then across, so that those in flight share operands in L2. If the last
  // tile of each row is NARROW, rows are taken one by one instead, and each wave starts a column further on,
  // so that every block gets its share of the cheap tiles.
  static DEVICE Tile nth(u32 index, u32 row_tiles, bool backwards) {
    constexpr u32 BAND = NARROW ? 1 : (Grouping::BY_EXPERT ? 8 : 16) / CLUSTER;
    u32 first = index / (BAND * ACROSS) * BAND;
    u32 height = min(BAND, row_tiles - first);
    index %= BAND * ACROSS;
    u32 row = first + index % height;
    u32 column = index / height;
    if (NARROW && gridDim.x / CLUSTER % ACROSS == 0) column = (column + row * ACROSS * CLUSTER / gridDim.x) % ACROSS;
    return {(backwards ? row_tiles - 1 - row : row) * CLUSTER + blockIdx.x % CLUSTER, column << PAIRED};
  }
};

// A schedule is an iterator over a block's tiles.
struct SingleTile {
  u32 row_tiles;
  u32 at = 0;

  DEVICE SingleTile(const Arguments& g) : row_tiles(Grouping::BY_EXPERT ? Grouping::row_tiles(g) : 0) {}
  DEVICE bool ended() const { return at || Grouping::BY_EXPERT && blockIdx.y >= row_tiles; }
  DEVICE void advance() { at += 1; }
  // Clusters lie along x. With experts, y counts the rows, so that tiles which no expert needs start last.
  DEVICE Tile tile(const Arguments&) const {
    return Grouping::BY_EXPERT ? Tile{blockIdx.y, blockIdx.x} : Tile{blockIdx.x, blockIdx.y};
  }
};

struct Persistent {
  // If PAIRED, the lowest bit of `at` picks the tile of a pair. One loop needs fewer registers than two.
  u32 row_tiles;
  u32 at = blockIdx.x / CLUSTER << PAIRED;

  DEVICE Persistent(const Arguments& g) : row_tiles(Grouping::row_tiles(g)) {}
  DEVICE bool ended() const { return at >> PAIRED >= row_tiles * ACROSS; }
  DEVICE void advance() { at += (at & PAIRED) < PAIRED ? 1 : (gridDim.x / CLUSTER << PAIRED) - PAIRED; }
  DEVICE Tile tile(const Arguments& g) const {
    // Prefetched weights are those of the first tiles going forwards.
    Tile first = Tile::nth(at >> PAIRED, row_tiles, !PREFETCH_BLOCKS && g.backwards);
    return {first.row, first.column + (at & PAIRED)};
  }
};

#if PERSISTENT
using Schedule = Persistent;
#else
using Schedule = SingleTile;
#endif

template <class F>
DEVICE void each_tile(const Arguments& g, F f) {
  for (Schedule schedule(g); !schedule.ended(); schedule.advance()) f(schedule.tile(g));
}
