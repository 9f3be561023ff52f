"""Attributes the predictions for a table or for arrays to their columns."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from leafsolve.base.arrays import Array, Dataset, allocate_array
from leafsolve.base.errors import InputError
from leafsolve.base.terminal import format_count, track_progress
from leafsolve.model.explanation.background import (
    BACKGROUND_SIZE,
    create_typical_rows,
    create_zero_row,
    sample_rows,
    summarize_rows,
)
from leafsolve.model.explanation.columns import map_array_columns, map_table_columns, read_scaled_inputs
from leafsolve.model.explanation.outputs import ExplainedOutputs
from leafsolve.model.explanation.shapley import ShapleySampler
from leafsolve.net.graph import NetGraph

if TYPE_CHECKING:
    from leafsolve.model.model import Model

CHUNK_EVALUATIONS = 2**17
MAX_CHUNK_VALUES = 2**23
SAMPLE_WORK = 10**11  # multiplications; the budget of a sample that only estimates importance
HOST_WORK_PER_INPUT = 200  # the multiplications that take as long as preparing one input value
MIN_SAMPLE_ROWS = 100
MAX_SAMPLE_ROWS = 1000


@dataclass(frozen=True, eq=False)
class Attributions:
    """The Shapley values of some rows. `baselines` + `values`.sum(axis=2) equals `predictions`."""

    columns: list[str]
    values: Array  # (rows, targets, columns)
    baselines: Array  # (rows, targets): the mean prediction for the background
    predictions: Array  # (rows, targets)
    targets: Array  # (rows, targets): the name of each class, label or target column
    rows: Array  # the index of each row in the data
    background: str  # a description of the background

    @property
    def importance(self) -> dict[str, Array]:
        """The mean absolute attribution of each column for each target, by decreasing mean fraction of the total."""
        magnitudes = np.abs(self.values).mean(axis=0)
        totals = magnitudes.sum(axis=1, keepdims=True)
        fractions = (magnitudes / np.where(totals, totals, 1)).mean(axis=0)
        return {self.columns[index]: magnitudes[:, index] for index in np.argsort(-fractions, kind="stable")}

    @property
    def target_titles(self) -> list[str]:
        """The name of each target, or a description if it differs between the rows."""
        return [names[0] if len(set(names)) == 1 else "each row's predicted class" for names in self.targets.T]


def format_attribution(value: float) -> str:
    """Format `value` with three significant digits, since it is an estimate."""
    return f"{float(f'{value:.3g}'):,.12g}"


def _choose_background(model: Model, dataset: Dataset, outputs: ExplainedOutputs, data: Any) -> tuple[Dataset, str]:
    """Return the background and its description. `data` is the user's background, or None."""
    if data is None and len(dataset) < BACKGROUND_SIZE:
        if inputs := model.preprocessing.table_input:
            return create_typical_rows(inputs), "typical values of the training data"
        return create_zero_row(dataset), "a sample that is 0 after scaling"
    candidates = dataset if data is None else model.load_dataset(data, [model.net.graph.output_name])
    for name in dataset.arrays:
        if (shape := candidates.get_sample_shape(name)) != (expected := dataset.get_sample_shape(name)):
            raise InputError(f"background: each row of '{name}' should have shape {expected}, not {shape}")
    background = summarize_rows(candidates, outputs)
    return background, f"{format_count(len(background), 'row')} of {candidates.source}"


def _choose_sample_size(graph: NetGraph, evaluations_per_row: int) -> int:
    input_count = sum(map(math.prod, graph.input_shapes.values()))
    row_work = evaluations_per_row * (graph.work_estimate + HOST_WORK_PER_INPUT * input_count) // graph.batch_size
    return min(max(SAMPLE_WORK // row_work, MIN_SAMPLE_ROWS), MAX_SAMPLE_ROWS)


def compute_attributions(
    model: Model, dataset: Dataset, outputs: ExplainedOutputs, background_data: Any, sample: bool
) -> Attributions:
    """Return the attributions of every row of `dataset`, or with `sample`, of enough rows to estimate importance."""
    if inputs := model.preprocessing.table_input:
        columns = map_table_columns(inputs, dataset)
    elif model.net.graph.topology.lengths:
        raise InputError("explain does not apply to arrays of padded sequences")
    else:
        columns = map_array_columns(dataset)
    background, description = _choose_background(model, dataset, outputs, background_data)
    sampler = ShapleySampler(
        outputs.compute_values, columns, read_scaled_inputs(background, np.arange(len(background)))
    )
    if sample:
        dataset = sample_rows(dataset, _choose_sample_size(model.net.graph, sampler.evaluations_per_row))

    predictions = outputs.compute_values(dataset)
    output_indices = outputs.select_indices(predictions)
    baselines = np.empty(output_indices.shape)
    values = allocate_array((*output_indices.shape, len(columns.names)), float)
    chunk_size = max(min(CHUNK_EVALUATIONS, MAX_CHUNK_VALUES // len(outputs.names)) // sampler.evaluations_per_row, 1)
    positions = np.arange(len(dataset))
    chunks = np.array_split(positions, max(len(dataset) // chunk_size, 1))
    for chunk in track_progress(chunks, "Explaining", len(chunks)):
        baselines[chunk], values[chunk] = sampler.attribute_rows(
            read_scaled_inputs(dataset, chunk), output_indices[chunk]
        )
    return Attributions(
        columns=columns.names,
        values=values,
        baselines=baselines,
        predictions=np.take_along_axis(predictions, output_indices, axis=1),
        targets=np.array(outputs.names, object)[output_indices],
        rows=dataset.get_source_indices(positions),
        background=description,
    )
