// sum_k_part is scratch space of 1024 elements.
#include <math.h>
#include <stdbool.h>
#include <stdint.h>

static inline int32_t min_i32(int32_t a, int32_t b) { return a < b ? a : b; }
typedef float f32x4 __attribute__((vector_size(16), aligned(4), may_alias));
static inline int32_t floor_div_i32(int32_t a, int32_t b) {
  if (a >= 0 && b > 0) return a / b;
  if (b == 0 || b == -1) return (int32_t)((uint32_t)a * (uint32_t)b);
  return a / b - (a % b != 0 && (a < 0) != (b < 0));
}
#ifdef _OPENMP
#include <omp.h>
// Even a team of one thread would cost a system call.
#define KG_PARALLEL(call) \
  if (omp_get_max_threads() > 1 || omp_get_level()) { _Pragma("omp parallel") call; } else call
#else
#define KG_PARALLEL(call) call
#endif

__attribute__((noinline)) static void kg_dot_product_launch_0(
    const float *restrict x,
    const float *restrict y,
    float *restrict dot,
    float *restrict sum_k_part,
    int32_t n)
{
  #pragma omp for nowait
  for (int32_t quad_outer = 0; quad_outer < min_i32(1024, (n + 1023)/1024); ++quad_outer) {
    float sum_k_part_total;
    if (1024*quad_outer + 1023 < n) {
      _Alignas(64) float sum_k_part_part[256];
      for (int32_t quad_inner = 0; quad_inner < 256; ++quad_inner) {
        if (quad_inner < 1)
          sum_k_part[quad_outer] = 0.0f;
        sum_k_part_part[quad_inner] = 0.0f;
        _Alignas(64) float sum_k_part_part_part[4];
        *(f32x4 *)&sum_k_part_part_part[0] = 0.0f - (f32x4){0};
        for (int32_t quad_step = 0; quad_step < (n - 1024*quad_outer - 4*quad_inner + 1048575)/1048576; ++quad_step) {
          if (1048576*quad_step + 1024*quad_outer + 1023 < n) {
            *(f32x4 *)&sum_k_part_part_part[0] += *(f32x4 *)&x[1048576*quad_step + 1024*quad_outer + 4*quad_inner] * *(f32x4 *)&y[1048576*quad_step + 1024*quad_outer + 4*quad_inner];
          } else {
            if (1048576*quad_step + 1024*quad_outer + 4*quad_inner + 3 < n) {
              *(f32x4 *)&sum_k_part_part_part[0] += *(f32x4 *)&x[1048576*quad_step + 1024*quad_outer + 4*quad_inner] * *(f32x4 *)&y[1048576*quad_step + 1024*quad_outer + 4*quad_inner];
            } else {
              for (int32_t k_inner = 0; k_inner < min_i32(n - 1048576*quad_step - 1024*quad_outer - 4*quad_inner, 4); ++k_inner)
                sum_k_part_part_part[k_inner] += x[1048576*quad_step + 1024*quad_outer + 4*quad_inner + k_inner]*y[1048576*quad_step + 1024*quad_outer + 4*quad_inner + k_inner];
            }
          }
        }
        #pragma GCC unroll 4
        for (int32_t k_inner_part = 0; k_inner_part < 4; ++k_inner_part)
          sum_k_part_part[quad_inner] += sum_k_part_part_part[k_inner_part];
        if (quad_inner < 1)
          sum_k_part_total = 0.0f;
      }
      for (int32_t quad_inner = 0; quad_inner < 256; ++quad_inner)
        sum_k_part_total += sum_k_part_part[quad_inner];
      for (int32_t quad_inner = 0; quad_inner < 1; ++quad_inner)
        sum_k_part[quad_outer] += sum_k_part_total;
    } else {
      _Alignas(64) float sum_k_part_part[256];
      for (int32_t quad_inner = 0; quad_inner < (n + 3)/4 - 256*quad_outer; ++quad_inner) {
        if (quad_inner < 1)
          sum_k_part[quad_outer] = 0.0f;
        sum_k_part_part[quad_inner] = 0.0f;
        _Alignas(64) float sum_k_part_part_part[4];
        *(f32x4 *)&sum_k_part_part_part[0] = 0.0f - (f32x4){0};
        for (int32_t quad_step = floor_div_i32(262143 - 256*quad_outer - quad_inner, 262144); quad_step < floor_div_i32(n - 1024*quad_outer - 4*quad_inner + 1048575, 1048576); ++quad_step) {
          if (1048576*quad_step + 1024*quad_outer + 4*quad_inner + 3 < n) {
            *(f32x4 *)&sum_k_part_part_part[0] += *(f32x4 *)&x[1048576*quad_step + 1024*quad_outer + 4*quad_inner] * *(f32x4 *)&y[1048576*quad_step + 1024*quad_outer + 4*quad_inner];
          } else {
            for (int32_t k_inner = 0; k_inner < min_i32(n - 1048576*quad_step - 1024*quad_outer - 4*quad_inner, 4); ++k_inner)
              sum_k_part_part_part[k_inner] += x[1048576*quad_step + 1024*quad_outer + 4*quad_inner + k_inner]*y[1048576*quad_step + 1024*quad_outer + 4*quad_inner + k_inner];
          }
        }
        for (int32_t k_inner_part = 0; k_inner_part < 4; ++k_inner_part) {
          if (1024*quad_outer + 4*quad_inner + k_inner_part < n)
            sum_k_part_part[quad_inner] += sum_k_part_part_part[k_inner_part];
        }
        if (quad_inner < 1)
          sum_k_part_total = 0.0f;
      }
      for (int32_t quad_inner = 0; quad_inner < (n + 3)/4 - 256*quad_outer; ++quad_inner)
        sum_k_part_total += sum_k_part_part[quad_inner];
      for (int32_t quad_inner = 0; quad_inner < 1; ++quad_inner)
        sum_k_part[quad_outer] += sum_k_part_total;
    }
  }
}

void kg_dot_product(
    const float *restrict x,
    const float *restrict y,
    float *restrict dot,
    float *restrict sum_k_part,
    int32_t n)
{
  KG_PARALLEL(kg_dot_product_launch_0(x, y, dot, sum_k_part, n));
  {
    float sum_k_total;
    _Alignas(64) float sum_k[256];
    _Alignas(64) float sum_k_part_1[256];
    for (int32_t quad_outer_part_inner = 0; quad_outer_part_inner < 256; ++quad_outer_part_inner) {
      sum_k[quad_outer_part_inner] = 0.0f;
      if (1024*quad_outer_part_inner < n) {
        sum_k_part_1[quad_outer_part_inner] = 0.0f;
        for (int32_t quad_outer_part_outer = 0; quad_outer_part_outer < min_i32((1279 - quad_outer_part_inner)/256, (n - 1024*quad_outer_part_inner + 262143)/262144); ++quad_outer_part_outer)
          sum_k_part_1[quad_outer_part_inner] += sum_k_part[256*quad_outer_part_outer + quad_outer_part_inner];
      }
      if (n >= 1 && quad_outer_part_inner < 1)
        sum_k_total = 0.0f;
    }
    if (n >= 1) {
      for (int32_t quad_outer_part_inner = 0; quad_outer_part_inner < min_i32(256, (n + 1023)/1024); ++quad_outer_part_inner)
        sum_k_total += sum_k_part_1[quad_outer_part_inner];
    }
    for (int32_t quad_outer_part_inner = 0; quad_outer_part_inner < 256; ++quad_outer_part_inner) {
      if (n >= 1)
        sum_k[quad_outer_part_inner] += sum_k_total;
      if (quad_outer_part_inner < 1)
        dot[0] = sum_k[quad_outer_part_inner];
    }
  }
}
