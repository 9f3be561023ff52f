"""The transformer block."""

from collections.abc import Callable
from functools import partial
from typing import Annotated, Literal

from leafsolve.config.types import CaseInsensitive, PositiveInt
from leafsolve.layers.activations import GELU, Add, Dropout, Multiply, ReLU, SiLU
from leafsolve.layers.arithmetic import Scale
from leafsolve.layers.attention import Attention, MultiHeadLayer
from leafsolve.layers.base import Layer, Sublayer
from leafsolve.layers.containers import Block
from leafsolve.layers.normalization import LayerNorm, RMSNorm
from leafsolve.layers.tape import Tape
from leafsolve.ops import Shape, Tensor

ACTIVATIONS: dict[str, Callable[[], Layer]] = {
    "gelu": GELU,
    "gelu_tanh": partial(GELU, approximate=True),
    "relu": ReLU,
    "silu": SiLU,
}


class Transformer(MultiHeadLayer, Block):
    """Attention, then two Linear layers with `hidden` channels between them (4C), each with a residual connection.

    Sublayers and parameters are named as in PyTorch's `TransformerEncoderLayer`. With `norm_first`, add a norm after
    the last block. `layer_scale` multiplies each branch by a learned vector, initially 1 (Touvron et al., 2021).
    If `gated`, the activation applies to a third Linear layer, `gate`, and multiplies `linear1` (Shazeer, 2020).
    """

    hidden: PositiveInt | None = None
    activation: Annotated[Literal["gelu", "gelu_tanh", "relu", "silu"], CaseInsensitive] = "gelu"
    gated: bool = False
    norm: Annotated[Literal["layer", "rms"], CaseInsensitive] = "layer"
    norm_first: bool = True
    layer_scale: bool = False
    lengths: str | None = None

    def declare_sublayers(self, shape: Shape) -> dict[str, Layer]:
        self.get_head_size(shape)
        option_names = Attention.get_fields().keys() - Layer.get_fields().keys() - (set() if self.qk_norm else {"eps"})
        hidden_size = self.hidden or 4 * shape[1]
        sublayers: dict[str, Layer] = {
            "self_attn": Attention(**{name: getattr(self, name) for name in option_names}),
            "linear1": self._create_projection(hidden_size, self.bias),
            "activation": ACTIVATIONS[self.activation](),
            "linear2": self._create_projection(shape[1], self.bias),
        }
        if self.gated:
            sublayers |= {"gate": self._create_projection(hidden_size, self.bias), "multiply": Multiply()}
        for number in (1, 2):
            sublayers[f"norm{number}"] = self._create_norm()
            sublayers[f"dropout{number}"] = Dropout(ratio=self.dropout)
            sublayers[f"add{number}"] = Add()
            if self.layer_scale:
                sublayers[f"scale{number}"] = Scale(bias=False)
        return sublayers

    def _create_norm(self) -> Layer:
        options = self._get_norm_options()
        return RMSNorm(**options) if self.norm == "rms" else LayerNorm(over="channels", bias=self.bias, **options)

    def emit(self, tape: Tape, x: Tensor, **sublayers: Sublayer) -> Tensor:
        def emit_mlp(x: Tensor) -> Tensor:
            hidden = sublayers["activation"](sublayers["gate" if self.gated else "linear1"](x))
            if self.gated:
                hidden = sublayers["multiply"](hidden, sublayers["linear1"](x))
            output: Tensor = sublayers["linear2"](hidden)
            return output

        for number, emit_branch in enumerate((sublayers["self_attn"], emit_mlp), 1):
            norm = sublayers[f"norm{number}"]
            y = emit_branch(norm(x) if self.norm_first else x)
            if self.layer_scale:
                y = sublayers[f"scale{number}"](y)
            if self.dropout:
                y = sublayers[f"dropout{number}"](y)
            x = sublayers[f"add{number}"](x, y)
            if not self.norm_first:
                x = norm(x)
        return x
