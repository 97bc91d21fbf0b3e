/* Attention in plain C, for the lengths that a tuned kernel does not take. */
#pragma once

#include "runtime.h"

/* A tensor's elements, by batch, head and position. A stride of 0 repeats it along that axis. */
typedef struct {
  float* data;
  i64 batch, head, position;
} wt_strided;

static inline float* wt_row(wt_strided tensor, i64 batch, i64 head, i64 position) {
  return tensor.data + batch * tensor.batch + head * tensor.head + position * tensor.position;
}

typedef struct {
  wt_attention form;
  i64 batch, queries, keys;
  wt_strided q, k, v, mask, out;
  i64 mask_key; /* the mask's stride along the keys */
} wt_operands;

void wt_attend_plainly(wt_call* call, wt_operands* operands);
