"""Recurrent layers, with PyTorch's parameter names and gate order."""

from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, ClassVar, Literal

from leafsolve.config.types import CaseInsensitive, PositiveInt
from leafsolve.layers.base import Padded, Reach
from leafsolve.layers.linear import get_sequence_length
from leafsolve.layers.tape import Tape
from leafsolve.ops import Expr, Index, Shape, Tensor, Value, axes, axis, dot_over, sum_over, tanh, to_expr, where
from leafsolve.params import Param, Uniform

Connection = Literal["ih", "hh"]  # input-to-hidden or hidden-to-hidden, as in the parameter names


class GateBuilder:
    """Builds the terms of a cell for the element `indices` of its state. Each gate has a block of the weights' rows."""

    def __init__(
        self, tape: Tape, indices: Sequence[Index], x: Tensor, hidden: Tensor, weights: Mapping[str, Tensor]
    ) -> None:
        self.tape = tape
        self.indices = tuple(indices)
        self.x = x
        self.hidden = hidden
        self.weights = weights

    def slice_parameter(self, name: str, gate: int) -> Tensor:
        hidden_size = self.hidden.shape[1]
        return self.tape.slice(self.weights[name], 0, gate * hidden_size, (gate + 1) * hidden_size)

    def materialize(self, value: Expr) -> Expr:
        """Store `value` in a tensor, so that neither it nor its gradient is computed twice."""
        return self.tape.tensor(self.indices, value, order=self.hidden.order)[self.indices]

    def emit_product(self, connection: Connection, gate: int, source: Tensor | None = None) -> Expr:
        """Return the gate's weight times `source`, which defaults to the input or the hidden state."""
        n, o, t = self.indices
        source = source or (self.x if connection == "ih" else self.hidden)
        weight = self.slice_parameter(f"weight_{connection}", gate)
        c = axis(source.shape[1])
        return self.materialize(dot_over([c], source[n, c, t], weight[o, c]))

    def load_bias(self, connection: Connection, gate: int) -> Value:
        name = f"bias_{connection}"
        return self.slice_parameter(name, gate)[self.indices[1]] if name in self.weights else 0

    def emit_preactivation(self, gate: int, hidden: Tensor | None = None) -> Expr:
        """Return W x + U h + both biases. The biases are added to W x, which is computed before the loop."""
        input_term = self.emit_product("ih", gate) + self.load_bias("ih", gate) + self.load_bias("hh", gate)
        return self.materialize(self.materialize(input_term) + self.emit_product("hh", gate, hidden))

    def tanh(self, value: Expr) -> Expr:
        return self.materialize(tanh(value))

    def sigmoid(self, value: Expr) -> Expr:
        return 0.5 + 0.5 * self.tanh(0.5 * value)


def emit_states(
    tape: Tape, x: Tensor, weights: Mapping[str, Tensor], compute_cell: Callable[..., list[Expr]],
    initial_states: Sequence[Tensor | None], lengths: Tensor | None, reverse: bool,
    create_gates: Callable[..., GateBuilder] = GateBuilder,
) -> list[Tensor]:  # fmt: skip
    """Return each state of one direction at every position of `x`. Beyond `lengths`, it keeps its initial value.

    An entry of `initial_states` has shape (N, hidden size), or is None for zeros.
    """
    state_shape = x.shape[0], weights["weight_hh"].shape[1]
    n, c, t = indices = axes((*state_shape, x.shape[2]))
    is_valid = t < lengths[n] if lengths else to_expr(1)

    def emit_step(*previous_states: Tensor) -> list[Tensor]:
        gates = create_gates(tape, indices, x, previous_states[0], weights)
        new_states = compute_cell(gates, *(state[indices] for state in previous_states))
        return [
            tape.tensor(indices, where(is_valid, state, initial[n, c] if initial else 0))
            for state, initial in zip(new_states, initial_states, strict=True)
        ]

    states_or_shapes = [state or state_shape for state in initial_states]
    return tape.recur(emit_step, *states_or_shapes, length=x.shape[2], reverse=reverse)


def select_last_state(tape: Tape, states: Tensor, lengths: Tensor | None, reverse: bool) -> Tensor:
    """Return `states` at the last position that a direction processes."""
    n, c, t = axes(states.shape)
    if lengths and not reverse:
        return tape.tensor([n, c], sum_over([t], where(t == lengths[n] - 1, states[n, c, t], 0)))
    return tape.tensor([n, c], states[n, c, 0 if reverse else states.shape[2] - 1])


class Recurrent(Padded, abstract=True):
    """One recurrent layer with zero initial states.

    States are also zero beyond a sample's length, so the reverse direction starts at its last valid position.
    """

    num_output: PositiveInt
    bidirectional: bool = False
    output: Annotated[Literal["sequence", "last"], CaseInsensitive] = "sequence"
    bias: bool = True

    gate_count: ClassVar[int] = 1
    state_count: ClassVar[int] = 1

    @property
    def reach(self) -> Reach:
        return "all" if self.bidirectional or self.output == "last" else "earlier"

    @property
    def direction_suffixes(self) -> list[str]:
        """The suffix of the parameter names for each direction."""
        return ["_l0", "_l0_reverse"] if self.bidirectional else ["_l0"]

    def compute_cell(self, gates: GateBuilder, *previous_states: Expr) -> list[Expr]:
        """Return the new states, the hidden state first."""
        raise NotImplementedError

    def weights(self, shape: Shape) -> dict[str, Param]:
        get_sequence_length(shape)  # validates the rank
        row_count = self.gate_count * self.num_output
        bound = self.num_output**-0.5
        init = Uniform(min=-bound, max=bound)
        parameters = {
            "weight_ih": Param((row_count, shape[1]), init, decay_mult=1, matrix=True),
            "weight_hh": Param((row_count, self.num_output), init, decay_mult=1, matrix=True),
        }
        if self.bias:
            parameters |= dict.fromkeys(("bias_ih", "bias_hh"), Param((row_count,), init))
        return {name + suffix: param for suffix in self.direction_suffixes for name, param in parameters.items()}

    def emit(self, tape: Tape, x: Tensor, lengths: Tensor | None = None, **weights: Tensor) -> Tensor:
        outputs = []
        for suffix in self.direction_suffixes:
            reverse = suffix.endswith("reverse")
            cell_weights = {name.removesuffix(suffix): weights[name] for name in weights if name.endswith(suffix)}
            y, *_ = emit_states(tape, x, cell_weights, self.compute_cell, [None] * self.state_count, lengths, reverse)
            outputs.append(select_last_state(tape, y, lengths, reverse) if self.output == "last" else y)
        return tape.concat(outputs, 1) if self.bidirectional else outputs[0]


class RNN(Recurrent):
    """An Elman network: h ← tanh(W x + U h + b)."""

    def compute_cell(self, gates: GateBuilder, *previous_states: Expr) -> list[Expr]:
        return [gates.tanh(gates.emit_preactivation(0))]


class GRU(Recurrent):
    """Gated recurrent units (Cho et al., 2014). As in PyTorch, the reset gate is applied after the hidden product."""

    gate_count = 3

    def compute_cell(self, gates: GateBuilder, *previous_states: Expr) -> list[Expr]:
        (hidden_state,) = previous_states
        reset_gate = gates.sigmoid(gates.emit_preactivation(0))
        update_gate = gates.sigmoid(gates.emit_preactivation(1))
        input_term = gates.materialize(gates.emit_product("ih", 2) + gates.load_bias("ih", 2))
        hidden_term = gates.materialize(gates.emit_product("hh", 2) + gates.load_bias("hh", 2))
        candidate = gates.tanh(input_term + reset_gate * hidden_term)
        return [candidate + update_gate * (hidden_state - candidate)]


class LSTM(Recurrent):
    """Long short-term memory (Hochreiter and Schmidhuber, 1997), with a forget gate."""

    gate_count = 4
    state_count = 2

    def compute_cell(self, gates: GateBuilder, *previous_states: Expr) -> list[Expr]:
        _, previous_cell_state = previous_states
        input_gate = gates.sigmoid(gates.emit_preactivation(0))
        forget_gate = gates.sigmoid(gates.emit_preactivation(1))
        output_gate = gates.sigmoid(gates.emit_preactivation(3))
        candidate = gates.tanh(gates.emit_preactivation(2))
        cell_state = gates.materialize(forget_gate * previous_cell_state + input_gate * candidate)
        return [output_gate * gates.tanh(cell_state), cell_state]
