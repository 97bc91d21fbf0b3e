/* Layer norm and RMS norm along the last axis. The inputs are x, the gain and an offset. */
#include <math.h>

#include "runtime.h"

enum { LANES = 32 }; /* separate sums, so that the compiler may use vectors for them */

typedef struct {
  const wt_layer* layer;
  const float *x, *gain, *offset;
  float* out;
} rows;

/* The mean of x - centre, or of its square. */
static inline float mean_of(const float* x, i64 width, float centre, bool is_squared) {
  float sums[LANES] = {0};
  i64 i = 0;
  for (; i + LANES <= width; i += LANES)
    for (int lane = 0; lane < LANES; ++lane) {
      const float value = x[i + lane] - centre;
      sums[lane] += is_squared ? value * value : value;
    }
  for (; i < width; ++i)
    sums[i % LANES] += is_squared ? (x[i] - centre) * (x[i] - centre) : x[i] - centre;
#pragma GCC unroll 5
  for (int half = LANES / 2; half; half /= 2)
    for (int lane = 0; lane < half; ++lane) sums[lane] += sums[lane + half];
  return sums[0] / width;
}

static void normalize_rows(void* state, i64 first, i64 end) {
  const rows own = *(const rows*)state;
  const i64 width = own.layer->in_channels;
  for (i64 at = first * width; at < end * width; at += width) {
    const float* const x = own.x + at;
    float* const out = own.out + at;
    const float mean = own.layer->is_centred ? mean_of(x, width, 0, false) : 0;
    const float scale = 1 / sqrtf(mean_of(x, width, mean, true) + own.layer->epsilon);
    if (own.offset)
      for (i64 i = 0; i < width; ++i) out[i] = (x[i] - mean) * scale * own.gain[i] + own.offset[i];
    else
      for (i64 i = 0; i < width; ++i) out[i] = (x[i] - mean) * scale * own.gain[i];
  }
}

void wt_normalize(wt_call* call) {
  const wt_tensor *x = &call->inputs[0], *gain = &call->inputs[1], *offset = &call->inputs[2];
  const i64 width = call->layer->in_channels;
  const bool fits = x->rank > 0 && x->shape[x->rank - 1] == width && gain->count == width;
  if (!fits || (wt_is_given(offset) && offset->count != width))
    return wt_fail(call, "its inputs' shapes do not match");
  rows own = {call->layer, x->data, gain->data, offset->data, wt_output(call, 0, x)};
  if (own.out) wt_parallel(call, normalize_rows, &own, x->count / width, width);
}
