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

__device__ __forceinline__ void keep(const Sum* acc, u32* out) {
  f32 total = 0;
#pragma unroll
  for (int i = 0; i < 64; ++i) total += acc[i];
  if (total == 1e30f) *out = 1;
}

// Every thread holds 64 sums. A step adds one product to each, or on tensor cores 32 bytes of them.
// `data` has OPERAND_BYTES of random numbers, since a card draws less power and runs faster on zeros.
KERNEL(multiply) {
  const u32* words = (const u32*)data;
  Sum acc[64];
#pragma unroll
  for (int i = 0; i < 64; ++i) acc[i] = i * count;
#if defined(WGMMA)
  __shared__ u32 storage[(OPERAND_BYTES + 1024) / 4];
  u32* tile = storage + (1024 - shared_address(storage) % 1024) % 1024 / 4;
  for (int i = threadIdx.x; i < OPERAND_BYTES / 4; i += blockDim.x) tile[i] = words[i];
  proxy_fence();
  __syncthreads();
#pragma unroll
  for (int i = 0; i < 64; ++i) PIN(acc + i);
  for (int step = 0; step < steps; step += 4) {
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < 4; ++i) WGMMA(acc, tile, 32 * i, tile + 4096, 32 * i, 1);
    wgmma_commit();
    wgmma_wait_0();
  }
#pragma unroll
  for (int i = 0; i < 64; ++i) PIN(acc + i);
#elif defined(MMA)
  const u32* own = words + 6 * threadIdx.x;
  const u32 a[4] = {own[0], own[1], own[2], own[3]}, b[2] = {own[4], own[5]};
  for (int step = 0; step < steps; ++step)
#pragma unroll
    for (int i = 0; i < 64; i += 4) MMA(acc + i, a, b);
#else
  const f32* own = (const f32*)data + 2 * threadIdx.x;
  const f32 factor = own[0], addend = own[1];
#pragma unroll 4
  for (int step = 0; step < steps; ++step)
#pragma unroll
    for (int i = 0; i < 64; ++i) acc[i] = acc[i] * factor + addend;
#endif
  keep(acc, out);
}
