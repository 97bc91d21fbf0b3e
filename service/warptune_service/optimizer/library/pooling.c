/* MaxPool over channels-last images, which ONNX Runtime does not have in float32. */
#include <float.h>

#include "images.h"

typedef struct {
  wt_axis height, width;
  wt_image in, out;
} pooling;

static void pool_pixel(const pooling* own, wt_image in, wt_point at, float* restrict out) {
  for (i64 channel = 0; channel < in.channels; ++channel) out[channel] = -FLT_MAX;
  for (i64 i = 0; i < own->height.taps; ++i)
    for (i64 j = 0; j < own->width.taps; ++j) {
      const i64 y = at.y * own->height.stride - own->height.pad_before + i * own->height.dilation;
      const i64 x = at.x * own->width.stride - own->width.pad_before + j * own->width.dilation;
      if (y < 0 || y >= in.height || x < 0 || x >= in.width) continue;
      const float* restrict const pixel = wt_pixel(in, y, x);
      for (i64 channel = 0; channel < in.channels; ++channel)
        out[channel] = pixel[channel] > out[channel] ? pixel[channel] : out[channel];
    }
}

/* The rows of all images are counted together. */
static void pool_rows(void* state, i64 first, i64 end) {
  const pooling* const own = state;
  for (i64 row = first; row < end; ++row) {
    const wt_image in = wt_image_at(own->in, row / own->out.height);
    for (wt_point at = {row % own->out.height, 0}; at.x < own->out.width; ++at.x)
      pool_pixel(own, in, at, wt_pixel(own->out, row, at.x));
  }
}

void wt_max_pool(wt_call* call) {
  pooling own = {call->layer->height, call->layer->width};
  wt_tensor shape;
  if (!wt_slide_window(call, &own.in, &own.out, &shape)) return;
  if (!(own.out.data = wt_output(call, 0, &shape))) return;
  const i64 rows = shape.shape[0] * own.out.height;
  wt_parallel(call, pool_rows, &own, rows, own.out.width * own.out.channels);
}
