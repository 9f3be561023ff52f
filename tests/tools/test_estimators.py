"""The scikit-learn estimators."""

import os
import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

import leafsolve
from leafsolve.training.job import Job
from tests.data.test_robust import make_houses
from tests.helpers import make_samples

pytestmark = pytest.mark.thorough

EXPECTED_FAILED_CHECKS = {
    "check_sample_weight_equivalence_on_dense_data": "repeating rows changes the batches and the input features"
}


def test_regressor_fits_a_frame_pickles_and_leaves_no_files():
    frame = make_houses(600)
    x, y = frame.drop(columns="price"), frame["price"]
    regressor = leafsolve.Regressor(epochs=10).fit(x, y)
    assert regressor.score(x, y) > 0.8 and set(os.listdir()) <= {"cache"}
    prediction, lower, upper = regressor.predict_interval(x, 0.8)
    np.testing.assert_array_equal(prediction, regressor.predict(x))
    assert 0.65 < ((lower <= y) & (y <= upper)).mean() < 0.95
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(regressor)).predict(x[:1]), regressor.predict(x)[:1])


def test_classifier_works_in_a_pipeline_and_a_parallel_search():
    x, y = make_samples(120).values()
    pipeline = make_pipeline(StandardScaler(), leafsolve.Classifier(epochs=10))
    search = GridSearchCV(pipeline, {"classifier__base_lr": [0, 5e-3]}, cv=2, n_jobs=2, refit=False).fit(x, 10 * y)
    assert search.best_params_ == {"classifier__base_lr": 5e-3} and search.best_score_ > 0.6


@pytest.mark.parametrize("class_name", ["Classifier", "Regressor"])
def test_estimator_passes_scikit_learn_checks(class_name):
    estimator = getattr(leafsolve, class_name)(epochs=15, base_lr=0.02)
    results = check_estimator(estimator, expected_failed_checks=EXPECTED_FAILED_CHECKS, on_fail=None)
    assert {
        result["check_name"]: str(result["exception"])[:300] for result in results if result["status"] == "failed"
    } == {}


def test_sample_weights_and_threshold_change_the_predictions():
    x = np.random.default_rng(0).normal(size=(200, 2))
    y = np.arange(200) % 2  # independent of x
    weights = np.where(y, 1, 4)
    assert leafsolve.Regressor(epochs=10).fit(x, y, sample_weight=weights).predict(x).mean() == pytest.approx(
        0.2, abs=0.1
    )
    classifier = leafsolve.Classifier(epochs=10, threshold=0.2).fit(x, y, sample_weight=weights)
    probabilities = classifier.predict_proba(x)[:, 1]
    assert probabilities.mean() == pytest.approx(0.2, abs=0.1)
    np.testing.assert_array_equal(classifier.predict(x), probabilities >= 0.2)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("estimator_type", [leafsolve.Classifier, leafsolve.Regressor])
def test_fit_on_a_frame_passes_groups_without_a_warning(estimator_type, monkeypatch):
    class StopBeforeTrainingError(Exception):
        pass

    def raise_job(config, *_, **__):
        raise StopBeforeTrainingError(Job(config))

    monkeypatch.setattr("leafsolve.tools.estimators.train", raise_job)
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(100, 2)), columns=["a", "b"])
    groups, estimator = np.arange(100) // 5, estimator_type()
    with pytest.raises(StopBeforeTrainingError) as stop:
        estimator.fit(frame, frame.a > 0, groups=groups)
    data = stop.value.args[0].data
    assert len(data.val) == 10 and not set(groups[data.val.indices]) & set(groups[data.train.indices])
    assert [column.name for column in data.preprocessing.inputs.columns] == list(estimator.feature_names_in_)
