// kg_dot_product_0: (min_i32(1024, (n + 1023)/1024)) blocks of (256) threads
// kg_dot_product_1: (1) blocks of (256) threads
// sum_k_part is scratch space of 1024 elements.
// Arrays start on multiples of 16 bytes.

__device__ inline int min_i32(int a, int b) { return a < b ? a : b; }

extern "C" __global__ void __launch_bounds__(256)
kg_dot_product_0(
    const float *x,
    const float *y,
    float *__restrict__ dot,
    float *__restrict__ sum_k_part,
    int n)
{
  const int quad_outer = blockIdx.x;
  const int quad_inner = threadIdx.x;
  __shared__ float sum_k_part_totals[1][8];
  if (quad_inner < 1)
    sum_k_part[quad_outer] = 0.0f;
  float sum_k_part_part = 0.0f;
  if (1024*quad_outer + 4*quad_inner < n) {
    if (1024*quad_outer + 1023 < n) {
      sum_k_part_part = 0.0f;
      float sum_k_part_part_part[4];
      #pragma unroll
      for (int k_inner = 0; k_inner < 4; ++k_inner)
        sum_k_part_part_part[k_inner] = 0.0f;
      for (int quad_step = 0; quad_step < (n - 1024*quad_outer - 4*quad_inner + 1048575)/1048576; ++quad_step) {
        if (1048576*quad_step + 1024*quad_outer + 1023 < n) {
          __align__(16) float x_lanes_2[4];
          *(float4 *)&x_lanes_2[0] = *(const float4 *)&x[1048576*quad_step + 1024*quad_outer + 4*quad_inner];
          __align__(16) float y_lanes_2[4];
          *(float4 *)&y_lanes_2[0] = *(const float4 *)&y[1048576*quad_step + 1024*quad_outer + 4*quad_inner];
          #pragma unroll
          for (int k_inner = 0; k_inner < 4; ++k_inner)
            sum_k_part_part_part[k_inner] += x_lanes_2[k_inner]*y_lanes_2[k_inner];
        } else {
          if (1048576*quad_step + 1024*quad_outer + 4*quad_inner + 3 < n) {
            __align__(16) float x_lanes_1[4];
            *(float4 *)&x_lanes_1[0] = *(const float4 *)&x[1048576*quad_step + 1024*quad_outer + 4*quad_inner];
            __align__(16) float y_lanes_1[4];
            *(float4 *)&y_lanes_1[0] = *(const float4 *)&y[1048576*quad_step + 1024*quad_outer + 4*quad_inner];
            #pragma unroll
            for (int k_inner = 0; k_inner < 4; ++k_inner)
              sum_k_part_part_part[k_inner] += x_lanes_1[k_inner]*y_lanes_1[k_inner];
          } else {
            #pragma unroll
            for (int k_inner = 0; k_inner < 4; ++k_inner) {
              if (1048576*quad_step + 1024*quad_outer + 4*quad_inner + k_inner < n)
                sum_k_part_part_part[k_inner] += x[1048576*quad_step + 1024*quad_outer + 4*quad_inner + k_inner]*y[1048576*quad_step + 1024*quad_outer + 4*quad_inner + k_inner];
            }
          }
        }
      }
      #pragma unroll
      for (int k_inner_part = 0; k_inner_part < 4; ++k_inner_part)
        sum_k_part_part += sum_k_part_part_part[k_inner_part];
    } else {
      sum_k_part_part = 0.0f;
      float sum_k_part_part_part[4];
      #pragma unroll
      for (int k_inner = 0; k_inner < 4; ++k_inner)
        sum_k_part_part_part[k_inner] = 0.0f;
      for (int quad_step = 0; quad_step < (n - 1024*quad_outer - 4*quad_inner + 1048575)/1048576; ++quad_step) {
        if (1048576*quad_step + 1024*quad_outer + 4*quad_inner + 3 < n) {
          __align__(16) float x_lanes[4];
          *(float4 *)&x_lanes[0] = *(const float4 *)&x[1048576*quad_step + 1024*quad_outer + 4*quad_inner];
          __align__(16) float y_lanes[4];
          *(float4 *)&y_lanes[0] = *(const float4 *)&y[1048576*quad_step + 1024*quad_outer + 4*quad_inner];
          #pragma unroll
          for (int k_inner = 0; k_inner < 4; ++k_inner)
            sum_k_part_part_part[k_inner] += x_lanes[k_inner]*y_lanes[k_inner];
        } else {
          #pragma unroll
          for (int k_inner = 0; k_inner < 4; ++k_inner) {
            if (1048576*quad_step + 1024*quad_outer + 4*quad_inner + k_inner < n)
              sum_k_part_part_part[k_inner] += x[1048576*quad_step + 1024*quad_outer + 4*quad_inner + k_inner]*y[1048576*quad_step + 1024*quad_outer + 4*quad_inner + k_inner];
          }
        }
      }
      #pragma unroll
      for (int k_inner_part = 0; k_inner_part < 4; ++k_inner_part) {
        if (1024*quad_outer + 4*quad_inner + k_inner_part < n)
          sum_k_part_part += sum_k_part_part_part[k_inner_part];
      }
    }
  }
  float sum_k_part_total = 0.0f;
  if (4*quad_inner < n && 1024*quad_outer + 4*quad_inner < n)
    sum_k_part_total = sum_k_part_part;
  sum_k_part_total += __shfl_xor_sync(0xffffffff, sum_k_part_total, 16);
  sum_k_part_total += __shfl_xor_sync(0xffffffff, sum_k_part_total, 8);
  sum_k_part_total += __shfl_xor_sync(0xffffffff, sum_k_part_total, 4);
  sum_k_part_total += __shfl_xor_sync(0xffffffff, sum_k_part_total, 2);
  sum_k_part_total += __shfl_xor_sync(0xffffffff, sum_k_part_total, 1);
  if (quad_inner % 32 == 0)
    sum_k_part_totals[0][quad_inner/32] = sum_k_part_total;
  __syncthreads();
  sum_k_part_total = sum_k_part_totals[0][quad_inner % 32 % 8];
  __syncthreads();
  sum_k_part_total += __shfl_xor_sync(0xffffffff, sum_k_part_total, 4);
  sum_k_part_total += __shfl_xor_sync(0xffffffff, sum_k_part_total, 2);
  sum_k_part_total += __shfl_xor_sync(0xffffffff, sum_k_part_total, 1);
  if (quad_inner < 1)
    sum_k_part[quad_outer] += sum_k_part_total;
}

extern "C" __global__ void __launch_bounds__(256, 1)
kg_dot_product_1(
    const float *__restrict__ x,
    const float *__restrict__ y,
    float *__restrict__ dot,
    float *__restrict__ sum_k_part,
    int n)
{
  const int quad_outer_part_inner = threadIdx.x;
  __shared__ float sum_k_totals[1][8];
  float sum_k = 0.0f;
  float sum_k_part_1 = 0.0f;
  if (1024*quad_outer_part_inner < n) {
    sum_k_part_1 = 0.0f;
    for (int quad_outer_part_outer = 0; quad_outer_part_outer < min_i32((1279 - quad_outer_part_inner)/256, (n - 1024*quad_outer_part_inner + 262143)/262144); ++quad_outer_part_outer)
      sum_k_part_1 += sum_k_part[256*quad_outer_part_outer + quad_outer_part_inner];
  }
  float sum_k_total = 0.0f;
  if (n >= 1 && 1024*quad_outer_part_inner < n)
    sum_k_total = sum_k_part_1;
  sum_k_total += __shfl_xor_sync(0xffffffff, sum_k_total, 16);
  sum_k_total += __shfl_xor_sync(0xffffffff, sum_k_total, 8);
  sum_k_total += __shfl_xor_sync(0xffffffff, sum_k_total, 4);
  sum_k_total += __shfl_xor_sync(0xffffffff, sum_k_total, 2);
  sum_k_total += __shfl_xor_sync(0xffffffff, sum_k_total, 1);
  if (quad_outer_part_inner % 32 == 0)
    sum_k_totals[0][quad_outer_part_inner/32] = sum_k_total;
  __syncthreads();
  sum_k_total = sum_k_totals[0][quad_outer_part_inner % 32 % 8];
  __syncthreads();
  sum_k_total += __shfl_xor_sync(0xffffffff, sum_k_total, 4);
  sum_k_total += __shfl_xor_sync(0xffffffff, sum_k_total, 2);
  sum_k_total += __shfl_xor_sync(0xffffffff, sum_k_total, 1);
  if (n >= 1)
    sum_k += sum_k_total;
  if (quad_outer_part_inner < 1)
    dot[0] = sum_k;
}
