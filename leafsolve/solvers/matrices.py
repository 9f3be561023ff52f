"""Rules that use the matrix structure of a parameter."""

import math
from functools import partial
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field

from leafsolve.base.arrays import Array
from leafsolve.config.types import CaseInsensitive, DecayRate, NonNegativeFloat, PositiveFloat, PositiveInt
from leafsolve.ops import maximum, minimum, sqrt
from leafsolve.params import Parameter
from leafsolve.solvers.adam import MomentSolver
from leafsolve.solvers.sgd import OwnDecay, Regularization, TensorSolver
from leafsolve.solvers.tensor_update import TensorUpdate
from leafsolve.solvers.update import BaseUpdate, average

NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)


class Muon(MomentSolver, TensorSolver):
    """Orthogonalized momentum for matrices, and AdamW for other parameters (Jordan et al., 2024).

    A matrix is the weight of a Linear, Convolution or Deconvolution, reshaped to (axis 0, the other axes).
    """

    weight_decay: NonNegativeFloat = 0.1
    regularization: Regularization = "decoupled"
    momentum: DecayRate = 0.95
    nesterov: bool = True
    ns_steps: Annotated[PositiveInt, Field(le=99)] = 5  # the limit of PyTorch
    adjust_lr: Annotated[Literal["original", "match_rms_adamw"], CaseInsensitive] = "original"

    def takes(self, tensor: Parameter) -> bool:
        return tensor.is_matrix

    def compute_update_value(self, gradient: Any, update: BaseUpdate) -> Any:
        return update.lr * self.update_first_moment(gradient, update) / self.update_denominator(gradient, update)

    def compute_tensor_value(self, gradient: Any, update: TensorUpdate) -> Any:
        m = update.history.m = average(update.history.m, gradient, self.momentum)
        direction = average(m, gradient, self.momentum) if self.nesterov else m
        matrix = _orthogonalize_matrix(direction.reshape(len(m), -1), self.ns_steps)
        rows, columns = matrix.shape
        squared_scale = max(1, rows / columns) if self.adjust_lr == "original" else 0.04 * max(rows, columns)
        return update.lr * math.sqrt(squared_scale) * matrix.reshape(m.shape)


def _orthogonalize_matrix(x: Any, step_count: int) -> Any:
    """Return `x` with its singular values moved close to 1 by Newton–Schulz steps, using the smaller Gram matrix."""
    a, b, c = NEWTON_SCHULZ_COEFFICIENTS
    is_tall = x.shape[0] > x.shape[1]
    norm: Any = np.linalg.norm(x)
    x = x / maximum(norm, 1e-7)
    for _ in range(step_count):
        gram = x.T @ x if is_tall else x @ x.T
        polynomial = b * gram + c * (gram @ gram)
        x = a * x + (x @ polynomial if is_tall else polynomial @ x)
    return x


class Adafactor(TensorSolver, OwnDecay):
    """Scales by a second moment that is factored into row and column averages (Shazeer and Stern, 2018)."""

    regularization: Regularization = "decoupled"
    beta2_decay: Annotated[float, Field(le=0)] = -0.8
    eps1: PositiveFloat = float(np.finfo(np.float32).eps)
    eps2: NonNegativeFloat = 1e-3
    d: Annotated[float, Field(ge=1)] = 1.0

    def takes(self, tensor: Parameter) -> bool:
        return len(tensor.shape) > 1

    def compute_update_value(self, gradient: Any, update: BaseUpdate) -> Any:
        update.history.v = average(update.history.v, gradient**2, 1 - update.t**self.beta2_decay)
        return self._compute_step(gradient, update.history.v, update)

    def compute_tensor_value(self, gradient: Any, update: TensorUpdate) -> Any:
        history = update.history
        beta2 = 1 - update.t**self.beta2_decay
        history.rows = average(history.rows, (gradient**2).mean(-1, keepdims=True), beta2)
        history.columns = average(history.columns, (gradient**2).mean(-2, keepdims=True), beta2)
        row_factors = history.rows / maximum(history.rows.mean(-2, keepdims=True), self.eps1)
        return self._compute_step(gradient, row_factors.copy() * history.columns, update)

    def _compute_step(self, gradient: Any, variance: Any, update: BaseUpdate) -> Any:
        """Decay the weight, and return a step relative to its RMS, with the direction's RMS clipped to `d`."""
        step_size = maximum(sqrt(update.mean(update.weight**2)), self.eps2) * minimum(update.lr, update.t**-0.5)
        update.weight *= 1 - update.lr * self.decoupled(update)
        direction = gradient / sqrt(maximum(variance, self.eps1**2))
        return step_size / maximum(sqrt(update.mean(direction**2)) / self.d, 1) * direction


class SOAP(TensorSolver, OwnDecay):
    """Adam in the eigenbases of the gradient's averaged Gram matrices, one per axis (Vyas et al., 2024).

    The first update only computes the bases. The host refreshes them by a power iteration and a QR decomposition.
    """

    base_lr: NonNegativeFloat = 3e-3
    weight_decay: NonNegativeFloat = 0.01
    regularization: Regularization = "decoupled"
    beta1: DecayRate = 0.95
    beta2: DecayRate = 0.95
    eps: PositiveFloat = 1e-8
    precondition_frequency: PositiveInt = 10
    max_precond_dim: PositiveInt = 10_000

    def takes(self, tensor: Parameter) -> bool:
        return len(tensor.shape) > 1

    def compute_update_value(self, gradient: Any, update: BaseUpdate) -> Any:
        if update.t == 1:
            return 0.0
        history = update.history
        history.m = average(history.m, gradient, self.beta1)
        history.v = average(history.v, gradient**2, self.beta2)
        decay_factor = 1 - update.lr * self.decoupled(update)
        update.weight *= decay_factor
        t = update.t - 1
        step_size = decay_factor * update.lr * sqrt(1 - self.beta2**t) / (1 - self.beta1**t)
        return step_size * history.m / (sqrt(history.v) + self.eps)

    def compute_tensor_value(self, gradient: Any, update: TensorUpdate) -> Any:
        history = update.history
        axes = [axis for axis, size in enumerate(gradient.shape) if size <= self.max_precond_dim]
        for axis in axes:
            other_axes = [other for other in range(gradient.ndim) if other != axis]
            gram = np.tensordot(gradient, gradient, (other_axes, other_axes))
            history[f"gram{axis}"] = average(history[f"gram{axis}"], gram, self.beta2)
            if update.t == 1:
                history[f"basis{axis}"] = update.on_host(_compute_eigenbasis, history[f"gram{axis}"])
        if update.t == 1:
            return 0.0
        rotated_step = self.compute_update_value(_rotate_array(gradient, axes, update), update)
        step = _rotate_array(rotated_step, axes, update, inverse=True)
        if (update.t - 1) % self.precondition_frequency == 0:
            _refresh_bases(axes, update)
        return step


def _compute_eigenbasis(gram: Array) -> Array:
    """Return the eigenvectors of `gram` as columns, by decreasing eigenvalue."""
    return np.linalg.eigh(gram)[1][:, ::-1]


def _rotate_array(x: Any, axes: list[int], update: TensorUpdate, inverse: bool = False) -> Any:
    """Return `x` transformed into the eigenbases of `axes`, or back out of them if `inverse`."""
    for axis in axes:
        x = np.moveaxis(np.tensordot(x, update.history[f"basis{axis}"], (axis, int(inverse))), -1, axis)
    return x


def _refresh_bases(axes: list[int], update: TensorUpdate) -> None:
    """Advance each basis by one power iteration, and move the moments into the new bases."""
    history = update.history
    m = _rotate_array(history.m, axes, update, inverse=True)
    bases = [history[f"basis{axis}"] for axis in axes]
    products = [history[f"gram{axis}"] @ basis for axis, basis in zip(axes, bases, strict=True)]
    shapes = [array.shape for array in (m, *bases)]
    history.v, *bases = update.on_host(
        partial(_orthonormalize_bases, axes), history.v, *bases, *products, shapes=shapes
    )
    for axis, basis in zip(axes, bases, strict=True):
        history[f"basis{axis}"] = basis
    history.m = _rotate_array(m, axes, update)


def _orthonormalize_bases(axes: list[int], v: Array, *matrices: Array) -> list[Array]:
    """Return `v` and the new bases, sorted by estimated eigenvalue. `matrices` is the bases, then each gram @ basis."""
    new_bases = []
    for axis, basis, product in zip(axes, matrices[: len(axes)], matrices[len(axes) :], strict=True):
        order = np.argsort(-np.einsum("ij,ij->j", basis, product), kind="stable")
        v = v.take(order, axis)
        new_bases.append(np.linalg.qr(product[:, order])[0])
    return [v, *new_bases]
