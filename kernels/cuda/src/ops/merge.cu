// Selection, stage two: a block ranks one request's candidates and compacts the survivors.
//
// The chunks' peaks are candidates themselves, so they give a lower bound on the last survivor's
// key, and few chunks reach it: only those are read again. Candidates that reach it go into a pool,
// which is cut back to the best KEPT whenever it fills. So the result is that of a full sort even
// when the bound prunes nothing.
#include "limits.cuh"
#include "survivor.cuh"

constexpr int DEALT = ceil_div(KEPT, 2 * THREADS), QUADS = ROWS * CHUNKS / 4;
// A unit is eight candidates of one chunk. A thread reads AT_ONCE of them before it looks at any.
constexpr int UNITS = ceil_div(ceil_div(SLOTS, RUN * CHUNKS) * RUN, 8), AT_ONCE = DENSE && !SAMPLE ? 4 : 1;

constexpr int LIST = 6144;
__shared__ u32 listed, list[LIST];

struct Merge {
  const Candidates& c;
  u32 first_row;
  const uint4* peaks;
  // No entry below this can survive.
  u64 bound = LOWEST_ENTRY;

  DEVICE u64 floor(u32 row) const { return LIMITED ? max(bound, tallies().floors[row]) : bound; }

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
    u32 count = min(limit(c, first_row, min(pooled, u32(POOL))), u32(KEPT));
    if (count == KEPT) bound = max(bound, pool[KEPT - 1]);
    if (threadIdx.x == 0) pooled = count;
    __syncthreads();
    return count;
  }

  // Pools `entry(row, slot)` for each bit of `waiting`, of which `place` gives the row and slot.
  template <class P, class E>
  DEVICE void push(u32 waiting, P place, E entry) {
    for (;;) {
      for (; waiting; waiting &= waiting - 1) {
        uint2 which = place(__ffs(waiting) - 1);
        u64 own = entry(which.x, which.y);
        if (own < floor(which.x)) continue;
        u32 at = atomicAdd(&pooled, 1);
        if (at >= POOL) break;
        pool[at] = own;
      }
      if (!__syncthreads_or(waiting)) return;
      u32 count = cut();
      // The next cut ranks siblings anew.
      for (u32 at = threadIdx.x; SIBLINGS && at < count; at += THREADS) pool[at] = entry(row_of(pool[at]), slot_of(pool[at]));
    }
  }

  // Without limits: the peaks are dealt into groups, and KEPT of the groups' peaks reach the bound.
  DEVICE void bound_by_counting() {
    u32 best[4 * DEALT] = {};
    // Each deal starts one thread further, so that beams with few children do not all meet in a few.
#pragma unroll 8
    for (u32 deal = 0; deal < ceil_div(QUADS, DEALT * THREADS); ++deal)
      UNROLL for (int d = 0; d < DEALT; ++d) {
        u32 at = (deal * DEALT + d) * THREADS + (threadIdx.x + deal) % THREADS, *mine = best + 4 * d;
        uint4 quad = at < QUADS ? peaks[at] : uint4{};
        mine[0] = max(mine[0], quad.x), mine[1] = max(mine[1], quad.y), mine[2] = max(mine[2], quad.z), mine[3] = max(mine[3], quad.w);
      }
    u64 entries[4 * DEALT];
    UNROLL for (int i = 0; i < 4 * DEALT; ++i) entries[i] = best[i] ? u64(best[i]) << 32 | NONE : 0;
    Buckets<4 * DEALT> buckets(entries);
    u32 least = NONE;
    UNROLL for (int i = 0; i < 4 * DEALT; ++i)
      if (best[i] && starts[buckets.of(entries[i])] < KEPT) least = min(least, best[i]);
    least = __reduce_min_sync(WARP, least);
    if (threadIdx.x % 32 == 0) warp_values[0][threadIdx.x / 32] = least;
    __syncthreads();
    least = __reduce_min_sync(WARP, warp_values[0][threadIdx.x % 32]);
    if (starts[THREADS] >= KEPT) bound = u64(least) << 32;
  }

  // With limits: the peaks go through the whole selection, and only its bound and floors are kept.
  DEVICE void bound_by_selecting() {
    for (u32 row = threadIdx.x; row < ROWS; row += THREADS) tallies().floors[row] = 0;
    __syncthreads();
    for (u32 at = threadIdx.x; at - threadIdx.x < QUADS; at += THREADS)
      push(reaching(at), [&](u32 i) { return uint2{4 * at / CHUNKS, 4 * at % CHUNKS + i}; }, [&](u32 row, u32 chunk) { return peak(row, chunk); });
    cut();
    // A peak's entry names its chunk and not its slot, so it decides no tie.
    bound = bound >> 32 << 32;
    for (u32 row = threadIdx.x; row < ROWS; row += THREADS) tallies().floors[row] &= ~u64(NONE);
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
    auto place = [&](u32 unit, u32 i) {
      u32 nth = unit % UNITS * 8 + i, chunk = list[unit / UNITS];
      return uint2{chunk / CHUNKS, (nth / RUN * CHUNKS + chunk % CHUNKS) * RUN + nth % RUN};
    };
    for (u32 first = threadIdx.x; first - threadIdx.x < chunks * UNITS; first += AT_ONCE * THREADS) {
      u32 waiting = 0;
      UNROLL for (int u = 0; u < AT_ONCE; ++u) {
        u32 unit = min(first + u * THREADS, chunks * UNITS - 1), row = first_row + place(unit, 0).x, reached = 0;
        Row of = c.rows[row];
        float least = key_of(floor(row - first_row));
        auto test = [&](int i, float merit) { reached |= (c.key(row, of, merit) >= least) << i; };
        if (DENSE) c.each_merit(row, of, place(unit, 0).y, test);
        UNROLL for (int i = 0; !DENSE && i < 8; ++i) test(i, c.merit(row, of, place(unit, i).y));
        if (unit == first + u * THREADS) waiting |= reached << 8 * u;
      }
      push(waiting, [&](u32 bit) { return place(first + bit / 8 * THREADS, bit % 8); }, [&](u32 row, u32 slot) { return candidate(row, slot); });
    }
  }

  // If the list cannot hold all chunks that reach the bound, they are taken a listful at a time.
  DEVICE void offer_all() {
    for (u32 first = 0, window = QUADS; first < QUADS;) {
#pragma unroll 8
      for (u32 at = first + threadIdx.x; at < min(first + window, QUADS); at += THREADS)
        if (u32 reached = reaching(at))
          UNROLL for (int i = 0; i < 4; ++i)
            if (reached >> i & 1)
              if (u32 place = atomicAdd(&listed, 1); place < LIST) list[place] = 4 * at + i;
      __syncthreads();
      u32 chunks = listed;
      __syncthreads();
      if (threadIdx.x == 0) listed = 0;
      if (chunks <= LIST) offer(chunks), first += window;
      else window = LIST / 4;
      __syncthreads();
    }
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, 1)
merge(const __grid_constant__ Candidates c, u32* survivors, const u32* next_first) {
  if (threadIdx.x == 0) pooled = listed = 0;
  begin();
  u32 first_row = blockIdx.x * ROWS;
  Merge search{c, first_row, reinterpret_cast<const uint4*>(c.peaks + u64(first_row) * CHUNKS)};
  LIMITED ? search.bound_by_selecting() : search.bound_by_counting();
  search.offer_all();
  u32 kept = min(search.cut(), c.rules(first_row).cap);
  if (PRUNE) kept = prune(c.parts, kept);
  u32* out = survivors + u64(blockIdx.x) * KEPT * SURVIVOR_WORDS;
  for (u32 rank = threadIdx.x; rank < KEPT; rank += THREADS) {
    u64 entry = rank < kept ? pool[rank] : NONE;
    write_survivor(c, next_first, first_row + row_of(entry), slot_of(entry), rank < kept ? key_of(entry) : -INF, out, rank);
  }
}
