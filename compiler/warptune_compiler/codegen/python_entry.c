/* A function that Python calls directly, compiled into every CPU bundle. It takes a call on NumPy
 * arrays like those of an earlier call. warptune/internal/fast_call.py writes the table that it
 * reads, whose format is fixed by the name of the symbol at the end.
 * It needs no headers: it uses CPython's stable ABI, and the fields that NumPy's macros read. */
typedef long long entry_word;

#define PYTHON __attribute__((weak))
PYTHON char* PyBytes_AsString(void*);
PYTHON void* PyDict_GetItem(void*, void*);
PYTHON long PyDict_Size(void*);
PYTHON void* PyLong_AsVoidPtr(void*);
PYTHON void* PyBool_FromLong(long);
PYTHON void* PyEval_SaveThread(void);
PYTHON void PyEval_RestoreThread(void*);

struct entry_array { /* what follows an array's object head */
  void* data;
  int rank;
  const entry_word *shape, *strides;
  void *base, *dtype;
  int flags;
};

enum { CONTIGUOUS = 0x1, ALIGNED = 0x100, WRITEABLE = 0x400, METH_FASTCALL = 0x80 };

/* The array's address, or 0 if it is not as `described`: by its dtype, rank and shape. */
static entry_word entry_address(const char* object, const entry_word* python, int flags,
                                const entry_word* described) {
  const entry_word head_bytes = python[0], array_type = python[1];
  if (!object || ((const entry_word*)(object + head_bytes))[-1] != array_type) return 0;
  const struct entry_array* array = (const void*)(object + head_bytes);
  if ((entry_word)array->dtype != described[0] || array->rank != described[1]) return 0;
  for (int axis = 0; axis < array->rank; ++axis)
    if (array->shape[axis] != described[2 + axis]) return 0;
  return (array->flags & flags) == flags ? (entry_word)array->data : 0;
}

/* (inputs by name, out[, the workspace's address]): True if it ran, else it has done nothing. */
static void* entry_call(void* table, void* const* given, long count) {
  const entry_word* const python = (const entry_word*)PyBytes_AsString(table);
  const entry_word* word = python + 2;
  const entry_word tensors = *word++; /* the result first */
  if (PyDict_Size(given[0]) != tensors - 1) return PyBool_FromLong(0);
  entry_word bases[2 + tensors], out_bytes = 0;
  bases[0] = 0;
  bases[1] = count > 2 ? (entry_word)PyLong_AsVoidPtr(given[2]) : 0;
  for (entry_word i = 0; i < tensors; ++i, word += 4 + word[3]) { /* name, bytes, dtype, rank... */
    const char* object = i ? PyDict_GetItem(given[0], (void*)word[0]) : given[1];
    const int flags = CONTIGUOUS | ALIGNED | (i ? 0 : WRITEABLE);
    const entry_word start = bases[2 + i] = entry_address(object, python, flags, word + 2);
    if (!i) out_bytes = word[1];
    const int overlaps = i && start < bases[2] + out_bytes && bases[2] < start + word[1];
    if (!start || overlaps) return PyBool_FromLong(0);
  }
  void* const thread = PyEval_SaveThread();
  for (entry_word launches = *word++; launches; --launches) {
    void (*const kernel)(const entry_word*) = (void (*)(const entry_word*))*word++;
    const entry_word length = *word++;
    entry_word arguments[length + 1];
    for (entry_word i = 0; i < length; ++i, word += 2) arguments[i] = bases[word[0]] + word[1];
    kernel(arguments);
  }
  PyEval_RestoreThread(thread);
  return PyBool_FromLong(1);
}

struct { /* a PyMethodDef */
  const char* name;
  void* (*function)(void*, void* const*, long);
  int flags;
  const char* documentation;
} warptune_call_1 = {"call", entry_call, METH_FASTCALL, 0};
