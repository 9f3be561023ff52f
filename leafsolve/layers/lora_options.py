"""The option `lora` of a nested net."""

from typing import Any

from leafsolve.base.errors import OptionError
from leafsolve.config import Options
from leafsolve.config.types import DecayRate, NameList, PositiveFloat, PositiveInt
from leafsolve.layers.base import Layer


class LoraOptions(Options):
    """Low-rank adapters, which add (`alpha` / `rank`) · B·A·x to each of `targets` (Hu et al., 2021).

    `alpha` defaults to twice the rank. `dropout` applies to the input of A.
    """

    rank: PositiveInt = 8
    alpha: PositiveFloat | None = None
    targets: NameList | None = None
    dropout: DecayRate = 0.0

    def validate_options(self) -> None:
        if self.targets == []:
            raise OptionError("targets should not be empty", "targets")

    @property
    def scale(self) -> float:
        return self.alpha / self.rank if self.alpha else 2.0


class ResolvedLora(LoraOptions):
    """The form that a model file holds: `targets` are exact names, and `base` describes the adapted hub checkpoint."""

    base: dict[str, Any] | None = None


class Adaptable(Layer, abstract=True):
    """A container that `lora` freezes, except for its adapters and the parameters whose `lr_mult` `params` sets."""

    lora: LoraOptions | None = None

    def resolve_lora(self) -> ResolvedLora | None:
        """Return `lora` with the exact name of each target."""
        raise NotImplementedError(f"{type(self).__name__} must define resolve_lora()")

    def to_config(self) -> dict[str, Any]:
        config = super().to_config()
        for key, options in self.params.items():
            if self.lora and "lr_mult" not in options.model_fields_set:  # a saved default would unfreeze it
                del config["params"][key]["lr_mult"]
        return config
