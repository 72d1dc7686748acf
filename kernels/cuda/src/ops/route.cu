// Picks each row's experts and lists each expert's choices. LANES lanes take a row. A block counts in
// shared memory first, so that global atomics are few. The block that ends last cuts the lists into
// tiles, and clears `counts`: one for each expert, and one of blocks that have ended.
#include "activation.cuh"
#include "groups.cuh"

constexpr int LANES = lesser(ceil_pow2(ceil_div(EXPERTS, 8)), 32);

struct Choice {
  u32 expert = NONE;
  float share = 0.f;
  float merit = -INF;
};

// What a softmax over the row subtracts from each logit, in base 2.
DEVICE float normalizer_of(Matrix logits, u32 row) {
  float peak = -1e30f;
  float sum = 0.f;
  NO_UNROLL
  for (u32 expert = threadIdx.x % LANES; expert < EXPERTS; expert += LANES) {
    float x = low(*logits.at(row, expert)) * LOG2E;
    float higher = fmaxf(peak, x);
    sum = fmaf(sum, exp2_fast(peak - higher), exp2_fast(x - higher));
    peak = higher;
  }
  float of_all = max_lanes<LANES>(peak);
  return of_all + __log2f(sum_lanes<LANES>(sum * exp2_fast(peak - of_all)));
}

// Gives every lane the row's choices. Even a row of NaNs gets distinct experts that exist.
DEVICE void choose(Choice (&chosen)[TOP_K], Matrix logits, const float* bias, u32 row) {
  Choice best[TOP_K + 1];
  float normalizer = SOFTMAX ? normalizer_of(logits, row) : 0.f;
  NO_UNROLL
  for (u32 first = threadIdx.x % LANES * 8; first < EXPERTS; first += 8 * LANES) {
    Vec x = logits.load(row, first);
    UNROLL
    for (int i = 0; i < 8; ++i) {
      float share = SOFTMAX ? exp2_fast(fmaf(element(x, i), LOG2E, -normalizer)) : sigmoid(element(x, i));
      Choice choice = {first + i, share,
                       first + i < EXPERTS ? fmaxf(BIAS ? share + bias[first + i] : share, -3e38f) : -INF};
      UNROLL
      for (int k = TOP_K - 1; k >= 0; --k) {
        if (choice.merit > best[k].merit) {
          best[k + 1] = best[k];
          best[k] = choice;
        }
      }
    }
  }
  best[TOP_K] = {};
  UNROLL
  for (Choice& choice : chosen) {
    choice.expert = best[0].merit == max_lanes<LANES>(best[0].merit) ? best[0].expert : NONE;
    UNROLL
    for (int d = LANES / 2; d; d /= 2) choice.expert = min(choice.expert, __shfl_xor_sync(WARP, choice.expert, d));
    choice.share = __shfl_sync(WARP, best[0].share, choice.expert / 8, LANES);
    if (choice.expert == best[0].expert) {
      UNROLL
      for (int k = 0; k < TOP_K; ++k) best[k] = best[k + 1];
    }
  }
}

DEVICE void cut_into_tiles(Groups groups, const u32* counts) {
  u32 lane = threadIdx.x;
  u32 before = 0;
  NO_UNROLL
  for (u32 expert = lane; expert - lane < EXPERTS; expert += 32) {
    u32 count = expert < EXPERTS ? counts[expert] : 0;
    u32 tiles = (count + TILE - 1) / TILE;
    u32 through = sum_through_lane(tiles);
    NO_UNROLL
    for (u32 t = 0; t < tiles; ++t)
      groups.table[1 + before + through - tiles + t] = {expert, t * TILE, min(count - t * TILE, TILE)};
    before += __shfl_sync(WARP, through, 31);
  }
  if (lane == 0) {
    groups.table->count = before;
    groups.table[1 + before] = {};
  }
}

extern "C" __global__ void __launch_bounds__(THREADS)
    route(Groups groups, u32* counts, Matrix logits, const float* bias, RowCount count) {
  __shared__ u32 local[EXPERTS];
  auto each_expert = [](auto f) {
    NO_UNROLL
    for (u32 e = threadIdx.x; e < EXPERTS; e += THREADS) f(e);
  };
  each_expert([&](u32 e) {
    local[e] = 0;
    if (BIAS) asm volatile("prefetch.global.L2 [%0];" ::"l"(bias + e));
  });
  __syncthreads();
  u32 rows = begin(count);
  u32 row = thread_index() / LANES;
  u32 ranks[TOP_K];
  bool leads = row < rows && threadIdx.x % LANES == 0;
  bool alone = gridDim.x == 1;
  Choice chosen[TOP_K];
  choose(chosen, logits, bias, min(row, groups.rows - 1));
  float total = 0.f;
  UNROLL
  for (int k = 0; k < TOP_K; ++k) {
    total += chosen[k].share;
    ranks[k] = leads ? atomicAdd(&local[chosen[k].expert], 1) : 0;
  }
  __syncthreads();
  if (!alone) each_expert([&](u32 e) { local[e] = local[e] ? atomicAdd(&counts[e], local[e]) : 0; }), __syncthreads();
  UNROLL
  for (int k = 0; k < TOP_K; ++k) {
    if (u32 expert = chosen[k].expert; leads) {
      groups.lists[u64(expert) * groups.rows + ranks[k] + (alone ? 0 : local[expert])] = row * TOP_K + k;
      groups.shares[row * TOP_K + k] = NORMALIZE ? chosen[k].share * reciprocal(total) : chosen[k].share;
    }
  }
  if (!alone) {
    u32 ended = 0;
    if (threadIdx.x == 0) {
      asm volatile("atom.acq_rel.gpu.inc.u32 %0, [%1], %2;"
                   : "=r"(ended)
                   : "l"(counts + EXPERTS), "r"(gridDim.x - 1)
                   : "memory");
    }
    if (!__syncthreads_or(ended == gridDim.x - 1)) return;
    each_expert([&](u32 e) { local[e] = atomicExch(&counts[e], 0); });
    __syncthreads();
  }
  if (threadIdx.x < 32) cut_into_tiles(groups, local);
}
