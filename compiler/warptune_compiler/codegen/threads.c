/* A host's own threads. `run` must call `share(launch, i)` once for each i under `count`, on any
 * of them and in any order, and return when all have ended. `count` is at most `threads`. */
typedef struct wt_pool {
  i64 threads;
  void (*run)(const struct wt_pool* pool, void (*share)(void*, unsigned long), void* launch,
              i64 count);
} wt_pool;

typedef struct { _Alignas(128) i64 taken; } wt_counter;

typedef struct {
  void (*run_blocks)(const i64* arguments, i64 first, i64 end, i64 thread);
  const i64* arguments;
  i64 blocks, threads;
  wt_counter* counters; /* one for each share, if threads steal blocks */
} wt_launch;

#ifdef _OPENMP
int omp_get_max_threads(void), omp_get_num_procs(void);
double omp_get_wtime(void);
#endif

/* How many threads OpenMP's settings and the affinity mask allow now. Reading the mask is a system
 * call, which a short kernel would notice, so its answer is kept for 10 ms. */
static inline i64 wt_allowed_threads(void) {
#ifdef _OPENMP
  static __thread struct { double until; int cores; } mask;
  const int threads = omp_get_max_threads();
  const double now = omp_get_wtime();
  if (!mask.cores || now > mask.until) mask.cores = omp_get_num_procs(), mask.until = now + 0.01;
  return threads < mask.cores ? threads : mask.cores;
#else
  return 1;
#endif
}

static inline i64 wt_share_start(const wt_launch* launch, i64 share) {
  return (launch->blocks * share + launch->threads - 1) / launch->threads;
}

/* A thread's share of the blocks is the same in every launch, so it finds their data in its own
 * cache. With counters it then steals from the other shares, a block at a time. */
static inline void wt_run_share(void* state, unsigned long thread) {
  const wt_launch launch = *(const wt_launch*)state;
  for (i64 i = 0; i < launch.threads; ++i) {
    const i64 share = ((i64)thread + i) % launch.threads;
    const i64 first = wt_share_start(&launch, share), end = wt_share_start(&launch, share + 1);
    if (!launch.counters) {
      launch.run_blocks(launch.arguments, first, end, thread);
      return;
    }
    i64* const taken = &launch.counters[share].taken;
    for (i64 block; (block = first + __atomic_fetch_add(taken, 1, __ATOMIC_RELAXED)) < end;)
      launch.run_blocks(launch.arguments, block, block + 1, thread);
  }
}

/* Runs all blocks on `pool`, or with none on OpenMP. `launch.threads` is the most that may run,
 * since the workspace has room for no more. */
static inline void wt_run(wt_launch launch, const wt_pool* pool) {
  const i64 allowed = pool ? pool->threads : wt_allowed_threads();
  if (allowed < launch.threads) launch.threads = allowed;
  if (launch.threads <= 1) {
    launch.run_blocks(launch.arguments, 0, launch.blocks, 0);
  } else if (pool) {
    pool->run(pool, wt_run_share, &launch, launch.threads);
  } else {
#pragma omp parallel for schedule(static, 1) num_threads(launch.threads) firstprivate(launch)
    for (i64 thread = 0; thread < launch.threads; ++thread) wt_run_share(&launch, thread);
  }
}
