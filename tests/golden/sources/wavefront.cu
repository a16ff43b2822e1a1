// for (int wave = 3; wave < 2*n + m - 5; ++wave)
//   kg_gauss_seidel: (min_i32((n + 126)/128, (wave + 255)/256) - max_i32(0, floor_div_i32(wave - m + 3, 256))) blocks of (128) threads

__device__ inline int max_i32(int a, int b) { return a > b ? a : b; }
__device__ inline int floor_div_i32(int a, int b) {
  if (a >= 0 && b > 0) return a / b;
  if (b == 0 || b == -1) return (int)((unsigned)a * (unsigned)b);
  return a / b - (a % b != 0 && (a < 0) != (b < 0));
}

extern "C" __global__ void __launch_bounds__(128)
kg_gauss_seidel(float *__restrict__ u, int m, int n, int wave)
{
  const int lane_outer = max_i32(0, floor_div_i32(wave - m + 3, 256)) + (int)(blockIdx.x);
  const int lane_inner = threadIdx.x;
  if (128*lane_outer + lane_inner >= 1 && 128*lane_outer + lane_inner + 1 < n && 256*lane_outer + 2*lane_inner < wave && wave + 1 < 256*lane_outer + 2*lane_inner + m)
    u[(128*lane_outer + lane_inner)*m + wave - 256*lane_outer - 2*lane_inner] = (u[(128*lane_outer + lane_inner - 1)*m + wave - 256*lane_outer - 2*lane_inner - 1] + u[(128*lane_outer + lane_inner - 1)*m + wave - 256*lane_outer - 2*lane_inner + 1] + u[(128*lane_outer + lane_inner)*m + wave - 256*lane_outer - 2*lane_inner - 1] + u[(128*lane_outer + lane_inner)*m + wave - 256*lane_outer - 2*lane_inner + 1] + u[(128*lane_outer + lane_inner + 1)*m + wave - 256*lane_outer - 2*lane_inner - 1] + u[(128*lane_outer + lane_inner + 1)*m + wave - 256*lane_outer - 2*lane_inner + 1])/6.0f;
}
