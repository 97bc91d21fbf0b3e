/* ONNX Runtime's GroupQueryAttention: rotates q and k, appends k and v to the cache, and attends.
 *
 * The kernel runs once for each kv head, on the filled part of that head's cache. So it need not
 * know the cache's capacity, which the application chooses. */
#include "attention.h"

enum { Q, K, V, PAST_K, PAST_V, LAST_POSITIONS, TOTAL_LENGTH, COS, SIN };

typedef struct {
  wt_call* call;
  wt_attention form;
  i64 queries, group, angles; /* `angles` is half of a head's rotated elements */
  bool is_first_prompt;
  wt_strided q, k, v, cache_k, cache_v;
  float *rotated, *attended; /* as [batch, kv head, query, head of the group, head_dim] */
  float* out;
} step;

/* The positions that this sequence's cache held before the call. */
static i64 past_length(const step* own, i64 batch) {
  const int32_t* const last = own->call->inputs[LAST_POSITIONS].data;
  return own->is_first_prompt ? 0 : (i64)last[batch] + 1 - own->queries;
}

static void rotate(const step* own, float* restrict to, const float* restrict x, i64 position) {
  const i64 angles = own->angles;
  memcpy(to + 2 * angles, x + 2 * angles, (own->form.head_dim - 2 * angles) * sizeof(float));
  if (!angles) return;
  const float* const cos = (const float*)own->call->inputs[COS].data + position * angles;
  const float* const sin = (const float*)own->call->inputs[SIN].data + position * angles;
  if (own->form.rotates_pairs)
    for (i64 i = 0; i < angles; ++i) {
      to[2 * i] = x[2 * i] * cos[i] - x[2 * i + 1] * sin[i];
      to[2 * i + 1] = x[2 * i + 1] * cos[i] + x[2 * i] * sin[i];
    }
  else
    for (i64 i = 0; i < angles; ++i) {
      to[i] = x[i] * cos[i] - x[angles + i] * sin[i];
      to[angles + i] = x[angles + i] * cos[i] + x[i] * sin[i];
    }
}

/* A row is one query of one kv head of one sequence, in the order of `rotated`. */
static void rotate_and_append(void* state, i64 first, i64 end) {
  const step* const own = state;
  const i64 d = own->form.head_dim;
  for (i64 row = first; row < end; ++row) {
    const i64 query = row % own->queries, head = row / own->queries % own->form.kv_heads;
    const i64 batch = row / own->queries / own->form.kv_heads, at = past_length(own, batch) + query;
    for (i64 i = 0; i < own->group; ++i)
      rotate(own, own->rotated + (row * own->group + i) * d,
             wt_row(own->q, batch, head * own->group + i, query), at);
    rotate(own, wt_row(own->cache_k, batch, head, at), wt_row(own->k, batch, head, query), at);
    memcpy(wt_row(own->cache_v, batch, head, at), wt_row(own->v, batch, head, query),
           d * sizeof(float));
  }
}

static void write_rows(void* state, i64 first, i64 end) {
  const step* const own = state;
  const i64 width = own->group * own->form.head_dim, heads = own->form.kv_heads;
  for (i64 row = first; row < end; ++row) {
    const i64 query = row % own->queries, head = row / own->queries % heads;
    const i64 position = row / own->queries / heads * own->queries + query;
    memcpy(own->out + (position * heads + head) * width, own->attended + row * width,
           width * sizeof(float));
  }
}

/* `unit` counts the kv heads of all sequences. A long prompt is taken a chunk at a time. */
static void attend_head(const step* own, i64 unit, const wt_pool* pool) {
  const wt_kernel* const kernel = own->call->layer->kernel;
  const i64 batch = unit / own->form.kv_heads, head = unit % own->form.kv_heads;
  const i64 d = own->form.head_dim, width = own->group * d;
  for (i64 first = 0, count; (count = wt_min(own->queries - first, kernel->most[1]));
       first += count) {
    const i64 at = (unit * own->queries + first) * width;
    wt_operands chunk = {own->form,
                         .batch = 1,
                         .queries = count,
                         .keys = past_length(own, batch) + first + count,
                         .q = {own->rotated + at, 0, d, width},
                         .out = {own->attended + at, 0, d, width},
                         .k = {wt_row(own->cache_k, batch, head, 0), 0, 0, d},
                         .v = {wt_row(own->cache_v, batch, head, 0), 0, 0, d}};
    chunk.form.heads = own->group, chunk.form.kv_heads = 1;
    if (wt_in_range(kernel, 1, count) && wt_in_range(kernel, 2, chunk.keys))
      wt_run_kernel(own->call, (const void*[]){chunk.q.data, chunk.k.data, chunk.v.data},
                    chunk.out.data, (i64[]){1, count, chunk.keys}, pool);
    else
      wt_attend_plainly(own->call, &chunk);
  }
}

static void attend_head_alone(void* state, size_t unit) { attend_head(state, unit, NULL); }

/* Whole rounds of heads get a thread each. The heads that are left share all threads. */
static void attend_heads(step* own, i64 batch) {
  wt_call* const call = own->call;
  const wt_kernel* const kernel = call->layer->kernel;
  const i64 units = batch * own->form.kv_heads;
  const bool is_tuned = kernel->least[1] == 1 && kernel->least[2] == 1 &&
                        *(const int32_t*)call->inputs[TOTAL_LENGTH].data <= kernel->most[2];
  const i64 alone = is_tuned ? units - units % kernel->threads : 0;
  if (alone) call->pool.run(&call->pool, attend_head_alone, own, alone);
  for (i64 unit = alone; unit < units; ++unit) attend_head(own, unit, &call->pool);
}

static bool has_shape(const wt_tensor* tensor, i64 batch, i64 length, i64 width) {
  return wt_same_shape(tensor, &(wt_tensor){.rank = 3, .shape = {batch, length, width}});
}

static bool read_operands(const wt_tensor* inputs, step* own) {
  const wt_attention form = own->form;
  const i64 batch = inputs[Q].shape[0], length = own->queries, d = form.head_dim;
  const i64 kv_width = form.kv_heads * d,
            width = form.heads * d + (form.is_packed ? 2 * kv_width : 0);
  own->q = own->k = own->v = (wt_strided){inputs[Q].data, length * width, d, width};
  if (form.is_packed) {
    own->k.data += form.heads * d, own->v.data += form.heads * d + kv_width;
  } else {
    own->k = own->v = (wt_strided){inputs[K].data, length * kv_width, d, kv_width};
    own->v.data = inputs[V].data;
    if (!has_shape(&inputs[K], batch, length, kv_width) || !wt_same_shape(&inputs[K], &inputs[V]))
      return false;
  }
  const wt_tensor cache = {.rank = 4, .shape = {batch, form.kv_heads, inputs[PAST_K].shape[2], d}};
  return has_shape(&inputs[Q], batch, length, width) && wt_same_shape(&inputs[PAST_K], &cache) &&
         wt_same_shape(&inputs[PAST_V], &cache) && inputs[LAST_POSITIONS].count == batch &&
         inputs[TOTAL_LENGTH].count == 1;
}

/* The reason why the lengths, which are data, would lead outside a tensor; or null. */
static const char* check_lengths(const step* own, i64 total) {
  const wt_tensor *const inputs = own->call->inputs, *const cos = &inputs[COS];
  if (wt_is_given(cos) &&
      (cos->rank != 2 || !wt_same_shape(cos, &inputs[SIN]) || 2 * own->angles > own->form.head_dim))
    return "its tables of cosines and sines do not match its heads";
  for (i64 batch = 0; batch < inputs[Q].shape[0]; ++batch) {
    const i64 past = past_length(own, batch), end = past + own->queries;
    if (past < 0 || past > inputs[PAST_K].shape[2] || end > total)
      return "a sequence's length does not fit its cache";
    if (own->angles && end > cos->shape[0]) return "a sequence is longer than its rotary embedding";
  }
  return NULL;
}

/* The new cache. Where the application has bound it to the old one, nothing is copied. */
static wt_strided present_cache(const step* own, int position, const wt_tensor* past, i64 total) {
  wt_tensor shape = *past;
  const i64 d = own->form.head_dim, heads = own->form.kv_heads;
  const i64 capacity = shape.shape[2] = wt_max(total, past->shape[2]);
  const wt_strided cache = {wt_output(own->call, position, &shape), heads * capacity * d,
                            capacity * d, d};
  if (!cache.data || cache.data == past->data) return cache;
  for (i64 unit = 0; unit < past->shape[0] * heads; ++unit) {
    const i64 kept = past_length(own, unit / heads) * d;
    float* const to = wt_row(cache, 0, unit, 0);
    if (kept) memcpy(to, (float*)past->data + unit * past->shape[2] * d, kept * sizeof(float));
    memset(to + kept, 0, (cache.head - kept) * sizeof(float));
  }
  return cache;
}

void wt_group_query_attend(wt_call* call) {
  const wt_tensor* const inputs = call->inputs;
  const wt_attention form = call->layer->attention;
  step own = {call, form, inputs[Q].shape[1], form.heads / form.kv_heads, inputs[COS].shape[1]};
  if (!read_operands(inputs, &own)) return wt_fail(call, "its inputs' shapes do not match");
  const i64 batch = inputs[Q].shape[0], total = *(const int32_t*)inputs[TOTAL_LENGTH].data;
  own.is_first_prompt = own.queries == total;
  const char* const problem = check_lengths(&own, total);
  if (problem) return wt_fail(call, problem);
  own.cache_k = present_cache(&own, 1, &inputs[PAST_K], total);
  own.cache_v = present_cache(&own, 2, &inputs[PAST_V], total);
  own.out = wt_output(
      call, 0, &(wt_tensor){.rank = 3, .shape = {batch, own.queries, form.heads * form.head_dim}});
  if (!own.out || call->failure) return;

  const i64 rows = batch * form.kv_heads * own.queries, width = own.group * form.head_dim;
  WT_SCRATCH float* scratch = wt_borrow(call, 2 * rows * width * sizeof(float));
  if (!scratch) return;
  own.rotated = scratch, own.attended = scratch + rows * width;
  wt_parallel(call, rotate_and_append, &own, rows, width);
  attend_heads(&own, batch);
  wt_parallel(call, write_rows, &own, rows, width);
}
