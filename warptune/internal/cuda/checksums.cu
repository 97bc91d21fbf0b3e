// Checksums of many regions of memory, in one launch. Each block takes one part of one region.

typedef unsigned long long word;

struct region {
  word address, bytes;
  word first_block;
  word sum;  // starts as 0
};

// SplitMix64's last step, of a value and its place. It is one-to-one, so no change to a single
// value leaves the sum the same.
__device__ word term(word value, word offset) {
  word x = value + (offset + 1) * 0x9e3779b97f4a7c15;
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
  x = (x ^ x >> 27) * 0x94d049bb133111eb;
  return x ^ x >> 31;
}

__device__ region* region_of_block(region* regions, int count) {
  int low = 0, high = count;
  while (high - low > 1) {
    const int middle = (low + high) / 2;
    if (regions[middle].first_block <= blockIdx.x) low = middle;
    else high = middle;
  }
  return regions + low;
}

// For a region that is not aligned, and for its last few bytes. The sum is the same at any address.
__device__ word gather(word address, word bytes) {
  word value = 0;
#pragma unroll 1
  for (int i = 0; i < bytes; ++i) value |= (word)__ldg((const unsigned char*)address + i) << 8 * i;
  return value;
}

extern "C" __global__ void checksums(region* regions, int count, int part_bytes) {
  region* const own = region_of_block(regions, count);
  const word address = own->address, start = (blockIdx.x - own->first_block) * part_bytes;
  const word end = min(start + part_bytes, own->bytes), step = blockDim.x * sizeof(word);
  const word end_of_aligned = address % sizeof(word) ? start : end - end % sizeof(word);
  word sum = 0, at = start + threadIdx.x * sizeof(word);
#pragma unroll 4
  for (; at < end_of_aligned; at += step) sum += term(__ldg((const word*)(address + at)), at);
#pragma unroll 1
  for (; at < end; at += step) sum += term(gather(address + at, min(end - at, 8ull)), at);
  for (int distance = 16; distance; distance /= 2) sum += __shfl_xor_sync(~0u, sum, distance);
  if (threadIdx.x % 32 == 0) atomicAdd(&own->sum, sum);
}
