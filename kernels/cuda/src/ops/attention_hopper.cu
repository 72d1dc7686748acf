// Flash attention over a request's context with TMA and wgmma, for heads of 64 or 128.
//
// Blocks are persistent. One thread loads queries and one keys and values, running ahead into the
// next piece of work, and each of WARPGROUPS takes 64 queries. A tile's softmax runs while the
// tensor cores weigh the values of the tile before.
//
// With few queries, a lone warpgroup's softmax and wgmmas would wait for each other, so two SPLIT the keys: they take
// tiles in turn, each from its own STAGES. A block then has one piece of work.
#include "attention/store_head.cuh"
#include "attention/work.cuh"

constexpr int KEY_BYTES = SLABS * KEYS * ROW_BYTES;
constexpr int SHARED_BYTES =
    QUERY_STAGES * QUERY_BYTES + Ring<QUERY_STAGES>::BYTES + SPLIT * (STAGES * KEY_BYTES + Ring<STAGES>::BYTES);
static_assert(SPLIT == 1 || STAGES * KEY_BYTES >= 128 * (2 * HEAD_DIM + 16), "a share's stages must hold its result");
// With eight queries or fewer, each lane's second row is empty.
constexpr int LANE_ROWS = BEAMS && (PACKED ? SHARE : BEAMS) <= 8 ? 1 : 2;

// `keys` and `values` are ragged maps: rows past a request's end read as zeros, so requests in a batch
// cannot affect each other, even if one produces NaN. With PROJECT, `rows` and `weights` make the
// queries. The other arguments are those of attention.cu.
extern "C" __global__ void __launch_bounds__(128 * (WARPGROUPS + 1), 1)
    attention_hopper(Output<FP8> out, const __grid_constant__ TensorMap rows, const __grid_constant__ TensorMap weights,
                     const __grid_constant__ TensorMap keys, const __grid_constant__ TensorMap values,
                     const uint2* spans, const uint2* query_spans, float* normalizers, Projection projection,
                     float scale, u32 batch, u32 backwards, u32 evict_queries, u32 evict_keys) {
  u32 query_tiles = aligned_shared();
  u32 key_tiles = query_tiles + QUERY_STAGES * QUERY_BYTES;
  Queries queries{query_tiles, {key_tiles + SPLIT * STAGES * KEY_BYTES}};
  // Holds tiles of keys and of values in turn, or with SHARED_KV tiles that are both.
  auto ring_of = [&](u32 share) {
    return Ring<STAGES>{queries.ring.barriers + Ring<QUERY_STAGES>::BYTES + share * Ring<STAGES>::BYTES};
  };
  u32 warp = warp_index();
  u32 lane = threadIdx.x % 32;
  if (warp == 2 && elected()) {
    prefetch_map(rows);
    prefetch_map(weights);
    prefetch_map(keys);
    prefetch_map(values);
  }
  if (warp == 0 && elected()) queries.ring.init(4 * WARPGROUPS);
  if (warp % 2 && warp < 2 * SPLIT && elected()) ring_of(warp / 2).init(4 * WARPGROUPS / SPLIT);
  __syncthreads();
  launch_dependents();
  auto each_work = [&](auto f) {
    if (BEAMS)
      each_beam_piece(spans, query_spans, batch, backwards, f);
    else
      each_token_piece(spans, query_spans, batch, f);
  };

  // The spans were final before any kernel of the stage began.
  bool waited = false;
  if (warp >= 4 * WARPGROUPS) {
    give_registers<WARPGROUPS>();
    if (warp % 4 > 1 || !elected()) return;
    Ring<STAGES> rings[2] = {ring_of(0), ring_of(1)};
    auto load_keys = [&](const Work& work) {
      NO_UNROLL
      for (int first = 0; first < work.tiles; first += SPLIT) {
        UNROLL
        for (int share = 0; share < SPLIT; ++share) {
          UNROLL
          for (int kind = 0; kind < (SHARED_KV ? 1 : 2) && first + share < work.tiles; ++kind) {
            Ring<STAGES>& ring = rings[share];
            ring.await_free();
            ring.full().expect(KEY_BYTES);
            UNROLL
            for (int s = 0; s < SLABS; ++s) {
              load_tile(key_tiles + (share * STAGES + ring.slot) * KEY_BYTES + s * KEYS * ROW_BYTES,
                        kind ? values : keys, ring.full(), work.head / SHARE * HEAD_DIM + 64 * s,
                        MAX_LEN - work.len + (first + share) * KEYS, work.end, evict_keys);
            }
            ring.advance();
          }
        }
      }
    };
    if (warp % 4 == 0) {
      each_work([&](const Work& work) {
        if (!work.tiles) return;
        int early = waited ? 0 : Queries::EARLY;
        Queries ahead = queries;
        NO_UNROLL
        for (int k_block = 0; k_block < early; ++k_block, ahead.ring.advance())
          ahead.load_weights(weights, work.head, k_block);
        if (!waited) await_inputs();
        waited = true;
        queries.load(rows, weights, PACKED ? 0 : work.head, PACKED ? work.row * HEADS + work.head : work.row, early,
                     evict_queries);
        // Keys load after the projection's operands, which they would otherwise delay.
        if (PROJECT) load_keys(work);
      });
    } else if (!PROJECT) {
      // Beams' keys were written before the search began, so there is no kernel to wait for.
      if (!BEAMS) await_inputs();
      each_work(load_keys);
    }
  } else {
    take_registers<WARPGROUPS>();
    int share = SPLIT > 1 ? warp / 4 : 0;
    warp -= 4 * share;
    key_tiles += share * STAGES * KEY_BYTES;
    Ring<STAGES> ring = ring_of(share);
    u64 first_q = descriptor(query_tiles + warp / 4 * 64 * ROW_BYTES);
    u64 first_k = descriptor(key_tiles);
    u64 first_v = descriptor(key_tiles, KEYS * ROW_BYTES);
    each_work([&](const Work& work) {
      if (!waited) await_inputs();
      waited = true;
      int first = 16 * warp + lane / 4;
      Softmax<LANE_ROWS> softmax;
      float output[HEAD_DIM / 2] = {};
      float scores[KEYS / 2];
      u32 query[HEAD_DIM / 16][4], probabilities[KEYS / 16][4];
      Ring<STAGES> key_slot = ring;
      Ring<STAGES> value_slot = ring;

      auto score = [&] {
        key_slot = ring;
        ring.await_full();
        ring.advance();
        u32 q = queries.ring.slot * (QUERY_BYTES / 16);
        u32 k = key_slot.slot * (KEY_BYTES / 16);
        wgmma_fence();
        UNROLL
        for (int d = 0; d < HEAD_DIM / 16; ++d) {
          u64 slab = advance_descriptor(first_k, k + (d / 4 * KEYS * ROW_BYTES + d % 4 * 32) / 16);
          if (PROJECT) {
            multiply(scores, query[d], slab, d > 0);
          } else {
            multiply(scores, advance_descriptor(first_q, q + (d / 4 * QUERIES * ROW_BYTES + d % 4 * 32) / 16), slab,
                     d > 0);
          }
        }
        wgmma_commit();
      };
      auto weigh = [&](int tile, bool is_first) {
        fence_registers(scores);
        if (!SHARED_KV) key_slot.free().arrive_if(lane == 0);
        int key = tile * KEYS;
        if (key + KEYS > (CAUSAL ? min(work.len, work.position + int(16 * warp)) : work.len)) {
          auto limit = [&](int r) {
            return (CAUSAL ? min(work.len, work.position + first + 8 * r + 1) : work.len) - key;
          };
          softmax.mask(scores, {limit(0), limit(1)});
        }
        if (SLIDING && CAUSAL) {
          auto start = [&](int r) { return max(min(work.len, work.position + first + 8 * r + 1) - WINDOW, 0) - key; };
          if (start(1) > 0) softmax.mask_before(scores, {start(0), start(1)});
          softmax.weigh<SCALES>(scores, scale, u32(start(0)) < KEYS, u32(start(1)) < KEYS);
        } else {
          softmax.weigh<SCALES>(scores, scale, is_first, is_first);
        }
      };
      auto pack_probabilities = [&] {
        to_operands(scores, probabilities);
        value_slot = SHARED_KV ? key_slot : ring;
        if (!SHARED_KV) ring.advance();
      };
      auto mix = [&] {
        if (!SHARED_KV) value_slot.await_full();
        u32 v = value_slot.slot * (KEY_BYTES / 16);
        fence_registers(output);
        wgmma_fence();
        UNROLL
        for (int n = 0; n < KEYS / 16; ++n)
          multiply_transposed(output, probabilities[n], advance_descriptor(first_v, v + n * ROW_BYTES), true);
        wgmma_commit();
      };
      auto await_mix = [&] {
        wgmma_wait<0>();
        fence_registers(output);
        value_slot.free().arrive_if(lane == 0);
      };

      if (work.tiles) {
        if (PROJECT)
          queries.project(projection, warp, work.head, work.row + first, work.queries - first, query);
        else
          queries.ring.await_full();
        score();
        wgmma_wait<0>();
        weigh(share, true);
        pack_probabilities();
        for (int tile = share + SPLIT; tile < work.tiles; tile += SPLIT) {
          score();
          mix();
          wgmma_wait<1>();
          weigh(tile, false);
          // This passes at once, as no sum is negative. The compiler cannot know, so it finishes the
          // softmax before it waits for the wgmmas.
          value_slot.full().wait(value_slot.phase ^ (softmax.sum[0] + softmax.sum[1] < 0.f));
          await_mix();
          softmax.rescale(output);
          pack_probabilities();
        }
        if (!PROJECT) queries.release();
        mix();
        await_mix();
      }
      if (SPLIT > 1) {
        // The second warpgroup's stages are free once all its warps have finished.
        auto* published = static_cast<float4*>(__cvta_shared_to_generic(key_tiles + (1 - share) * STAGES * KEY_BYTES)) +
                          threadIdx.x % 128;
        if (share) {
          sync_threads<2, 128>();
          softmax.publish(output, published);
        }
        sync_threads<1, 256>();
        if (share) return;
        if (work.len > KEYS) softmax.merge_from(output, published);
      }

      UNROLL
      for (int r = 0; r < LANE_ROWS; ++r) {
        auto [inverse, normalizer] = softmax.end(r);
        u32 row = work.out_row + (PACKED ? 0 : first + 8 * r);
        u32 head = work.head + (PACKED ? first + 8 * r : 0);
        bool live = first + 8 * r < work.queries;
        if (live && normalizers && lane % 4 == 0) normalizers[u64(row) * HEADS + head] = normalizer;
        store_head(out, live, row, head, output, r, inverse);
      }
    });
    if (!waited) await_inputs();
  }
}
