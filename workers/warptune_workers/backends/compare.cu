// Compares a result with its float64 reference, or with another result, where they lie.
// Each warp leaves its sum of squared differences and its worst difference.

enum { FLOAT32 = 1, BFLOAT16 = 16 };  // as ONNX numbers them; the other type is float16

__device__ double widen(const void* data, int dtype, long long i) {
  if (dtype == FLOAT32) return ((const float*)data)[i];
  const unsigned short bits = ((const unsigned short*)data)[i];
  if (dtype == BFLOAT16) return __uint_as_float((unsigned)bits << 16);
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

__device__ void report(double squares, double worst, double* totals) {
  for (int distance = 16; distance; distance /= 2) {
    squares += __shfl_xor_sync(~0u, squares, distance);
    worst = fmax(worst, __shfl_xor_sync(~0u, worst, distance));
  }
  if (threadIdx.x == 0) totals[2 * blockIdx.x] = squares, totals[2 * blockIdx.x + 1] = worst;
}

extern "C" __global__ void deviation(const void* result, const double* expected, double* totals,
                                     long long count, int dtype) {
  double squares = 0, worst = 0;
#pragma unroll 1
  for (long long i = blockIdx.x * 32 + threadIdx.x; i < count; i += gridDim.x * 32) {
    const double difference = fabs(widen(result, dtype, i) - expected[i]);
    squares += difference * difference;  // a NaN shows here
    worst = fmax(worst, difference);
  }
  report(squares, worst, totals);
}

extern "C" __global__ void mismatches(const unsigned short* first, const unsigned short* second,
                                      double* totals, long long count, int unused) {
  int found = 0;
#pragma unroll 1
  for (long long i = blockIdx.x * 32 + threadIdx.x; i < count; i += gridDim.x * 32)
    found |= first[i] != second[i];
  report(found, found, totals);
}
