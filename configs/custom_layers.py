"""A plug-in: defining a class makes it a type, and its annotated fields are its options."""

import numpy as np

from leafsolve.layers import Elementwise, NumpyLayer, Param


class Snake(Elementwise):
    """x + sin²(αx) / α, with a learned α for each channel."""

    start: float = 1.0

    def weights(self, shape):
        return {"alpha": Param(shape[1:2], init=self.start)}

    def formula(self, x, alpha):
        return x + np.sin(alpha * x) ** 2 / alpha


class Center(NumpyLayer):
    """Takes each sample's mean off its channels."""

    def forward(self, x):
        return x - x.mean(axis=1, keepdims=True)

    def backward(self, grad, x):
        return grad - grad.mean(axis=1, keepdims=True)
