/* Runs a bound CPU kernel with no Python. native_call.py writes the tables that it reads. */
#include <pthread.h>
#include <stdint.h>
#include <stdlib.h>

enum { MOST_ARGUMENTS = 64, ALIGN = 256 };
static pthread_key_t workspaces;

__attribute__((constructor)) static void start(void) { pthread_key_create(&workspaces, free); }

/* One for each thread, shared by all kernels. Its size is in the word before it starts. */
static int64_t workspace_of(int64_t bytes) {
  int64_t* block = pthread_getspecific(workspaces);
  if (!block || block[0] < bytes) {
    free(block);
    block = aligned_alloc(ALIGN, (bytes + 2 * ALIGN - 1) / ALIGN * ALIGN);
    pthread_setspecific(workspaces, block);
    if (!block) return 0;
    block[0] = bytes;
  }
  return (int64_t)block + ALIGN;
}

/* `routes[size]` is: the workspace's bytes; the count of launches; and for each launch its function,
 * its count of arguments, and for each of those a place in `bases` and a number to add to that.
 * Returns 1 if there is no memory for the workspace. */
int warptune_run(const int64_t* const* routes, void* x, void* residual, void* out, int64_t size) {
  const int64_t* word = routes[size];
  const int64_t workspace = workspace_of(*word++);
  const int64_t bases[] = {0, (int64_t)x, (int64_t)residual, (int64_t)out, size, workspace};
  if (!workspace) return 1;
  for (int64_t launches = *word++; launches; --launches) {
    void (*const kernel)(const int64_t*) = (void (*)(const int64_t*))*word++;
    const int64_t count = *word++;
    int64_t arguments[MOST_ARGUMENTS];
    for (int64_t i = 0; i < count; ++i, word += 2) arguments[i] = bases[word[0]] + word[1];
    kernel(arguments);
  }
  return 0;
}
