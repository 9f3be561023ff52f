"""The result of code generation: a C function, with its cost and the optimizations that it uses."""

from dataclasses import dataclass
from enum import StrEnum

from leafsolve.ops import Expr, Tensor


class KernelFeature(StrEnum):
    """An optimization that can be disabled, in case a driver miscompiles it. Warnings show the values."""

    VECTORS = "vectors"
    TREE_REDUCTIONS = "tree reductions"
    PARTITIONED_SCATTERS = "partitioned scatters"
    TILED_MATMULS = "tiled matmuls"
    ASYNC_COPIES = "asynchronous copies"
    MATRIX_INSTRUCTIONS = "matrix instructions"
    TF32_MATMULS = "TF32 matmuls"
    INT16_MATMULS = "int16 matmuls"
    MATRIX_VECTOR_PRODUCTS = "matrix-vector products"
    FUSION_GROUPS = "fusion groups"
    RECURRENT_KERNELS = "recurrent kernels"


@dataclass(frozen=True, eq=False)
class DeviceFunction:
    """An op as a C function of its target's arguments, its tensors and its scalars. It is called once per item."""

    code: str  # the parameter list and the body
    item_count: int
    tensors: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    scalars: tuple[Expr, ...]
    label: str
    cycles: float  # an estimate
    flops: int  # of its contraction, if it has one
    features: tuple[KernelFeature, ...]
    group_size: int = 0  # on a GPU, the threads of each item
    local_floats: int = 0  # the local memory that those threads share
    tiling: tuple[str, int] | None = None  # a GPU matmul's key in `GpuProperties.tilings`, and its candidate count
