/* Registers the operators with ONNX Runtime. This file is compiled for any CPU of its architecture,
 * so that it can refuse one that lacks the kernels' instructions. */
#include <pthread.h>
#include <stdlib.h>

#include "runtime.h"

struct wt_api ort;

struct OrtCustomOp {
  union {
    uint32_t version;
    void* entries[WT_ORT_OPERATOR_WORDS];
  };
  const char* name;
  void (*compute)(wt_call*);
  const char* inputs; /* a letter for each: f is float32, i is int32, and ? is optional float32 */
  const char* outputs;
};

static OrtCustomOp operators[] = {
    {.name = "Product", wt_product, "f?", "f"},
    {.name = "Convolution", wt_convolution, "f?", "f"},
    {.name = "MaxPool", wt_max_pool, "f", "f"},
    {.name = "Normalization", wt_normalize, "ff?", "f"},
    {.name = "Attention", wt_attend, "f???", "f"},
    {.name = "GroupQueryAttention", wt_group_query_attend, "f??ffii??", "fff"},
};

typedef struct {
  const wt_layer* layer;
  void (*compute)(wt_call*);
} wt_node;

static int type_of(char letter) { return letter == 'i' ? WT_ORT_INT32 : WT_ORT_FLOAT; }
static int need_of(char letter) { return letter == '?' ? WT_ORT_OPTIONAL : WT_ORT_REQUIRED; }

static const char* GetName(const OrtCustomOp* op) { return op->name; }
static const char* GetExecutionProviderType(const OrtCustomOp* op) { return NULL; /* the CPU */ }
static size_t GetInputTypeCount(const OrtCustomOp* op) { return strlen(op->inputs); }
static size_t GetOutputTypeCount(const OrtCustomOp* op) { return strlen(op->outputs); }
static int GetInputType(const OrtCustomOp* op, size_t i) { return type_of(op->inputs[i]); }
static int GetOutputType(const OrtCustomOp* op, size_t i) { return type_of(op->outputs[i]); }
static int GetInputCharacteristic(const OrtCustomOp* op, size_t i) {
  return need_of(op->inputs[i]);
}
static int GetOutputCharacteristic(const OrtCustomOp* op, size_t i) {
  return need_of(op->outputs[i]);
}
static int GetInputMemoryType(const OrtCustomOp* op, size_t i) { return WT_ORT_DEFAULT_MEMORY; }

static OrtStatus* CreateKernelV2(const OrtCustomOp* op, const OrtApi* api,
                                 const OrtKernelInfo* info, void** kernel) {
  wt_node* const node = malloc(sizeof *node);
  if (!node) return ort.CreateStatus(WT_ORT_FAIL, "warptune: out of memory");
  node->compute = op->compute;
  OrtStatus* const failure = wt_open_layer(info, &node->layer);
  if (failure) free(node);
  *kernel = failure ? NULL : node;
  return failure;
}

static OrtStatus* KernelComputeV2(void* kernel, OrtKernelContext* context) {
  const wt_node* const node = kernel;
  return wt_compute(node->layer, context, node->compute);
}

static void KernelDestroy(void* kernel) {
  if (kernel) wt_close_layer();
  free(kernel);
}

/* Sessions read the domain for as long as they live, so there is one, and it is never released. */
static OrtCustomOpDomain* domain;

static OrtStatus* create_domain(void* const* api) {
#define READ(position, name, result, parameters) ort.name = api[position];
  WT_ORT_API(READ)
  const char* const missing = wt_missing_instructions();
  if (missing) return ort.CreateStatus(WT_ORT_FAIL, missing);
  OrtCustomOpDomain* created;
  OrtStatus* failure = ort.CreateCustomOpDomain(wt_domain, &created);
  for (size_t i = 0; !failure && i < sizeof operators / sizeof *operators; ++i) {
    operators[i].version = WT_ORT_VERSION;
#define FILL(position, name, result, parameters) \
  operators[i].entries[position] = (result(*) parameters){name};
    WT_ORT_OPERATOR(FILL)
    failure = ort.CustomOpDomain_Add(created, &operators[i]);
  }
  if (!failure) domain = created;
  return failure;
}

OrtStatus* RegisterCustomOps(OrtSessionOptions* options, const OrtApiBase* base) {
  static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
  const struct {
    WT_ORT_BASE(WT_DECLARE)
  }* const table = (const void*)base;
  const OrtApi* const api = table->GetApi(WT_ORT_VERSION);
  if (!api) {
    __typeof__(ort.CreateStatus) const* const first_entry = (const void*)table->GetApi(1);
    return (*first_entry)(WT_ORT_FAIL, "warptune: this model needs ONNX Runtime 1.17 or later");
  }
  pthread_mutex_lock(&lock);
  OrtStatus* const failure = domain ? NULL : create_domain((void* const*)api);
  pthread_mutex_unlock(&lock);
  return failure ? failure : ort.AddCustomOpDomain(options, domain);
}
