/* What the operators share: their layers, their tensors, scratch memory and the host's threads. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#include "ort_entries.h"

typedef long long i64;

typedef struct OrtApi OrtApi;
typedef struct OrtApiBase OrtApiBase;
typedef struct OrtCustomOp OrtCustomOp;
typedef struct OrtCustomOpDomain OrtCustomOpDomain;
typedef struct OrtKernelContext OrtKernelContext;
typedef struct OrtKernelInfo OrtKernelInfo;
typedef struct OrtSessionOptions OrtSessionOptions;
typedef struct OrtStatus OrtStatus;
typedef struct OrtTensorTypeAndShapeInfo OrtTensorTypeAndShapeInfo;
typedef struct OrtValue OrtValue;
typedef int OrtErrorCode, OrtMemType, ONNXTensorElementDataType;
typedef int OrtCustomOpInputOutputCharacteristic;

#define WT_DECLARE(position, name, result, parameters) result(*name) parameters;
extern struct wt_api {
  WT_ORT_API(WT_DECLARE)
} ort;

/* A host's threads, as the kernels declare it. */
typedef struct wt_pool {
  i64 threads;
  void (*run)(const struct wt_pool* pool, void (*share)(void*, size_t), void* state, i64 count);
} wt_pool;

/* The arguments of one run of a tuned kernel. */
typedef struct {
  const char* packed;
  const void* const* inputs; /* those that are not weights, in the signature's order */
  void* out;
  const i64* sizes;
  char* workspace;
  const wt_pool* pool;
} wt_arguments;

/* A bundle. Its operator says which dimensions its sizes stand for. */
typedef struct {
  i64 least[3], most[3];
  i64 threads, weight_bytes;
  void (*pack)(const char* weights, char* packed);
  i64 (*workspace_bytes)(const i64* sizes);
  void (*run)(const wt_arguments* call);
} wt_kernel;

/* A window's positions along one axis of an image. `size` is the one that the kernel was tuned for.
 */
typedef struct {
  i64 size, taps, stride, dilation, pad_before, pad_after;
} wt_axis;

typedef struct {
  i64 heads, kv_heads, head_dim;
  i64 window; /* 0 for none */
  float scale;
  bool is_causal, is_packed;
  bool q_is_bhld, kv_is_bhld; /* or else blhd */
  bool mask_has_batch, mask_has_heads, mask_has_queries;
  bool rotates_pairs; /* neighbours, and not the two halves */
} wt_attention;

/* One node of the graph. */
typedef struct {
  const char* name;
  const wt_kernel* kernel; /* null for an operator that has none */
  i64 weights_number;      /* the same for layers that share their weights */
  i64 weights_at, packed_at;
  i64 in_channels, out_channels;
  bool has_residual;
  wt_axis height, width;
  wt_attention attention;
  float epsilon;
  bool is_centred;
} wt_layer;

/* These are generated for each model. */
extern const char wt_domain[];
extern const char* const wt_weights;
extern const wt_layer wt_layers[];
extern const i64 wt_layer_count, wt_packed_bytes;
extern bool wt_is_packed[]; /* by `weights_number` */
const char* wt_missing_instructions(void);

enum { WT_MOST_AXES = 16, WT_MOST_INPUTS = 9 };

typedef struct {
  void* data;
  int rank; /* -1 for an input that is left out */
  int64_t shape[WT_MOST_AXES];
  i64 count;
} wt_tensor;

/* One run of one node. */
typedef struct {
  wt_pool pool; /* first, so that a pool leads to its call */
  const wt_layer* layer;
  OrtKernelContext* context;
  wt_tensor inputs[WT_MOST_INPUTS];
  OrtStatus* _Atomic failure;
} wt_call;

void wt_product(wt_call* call), wt_convolution(wt_call* call), wt_max_pool(wt_call* call);
void wt_attend(wt_call* call), wt_group_query_attend(wt_call* call), wt_normalize(wt_call* call);

OrtStatus* wt_open_layer(const OrtKernelInfo* info, const wt_layer** layer);
void wt_close_layer(void);
OrtStatus* wt_compute(const wt_layer* layer, OrtKernelContext* context, void (*compute)(wt_call*));

/* Makes the run fail with this reason, unless it has one. */
void wt_fail(wt_call* call, const char* reason);

/* Allocates a result of that tensor's shape. Null if it failed, or if the result is empty. */
float* wt_output(wt_call* call, int position, const wt_tensor* like);

/* Memory that is given back at the end of the variable's scope. Null if the run has failed. */
#define WT_SCRATCH __attribute__((cleanup(wt_give_back)))
void* wt_borrow(wt_call* call, i64 bytes);
void wt_give_back(void* variable);

/* Runs the layer's kernel at sizes within its ranges. With a null pool it runs on this thread. */
void wt_run_kernel(wt_call* call, const void* const* inputs, void* out, const i64* sizes,
                   const wt_pool* pool);

/* Calls `run(state, first, end)` over `count` items of that many elements each. Work that is worth
 * it is shared among the host's threads. */
void wt_parallel(wt_call* call, void (*run)(void*, i64, i64), void* state, i64 count, i64 elements);

static inline i64 wt_min(i64 x, i64 y) { return x < y ? x : y; }
static inline i64 wt_max(i64 x, i64 y) { return x < y ? y : x; }

static inline bool wt_is_given(const wt_tensor* tensor) { return tensor->rank >= 0; }

static inline bool wt_same_shape(const wt_tensor* x, const wt_tensor* y) {
  return x->rank == y->rank && !memcmp(x->shape, y->shape, x->rank * sizeof *x->shape);
}

static inline bool wt_in_range(const wt_kernel* kernel, int dimension, i64 size) {
  return kernel->least[dimension] <= size && size <= kernel->most[dimension];
}
