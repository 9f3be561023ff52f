"""Targets whose matrix instructions are replaced by portable OpenCL C, so that their kernels run on any device."""

from dataclasses import dataclass

from leafsolve.compiler.cpu.target import CpuTarget
from leafsolve.compiler.gpu import tensor_cores
from leafsolve.compiler.gpu.target import GpuTarget

# Loops are not unrolled, since PoCL would take minutes to compile a copy of the emulation for each instruction.
# A thread cannot read another's registers, so a fragment holds the location of its elements.
# An asynchronous copy completes at once, which is the earliest that the hardware could write its target.
TENSOR_CORE_FUNCTIONS = r"""#undef _Pragma
#define _Pragma(directive) __attribute__((opencl_unroll_hint(1)))
typedef struct { local char *panel; uint4 location; } fragment;
#define COPY_ASYNC(cache, bytes, target, source, is_inside, step, step_count) \
  if (step < step_count) copy_aligned(target, source, bytes, is_inside)
#define COMMIT_COPIES()
#define WAIT_FOR_COPIES(pending)
INLINE void copy_aligned(local char *target, global const char *source, uint bytes, bool is_inside) {
  bool is_aligned = ((size_t)target | (size_t)source) % bytes == 0;
  for (uint i = 0; i < bytes / 4; i++)
    ((local uint *)target)[i] = !is_aligned ? 0xffffffffu : is_inside ? ((global const uint *)source)[i] : 0;
}
#define LOAD_FRAGMENT(name) \
  INLINE fragment name(local char *panel, uint row, uint k, uint row_bytes, bool is_k_major, int side, uint lane) { \
    fragment f = {panel, (uint4)(row, k, row_bytes, is_k_major)}; \
    return f; \
  }
LOAD_FRAGMENT(load_bfloat16) LOAD_FRAGMENT(load_tf32)
INLINE float read_element(local char *panel, uint4 location, uint row, uint k, uint bytes) {
  row += location.s0, k += location.s1;
  local char *element = panel
    + (location.s3 ? SWIZZLE(row, bytes * k, location.s2, 16) : SWIZZLE(k, bytes * row, location.s2, 8 * bytes));
  if (bytes == 2) return as_float((uint)*(local ushort *)element << 16);
  return as_float(ROUND_TO_TF32(*(local uint *)element) & 0xffffe000u);
}
float4 multiply_fragments(local char *a_panel, uint4 a, local char *b_panel, uint4 b, uint lane, uint bytes) {
  float4 sums = 0.0f;
  _Pragma("unroll 1") for (uint k = 0; k < 32 / bytes; k++) {
    float2 rows = {read_element(a_panel, a, lane / 4, k, bytes), read_element(a_panel, a, lane / 4 + 8, k, bytes)};
    sums.even += rows * read_element(b_panel, b, lane % 4 * 2, k, bytes);
    sums.odd += rows * read_element(b_panel, b, lane % 4 * 2 + 1, k, bytes);
  }
  return sums;
}
#define MULTIPLY(name, bytes) \
  INLINE void name(float *upper, float *lower, fragment a, fragment b, int half_index, uint lane) { \
    b.location.s0 += 8 * half_index; \
    float4 sums = multiply_fragments(a.panel, a.location, b.panel, b.location, lane, bytes); \
    upper[0] += sums.s0, upper[1] += sums.s1, lower[0] += sums.s2, lower[1] += sums.s3; \
  }
MULTIPLY(multiply_bfloat16, 2) MULTIPLY(multiply_tf32, 4)"""

BFLOAT16_DOT_INSTRUCTION = '__asm__("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));'
BFLOAT16_DOT_EMULATION = (
    "sums += as_float16(a & 0xffff0000u) * as_float16(b & 0xffff0000u) + as_float16(a << 16) * as_float16(b << 16);"
)


@dataclass(frozen=True, kw_only=True)
class EmulatedGpuTarget(GpuTarget):
    tensor_cores: bool = True

    def get_preamble(self, features):
        return super().get_preamble(features).replace(tensor_cores.PTX_FUNCTIONS, TENSOR_CORE_FUNCTIONS)


class EmulatedCpuTarget(CpuTarget):
    def get_preamble(self, features):
        return super().get_preamble(features).replace(BFLOAT16_DOT_INSTRUCTION, BFLOAT16_DOT_EMULATION)
