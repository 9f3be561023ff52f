"""The sampling settings that an imported language model recommends."""

from typing import Annotated

from pydantic import Field

from leafsolve.config import Options
from leafsolve.config.types import NonNegativeInt, PositiveFloat

Probability = Annotated[float, Field(ge=0, le=1)]


class SamplingDefaults(Options):
    """The defaults of `generate`, named as in transformers. Each is None if the model does not set it."""

    temperature: Annotated[float, Field(ge=0)] | None = None  # 0 is greedy
    top_k: NonNegativeInt | None = None  # 0 keeps all tokens
    top_p: Probability | None = None
    min_p: Probability | None = None
    repetition_penalty: PositiveFloat | None = None  # applies in greedy decoding too
