/* Attention without a cache. The inputs are q, k, v and an additive mask; or, if it is packed, one
 * tensor in the place of q that holds q, k and v side by side. The result has q's layout. */
#include "attention.h"

#include <math.h>

enum { MOST_HEAD_DIM = 256, LANES = 8 };

static float dot(const float* x, const float* y, i64 count) {
  float sums[LANES] = {0}, total = 0;
  i64 i = 0;
  for (; i + LANES <= count; i += LANES)
    for (int lane = 0; lane < LANES; ++lane) sums[lane] += x[i + lane] * y[i + lane];
  for (; i < count; ++i) total += x[i] * y[i];
  for (int lane = 0; lane < LANES; ++lane) total += sums[lane];
  return total;
}

/* One pass over the keys, which rescales its sums whenever the largest score grows. */
static void attend_query(const wt_operands* own, i64 batch, i64 head, i64 query) {
  const wt_attention form = own->form;
  const i64 kv_head = head / (form.heads / form.kv_heads);
  const i64 end = form.is_causal ? query + 1 + own->keys - own->queries : own->keys;
  const float* const q = wt_row(own->q, batch, head, query);
  float sums[MOST_HEAD_DIM] = {0}, largest = -INFINITY, total = 0;
  for (i64 key = form.window ? wt_max(0, end - form.window) : 0; key < end; ++key) {
    float score = form.scale * dot(q, wt_row(own->k, batch, kv_head, key), form.head_dim);
    if (own->mask.data) score += wt_row(own->mask, batch, head, query)[key * own->mask_key];
    if (score == -INFINITY) continue;
    const bool grows = score > largest;
    const float ratio = expf(-fabsf(score - largest));
    const float kept = grows ? ratio : 1, weight = grows ? 1 : ratio;
    const float* const v = wt_row(own->v, batch, kv_head, key);
    for (i64 i = 0; i < form.head_dim; ++i) sums[i] = kept * sums[i] + weight * v[i];
    total = kept * total + weight, largest = grows ? score : largest;
  }
  float* const out = wt_row(own->out, batch, head, query);
  for (i64 i = 0; i < form.head_dim; ++i) out[i] = total == 0 ? 0 : sums[i] / total;
}

static void attend_queries(void* state, i64 first, i64 end) {
  const wt_operands* const own = state;
  for (i64 i = first; i < end; ++i) {
    const i64 head = i / own->queries;
    attend_query(own, head / own->form.heads, head % own->form.heads, i % own->queries);
  }
}

void wt_attend_plainly(wt_call* call, wt_operands* own) {
  const i64 count = own->batch * own->form.heads * own->queries;
  wt_parallel(call, attend_queries, own, count, own->keys * own->form.head_dim);
}

static wt_strided strided(float* data, i64 heads, i64 length, i64 head_dim, bool is_bhld) {
  const i64 batch = heads * length * head_dim;
  if (is_bhld) return (wt_strided){data, batch, length * head_dim, head_dim};
  return (wt_strided){data, batch, head_dim, heads * head_dim};
}

/* The positions in a tensor whose first axis is the batch, or -1 if it does not divide so. */
static i64 length_of(const wt_tensor* tensor, i64 batch, i64 width) {
  if (tensor->rank < 1 || tensor->shape[0] != batch) return -1;
  i64 count = 1;
  for (int axis = 1; axis < tensor->rank; ++axis) count *= tensor->shape[axis];
  return count % width ? -1 : count / width;
}

static bool read_operands(const wt_tensor* inputs, wt_operands* own) {
  const wt_attention form = own->form;
  const i64 d = form.head_dim, heads = form.heads + (form.is_packed ? 2 * form.kv_heads : 0);
  own->batch = inputs[0].shape[0];
  own->keys = own->queries = length_of(&inputs[0], own->batch, heads * d);
  own->q = own->k = own->v = strided(inputs[0].data, heads, own->queries, d, form.q_is_bhld);
  if (form.is_packed) {
    own->k.data += form.heads * d, own->v.data += (form.heads + form.kv_heads) * d;
    return own->queries >= 0;
  }
  own->keys = length_of(&inputs[1], own->batch, form.kv_heads * d);
  own->k = own->v = strided(inputs[1].data, form.kv_heads, own->keys, d, form.kv_is_bhld);
  own->v.data = inputs[2].data;
  return own->queries >= 0 && own->keys >= 0 &&
         own->keys == length_of(&inputs[2], own->batch, form.kv_heads * d);
}

/* Broadcasts the mask over the scores, and says whether the kernel takes a mask of its shape. */
static bool read_mask(wt_call* call, const wt_tensor* mask, wt_operands* own) {
  const wt_attention form = own->form;
  const i64 scores[] = {own->batch, form.heads, own->queries, own->keys};
  const bool is_expected[] = {form.mask_has_batch, form.mask_has_heads, form.mask_has_queries,
                              true};
  i64 strides[4], stride = 1;
  bool is_taken = true;
  for (int axis = 3; axis >= 0; --axis) {
    const i64 size = axis + mask->rank < 4 ? 1 : mask->shape[axis + mask->rank - 4];
    if (mask->rank > 4 || (size != 1 && size != scores[axis]))
      wt_fail(call, "its mask does not broadcast over its scores");
    is_taken &= size == (is_expected[axis] ? scores[axis] : 1);
    strides[axis] = size == 1 ? 0 : stride, stride *= size;
  }
  own->mask = (wt_strided){mask->data, strides[0], strides[1], strides[2]};
  own->mask_key = strides[3];
  return is_taken;
}

/* The kernel's dimensions are the batch, the queries and the keys. It takes the batch in chunks,
 * and leaves in `own` what is too little for it. */
static void run_batch(wt_call* call, wt_operands* own) {
  const wt_kernel* const kernel = call->layer->kernel;
  for (i64 chunk; (chunk = wt_min(own->batch, kernel->most[0])) >= kernel->least[0];) {
    const void* const apart[] = {own->q.data, own->k.data, own->v.data, own->mask.data};
    const void* const packed[] = {own->q.data, own->mask.data};
    const i64 sizes[] = {chunk, own->queries, own->keys};
    wt_run_kernel(call, own->form.is_packed ? packed : apart, own->out.data, sizes, &call->pool);
    wt_strided* const tensors[] = {&own->q, &own->k, &own->v, &own->mask, &own->out};
    for (int i = 0; i < 5; ++i) tensors[i]->data += chunk * tensors[i]->batch;
    own->batch -= chunk;
  }
}

void wt_attend(wt_call* call) {
  const wt_attention form = call->layer->attention;
  const wt_kernel* const kernel = call->layer->kernel;
  wt_operands own = {form};
  if (!read_operands(call->inputs, &own)) return wt_fail(call, "q, k and v do not match");
  const bool takes_mask = !wt_is_given(&call->inputs[3]) || read_mask(call, &call->inputs[3], &own);
  wt_tensor result = {.rank = 4, .shape = {own.batch, own.queries, form.heads, form.head_dim}};
  if (form.q_is_bhld) result.shape[1] = form.heads, result.shape[2] = own.queries;
  own.out =
      strided(wt_output(call, 0, &result), form.heads, own.queries, form.head_dim, form.q_is_bhld);
  if (!own.out.data || call->failure) return;
  const bool takes_keys = form.is_packed || wt_in_range(kernel, 2, own.keys);
  if (takes_mask && takes_keys && wt_in_range(kernel, 1, own.queries)) run_batch(call, &own);
  wt_attend_plainly(call, &own);
}
