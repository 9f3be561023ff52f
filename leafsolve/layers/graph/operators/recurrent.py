"""The operators LSTM, GRU and RNN, over the cells of the recurrent layers."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from leafsolve.base.errors import OptionError
from leafsolve.layers import recurrent
from leafsolve.layers.graph.context import Context
from leafsolve.layers.graph.registry import Operand, register
from leafsolve.layers.recurrent import GateBuilder, emit_states, select_last_state
from leafsolve.ops import Expr, Tensor, clip, maximum, tanh

Activation = Callable[[Expr], Expr]
Coefficients = Sequence[float]

REVERSE_FLAGS = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}


class OnnxGateBuilder(GateBuilder):
    """Gates with a node's activation functions. The cell's gate k is block `gate_blocks[k]` of the weights' rows."""

    def __init__(self, *arguments: Any, gate_blocks: Sequence[int], activations: Sequence[Activation]) -> None:
        super().__init__(*arguments)
        self.gate_blocks = gate_blocks
        self.activations = activations

    def slice_parameter(self, name: str, gate: int) -> Tensor:
        return super().slice_parameter(name, self.gate_blocks[gate])

    def sigmoid(self, value: Expr) -> Expr:
        return self.materialize(self.activations[0](value))

    def tanh(self, value: Expr) -> Expr:
        return self.materialize(self.activations[-1](value))


def _rectify(x: Expr) -> Expr:
    return maximum(x, 0)


def _create_activation(name: str, alphas: Iterator[float], betas: Iterator[float]) -> Activation:
    """Return the activation function `name`, which consumes the coefficients that it has."""
    match name.lower():
        case "tanh":
            return tanh
        case "sigmoid":
            return lambda x: 0.5 + 0.5 * tanh(0.5 * x)
        case "relu":
            return _rectify
        case "hardsigmoid":
            alpha, beta = next(alphas, 0.2), next(betas, 0.5)
            return lambda x: clip(alpha * x + beta, 0, 1)
    raise OptionError(f"activations must be Tanh, Sigmoid, Relu or HardSigmoid, got '{name}'")


def _compute_gru_cell(gates: GateBuilder, hidden_state: Expr) -> list[Expr]:
    """Return the next state of a GRU whose reset gate is applied before the hidden product."""
    reset_gate = gates.sigmoid(gates.emit_preactivation(0))
    update_gate = gates.sigmoid(gates.emit_preactivation(1))
    reset_state = gates.materialize(reset_gate * hidden_state).data.tensor
    candidate = gates.tanh(gates.emit_preactivation(2, reset_state))
    return [candidate + update_gate * (hidden_state - candidate)]


def _run_directions(
    context: Context, x: Operand, parameters: Sequence[Operand], lengths: Operand, initial_states: Sequence[Operand],
    compute_cell: Callable[..., list[Expr]], gate_blocks: Sequence[int], default_activations: Sequence[str],
    activations: Sequence[str] | None, alphas: Coefficients, betas: Coefficients, direction: str,
    hidden_size: int | None, layout: int,
) -> tuple[Operand, ...]:  # fmt: skip
    """Return the hidden state at every position, then each last state. `parameters` are the inputs W, R and B."""
    if direction not in REVERSE_FLAGS:
        raise OptionError(f"direction must be one of {', '.join(REVERSE_FLAGS)}, got '{direction}'")
    direction_count = len(REVERSE_FLAGS[direction])
    input_weight, hidden_weight, bias = parameters
    hidden_size = hidden_size or hidden_weight.shape[-1]
    row_count = len(gate_blocks) * hidden_size
    x = x.transpose((0, 2, 1) if layout else (1, 2, 0))
    initial_states = [state.swapaxes(0, 1) if layout and state is not None else state for state in initial_states]
    expected_shapes = [
        ("W", input_weight, (direction_count, row_count, x.shape[1])),
        ("R", hidden_weight, (direction_count, row_count, hidden_size)),
        ("B", bias, (direction_count, 2 * row_count)),
        ("sequence_lens", lengths, x.shape[:1]),
        *(("an initial state", state, (direction_count, x.shape[0], hidden_size)) for state in initial_states),
    ]
    for name, value, shape in expected_shapes:
        if value is not None and value.shape != shape:
            raise OptionError(f"{name} must have shape {shape}, got {value.shape}")

    function_count = len(default_activations)
    names = activations or list(default_activations) * direction_count
    if len(names) < function_count * direction_count:
        raise OptionError(f"activations must have {function_count * direction_count} names, got {list(names)}")
    functions = list(map(partial(_create_activation, alphas=iter(alphas), betas=iter(betas)), names))

    tape = context.tape
    batch = context.to_batch(x)
    batch_lengths = None if lengths is None else context.to_batch(lengths)
    results = []
    for index, reverse in enumerate(REVERSE_FLAGS[direction]):
        cell_functions = functions[index * function_count : (index + 1) * function_count]
        if len(set(cell_functions[1:])) > 1:
            raise OptionError(f"activations must be both Tanh or both Relu for g and h, got {list(names)}")
        weights = {"weight_ih": input_weight[index], "weight_hh": hidden_weight[index]}
        if bias is not None:
            weights |= {"bias_ih": bias[index, :row_count], "bias_hh": bias[index, row_count:]}
        states = emit_states(
            tape,
            batch,
            {name: context.to_weight(weight) for name, weight in weights.items()},
            compute_cell,
            [None if _is_zero(state) else context.to_batch(state[index]) for state in initial_states],
            batch_lengths,
            reverse,
            partial(OnnxGateBuilder, gate_blocks=gate_blocks, activations=cell_functions),
        )
        sequence = tape.fill_padding(states[0], batch_lengths) if batch_lengths else states[0]
        last_tensors = [select_last_state(tape, state, batch_lengths, reverse) for state in states]
        results.append([context.from_batch(tensor) for tensor in (sequence, *last_tensors)])

    y, *last_states = (np.stack(arrays, axis=1) for arrays in zip(*results, strict=True))  # (N, directions, C, ...)
    if layout:
        return y.transpose(0, 3, 1, 2), *last_states
    return y.transpose(3, 1, 0, 2), *(state.swapaxes(0, 1) for state in last_states)


def _is_zero(value: Operand) -> bool:
    """Return whether `value` is omitted or a constant of zeros."""
    return value is None or (isinstance(value, np.ndarray) and not value.any())


@register("RNN")
def run_rnn(
    x: Operand, w: Operand, r: Operand, b: Operand = None, lengths: Operand = None, initial_h: Operand = None, /, *,
    context: Context, activations: Sequence[str] | None = None, activation_alpha: Coefficients = (),
    activation_beta: Coefficients = (), direction: str = "forward", hidden_size: int | None = None, layout: int = 0,
) -> tuple[Operand, ...]:  # fmt: skip
    return _run_directions(
        context, x, (w, r, b), lengths, [initial_h], recurrent.RNN(num_output=1).compute_cell, [0], ["Tanh"],
        activations, activation_alpha, activation_beta, direction, hidden_size, layout,
    )  # fmt: skip


@register("GRU")
def run_gru(
    x: Operand, w: Operand, r: Operand, b: Operand = None, lengths: Operand = None, initial_h: Operand = None, /, *,
    context: Context, activations: Sequence[str] | None = None, activation_alpha: Coefficients = (),
    activation_beta: Coefficients = (), direction: str = "forward", hidden_size: int | None = None, layout: int = 0,
    linear_before_reset: int = 0,
) -> tuple[Operand, ...]:  # fmt: skip
    compute_cell = recurrent.GRU(num_output=1).compute_cell if linear_before_reset else _compute_gru_cell
    return _run_directions(
        context, x, (w, r, b), lengths, [initial_h], compute_cell, [1, 0, 2], ["Sigmoid", "Tanh"],
        activations, activation_alpha, activation_beta, direction, hidden_size, layout,
    )  # fmt: skip


@register("LSTM")
def run_lstm(
    x: Operand, w: Operand, r: Operand, b: Operand = None, lengths: Operand = None, initial_h: Operand = None,
    initial_c: Operand = None, peepholes: Operand = None, /, *, context: Context,
    activations: Sequence[str] | None = None, activation_alpha: Coefficients = (), activation_beta: Coefficients = (),
    direction: str = "forward", hidden_size: int | None = None, input_forget: int = 0, layout: int = 0,
) -> tuple[Operand, ...]:  # fmt: skip
    if input_forget or not _is_zero(peepholes):
        raise OptionError(f"{'input_forget' if input_forget else 'the peephole input P'} is not supported")
    return _run_directions(
        context, x, (w, r, b), lengths, [initial_h, initial_c], recurrent.LSTM(num_output=1).compute_cell,
        [0, 2, 3, 1], ["Sigmoid", "Tanh", "Tanh"],
        activations, activation_alpha, activation_beta, direction, hidden_size, layout,
    )  # fmt: skip
