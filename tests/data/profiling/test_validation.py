"""`init` chooses a split by group or by date only where the table calls for one."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from leafsolve.config.document import Document
from leafsolve.tools.init.writer import build_config, write_initial_config
from tests.data.splits.helpers import make_table

ROWS = np.arange(240)
SHUFFLED = np.random.default_rng(0).permutation(ROWS)
DATES = pd.date_range("2023-01-01", periods=240).strftime("%d/%m/%Y").to_numpy()
LATEST = {"split": "latest", "time": "date"}


def choose_keys(table, task="values", **options):
    section = build_config(table, {"target": "y", **options}, task)["data"]
    return {key: section[key] for key in ("group", "split", "time") if section.get(key)}


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ({"id": ROWS // 6}, {"group": "id"}),
        ({"PatientID": [f"P{row // 6}" for row in SHUFFLED], "date": DATES}, {"group": "PatientID"}),
        ({"Subject": SHUFFLED // 20}, {"group": "Subject"}),
        ({"order_id": SHUFFLED // 3}, {"group": "order_id"}),
        ({"county": ROWS // 6 * 2, "year": 1980 + ROWS % 6}, {"group": "county"}),
        ({"date": DATES}, LATEST),
        ({"date": DATES[::-1]}, LATEST),
        ({"date": DATES[ROWS // 4], "store_id": ROWS % 4}, LATEST),
        ({"date": DATES[ROWS % 80], "city": np.repeat(["p", "q", "r"], 80)}, LATEST),
        ({"year": 2000 + ROWS // 12, "month": 1 + ROWS % 12}, {"split": "latest", "time": ["year", "month"]}),
        ({"id": ROWS}, {}),
        ({"date": DATES[SHUFFLED]}, {}),
        ({"birth_date": DATES}, {}),
        ({"colour": [f"c{row // 6}" for row in ROWS], "age": 20 + ROWS // 6}, {}),
        ({"category_id": SHUFFLED // 6, "store_id": ROWS % 4, "time": ROWS}, {}),
        ({"student": np.where(ROWS % 2, "yes", "no"), "household": 1 + SHUFFLED % 3}, {}),
    ],
)
def test_split_follows_the_columns(columns, expected):
    assert choose_keys(make_table(240, **columns)) == expected


def test_table_sorted_by_class_is_split_at_random():
    assert choose_keys(make_table(240, date=DATES, y=np.repeat(["p", "q", "r"], 80)), "classes") == {}


def test_identifiers_that_are_the_only_inputs_stay_inputs():
    assert choose_keys(make_table(240, user_id=ROWS // 6, item_id=ROWS % 30).drop(columns=["a", "b"])) == {}


@pytest.mark.parametrize("options", [{"group": None}, {"val": 0}, {"columns": {"id": "category"}}])
def test_settings_of_the_user_prevail(options):
    assert choose_keys(make_table(240, id=ROWS // 6), **options) == {}


@pytest.mark.parametrize("options", [{"drop": "id"}, {"columns": {"id": "identifier"}}])
def test_unused_identifier_still_groups_the_rows(options):
    assert choose_keys(make_table(240, id=ROWS // 6), **options) == {"group": "id"}


def test_few_distinct_inputs_are_all_trained_on():
    table = make_table(240, a=np.array(list("pqrstu"))[ROWS % 6], b=1.5)
    assert build_config(table, {"target": "y"}, "values")["data"]["split_duplicates"]
    assert "split_duplicates" not in build_config(pd.concat([make_table(30)] * 8), {"target": "y"}, "values")["data"]


def test_init_says_why_and_omits_the_group_from_the_inputs():
    make_table(240, id=ROWS // 6).to_csv("t.csv", index=False)
    summary = write_initial_config(Path("c.yaml"), Path("t.csv"))
    reason = "'id' is an identifier that repeats, with 40 values in 240 rows"
    assert reason in summary and reason in Path("c.yaml").read_text()
    assert list(Document.from_file(Path("c.yaml")).data["data"]["columns"]) == ["a", "b", "y"]
