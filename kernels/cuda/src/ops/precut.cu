// Selection, stage one: the only pass over the logits, or over the SUMMARY of each run of them that
// the head has left. A block takes a beam, and leaves its log-softmax normaliser and the highest key
// in each chunk of its candidates.
#include "select/candidates.cuh"

// A running log-sum-exp of logits times `sharpness`. The peak starts finite so that -INF logits add
// zero and not NaN.
struct Normalizer {
  float sharpness;
  float peak = -1e30f;
  float sum = 0.f;

  DEVICE float below_peak(float logit) const { return exp2_fast((logit - peak) * (sharpness * LOG2E)); }
  DEVICE void raise(float to) {
    float old = peak;
    peak = fmaxf(to, peak);
    sum *= below_peak(old);
  }
  DEVICE void add(float logit) { sum += below_peak(logit); }
  DEVICE void merge_warp() {
    raise(max_lanes<32>(peak));
    sum = sum_lanes<32>(sum);
  }
  DEVICE float over_block() {
    __shared__ float2 warps[THREADS / 32];
    merge_warp();
    if (threadIdx.x % 32 == 0) warps[threadIdx.x / 32] = {peak, sum};
    __syncthreads();
    float2 mine = threadIdx.x % 32 < THREADS / 32 ? warps[threadIdx.x % 32] : float2{-1e30f, 0.f};
    peak = mine.x;
    sum = mine.y;
    merge_warp();
    return peak * sharpness + logf(sum);
  }
};

// Each chunk's highest merit. Only the first PEAKS chunks can have candidates.
constexpr int PEAKS = DENSE ? ceil_div(LOGITS, RUN) : CHUNKS;
__shared__ float peaks[PEAKS];

// Whether a merit rises with its logit, so that the pass for the normaliser finds the peaks too.
constexpr bool PLAIN = DENSE && !REPEAT && !SAMPLE;

// If DENSE, takes each thread's highest merit of the eight from `column`.
DEVICE void note_peak(u32 column, float peak) {
  peak = max_lanes<greater(RUN / 8, 1)>(peak);
  if (column % RUN == 0 && column < LOGITS) peaks[column / RUN] = peak;
}

DEVICE float normalize(const Candidates& c, const float2* summaries, u32 row) {
  Normalizer normalizer{SCALED ? c.parts.sharpness : 1.f};
  constexpr int BATCH = lesser(8, ceil_div(LOGITS, 8 * THREADS));
  for (u32 first = 0; !LEGAL && !SUMMARY && first < LOGITS; first += 8 * THREADS * BATCH) {
    Vec x[BATCH];
    auto column = [&](int i) { return first + 8 * (i * THREADS + threadIdx.x); };
    UNROLL
    for (int i = 0; i < BATCH; ++i) x[i] = c.eight(row, column(i));
    float top = -INF;
    UNROLL
    for (int i = 0; i < BATCH; ++i) {
      float peak = highest(x[i]);
      top = fmaxf(top, peak);
      if (PLAIN) note_peak(column(i), c.scaled(peak));
    }
    normalizer.raise(top);
    UNROLL
    for (int i = 0; i < 8 * BATCH; ++i) normalizer.add(element(x[i / 8], i % 8));
  }
  constexpr int RUNS = SUMMARY ? LOGITS / greater(SUMMARY, 1) : 0;
  constexpr int EACH = PLAIN && SUMMARY ? RUN / greater(SUMMARY, 1) : 1;
#pragma unroll 4
  for (u32 first = EACH * threadIdx.x; first < RUNS; first += EACH * THREADS) {
    float top = -INF;
    UNROLL
    for (u32 run = first; run < first + EACH; ++run) {
      auto [peak, sum] = run < RUNS ? summaries[u64(c.beam(row)[LIVE_ROW]) * RUNS + run] : float2{-INF, 0.f};
      normalizer.raise(peak);
      normalizer.sum += sum * normalizer.below_peak(peak);
      top = fmaxf(top, peak);
    }
    if (PLAIN) peaks[first / EACH] = c.scaled(top);
  }
  for (u32 slot = threadIdx.x; LEGAL && slot < c.beam(row)[CHILDREN]; slot += THREADS) {
    float logit = c.logit(row, c.code(row, slot));
    normalizer.raise(logit);
    normalizer.add(logit);
  }
  float total = normalizer.over_block();
  if (threadIdx.x == 0) c.normalizers[row] = total;
  return (SCALED ? c.parts.weight : 1.f) * total;
}

DEVICE void find_peaks(const Candidates& c, u32 row, const Row& of) {
  u32 slots = max(c.beam(row)[CHILDREN], 1u);
#pragma unroll 2
  for (u32 first = 0; DENSE && first < LOGITS; first += 8 * THREADS) {
    float peak = -INF;
    c.each_merit(row, of, first + 8 * threadIdx.x, [&](int, float merit) { peak = fmaxf(peak, merit); });
    note_peak(first + 8 * threadIdx.x, peak);
  }
  // RUN neighbouring threads share a chunk.
  for (u32 first = 0; !DENSE && first < RUN * CHUNKS; first += THREADS) {
    u32 mine = first + threadIdx.x;
    float peak = -INF;
    c.with_may_hide(row, [&](auto may_hide) INLINE {
#pragma unroll 4
      for (u32 slot = mine; slot < slots; slot += RUN * CHUNKS) peak = fmaxf(peak, c.merit<may_hide>(row, of, slot));
    });
    peak = max_lanes<lesser(RUN, 32)>(peak);
    if (mine % RUN == 0 && mine < RUN * CHUNKS) peaks[mine / RUN] = peak;
  }
  __syncthreads();
}

DEVICE float highest_peak() {
  float top = -INF;
  for (u32 chunk = threadIdx.x % 32; chunk < PEAKS; chunk += 32) top = fmaxf(top, peaks[chunk]);
  return max_lanes<32>(top);
}

// Whether MAX_SIBLINGS candidates of the beam are known to be better than all of a chunk with this peak.
DEVICE bool outranked(float peak) {
  if (!MAX_SIBLINGS || MAX_SIBLINGS >= CHUNKS || CHUNKS > 256) return false;
  u32 above = 0;
  for (float other : peaks) above += other > peak;
  return above >= MAX_SIBLINGS;
}

extern "C" __global__ void __launch_bounds__(THREADS)
    precut(const __grid_constant__ Candidates c, const float2* summaries) {
  begin();
  u32 row = blockIdx.x;
  u32 children = c.beam(row)[CHILDREN];
  u32 tail = c.beam(row)[TAIL];
  const Rules& rules = c.rules(row);
  bool forced = STEP < rules.forced;
  // If DENSE, the only slot of a beam that is forced or finished.
  u32 lone = forced ? rules.prefix[lesser(STEP, LEVELS - 1)] : 0;
  Row of = {children || !forced ? c.real(row, KEY) : -INF};
  if (of.offset > -INF) {
    if (children || tail < SUFFIX) of.offset -= of.normalizer = normalize(c, summaries, row);
    if (!children && tail < SUFFIX)
      of.offset += c.term(of, c.logit_at(row, c.suffix[tail]), c.seen_from(row, c.suffix[tail]) & 1);
    if (BOOST) of.offset += ((children ? 0.f : c.parts.boost) - c.parts.earlier_boost) * c.real(row, BEST);
    if (SAMPLE) of.stream = mix(rules.seed);
    UNROLL
    for (int t = 0; SAMPLE && t < STEP; ++t) of.stream = mix(branch(of.stream, c.beam(row)[CODES + t]) + 1);
    if (!PLAIN) find_peaks(c, row, of);
    if (SAMPLE) of.top = DENSE && forced ? c.merit(row, of, lone) : highest_peak();
  }
  if (!(fabsf(of.offset) < INF)) of.offset = -INF;

  for (u32 chunk = threadIdx.x; chunk < CHUNKS; chunk += THREADS) {
    float peak = -INF;
    if (of.offset > -INF && DENSE && (forced || !children)) {
      if (lone / RUN == chunk) peak = c.merit(row, of, lone);
    } else if (of.offset > -INF && chunk < PEAKS && !outranked(peaks[chunk])) {
      peak = peaks[chunk];
    }
    c.peaks[u64(row) * CHUNKS + chunk] = ordered(c.key(row, of, peak));
  }
  if (threadIdx.x == 0) c.rows[row] = of;
}
