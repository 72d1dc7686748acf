// Where beams are too few to fill the card, each context is cut into RUNS that are attended to apart,
// as if each were a request. `join.cu` or `prefix.cu` then puts their results together.
#pragma once
#include "common.cuh"

// Rows of the keys and values. Runs are whole tiles of KEYS, so a short context's last ones are empty.
struct Run {
  int start, end;

  DEVICE Run(const uint2* spans, int run) : start(spans[run / RUNS].x), end(spans[run / RUNS].y) {
    // With a SLIDING window, all beams see the same last tokens.
    if (SLIDING && BEAMS) start = max(start, end - WINDOW);
    if (RUNS == 1) return;
    int each = (end - start + RUNS * KEYS - 1) / (RUNS * KEYS) * KEYS;
    start = min(start + run % RUNS * each, end);
    end = min(start + each, end);
  }
};
