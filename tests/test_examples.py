"""The example configs, and the examples in the docs."""

import os
import re
import runpy
import subprocess
import sys
from operator import attrgetter
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import leafsolve
from leafsolve.config import Document
from tests.data.test_series import make_sales
from tests.data.test_text import make_reviews
from tests.helpers import ROOT, mark_thorough_except
from tests.interop.caffe import helpers as caffe
from tests.interop.hub.checkpoints import write_decoder
from tests.model.test_generation import VERSE
from tests.tasks.test_segmentation import save_scans

get_stem = attrgetter("stem")
SAMPLE_SHAPES = {"fashion-mnist": (1, 28, 28), "cifar10": (3, 32, 32)}


def write_sequence_data():
    Path("input.txt").write_text(VERSE * 30, encoding="utf-8")
    make_reviews(max_word_count=12).set_axis(["text", "label"], axis=1).to_csv("reviews.csv", index=False)
    sales = make_sales(days=230).rename(columns={"sold": "sales"})
    is_earlier = sales.date < "2023-07-20"
    sales[is_earlier].to_csv("sales.csv", index=False)
    sales[~is_earlier].to_csv("next_month.csv", index=False)


def assert_loss_decreases(run):
    losses = [record["loss"] for record in run.metrics if record["phase"] == "train"]
    assert losses[-1] < losses[0]


@pytest.mark.parametrize(
    "path",
    mark_thorough_except(sorted(ROOT.glob("configs/*.yaml")), "autoencoder", "custom_layers", "digits", key=get_stem),
    ids=get_stem,
)
def test_example_config_learns(path):
    """Configs that would download a dataset train on eight random images instead."""
    overrides = ["train.max_iter=30", "train.log_interval=10"]
    data = Document.from_file(path).data["data"]
    if "train" in data:
        write_sequence_data()
        overrides.append(f"data.train={data['train']}")
    elif shape := SAMPLE_SHAPES.get(data["dataset"]):
        images = np.random.default_rng(0).integers(256, size=(8, *shape), dtype=np.uint8)
        np.savez("d.npz", data=images, label=np.arange(8))
        overrides += [
            "data.dataset=null",
            "data.train=d.npz",
            "data.val=d.npz",
            "data.batch_size=8",
            "solver.base_lr=1e-3",
        ]
    assert_loss_decreases(leafsolve.train(path, overrides=overrides))


@pytest.mark.parametrize(
    "path",
    mark_thorough_except(sorted(ROOT.glob("configs/solvers/*.yaml")), "adamw", "mixed", key=get_stem),
    ids=get_stem,
)
def test_example_solver_learns(path):
    run = leafsolve.train(ROOT / "configs/digits.yaml", overrides=[f"solver={path}", "train.epochs=8"])
    assert run.metrics[-1]["accuracy"] > 0.9


def read_code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL)


def write_example_inputs():
    """Write the data and the Caffe files that the examples name."""
    rows = "".join(f"{20 + i},{'ab'[i % 2]},{i % 3},{'yes' if i % 2 else 'no'},{i // 2 % 2}\n" for i in range(40))
    for name in ("customers.csv", "new.csv"):
        Path(name).write_text(f"age,town,region,churned,complained\n{rows}")
    for name, areas in (("houses.csv", range(40, 240)), ("new_houses.csv", range(240, 250))):
        rows = "".join(f"{area * 7 % 211},{area * 7 % 211 * 3 + area % 9},{area % 4}\n" for area in areas)
        Path(name).write_text(f"area,price,offers\n{rows}")
    for index in range(20):
        class_directory = Path("photos", ("cat", "dog")[index % 2])
        class_directory.mkdir(parents=True, exist_ok=True)
        Image.new("L", (8, 8), 200 * (index % 2) + index).save(class_directory / f"{index // 2}.png")
    Path("configs").symlink_to(ROOT / "configs")
    save_scans()

    caffe.import_prototxt(caffe.HDF5_LAYER + caffe.LOGITS_LAYER + caffe.LOSS_LAYER, ip=[caffe.WEIGHT])
    Path("w.caffemodel").rename("net.caffemodel")
    Path("solver.prototxt").write_text('net: "in.prototxt" base_lr: 0.01 lr_policy: "fixed" max_iter: 10')
    Path("deploy.prototxt").write_text(caffe.INPUT + caffe.LOGITS_LAYER)
    np.savez("images.npz", data=caffe.X)


# Makes the examples' `leafsolve train` stop early.
SHORT_TRAINING = """leafsolve() {
  if [ "$1" = train ]; then command leafsolve "$@" --set train.max_iter=20; else command leafsolve "$@"; fi
}
"""
PAGES = [
    page
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if read_code_blocks(page, "(?:python|yaml|sh)")
]


@pytest.mark.thorough
@pytest.mark.parametrize("page", PAGES, ids=get_stem)
def test_doc_examples_run(page):
    """A page's Python is one program, which is also the plug-in mine.py of its configs. .ci/run runs scripts/."""
    if page.stem == "language-models":  # a directory takes precedence over the hub
        write_decoder(directory="HuggingFaceTB/SmolLM2-135M-Instruct", max_position_embeddings=512)
    elif os.environ["HF_HUB_OFFLINE"] != "0" and "import_hub(" in "".join(read_code_blocks(page, "python")):
        pytest.skip("downloads a model: set HF_HUB_OFFLINE=0")
    configs = read_code_blocks(page, "yaml")
    commands = re.sub(r"(?m)^scripts/.*", "", "".join(read_code_blocks(page, "sh")))
    if "leafsolve init" not in commands:
        Path("config.yaml").write_text(configs[0] if configs else (ROOT / "configs/digits.yaml").read_text())
    Path("mine.py").write_text("\n".join(read_code_blocks(page, "python")), encoding="utf-8")
    write_sequence_data()
    runpy.run_path("mine.py")
    for config_text in configs:
        Path("example.yaml").write_text(config_text, encoding="utf-8")
        assert_loss_decreases(leafsolve.train("example.yaml"))
    write_example_inputs()
    environment = os.environ | {"PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])}
    subprocess.run(["bash", "-ec", SHORT_TRAINING + commands], env=environment, stdin=subprocess.DEVNULL, check=True)


def test_layer_reference_is_current():
    build_page = runpy.run_path(ROOT / "scripts/layer_reference.py")["generate_page"]
    assert (ROOT / "docs/layers.md").read_text(encoding="utf-8") == build_page()
