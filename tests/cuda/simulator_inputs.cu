// Kernels that nvcc compiles as inputs for the simulator. `bug` plants one fault.
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <mma.h>

extern "C" {

__global__ void tiled_matmul(const float *a, const float *b, float *c, int n, int bug) {
  __shared__ float left[16][16], right[16][16];
  int x = threadIdx.x, y = threadIdx.y, row = blockIdx.y * 16 + y, column = blockIdx.x * 16 + x;
  float total = 0;
  for (int start = 0; start < n; start += 16) {
    left[y][x] = a[row * n + start + x + (bug == 1)];
    if (bug != 2 || x < 15) right[y][x] = b[(start + y) * n + column];
    if (bug != 3) __syncthreads();
    for (int k = 0; k < 16; k++) total += left[y][k] * right[k][x];
    if (bug != 4) __syncthreads();
  }
  c[bug == 5 ? row % 16 * n + column : row * n + column] = total;
}

__global__ void shift(int *values) { values[blockIdx.x + 1] = values[blockIdx.x] + 1; }

__global__ void early_exit(int *values, int n) {
  if (threadIdx.x >= n) return;
  __syncthreads();
  values[threadIdx.x] = 1;
}

__global__ void same_cell(int *cell, int scale) { *cell = threadIdx.x * scale; }

__global__ void wide_load(const float *values, float4 *out, int offset) { *out = *(const float4 *)(values + offset); }

__global__ void histogram(const int *keys, int *counts, float *total, int n) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  float value = i < n ? keys[i] : 0;
  if (i < n) atomicAdd(counts + keys[i], 1);
  for (int step = 16; step; step /= 2) value += __shfl_down_sync(~0u, value, step);
  if (threadIdx.x % 32 == 0) atomicAdd(total, value);
}

__global__ void warp_scan(int *values, unsigned *ballots) {
  int value = values[threadIdx.x];
  ballots[threadIdx.x] = __ballot_sync(~0u, value & 1);
  for (int step = 1; step < 8; step *= 2) {
    int before = __shfl_up_sync(~0u, value, step, 8);
    if (threadIdx.x % 8 >= step) value += before;
  }
  values[threadIdx.x] = value;
}

__global__ void collatz(long long *values) {
  long long value = values[threadIdx.x], steps = 0;
  for (; value != 1; steps++) value = value % 2 ? 3 * value + 1 : value / 2;
  values[threadIdx.x] = steps;
}

__global__ void integers(const long long *a, const long long *b, long long *out) {
  long long x = a[threadIdx.x], y = b[threadIdx.x], *results = out + 8 * threadIdx.x;
  results[0] = x / y, results[1] = x % y, results[2] = __mul64hi(x, y), results[3] = x / 1000003;
  results[4] = __clzll(x), results[5] = __popcll(x), results[6] = (signed char)(x >> (y & 63));
  results[7] = __byte_perm(x, y, 0x4720);
}

__global__ void roundings(const double *a, const double *b, const double *c, double *out) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  out[4 * i] = fma(a[i], b[i], c[i]);
  out[4 * i + 1] = fmaf(a[i], b[i], c[i]);
  out[4 * i + 2] = __double2float_rd(a[i]);
  out[4 * i + 3] = __bfloat162float(__float2bfloat16(a[i]));
}

__global__ void library(const float *x, float *out) {
  float value = x[threadIdx.x], *results = out + 4 * threadIdx.x;
  results[0] = expf(value), results[1] = logf(fabsf(value)), results[2] = tanhf(value), results[3] = erff(value);
}

__global__ void half_pairs(const __half2 *a, const __half2 *b, __half2 *out) {
  out[threadIdx.x] = __hmax2(__hmul2_rn(a[threadIdx.x], b[threadIdx.x]), a[threadIdx.x]);
}

__global__ void fragments(const __half *a, const __half *b, float *c) {
  using namespace nvcuda::wmma;
  fragment<accumulator, 16, 16, 16, float> total;
  fill_fragment(total, 0);
  store_matrix_sync(c, total, 16, mem_row_major);
}
}
