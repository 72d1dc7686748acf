// Selection, stage two: a block ranks one request's candidates and compacts the survivors.
//
// The chunks' peaks are candidates themselves, so they give a lower bound on the last survivor's
// key, and few chunks reach it: only those are read again. Candidates that reach it go into a pool,
// which is cut back to the best SURVIVORS whenever it fills. So the result is that of a full sort even
// when the bound prunes nothing.
//
// A request that scores given SIDs names its survivors, and nothing is ranked.
#include "layout.cuh"
#include "select/limits.cuh"
#include "select/live_rows.cuh"

// Peaks are read four at a time, as quads.
constexpr int QUADS_EACH = ceil_div(SURVIVORS, 2 * THREADS);
constexpr int QUADS = ROWS * CHUNKS / 4;
// A unit is eight candidates of one chunk. A thread reads AT_ONCE of them before it looks at any.
constexpr int UNITS = ceil_div(ceil_div(SLOTS, (RUN * CHUNKS)) * RUN, 8);
constexpr int AT_ONCE = DENSE && !SAMPLE ? 4 : 1;

constexpr int SHARED_BYTES = sizeof(u64) * POOL + (GLOBAL_TALLIES ? 0 : TALLIES_BYTES);

// The chunks that may hold a survivor.
constexpr int LIST = 6144;
__shared__ u32 listed, list[LIST];

struct Merge {
  const Candidates& c;
  u32 first_row;
  const uint4* peaks;
  // No entry below this can survive.
  u64 bound = LOWEST_ENTRY;

  DEVICE u64 floor(u32 row) const { return LIMITED ? max(bound, tallies(c).floors[row]) : bound; }

  DEVICE u64 candidate(u32 row, u32 slot) const {
    Row of = c.rows[first_row + row];
    return entry_of(c.key(first_row + row, of, c.merit(first_row + row, of, slot)), row, slot);
  }

  DEVICE u64 peak(u32 row, u32 chunk) const {
    return u64(c.peaks[u64(first_row + row) * CHUNKS + chunk]) << 32 | u32(entry_of(0.f, row, chunk));
  }

  // Leaves the survivors so far in the pool, best first, and returns how many they are.
  DEVICE u32 cut() {
    __syncthreads();
    u32 count = min(limit(c, first_row, min(pooled, u32(POOL))), u32(SURVIVORS));
    if (count == SURVIVORS) bound = max(bound, pool[SURVIVORS - 1]);
    if (threadIdx.x == 0) pooled = count;
    __syncthreads();
    return count;
  }

  // Pools `entry(row, slot)` for each bit of `waiting`, of which `locate` gives the row and slot.
  template <class P, class E>
  DEVICE void push(u32 waiting, P locate, E entry) {
    for (;;) {
      for (; waiting; waiting &= waiting - 1) {
        uint2 which = locate(__ffs(waiting) - 1);
        u64 own = entry(which.x, which.y);
        if (own < floor(which.x)) continue;
        u32 at = atomicAdd(&pooled, 1);
        if (at >= POOL) break;
        pool[at] = own;
      }
      if (!__syncthreads_or(waiting)) return;
      u32 count = cut();
      // The next cut ranks siblings anew.
      for (u32 at = threadIdx.x; SIBLING_PENALTY && at < count; at += THREADS)
        pool[at] = entry(row_of(pool[at]), slot_of(pool[at]));
    }
  }

  // Finds the bound without limits. Each thread keeps the highest of some peaks, and the bound is a key that SURVIVORS
  // of those reach.
  DEVICE void bound_by_counting() {
    u32 best[4 * QUADS_EACH] = {};
    // Each pass starts one thread further on, so that the peaks of beams with few children spread over all threads.
#pragma unroll 8
    for (u32 pass = 0; pass < ceil_div(QUADS, QUADS_EACH * THREADS); ++pass) {
      UNROLL
      for (int d = 0; d < QUADS_EACH; ++d) {
        u32 at = (pass * QUADS_EACH + d) * THREADS + (threadIdx.x + pass) % THREADS;
        u32* mine = best + 4 * d;
        uint4 quad = at < QUADS ? peaks[at] : uint4{};
        mine[0] = max(mine[0], quad.x);
        mine[1] = max(mine[1], quad.y);
        mine[2] = max(mine[2], quad.z);
        mine[3] = max(mine[3], quad.w);
      }
    }
    u64 entries[4 * QUADS_EACH];
    UNROLL
    for (int i = 0; i < 4 * QUADS_EACH; ++i) entries[i] = best[i] ? u64(best[i]) << 32 | NONE : 0;
    Buckets<4 * QUADS_EACH> buckets(entries);
    u32 least = NONE;
    UNROLL
    for (int i = 0; i < 4 * QUADS_EACH; ++i)
      if (best[i] && starts[buckets.of(entries[i])] < SURVIVORS) least = min(least, best[i]);
    least = __reduce_min_sync(WARP, least);
    if (threadIdx.x % 32 == 0) warp_values[0][threadIdx.x / 32] = least;
    __syncthreads();
    least = __reduce_min_sync(WARP, warp_values[0][threadIdx.x % 32]);
    if (starts[THREADS] >= SURVIVORS) bound = u64(least) << 32;
  }

  // Finds the bound with limits. The peaks go through the whole selection, and only its bound and floors are kept.
  DEVICE void bound_by_selecting() {
    for (u32 row = threadIdx.x; row < ROWS; row += THREADS) tallies(c).floors[row] = 0;
    __syncthreads();
    for (u32 at = threadIdx.x; at - threadIdx.x < QUADS; at += THREADS) {
      push(
          reaching(at), [&](u32 i) { return uint2{4 * at / CHUNKS, 4 * at % CHUNKS + i}; },
          [&](u32 row, u32 chunk) { return peak(row, chunk); });
    }
    cut();
    // A peak's entry names its chunk and not its slot, so it decides no tie.
    bound = bound >> 32 << 32;
    for (u32 row = threadIdx.x; row < ROWS; row += THREADS) tallies(c).floors[row] &= ~u64(NONE);
    if (threadIdx.x == 0) pooled = 0;
    __syncthreads();
  }

  // A bit for each of four chunks that may hold a survivor.
  DEVICE u32 reaching(u32 at) const {
    if (at >= QUADS) return 0;
    uint4 quad = peaks[at];
    u32 least = floor(4 * at / CHUNKS) >> 32;
    return (quad.x >= least) | (quad.y >= least) << 1 | (quad.z >= least) << 2 | (quad.w >= least) << 3;
  }

  // Offers the listed chunks' candidates to the pool.
  DEVICE void offer(u32 chunks) {
    auto locate = [&](u32 unit, u32 i) {
      u32 nth = unit % UNITS * 8 + i;
      u32 chunk = list[unit / UNITS];
      return uint2{chunk / CHUNKS, (nth / RUN * CHUNKS + chunk % CHUNKS) * RUN + nth % RUN};
    };
    for (u32 first = threadIdx.x; first - threadIdx.x < chunks * UNITS; first += AT_ONCE * THREADS) {
      u32 waiting = 0;
      UNROLL
      for (int u = 0; u < AT_ONCE; ++u) {
        u32 unit = min(first + u * THREADS, chunks * UNITS - 1);
        u32 row = first_row + locate(unit, 0).x;
        u32 reached = 0;
        Row of = c.rows[row];
        float least = key_of(floor(row - first_row));
        auto test = [&](int i, float merit) { reached |= (c.key(row, of, merit) >= least) << i; };
        if (DENSE) c.each_merit(row, of, locate(unit, 0).y, test);
        c.with_may_hide(row, [&](auto may_hide) INLINE {
          UNROLL
          for (int i = 0; !DENSE && i < 8; ++i) test(i, c.merit<may_hide>(row, of, locate(unit, i).y));
        });
        if (unit == first + u * THREADS) waiting |= reached << 8 * u;
      }
      push(
          waiting, [&](u32 bit) { return locate(first + bit / 8 * THREADS, bit % 8); },
          [&](u32 row, u32 slot) { return candidate(row, slot); });
    }
  }

  // If the list cannot hold all chunks that reach the bound, they are taken a listful at a time.
  DEVICE void offer_all() {
    for (u32 first = 0, window = QUADS; first < QUADS;) {
#pragma unroll 8
      for (u32 at = first + threadIdx.x; at < min(first + window, QUADS); at += THREADS) {
        if (u32 reached = reaching(at)) {
          UNROLL
          for (int i = 0; i < 4; ++i) {
            if (reached >> i & 1) {
              if (u32 next = atomicAdd(&listed, 1); next < LIST) list[next] = 4 * at + i;
            }
          }
        }
      }
      __syncthreads();
      u32 chunks = listed;
      __syncthreads();
      if (threadIdx.x == 0) listed = 0;
      if (chunks <= LIST) {
        offer(chunks);
        first += window;
      } else {
        window = LIST / 4;
      }
      __syncthreads();
    }
  }
};

// Leaves a request's survivors in the pool, best first, and returns how many they are.
DEVICE u32 select(const Candidates& c, u32 first_row) {
  Merge search{c, first_row, reinterpret_cast<const uint4*>(c.peaks + u64(first_row) * CHUNKS)};
  if (LIMITED)
    search.bound_by_selecting();
  else
    search.bound_by_counting();
  search.offer_all();
  u32 count = min(search.cut(), c.rules(first_row).beam);
  return PRUNE ? prune(c.parts, count) : count;
}

// The entry of a given survivor, or zero if there is no such candidate.
DEVICE u64 given_entry(const Candidates& c, u32 first_row, Backpointer given) {
  bool exists = given.parent < ROWS && c.real(first_row + given.parent, KEY) > -INF &&
                given.slot < max(c.beam(first_row + given.parent)[CHILDREN], 1u);
  return exists ? entry_of(0.f, given.parent, given.slot) : 0;
}

// `kept_before` is where this step's backpointers start among a request's.
extern "C" __global__ void __launch_bounds__(THREADS, 1)
    merge(const __grid_constant__ Candidates c, const __grid_constant__ Packing p, u32* survivors, u32 kept_before) {
  if (threadIdx.x == 0) pooled = listed = 0;
  await_inputs();
  u32 first_row = blockIdx.x * ROWS;
  const Rules& rules = c.rules(first_row);
  u32 count = rules.given ? 0 : select(c, first_row);
  u32* out = survivors + u64(blockIdx.x) * (LAST ? p.output_words : SURVIVORS * SURVIVOR_WORDS);
  Held held[HELD] = {};
  UNROLL
  for (int i = 0; i < HELD; ++i) {
    u32 rank = i * THREADS + threadIdx.x;
    if (rank >= SURVIVORS) break;
    u64 entry = rank < count ? pool[rank] : 0;
    if (rules.given) entry = given_entry(c, first_row, rules.backpointers[kept_before + rank]);
    u32 row = entry ? row_of(entry) : 0;
    u32 slot = entry ? slot_of(entry) : 0;
    if (rules.backpointers)
      rules.backpointers[kept_before + rank] = {entry ? row : NONE, slot,
                                                entry ? c.logprob(first_row + row, slot) : 0.f};
    float key = entry && (LAST || key_of(entry) >= rules.floor) ? key_of(entry) : -INF;
    Survivor survivor = write_survivor(c, p.firsts[0], first_row + row, slot, key, out, rank);
    held[i] = {key, first_row + row, survivor.token, !LAST && key > -INF && p.needs_row(survivor)};
  }
  if (LAST)
    report_floor(p, rules.top_k, count);
  else
    pack_rows(c, p, held, out);
}
