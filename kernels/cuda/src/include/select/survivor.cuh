// A survivor's state, from its parent's. After the LAST step it is only its score and codes, and a
// request's scores all come before its codes.
#pragma once
#include "select/candidates.cuh"

constexpr int SURVIVOR_WORDS = LAST ? TOKEN : BEAM_WORDS + (ECHO ? 2 : 1);

// What the model's run on a survivor depends on.
struct Survivor {
  u32 token, first_edge, children, tail;
};

// `next_first` is where each child's own edges start. With a `key` of -INF the row holds no beam.
DEVICE Survivor write_survivor(const Candidates& c, const u32* next_first, u32 parent, u32 slot, float key,
                               u32* survivors, u32 rank) {
  u32 beam[BEAM_WORDS + 2];
  UNROLL
  for (int w = 0; w < BEAM_WORDS; ++w) beam[w < FED ? w : w + 1] = c.beam(parent)[w];
  float draw = c.real(parent, DRAW);
  beam[TOKEN] = 0;
  if (STEP < LEVELS && key > -INF && beam[CHILDREN]) {
    u32 code = c.code(parent, slot);
    u32 edge = beam[FIRST_EDGE] + slot;
    beam[CODES + lesser(STEP, LEVELS - 1)] = code;
    beam[TOKEN] = c.token(code);
    beam[FIRST_EDGE] = next_first ? next_first[edge] : 0;
    beam[CHILDREN] = next_first ? next_first[edge + 1] - beam[FIRST_EDGE] : NEXT_CODES;
    if (!LAST && c.restricted(parent)) {
      auto [first, end] = c.ranks(parent, slot);
      beam[END] = end;
      beam[EXCLUDED] = c.excluded_from(parent, first);
      beam[EXCLUDED_END] = c.excluded_from(parent, end);
    }
    if (BOOST && CONSTRAIN && !LAST) beam[BEST] = __float_as_uint(c.best(parent, slot));
    if (SAMPLE) {
      Row of = c.rows[parent];
      draw = c.key(parent, of, c.merit(parent, of, slot)) - c.score(parent, of, c.gain(parent, of, slot, code));
    }
  } else if (SUFFIX && key > -INF && beam[TAIL] < SUFFIX) {
    beam[TOKEN] = c.suffix[beam[TAIL]++];
  }
  beam[KEY] = __float_as_uint(LAST && key > -INF ? key - draw : key);
  beam[DRAW] = __float_as_uint(draw);
  beam[LIVE_ROW] = NONE;
  beam[FED] = parent;
  beam[BEAM_WORDS + 1] = beam[TOKEN];
  if (LAST) survivors[rank] = beam[KEY];
  u32* out = survivors + LAST * SURVIVORS + rank * (SURVIVOR_WORDS - LAST);
  UNROLL
  for (int w = LAST; w < SURVIVOR_WORDS; ++w) out[w - LAST] = beam[w];
  return {beam[TOKEN], beam[FIRST_EDGE], beam[CHILDREN], beam[TAIL]};
}
