"""The definitions at the start of every CPU program.

Indices are 64-bit, since a CPU is slower with 32-bit ones. The rest is for Clang, which PoCL uses:

- PoCL's vstore writes a wide vector 16 bytes at a time, so `LOAD` and `STORE` cast pointers instead.
- Without min_vector_width, Clang would then use half of an AVX-512 register. On other processors it would make PoCL
  inline every function into its kernel, which doubles the time to compile.
- A call clobbers all vector registers. So `free_registers` keeps an epilogue's constants from displacing a matmul's
  accumulators, and the most common math functions, which PoCL may leave as calls, are defined inline.
- `LOAD_IF` reads padding from `ZEROS`, since a branch at each border of a small image is often mispredicted.
- exp(x) is 2ⁿ · exp(r), with a minimax polynomial for |r| ≤ ln 2 / 2. Adding 1.5 · 2²³ rounds n into the low bits.
  Results below 2⁻¹²⁵ are 0.
"""

PREAMBLE = r"""typedef long idx;
typedef ulong uidx;
#if defined(__clang__) && (defined(__x86_64__) || defined(__aarch64__))
#ifdef __AVX512F__
#define FULL_WIDTH __attribute__((min_vector_width(512)))
#else
#define FULL_WIDTH
#endif
#define STAGE __attribute__((noinline)) FULL_WIDTH void
#define LOOSE(n) typedef float##n loose##n __attribute__((aligned(4)));
LOOSE(2) LOOSE(4) LOOSE(8) LOOSE(16)
#define LOAD(n, pointer) (*(global const loose##n *)(pointer))
#define STORE(n, pointer, value) (*(global loose##n *)(pointer) = (value))
__attribute__((noinline)) void free_registers(void) { __asm__ volatile(""); }
constant float16 ZEROS = 0.0f;
static inline global const float *or_zeros(size_t is_inside, size_t pointer) {
  size_t zeros = (size_t)&ZEROS, mask = -is_inside;
  __asm__("" : "+r"(mask));
  return (global const float *)(zeros + ((pointer - zeros) & mask));
}
#define LOAD_IF(n, test, pointer) LOAD(n, or_zeros(test, (size_t)(pointer)))
#define PREFETCH(pointer) __builtin_prefetch((const void *)(size_t)(pointer))
#define OWN static inline __attribute__((overloadable, always_inline))
#define MATH(T, U, n) \
  OWN T own_fabs(T x) { return __builtin_astype(__builtin_astype(x, U) & 0x7fffffffu, T); } \
  OWN T own_sqrt(T x) { \
    union { T all; float lane[n]; } y = {x}; \
    _Pragma("unroll") for (int i = 0; i < n; i++) y.lane[i] = __builtin_sqrtf(y.lane[i]); \
    return y.all; \
  } \
  OWN T own_exp(T x) { \
    x = x > 89.0f ? (T)(89.0f) : x; \
    T shifted = x * 1.44269504f + 12583038.0f, power = shifted - 12583038.0f; \
    T r = x - power * 0.693359375f + power * 2.12194440e-4f; \
    T high = 0.333330413f + r * (0.0833367758f + r * (0.0167374304f + r * 0.00276292037f)); \
    T twice = 2.0f + r * (2.0f + r * (0.999999869f + r * high)); \
    return x < -86.6f ? (T)(0.0f) : twice * __builtin_astype(__builtin_astype(shifted, U) << 23, T); \
  }
MATH(float, uint, 1) MATH(float2, uint2, 2) MATH(float4, uint4, 4) MATH(float8, uint8, 8) MATH(float16, uint16, 16)
#undef fabs
#undef sqrt
#undef exp
#define fabs own_fabs
#define sqrt own_sqrt
#define exp own_exp
#else
#define free_registers()
#define PREFETCH(pointer)
#define STAGE void
#define LOAD_IF(n, test, pointer) ((test) ? LOAD(n, pointer) : (float##n)(0.0f))
#define LOAD(n, pointer) vload##n(0, pointer)
#define STORE(n, pointer, value) vstore##n(value, 0, pointer)
#endif"""

# Each lane of `a` and `b` holds two bfloat16 values, and both products are added to that lane of `sums`.
BFLOAT16_DOT_FUNCTIONS = """typedef uint loose_pair __attribute__((aligned(2), may_alias));
static inline __attribute__((always_inline, min_vector_width(512)))
float16 add_pairs(float16 sums, uint16 a, uint16 b) {
  __asm__("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
  return sums;
}"""
