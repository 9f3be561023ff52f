"""scikit-learn estimators that run `init`, `train` and `predict` on a table."""

import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np

from leafsolve.base.arrays import Array
from leafsolve.base.errors import require_extra
from leafsolve.base.tensor_files import resolve_model_path
from leafsolve.data.tables.frames import table_from_columns
from leafsolve.model.intervals import Interval
from leafsolve.model.model import Model, load
from leafsolve.tasks.positive_class import find_class_index, infer_positive_index
from leafsolve.tools.init.writer import build_config
from leafsolve.training.run import train

with require_extra("sklearn"):
    from sklearn.base import BaseEstimator, ClassifierMixin, MultiOutputMixin, RegressorMixin
    from sklearn.utils import check_array, check_consistent_length, check_random_state
    from sklearn.utils.multiclass import check_classification_targets
    from sklearn.utils.validation import check_is_fitted, validate_data

MIN_ROWS_FOR_VALIDATION = 50
POSITIVE_CLASS_KEY = "data.positive_class"
GROUP_COLUMN = "(group)"
WEIGHT_COLUMN = "(sample_weight)"


def _validate_weights(sample_weight: Any, row_count: int) -> Array:
    """Return `sample_weight` as one number per row, or raise `ValueError`."""
    weights = np.full(row_count, sample_weight) if np.isscalar(sample_weight) else sample_weight
    weights = check_array(weights, ensure_2d=False, dtype=float, input_name="sample_weight")
    if weights.shape != (row_count,):
        raise ValueError(f"sample_weight should have the shape {(row_count,)}, not {weights.shape}")
    if weights.min() < 0 or not weights.any():
        raise ValueError("sample_weight should be non-negative, and some weight should be non-zero")
    return np.asarray(weights)


class _Estimator(BaseEstimator):  # type: ignore[misc]
    """Trains the default net for a table. `init` chooses each option that is None.

    Args:
        epochs: The maximum number of epochs.
        base_lr: The learning rate.
        weight_decay: The weight decay.
        batch_size: The batch size.
        overrides: Config values by dotted key, as for `--set`: `{"solver.type": "Lion"}`.
        device: The device, as for `--device`.
        random_state: Determines the seed.
    """

    _task_name: ClassVar[str]

    def __init__(
        self,
        epochs: float | None = None,
        base_lr: float | None = None,
        weight_decay: float | None = None,
        batch_size: int | None = None,
        overrides: dict[str, Any] | None = None,
        device: str | int = "auto",
        random_state: Any = 0,
    ) -> None:
        self.epochs = epochs
        self.base_lr = base_lr
        self.weight_decay = weight_decay
        self.batch_size = batch_size
        self.overrides = overrides
        self.device = device
        self.random_state = random_state

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def __getstate__(self) -> dict[str, Any]:
        """Omit the loaded model, which holds device buffers."""
        return {name: [] if name == "_model_cache" else value for name, value in super().__getstate__().items()}

    def _read_columns(self, X: Any, fitting: bool) -> dict[str, Any]:
        """Validate `X`, and return its columns by name. Those of a data frame keep their types."""
        if hasattr(X, "columns") and len(X) and len(X.columns):
            validate_data(self, X, reset=fitting, skip_check_array=True)
            columns = [X[name] for name in X.columns]
        else:
            columns = list(validate_data(self, X, reset=fitting, ensure_all_finite="allow-nan", dtype=float).T)
        names = getattr(self, "feature_names_in_", [f"x{index}" for index in range(len(columns))])
        return dict(zip(names, columns, strict=True))

    def _build_config(
        self, columns: dict[str, Any], targets: Array, groups: Any, weights: Array | None, is_frame: bool
    ) -> dict[str, Any]:
        overrides = {key: value for key, value in self._get_overrides(targets).items() if key in (self.overrides or {})}
        target_matrix = targets.reshape(len(targets), -1)
        target_columns = {f"(target {index})": column for index, column in enumerate(target_matrix.T)}
        data_options: dict[str, Any] = {"target": list(target_columns)}
        if len(targets) < MIN_ROWS_FOR_VALIDATION:
            data_options["val"] = 0
        if not is_frame:
            data_options["columns"] = {name: "number" for name in columns if name != overrides.get("data.group")}
        if groups is not None:
            columns = columns | {GROUP_COLUMN: np.asarray(groups)}
            data_options["group"] = GROUP_COLUMN
        if weights is not None:
            columns = columns | {WEIGHT_COLUMN: weights}
            data_options["sample_weight"] = WEIGHT_COLUMN
        for key, value in overrides.items():
            if key.startswith("data.") and key.count(".") == 1:
                data_options[key.removeprefix("data.")] = value
        config = build_config(table_from_columns(columns | target_columns), data_options, self._task_name)
        return config | {"seed": int(check_random_state(self.random_state).randint(2**31))}

    def _get_overrides(self, targets: Array) -> dict[str, Any]:
        options = {
            "train.epochs": self.epochs,
            "solver.base_lr": self.base_lr,
            "solver.weight_decay": self.weight_decay,
            "data.batch_size": self.batch_size,
        }
        return {key: value for key, value in options.items() if value is not None} | (self.overrides or {})

    def _train_model(self, columns: dict[str, Any], targets: Array, groups: Any, weights: Any, is_frame: bool) -> Self:
        check_consistent_length(next(iter(columns.values())), targets, groups)
        weights = None if weights is None else _validate_weights(weights, len(targets))
        config = self._build_config(columns, targets, groups, weights, is_frame)
        with tempfile.TemporaryDirectory() as run_directory:
            run = train(config, run_directory, device=self.device, overrides=self._get_overrides(targets), quiet=True)
            self.metrics_ = run.metrics
            self.saved_ = Path(resolve_model_path(run_directory)).read_bytes()
        self._model_cache: list[Model] = []  # mutated in place, since `predict` must not rebind attributes
        return self

    @property
    def model_(self) -> Model:
        """The best model, which can be saved or exported."""
        check_is_fitted(self)
        if not self._model_cache:
            with tempfile.TemporaryDirectory() as directory:
                path = Path(directory, "model.safetensors")
                path.write_bytes(self.saved_)
                self._model_cache.append(load(path, device=self.device))
        return self._model_cache[0]

    def _predict_outputs(self, X: Any) -> Array:
        model = self.model_
        table = table_from_columns(self._read_columns(X, fitting=False))
        if table.row_count > 1:
            return model.predict(table)
        # A single row is duplicated, so that it runs the same kernels as a batch and gets identical results.
        return model.predict(replace(table, columns=[column[np.zeros(2, int)] for column in table.columns]))[:1]


class Classifier(ClassifierMixin, _Estimator):  # type: ignore[misc]
    """Trains the default classifier for a table. The other arguments are those of `Regressor`.

    Args:
        threshold: Of two classes, the probability of the positive class from which `predict` gives it, or a rule
            such as "f1" that selects it on validation. By default `predict` gives the most probable class.
    """

    _task_name = "classes"

    def __init__(
        self,
        epochs: float | None = None,
        base_lr: float | None = None,
        weight_decay: float | None = None,
        batch_size: int | None = None,
        overrides: dict[str, Any] | None = None,
        device: str | int = "auto",
        random_state: Any = 0,
        threshold: float | str | None = None,
    ) -> None:
        super().__init__(epochs, base_lr, weight_decay, batch_size, overrides, device, random_state)
        self.threshold = threshold

    def _get_overrides(self, targets: Array) -> dict[str, Any]:
        """A `threshold` of None also replaces the one that `init` chooses for a rare class.

        The model's classes are indices into `classes_`, so the positive one is determined here, from the names.
        """
        overrides = {"data.threshold": self.threshold} | super()._get_overrides(targets)
        names = list(map(str, self.classes_))
        if (name := overrides.get(POSITIVE_CLASS_KEY)) is not None:
            return overrides | {POSITIVE_CLASS_KEY: find_class_index(names, str(name), "positive_class")}
        is_first_positive = len(names) == 2 and infer_positive_index(names, targets) == 0
        return overrides | ({POSITIVE_CLASS_KEY: 0} if is_first_positive else {})

    def fit(self, X: Any, y: Any, groups: Any = None, sample_weight: Any = None) -> Self:
        """Train on the rows of `X` with the class labels `y`.

        Validation keeps rows with equal `groups` together. `sample_weight` weights each row's loss and metrics.
        """
        y = validate_data(self, y=y)  # before X, since it resets the feature names
        columns = self._read_columns(X, fitting=True)
        check_classification_targets(y)
        self.classes_, class_indices = np.unique(y, return_inverse=True)
        if len(self.classes_) < 2:
            raise ValueError("y has only one class, and a classifier needs two")
        return self._train_model(columns, class_indices, groups, sample_weight, is_frame=hasattr(X, "columns"))

    def predict_proba(self, X: Any) -> Array:
        """Return the probability of each of `classes_` for each row of `X`."""
        return self.model_.probabilities(self._predict_outputs(X).astype(float))

    def predict(self, X: Any) -> Array:
        """Return the class of each row of `X`: the most probable one, unless `threshold` is set."""
        class_indices = self.model_.task.decide_classes(self._predict_outputs(X).astype(float))
        return np.asarray(self.classes_[class_indices])


class Regressor(MultiOutputMixin, RegressorMixin, _Estimator):  # type: ignore[misc]
    __doc__ = _Estimator.__doc__
    _task_name = "values"

    def fit(self, X: Any, y: Any, groups: Any = None, sample_weight: Any = None) -> Self:
        """Train on the rows of `X` with the targets `y`, which may have several columns. See `Classifier.fit`."""
        y = validate_data(self, y=y, multi_output=True, y_numeric=True)  # before X, since it resets the feature names
        columns = self._read_columns(X, fitting=True)
        self.target_shape_ = y.shape[1:]
        return self._train_model(columns, y.astype(float), groups, sample_weight, is_frame=hasattr(X, "columns"))

    def predict(self, X: Any) -> Array:
        """Return the predicted targets of each row of `X`."""
        return self._predict_outputs(X).astype(float).reshape(-1, *self.target_shape_)

    def predict_interval(self, X: Any, level: float = 0.9) -> Interval:
        """Return the result of `predict`, and bounds that contain the fraction `level` of the targets."""
        interval = self.model_.predict_interval(table_from_columns(self._read_columns(X, fitting=False)), level)
        return Interval(*(array.astype(float).reshape(-1, *self.target_shape_) for array in interval))
