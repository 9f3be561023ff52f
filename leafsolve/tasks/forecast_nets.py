"""The net and the training settings that `init` writes for a forecast."""

from typing import Any

from leafsolve.data.profiling.base import DatasetProfile
from leafsolve.data.sequences.forecast import ForecastOptions
from leafsolve.tasks.recipes import RETRAIN, Recipe, choose_batch_size, count_epochs, make_layer

BASE_LR = 2e-3
CORRECTION_LR = 1e-3
FULL_RATE_HORIZON_COUNT = 500  # with fewer disjoint horizons in the training data, the correction learns more slowly
MAX_CORRECTION_EPOCHS = 12


def build_forecast_recipe(profile: DatasetProfile, windows: ForecastOptions, loss: str) -> Recipe:
    """Return a linear map of the latest steps, plus a small net for its residual. Both start at zero.

    The errors of a baseline are mostly noise, so its correction is trained briefly, unless covariates explain them.
    """
    recent_count, base_lr, max_epochs = windows.length, BASE_LR, 100
    if windows.baseline:
        recent_count = min(max(windows.season + max(windows.baseline.seasons, default=0), 16), windows.length)
        if not (profile.section.get("covariates") or profile.section.get("known_covariates")):
            data_fraction = min(profile.sample_count / windows.horizon / FULL_RATE_HORIZON_COUNT, 1)
            base_lr, max_epochs = float(f"{CORRECTION_LR * data_fraction**0.5:.1g}"), MAX_CORRECTION_EPOCHS
    output_options: dict[str, Any] = {"num_output": windows.output_count, "params": {"weight": {"init": "constant"}}}
    net = [
        make_layer("Slice", "the latest steps", name="recent", inputs="data", axis=2, start=-recent_count),
        make_layer("Linear", name="linear", **output_options),
        make_layer("Linear", num_output=128, inputs="recent"),
        make_layer("ReLU"),
        make_layer("Dropout", ratio=0.3),
        make_layer("Linear", name="residual", **output_options),
        make_layer("Add", "one value per target and horizon step", name="output", inputs=["linear", "residual"]),
        make_layer(loss),
    ]
    batch_size = choose_batch_size(profile.sample_count)
    epochs = count_epochs(3000, batch_size, profile.sample_count, min_epochs=3, max_epochs=max_epochs)
    return Recipe(net, batch_size, epochs, base_lr, weight_decay=0.1, train={"retrain": RETRAIN})
