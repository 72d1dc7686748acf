// Packs the survivors that the model must run on into the first rows of the next step. live_rows.rs describes the
// result. Requests take their rows in the order in which their blocks get here, which changes no row's arithmetic.
#pragma once
#include "select/pool.cuh"
#include "select/survivor.cuh"

// The words of a row's entry in the table.
enum { ROW_TOKEN, ROW_REQUEST, ROW_ANCESTORS };
constexpr int ROW_WORDS = ROW_ANCESTORS + STEP;

struct alignas(16) Header {
  u32 count;
  u64 claimed;  // the live rows so far in its low half, and the dead in its high half; zero between launches
};

// What one step's selection tells the host about a request's rows in the next.
struct StepReport {
  u32 ran;
  u32 wanted;  // without the request's width
  u32 needed;  // those of `wanted` that reach the `top_k`-th result's key
};

// A request's output starts with this, and the last step's survivors follow it.
struct Report {
  float floor;  // just below the `top_k`-th result's key, or -INF
  DEVICE StepReport& step(u32 number) { return reinterpret_cast<StepReport*>(this + 1)[number]; }
};

struct Packing {
  const u32* table;  // this step's
  Header* next_header;
  u32* next_table;
  u32* outputs;
  float* keys;            // [steps, requests, widest]: those of the `wanted` rows
  const u32* firsts[16];  // where each edge's own edges start, for the levels from the next on
  u32 most;               // rows for each request in the next step
  u32 output_words, widest;

  DEVICE Report& report() const { return *reinterpret_cast<Report*>(outputs + u64(blockIdx.x) * output_words); }
  DEVICE float* keys_of(u32 step) const { return keys + u64(step * gridDim.x + blockIdx.x) * widest; }

  // False if the model cannot change what becomes of a survivor or its descendants.
  DEVICE bool needs_row(Survivor survivor) const {
    if (!survivor.children) return survivor.tail < SUFFIX;
    if (!LEGAL || SUFFIX) return true;
    u32 edge = survivor.first_edge;
    u32 children = survivor.children;
    UNROLL
    for (int later = 1; later < LEVELS - STEP - 1; ++later) {
      if (children != 1) break;
      children = firsts[later][edge + 1] - firsts[later][edge];
      edge = firsts[later][edge];
    }
    return children > 1;
  }
};

// Thread t holds the survivors of ranks t, t + THREADS and so on.
constexpr int HELD = ceil_div(SURVIVORS, THREADS);

struct Held {
  float key;
  u32 parent, token;
  bool needs_row;
};

// Gives each survivor that needs one its row, or ends it if it is past the request's width.
DEVICE void pack_rows(const Candidates& c, const Packing& p, const Held (&held)[HELD], u32* survivors) {
  __shared__ u32 warp_counts[HELD][32], first_live, end_dead;
  const Rules& rules = c.all_rules[blockIdx.x];
  u32 lane = threadIdx.x % 32;
  u32 index[HELD];
  UNROLL
  for (int i = 0; i < HELD; ++i) {
    u32 needing = __ballot_sync(WARP, held[i].needs_row);
    index[i] = __popc(needing & (1u << lane) - 1);
    if (lane == 0) warp_counts[i][threadIdx.x / 32] = __popc(needing);
  }
  __syncthreads();
  u32 wanted = 0;
  UNROLL
  for (int i = 0; i < HELD; ++i) {
    index[i] += wanted + __reduce_add_sync(WARP, lane < threadIdx.x / 32 ? warp_counts[i][lane] : 0);
    wanted += __reduce_add_sync(WARP, warp_counts[i][lane]);
  }
  u32 live = min(wanted, min(p.most, rules.widths[lesser(STEP, LEVELS - 1)]));
  if (threadIdx.x == 0) {
    u32 all = gridDim.x * p.most;
    u64 before = gridDim.x == 1 ? 0 : atomicAdd(&p.next_header->claimed, u64(p.most - live) << 32 | live);
    first_live = u32(before);
    end_dead = all - u32(before >> 32);
    if (end_dead - first_live == p.most) *p.next_header = {first_live + live, 0};
    reinterpret_cast<uint2*>(p.next_header + 1)[blockIdx.x] = {first_live, first_live + live};
    __threadfence();
    p.report().step(STEP) = {live, wanted, wanted};
  }
  __syncthreads();
  // The next step's kernels read the header before they wait for this one.
  launch_dependents();

  UNROLL
  for (int i = 0; i < HELD; ++i) {
    if (!held[i].needs_row) continue;
    u32* beam = survivors + (i * THREADS + threadIdx.x) * SURVIVOR_WORDS;
    if (rules.top_k) p.keys_of(STEP)[index[i]] = held[i].key;
    if (index[i] >= live) {
      beam[KEY] = __float_as_uint(-INF);
      continue;
    }
    u32 row = beam[LIVE_ROW] = first_live + index[i];
    u32 parent = c.beam(held[i].parent)[LIVE_ROW];
    u32* entry = p.next_table + u64(row) * (ROW_WORDS + 1);
    entry[ROW_TOKEN] = held[i].token;
    entry[ROW_REQUEST] = blockIdx.x;
    UNROLL
    for (int w = ROW_ANCESTORS; w < ROW_WORDS; ++w) entry[w] = p.table[u64(parent) * ROW_WORDS + w];
    entry[ROW_WORDS] = parent;
  }
  // A kernel may run on dead rows too, so their indices must exist.
  u32* dead = p.next_table + u64(end_dead - (p.most - live)) * (ROW_WORDS + 1);
  for (u32 word = threadIdx.x; word < (p.most - live) * (ROW_WORDS + 1); word += THREADS) dead[word] = 0;
}

// After the last step, whose `count` survivors are in the pool. A warp counts one earlier step's needed rows.
DEVICE void report_floor(const Packing& p, u32 top_k, u32 count) {
  float key = top_k && count >= top_k ? key_of(pool[top_k - 1]) : -INF;
  // Rounding can lift a key a little above its parent's.
  float floor = key - 1e-4f * (1.f + fabsf(key));
  if (threadIdx.x == 0) p.report().floor = floor;
  u32 step = threadIdx.x / 32;
  if (!top_k || step >= STEP) return;
  u32 needed = 0;
  for (u32 at = threadIdx.x % 32; at < p.report().step(step).wanted; at += 32) needed += p.keys_of(step)[at] >= floor;
  needed = __reduce_add_sync(WARP, needed);
  if (threadIdx.x % 32 == 0) p.report().step(step).needed = needed;
}
