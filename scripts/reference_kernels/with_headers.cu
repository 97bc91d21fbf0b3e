// Reference kernels in which NVIDIA's own headers choose every instruction. Blocks have 64 threads.
#include <cooperative_groups.h>

#include <cuda/atomic>
#include <cuda/barrier>
#include <cuda/ptx>

using Counter = cuda::atomic_ref<unsigned long long, cuda::thread_scope_device>;

__device__ void add_rows(const float* rows, float* out) {
  float sum = 0;
#pragma unroll 1
  for (int row = 0; row < gridDim.x; ++row) sum += rows[64 * row + threadIdx.x];
  out[threadIdx.x] = sum;
}

// out is twice the sum of the rows, one for each block. The counter starts as 7, which means 0.
extern "C" __global__ void last_by_atomics(const float* rows, float* out, float* shares,
                                           unsigned long long* counter) {
  Counter count(*counter);
  shares[64 * blockIdx.x + threadIdx.x] = 2 * rows[64 * blockIdx.x + threadIdx.x];
  if (threadIdx.x == 0) {
    unsigned long long seen = count.load(cuda::memory_order_relaxed);
    if (seen == 7) count.compare_exchange_strong(seen, 0, cuda::memory_order_relaxed);
  }
  __syncthreads();
  bool last = threadIdx.x == 0 && count.fetch_add(1, cuda::memory_order_acq_rel) == gridDim.x - 1;
  if (last) count.store(7, cuda::memory_order_relaxed);
  if (__syncthreads_or(last)) add_rows(shares, out);
}

// The same, with fences around a relaxed atomic.
extern "C" __global__ void last_by_fences(const float* rows, float* out, float* shares,
                                          unsigned long long* counter) {
  shares[64 * blockIdx.x + threadIdx.x] = 2 * rows[64 * blockIdx.x + threadIdx.x];
  __syncthreads();
  __threadfence();
  const bool last = threadIdx.x == 0 && atomicAdd(counter, 1) == 7 + gridDim.x - 1;
  __threadfence();
  if (__syncthreads_or(last)) add_rows(shares, out);
}

// The same through a cluster's shared memory, into which each row comes by a bulk copy.
extern "C" __global__ void __cluster_dims__(4, 1, 1) by_cluster(const float* rows, float* out) {
  __shared__ alignas(16) float row[64];
  __shared__ unsigned long full;
  namespace ptx = cuda::ptx;
  if (threadIdx.x == 0) ptx::mbarrier_init(&full, 1);
  __syncthreads();
  cudaGridDependencySynchronize();
  cudaTriggerProgrammaticLaunchCompletion();
  if (threadIdx.x == 0) {
    ptx::mbarrier_arrive_expect_tx(ptx::sem_release, ptx::scope_cta, ptx::space_shared, &full, 256);
    ptx::cp_async_bulk(ptx::space_shared, ptx::space_global, row, rows + 64 * blockIdx.x, 256,
                       &full);
  }
  while (!ptx::mbarrier_try_wait_parity(&full, 0)) {
  }
  const auto cluster = cooperative_groups::this_cluster();
  cluster.sync();
  float sum = 0;
  for (int rank = 0; rank < 4; ++rank) sum += cluster.map_shared_rank(row, rank)[threadIdx.x];
  if (blockIdx.x == 3) out[threadIdx.x] = 2 * sum;
  cluster.sync();
}

// A funnel shift, a permutation of bytes, and the fast tanh.
extern "C" __global__ void arithmetic(const unsigned* words, unsigned* out) {
  const unsigned i = threadIdx.x, low = words[i], high = words[64 + i];
  out[i] = __funnelshift_r(low, high, i);
  out[64 + i] = __byte_perm(low, high, 0x7160);
  out[128 + i] = __float_as_uint(__tanhf(i / 8.0f - 4));
}
