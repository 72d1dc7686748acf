// Flash attention over a request's context, on the tensor cores of any card from sm_80 on.
//
// The query tile is a request's beams (or its own tokens) times the heads that share a key head,
// so keys and values are loaded once for all of them. With SHARED_KV the values are the keys, and one load serves both.
// With an ACTIVATION, that gives each key its weight, and there is no softmax.
#include "activation.cuh"
#include "attention/run.cuh"
#include "attention/softmax.cuh"

constexpr int THREADS = 32 * WARPS;
constexpr int SHARE = HEADS / GROUPS;
constexpr int QUERIES = WARPS * FRAGMENTS * 16;
constexpr int DEPTH = ceil_div(HEAD_DIM, 16);
// These three are in bytes. A row's padding spreads the rows over the banks.
constexpr int STRIDE = 32 * DEPTH + 16;
constexpr int TILE = KEYS * STRIDE;
constexpr int STAGE = SHARED_KV ? TILE : 2 * TILE;
constexpr int REACH = MAX_LEN + AFTER;
// Where the queries would leave too few registers, each thread keeps its own in shared memory, after the tiles.
constexpr bool PARKED = FRAGMENTS > 1 && HEAD_DIM > 64;
constexpr int SHARED_BYTES = 2 * STAGE + PARKED * FRAGMENTS * DEPTH * THREADS * sizeof(Vec);
// Zero leaves the blocks on a multiprocessor to the compiler, which for small heads may spill to fit a fifth.
constexpr int LEAST_BLOCKS = HEAD_DIM <= 32 && FRAGMENTS == 1 && KEYS <= 64 ? 4 : 0;

// Starts the block's copy of one head's tile, from `row` on. Rows from the `count`-th on are zeros. Addresses differ by
// constants, since the instructions that work them out would otherwise outnumber the multiplications.
DEVICE void copy_tile(u32 tile, Matrix from, u32 row, u32 head, int count) {
  constexpr int LANES = greater(ceil_pow2(2 * DEPTH), THREADS / KEYS);
  constexpr int SWEEP = THREADS / LANES;
  u32 own_row = threadIdx.x / LANES;
  u32 column = threadIdx.x % LANES * 8;
  if (column >= 16 * DEPTH) return;
  const bf16* first = from.at(row + own_row, head * HEAD_DIM + column);
  count = column < HEAD_DIM ? count - own_row : 0;
  UNROLL
  for (int r = 0; r < KEYS; r += SWEEP)
    copy_or_zero(tile + (own_row + r) * STRIDE + 2 * column, first + u64(u32(from.stride)) * r, r >= count);
}

// A block's tile of queries, and its run among those of all requests.
struct Place {
  u32 run, tile;
};

// A request may have far fewer tokens than MAX_LEN, so the grid has only the tiles that the batch's tokens fill, and
// one more for each request. Later tokens see more keys, so their blocks start first.
DEVICE Place place_of_tokens(const uint2* query_spans, u32 batch) {
  u32 block = gridDim.x - 1 - blockIdx.x;
  auto first_block = [&](u32 request) { return query_spans[request].x * SHARE / QUERIES + request; };
  u32 started = 0;
  for (u32 first = 0; first < batch; first += 32) {
    u32 request = first + threadIdx.x % 32;
    started += __popc(__ballot_sync(WARP, request < batch && first_block(request) <= block));
  }
  return {started - 1, block - first_block(started - 1)};
}

// Request r's context is rows `spans[r].x..spans[r].y`, and `query_spans` gives its queries likewise: up to BEAMS
// beams, or if that is zero its context's last tokens. `bias` is [HEADS, 2 * REACH - 1], and beams stand AFTER
// positions past the context's last. `scale` and `normalizers` are in base 2.
extern "C" __global__ void __launch_bounds__(THREADS, LEAST_BLOCKS)
    attention(Matrix out, Matrix queries, Matrix keys, Matrix values, const uint2* spans, const uint2* query_spans,
              float* normalizers, const float* bias, float scale, u32 batch, u32 backwards) {
  extern __shared__ Vec dynamic_shared[];
  u32 tiles = shared_address(dynamic_shared);
  begin();
  int lane = threadIdx.x % 32;
  int group = blockIdx.y;
  auto [nth_run, tile] = BEAMS ? Place{backwards ? gridDim.z - 1 - blockIdx.z : blockIdx.z, blockIdx.x}
                               : place_of_tokens(query_spans, batch);
  int request = nth_run / RUNS;
  Run run(spans, nth_run);
  int start = run.start;
  int len = run.end - start;
  int first_row = query_spans[request].x;
  int rows = query_spans[request].y - first_row;
  int count = rows * SHARE;
  // The tokens before the first that is a query.
  int before = len - rows;
  int block_first = tile * QUERIES;
  if (block_first >= count) return;
  int visible = CAUSAL ? min(len, before + (block_first + QUERIES - 1) / SHARE + 1) : len;

  auto fetch = [&](int key, int stage) {
    copy_tile(tiles + stage * STAGE, keys, start + key, group, len - key);
    if (!SHARED_KV) copy_tile(tiles + stage * STAGE + TILE, values, start + key, group, len - key);
    commit_copies();
  };
  // With a SLIDING window, the first key that the token at a position sees.
  auto window_start = [](int position) { return max(position + 1 - WINDOW, 0); };
  int first_key = SLIDING && CAUSAL ? window_start(before + block_first / SHARE) / KEYS * KEYS : 0;
  if (visible) fetch(first_key, 0);

  // Rows past the last query repeat it, and are not stored.
  int warp_first = block_first + threadIdx.x / 32 * FRAGMENTS * 16;
  auto index = [&](int f, int r) { return warp_first + 16 * f + 8 * r + lane / 4; };
  auto nth = [&](int f, int r) { return min(index(f, r), count - 1) / SHARE; };
  auto position = [&](int f, int r) { return before + nth(f, r); };
  auto head = [&](int f, int r) { return group * SHARE + index(f, r) % SHARE; };

  Vec q[FRAGMENTS][DEPTH];
  Vec* parked = dynamic_shared + 2 * STAGE / sizeof(Vec) + threadIdx.x;
  UNROLL
  for (int f = 0; f < FRAGMENTS; ++f) {
    auto pairs = [&](int r) {
      return reinterpret_cast<const u32*>(queries.at(first_row + nth(f, r), head(f, r) * HEAD_DIM + lane % 4 * 2));
    };
    const u32* from[2] = {pairs(0), pairs(1)};
    UNROLL
    for (int i = 0; i < 4 * DEPTH; ++i) {
      q[f][i / 4].pair[i % 4] = i / 2 * 8 < HEAD_DIM ? from[i % 2][i / 2 * 4] : 0;
      if (PARKED && i % 4 == 3) parked[(f * DEPTH + i / 4) * THREADS] = q[f][i / 4];
    }
  }

  Softmax<> softmax[FRAGMENTS];
  float output[FRAGMENTS][8 * DEPTH] = {};
  for (int key = first_key, stage = 0; key < visible; key += KEYS, stage ^= 1) {
    await_copies<0>();
    if (key + KEYS < visible) fetch(key + KEYS, stage ^ 1);
    if (warp_first >= count) continue;
    // This lane's addresses in the first fragments of keys and of values.
    u32 k = tiles + stage * STAGE + (lane / 16 * 8 + lane % 8) * STRIDE + lane / 8 % 2 * 16;
    u32 v = tiles + stage * STAGE + (SHARED_KV ? 0 : TILE) + lane % 16 * STRIDE + lane / 16 * 16;

    float scores[FRAGMENTS][KEYS / 2] = {};
    UNROLL
    for (int d = 0; d < DEPTH; ++d) {
      UNROLL
      for (int f = 0; PARKED && f < FRAGMENTS; ++f) q[f][d] = parked[(f * DEPTH + d) * THREADS];
      UNROLL
      for (int n = 0; n < KEYS / 16; ++n) {
        u32 b[4];
        load_fragments(b, k + 16 * n * STRIDE + 32 * d);
        UNROLL
        for (int f = 0; f < FRAGMENTS; ++f) {
          mma(scores[f] + 8 * n, q[f][d].pair, b[0], b[1]);
          mma(scores[f] + 8 * n + 4, q[f][d].pair, b[2], b[3]);
        }
      }
    }

    u32 weights[FRAGMENTS][KEYS / 16][4];
    UNROLL
    for (int f = 0; f < FRAGMENTS; ++f) {
      if (BIAS) {
        UNROLL
        for (int i = 0; i < KEYS / 2; ++i) {
          int r = i / 2 % 2;
          int at = min(key + i / 4 * 8 + lane % 4 * 2 + i % 2, len - 1);
          int own = BEAMS ? len - 1 + AFTER : position(f, r);
          float added = bias[head(f, r) * (2 * REACH - 1) + at - own + REACH - 1];
          scores[f][i] = fmaf(scores[f][i], scale, added * LOG2E);
        }
      }
      if (key + KEYS > (CAUSAL ? before + warp_first / SHARE : len)) {
        auto limit = [&](int r) { return (CAUSAL ? position(f, r) + 1 : len) - key; };
        Softmax<>::mask(scores[f], {limit(0), limit(1)});
      }
      bool first[2] = {key == 0, key == 0};
      if (SLIDING && CAUSAL) {
        int start[2] = {window_start(position(f, 0)) - key, window_start(position(f, 1)) - key};
        if (start[1] > 0) Softmax<>::mask_before(scores[f], start);
        first[0] = u32(start[0]) < KEYS;
        first[1] = u32(start[1]) < KEYS;
      }
      if (ACTIVATION) {
        UNROLL
        for (float& score : scores[f]) score = pointwise_weight<ACTIVATION>(BIAS ? score : score * scale);
      } else {
        softmax[f].weigh<SCALES && !BIAS>(scores[f], scale, first[0], first[1]);
        softmax[f].rescale(output[f]);
      }
      to_operands(scores[f], weights[f]);
    }

    UNROLL
    for (int n = 0; n < KEYS / 16; ++n) {
      UNROLL
      for (int d = 0; d < DEPTH; ++d) {
        u32 b[4];
        load_fragments<true>(b, v + 16 * n * STRIDE + 32 * d);
        UNROLL
        for (int f = 0; f < FRAGMENTS; ++f) {
          mma(output[f] + 8 * d, weights[f][n], b[0], b[1]);
          mma(output[f] + 8 * d + 4, weights[f][n], b[2], b[3]);
        }
      }
    }
  }

  // It is loaded again, which frees a register during the loop.
  first_row = __ldcg(&query_spans[request].x) + nth_run % RUNS * (gridDim.z / RUNS * BEAMS);
  UNROLL
  for (int f = 0; f < FRAGMENTS; ++f) {
    UNROLL
    for (int r = 0; r < 2; ++r) {
      auto [inverse, normalizer] = softmax[f].end(r);
      Vec result[ceil_div(HEAD_DIM, 32)];
      UNROLL
      for (int i = 0; i < ceil_div(HEAD_DIM, 32); ++i)
        result[i] = gather_row(output[f], r, i, ACTIVATION ? 1.f : inverse);
      if (index(f, r) >= count) continue;
      u64 row = first_row + nth(f, r);
      if (!ACTIVATION && normalizers && lane % 4 == 0) normalizers[row * HEADS + head(f, r)] = normalizer;
      bf16* to = out.at(row, head(f, r) * HEAD_DIM + lane % 4 * 8);
      UNROLL
      for (int i = 0; i < ceil_div(HEAD_DIM, 32); ++i)
        if (32 * i + lane % 4 * 8 < HEAD_DIM) store(to + 32 * i, result[i]);
    }
  }
}
