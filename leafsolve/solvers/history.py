"""A solver's state on the device, and the namespace through which a rule reads and assigns it."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from leafsolve.ops import Shape, Tensor
from leafsolve.params import BLOCK_SIZE, DeviceArray, Parameter, ParameterStore

EVALUATION_OFFSET = "to_evaluated"  # the saved name of the history that holds evaluated weights minus trained weights


class SolverState:
    """Allocates the zero-initialized history tensors of a solver. `arrays` maps their saved names to them."""

    def __init__(self, table: ParameterStore) -> None:
        self.table = table
        self.arrays: dict[str, DeviceArray] = {}
        self.evaluation_offsets: dict[Parameter, Tensor] = {}
        self.read_names: set[str] = set()  # a name that is read but never assigned is misspelled
        self.assigned_names: set[str] = set()
        self.has_provisional_shapes = False  # whether a rule has read history before its shape was known
        self._flat_tensors: dict[tuple[str, tuple[Parameter, ...]], Tensor] = {}
        self._shaped_tensors: dict[str, tuple[Tensor, Shape]] = {}

    def register_array(self, parameter: Parameter, name: str, tensor: Tensor, shape: Shape = ()) -> None:
        """Save `tensor` as the history `name` of `parameter`, in `shape`, which defaults to the parameter's."""
        if parameter.param.learnable:
            key = f"{parameter.name}.{name}"
            self.arrays[key] = DeviceArray(parameter, tensor).relabel(key, shape or parameter.shape)
        if name == EVALUATION_OFFSET and parameter.is_trained:
            self.evaluation_offsets[parameter] = tensor
            self.table.has_evaluated_weights = True

    def get_flat_history(self, name: str, first_blocks: Mapping[Parameter, int]) -> Tensor:
        """Return the elementwise history `name` of several parameters, each stored from its block in `first_blocks`."""
        key = name, tuple(first_blocks)
        if key not in self._flat_tensors:
            block_count = sum(parameter.block_count for parameter in first_blocks)
            flat = self._flat_tensors[key] = Tensor.row_major((block_count, BLOCK_SIZE), persistent=True)
            for parameter, first_block in first_blocks.items():
                self.register_array(parameter, name, parameter.get_subtensor(flat, first_block * BLOCK_SIZE))
        return self._flat_tensors[key]

    def get_scalar_history(self, key: str) -> Tensor:
        """Return the one-element tensor that is saved as `key`."""
        if key not in self._shaped_tensors:
            tensor = Tensor.row_major((1,), persistent=True)
            self._shaped_tensors[key] = tensor, ()
            self.arrays[key] = DeviceArray(self.table.trained[0], tensor).relabel(key, tensor.shape)
        return self._shaped_tensors[key][0]

    def find_tensor_history(self, parameter: Parameter, name: str) -> tuple[Tensor, Shape] | None:
        """Return the tensor and the logical shape that `set_tensor_history` recorded, if any."""
        return self._shaped_tensors.get(f"{parameter.name}.{name}")

    def set_tensor_history(self, parameter: Parameter, name: str, tensor: Tensor, shape: Shape) -> None:
        """Record `tensor` as the history `name` of `parameter`, with any logical `shape`."""
        self._shaped_tensors[f"{parameter.name}.{name}"] = tensor, shape
        self.register_array(parameter, name, tensor, tensor.shape)

    def is_unused_history(self, key: str) -> bool:
        """Return whether a saved `key` that is not in `arrays` can be ignored, rather than indicating another solver.

        That holds for history of a frozen parameter, and for history that the rule keeps for other parameters only.
        """
        return any(
            not parameter.is_trained or key.removeprefix(f"{parameter.name}.") in self.assigned_names
            for parameter in self.table.parameters
            if key.startswith(f"{parameter.name}.")
        )


class History:
    """A rule's view of its state: `history.m`, or `history["m"]`, is the value last assigned, and initially zero.

    Args:
        state: Records which names are read and assigned.
        load: Returns the traced value of a name at the start of the update.
        convert: Validates a value that is assigned to a name, and returns its traced form.
    """

    def __init__(self, state: SolverState, load: Callable[[str], Any], convert: Callable[[str, Any], Any]) -> None:
        vars(self).update(_state=state, _load=load, _convert=convert, _assigned={})

    def __getitem__(self, name: str) -> Any:
        self._state.read_names.add(name)
        return self._assigned[name] if name in self._assigned else self._load(name)

    def __setitem__(self, name: str, value: Any) -> None:
        self._state.assigned_names.add(name)
        self._assigned[name] = self._convert(name, value)

    def __getattr__(self, name: str) -> Any:
        return self[name]

    def __setattr__(self, name: str, value: Any) -> None:
        self[name] = value

    def __iter__(self) -> Iterator[tuple[str, Any]]:
        """Iterate over the assigned names and values."""
        return iter(list(self._assigned.items()))
