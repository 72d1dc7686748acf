// What the two stages of selection share: a beam's candidates, their keys, and how they fall into
// chunks.
//
// A beam's candidates are numbered slots: its children in the catalog, or the level's codes. Slot s
// is in chunk s / RUN % CHUNKS. If DENSE, slots are the logits' own columns, and no chunk wraps.
//
// A candidate's *gain* is its score less what all its siblings' have in common, and its *merit* is the gain plus any
// sampling noise. Both stages must compute a key to the same bit, so its arithmetic uses intrinsics that the compiler
// cannot fuse or reorder.
#pragma once
#include "select/beam.cuh"
#include "select/boosts.cuh"
#include "select/gumbel.cuh"

// Bits that order as the floats do. Zero is below every candidate.
DEVICE u32 ordered(float key) {
  u32 bits = __float_as_uint(key + 0.f);
  return key > -INF ? bits ^ (int(bits) < 0 ? NONE : 1u << 31) : 0;
}

// The numbers of a step's policy. Which of them count is part of the kernel's shape.
struct Parts {
  float sharpness;  // one over the temperature
  float weight, repetition_penalty, boost, earlier_boost, sibling_penalty, margin, top_p;
};

// What the first stage finds out about a beam.
struct alignas(16) Row {
  float offset;      // what its candidates' keys have in common
  float normalizer;  // times the weight
  float top;         // with SAMPLE, the highest merit
  u32 stream;        // with SAMPLE, the seed of its candidates' noise
};

struct Candidates {
  Matrix logits;
  const u32* beams;
  const Rules* all_rules;
  const u32* lists;       // the batch's exclusions and bits of seen tokens
  const u32* edge_codes;  // these three are of this level of the catalog
  const u32* edge_ranks;
  const float* edge_best;
  const float* item_boosts;
  const float* boost_tree;  // for requests with no mask
  const u32* columns;       // each code's column, or null if that is the code
  const u32* tokens;        // each code's token, likewise
  const u32* suffix;
  Row* rows;
  u32* peaks;          // per row and chunk: the highest key, `ordered`
  float* normalizers;  // per row, without the weight
  u64* tallies;        // per request; see `limits.cuh`
  Parts parts;
  u32 seen;  // the first word of this step's bits among a request's

  DEVICE const u32* beam(u32 row) const { return beams + u64(row) * BEAM_WORDS; }
  DEVICE float real(u32 row, int word) const { return __uint_as_float(beam(row)[word]); }
  DEVICE const Rules& rules(u32 row) const { return all_rules[row / ROWS]; }
  DEVICE u32 code(u32 row, u32 slot) const { return CONSTRAIN ? edge_codes[beam(row)[FIRST_EDGE] + slot] : slot; }
  DEVICE u32 token(u32 code) const { return MAPPED ? tokens[code] : code; }
  DEVICE float logit_at(u32 row, u32 column) const { return low(*logits.at(beam(row)[LIVE_ROW], column)); }
  DEVICE float logit(u32 row, u32 code) const {
    u32 column = MAPPED ? columns[code] : code;
    if (column == NONE) return -INF;
    // A beam with children but no live row has only one, whose probability is one whatever its logit.
    return LEGAL && beam(row)[LIVE_ROW] == NONE ? 0.f : logit_at(row, column);
  }

  // Of a candidate's code or token of the suffix, before any weight or penalty.
  DEVICE float logprob(u32 row, u32 slot) const {
    u32 tail = beam(row)[TAIL];
    if (!beam(row)[CHILDREN] && tail >= SUFFIX) return 0.f;
    float own = beam(row)[CHILDREN] ? logit(row, code(row, slot)) : logit_at(row, suffix[tail]);
    return own * parts.sharpness - normalizers[row];
  }

  // Eight of a row's logits, with -INF past the last.
  DEVICE Vec eight(u32 row, u32 column) const {
    constexpr u32 LOWEST = 0xff80ff80u;
    if (column >= LOGITS) return {{LOWEST, LOWEST, LOWEST, LOWEST}};
    Vec x = logits.load(beam(row)[LIVE_ROW], column);
    if (LOGITS % 8 && column + 8 > LOGITS) return vec_of([&](int i) { return i < LOGITS % 8 ? element(x, i) : -INF; });
    return x;
  }

  // Whether some ranks under the beam may be hidden from its request.
  DEVICE bool restricted(u32 row) const {
    return CONSTRAIN && (rules(row).mask || beam(row)[EXCLUDED] < beam(row)[EXCLUDED_END]);
  }

  // The range of ranks under a slot.
  DEVICE uint2 ranks(u32 row, u32 slot) const {
    const u32* first = edge_ranks + beam(row)[FIRST_EDGE] + slot;
    return {first[0], slot + 1 < beam(row)[CHILDREN] ? first[1] : beam(row)[END]};
  }

  // Where in `lists` the beam's exclusions from `rank` on start.
  DEVICE u32 excluded_from(u32 row, u32 rank) const {
    u32 first = beam(row)[EXCLUDED];
    for (u32 end = beam(row)[EXCLUDED_END]; first < end;) {
      u32 middle = (first + end) / 2;
      if (lists[middle] < rank)
        first = middle + 1;
      else
        end = middle;
    }
    return first;
  }

  // Without kMayHide, the caller knows that the beam is not `restricted`. The same goes for `gain` and `merit`.
  template <bool kMayHide>
  DEVICE bool allows(u32 row, u32 slot, u32 code) const {
    const Rules& asked = rules(row);
    if (STEP < asked.forced && code != asked.prefix[lesser(STEP, LEVELS - 1)]) return false;
    if (!kMayHide || !restricted(row)) return true;
    auto [first, end] = ranks(row, slot);
    u32 passing = asked.mask ? asked.allowed_before(end) - asked.allowed_before(first) : end - first;
    // Only ranks that the mask allows are ever listed as excluded.
    return passing > beam(row)[EXCLUDED_END] - beam(row)[EXCLUDED] ||
           passing && passing > excluded_from(row, end) - excluded_from(row, first);
  }

  // The highest boost value among the allowed items under a slot, which must have one.
  DEVICE float best(u32 row, u32 slot) const {
    float of_all = edge_best[beam(row)[FIRST_EDGE] + slot];
    if (!restricted(row)) return of_all;
    auto [first, end] = ranks(row, slot);
    if (end - first == 1) return of_all;
    const Rules& asked = rules(row);
    u32 excluded = excluded_from(row, first);
    u32 count = excluded_from(row, end) - excluded;
    if (!asked.mask && !count) return of_all;
    MaskedBoosts boosts = {item_boosts, asked.mask, asked.mask ? asked.boost_tree : boost_tree};
    return best_allowed(boosts, first, end, lists + excluded, count, of_all);
  }

  DEVICE float scaled(float logit) const {
    return SCALED ? __fmul_rn(logit, __fmul_rn(parts.sharpness, parts.weight)) : logit;
  }

  // Bit i tells whether the token `first + i` was seen, up to the next multiple of 32.
  DEVICE u32 seen_from(u32 row, u32 first) const {
    if (!REPEAT) return 0;
    u32 bits = lists[rules(row).seen + seen + first / 32] >> first % 32;
    UNROLL
    for (int t = 0; ECHO && t < STEP; ++t)
      if (u32 i = beam(row)[FED + t] - first; i < 32) bits |= 1u << i;
    return bits;
  }

  // A token's weighted log-probability, plus the row's normaliser.
  DEVICE float term(const Row& of, float logit, bool again) const {
    float plain = scaled(logit);
    return again ? __fmaf_rn(__fsub_rn(plain, of.normalizer), parts.repetition_penalty, of.normalizer) : plain;
  }

  // A child's score, less what its siblings' have in common.
  template <bool kMayHide = true>
  DEVICE float gain(u32 row, const Row& of, u32 slot, u32 code) const {
    float own = logit(row, code);
    if (own == -INF) return -INF;
    float gain = term(of, own, REPEAT && seen_from(row, token(code)) & 1);
    if (!BOOST || !CONSTRAIN) return gain;
    float value = kMayHide && parts.boost != 0.f ? best(row, slot) : edge_best[beam(row)[FIRST_EDGE] + slot];
    return __fmaf_rn(parts.boost, value, gain);
  }

  // What ranks a beam's candidates. A finished SID has one candidate, of merit zero.
  template <bool kMayHide = true>
  DEVICE float merit(u32 row, const Row& of, u32 slot) const {
    if (slot >= beam(row)[CHILDREN]) return slot ? -INF : 0.f;
    u32 own = code(row, slot);
    if (!allows<kMayHide>(row, slot, own)) return -INF;
    float plain = gain<kMayHide>(row, of, slot, own);
    return SAMPLE ? plus_gumbel(plain, of.stream, own) : plain;
  }

  // Calls f with a `Constant` for kMayHide. Looking for the best allowed item keeps a loop's loads from overlapping, so
  // under a boost, beams that are not restricted get a copy of the loop without it.
  template <class F>
  DEVICE void with_may_hide(u32 row, F f) const {
    if (BOOST && !restricted(row))
      f(Constant<false>{});
    else
      f(Constant<true>{});
  }

  // If DENSE, calls f with each number below eight and the merit of that slot from `column` on. It
  // ignores a forced prefix.
  template <class F>
  DEVICE void each_merit(u32 row, const Row& of, u32 column, F f) const {
    Vec x = eight(row, column);
    u32 again = seen_from(row, min(column, LOGITS - 1));
    UNROLL
    for (int i = 0; i < 8; ++i) {
      float gain = term(of, element(x, i), again >> i & 1);
      f(i, SAMPLE ? plus_gumbel(gain, of.stream, column + i) : gain);
    }
  }

  DEVICE float score(u32 row, const Row& of, float gain) const {
    return __fadd_rn(__fsub_rn(of.offset, real(row, DRAW)), gain);
  }

  DEVICE float key(u32 row, const Row& of, float merit) const {
    if (!SAMPLE || !beam(row)[CHILDREN]) return __fadd_rn(of.offset, merit);
    return merit > -INF && of.offset > -INF
               ? conditioned(real(row, KEY), score(row, of, merit), __fsub_rn(of.top, merit))
               : -INF;
  }
};
