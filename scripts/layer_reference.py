"""Writes docs/layers.md from the layer classes."""

import inspect
from pathlib import Path

import leafsolve.interop.pretrained  # noqa: F401 (which registers its layer)
from leafsolve.config.document import to_yaml
from leafsolve.config.options import to_plain_data
from leafsolve.layers import Initializer, Layer

FAMILIES = {
    "Layers with a weight matrix": ("linear", "convolution", "ensembles"),
    "Sequences": ("attention", "recurrent"),
    "Pooling and resizing": ("pooling", "resampling", "reductions"),
    "Normalization": ("normalization", "softmax"),
    "Elementwise": ("activations", "arithmetic"),
    "Shapes": ("shapes",),
    "Detection": ("detection",),
    "Containers": ("containers", "pretrained"),
    "Losses and metrics": ("classification", "losses"),
}
HEAD = """\
# Layers

<!-- Written by scripts/layer_reference.py. -->

Layers compute what PyTorch's do, on channel-first batches. Sizes are a number or `[h, w]`, and axes count the batch
as 0. Bold options are required. [Configs](config.md#net) has the options that all layers share.
"""


def option(name, field):
    default = field.default
    if field.is_required():
        return f"**`{name}`**"
    return f"`{name}`" if default is None else f"`{name}` {to_yaml([to_plain_data(default)]).strip()[1:-1]}"


def table(title, kinds, base):
    lines = ["", f"## {title}", "", "| Type | Options and defaults | What it does |", "|---|---|---|"]
    for kind in kinds:
        options = [option(name, field) for name, field in kind.get_fields().items() if name not in base.get_fields()]
        text = " ".join(inspect.getdoc(kind).split()).replace("|", "\\|")
        lines.append(f"| `{kind.__name__}` | {', '.join(options)} | {text} |")
    return "\n".join(lines) + "\n"


def page():
    layers = Layer.get_registry().values()
    tables = [
        table(
            title,
            [kind for module in modules for kind in layers if kind.__module__.endswith(f".{module}")],
            Layer,
        )
        for title, modules in FAMILIES.items()
    ]
    return HEAD + "".join(tables) + table("Initialisers", Initializer.get_registry().values(), Initializer)


if __name__ == "__main__":
    (Path(__file__).parents[1] / "docs/layers.md").write_text(page(), encoding="utf-8")
