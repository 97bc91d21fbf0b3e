/* Runs a bound kernel, on the CPU or a GPU, with no Python. native_call.py writes the tables that
 * this reads, and describes them. */
#include <pthread.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>

typedef int64_t word;
typedef const word* cursor;

enum { NUMBER, VALUE, KEY, ADD, SUBTRACT, MULTIPLY, DIVIDE, REMAINDER, LEAST, GREATEST, LESS,
       AT_MOST, EQUAL, AND, OR };
enum { ALIGN = 256, MOST_BUFFERS = 32, MOST_AXES = 5, OUT_OF_MEMORY = 2, BAD_SIZE = -1 };

/* The parts of CUDA's driver interface that a launch needs, so that this needs no toolkit. */
typedef struct { _Alignas(128) char bytes[128]; } tensor_map;
typedef struct { int id, padding, value[16]; } launch_attribute;
typedef struct {
  unsigned grid[3], block[3], shared_bytes;
  void* stream;
  launch_attribute* attributes;
  unsigned attribute_count;
} launch_config;
enum { PROGRAMMATIC_STREAM_SERIALIZATION = 6, L2_PROMOTION_128B = 2 };

typedef struct {
  word tensors, sizes;
  word split_size, split_step; /* which size may be run in parts, and how much a part takes */
  const word* split_bytes;     /* for each tensor, how far one unit of that size moves it */
  const cursor* plans;         /* ends with null */
  void (*set_limit)(unsigned, unsigned); /* these four are null unless the code's threads are fixed */
  int (*thread_limit)(void), (*most_threads)(void), (*processors)(void);
  void* context;               /* null on the CPU, and so are the rest */
  int (*push_context)(void*);
  int (*pop_context)(void**);
  int (*launch)(const launch_config*, word, void**, void**);
  int (*encode_tiled)(tensor_map*, int, unsigned, word, const word*, const word*, const int*,
                      const int*, int, int, int, int);
  int (*encode_im2col)(tensor_map*, int, unsigned, word, const word*, const word*, const int*,
                       const int*, unsigned, unsigned, const int*, int, int, int, int);
} call;

static pthread_key_t workspaces;
static uint64_t keys_drawn;

__attribute__((constructor)) static void start(void) {
  pthread_key_create(&workspaces, free);
  (void)!getrandom(&keys_drawn, sizeof keys_drawn, 0);
}

/* One for each thread, shared by all CPU kernels. Its size is in the word before it starts. */
static word thread_workspace(word bytes) {
  word* block = pthread_getspecific(workspaces);
  if (!block || block[0] < bytes) {
    free(block);
    block = aligned_alloc(ALIGN, (bytes + 2 * ALIGN - 1) / ALIGN * ALIGN);
    pthread_setspecific(workspaces, block);
    if (!block) return 0;
    block[0] = bytes;
  }
  return (word)block + ALIGN;
}

static word least(word a, word b) { return a < b ? a : b; }

static word new_key(void) {
  const uint64_t odd = 0x9e3779b97f4a7c15u;
  const uint64_t mixed = __atomic_add_fetch(&keys_drawn, 1, __ATOMIC_RELAXED) * odd;
  return (word)((mixed ^ mixed >> 32) * odd);
}

/* Reads one expression, and moves past it. Division rounds down, as in Python. */
static word evaluate(cursor* at, const word* values) {
  const word op = *(*at)++;
  if (op == NUMBER) return *(*at)++;
  if (op == VALUE) return values[*(*at)++];
  if (op == KEY) return new_key();
  const word a = evaluate(at, values), b = evaluate(at, values);
  switch (op) {
    case ADD: return a + b;
    case SUBTRACT: return a - b;
    case MULTIPLY: return a * b;
    case DIVIDE: return a / b - (a % b && (a < 0) != (b < 0));
    case REMAINDER: return (a % b + b) % b;
    case LEAST: return least(a, b);
    case GREATEST: return a > b ? a : b;
    case LESS: return a < b;
    case AT_MOST: return a <= b;
    case EQUAL: return a == b;
    case AND: return a & b;
    default: return a | b;
  }
}

static void read_words(cursor* at, const word* values, word* into) {
  for (word left = *(*at)++; left; --left) *into++ = evaluate(at, values);
}

static void read_ints(cursor* at, int* into) {
  for (word left = *(*at)++; left; --left) *into++ = (int)*(*at)++;
}

/* The first plan that holds, from just after its condition; or null. */
static cursor find_plan(const call* c, const word* values) {
  for (const cursor* each = c->plans; *each; ++each) {
    cursor at = *each;
    if (evaluate(&at, values)) return at;
  }
  return NULL;
}

/* Writes each buffer's offset, and returns the bytes of them all. */
static word lay_out(cursor* at, const word* values, word* offsets) {
  word end = 0;
  for (word left = *(*at)++; left; --left) {
    *offsets++ = end;
    end += (evaluate(at, values) + ALIGN - 1) / ALIGN * ALIGN;
  }
  return end;
}

static int encode_map(const call* c, cursor* at, const word* values, word address, tensor_map* map) {
  word extents[MOST_AXES], strides[MOST_AXES];
  int box[MOST_AXES], steps[MOST_AXES], lower[MOST_AXES], upper[MOST_AXES];
  const word is_im2col = *(*at)++, type = *(*at)++, swizzle = *(*at)++, rank = **at;
  read_words(at, values, extents), read_words(at, values, strides);
  read_ints(at, box), read_ints(at, steps), read_ints(at, lower), read_ints(at, upper);
  if (is_im2col)
    return c->encode_im2col(map, type, rank, address, extents, strides, lower, upper, box[0],
                            box[1], steps, 0, swizzle, L2_PROMOTION_128B, 0);
  return c->encode_tiled(map, type, rank, address, extents, strides, box, steps, 0, swizzle,
                         L2_PROMOTION_128B, 0);
}

static int launch_on_gpu(const call* c, cursor* at, const word* values, word function,
                         word* arguments, word count, void* stream) {
  const word blocks = evaluate(at, values), threads = *(*at)++, shared_bytes = *(*at)++;
  const word overlaps = *(*at)++, map_count = *(*at)++;
  tensor_map maps[map_count + 1];
  void* places[count + 1]; /* a 32-bit size is the low half of its word */
  for (word i = 0; i < count; ++i) places[i] = &arguments[i];
  for (word m = 0; m < map_count; ++m) {
    const word i = *(*at)++;
    const int status = encode_map(c, at, values, arguments[i], places[i] = &maps[m]);
    if (status) return status;
  }
  if (blocks > INT32_MAX) return BAD_SIZE;
  launch_attribute early = {.id = PROGRAMMATIC_STREAM_SERIALIZATION, .value = {1}};
  const launch_config config = {{blocks, 1, 1}, {threads, 1, 1}, shared_bytes, stream, &early, overlaps};
  return c->launch(&config, function, places, NULL);
}

/* `values` has room for the workspace's buffers after the tensors and the sizes. */
static int run_plan(const call* c, word* values, word workspace, void* stream) {
  cursor at = find_plan(c, values);
  if (!at) return BAD_SIZE;
  word* const buffers = values + c->tensors + c->sizes;
  const word buffer_count = *at, bytes = lay_out(&at, values, buffers);
  if (!c->context && !(workspace = thread_workspace(bytes))) return OUT_OF_MEMORY;
  for (word i = 0; i < buffer_count; ++i) buffers[i] += workspace;
  for (word launches = *at++; launches; --launches) {
    const word function = *at++, count = *at;
    word arguments[count + 1];
    read_words(&at, values, arguments);
    if (!c->context) {
      ((void (*)(const word*))function)(arguments);
      continue;
    }
    const int status = launch_on_gpu(c, &at, values, function, arguments, count, stream);
    if (status) return status;
  }
  return 0;
}

/* Fills `values` for the part of a call that begins at `start`. Returns 0 if there is none. */
static int take_part(const call* c, const word* given, word start, word* values) {
  memcpy(values, given, sizeof(word) * (c->tensors + c->sizes));
  if (!c->split_bytes) return !start;
  word* const size = &values[c->tensors + c->split_size];
  *size = least(*size - start, c->split_step);
  for (word i = 0; i < c->tensors; ++i) values[i] += start * c->split_bytes[i];
  return *size > 0;
}

/* The bytes that `warptune_run` needs as a workspace on a GPU. */
word warptune_workspace_bytes(const call* c, const word* given) {
  word values[c->tensors + c->sizes], offsets[MOST_BUFFERS], most = 0;
  for (word start = 0; take_part(c, given, start, values); start += c->split_step) {
    cursor at = find_plan(c, values);
    const word bytes = at ? lay_out(&at, values, offsets) : 0;
    most = bytes > most ? bytes : most;
  }
  return most;
}

/* `given` has the inputs' addresses, the result's, and the dynamic sizes. A GPU's workspace must be
 * aligned to 256 bytes. Returns 0, BAD_SIZE, or one of the driver's codes, such as OUT_OF_MEMORY. */
int warptune_run(const call* c, const word* given, word workspace, void* stream) {
  word values[c->tensors + c->sizes + MOST_BUFFERS];
  void* popped;
  int status = c->context ? c->push_context(c->context) : 0;
  if (status) return status;
  const int limit = c->set_limit ? c->thread_limit() : 0;
  if (limit) c->set_limit(0, least(limit, least(c->most_threads(), c->processors())));
  for (word start = 0; !status && take_part(c, given, start, values); start += c->split_step)
    status = run_plan(c, values, workspace, stream);
  if (limit) c->set_limit(0, limit);
  if (c->context) c->pop_context(&popped);
  return status;
}
