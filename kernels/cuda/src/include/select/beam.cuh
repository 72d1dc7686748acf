// A beam's state between steps, as words. beams.rs has each word's position checked.
#pragma once
#include "common.cuh"

enum {
  KEY,                     // a float that beams are ranked by; -INF in a row that holds no beam
  CODES,                   // LEVELS codes, NONE past the SID's end
  TOKEN = CODES + LEVELS,  // what the next step reads
  FIRST_EDGE,              // of the prefix's children in the catalog
  CHILDREN,                // zero once the SID is finished
  TAIL,                    // how many tokens of the suffix have been scored
  END,                     // of the ranks under the prefix, if the request has a mask or exclusions
  EXCLUDED,                // where in `lists` the exclusions under the prefix start
  EXCLUDED_END,
  DRAW,                    // a float: the key less the score, which is what sampling has added
  BEST,                    // a float: the highest boost value among the allowed items under the prefix
  LIVE_ROW,                // its row in the step's values, or NONE if the model need not run on it
  ANCESTORS,               // the beam's row among the beams of each earlier step
  FED = ANCESTORS + STEP,  // with ECHO, the token that each earlier step chose
  BEAM_WORDS = FED + (ECHO ? STEP : 0),
};

// A survivor as its parent's row among the request's, or NONE past the last survivor, and which of that parent's
// candidates it is.
struct Backpointer {
  u32 parent, slot;
  float logprob;
};

// What one request asks of the search. Items are named by their ranks in the catalog's trie.
struct RulesHead {
  const uint2* mask;          // for each 32 ranks, the bits of those allowed and how many are allowed before; or null
  const float* boost_tree;    // with a mask and a boost, as in `MaskedBoosts`
  Backpointer* backpointers;  // null, or room for each step's survivors in turn
  u32 given;    // whether `backpointers` already names the survivors, so that only their log-probabilities are wanted
  u32 beam;     // most survivors
  u32 top_k;    // unless it is zero, the search reports what so many results need
  float floor;  // no survivor with a lower key goes on
  u32 seed;
  u32 seen;    // where in `lists` a bit for each token of its context starts
  u32 forced;  // codes of `prefix`
};

struct Rules : RulesHead {
  u32 prefix[LEVELS];
  u32 widths[LEVELS];  // the most live rows after each level. The last also holds for the suffix

  DEVICE u32 allowed_before(u32 rank) const {
    uint2 word = mask[rank / 32];
    return word.y + __popc(word.x & (1u << rank % 32) - 1);
  }
};
