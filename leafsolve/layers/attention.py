"""Multi-head attention (Vaswani et al., 2017)."""

from typing import Annotated, Any

from pydantic import Field

from leafsolve.base.errors import OptionError
from leafsolve.config.types import DecayRate, PositiveFloat, PositiveInt
from leafsolve.layers.base import Layer, Padded, Reach, Sublayer
from leafsolve.layers.blockwise_attention import BlockwiseAttention
from leafsolve.layers.cached_attention import attend_to_cache, update_kv_cache
from leafsolve.layers.linear import Linear, get_sequence_length
from leafsolve.layers.normalization import RMSNorm
from leafsolve.layers.relative_bias import MAX_RELATIVE_DISTANCE, create_relative_score
from leafsolve.layers.rotary import DEFAULT_ROTARY_BASE, RotaryEmbedding, RotaryScaling
from leafsolve.layers.tape import Tape
from leafsolve.ops import Shape, Tensor
from leafsolve.params import Gaussian, Param, Xavier


class MultiHeadLayer(Layer, abstract=True):
    """The options that `Attention` and `Transformer` have in common."""

    num_heads: PositiveInt
    num_kv_heads: PositiveInt | None = None
    head_size: PositiveInt | None = None
    causal: bool = False
    sliding_window: PositiveInt | None = None
    rotary: bool = False
    rotary_base: Annotated[float, Field(gt=1)] = DEFAULT_ROTARY_BASE
    rotary_scaling: RotaryScaling | None = None
    relative_buckets: Annotated[int, Field(ge=4, le=2 * MAX_RELATIVE_DISTANCE, multiple_of=4)] | None = None
    qk_norm: bool = False
    eps: PositiveFloat | None = None
    dropout: DecayRate = 0.0
    bias: bool = True
    qkv_bias: bool | None = None

    def validate_options(self) -> None:
        if self.num_kv_heads and self.num_heads % self.num_kv_heads:
            message = f"num_kv_heads should divide num_heads, {self.num_heads}, but is {self.num_kv_heads}"
            raise OptionError(message, "num_kv_heads")
        self._require_flag("causal", "sliding_window")
        self._require_flag("rotary", "rotary_base", "rotary_scaling")

    def _require_flag(self, flag_name: str, *dependent_names: str) -> None:
        """Raise `OptionError` if one of the options `dependent_names` is set without the option `flag_name`."""
        for name in dependent_names:
            if getattr(self, name) != self.get_fields()[name].default and not getattr(self, flag_name):
                raise OptionError(f"{name} applies only with {flag_name}: true", name)

    def get_head_size(self, shape: Shape) -> int:
        """Return the number of channels of one head, for an input of `shape`."""
        get_sequence_length(shape)
        if not self.head_size and shape[1] % self.num_heads:
            raise OptionError(f"num_heads should divide the {shape[1]} channels, but is {self.num_heads}", "num_heads")
        head_size = self.head_size or shape[1] // self.num_heads
        if self.rotary and head_size % 2:
            raise OptionError(f"rotary needs an even number of channels in each head, not {head_size}", "rotary")
        return head_size

    def _get_norm_options(self) -> dict[str, Any]:
        return {"eps": self.eps} if self.eps else {}

    @staticmethod
    def _create_projection(channel_count: int, bias: bool) -> Linear:
        return Linear(num_output=channel_count, flatten=False, bias=bias)


class Attention(MultiHeadLayer, Padded):
    """Attention with `num_heads` heads over its input, or over the keys and values of a second input.

    `causal` masks later positions, and `sliding_window` all but that many of the others. `rotary` rotates queries and
    keys by their positions, after the RMS norms `q_norm` and `k_norm` of each head if `qk_norm`. With
    `relative_buckets`, each head adds a learned `relative_bias` to its logits.

    Its sublayers `q_proj`, `k_proj` and `v_proj` use thirds of `in_proj_weight`, and are followed by `out_proj`. They
    have their own weights with `head_size` or with `num_kv_heads`, which groups the queries (Ainslie et al., 2023).
    """

    def validate_options(self) -> None:
        super().validate_options()
        self._require_flag("qk_norm", "eps")

    @property
    def reach(self) -> Reach:
        return "earlier" if self.causal else "all"

    @property
    def supports_packing(self) -> bool:
        return self.causal

    @property
    def has_qkv_bias(self) -> bool:
        return self.bias if self.qkv_bias is None else self.qkv_bias

    @property
    def has_separate_projections(self) -> bool:
        """Whether it has the parameters of transformers' decoders, rather than those of `nn.MultiheadAttention`."""
        return bool(self.num_kv_heads or self.head_size)

    def weights(self, shape: Shape, memory_shape: Shape | None = None) -> dict[str, Param]:
        self.get_head_size(shape)  # validates the shape
        width = shape[1]
        if memory_shape and (len(memory_shape) != 3 or memory_shape[1] != width):
            raise OptionError(f"its second input should be a sequence of {width} channels, like the first", "inputs")
        params = {}
        if not self.has_separate_projections:
            initializer = Xavier(variance_norm="average")
            params["in_proj_weight"] = Param((3 * width, width), initializer, decay_mult=1, matrix=True)
            if self.has_qkv_bias:
                params["in_proj_bias"] = Param((3 * width,))
        if self.relative_buckets:
            params["relative_bias"] = Param((self.relative_buckets, self.num_heads), Gaussian(std=0.02), order=(0, 1))
        return params

    def declare_sublayers(self, shape: Shape, memory_shape: Shape | None = None) -> dict[str, Layer]:
        head_size = self.get_head_size(shape)
        kv_head_count = self.num_kv_heads or self.num_heads
        sublayers: dict[str, Layer] = {
            name: self._create_projection(head_count * head_size, self.has_qkv_bias)
            for name, head_count in {"q_proj": self.num_heads, "k_proj": kv_head_count, "v_proj": kv_head_count}.items()
        }
        if self.qk_norm:
            sublayers |= {
                name: RMSNorm(head_size=head_size, **self._get_norm_options()) for name in ("q_norm", "k_norm")
            }
        return sublayers | {"out_proj": self._create_projection(shape[1], self.bias)}

    def emit(
        self, tape: Tape, x: Tensor, memory: Tensor | None = None, lengths: Tensor | None = None, *,
        q_proj: Sublayer, k_proj: Sublayer, v_proj: Sublayer, out_proj: Sublayer, q_norm: Sublayer | None = None,
        k_norm: Sublayer | None = None, relative_bias: Tensor | None = None, **weights: Tensor,
    ) -> Tensor:  # fmt: skip
        if memory and tape.positions:
            raise OptionError("a second input does not apply to packed conversations: remove it", "inputs")
        head_size = self.get_head_size(x.shape)

        def project_heads(index: int, projection: Sublayer, source: Tensor, head_count: int) -> Tensor:
            start, stop = index * x.shape[1], (index + 1) * x.shape[1]
            slices = {name.removeprefix("in_proj_"): tape.slice(w, 0, start, stop) for name, w in weights.items()}
            y: Tensor = projection(source, **slices)
            if y.shape[1] != head_count * head_size:
                message = f"a projection has {y.shape[1]} channels, not {head_count} heads of {head_size}"
                raise OptionError(f"{message}: set num_kv_heads or head_size rather than its num_output", "sublayers")
            return y

        queries = project_heads(0, q_proj, x, self.num_heads)
        keys = project_heads(1, k_proj, memory or x, self.num_kv_heads or self.num_heads)
        values = project_heads(2, v_proj, memory or x, self.num_kv_heads or self.num_heads)
        if q_norm and k_norm:
            queries, keys = q_norm(queries), k_norm(keys)
        if self.rotary:
            rotary = RotaryEmbedding(head_size, self.rotary_base, self.rotary_scaling, self.has_separate_projections)
            queries, keys = rotary.emit_rotation(tape, queries), rotary.emit_rotation(tape, keys)
        if tape.context_length:
            keys, values = update_kv_cache(tape, keys, head_size), update_kv_cache(tape, values, head_size)
        score = create_relative_score(tape, relative_bias, queries.shape, keys.shape[2]) if relative_bias else None
        window = self.sliding_window
        if tape.context_length:
            y = attend_to_cache(tape, queries, keys, values, score, window)
        else:
            y = BlockwiseAttention(
                tape, queries, keys, values, self.num_heads, self.causal, self.dropout, lengths, score, window
            ).emit_forward()
        output: Tensor = out_proj(y)
        return output
