// out = epilogue(norm(a) · wᵀ + bias), with TMA and wgmma, in bf16 or FP8. The norm's gain is folded into w, and its
// row scale is applied to the sums. Warps specialise:
//
//   producer.cuh     one thread, or two warps that gather, fill a ring of stages in shared memory
//   row_factors.cuh  two warps work out each row's scale, a tile ahead
//   mainloop.cuh     each of WARPGROUPS multiplies 64 rows by COLUMNS
//   epilogue_*.cuh   the same warpgroups then finish the tile and store it
//
// The variants are types: `Grouping`, `Schedule` and `Epilogue`.
//
// At a tile's end a persistent block only scales its sums and packs them to bf16. The epilogue runs in pieces between
// the next tile's wgmmas, so the tensor cores do not wait for it and its writes do not come in bursts.
//
// In large batches the card runs at its power limit. Closing an idle gap then gains less than the gap's length, and
// saving memory traffic is what pays.
#include "gemm/mainloop.cuh"
#include "gemm/producer.cuh"
#if PREFIX
#include "gemm/epilogue_attention.cuh"
#else
#include "gemm/epilogue_store.cuh"
#endif

// The stages, the rows that wgmma reads past the last one, and then the barriers.
constexpr int TILE_BYTES = STAGES * STAGE_BYTES + (ROWS - LOADED) * ROW_BYTES;
constexpr int SHARED_BYTES = TILE_BYTES + Ring<STAGES>::BYTES + Ring<1>::BYTES;

// The epilogue's pieces are spread over this many of the next tile's k-blocks.
constexpr int SPREAD = lesser(K_BLOCKS, FP8_SPAN ? 12 : 18);
// A block with a single tile runs its epilogue once, from a cold instruction cache. So during the mainloop a spare warp
// runs the epilogue on no rows, which gains about 4% at batch 1. That warp needs as many registers as the others.
constexpr bool WARM_ICACHE =
    !PERSISTENT && !Grouping::GATHERS && (WARPGROUPS == 1 || !PREFIX && COLUMNS <= (GATED ? 192 : 128));
// Such a block also starts the epilogue's loads before its mainloop, if they fit the registers.
constexpr bool FETCH_EARLY = COLUMNS / 2 + Epilogue::FETCHED_WORDS <= (WARM_ICACHE && WARPGROUPS > 1 ? 128 : 192);
constexpr int SPARE_WARP = 4 * WARPGROUPS + 2;
constexpr int PRODUCER_REGISTERS = Grouping::GATHERS ? 56 : 40;

// A piece's loads start up to three k-blocks before it runs, as far as they fit the registers that are left beside
// this tile's sums, the packed tile and the addresses.
constexpr int lead(int k_blocks) {
  int words = k_blocks * ceil_div(PIECES, greater(SPREAD - k_blocks, 1)) * Epilogue::PIECE_WORDS;
  return k_blocks == 0 || k_blocks < SPREAD && (k_blocks == 1 || words <= 206 - 3 * COLUMNS / 4) ? k_blocks
                                                                                                 : lead(k_blocks - 1);
}
constexpr int LEAD = Epilogue::PIECE_WORDS ? lead(3) : 0;

// Runs the pieces that follow the issue of one k-block's wgmmas.
template <int kBlock>
DEVICE void advance(Epilogue& epilogue, const Arguments& g, Constant<kBlock>) {
  constexpr auto first = [](int k_block) {
    return lesser(PIECES, ceil_div(greater(k_block, 0) * PIECES, SPREAD - LEAD));
  };
  if (!LEAD) repeat<first(kBlock + 1), first(kBlock)>([&](auto piece) { epilogue.fetch(g, piece); });
  repeat<first(kBlock + 1 - LEAD), first(kBlock - LEAD)>([&](auto piece) { epilogue.finish(g, piece); });
  if (LEAD) repeat<first(kBlock + 1), first(kBlock)>([&](auto piece) { epilogue.fetch(g, piece); });
}

DEVICE void fetch(Epilogue& epilogue, const Arguments& g) {
  repeat<PIECES>([&](auto piece) { epilogue.fetch(g, piece); });
}
DEVICE void finish(Epilogue& epilogue, const Arguments& g) {
  repeat<PIECES>([&](auto piece) { epilogue.finish(g, piece); });
}

DEVICE void run_single_tile(const Arguments& g, Mainloop mainloop, bool warming) {
  each_tile(g, [&](Tile tile) {
    Epilogue epilogue;
    epilogue.row = warming ? NONE - 8 : tile.row * ROWS + mainloop.first;
    epilogue.tile = tile.column;
    float sums[COLUMNS / 2] = {};
    fence_registers(sums);
    if (!warming) await_operands();
    if (FETCH_EARLY) fetch(epilogue, g);
    if (!warming) {
      // Sums that were still in flight where the branches meet would make the compiler serialise all wgmmas.
      if (SPANS > 1 && mainloop.take_factors()) {
        mainloop.rescaling(sums, g, tile);
        wgmma_wait<0>();
        fence_registers(sums);
      } else {
        mainloop.steady<0>(sums, [](auto) {}), wgmma_wait<0>();
        fence_registers(sums);
      }
      mainloop.end(sums);
    }
    mainloop.pack_into(epilogue, sums, g, tile);
    if (!FETCH_EARLY) fetch(epilogue, g);
    finish(epilogue, g);
  });
}

// Few tiles need rescaling, so they have a loop of their own: in the usual loop, each jump over that code would miss
// the instruction cache. That loop runs no pieces, so the tile before is finished first.
DEVICE void run_persistent(const Arguments& g, Mainloop mainloop) {
  await_operands();
  Epilogue epilogue;
  for (Schedule schedule(g);; schedule.advance()) {
    bool ended = schedule.ended();
    bool changes = !ended && SPANS > 1 && mainloop.take_factors();
    Tile tile = schedule.tile(g);
    auto steady = [&](auto width) INLINE {
      float sums[width / 2];
      mainloop.steady<SPREAD>(sums, [&](auto k_block) INLINE { advance(epilogue, g, k_block); });
      mainloop.end(sums);
      mainloop.pack_into(epilogue, sums, g, tile);
    };
    if (!ended && !changes) {
      // A row's last tile is multiplied at half the width, if the rest lies outside the result.
      if (!NARROW || __shfl_sync(WARP, tile.column, 0) != COLUMN_TILES - 1)
        steady(Constant<COLUMNS>{});
      else
        steady(Constant<NARROW ? NARROW : COLUMNS>{});
    } else {
      fetch(epilogue, g);
      finish(epilogue, g);
      if (ended) return;
      float sums[COLUMNS / 2] = {};
      fence_registers(sums);
      mainloop.rescaling(sums, g, tile);
      mainloop.end(sums);
      mainloop.pack_into(epilogue, sums, g, tile);
    }
    epilogue.row = tile.row * ROWS + mainloop.first;
    epilogue.tile = tile.column;
  }
}

extern "C" __global__ void __launch_bounds__(128 * (WARPGROUPS + 1), 1)
    gemm(const __grid_constant__ TensorMap a, const __grid_constant__ TensorMap w,
         const __grid_constant__ Arguments g) {
  // A block whose one tile has no live row only keeps its place in the chain of kernels.
  bool idle = !PERSISTENT && !Grouping::BY_EXPERT && blockIdx.x / CLUSTER >= Grouping::row_tiles(g);
  bool is_last = blockIdx.x == gridDim.x - 1 && blockIdx.y == gridDim.y - 1;
  u32 stages = aligned_shared();
  u32 warp = warp_index();
  Ring<STAGES> ring{stages + TILE_BYTES};
  Ring<1> factors_ring{ring.barriers + Ring<STAGES>::BYTES};
  if (warp == 3 && elected()) {
    prefetch_map(a);
    prefetch_map(w);
  }
  if (warp == 0 && elected()) ring.init(4 * WARPGROUPS * CLUSTER, 1 + 64 * Grouping::GATHERS);
  if (warp == 1 && elected()) factors_ring.init(128 * WARPGROUPS, 64);
  if (CLUSTER > 1)
    sync_cluster();
  else
    __syncthreads();
  if (PREFETCH_BLOCKS && warp == 2 && elected()) prefetch_expert_weights(w, g);
  // `BesideExperts` follows this kernel and waits for nothing, so it must not start until its own inputs are written.
  if (Grouping::GATHERS) await_inputs();
  launch_dependents();
  // No kernel may end before the one before it has: the next waits only for this one.
  if (idle && is_last) await_inputs();
  if (idle) return;
  if (warp >= 4 * WARPGROUPS && !(WARM_ICACHE && warp == SPARE_WARP)) {
    if (!WARM_ICACHE) give_registers<WARPGROUPS, PRODUCER_REGISTERS>();
    u32 role = warp % 4;
    if (role < 2) write_row_factors<Epilogue>(g, factors_ring, role);
    if (Grouping::GATHERS && role >= 2) gather_tiles(w, g, stages, ring, role - 2);
    if (!Grouping::GATHERS && role == 3 && elected()) load_tiles(a, w, g, stages, ring);
    if (!Grouping::DEPENDENT && is_last) await_inputs();
  } else {
    if (!WARM_ICACHE) take_registers<WARPGROUPS, PRODUCER_REGISTERS>();
    Mainloop mainloop(stages, ring, factors_ring, warp);
    if constexpr (PERSISTENT)
      run_persistent(g, mainloop);
    else
      run_single_tile(g, mainloop, WARM_ICACHE && warp == SPARE_WARP);
  }
}
