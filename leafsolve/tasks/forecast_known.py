"""The branch of the default forecast net that reads the array `known`."""

from dataclasses import replace

from leafsolve.data.sequences.forecast import ForecastOptions
from leafsolve.data.sequences.known import KNOWN_ARRAY_NAME
from leafsolve.tasks.recipes import Recipe, make_layer

HIDDEN_SIZE = 32


def add_known_branch(recipe: Recipe, windows: ForecastOptions) -> Recipe:
    """Add the effect of each step's known inputs to the layer `output`, which precedes the loss of `recipe`.

    The window already shows the effects of its own steps, which a linear map learns to subtract.
    """
    *layers, loss = recipe.net
    zero_init = {"weight": {"init": "constant"}}
    branch = [
        make_layer("Convolution", "of each step alone", inputs=KNOWN_ARRAY_NAME, num_output=HIDDEN_SIZE, kernel_size=1),
        make_layer("ReLU"),
        make_layer("Convolution", name="effects", num_output=windows.targets, kernel_size=1, params=zero_init),
        make_layer("Slice", axis=2, stop=windows.length),
        make_layer("Linear", name="past_effects", num_output=windows.output_count, params=zero_init),
        make_layer("Slice", inputs="effects", axis=2, start=windows.length),
        make_layer("Flatten", name="future_effects"),
        make_layer("Add", name="forecast", inputs=["output", "past_effects", "future_effects"]),
    ]
    return replace(recipe, net=[*layers, *branch, loss])
