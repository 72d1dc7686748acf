// out = activation(norm(a) · wᵀ + bias) + residual, with TMA and wgmma, in bf16 or FP8.
//
// Blocks are persistent. One thread feeds tiles; each of WARPGROUPS multiplies 64 rows by COLUMNS.
// At a tile's end the accumulators are only scaled and packed to bf16. The rest (gate, residual,
// sums of squares for the next norm, the FP8 copy, the stores) is done in pieces between the next
// tile's products, so the tensor cores do not wait for it and its writes do not come in bursts.
//
// The norm's gain is part of w, and its row scale is applied to the result.
#include "feed.cuh"
#include "multiply.cuh"
#if PREFIX
#include "attended.cuh"
#else
#include "stored.cuh"
#endif

// The last tile's pieces are spread over so many steps.
constexpr int SPREAD = lesser(STEPS, FP8_SPAN ? 12 : 18);
// A block that has only one tile does not DEFER them: short code starts faster. That code runs once,
// from a cold cache, so a spare warp REHEARSES the end of it, on no rows, during the products. That
// warp needs as many registers as the others have.
constexpr bool REHEARSES = !DEFER && !GATHER && (WARPGROUPS == 1 || !PREFIX && COLUMNS <= (GATED ? 192 : 128));
// Such a block fetches what its result reads before its products, if that fits the registers.
constexpr bool AHEAD = COLUMNS / 2 + Result::FETCHED_WORDS <= (REHEARSES && WARPGROUPS > 1 ? 128 : 192);
constexpr int SPARE_WARP = 4 * WARPGROUPS + 2, KEPT_REGISTERS = GATHER ? 56 : 40;

// What a piece reads is fetched up to three steps before it, as far as it fits the registers that
// this tile's sums, the last one's and the addresses leave.
constexpr int lead(int steps) {
  int words = steps * ceil_div(PIECES, greater(SPREAD - steps, 1)) * Result::PIECE_WORDS;
  return steps == 0 || steps < SPREAD && (steps == 1 || words <= 206 - 3 * COLUMNS / 4) ? steps : lead(steps - 1);
}
constexpr int LEAD = Result::PIECE_WORDS ? lead(3) : 0;

// The pieces that go after the products of a step have started.
template <int kStep>
DEVICE void advance(Result& result, const Arguments& g, Constant<kStep>) {
  constexpr auto first = [](int step) { return lesser(PIECES, ceil_div(greater(step, 0) * PIECES, SPREAD - LEAD)); };
  if (!LEAD) repeat<first(kStep + 1), first(kStep)>([&](auto piece) { result.fetch(g, piece); });
  repeat<first(kStep + 1 - LEAD), first(kStep - LEAD)>([&](auto piece) { result.finish(g, piece); });
  if (LEAD) repeat<first(kStep + 1), first(kStep)>([&](auto piece) { result.fetch(g, piece); });
}

DEVICE void fetch(Result& result, const Arguments& g) { repeat<PIECES>([&](auto piece) { result.fetch(g, piece); }); }
DEVICE void finish(Result& result, const Arguments& g) { repeat<PIECES>([&](auto piece) { result.finish(g, piece); }); }

DEVICE void one_tile(const Arguments& g, Multiplier m, bool rehearsal) {
  each_tile(g, [&](Tile tile) {
    Result result;
    result.row = rehearsal ? NONE - 8 : tile.row * ROWS + m.first, result.tile = tile.column;
    float sums[COLUMNS / 2] = {};
    pin(sums);
    if (!rehearsal) await_operands();
    if (AHEAD) fetch(result, g);
    if (!rehearsal) {
      // Sums that were still in flight where the two ways meet would make the compiler serialise them.
      if (SPANS > 1 && m.take_factors()) m.rescaling(sums, g, tile), await_products<0>(), pin(sums);
      else m.steady<0>(sums, [](auto) {}), await_products<0>(), pin(sums);
      m.end(sums);
    }
    m.pack_into(result, sums, g, tile);
    if (!AHEAD) fetch(result, g);
    finish(result, g);
  });
}

// Few tiles' scales change. Their code is kept apart from the others', where each jump over it would
// miss the instruction cache, and so they start with no pieces left.
DEVICE void many_tiles(const Arguments& g, Multiplier m) {
  await_operands();
  Result result;
  for (Walk walk(g);; walk.advance()) {
    bool ended = walk.ended(), changes = !ended && SPANS > 1 && m.take_factors();
    Tile tile = walk.tile(g);
    auto steady = [&](auto width) INLINE {
      float sums[width / 2];
      m.steady<SPREAD>(sums, [&](auto step) INLINE { advance(result, g, step); });
      m.end(sums), m.pack_into(result, sums, g, tile);
    };
    if (!ended && !changes) {
      // The tensor cores are spared the half of a last tile that lies outside the result.
      if (!NARROW || __shfl_sync(WARP, tile.column, 0) != COLUMN_TILES - 1) steady(Constant<COLUMNS>{});
      else steady(Constant<NARROW ? NARROW : COLUMNS>{});
    } else {
      fetch(result, g), finish(result, g);
      if (ended) return;
      float sums[COLUMNS / 2] = {};
      pin(sums);
      m.rescaling(sums, g, tile), m.end(sums), m.pack_into(result, sums, g, tile);
    }
    result.row = tile.row * ROWS + m.first, result.tile = tile.column;
  }
}

extern "C" __global__ void __launch_bounds__(128 * (WARPGROUPS + 1), 1)
fused(const __grid_constant__ TensorMap a, const __grid_constant__ TensorMap w, const __grid_constant__ Arguments g) {
  u32 stages = aligned_shared(), warp = warp_index();
  Ring<STAGES> ring{stages + STAGES * STAGE_BYTES + (ROWS - LOADED) * ROW_BYTES};
  Ring<1> scouted{ring.barriers + Ring<STAGES>::BYTES};
  if (warp == 3 && elected()) prefetch(a), prefetch(w);
  if (warp == 0 && elected()) ring.init(4 * WARPGROUPS * CLUSTER, 1 + 64 * GATHER);
  if (warp == 1 && elected()) scouted.init(128 * WARPGROUPS, 64);
  CLUSTER > 1 ? sync_cluster() : __syncthreads();
  if (FORESEEN && warp == 2 && elected()) foresee(w, g);
  // The kernels after one that gathers may so take all that came before it as finished.
  if (GATHER) await_inputs();
  let_next_start();
  if (warp >= 4 * WARPGROUPS && !(REHEARSES && warp == SPARE_WARP)) {
    if (!REHEARSES) give_registers<WARPGROUPS, KEPT_REGISTERS>();
    u32 role = warp % 4;
    if (role < 2) scout<Result>(g, scouted, role);
    if (GATHER && role >= 2) gather(w, g, stages, ring, role - 2);
    if (!GATHER && role == 3 && elected()) feed(a, w, g, stages, ring);
    // No kernel may end before the one before it has: the next waits only for this one.
    if (BESIDE && blockIdx.x == gridDim.x - 1 && blockIdx.y == gridDim.y - 1) await_inputs();
  } else {
    if (!REHEARSES) take_registers<WARPGROUPS, KEPT_REGISTERS>();
    Multiplier multiplier(stages, ring, scouted, warp);
    if constexpr (DEFER) many_tiles(g, multiplier);
    else one_tile(g, multiplier, REHEARSES && warp == SPARE_WARP);
  }
}
