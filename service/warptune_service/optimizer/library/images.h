/* Channels-last images, and windows that slide over them. */
#pragma once

#include "runtime.h"

typedef struct {
  i64 y, x;
} wt_point;

typedef struct {
  float* data;
  i64 height, width, channels;
} wt_image;

static inline i64 wt_elements(wt_image image) {
  return image.height * image.width * image.channels;
}

static inline float* wt_pixel(wt_image image, i64 y, i64 x) {
  return image.data + (y * image.width + x) * image.channels;
}

/* The image at that position in a batch that starts with `first`. */
static inline wt_image wt_image_at(wt_image first, i64 position) {
  if (first.data) first.data += position * wt_elements(first);
  return first;
}

static inline i64 wt_outputs(wt_axis axis, i64 size) {
  const i64 room = size + axis.pad_before + axis.pad_after - axis.dilation * (axis.taps - 1) - 1;
  return room < 0 ? 0 : room / axis.stride + 1;
}

/* Gives the first image of the call's input, and the sizes of the result as an image and as a
 * tensor. A tensor of three axes holds images of one row. False if the call has failed. */
static inline bool wt_slide_window(wt_call* call, wt_image* in, wt_image* out, wt_tensor* shape) {
  const wt_tensor* const x = &call->inputs[0];
  if (x->rank != 3 && x->rank != 4) return wt_fail(call, "its input is not an image"), false;
  const int64_t* const end = x->shape + x->rank;
  *in = (wt_image){x->data, x->rank == 4 ? end[-3] : 1, end[-2], end[-1]};
  *out = (wt_image){NULL, wt_outputs(call->layer->height, in->height),
                    wt_outputs(call->layer->width, in->width), in->channels};
  if (!out->height || !out->width)
    return wt_fail(call, "its window is larger than its padded input"), false;
  *shape = *x;
  shape->shape[x->rank - 2] = out->width;
  if (x->rank == 4) shape->shape[1] = out->height;
  return true;
}
