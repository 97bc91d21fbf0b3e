// Known kernels for the CPU.
// LANES, THREADS, CHAINS, STEPS, BF16 and INT8_DOT are defined before this text.

typedef float Vector __attribute__((vector_size(4 * LANES)));
volatile Vector sink, seed;
volatile unsigned long state;

// Every thread follows one chain of dependent steps. That leaves most of a core idle, so a
// sibling hyperthread does not slow it, and it takes as long on every core as on one.
void follow_chain(int threads) {
#pragma omp parallel num_threads(threads)
  {
    unsigned long x = state;
    for (int step = 0; step < 4 * STEPS; ++step) x = x * x + 1;
    state = x;
  }
}

// Every thread does STEPS multiply-adds on each of CHAINS vectors, which stay in registers.
#define DEFINE_MULTIPLY(NAME, STEP)                                               \
  void NAME(void) {                                                               \
    _Pragma("omp parallel num_threads(THREADS)") {                                \
      Vector x[CHAINS], y = seed;                                                 \
      _Pragma("GCC unroll 16") for (int i = 0; i < CHAINS; ++i) x[i] = seed;      \
      for (int step = 0; step < STEPS; ++step)                                    \
        _Pragma("GCC unroll 16") for (int i = 0; i < CHAINS; ++i) STEP;           \
      _Pragma("GCC unroll 16") for (int i = 0; i < CHAINS; ++i) sink = x[i];      \
    }                                                                             \
  }
DEFINE_MULTIPLY(multiply, x[i] = x[i] * y + y)
#if BF16
DEFINE_MULTIPLY(multiply_pairs, __asm__ volatile("vdpbf16ps %1, %1, %0" : "+v"(x[i]) : "v"(y)))
#endif
#if INT8_DOT && defined __aarch64__
DEFINE_MULTIPLY(multiply_bytes, __asm__ volatile(
    ".arch armv8.2-a+dotprod\nsdot %0.4s, %1.16b, %1.16b" : "+w"(x[i]) : "w"(y)))
#elif INT8_DOT && LANES == 16
DEFINE_MULTIPLY(multiply_bytes, __asm__ volatile("vpdpbusd %1, %1, %0" : "+v"(x[i]) : "v"(y)))
#elif INT8_DOT
DEFINE_MULTIPLY(multiply_bytes, __asm__ volatile(
    "%{vex%} vpdpbusd %1, %1, %0" : "+x"(x[i]) : "x"(y)))
#endif
#ifdef __AVX2__
#define MULTIPLY_THEN_ADD(MULTIPLY, ADD) ({                    \
  Vector products;                                             \
  __asm__ volatile(MULTIPLY " %2, %2, %1\n" ADD " %1, %0, %0"  \
                   : "+v"(x[i]), "=&v"(products) : "v"(y));    \
})
DEFINE_MULTIPLY(multiply_16_bits, MULTIPLY_THEN_ADD("vpmaddwd", "vpaddd"))
DEFINE_MULTIPLY(multiply_8_bits, MULTIPLY_THEN_ADD("vpmaddubsw", "vpaddw"))
DEFINE_MULTIPLY(multiply_small_pairs,
                MULTIPLY_THEN_ADD("vpmaddubsw", "vpmaddwd %2, %1, %1\nvpaddd"))
#endif

// Every thread reads STREAMS runs of `length` vectors side by side, `repeats` times over.
#define DEFINE_READ(STREAMS)                                                  \
  void read_##STREAMS(const Vector* data, long length, long repeats) {        \
    _Pragma("omp parallel for num_threads(THREADS)")                          \
    for (int thread = 0; thread < THREADS; ++thread) {                        \
      const Vector* own = data + thread * STREAMS * length;                   \
      Vector sums[STREAMS] = {0};                                             \
      for (long repeat = 0; repeat < repeats; ++repeat)                       \
        for (long i = 0; i < length; ++i)                                     \
          _Pragma("GCC unroll 8") for (int s = 0; s < STREAMS; ++s) {         \
            __builtin_prefetch(own + s * length + i + 8);                     \
            sums[s] += own[s * length + i];                                   \
          }                                                                   \
      Vector total = {0};                                                     \
      _Pragma("GCC unroll 8") for (int s = 0; s < STREAMS; ++s) total += sums[s]; \
      if (total[0] < 0) sink = total;                                         \
    }                                                                         \
  }
DEFINE_READ(1)
DEFINE_READ(4)
DEFINE_READ(8)
