"""The host's copy of everything that the next iteration depends on."""

from dataclasses import dataclass

import numpy as np

from leafsolve.base.arrays import Array
from leafsolve.base.checkpoint_tensors import select_group


@dataclass
class Counters:
    """The progress of a run. Checkpoints save the fields by name."""

    iteration: int = 0
    samples: int = 0  # the offset in the sample stream
    passes: int = 0  # backward passes, on which random layers are keyed
    tokens: int = 0  # of the conversations so far; other samples are not counted
    averaged: int = 0  # updates in the moving average of the weights
    loss_sum: float = 0.0  # since the last training record
    loss_count: int = 0


@dataclass(frozen=True, eq=False)
class Snapshot:
    """The counters and the tensors that training changes, at one iteration."""

    counters: Counters
    tensors: dict[str, Array]  # named net/..., solver/... and ema/...

    def get_group(self, group: str) -> dict[str, Array]:
        """Return the tensors named `<group>/...`, without that prefix."""
        return select_group(group, self.tensors)

    def find_non_finite_tensor(self) -> str | None:
        """Return the name of the first tensor that holds NaN or infinity."""
        return next((name for name, array in self.tensors.items() if not np.isfinite(array).all()), None)
