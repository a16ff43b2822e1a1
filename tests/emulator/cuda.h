// What generated CUDA expects of its compiler, for g++. It includes nothing, to compile quickly.
#pragma once

typedef __SIZE_TYPE__ size_t;

struct dim3 { unsigned x, y, z; };

namespace emulator {
typedef unsigned long long Word;
enum Type { f16, bf16, tf32, f64, e4m3, e5m2, s8 };

// The addresses of the registers in a PTX vector operand.
struct Registers { int count; const void *at[128]; };

[[noreturn]] void fail(const char *format, ...);
void *shared_array(const char *name, size_t bytes, size_t element_bytes, size_t alignment);
unsigned shared_address(const void *pointer);
void note_atomic(const void *cell, size_t bytes);
void check_bounds(const void *cell, size_t bytes);

// The models, in instructions.h.
void bar_sync(int number, int threads);
void bar_warp_sync();
Word shfl_bfly(Word value, int distance);
void fence_proxy_async();
float cvt_from_f16(unsigned short bits);
unsigned short cvt_to_f16(float value);
unsigned short cvt_to_bf16(float value);
unsigned fma_pair(Type type, unsigned a, unsigned b, unsigned c);
unsigned prmt(unsigned low, unsigned high, unsigned selector);
float ex2_ftz(float power);
float max_nan(float a, float b);
void setmaxnreg(int count);
void cp_async(unsigned target, size_t source, int bytes);
void cp_async_commit_group();
void cp_async_wait_group(int pending);
void ldmatrix(bool transposed, const Registers &targets, unsigned row);
void mma(int m, int k, Type type, const Registers &d, const Word *a, const Word *b);
void wgmma(int n, Type type, const Registers &d, const Registers &a, Word a_descriptor,
           Word b_descriptor, bool a_transposed, bool b_transposed, bool adds);
void wgmma_fence();
void wgmma_commit_group();
void wgmma_wait_group(int pending);
void pin_register(const void *address);
void mbarrier_init(unsigned address, int arrivals);
void mbarrier_arrive(unsigned address, int expected_bytes);
void mbarrier_wait(unsigned address, unsigned parity);
void cp_async_bulk_tensor(unsigned target, const void *map, int rank, const int *corner,
                          unsigned mbarrier);
}

#ifndef EMULATOR_RUNTIME

#define __CUDA_ARCH__ 900
#define __global__
#define __device__
#define __grid_constant__
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
#define assert(condition) ((condition) ? (void)0 : emulator::fail("assertion: %s", #condition))
#define __trap() __builtin_trap()
#define UNWATCHED_ __attribute__((no_sanitize("thread", "undefined")))

extern const dim3 threadIdx, blockIdx, blockDim, gridDim;
extern char kg_shared[];

#define VECTORS_(name, T) \
  struct alignas(2*sizeof(T)) name##2 { T x, y; }; \
  struct alignas(16) name##4 { T x, y, z, w; };
VECTORS_(float, float) VECTORS_(double, double) VECTORS_(uint, unsigned) VECTORS_(int, int)

namespace emulator {
template <class To, class From> UNWATCHED_ To bits_as(From value) {
  union { Word all; From from; To to; } both = {0};
  both.from = value;
  return both.to;
}
template <class T> Word word(T value) { return bits_as<Word>(value); }

// One of a launch's parameters, as whatever type the kernel takes.
struct Parameter {
  const void *address;
  template <class T> UNWATCHED_ operator T() const {
    T value;
    __builtin_memcpy(&value, address, sizeof value);
    return value;
  }
};
template <class T> struct Same { typedef T Type; };
template <class T> struct List { T items[8]; };
}

#define __syncthreads() emulator::bar_sync(0, 0)
#define __syncwarp() emulator::bar_warp_sync()
template <class T> T __shfl_xor_sync(unsigned mask, T value, int distance) {
  assert(mask == ~0u);
  return emulator::bits_as<T>(emulator::shfl_bfly(emulator::word(value), distance));
}
#define __shfl_sync(mask, value, lane) __shfl_xor_sync(mask, value, (lane) ^ threadIdx.x % 32)
inline size_t __cvta_generic_to_shared(const void *p) { return emulator::shared_address(p); }
inline size_t __cvta_generic_to_global(const void *p) { return (size_t)p; }
#define __int_as_float(x) emulator::bits_as<float, int>(x)
#define __uint_as_float(x) emulator::bits_as<float, unsigned>(x)
#define __float_as_uint(x) emulator::bits_as<unsigned, float>(x)

// Threads never run at the same time, so any update is atomic.
#define ATOMIC_(name, result) \
  template <class T> UNWATCHED_ T name(T *cell, typename emulator::Same<T>::Type value) { \
    emulator::note_atomic(cell, sizeof(T)); \
    const T old = *cell; \
    *cell = result; \
    return old; \
  }
ATOMIC_(atomicAdd, old + value) ATOMIC_(atomicAnd, old & value) ATOMIC_(atomicOr, old | value)
ATOMIC_(atomicXor, old ^ value) ATOMIC_(atomicMin, value < old ? value : old)
ATOMIC_(atomicMax, value > old ? value : old) ATOMIC_(atomicExch, value)

// A narrow element is swapped with the word around it, which is no race with its neighbours.
template <class T, class U, class V> UNWATCHED_ T atomicCAS(T *cell, U expected, V value) {
  emulator::check_bounds(cell, 1);
  const T old = *cell;
  if (old == (T)expected) *cell = value;
  return old;
}

#define MATH_(name, ...) \
  extern "C" double name(__VA_ARGS__(double)); \
  extern "C" float name##f(__VA_ARGS__(float));
extern "C" int printf(const char *, ...);
extern "C" double frexp(double, int *);
#define ONE_(T) T
#define TWO_(T) T, T
#define THREE_(T) T, T, T
#define SCALED_(T) T, int
#define UNARY_(a, b, c, d) MATH_(a, ONE_) MATH_(b, ONE_) MATH_(c, ONE_) MATH_(d, ONE_)
UNARY_(sin, cos, tan, asin) UNARY_(acos, atan, sinh, cosh) UNARY_(tanh, asinh, acosh, atanh)
UNARY_(exp, exp2, exp10, expm1) UNARY_(log, log2, log10, log1p) UNARY_(sqrt, cbrt, erf, erfc)
UNARY_(floor, ceil, trunc, rint) UNARY_(fabs, lgamma, tgamma, round)
MATH_(pow, TWO_) MATH_(atan2, TWO_) MATH_(hypot, TWO_) MATH_(fmod, TWO_) MATH_(fmin, TWO_)
MATH_(fmax, TWO_) MATH_(copysign, TWO_) MATH_(nextafter, TWO_) MATH_(fma, THREE_)
MATH_(ldexp, SCALED_)
inline double rsqrt(double x) { return 1/sqrt(x); }
inline float rsqrtf(float x) { return 1/sqrtf(x); }
inline float __fdividef(float a, float b) { return a/b; }
inline float __fmul_rn(float a, float b) { return a*b; }
inline double __dmul_rn(double a, double b) { return a*b; }
template <class T> bool isnan(T x) { return __builtin_isnan(x); }
template <class T> bool isinf(T x) { return __builtin_isinf(x); }
template <class T> bool isfinite(T x) { return __builtin_isfinite(x); }
template <class T> bool signbit(T x) { return __builtin_signbit(x); }

#endif
