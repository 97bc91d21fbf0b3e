/* Packs the weights, lends scratch memory, and runs kernels on ONNX Runtime's threads. */
#include "runtime.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

enum {
  LARGE_PAGE = 2 << 20,
  SCRATCH_ALIGN = 256,
  ELEMENTS_A_SHARE = 8192, /* less takes about as long as handing it to a thread */
  MOST_SHARES = 64,
};

/* Scratch memory starts SCRATCH_ALIGN bytes after this header. */
typedef struct block {
  struct block* next;
  i64 bytes;
} block;

/* Every session of this library in the process shares these, until the last one closes. */
static pthread_mutex_t weights_lock = PTHREAD_MUTEX_INITIALIZER;
static i64 open_layers;
static char *mapping, *packed;
static pthread_mutex_t scratch_lock = PTHREAD_MUTEX_INITIALIZER;
static block* free_blocks;

static bool map_packed_weights(void) {
  const size_t bytes = wt_packed_bytes + LARGE_PAGE;
  mapping = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapping == MAP_FAILED) return false;
  packed = mapping + -(uintptr_t)mapping % LARGE_PAGE;
  madvise(packed, wt_packed_bytes, MADV_HUGEPAGE);
  return true;
}

/* The original weights are part of the library's file, so their pages can be dropped. Those of
 * earlier layers are dropped again, since Linux maps the neighbours of a page that is read. */
static void pack(const wt_layer* layer) {
  const char* const weights = wt_weights + layer->weights_at;
  layer->kernel->pack(weights, packed + layer->packed_at);
  wt_is_packed[layer->weights_number] = true;
  const char* const start = wt_weights + -(uintptr_t)wt_weights % sysconf(_SC_PAGESIZE);
  const i64 bytes = weights + layer->kernel->weight_bytes - start;
  if (bytes > 0) madvise((void*)start, bytes, MADV_DONTNEED);
}

OrtStatus* wt_open_layer(const OrtKernelInfo* info, const wt_layer** layer) {
  int64_t index;
  OrtStatus* const failure = ort.KernelInfoGetAttribute_int64(info, "layer", &index);
  if (failure) return failure;
  if (index < 0 || index >= wt_layer_count)
    return ort.CreateStatus(WT_ORT_FAIL, "warptune: the library has no such layer");
  *layer = &wt_layers[index];
  pthread_mutex_lock(&weights_lock);
  const bool is_mapped = open_layers || map_packed_weights();
  if (is_mapped) {
    ++open_layers;
    if ((*layer)->kernel && !wt_is_packed[(*layer)->weights_number]) pack(*layer);
  }
  pthread_mutex_unlock(&weights_lock);
  return is_mapped ? NULL : ort.CreateStatus(WT_ORT_FAIL, "warptune: no memory for the weights");
}

void wt_close_layer(void) {
  pthread_mutex_lock(&weights_lock);
  if (--open_layers == 0) {
    munmap(mapping, wt_packed_bytes + LARGE_PAGE);
    memset(wt_is_packed, 0, wt_layer_count * sizeof *wt_is_packed);
    for (block* each; (each = free_blocks); free(each)) free_blocks = each->next;
  }
  pthread_mutex_unlock(&weights_lock);
}

/* Keeps the first failure of a call, and says whether there was none here. */
static bool succeeds(wt_call* call, OrtStatus* status) {
  OrtStatus* none = NULL;
  if (status && !atomic_compare_exchange_strong(&call->failure, &none, status))
    ort.ReleaseStatus(status);
  return !status;
}

void wt_fail(wt_call* call, const char* reason) {
  char message[512];
  snprintf(message, sizeof message, "warptune: %s: %s", call->layer->name, reason);
  succeeds(call, ort.CreateStatus(WT_ORT_FAIL, message));
}

/* The block that was given back last is taken first, since it is still in the cache. */
void* wt_borrow(wt_call* call, i64 bytes) {
  pthread_mutex_lock(&scratch_lock);
  block* taken = free_blocks;
  if (taken) free_blocks = taken->next;
  pthread_mutex_unlock(&scratch_lock);
  if (!taken || taken->bytes < bytes) {
    free(taken);
    if (posix_memalign((void**)&taken, SCRATCH_ALIGN, SCRATCH_ALIGN + bytes)) {
      wt_fail(call, "out of memory");
      return NULL;
    }
    taken->bytes = bytes;
  }
  return (char*)taken + SCRATCH_ALIGN;
}

void wt_give_back(void* variable) {
  char* memory;
  memcpy(&memory, variable, sizeof memory);
  if (!memory) return;
  block* const given = (block*)(memory - SCRATCH_ALIGN);
  pthread_mutex_lock(&scratch_lock);
  given->next = free_blocks;
  free_blocks = given;
  pthread_mutex_unlock(&scratch_lock);
}

static void run_on_host(const wt_pool* pool, void (*share)(void*, size_t), void* state, i64 count) {
  wt_call* const call = (wt_call*)pool;
  succeeds(call, ort.KernelContext_ParallelFor(call->context, share, count, 0, state));
}

typedef struct {
  void (*run)(void*, i64, i64);
  void* state;
  i64 count, shares;
} loop;

static void run_share(void* state, size_t share) {
  const loop* const own = state;
  const i64 first = own->count * (i64)share / own->shares;
  own->run(own->state, first, own->count * (i64)(share + 1) / own->shares);
}

void wt_parallel(wt_call* call, void (*run)(void*, i64, i64), void* state, i64 count,
                 i64 elements) {
  const i64 shares = wt_min(wt_min(count, MOST_SHARES), count * elements / ELEMENTS_A_SHARE);
  if (shares <= 1)
    run(state, 0, count);
  else
    run_on_host(&call->pool, run_share, &(loop){run, state, count, shares}, shares);
}

void wt_run_kernel(wt_call* call, const void* const* inputs, void* out, const i64* sizes,
                   const wt_pool* pool) {
  const wt_layer* const layer = call->layer;
  WT_SCRATCH char* workspace = wt_borrow(call, layer->kernel->workspace_bytes(sizes));
  if (!workspace) return;
  layer->kernel->run(
      &(wt_arguments){packed + layer->packed_at, inputs, out, sizes, workspace, pool});
}

static void read_input(wt_call* call, size_t position, wt_tensor* tensor) {
  const OrtValue* value;
  OrtTensorTypeAndShapeInfo* info;
  size_t rank;
  if (!succeeds(call, ort.KernelContext_GetInput(call->context, position, &value)) || !value)
    return;
  if (!succeeds(call, ort.GetTensorTypeAndShape(value, &info))) return;
  if (succeeds(call, ort.GetDimensionsCount(info, &rank)) && rank > WT_MOST_AXES)
    wt_fail(call, "an input has more than 16 axes");
  if (!call->failure && succeeds(call, ort.GetDimensions(info, tensor->shape, rank))) {
    tensor->rank = rank, tensor->count = 1;
    for (size_t axis = 0; axis < rank; ++axis) tensor->count *= tensor->shape[axis];
    succeeds(call, ort.GetTensorMutableData((OrtValue*)value, &tensor->data));
  }
  ort.ReleaseTensorTypeAndShapeInfo(info);
}

float* wt_output(wt_call* call, int position, const wt_tensor* like) {
  OrtValue* value = NULL;
  void* data = NULL;
  succeeds(call,
           ort.KernelContext_GetOutput(call->context, position, like->shape, like->rank, &value));
  for (int axis = 0; axis < like->rank; ++axis)
    if (!like->shape[axis]) return NULL;
  if (value) succeeds(call, ort.GetTensorMutableData(value, &data));
  return data;
}

OrtStatus* wt_compute(const wt_layer* layer, OrtKernelContext* context, void (*compute)(wt_call*)) {
  /* ONNX Runtime does not tell how many threads it has. It runs surplus shares one after another.
   */
  wt_call call = {.pool = {INT32_MAX, run_on_host}, .layer = layer, .context = context};
  size_t given = 0;
  succeeds(&call, ort.KernelContext_GetInputCount(context, &given));
  for (size_t i = 0; i < WT_MOST_INPUTS; ++i) {
    call.inputs[i].rank = -1;
    if (i < given) read_input(&call, i, &call.inputs[i]);
  }
  if (!call.failure) compute(&call);
  return call.failure;
}
