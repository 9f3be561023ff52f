import pytest

from leafsolve import Net
from leafsolve.layers import MSRA, Gaussian, Uniform, Xavier
from leafsolve.ops import ReferenceBackend


@pytest.mark.parametrize(
    ("init", "mean", "std"),
    [
        (Uniform(min=1, max=3), 2, 1 / 3**0.5),
        (Gaussian(mean=-1, std=0.5), -1, 0.5),
        (Xavier(), 0, (1 / 360) ** 0.5),
        (Xavier(variance_norm="average"), 0, (2 / (360 + 900)) ** 0.5),
        (MSRA(variance_norm="fan_out"), 0, (2 / 900) ** 0.5),
        ({"type": "constant", "value": 0.5}, 0.5, 0),
    ],
)
def test_initializer_has_expected_mean_and_std(init, mean, std):
    layer = {"type": "Convolution", "num_output": 100, "kernel_size": 3, "params": {"weight": {"init": init}}}
    net = Net([layer], {"data": (1, 40, 3, 3)}, backend=ReferenceBackend())
    weight = net.learnable_weights_data()[0].numpy()
    assert (weight.mean(), weight.std()) == pytest.approx((mean, std), abs=0.02 * std)
