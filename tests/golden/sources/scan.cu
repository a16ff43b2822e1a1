// kg_scan_0: (max_i32(1, (n + 3839)/3840)) blocks of (256) threads
// kg_scan_1: (1) blocks of (256) threads
// kg_scan_2: ((n + 3839)/3840) blocks of (256) threads
// sum_k_totals is scratch space of max((n + 3839)//3840 + 1, 0) elements.
// sum_k_offsets is scratch space of max((n + 3839)//3840, 0) elements.

extern "C" __global__ void __launch_bounds__(256)
kg_scan_0(
    const float *__restrict__ x,
    float *__restrict__ y,
    float *__restrict__ sum_k_totals,
    float *__restrict__ sum_k_offsets,
    int n)
{
  const int i_tile = blockIdx.x;
  const int i_thread = threadIdx.x;
  __shared__ float sum_k_term_totals[1][8];
  if (n >= 1 && i_tile < 1 && i_thread < 1)
    sum_k_totals[0] = 0.0f;
  float sum_k_term = 0.0f;
  if (i_tile < (n + 3839)/3840)
    sum_k_term = 0.0f;
  float sum_k_term_part = 0.0f;
  if (3840*i_tile + i_thread < n) {
    if (3840*i_tile + 3839 < n) {
      sum_k_term_part = 0.0f;
      #pragma unroll
      for (int i_item = 0; i_item < 15; ++i_item)
        sum_k_term_part += x[3840*i_tile + 256*i_item + i_thread];
    } else {
      sum_k_term_part = 0.0f;
      for (int i_item = 0; i_item < 15; ++i_item) {
        if (3840*i_tile + 256*i_item + i_thread < n)
          sum_k_term_part += x[3840*i_tile + 256*i_item + i_thread];
      }
    }
  }
  float sum_k_term_total = 0.0f;
  if (n >= 1 && i_tile < (n + 3839)/3840 && 3840*i_tile + i_thread < n)
    sum_k_term_total = sum_k_term_part;
  sum_k_term_total += __shfl_xor_sync(0xffffffff, sum_k_term_total, 16);
  sum_k_term_total += __shfl_xor_sync(0xffffffff, sum_k_term_total, 8);
  sum_k_term_total += __shfl_xor_sync(0xffffffff, sum_k_term_total, 4);
  sum_k_term_total += __shfl_xor_sync(0xffffffff, sum_k_term_total, 2);
  sum_k_term_total += __shfl_xor_sync(0xffffffff, sum_k_term_total, 1);
  if (i_thread % 32 == 0)
    sum_k_term_totals[0][i_thread/32] = sum_k_term_total;
  __syncthreads();
  sum_k_term_total = sum_k_term_totals[0][i_thread % 32 % 8];
  __syncthreads();
  sum_k_term_total += __shfl_xor_sync(0xffffffff, sum_k_term_total, 4);
  sum_k_term_total += __shfl_xor_sync(0xffffffff, sum_k_term_total, 2);
  sum_k_term_total += __shfl_xor_sync(0xffffffff, sum_k_term_total, 1);
  if (n >= 1 && i_tile < (n + 3839)/3840)
    sum_k_term += sum_k_term_total;
  if (i_tile < (n + 3839)/3840 && i_thread < 1)
    sum_k_totals[i_tile + 1] = sum_k_term;
}

extern "C" __global__ void __launch_bounds__(256, 1)
kg_scan_1(
    const float *__restrict__ x,
    float *__restrict__ y,
    float *__restrict__ sum_k_totals,
    float *__restrict__ sum_k_offsets,
    int n)
{
  const int i_thread = threadIdx.x;
  __shared__ float sum_k_tile[3840];
  __shared__ float sum_k_threads[256];
  __shared__ float sum_k_threads_1[256];
  __shared__ float sum_k_threads_2[256];
  __shared__ float sum_k_threads_3[256];
  float sum_k_carry = 0.0f;
  for (int i_pass = 0; i_pass < ((n + 3839)/3840 + 3839)/3840; ++i_pass) {
    __syncthreads();
    if (i_pass < 1)
      sum_k_carry = 0.0f;
    float sum_k_own = 0.0f;
    if (3840*i_pass + 3839 < (n + 3839)/3840) {
      #pragma unroll
      for (int i_round = 0; i_round < 15; ++i_round)
        sum_k_tile[256*i_round + i_thread] = 0.0f;
      #pragma unroll
      for (int i_round = 0; i_round < 15; ++i_round)
        sum_k_tile[256*i_round + i_thread] += sum_k_totals[3840*i_pass + 256*i_round + i_thread];
      sum_k_own = 0.0f;
    } else {
      for (int i_round = 0; i_round < 15; ++i_round)
        sum_k_tile[256*i_round + i_thread] = 0.0f;
      for (int i_round = 0; i_round < 15; ++i_round) {
        if (3840*i_pass + 256*i_round + i_thread < (n + 3839)/3840)
          sum_k_tile[256*i_round + i_thread] += sum_k_totals[3840*i_pass + 256*i_round + i_thread];
      }
      sum_k_own = 0.0f;
    }
    __syncthreads();
    #pragma unroll
    for (int i_item = 0; i_item < 15; ++i_item)
      sum_k_own += sum_k_tile[15*i_thread + i_item];
    sum_k_threads[i_thread] = sum_k_own;
    sum_k_own = 0.0f;
    __syncthreads();
    #pragma unroll
    for (int i_peer = 0; i_peer < 4; ++i_peer) {
      if (i_peer + i_thread >= 4)
        sum_k_own += sum_k_threads[i_peer + i_thread - 4];
    }
    sum_k_threads_1[i_thread] = sum_k_own;
    sum_k_own = 0.0f;
    __syncthreads();
    #pragma unroll
    for (int i_peer = 0; i_peer < 4; ++i_peer) {
      if (4*i_peer + i_thread >= 12)
        sum_k_own += sum_k_threads_1[4*i_peer + i_thread - 12];
    }
    sum_k_threads_2[i_thread] = sum_k_own;
    sum_k_own = 0.0f;
    __syncthreads();
    #pragma unroll
    for (int i_peer = 0; i_peer < 4; ++i_peer) {
      if (16*i_peer + i_thread >= 48)
        sum_k_own += sum_k_threads_2[16*i_peer + i_thread - 48];
    }
    sum_k_threads_3[i_thread] = sum_k_own;
    sum_k_own = sum_k_carry;
    __syncthreads();
    #pragma unroll
    for (int i_peer = 0; i_peer < 4; ++i_peer) {
      if (64*i_peer + i_thread >= 192)
        sum_k_own += sum_k_threads_3[64*i_peer + i_thread - 192];
    }
    #pragma unroll
    for (int i_item = 0; i_item < 15; ++i_item) {
      sum_k_own += sum_k_tile[15*i_thread + i_item];
      sum_k_tile[15*i_thread + i_item] = sum_k_own;
    }
    __syncthreads();
    if (3840*i_pass + 3839 < (n + 3839)/3840) {
      #pragma unroll
      for (int i_round = 0; i_round < 15; ++i_round)
        sum_k_offsets[3840*i_pass + 256*i_round + i_thread] = sum_k_tile[256*i_round + i_thread];
      sum_k_carry = sum_k_tile[3839];
    } else {
      for (int i_round = 0; i_round < 15; ++i_round) {
        if (3840*i_pass + 256*i_round + i_thread < (n + 3839)/3840)
          sum_k_offsets[3840*i_pass + 256*i_round + i_thread] = sum_k_tile[256*i_round + i_thread];
      }
      sum_k_carry = sum_k_tile[3839];
    }
  }
}

extern "C" __global__ void __launch_bounds__(256)
kg_scan_2(
    const float *__restrict__ x,
    float *__restrict__ y,
    float *__restrict__ sum_k_totals,
    float *__restrict__ sum_k_offsets,
    int n)
{
  const int i_tile = blockIdx.x;
  const int i_thread = threadIdx.x;
  __shared__ float sum_k_tile_1[3840];
  __shared__ float sum_k_threads_4[256];
  __shared__ float sum_k_threads_5[256];
  __shared__ float sum_k_threads_6[256];
  __shared__ float sum_k_threads_7[256];
  float sum_k_offset = 0.0f;
  float sum_k_own_1 = 0.0f;
  if (3840*i_tile + 3839 < n) {
    sum_k_offset = sum_k_offsets[i_tile];
    float sum_k_term_1[15];
    #pragma unroll
    for (int i_round = 0; i_round < 15; ++i_round)
      sum_k_term_1[i_round] = 0.0f;
    #pragma unroll
    for (int i_round = 0; i_round < 15; ++i_round)
      sum_k_term_1[i_round] += x[3840*i_tile + 256*i_round + i_thread];
    #pragma unroll
    for (int i_round = 0; i_round < 15; ++i_round)
      sum_k_tile_1[256*i_round + i_thread] = sum_k_term_1[i_round];
    sum_k_own_1 = 0.0f;
  } else {
    sum_k_offset = sum_k_offsets[i_tile];
    float sum_k_term_1[15];
    #pragma unroll
    for (int i_round = 0; i_round < 15; ++i_round)
      sum_k_term_1[i_round] = 0.0f;
    #pragma unroll
    for (int i_round = 0; i_round < 15; ++i_round) {
      if (3840*i_tile + 256*i_round + i_thread < n)
        sum_k_term_1[i_round] += x[3840*i_tile + 256*i_round + i_thread];
    }
    #pragma unroll
    for (int i_round = 0; i_round < 15; ++i_round)
      sum_k_tile_1[256*i_round + i_thread] = sum_k_term_1[i_round];
    sum_k_own_1 = 0.0f;
  }
  __syncthreads();
  #pragma unroll
  for (int i_item = 0; i_item < 15; ++i_item)
    sum_k_own_1 += sum_k_tile_1[15*i_thread + i_item];
  sum_k_threads_4[i_thread] = sum_k_own_1;
  sum_k_own_1 = 0.0f;
  __syncthreads();
  #pragma unroll
  for (int i_peer = 0; i_peer < 4; ++i_peer) {
    if (i_peer + i_thread >= 4)
      sum_k_own_1 += sum_k_threads_4[i_peer + i_thread - 4];
  }
  sum_k_threads_5[i_thread] = sum_k_own_1;
  sum_k_own_1 = 0.0f;
  __syncthreads();
  #pragma unroll
  for (int i_peer = 0; i_peer < 4; ++i_peer) {
    if (4*i_peer + i_thread >= 12)
      sum_k_own_1 += sum_k_threads_5[4*i_peer + i_thread - 12];
  }
  sum_k_threads_6[i_thread] = sum_k_own_1;
  sum_k_own_1 = 0.0f;
  __syncthreads();
  #pragma unroll
  for (int i_peer = 0; i_peer < 4; ++i_peer) {
    if (16*i_peer + i_thread >= 48)
      sum_k_own_1 += sum_k_threads_6[16*i_peer + i_thread - 48];
  }
  sum_k_threads_7[i_thread] = sum_k_own_1;
  sum_k_own_1 = sum_k_offset;
  __syncthreads();
  #pragma unroll
  for (int i_peer = 0; i_peer < 4; ++i_peer) {
    if (64*i_peer + i_thread >= 192)
      sum_k_own_1 += sum_k_threads_7[64*i_peer + i_thread - 192];
  }
  #pragma unroll
  for (int i_item = 0; i_item < 15; ++i_item) {
    sum_k_own_1 += sum_k_tile_1[15*i_thread + i_item];
    sum_k_tile_1[15*i_thread + i_item] = sum_k_own_1;
  }
  float sum_k[15];
  #pragma unroll
  for (int i_round = 0; i_round < 15; ++i_round)
    sum_k[i_round] = 0.0f;
  __syncthreads();
  if (3840*i_tile + 3839 < n) {
    #pragma unroll
    for (int i_round = 0; i_round < 15; ++i_round)
      sum_k[i_round] += sum_k_tile_1[256*i_round + i_thread];
    #pragma unroll
    for (int i_round = 0; i_round < 15; ++i_round)
      y[3840*i_tile + 256*i_round + i_thread] = sum_k[i_round];
  } else {
    #pragma unroll
    for (int i_round = 0; i_round < 15; ++i_round)
      sum_k[i_round] += sum_k_tile_1[256*i_round + i_thread];
    #pragma unroll
    for (int i_round = 0; i_round < 15; ++i_round) {
      if (3840*i_tile + 256*i_round + i_thread < n)
        y[3840*i_tile + 256*i_round + i_thread] = sum_k[i_round];
    }
  }
}
