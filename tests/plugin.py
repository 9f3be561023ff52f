"""A plug-in with one subclass of each extensible base class."""

import numpy as np

from leafsolve.layers import Elementwise, Initializer, Layer, Loss, NumpyLayer, Param
from leafsolve.ops import axis, sum_over
from leafsolve.solvers import ISolver, Policy, SGDSolver


class SineActivation(Elementwise):
    def weights(self, shape):
        return {"frequency": Param(shape[1:2], init=np.linspace(0.5, 1, shape[1]))}

    def formula(self, x, frequency):
        return x + np.sin(frequency * x)


class HostLinear(NumpyLayer):
    def weights(self, shape):
        return {"matrix": Param((shape[1], shape[1]), init="xavier")}

    def forward(self, x, matrix):
        return x @ matrix

    def backward(self, grad, x, matrix):
        return grad @ matrix.T, x.T @ grad


class MeanCentering(Layer):
    def emit(self, tape, x):
        c = axis(x.shape[1])

        def subtract_mean(tensor):
            mean = tape.map(tensor.shape[:1], lambda n: sum_over([c], tensor[n, c]) / tensor.shape[1])
            return tape.map(tensor.shape, lambda n, c: tensor[n, c] - mean[n])

        y = subtract_mean(x)
        tape.backward_of(y)(lambda dy: [(x, subtract_mean(dy))])
        return y


class ActivationPenalty(Loss):
    def formula(self, x):
        return x**2 / 10


class Ramp(Initializer):
    def sample(self, shape, rng):
        return np.linspace(-0.1, 0.1, np.prod(shape)).reshape(shape)


class Harmonic(Policy):
    def rate(self, base_lr, i):
        return base_lr / (1 + i / 4)


class NormalizedMomentum(SGDSolver):
    def compute_update_value(self, gradient, update):
        update.history.mean = 0.8 * update.history.mean + gradient
        return update.lr * update.history.mean / (1 + update.norm(gradient))


class HostMomentum(ISolver):
    """Momentum on the host, with its state in instance attributes."""

    def init(self, net):
        super().init(net)
        self.weights = net.learnable_weights_data()
        self.velocity = {}
        self.update_count = 0

    def compute_update(self, net, iteration):
        self.update_count += 1
        for i, (weight, gradient) in enumerate(zip(self.weights, net.learnable_weights_gradients(), strict=True)):
            mean = gradient.numpy() / self.table.passes
            self.velocity[i] = 0.9 * self.velocity.get(i, 0) + self.rate(self.update_count - 1) * mean
            weight.assign(weight.numpy() - self.velocity[i])


class Whiten(Layer):
    """Uses noise, a matmul, a sum over the batch and a second output, with a derived backward pass."""

    def weights(self, shape):
        return {"matrix": Param((shape[1], shape[1]), init="xavier")}

    def emit(self, tape, x, matrix):
        if tape.training:
            x = tape.elementwise(lambda x, noise: x + noise / 10, x, tape.normal(x.shape))
        mixed = tape.einsum("nc,oc->no", x, matrix)
        (power,) = tape.across_ranks(tape.sum(tape.elementwise(np.square, mixed), 0, keepdims=True))
        scaled = tape.elementwise(lambda x, power: x / np.sqrt(1 + power / tape.batch_size(mixed)), mixed, power)
        return {"scaled": scaled, "mixed": mixed}
