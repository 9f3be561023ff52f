"""Adds the options of a Pretrained layer that `init --set` gives to a recipe: its adapters and its dtype."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from leafsolve.base.errors import InputError, OptionError
from leafsolve.config.document import Document
from leafsolve.interop.pretrained import Pretrained
from leafsolve.layers.lora_options import LoraOptions
from leafsolve.tasks.recipes import CommentedValue, Recipe
from leafsolve.tools.init.finetuning import BaseModel

PRETRAINED_KEY_PATTERN = re.compile(r"(?:net\.(?:body|0)\.)?(?=lora[.=]|dtype=)")
ADAPTER_LEARNING_RATE = 5e-4


def set_pretrained_options(recipe: Recipe, model: BaseModel | None, assignments: Sequence[str]) -> Recipe:
    """Return `recipe` with the `lora` and `dtype` that `assignments` set, on its Pretrained layer for `model`."""
    if not assignments:
        return recipe
    types = [layer.value["type"] for layer in recipe.net]
    if model is None or "Pretrained" not in types:
        raise InputError(f"--set {assignments[0]}: applies to a pretrained model: name one with --from")
    index = types.index("Pretrained")
    layer, comment = dict(recipe.net[index].value), recipe.net[index].comment
    document = Document.from_overrides([], "lora")
    for assignment in assignments:
        document.apply_override(PRETRAINED_KEY_PATTERN.sub("", assignment, count=1))
    source: dict[str, Any] = {"model": model.name, "revision": model.revision, "ignore": list(model.ignore)}
    if document.data["lora"] != {}:
        with document.locate_errors("lora"):
            options = LoraOptions.from_config(document.data["lora"])
        if "lora" not in layer:  # the learning rate and the weight decay were chosen for a new head
            layer |= {"lr_mult": float(f"{ADAPTER_LEARNING_RATE / recipe.base_lr:.2g}"), "decay_mult": 0}
        layer["lora"] = {"rank": layer.get("lora", {}).get("rank", options.rank)} | document.data["lora"]
        comment = "frozen, with trained low-rank adapters"
        with document.locate_errors():  # validates the targets
            Pretrained(**source, until=layer.get("until"), lora=options).resolve_lora()
    if "dtype" in document.data:
        with document.locate_errors():
            layer["dtype"] = Pretrained(**source, dtype=document.data["dtype"]).dtype
            if "lora" not in layer and layer.get("lr_mult") != 0:
                raise OptionError("dtype applies to frozen matrices: add adapters, as with --set lora.rank=8", "dtype")
    return replace(recipe, net=[*recipe.net[:index], CommentedValue(layer, comment), *recipe.net[index + 1 :]])
