// A piece of the wgmma attention's work: one head of one tile of one request's queries.
#pragma once
#include "attention/queries.cuh"
#include "attention/run.cuh"

// How many query heads share a key head.
constexpr int SHARE = HEADS / GROUPS;

// If PACKED, a request has one row, and a tile of queries is those of its heads that share a key head.
constexpr int PIECE_HEADS = PACKED ? GROUPS : HEADS;

struct Work {
  int head;
  int position;      // if CAUSAL, of the tile's first query, among the keys below
  int row, out_row;  // of that query
  int queries;       // how many there are from that one on
  int end, len;      // the keys are the `len` rows before `end`
  int tiles;         // of keys

  // `nth` counts the runs of all requests.
  DEVICE Work(u32 nth, u32 tile, int head, const uint2* spans, const uint2* query_spans, u32 batch) : head(head) {
    Run run(spans, nth);
    uint2 own = query_spans[nth / RUNS];
    int count = own.y - own.x;
    int first = tile * QUERIES;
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

// Calls `f` on this block's pieces of attention by beams. Every request has pieces for all BEAMS.
template <class F>
DEVICE void each_beam_piece(const uint2* spans, const uint2* query_spans, u32 batch, bool backwards, F f) {
  constexpr u32 TILES = ceil_div(greater(BEAMS, 1), QUERIES);
  u32 pieces = batch * RUNS * PIECE_HEADS * TILES;
  for (u32 at = blockIdx.x; at < pieces; at += gridDim.x) {
    u32 index = backwards ? pieces - 1 - at : at;
    // Each wave starts a tile further on, so that every block gets its share of the tiles that have no query.
    u32 tile = TILES - 1 - (index + index / TILES * TILES / gridDim.x) % TILES;
    u32 head = index / TILES % PIECE_HEADS * (HEADS / PIECE_HEADS);
    if (Work work(index / (TILES * PIECE_HEADS), tile, head, spans, query_spans, batch); work.queries > 0) f(work);
  }
}

// Likewise for tokens. A request may have far fewer than MAX_LEN, so only tiles that have a query count as pieces.
// A request's last tiles see the most keys, and come first. Every other wave is dealt to the blocks in reverse, which
// evens out their work.
template <class F>
DEVICE void each_token_piece(const uint2* spans, const uint2* query_spans, u32 batch, F f) {
  u32 index = blockIdx.x;
  u32 step = 2 * (gridDim.x - blockIdx.x) - 1;
  for (u32 request = 0; request < batch && query_spans[request].x < query_spans[batch - 1].y; ++request) {
    u32 pieces = (query_spans[request].y - query_spans[request].x + QUERIES - 1) / QUERIES * HEADS;
    for (; index < pieces; index += step, step = 2 * gridDim.x - step)
      f(Work(request, (pieces - 1 - index) / HEADS, index % HEADS, spans, query_spans, batch));
    index -= pieces;
  }
}
