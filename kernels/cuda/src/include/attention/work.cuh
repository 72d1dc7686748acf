// A piece of the wgmma attention's work: one head of one tile of one request's queries.
#pragma once
#include "attention/queries.cuh"
#include "attention/run.cuh"

// How many query heads share a key head.
constexpr int SHARE = HEADS / GROUPS;
constexpr int QUERY_TILES = ceil_div(BEAMS ? BEAMS : MAX_LEN, QUERIES);

// If PACKED, a request has one row, and a tile of queries is those of its heads that share a key head.
constexpr int PIECE_HEADS = PACKED ? GROUPS : HEADS;

struct Work {
  int head;
  int position;      // if CAUSAL, of the tile's first query, among the keys below
  int row, out_row;  // of that query
  int queries;       // how many there are from that one on
  int end, len;      // the keys are the `len` rows before `end`
  int tiles;         // of keys

  DEVICE Work(u32 index, const uint2* spans, const uint2* query_spans, u32 batch) {
    u32 nth = index / (QUERY_TILES * PIECE_HEADS);
    Run run(spans, nth);
    uint2 own = query_spans[nth / RUNS];
    int count = own.y - own.x;
    // Each wave starts a tile further on, so that every block gets its share of the tiles that have no query.
    u32 tile = (index + index / QUERY_TILES * QUERY_TILES / gridDim.x) % QUERY_TILES;
    int first = (QUERY_TILES - 1 - tile) * QUERIES;
    head = index / QUERY_TILES % PIECE_HEADS * (HEADS / PIECE_HEADS);
    end = run.end;
    len = end - run.start;
    position = len - count + first;
    row = own.x + first;
    out_row = nth % RUNS * batch * BEAMS + row;
    queries = PACKED ? count * SHARE : count - first;
    if (SLIDING && CAUSAL) {
      // Tiles of keys that no query sees are dropped from the context's start.
      int skipped = max(position + 1 - WINDOW, 0) / KEYS * KEYS;
      position -= skipped;
      len -= skipped;
    }
    tiles = ((CAUSAL ? min(len, position + QUERIES) : len) + KEYS - 1) / KEYS;
    // A warpgroup with no key works on a tile of zeros, for a result that is dropped.
    if (tiles) tiles = max(tiles, SPLIT);
  }
};
