// Which rows meet which weights: one type for each variant of `Grouping` in Rust.
//
// With experts, a tile's rows are choices of one expert (see groups.cuh). Each has an index: the row of `a`
// that it is gathered from, or the row of the result that it is scattered to. Padding has NONE.
#pragma once
#include "gemm/arguments.cuh"

struct Dense {
  static constexpr bool BY_EXPERT = false;
  static constexpr bool GATHERS = false;
  // Whether it reads results of the kernel before it, and so must wait for that one.
  static constexpr bool DEPENDENT = true;

  // Counted in clusters.
  static DEVICE u32 row_tiles(const Arguments& g) { return (g.count.live() + ROWS * CLUSTER - 1) / (ROWS * CLUSTER); }
  static DEVICE u32 expert(const Arguments&, u32 row_tile) { return 0; }
  static DEVICE u32 choice(const Arguments&, u32 row_tile, u32 row) { return 0; }
  static DEVICE u32 index(u32 choice) { return choice; }
  // What a choice's result is multiplied by.
  static DEVICE float share(const Arguments&, u32 choice) { return 1.f; }
  static DEVICE u32 a_rows(const Arguments& g) { return g.count.all; }
  // The row of `a` for a tile's row. Padding gets some row that exists.
  static DEVICE u32 a_row(const Arguments& g, u32 row, u32 index) { return min(row, g.count.all - 1); }
  static DEVICE u32 out_row(u32 row, u32 index) { return row; }
};

struct BesideExperts : Dense {
  static constexpr bool DEPENDENT = false;
};

struct ByExpert : Dense {
  static constexpr bool BY_EXPERT = true;

  static DEVICE u32 row_tiles(const Arguments& g) { return (g.groups.tiles() + CLUSTER - 1) / CLUSTER; }
  static DEVICE u32 expert(const Arguments& g, u32 row_tile) { return g.groups.group(row_tile).expert; }
  static DEVICE u32 choice(const Arguments& g, u32 row_tile, u32 row) {
    return g.groups.choice(g.groups.group(row_tile), row);
  }
};

// Gathers its rows, and leaves its results in their tiles.
struct ExpertsUp : ByExpert {
  static constexpr bool GATHERS = true;

  static DEVICE u32 index(u32 choice) { return Groups::row_of<greater(TOP_K, 1)>(choice); }
  static DEVICE u32 a_rows(const Arguments& g) { return g.groups.rows; }
  static DEVICE u32 a_row(const Arguments& g, u32 row, u32 index) { return min(index, g.groups.rows - 1); }
};

// Reads those tiles, weighs each result, and scatters it to its choice's row.
struct ExpertsDown : ByExpert {
  static DEVICE float share(const Arguments& g, u32 choice) { return g.groups.share(choice); }
  static DEVICE u32 out_row(u32 row, u32 index) { return index; }
};

#if GATHER
using Grouping = ExpertsUp;
#elif TOP_K
using Grouping = ExpertsDown;
#elif BESIDE
using Grouping = BesideExperts;
#else
using Grouping = Dense;
#endif

DEVICE void await_operands() {
  if (Grouping::DEPENDENT) await_inputs();
}
