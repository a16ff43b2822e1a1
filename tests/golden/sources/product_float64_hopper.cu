// kg_matmul: (max_i32((n + 127)/128, 0)*max_i32((m + 127)/128, 0)) blocks of (288) threads
//   It takes 149632 bytes of dynamic shared memory.
//   a_tile_map maps a as (l, m), in boxes of (20, 128) with a swizzle of 0 bytes.
//   b_tile_map maps b as (n, l), in boxes of (132, 16) with a swizzle of 0 bytes.
// Arrays start on multiples of 16 bytes.

extern __shared__ __align__(1024) char kg_shared[];
namespace ptx {
__device__ inline unsigned shared(const void *pointer) {
  return (unsigned)__cvta_generic_to_shared(pointer);
}
__device__ inline void set_up_stages(unsigned long long *barriers, int stages, int warps) {
  for (int at = 0; at < 2*stages; ++at)
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;"
      :: "r"(shared(barriers + at)), "r"(at < stages ? 1 : warps) : "memory");
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}
__device__ inline void await_phase(unsigned long long *barrier, unsigned parity) {
  asm volatile("{ .reg .pred done; retry: "
    "mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra retry; }"
    :: "r"(shared(barrier)), "r"(parity) : "memory");
}
__device__ inline void acquire(unsigned long long *full, unsigned *phases, int stage) {
  await_phase(full, *phases >> stage & 1);
  *phases ^= 1u << stage;
}
__device__ inline void mma_m16n8k8_f64(double *d, const double *a, const double *b) {
  asm volatile("mma.sync.aligned.m16n8k8.row.col.f64.f64.f64.f64 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, "
    "%9}, {%0, %1, %2, %3};"
    : "+d"(d[0]), "+d"(d[1]), "+d"(d[2]), "+d"(d[3])
    : "d"(a[0]), "d"(a[1]), "d"(a[2]), "d"(a[3]), "d"(b[0]), "d"(b[1]));
}
__device__ inline void fence_proxy_async() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}
__device__ inline void release(unsigned long long *empty) {
  __syncwarp();
  if (threadIdx.x % 32 == 0)
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];"
      :: "r"(shared(empty)) : "memory");
}
__device__ inline void refill(unsigned long long *empty, unsigned *phases, int stage, unsigned long long *full, unsigned bytes) {
  await_phase(empty, ~*phases >> stage & 1);
  *phases ^= 1u << stage;
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
    :: "r"(shared(full)), "r"(bytes) : "memory");
}
struct __align__(64) TensorMap { unsigned long long opaque[16]; };
__device__ inline void copy_box_2d(void *to, const TensorMap *map, unsigned long long *full, int x0, int x1) {
  asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global"
    ".mbarrier::complete_tx::bytes [%0], [%1, {%3, %4}], [%2];"
    :: "r"(shared(to)), "l"(map), "r"(shared(full)), "r"(x0), "r"(x1) : "memory");
}
}
__device__ inline int min_i32(int a, int b) { return a < b ? a : b; }
__device__ inline int floor_div_i32(int a, int b) {
  if (a >= 0 && b > 0) return a / b;
  if (b == 0 || b == -1) return (int)((unsigned)a * (unsigned)b);
  return a / b - (a % b != 0 && (a < 0) != (b < 0));
}

extern "C" __global__ void __launch_bounds__(288, 1)
kg_matmul(
    const double *__restrict__ a,
    const double *__restrict__ b,
    double *__restrict__ c,
    int l,
    int m,
    int n,
    const __grid_constant__ ptx::TensorMap a_tile_map,
    const __grid_constant__ ptx::TensorMap b_tile_map)
{
  const int block = blockIdx.x;
  const int thread = threadIdx.x;
  auto &a_tile = *(double (*)[4][128][20])&kg_shared[0];
  auto &b_tile = *(double (*)[4][16][132])&kg_shared[81920];
  auto &a_tile_barriers = *(unsigned long long (*)[2][4])&kg_shared[149504];
  auto &b_tile_barriers = *(unsigned long long (*)[2][4])&kg_shared[149568];
  unsigned a_tile_phases = 0u;
  unsigned b_tile_phases = 0u;
  if (thread == 0) {
    ptx::set_up_stages(&a_tile_barriers[0][0], 4, 8);
    ptx::set_up_stages(&b_tile_barriers[0][0], 4, 8);
  }
  __syncthreads();
  const int warp = __shfl_sync(0xffffffff, (int)(thread/32), 0);
  if (warp < 8) {
    const int lane = thread % 32;
    const int j_group = warp/1 % 4;
    const int i_group = warp/4;
    const int rows_above = block/((n + 127)/128)/8*8;
    const int band_rows = min_i32((m + 127)/128 - rows_above, 8);
    const int in_band = block/((n + 127)/128) % 8*((n + 127)/128) + block % ((n + 127)/128);
    const int j_outer = in_band/band_rows;
    const int i_outer = rows_above + in_band % band_rows;
    __align__(16) double sum_k[4][4][2][2];
    #pragma unroll
    for (int i_own_piece = 0; i_own_piece < 4; ++i_own_piece) {
      #pragma unroll
      for (int j_own_piece = 0; j_own_piece < 4; ++j_own_piece) {
        #pragma unroll
        for (int register_half = 0; register_half < 2; ++register_half) {
          #pragma unroll
          for (int register_pair = 0; register_pair < 2; ++register_pair)
            sum_k[i_own_piece][j_own_piece][register_half][register_pair] = 0.0;
        }
      }
    }
    for (int k_outer = 0; k_outer < (l + 15)/16; ++k_outer) {
      ptx::acquire(&b_tile_barriers[0][k_outer % 4], &b_tile_phases, k_outer % 4);
      ptx::acquire(&a_tile_barriers[0][k_outer % 4], &a_tile_phases, k_outer % 4);
      #pragma unroll
      for (int k_inner_piece = 0; k_inner_piece < 2; ++k_inner_piece) {
        double a_tile_fragment[4][4];
        #pragma unroll
        for (int i_own_piece = 0; i_own_piece < 4; ++i_own_piece) {
          a_tile_fragment[i_own_piece][0] = a_tile[k_outer % 4][64*i_group + 16*i_own_piece + lane/4][8*k_inner_piece + lane % 4];
          a_tile_fragment[i_own_piece][1] = a_tile[k_outer % 4][64*i_group + 16*i_own_piece + lane/4 + 8][8*k_inner_piece + lane % 4];
          a_tile_fragment[i_own_piece][2] = a_tile[k_outer % 4][64*i_group + 16*i_own_piece + lane/4][8*k_inner_piece + lane % 4 + 4];
          a_tile_fragment[i_own_piece][3] = a_tile[k_outer % 4][64*i_group + 16*i_own_piece + lane/4 + 8][8*k_inner_piece + lane % 4 + 4];
        }
        double b_tile_fragment[4][2];
        #pragma unroll
        for (int j_own_piece = 0; j_own_piece < 4; ++j_own_piece) {
          b_tile_fragment[j_own_piece][0] = b_tile[k_outer % 4][8*k_inner_piece + lane % 4][32*j_group + 8*j_own_piece + lane/4];
          b_tile_fragment[j_own_piece][1] = b_tile[k_outer % 4][8*k_inner_piece + lane % 4 + 4][32*j_group + 8*j_own_piece + lane/4];
        }
        #pragma unroll
        for (int i_own_piece = 0; i_own_piece < 4; ++i_own_piece) {
          #pragma unroll
          for (int j_own_piece = 0; j_own_piece < 4; ++j_own_piece)
            ptx::mma_m16n8k8_f64(&sum_k[i_own_piece][j_own_piece][0][0], &a_tile_fragment[i_own_piece][0], &b_tile_fragment[j_own_piece][0]);
        }
      }
      ptx::fence_proxy_async();
      ptx::release(&a_tile_barriers[1][k_outer % 4]);
      ptx::release(&b_tile_barriers[1][k_outer % 4]);
    }
    if (n % 2 == 0 && 128*i_outer + 127 < m && 128*j_outer + 127 < n) {
      #pragma unroll
      for (int i_own_piece = 0; i_own_piece < 4; ++i_own_piece) {
        #pragma unroll
        for (int j_own_piece = 0; j_own_piece < 4; ++j_own_piece) {
          #pragma unroll
          for (int register_half = 0; register_half < 2; ++register_half)
            *(double2 *)&c[(128*i_outer + 64*i_group + 16*i_own_piece + 8*register_half + lane/4)*n + 128*j_outer + 32*j_group + 8*j_own_piece + 2*(lane % 4)] = *(const double2 *)&sum_k[i_own_piece][j_own_piece][register_half][0];
        }
      }
    } else {
      if (128*i_outer + 127 < m && 128*j_outer + 127 < n) {
        #pragma unroll
        for (int i_own_piece = 0; i_own_piece < 4; ++i_own_piece) {
          #pragma unroll
          for (int j_own_piece = 0; j_own_piece < 4; ++j_own_piece) {
            #pragma unroll
            for (int register_half = 0; register_half < 2; ++register_half) {
              #pragma unroll
              for (int register_pair = 0; register_pair < 2; ++register_pair)
                c[(128*i_outer + 64*i_group + 16*i_own_piece + 8*register_half + lane/4)*n + 128*j_outer + 32*j_group + 8*j_own_piece + 2*(lane % 4) + register_pair] = sum_k[i_own_piece][j_own_piece][register_half][register_pair];
            }
          }
        }
      } else {
        #pragma unroll
        for (int i_own_piece = 0; i_own_piece < 4; ++i_own_piece) {
          #pragma unroll
          for (int j_own_piece = 0; j_own_piece < 4; ++j_own_piece) {
            #pragma unroll
            for (int register_half = 0; register_half < 2; ++register_half) {
              if (128*i_outer + 64*i_group + 16*i_own_piece + 8*register_half + lane/4 < m) {
                if (128*j_outer + 32*j_group + 8*j_own_piece + 2*(lane % 4) + 1 < n && n % 2 == 0) {
                  *(double2 *)&c[(128*i_outer + 64*i_group + 16*i_own_piece + 8*register_half + lane/4)*n + 128*j_outer + 32*j_group + 8*j_own_piece + 2*(lane % 4)] = *(const double2 *)&sum_k[i_own_piece][j_own_piece][register_half][0];
                } else {
                  #pragma unroll
                  for (int register_pair = 0; register_pair < 2; ++register_pair) {
                    if (128*j_outer + 32*j_group + 8*j_own_piece + 2*(lane % 4) + register_pair < n)
                      c[(128*i_outer + 64*i_group + 16*i_own_piece + 8*register_half + lane/4)*n + 128*j_outer + 32*j_group + 8*j_own_piece + 2*(lane % 4) + register_pair] = sum_k[i_own_piece][j_own_piece][register_half][register_pair];
                  }
                }
              }
            }
          }
        }
      }
    }
  } else {
    if (thread == 256) {
      const int rows_above_1 = block/((n + 127)/128)/8*8;
      const int band_rows_1 = min_i32((m + 127)/128 - rows_above_1, 8);
      const int in_band_1 = block/((n + 127)/128) % 8*((n + 127)/128) + block % ((n + 127)/128);
      const int j_outer = in_band_1/band_rows_1;
      const int i_outer = rows_above_1 + in_band_1 % band_rows_1;
      for (int k_outer = -3; k_outer < floor_div_i32(l - 33, 16); ++k_outer) {
        ptx::refill(&a_tile_barriers[1][(k_outer + 3) % 4], &a_tile_phases, (k_outer + 3) % 4, &a_tile_barriers[0][(k_outer + 3) % 4], 20480);
        ptx::copy_box_2d(&a_tile[(k_outer + 3) % 4][0][0], &a_tile_map, &a_tile_barriers[0][(k_outer + 3) % 4], 16*k_outer + 48, 128*i_outer);
        ptx::refill(&b_tile_barriers[1][(k_outer + 3) % 4], &b_tile_phases, (k_outer + 3) % 4, &b_tile_barriers[0][(k_outer + 3) % 4], 16896);
        ptx::copy_box_2d(&b_tile[(k_outer + 3) % 4][0][0], &b_tile_map, &b_tile_barriers[0][(k_outer + 3) % 4], 128*j_outer, 16*k_outer + 48);
      }
    }
  }
}
