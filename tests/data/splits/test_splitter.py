"""Splits keep identical inputs, groups and periods on one side."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from sklearn.model_selection import GroupKFold, TimeSeriesSplit

from leafsolve import InputError
from leafsolve.data.splits.stratified import select_holdout
from tests.data.splits.helpers import load_data, make_table, split_rows


def assert_disjoint(keys, train_rows, val_rows):
    keys = np.asarray(keys)
    assert val_rows and not set(keys[train_rows]) & set(keys[val_rows])


@pytest.mark.parametrize("seed", range(5))
def test_holdout_is_seeded_and_stratified(seed):
    classes = np.random.default_rng(seed).permutation(np.repeat(range(4), [100, 40, 10, 1]))
    arrays = np.arange(151.0)[:, None], classes
    train_rows, val_rows = split_rows(arrays, task="classes", val=0.2, seed=seed)
    assert sorted(train_rows + val_rows) == list(range(151))
    assert np.bincount(classes[val_rows], minlength=4).tolist() == [20, 8, 2, 0]
    assert val_rows == split_rows(arrays, task="classes", val=0.2, seed=seed)[1]
    assert val_rows != split_rows(arrays, task="classes", val=0.2, seed=seed + 1)[1]


@pytest.mark.parametrize("seed", range(20))
def test_distinct_inputs_are_split_by_the_lowest_quantiles_of_their_classes(seed):
    """The reference is the algorithm of format 2."""
    generator = np.random.default_rng(seed)
    count, fraction = generator.integers(20, 300), generator.uniform(0.05, 0.9)
    classes = np.append(generator.geometric(0.3, count - 2), [0, 1])
    shuffled = np.random.default_rng([seed, 0, 2]).permutation(count)
    shuffled = shuffled[np.argsort(classes[shuffled], kind="stable")]
    quantiles = [(rank + 0.5) / size if rank < size - 1 else 2 for size in np.bincount(classes) for rank in range(size)]
    order = [index for index in np.argsort(quantiles, kind="stable") if quantiles[index] < 2]
    arrays = generator.normal(size=(count, 2)), classes
    expected = sorted(shuffled[order[: round(fraction * count)]])
    assert split_rows(arrays, task="classes", val=fraction, seed=seed)[1] == expected
    assert split_rows(arrays, task="classes", folds=3, fold=2, seed=seed)[1] == sorted(shuffled[1::3])


def write_table(frame, path):
    frame.to_parquet(path) if path.endswith("parquet") else frame.to_csv(path, index=False)
    return {"train": path, "target": "y"}


def write_images(keys, labels):
    """Return the options, and the keys in the order of the files."""
    for index, (key, label) in enumerate(zip(keys, labels, strict=True)):
        Path(f"images/{label}").mkdir(parents=True, exist_ok=True)
        Image.new("L", (4, 4), int(key)).save(f"images/{label}/{index:03}.{'png' if index % 2 else 'bmp'}")
    return {"train": "images"}


@pytest.mark.parametrize("split", [{"val": 0.2}, {"folds": 5, "fold": 3}])
@pytest.mark.parametrize("source", ["csv", "parquet", "text", "arrays", "bytes", "samples", "images"])
def test_identical_inputs_stay_on_one_side(source, split):
    keys = np.random.default_rng(0).integers(60, size=180)
    labels = np.repeat([0, 1], [120, 60])
    frame = pd.DataFrame({"id": range(180), "a": keys / 7, "b": [f"c{key % 3}" for key in keys], "y": labels})
    options = {
        "csv": lambda: write_table(frame, "t.csv"),
        "parquet": lambda: write_table(frame, "t.parquet"),
        "text": lambda: {"train": pd.DataFrame({"t": [f"word {key} ok" for key in keys], "y": labels}), "text": "t"},
        "arrays": lambda: {"train": {"x": np.outer(keys, [1.0, 2.0]), "y": labels, "id": np.arange(180)}},
        "bytes": lambda: {"train": (np.tile(keys.astype(np.uint8)[:, None, None], (3, 3)), labels)},
        "samples": lambda: {"train": [(np.float32([key, 1]), label) for key, label in zip(keys, labels, strict=True)]},
        "images": lambda: write_images(keys, labels),
    }[source]()
    train_rows, val_rows = split_rows(task="classes", **options, **split)
    assert_disjoint(keys, train_rows, val_rows)
    assert sorted(train_rows + val_rows) == list(range(180))
    assert abs(len(val_rows) - 36) <= 4 and set(labels[val_rows]) == {0, 1}


def test_spellings_of_one_value_are_duplicates():
    spellings = [(f"{n}", "red", "") for n in range(50)] + [(f"{n}.0", " Red", "NA") for n in range(50)]
    lines = [f"{a},{b},{c},{index}.5" for index, (a, b, c) in enumerate(spellings)]
    Path("t.csv").write_text("\n".join(["a,b,c,y", *lines, "99,blue,1.5,0"]))
    assert_disjoint([*range(50), *range(50), 99], *split_rows("t.csv", target="y", val=0.3))


def test_duplicates_do_not_move_other_rows_and_keep_classes_in_proportion():
    table = make_table(1000, y=np.repeat(["no", "yes"], [900, 100]))
    before = split_rows(table, task="classes", val=0.2)[1]
    table.loc[1::4, ["a", "b"]] = table.loc[::4, ["a", "b"]].to_numpy()
    after = split_rows(table, task="classes", val=0.2)[1]
    assert [row for row in after if row % 4 > 1] == [row for row in before if row % 4 > 1]
    assert abs(len(after) - 200) <= 1 and abs(sum(row >= 900 for row in after) - 20) <= 4
    assert split_rows(table, task="classes", val=0.2, split_duplicates=True)[1] == before


def test_inputs_that_cannot_be_separated_are_split_by_row(capsys):
    assert len(split_rows((np.zeros((50, 2)), np.arange(50.0)))[1]) == 5
    assert "has only 1 distinct input" in capsys.readouterr().err


@pytest.mark.parametrize("seed", range(3))
def test_group_folds_are_as_balanced_as_those_of_scikit_learn(seed):
    groups = np.random.default_rng(seed).geometric(0.05, 400)
    table = make_table(400, person=[f"p{group}" for group in groups])
    folds = [split_rows(table, group="person", folds=5, fold=fold, seed=seed) for fold in range(1, 6)]
    for fold in folds:
        assert_disjoint(groups, *fold)
    assert sorted(row for _, val_rows in folds for row in val_rows) == list(range(400))
    expected_sizes = [len(rows) for _, rows in GroupKFold(5).split(table, groups=groups)]
    assert np.ptp([len(val_rows) for _, val_rows in folds]) <= np.ptp(expected_sizes) + 4


def test_group_is_an_input_only_with_a_declared_type():
    table = make_table(person=np.arange(200) // 5)
    for columns, expected in ((None, ["a", "b"]), ({"person": "category"}, ["a", "b", "person"])):
        data = load_data(table, group="Person", columns=columns)
        assert [column.name for column in data.preprocessing.inputs.columns] == expected
        assert len(data.val) == 20
        assert_disjoint(table.person, data.train.indices, list(data.val.indices))


def test_duplicates_link_groups_unless_they_link_most():
    table = make_table(person=np.arange(200) // 5)
    table.loc[5::10, ["a", "b"]] = table.loc[::10, ["a", "b"]].to_numpy()
    assert_disjoint(table.person // 2, *split_rows(table, group="person", val=0.3))
    table = table.assign(a=np.arange(200) % 5, b=1.0)
    assert_disjoint(table.person, *split_rows(table, group="person"))


def test_rows_without_a_group_are_split_one_by_one():
    table = make_table(person=["p"] * 10 + ["q"] * 10 + [None] * 180)
    assert 15 <= len(split_rows(table, group="person")[1]) <= 25


def test_arrays_are_split_by_group_and_by_time():
    arrays = {"data": make_table().to_numpy(), "label": np.zeros(200), "key": np.arange(200)[::-1] // 5}
    assert_disjoint(arrays["key"], *split_rows(arrays, group="key"))
    assert split_rows(arrays, split="latest", time="key")[1] == list(range(20))
    assert split_rows(arrays, split="latest")[1] == list(range(180, 200))


@pytest.mark.parametrize("date_format", ["%Y-%m-%d", "%d/%m/%Y", "%b %d, %Y", "%Y%m%d"])
def test_latest_folds_are_those_of_scikit_learn(date_format):
    days = np.random.default_rng(0).permutation(203)
    table = make_table(203, day=(pd.Timestamp("2023-10-01") + pd.to_timedelta(days, "D")).strftime(date_format))
    options = write_table(table, "t.csv") | {"split": "latest", "time": "day"}
    assert sorted(days[split_rows(**options)[1]]) == list(range(183, 203))
    for fold, expected in enumerate(TimeSeriesSplit(4).split(days), 1):
        actual = split_rows(**options, folds=4, fold=fold)
        assert [sorted(days[rows]) for rows in actual] == [rows.tolist() for rows in expected]


def test_latest_keeps_equal_times_together_and_omits_later_copies():
    table = make_table(year=[np.nan, *(2000 + np.arange(1, 200) // 8)])
    table.loc[199, ["a", "b"]] = table.loc[3, ["a", "b"]]
    train_rows, val_rows = split_rows(table, split="latest", time="year", drop="year", val=0.09)
    assert train_rows == list(range(184)) and val_rows == list(range(184, 199))


def test_latest_with_groups_holds_out_the_groups_that_end_last():
    table = make_table(person=np.arange(200) % 40, step=np.arange(200))
    val_rows = split_rows(table, group="person", split="latest", time="step")[1]
    assert val_rows == np.flatnonzero(table.person >= 36).tolist()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"group": "nobody"}, "no column 'nobody'"),
        ({"group": "one"}, "'one' has 1 group, but the split needs 2"),
        ({"time": "a"}, "time does not apply to data without task: forecast or split: latest"),
        ({"split": "latest", "time": "one"}, "too few distinct times"),
        ({"split": "latest", "time": "word"}, "holds 'soon', expected a date or a number"),
    ],
)
def test_impossible_splits_are_rejected(options, message):
    with pytest.raises(InputError, match=message):
        load_data(make_table(one=1.5, word="soon"), **options)


@pytest.mark.parametrize("seed", range(10))
def test_clusters_of_mixed_classes_are_stratified(seed):
    rng = np.random.default_rng(0)
    clusters = np.repeat(np.arange(100), 12)
    classes = (rng.random(1200) < rng.choice([0.15, 0.85], 100)[clusters]).astype(np.uint8)
    is_val = select_holdout(classes, clusters, 120, seed)
    assert is_val.sum() == 120
    assert classes[is_val].mean() == pytest.approx(classes.mean(), abs=0.04)
