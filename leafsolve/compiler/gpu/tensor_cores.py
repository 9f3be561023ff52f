"""OpenCL C wrappers of the PTX instructions of NVIDIA's sm_80 and later: `mma`, `ldmatrix` and `cp.async`.

A fragment is 16 rows of an operand by 32 bytes of K, which a warp holds in four registers a thread. Register r holds
the 8 rows from `ROW_START(r)` and the 16 bytes from `K_BYTES(r)`, which differ for the two sides of a matmul. Within
that quarter, lane l has word l mod 4 of row l / 4.

`multiply_*` multiplies fragment `a` by rows 8 `half_index` to 8 `half_index` + 7 of fragment `b`. Lane l accumulates
columns 2 (l mod 4) and the next: in `upper` for row l / 4, and in `lower` for the row 8 below.
"""

from collections.abc import Collection

from leafsolve.compiler.device_function import KernelFeature

FEATURES = {KernelFeature.MATRIX_INSTRUCTIONS, KernelFeature.TF32_MATMULS, KernelFeature.ASYNC_COPIES}

# SWIZZLE gives the byte offset of byte `column` of a row. It permutes units of `unit` bytes within each 128 bytes, so
# that one column of consecutive rows lies in different banks.
# COPY_ASYNC is predicated on `step`, so that no branch splits the main loop.
# The mma instruction truncates to TF32, so adding half a unit in the last place makes it round to the nearest value.
# Unlike an integer addition, this leaves NaN and infinity as they are.
PORTABLE_FUNCTIONS = r"""#define LINE_BYTES(row_bytes) ((row_bytes) < 128 ? (row_bytes) : 128)
#define SWIZZLE(row, column, row_bytes, unit) ((uint)(row) * (row_bytes) \
  + ((uint)(column) ^ (uint)(row) % 8 / (128 / LINE_BYTES(row_bytes)) * (unit) % LINE_BYTES(row_bytes)))
#define ROUND_TO_TF32(bits) as_uint(as_float(bits) + as_float((bits) & 0xff800000u) * 0x1p-11f)"""

PTX_FUNCTIONS = r"""typedef struct { uint r0, r1, r2, r3; } fragment;
#define LOCAL_ADDRESS(pointer) ((uint)(size_t)(pointer))
#define LDMATRIX(form, pointer) \
  __asm__ volatile("ldmatrix.sync.aligned.m8n8.x4" form ".shared.b16 {%0, %1, %2, %3}, [%4];" \
  : "=r"(f.r0), "=r"(f.r1), "=r"(f.r2), "=r"(f.r3) : "r"(LOCAL_ADDRESS(pointer)) : "memory")
#define MMA(form) \
  __asm__ volatile("mma.sync.aligned." form " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
  : "+f"(upper[0]), "+f"(upper[1]), "+f"(lower[0]), "+f"(lower[1]) \
  : "r"(a.r0), "r"(a.r1), "r"(a.r2), "r"(a.r3), "r"(half_index ? b.r2 : b.r0), "r"(half_index ? b.r3 : b.r1))
#define COPY_ASYNC(cache, bytes, target, source, is_inside, step, step_count) __asm__ volatile( \
  "{ .reg .pred enabled; setp.lt.s32 enabled, %3, %4; " \
  "@enabled cp.async." #cache ".shared.global [%0], [%1], " #bytes ", %2; }" \
  :: "r"(LOCAL_ADDRESS(target)), "l"(source), "r"((is_inside) ? bytes : 0), "r"((int)(step)), "r"(step_count) \
  : "memory")
#define COMMIT_COPIES() __asm__ volatile("cp.async.commit_group;" ::: "memory")
#define WAIT_FOR_COPIES(pending) __asm__ volatile("cp.async.wait_group " #pending ";" ::: "memory")
#define ROW_START(r) (8 * (side ? (r) / 2 : (r) % 2))
#define K_BYTES(r) (16 * (side ? (r) % 2 : (r) / 2))
INLINE fragment load_bfloat16(local char *panel, uint row, uint k, uint row_bytes, bool k_major, int side, uint lane) {
  fragment f;
  uint r = lane / 8;
  if (k_major) LDMATRIX("",
    panel + row * row_bytes + SWIZZLE(ROW_START(r) + lane % 8, 2 * k + K_BYTES(r), row_bytes, 16));
  else LDMATRIX(".trans",
    panel + k * row_bytes + SWIZZLE(K_BYTES(r) / 2 + lane % 8, 2 * (row + ROW_START(r)), row_bytes, 16));
  return f;
}
#define TF32_WORD(r) *(local uint *)(panel + k * row_bytes \
  + SWIZZLE(K_BYTES(r) / 4 + lane % 4, 4 * (row + ROW_START(r) + lane / 4), row_bytes, 32))
INLINE fragment load_tf32(local char *panel, uint row, uint k, uint row_bytes, bool k_major, int side, uint lane) {
  fragment f;
  uint r = lane / 8;
  if (k_major) LDMATRIX("",
    panel + row * row_bytes + SWIZZLE(ROW_START(r) + lane % 8, 4 * k + K_BYTES(r), row_bytes, 16));
  else f.r0 = TF32_WORD(0), f.r1 = TF32_WORD(1), f.r2 = TF32_WORD(2), f.r3 = TF32_WORD(3);
  f.r0 = ROUND_TO_TF32(f.r0), f.r1 = ROUND_TO_TF32(f.r1), f.r2 = ROUND_TO_TF32(f.r2), f.r3 = ROUND_TO_TF32(f.r3);
  return f;
}
INLINE void multiply_bfloat16(float *upper, float *lower, fragment a, fragment b, int half_index, uint lane) {
  MMA("m16n8k16.row.col.f32.bf16.bf16.f32");
}
INLINE void multiply_tf32(float *upper, float *lower, fragment a, fragment b, int half_index, uint lane) {
  MMA("m16n8k8.row.col.f32.tf32.tf32.f32");
}"""


def get_ptx_functions(features: Collection[KernelFeature]) -> str:
    """Return the definitions that functions with `features` need, which may be none."""
    return "" if FEATURES.isdisjoint(features) else f"{PORTABLE_FUNCTIONS}\n{PTX_FUNCTIONS}"
