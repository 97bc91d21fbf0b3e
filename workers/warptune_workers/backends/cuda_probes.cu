// Known kernels for a GPU. Each takes the same parameters, and leaves a word in `out` so that its
// work cannot be optimised away. The types, and MMA or WGMMA with what they need, come ahead of
// this text.

#define KERNEL(name) extern "C" __global__ void name(const uint4* data, u32* out, int count, int steps)

// One chain of dependent steps, whose time is proportional to their number.
KERNEL(follow_chain) {
  u32 x = threadIdx.x;
  for (int step = 0; step < steps; ++step) x = x * x + 1;
  out[threadIdx.x] = x;
}

// Reads `count` vectors, `steps` times over, past L1.
KERNEL(read) {
  u32 total = 0;
  for (int step = 0; step < steps; ++step)
#pragma unroll 4
    for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x) {
      u32 x, y, z, w;
      asm volatile("ld.volatile.global.v4.u32 {%0, %1, %2, %3}, [%4];"
                   : "=r"(x), "=r"(y), "=r"(z), "=r"(w) : "l"(data + i));
      total += x + y + z + w;
    }
  if (total) *out = total;
}

__device__ __forceinline__ void keep(const f32* acc, u32* out) {
  f32 total = 0;
#pragma unroll
  for (int i = 0; i < 64; ++i) total += acc[i];
  if (total < 0) *out = 1;
}

// Every thread holds 64 sums. A step adds one product to each, or on tensor cores 32 bytes of them.
KERNEL(multiply) {
  f32 acc[64];
#pragma unroll
  for (int i = 0; i < 64; ++i) acc[i] = i * count;
#if defined(WGMMA)
  __shared__ u32 storage[(16384 + 1024) / 4];
  u32* zeros = storage + (1024 - shared_address(storage) % 1024) % 1024 / 4;
  for (int i = threadIdx.x; i < 16384 / 4; i += blockDim.x) zeros[i] = 0;
  proxy_fence();
  __syncthreads();
#pragma unroll
  for (int i = 0; i < 64; ++i) pin_register(acc + i);
  for (int step = 0; step < steps; step += 4) {
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < 4; ++i) WGMMA(acc, zeros, 32 * i, zeros, 32 * i, 1);
    wgmma_commit();
    wgmma_wait_0();
  }
#pragma unroll
  for (int i = 0; i < 64; ++i) pin_register(acc + i);
#elif defined(MMA)
  const u32 zero = count, operand[4] = {zero, zero, zero, zero};
  for (int step = 0; step < steps; ++step)
#pragma unroll
    for (int i = 0; i < 64; i += 4) MMA(acc + i, operand, operand);
#else
  const f32 factor = count;
#pragma unroll 4
  for (int step = 0; step < steps; ++step)
#pragma unroll
    for (int i = 0; i < 64; ++i) acc[i] = acc[i] * factor + 1;
#endif
  keep(acc, out);
}
