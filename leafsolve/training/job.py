"""A job: a validated config with its data, its graph and its schedule. Nothing here needs a device."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

from leafsolve.base.errors import wrap_plugin_errors
from leafsolve.base.files import PathLike
from leafsolve.base.memoization import memoize
from leafsolve.base.ranks import Shard, get_process_group
from leafsolve.base.stored_arrays import StoredArray
from leafsolve.base.terminal import warn
from leafsolve.data.chat.dataset import ConversationDataset
from leafsolve.layers import Layer
from leafsolve.net.signatures import compute_signatures
from leafsolve.tasks.base import get_error_metrics
from leafsolve.training.checks import collect_warnings, validate_tokenizer
from leafsolve.training.config import read_config
from leafsolve.training.finetuning import InitialWeights
from leafsolve.training.job_data import get_data_key, get_inherited_preprocessing, load_job_data
from leafsolve.training.job_graph import build_graph
from leafsolve.training.pretrained_inputs import restore_isolation
from leafsolve.training.schedule import Schedule
from leafsolve.training.split_history import collect_sample_records


def resolve_config_path(source: PathLike | Mapping[str, Any]) -> Path | None:
    """Return the config file that `source` names, or None for a mapping. A run directory resolves to its config."""
    if isinstance(source, Mapping):
        return None
    run_config_path = Path(source, "config.yaml")
    return run_config_path if run_config_path.is_file() else Path(source)


def _inherit_padding_options(layers: Iterable[Layer], saved_layers: Iterable[Mapping[str, Any]]) -> None:
    """Give `layers` the `mask_padding` of a checkpoint, which a migration may have set, unless they have their own."""
    for layer, saved_layer in zip(layers, saved_layers, strict=False):
        if layer.mask_padding is None and "mask_padding" in saved_layer:
            layer.mask_padding = saved_layer["mask_padding"]


class Job:
    """Everything that a run is made of, before a device is opened.

    Args:
        source: A config file, a run directory, or a config as a mapping.
        overrides: Assignments such as `solver.base_lr=0.1`.
        device: Replaces the config's `device`.
        checkpoint: The description of the checkpoint to resume, whose preprocessing the job keeps.
    """

    def __init__(
        self,
        source: PathLike | Mapping[str, Any],
        overrides: Iterable[str] = (),
        device: str | int | None = None,
        checkpoint: Mapping[str, Any] | None = None,
    ) -> None:
        self.ranks = get_process_group()
        config, self.document = read_config(resolve_config_path(source) or source, overrides)
        if device is not None:
            config.device = device
        if checkpoint:
            _inherit_padding_options(config.net, checkpoint["config"]["net"])
            restore_isolation(config.net, checkpoint)
            if config.data.split_duplicates is None:  # a run of an earlier release keeps its split
                config.data.split_duplicates = checkpoint["config"]["data"].get("split_duplicates")
        self.config = config
        self._initial_weights = InitialWeights(config.train) if config.train.weights else None
        with self.document.locate_errors():
            inherited = get_inherited_preprocessing(config, self._initial_weights, checkpoint)
            records = collect_sample_records(config.net, self._initial_weights, checkpoint)
            inherited = inherited._replace(records=records)
            self._data_key = get_data_key(config, inherited)
            self.graph, self.data, self.task = build_graph(config, load_job_data(config, inherited))
            if not checkpoint:
                validate_tokenizer(self.data, config.data.max_unknown)
            self.schedule = Schedule.from_config(config, self.data)
        self.graph.validate_serializable()
        task_warnings = self.task.collect_warnings(self.graph, self.data.preprocessing)
        for message in (*task_warnings, *collect_warnings(self.graph, self.data)):
            warn(message)
        config.solver.lr_policy = config.solver.lr_policy.get_unresolved()
        self.resolved_config = config.to_config()
        self.schedule.configure_solver(config.solver, self.document)

    def load_initial_weights(self) -> dict[str, StoredArray]:
        """Return the tensors of `train.weights` that the net starts from."""
        if not self._initial_weights:
            return {}
        with self.document.locate_errors("train"):
            return self._initial_weights.load_weights(self.graph, self.data.preprocessing)

    @cached_property
    def identity(self) -> dict[str, Any]:
        """What a checkpoint records of its job, for comparison with the job that resumes it."""
        train_data, val_data = self.data.train, self.data.val
        digests = memoize(
            "digests",
            (self._data_key, list(train_data.arrays)),
            lambda: {"train": train_data.compute_digest(), "val": val_data and val_data.compute_digest()},
        )
        sample_shapes = {name: list(shape[1:]) for name, shape in self.graph.input_shapes.items()}
        if isinstance(train_data, ConversationDataset):  # their size is only that of the longest conversation
            sample_shapes = {}
        preprocessing = self.data.preprocessing
        return {
            "config": self.resolved_config,
            "data": preprocessing.data_schema | {"rows": len(train_data), "shapes": sample_shapes, "digests": digests},
            "preprocessing": preprocessing.to_config(),
            "signatures": compute_signatures(self.graph),
        }

    @property
    def minimized_metrics(self) -> list[str]:
        """The metrics for which lower is better. The run records them, so that `compare` and `plot` agree."""
        loss_names = [name for name, weight in self.graph.criterion_weights.items() if weight is not None]
        return ["loss", *loss_names, *sorted(get_error_metrics())]

    @property
    def shard(self) -> Shard | None:
        """This rank's samples of each batch, or None in a single process."""
        if self.ranks.size == 1:
            return None
        batch_size = self.config.data.batch_size
        return Shard(self.ranks.get_local_range(batch_size), batch_size, self.ranks.all_reduce_sum)

    @contextmanager
    def solver_error_context(self) -> Iterator[None]:
        """Attribute the errors of the block to the config's solver."""
        solver_type = type(self.config.solver)
        with self.document.locate_errors("solver"), wrap_plugin_errors(f"solver {solver_type.__name__}", solver_type):
            yield
