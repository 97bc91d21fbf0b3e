/* Products and channels-last convolutions, at any sizes. Their inputs are x and a residual. */
#include "images.h"

/* Rows or images, which the kernel computes independently of each other. */
typedef struct {
  const float *x, *residual;
  float* out;
  i64 in_elements, out_elements; /* of each */
} items;

static void run_items(wt_call* call, items some, i64 count) {
  wt_run_kernel(call, (const void*[]){some.x, some.residual}, some.out, &count, &call->pool);
}

/* Fewer items than the kernel takes are filled up with zeros. */
static void run_padded(wt_call* call, items some, i64 count) {
  const i64 least = call->layer->kernel->least[0];
  const i64 elements = least * (some.in_elements + 2 * some.out_elements);
  WT_SCRATCH float* out = wt_borrow(call, elements * sizeof(float));
  if (!out) return;
  float* const residual = out + least * some.out_elements;
  float* const x = residual + least * some.out_elements;
  memset(out, 0, elements * sizeof(float));
  memcpy(x, some.x, count * some.in_elements * sizeof(float));
  if (some.residual) memcpy(residual, some.residual, count * some.out_elements * sizeof(float));
  run_items(call, (items){x, residual, out}, least);
  memcpy(some.out, out, count * some.out_elements * sizeof(float));
}

static void run_in_chunks(wt_call* call, items rest, i64 count) {
  const wt_kernel* const kernel = call->layer->kernel;
  for (i64 chunk; (chunk = wt_min(count, kernel->most[0])) && !call->failure; count -= chunk) {
    (chunk < kernel->least[0] ? run_padded : run_items)(call, rest, chunk);
    rest.x += chunk * rest.in_elements;
    rest.out += chunk * rest.out_elements;
    if (rest.residual) rest.residual += chunk * rest.out_elements;
  }
}

/* Allocates the result, whose shape is that but for its channels. */
static float* output_of(wt_call* call, wt_tensor result) {
  result.shape[result.rank - 1] = call->layer->out_channels;
  if (!call->layer->has_residual || wt_same_shape(&call->inputs[1], &result))
    return wt_output(call, 0, &result);
  wt_fail(call, "its residual has another shape than its result");
  return NULL;
}

void wt_product(wt_call* call) {
  const wt_tensor* const x = &call->inputs[0];
  const i64 k = call->layer->in_channels, n = call->layer->out_channels;
  if (x->rank < 1 || x->shape[x->rank - 1] != k)
    return wt_fail(call, "its input's last axis does not match its weights");
  float* const out = output_of(call, *x);
  if (out) run_in_chunks(call, (items){x->data, call->inputs[1].data, out, k, n}, x->count / k);
}

/* Copies an area of `size` between images. What lies outside either image is left out. */
static void copy_area(wt_image to, wt_point at, wt_image from, wt_point start, wt_point size) {
  const i64 left = wt_max(0, -start.x);
  const i64 right = wt_min(size.x, wt_min(from.width - start.x, to.width - at.x));
  const i64 bottom = wt_min(size.y, wt_min(from.height - start.y, to.height - at.y));
  for (i64 y = wt_max(0, -start.y); y < bottom && left < right; ++y)
    memcpy(wt_pixel(to, at.y + y, at.x + left), wt_pixel(from, start.y + y, start.x + left),
           (right - left) * to.channels * sizeof(float));
}

/* The first of the kernel's outputs along an axis that reads none of its padding, and how many. */
static i64 first_inner(wt_axis axis) { return (axis.pad_before + axis.stride - 1) / axis.stride; }
static i64 inner_outputs(wt_axis axis) {
  wt_axis unpadded = axis;
  unpadded.pad_after = 0;
  return wt_outputs(unpadded, axis.size) - first_inner(axis);
}

/* An image of another size is cut into overlapping tiles of the kernel's size. Of each tile's
 * result, the outputs that read none of the kernel's own padding are kept. */
static void convolve_in_tiles(wt_call* call, wt_image x, wt_image residual, wt_image out) {
  const wt_axis height = call->layer->height, width = call->layer->width;
  const wt_point first = {first_inner(height), first_inner(width)}, origin = {0, 0};
  const wt_point kept = {inner_outputs(height), inner_outputs(width)};
  if (kept.y < 1 || kept.x < 1) return wt_fail(call, "it was tuned for another size of image");
  wt_image in = {NULL, height.size, width.size, x.channels};
  wt_image added = {NULL, wt_outputs(height, in.height), wt_outputs(width, in.width), out.channels};
  wt_image result = added;
  const i64 in_elements = wt_elements(in), out_elements = wt_elements(result);
  WT_SCRATCH float* tiles = wt_borrow(call, (in_elements + 2 * out_elements) * sizeof(float));
  if (!tiles) return;
  in.data = tiles, added.data = in.data + in_elements, result.data = added.data + out_elements;
  const items tile = {in.data, residual.data ? added.data : NULL, result.data, in_elements,
                      out_elements};
  for (wt_point at = origin; at.y < out.height; at.y += kept.y)
    for (at.x = 0; at.x < out.width; at.x += kept.x) {
      const wt_point corner = {(at.y - first.y) * height.stride, (at.x - first.x) * width.stride};
      memset(tiles, 0, (in_elements + out_elements) * sizeof(float));
      copy_area(in, origin, x, corner, (wt_point){in.height, in.width});
      if (residual.data) copy_area(added, first, residual, at, kept);
      run_in_chunks(call, tile, 1);
      copy_area(out, at, result, first, kept);
    }
}

void wt_convolution(wt_call* call) {
  const wt_layer* const layer = call->layer;
  wt_tensor shape;
  wt_image x, out;
  if (!wt_slide_window(call, &x, &out, &shape)) return;
  if (x.channels != layer->in_channels)
    return wt_fail(call, "its input's channels do not match its weights");
  out.channels = layer->out_channels;
  if (!(out.data = output_of(call, shape))) return;
  wt_image residual = out;
  residual.data = call->inputs[1].data;
  if (x.height == layer->height.size && x.width == layer->width.size) {
    const items all = {x.data, residual.data, out.data, wt_elements(x), wt_elements(out)};
    return run_in_chunks(call, all, shape.shape[0]);
  }
  for (i64 i = 0; i < shape.shape[0] && !call->failure; ++i)
    convolve_in_tiles(call, wt_image_at(x, i), wt_image_at(residual, i), wt_image_at(out, i));
}
