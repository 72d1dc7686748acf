// A warpgroup's share of the fused product's tiles: 64 rows of each.
#pragma once
#include "scout.cuh"
#include "wgmma.cuh"

// So many steps' products are in flight. Those of a small tile are over before the next can be issued.
constexpr int LAG = !DEFER && CLUSTER == 1 && WARPGROUPS * COLUMNS <= 128 ? 3 : 1;
constexpr bool REFILLS = DEFER || CLUSTER > 1 || STEPS > STAGES;

struct Multiplier {
  Ring<STAGES> ring;
  Ring<1> scouted;
  u64 first_a, first_w;
  // The lane's first row in a tile.
  u32 first;
  float factor[2] = {};
  u32 place[2] = {NONE, NONE};

  DEVICE Multiplier(u32 stages, Ring<STAGES> ring, Ring<1> scouted, u32 warp)
      : ring(ring), scouted(scouted), first_a(operand(stages + warp / 4 * 64 * ROW_BYTES)), first_w(operand(stages + A_BYTES)),
        first(16 * warp + threadIdx.x % 32 / 4) {}

  // Tells whether the scale of any of the warpgroup's rows changes along K.
  DEVICE bool take_factors() {
    scouted.await_full();
    UNROLL for (int r = 0; r < 2; ++r) {
      factor[r] = SCALED ? fabsf(factors[first + 8 * r]) : 1.f;
      if (GROUPED) place[r] = LOADED == ROWS || first + 8 * r < LOADED ? places[first + 8 * r] : NONE;
    }
    auto bits = [&](u32 r) { return __float_as_int(factors[(first / 64 * 64 + r + threadIdx.x % 32) % LOADED]); };
    bool changes = SPANS > 1 && __any_sync(WARP, (bits(0) | bits(32)) < 0);
    if (DEFER) scouted.free().arrive_if(true), scouted.advance();
    return changes;
  }

  DEVICE void release(bool due) const {
    Barrier free = ring.behind(LAG).free();
    u32 lane = threadIdx.x % 32;
    CLUSTER > 1 ? free.arrive_if(due && lane < CLUSTER, lane % CLUSTER) : free.arrive_if(due && lane == 0);
  }

  // Starts a step's four products. `before(i)` comes before each, and must begin the first.
  template <int kSums, class F>
  DEVICE void run(float (&sums)[kSums], int step, bool add, F before) {
    u32 slot = ring.slot * (STAGE_BYTES / 16);
    ring.await_full();
    if (GATHER) show_copies_to_products();
    repeat<4>([&](auto i) INLINE { before(i), multiply(sums, onward(first_a, slot + 2 * i), onward(first_w, slot + 2 * i), add || i); });
    commit_products();
    if (REFILLS) await_products<LAG>(), release(step >= LAG);
  }

  // All steps of a tile whose scales stay. Each of the first kSpread is followed by `between(step)`.
  template <int kSpread, int kSums, class F>
  DEVICE void steady(float (&sums)[kSums], F between) {
    auto begin = [](int i) { if (i == 0) begin_products(); };
    repeat<kSpread>([&](auto step) INLINE {
      run(sums, step, step > 0, begin);
      // This passes at once. Being a loop, it keeps the compiler from moving what follows up between
      // the products, where its loads would hold the tensor cores up.
      ring.await_full();
      ring.advance();
      between(step);
    });
    _Pragma("unroll 1") for (int step = kSpread; step < STEPS; ++step, ring.advance()) run(sums, step, true, begin);
  }

  // All steps of a tile whose scales change: the sums are brought to each new scale.
  DEVICE void rescaling(float (&sums)[COLUMNS / 2], const Arguments& g, Tile tile) {
    constexpr int SPAN = greater(FP8_SPAN, 32) / 32, EVERY = lesser(SPAN & -SPAN, 4);
    u32 from[2], span = 1;
    float now[2], next[2];
    UNROLL for (int r = 0; r < 2; ++r) {
      from[r] = source_row(g, tile, first + 8 * r, place[r]);
      now[r] = __ldcg(&g.a.scale(0, from[r])), next[r] = __ldcg(&g.a.scale(1, from[r]));
    }
    _Pragma("unroll 1") for (int step = 0; step < STEPS; ++step, ring.advance())
      run(sums, step, true, [&](int i) INLINE {
        if (i % EVERY) return;
        if (i) commit_products();
        if (4 * step + i == span * SPAN) {
          float ratio[2] = {now[0] * reciprocal(next[0]), now[1] * reciprocal(next[1])};
          bool differ[2] = {now[0] != next[0], now[1] != next[1]};
          ++span;
          UNROLL for (int r = 0; r < 2; ++r) now[r] = next[r], next[r] = __ldcg(&g.a.scale(min(span, SPANS - 1), from[r]));
          if (__any_sync(WARP, differ[0] || differ[1])) {
            await_products<0>();
            pin(sums);
            // A row whose scale stays must not depend on whether its neighbours' do.
            UNROLL for (int s = 0; s < COLUMNS / 2; ++s) sums[s] *= differ[s / 2 % 2] ? ratio[s / 2 % 2] : 1.f;
            pin(sums);
          }
        }
        begin_products();
      });
  }

  template <int kSums>
  DEVICE void end(float (&sums)[kSums]) {
    if (SPANS <= 1) take_factors();
    await_products<0>();
    pin(sums);
    if (DEFER || CLUSTER > 1) release(true);
  }

  // Scales the sums and packs them into `out`. Columns that have none are zeros.
  template <int kSums>
  DEVICE void pack_into(Finished& out, const float (&sums)[kSums], const Arguments& g, Tile tile) const {
    UNROLL for (int block = 0; block < COLUMNS / 8; ++block) {
      u32 column = tile.column * COLUMNS + block / 4 * 32 + threadIdx.x % 4 * 8 + block % 4 * 2;
      u32 bias = BIAS && column < WIDTH ? g.bias[column / 2] : 0;
      UNROLL for (int r = 0; r < 2; ++r) {
        int s = (4 * block + 2 * r) % kSums;
        float x = sums[s] * factor[r], y = sums[s + 1] * factor[r];
        out.held[r][block] = 4 * block >= kSums ? 0 : BIAS ? pack(x + low(bias), y + high(bias)) : pack(x, y);
      }
    }
    out.places[0] = place[0], out.places[1] = place[1];
  }
};
