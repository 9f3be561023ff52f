"""`train`: from a config to a finished run directory."""

from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from leafsolve.base.errors import InputError
from leafsolve.base.failures import Interrupted
from leafsolve.base.files import PathLike
from leafsolve.base.ranks import get_process_group
from leafsolve.config.plugins import require_outside_plugin
from leafsolve.model.model import Model, load
from leafsolve.storage.checkpoints import Checkpoint
from leafsolve.storage.run_directory import RunDirectory, create_run_directory, find_latest_run
from leafsolve.storage.run_files import read_metrics, write_minimized_metrics
from leafsolve.storage.tensorboard import open_tensorboard_log
from leafsolve.training.best_model import validate_monitor
from leafsolve.training.callbacks import Callback, Record
from leafsolve.training.display import Display
from leafsolve.training.divergence import DivergenceGuard
from leafsolve.training.job import Job, resolve_config_path
from leafsolve.training.loop import TrainingLoop
from leafsolve.training.resuming import compare_data, validate_resume
from leafsolve.training.retraining import create_retraining_job, is_checkpoint_of, save_retrained_model
from leafsolve.training.state import Counters, Snapshot
from leafsolve.training.steps import create_train_step
from leafsolve.training.train_step import TrainStep


@dataclass(frozen=True)
class Run:
    """A finished run."""

    folder: Path
    iterations: int
    device: str | int
    model: Model  # with the last weights, which are those of `train.retrain` if that applies

    def __fspath__(self) -> str:
        return str(self.folder)

    @cached_property
    def best(self) -> Model:
        """The model with the best value of `train.monitor`."""
        path = RunDirectory(self.folder).best_model_path
        if not path.exists():
            raise InputError(f"{self.folder}: has no best model, since it had no validation")
        return load(path, device=self.device)

    @property
    def metrics(self) -> list[Record]:
        """The records of `metrics.jsonl`."""
        return read_metrics(self.folder)


def train(
    config: PathLike | Mapping[str, Any],
    out: PathLike | None = None,
    *,
    resume: bool = False,
    device: str | int | None = None,
    overrides: Iterable[str] | Mapping[str, Any] = (),
    callbacks: Iterable[Callback] | Callback = (),
    quiet: bool = False,
) -> Run:
    """Train the net that `config` describes, and return the finished run.

    Args:
        config: A config file, a run directory, or a config as a mapping.
        out: The run directory. By default `runs/<config name>`, with the next free number.
        resume: Continue from the latest intact checkpoint, or start from scratch if there is none.
        device: Replaces the config's `device`.
        overrides: Settings like those of `--set`: a mapping of dotted keys to values, or `KEY=VALUE` strings.
        callbacks: Functions that receive each record of the log, and may raise `StopTraining`.
        quiet: Print no progress.
    """
    require_outside_plugin("trains")
    ranks = get_process_group()
    with ranks.abort_on_error(), ExitStack() as resources:
        config_path = resolve_config_path(config)
        display = Display(quiet)
        path = ranks.broadcast_result(lambda: _find_run_path(out, config_path, resume))
        directory = RunDirectory(path, is_writer=ranks.rank == 0) if path else None
        checkpoint = ranks.broadcast_result(lambda: _open_existing_run(directory, resume, resources, display))
        description = checkpoint.description if checkpoint else None

        with ranks.collective_scope():
            job = Job(config, overrides, device, description)
        if description and out is None and not config_path and compare_data(description, job).train:
            raise InputError(f"{path}: the latest run had other data: name the one to resume with `out`")
        resources.enter_context(display.show_progress())
        step = _resume_step(job, path, checkpoint, display) if path and checkpoint else _create_step(job, display)
        del checkpoint  # frees the host's copy of the tensors
        validate_monitor(job, step)
        guard = DivergenceGuard(step)

        # A new directory is created only now, so that an invalid job leaves none.
        if not directory:
            path = ranks.broadcast_result(lambda: create_run_directory(config_path))
            directory = RunDirectory(path, is_writer=ranks.rank == 0)
        all_callbacks = [callbacks] if callable(callbacks) else list(callbacks)
        if directory.is_writer:
            if not directory.is_locked:
                resources.enter_context(directory.acquire_lock(resume))
            _archive_stale_results(directory, job, display, is_restart=resume and not description)
            if job.config.train.tensorboard:
                all_callbacks.append(resources.enter_context(open_tensorboard_log(directory.path, step.iteration)))
        loop = TrainingLoop(job, guard, directory, display, all_callbacks)
        _run_loop(loop, config_path, description)
        iteration, model, best_iteration = step.iteration, step.model, loop.tracker.best.iteration
        if job.config.train.retrain and job.config.data.validation_fraction and best_iteration:
            del loop, guard, step, model  # frees the device's buffers
            model = _retrain_model(job, best_iteration, directory, display)
        return Run(directory.path, iteration, job.config.device, model)


def _run_loop(loop: TrainingLoop, config_path: Path | None, description: Mapping[str, Any] | None) -> None:
    """Initialize the run directory, and run `loop` from the checkpoint with this `description`, if any."""
    job, directory = loop.job, loop.directory
    if description:
        loop.restore_progress(description)
    if directory.is_writer:
        directory.initialize(job.resolved_config, config_path, description["log_bytes"] if description else 0)
        write_minimized_metrics(directory.path, job.minimized_metrics)
    loop.run()


def _retrain_model(validated_job: Job, best_iteration: int, parent: RunDirectory, display: Display) -> Model:
    """Start or resume the run in `parent.retraining_path`, and make `parent` resolve to its model."""
    ranks, directory = validated_job.ranks, RunDirectory(parent.retraining_path, parent.is_writer)
    with ranks.collective_scope():
        job = create_retraining_job(validated_job, best_iteration)
    display.print_line(f"Retraining with the validation samples, for {job.config.train.epochs:.3g} epochs")
    with ExitStack() as resources:
        if directory.is_writer:
            resources.enter_context(directory.acquire_lock(resume=True))
        checkpoint = ranks.broadcast_result(lambda: directory.checkpoints.read_latest(display.print_line))
        if checkpoint and is_checkpoint_of(checkpoint, job):
            step, description = _resume_step(job, directory.path, checkpoint, display), checkpoint.description
        else:
            ranks.broadcast_result(directory.archive_results)
            step, description = _create_step(job, display), None
        del checkpoint
        try:
            _run_loop(TrainingLoop(job, DivergenceGuard(step), directory, display, ()), None, description)
        except Interrupted as error:
            raise Interrupted(error.signal_number, parent.path, step.iteration) from None
    task = ranks.broadcast_result(lambda: save_retrained_model(parent, directory))
    display.print_line(f"Saved {parent.retrained_model_path}, which {parent.path} now resolves to")
    return Model(step.model.net, job.data.preprocessing, task)


def _find_run_path(out: PathLike | None, config_path: Path | None, resume: bool) -> Path | None:
    """Return the directory to train in, or None if a new one is to be numbered."""
    if out is not None:
        return Path(out)
    return find_latest_run(config_path) if resume else None


def _open_existing_run(
    directory: RunDirectory | None, resume: bool, resources: ExitStack, display: Display
) -> Checkpoint | None:
    """Verify that `directory` is available. To resume, lock it and return its latest checkpoint."""
    if not directory:
        return None
    directory.require_available(resume)
    if not (resume and directory.path.exists()):
        return None
    resources.enter_context(directory.acquire_lock(resume))
    return directory.checkpoints.read_latest(display.print_line)


def _create_step(job: Job, display: Display) -> TrainStep:
    """Return a train step at iteration 0."""
    options = job.config.train
    weights = job.load_initial_weights()
    step = create_train_step(job, weights)
    if options.weights:
        suffix = f"; {', '.join(options.reinit)} start from scratch" if options.reinit else ""
        display.print_line(
            f"Loaded {len(weights)} of {len(job.graph.parameters)} tensors from {options.weights}{suffix}"
        )
    return step


def _resume_step(job: Job, run_path: Path, checkpoint: Checkpoint, display: Display) -> TrainStep:
    """Return a train step in the state of `checkpoint`."""
    snapshot = Snapshot(Counters(**checkpoint.description["counters"]), checkpoint.tensors)
    changes = validate_resume(run_path, checkpoint.description, snapshot, job)
    step = create_train_step(job, snapshot.get_group("net"))
    step.restore_state(snapshot)
    display.print_line("\n  changed ".join([f"Resuming from iteration {step.iteration}", *changes]))
    return step


def _archive_stale_results(directory: RunDirectory, job: Job, display: Display, is_restart: bool) -> None:
    """Archive the files that this run would overwrite, or that would wrongly represent it."""
    if is_restart:
        archive = directory.archive_results()
        suffix = f"; earlier results are in {archive}" if archive else ""
        display.print_line(f"No checkpoint in {directory.path}: starting from scratch{suffix}")
    elif not job.data.val and directory.best_model_path.exists():
        archive = directory.archive_files(directory.best_model_path.name)
        display.print_line(f"With no validation, the best model so far moves to {archive}")
