"""`train.weights` loads tensors together with the preprocessing that they were trained with."""

import shutil

import numpy as np
import pytest

import leafsolve
from leafsolve import InputError
from leafsolve.training.job import Job
from tests.helpers import MLP, make_config, make_samples, write_regression_table


def make_named_samples(class_names):
    samples = make_samples()
    return samples | {"label": np.array(list(class_names))[samples["label"]]}


def test_mismatched_layer_must_be_listed_under_reinit(capsys):
    initial_weights = leafsolve.train(make_config(), "first").model.weights()
    config = make_config(
        net=[MLP[0] | {"lr_mult": 0}, MLP[1], MLP[2] | {"num_output": 6}, MLP[3]],
        train={"weights": "first/model.safetensors"},
    )
    with pytest.raises(InputError, match=r"scores.weight has shape \(4, 9\), but the net's is \(6, 9\).*reinit"):
        leafsolve.train(config)
    tuned_weights = leafsolve.train(config, overrides=["train.reinit=[scores]"]).model.weights()
    assert np.array_equal(tuned_weights["hidden.weight"], initial_weights["hidden.weight"])
    assert "Loaded 2 of 4 tensors" in capsys.readouterr().out


def test_weights_for_other_classes_are_rejected_without_reinit():
    leafsolve.train(make_config(data={"train": make_named_samples("abcd")}), "first")
    config = make_config(data={"train": make_named_samples("zbcd")}, train={"weights": "first"})
    with pytest.raises(InputError, match=r"has no class 'z'.*train.reinit"):
        leafsolve.train(config)
    assert leafsolve.train(config, overrides=["train.reinit=scores"]).model.classes == list("bcdz")


def test_table_columns_and_scaling_are_inherited():
    base_model = leafsolve.train(write_regression_table("old.csv"), "old").best
    config = write_regression_table("new.csv", 80, "bya")
    tuned_model = leafsolve.train(config, overrides={"train.weights": "old", "solver.base_lr": 0}).model
    np.testing.assert_array_equal(tuned_model.predict("new.csv"), base_model.predict("new.csv"))
    new_head = Job(config, {"train.weights": "old", "train.reinit": "scores"}).data.preprocessing
    new_body = Job(config, {"train.weights": "old", "train.reinit": "hidden"}).data.preprocessing
    assert [column.name for column in new_head.inputs.columns] == ["a", "b"]
    assert [column.name for column in new_body.inputs.columns] == ["b", "a"]
    assert new_head.targets.columns[0].mean > 150 > new_body.targets.columns[0].mean


def test_array_scaling_and_classes_are_inherited_and_survive_a_resume():
    samples = make_named_samples("abcd")
    base_model = leafsolve.train(make_config(data={"train": samples, "mean": 3, "std": 2}), "old").model
    subset = {name: array[samples["label"] != "a"] for name, array in samples.items()}
    config = make_config(data={"train": subset, "mean": 1}, solver={"base_lr": 0}, train={"weights": "old"})
    leafsolve.train(config, "new")
    assert Job(config, ["train.refit=true"]).data.preprocessing.inputs.scaling.mean == [1]
    shutil.rmtree("old")
    tuned_model = leafsolve.train(config, "new", resume=True, overrides=["train.max_iter=30"]).model
    np.testing.assert_array_equal(tuned_model.predict(samples["data"]), base_model.predict(samples["data"]))
    assert tuned_model.classes == list("abcd")
