"""Accuracy and CPU time of the pretrained models that `init` could start from.

Each model is frozen, and a logistic regression is fitted to its embeddings.

    python -m benchmarks.default_models photos clothing-dataset-small  # with train/ and test/
    python -m benchmarks.default_models texts xlm-t/data/sentiment
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import leafsolve

IMAGE_MODELS = [
    "timm/mobilenetv3_small_100.lamb_in1k",
    "timm/efficientnet_b0.ra_in1k",
    "timm/resnet18.a1_in1k",
    "facebook/dinov2-small",
]
TEXT_MODELS = [
    "sentence-transformers/all-MiniLM-L6-v2",
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
]
LANGUAGES = ["english", "german", "spanish", "arabic"]
PHOTOS_PER_CLASS = 20
TEXTS_PER_SPLIT = 400


def load_hub_model(name):
    return leafsolve.load(leafsolve.import_hub(name, tempfile.mkdtemp()))


def measure_accuracy(features, labels, train_count):
    """Return the accuracy on the samples from `train_count` on, after fitting to the earlier ones."""
    pipeline = make_pipeline(StandardScaler(), LogisticRegression(C=0.01, max_iter=1000))
    pipeline.fit(features[:train_count], labels[:train_count])
    return pipeline.score(features[train_count:], labels[train_count:])


def compare_image_models(directory, names):
    from PIL import Image

    classes = sorted((directory / "train").iterdir())
    train_files = [file for path in classes for file in sorted(path.iterdir())[:PHOTOS_PER_CLASS]]
    files = [*train_files, *sorted(directory.glob("test/*/*"))]
    images, labels = [Image.open(file).copy() for file in files], [file.parent.name for file in files]
    for name in names or IMAGE_MODELS:
        model = load_hub_model(name)
        model.outputs(images[:64], "features")  # compiles the kernels
        start = time.process_time()
        features = model.outputs(images, "features")["features"]
        milliseconds = (time.process_time() - start) / len(files) * 1000
        accuracy = measure_accuracy(features, labels, len(train_files))
        print(f"{name}: {accuracy:.1%}, {milliseconds:.0f} CPU ms per photo", flush=True)


def read_tweets(directory):
    """Return a random sample of the training split, followed by one of the test split, as texts and labels."""
    rows = []
    for split in ("train", "test"):
        columns = [(directory / f"{split}_{key}.txt").read_text().strip().split("\n") for key in ("text", "labels")]
        split_rows = list(zip(*columns, strict=True))
        rows += [split_rows[index] for index in np.random.default_rng(0).permutation(len(split_rows))[:TEXTS_PER_SPLIT]]
    return map(list, zip(*rows, strict=True))


def compare_text_models(directory, names):
    models = {name: load_hub_model(name) for name in names or TEXT_MODELS}
    for language in LANGUAGES:
        texts, labels = read_tweets(directory / language)
        baseline = make_pipeline(TfidfVectorizer(), LogisticRegression())
        baseline.fit(texts[:TEXTS_PER_SPLIT], labels[:TEXTS_PER_SPLIT])
        print(f"{language}, TF-IDF: {baseline.score(texts[TEXTS_PER_SPLIT:], labels[TEXTS_PER_SPLIT:]):.1%}")
        for name, model in models.items():
            accuracy = measure_accuracy(model.predict(texts), labels, TEXTS_PER_SPLIT)
            print(f"{language}, {name}: {accuracy:.1%}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data_type", choices=["photos", "texts"])
    parser.add_argument("directory", type=Path)
    parser.add_argument("models", nargs="*", help="names on the hub")
    arguments = parser.parse_args()
    compare = compare_image_models if arguments.data_type == "photos" else compare_text_models
    compare(arguments.directory, arguments.models)


if __name__ == "__main__":
    main()
