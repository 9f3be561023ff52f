"""Text classification accuracy of `init --from none` and of TF-IDF with logistic regression.

The task is to tell which file of Debian's `fortunes` package a quotation comes from:

    python -m benchmarks.text_accuracy /usr/share/games/fortunes
"""

import argparse
import tempfile
from pathlib import Path

import pandas as pd
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline

import leafsolve
from leafsolve.tools.init.writer import write_initial_config

TOPICS = [
    "art",
    "computers",
    "definitions",
    "education",
    "law",
    "linux",
    "literature",
    "politics",
    "science",
    "startrek",
    "work",
]


def read_fortunes(directory):
    rows = [
        (text, topic)
        for topic in TOPICS
        for text in (directory / topic).read_text(encoding="utf-8").split("\n%\n")
        if text.strip()
    ]
    return pd.DataFrame(rows, columns=["text", "label"]).drop_duplicates("text")


def measure_leafsolve(train, test):
    with tempfile.TemporaryDirectory() as directory:
        table_path = Path(directory, "train.csv")
        config_path = Path(directory, "config.yaml")
        train.to_csv(table_path, index=False)
        write_initial_config(config_path, table_path, base_model="none")
        run = leafsolve.train(config_path, Path(directory, "run"), quiet=True)
        return run.best.evaluate(test)["accuracy"]


def measure_tfidf(train, test):
    pipeline = make_pipeline(TfidfVectorizer(), LogisticRegression())
    return pipeline.fit(train["text"], train["label"]).score(test["text"], test["label"])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("directory", type=Path, help="the directory of the fortune files")
    train, test = train_test_split(read_fortunes(parser.parse_args().directory), test_size=0.2, random_state=0)
    leafsolve_accuracy = measure_leafsolve(train, test)
    tfidf_accuracy = measure_tfidf(train, test)
    print("| Training rows | Test rows | `init --from none` | TF-IDF |\n|---|---|---|---|")
    print(f"| {len(train):,} | {len(test):,} | {leafsolve_accuracy:.1%} | {tfidf_accuracy:.1%} |")


if __name__ == "__main__":
    main()
