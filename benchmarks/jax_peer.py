"""Measurements of the benchmark nets in JAX with optax: channels last, with the whole step under jit."""

import itertools
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax

from benchmarks.harness import time_calls
from benchmarks.nets import CASES


def apply_linear(x, num_output, get_weight):
    return x @ get_weight((x.shape[-1], num_output)) + get_weight((num_output,))


def apply_layer_norm(x, get_weight):
    return jax.nn.standardize(x) * (1 + get_weight(x.shape[-1:])) + get_weight(x.shape[-1:])


def apply_transformer_block(x, head_count, causal, get_weight):
    width = x.shape[-1]
    projected = apply_linear(apply_layer_norm(x, get_weight), 3 * width, get_weight)
    qkv = jnp.split(projected.reshape(*x.shape[:2], 3 * head_count, -1), 3, 2)
    x = x + apply_linear(jax.nn.dot_product_attention(*qkv, is_causal=causal).reshape(x.shape), width, get_weight)
    hidden = jax.nn.gelu(apply_linear(apply_layer_norm(x, get_weight), 4 * width, get_weight), approximate=False)
    return x + apply_linear(hidden, width, get_weight)


def compute_final_state(x, cell_type, size, reverse, get_weight):
    """Return the last hidden state of an LSTM or a GRU. The input projection is computed before the scan."""
    gate_size = size * (4 if cell_type == "LSTM" else 3)
    inputs = apply_linear(x.swapaxes(0, 1), gate_size, get_weight)
    weight = get_weight((size, gate_size))
    bias = get_weight((gate_size,))

    def apply_lstm_cell(state, x):
        i, f, g, o = jnp.split(x + state[0] @ weight + bias, 4, 1)
        cell_state = jax.nn.sigmoid(f) * state[1] + jax.nn.sigmoid(i) * jnp.tanh(g)
        return (jax.nn.sigmoid(o) * jnp.tanh(cell_state), cell_state), None

    def apply_gru_cell(state, x):
        xr, xz, xn = jnp.split(x, 3, 1)
        hr, hz, hn = jnp.split(state[0] @ weight + bias, 3, 1)
        candidate = jnp.tanh(xn + jax.nn.sigmoid(xr + hr) * hn)
        return (candidate + jax.nn.sigmoid(xz + hz) * (state[0] - candidate),), None

    cell, state_count = (apply_lstm_cell, 2) if cell_type == "LSTM" else (apply_gru_cell, 1)
    final_state, _ = jax.lax.scan(cell, (jnp.zeros((len(x), size)),) * state_count, inputs, reverse=reverse)
    return final_state[0]


def apply_layers(layers, x, get_weight):
    """Return the output of `layers`. `get_weight(shape)` returns the next weight."""
    for layer in layers:
        get = layer.get
        channels = x.shape[-1]
        match layer["type"]:
            case "Linear":
                x = apply_linear(x.reshape(len(x), -1) if get("flatten", True) else x, get("num_output"), get_weight)
            case "Embedding":
                x = get_weight((get("num_embeddings"), get("num_output")))[x]
            case "PositionEmbedding":
                x = x + get_weight(x.shape[1:])
            case "LayerNorm":
                x = apply_layer_norm(x, get_weight)
            case "Transformer":
                for _ in range(get("repeat")):
                    x = apply_transformer_block(x, get("num_heads"), get("causal"), get_weight)
            case "LSTM" | "GRU":
                directions = (False, True) if get("bidirectional") else (False,)
                x = jnp.hstack(
                    [
                        compute_final_state(x, get("type"), get("num_output"), reverse, get_weight)
                        for reverse in directions
                    ]
                )
            case "Convolution":
                kernel = get_weight((get("kernel_size"),) * 2 + (channels // get("group"), get("num_output")))
                x = jax.lax.conv_general_dilated(
                    x, kernel, (get("stride"),) * 2, [(get("pad"),) * 2] * 2,
                    dimension_numbers=("NHWC", "HWIO", "NHWC"), feature_group_count=get("group"),
                ) + get_weight((get("num_output"),))  # fmt: skip
            case "Pooling" if get("global_pooling"):
                x = x.mean(tuple(range(1, x.ndim - 1)))
            case "Pooling":
                size = get("kernel_size")
                stride = get("stride", size)
                pad = (get("pad", 0),) * 2
                window = (1, size, size, 1), (1, stride, stride, 1), ((0, 0), pad, pad, (0, 0))
                if get("pool") == "max":
                    x = jax.lax.reduce_window(x, -jnp.inf, jax.lax.max, *window)
                else:
                    x = jax.lax.reduce_window(x, 0.0, jax.lax.add, *window) / size**2
            case "BatchNorm":
                x = (x - x.mean((0, 1, 2))) * jax.lax.rsqrt(x.var((0, 1, 2)) + 1e-5)
                x = x * (1 + get_weight((channels,))) + get_weight((channels,))
            case "ReLU":
                x = jax.nn.relu(x)
            case "Residual":
                x = apply_layers(get("layers"), x, get_weight) + apply_layers(get("shortcut", []), x, get_weight)
    return x


def time_step(name):
    case = CASES[name]
    samples, labels = case.data()
    samples = np.moveaxis(samples, 1, -1)
    slices = [slice(start, start + case.batch) for start in range(0, len(samples) - case.batch, case.batch)]
    batches = itertools.cycle([(jnp.array(samples[batch]), jnp.array(labels[batch])) for batch in slices])
    rng = np.random.default_rng(0)
    initial_weights = []

    def create_weight(shape):
        scale = (len(shape) > 1) / np.sqrt(np.prod(shape[:-1]))
        initial_weights.append(jnp.array(rng.standard_normal(shape) * scale, jnp.float32))
        return initial_weights[-1]

    apply_layers(case.layers, next(batches)[0], create_weight)
    optimizer = optax.adam(1e-3) if case.solver == "Adam" else optax.sgd(1e-3, 0.9)

    def compute_loss(weights, samples, labels):
        remaining_weights = iter(weights)
        logits = apply_layers(case.layers, samples, lambda _: next(remaining_weights))
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    @partial(jax.jit, donate_argnums=0)
    def update_state(state, samples, labels):
        weights, optimizer_state = state
        updates, optimizer_state = optimizer.update(jax.grad(compute_loss)(weights, samples, labels), optimizer_state)
        return optax.apply_updates(weights, updates), optimizer_state

    state = initial_weights, optimizer.init(initial_weights)

    def run_step():
        nonlocal state
        state = update_state(state, *next(batches))

    return time_calls(run_step, lambda: jax.block_until_ready(state))
