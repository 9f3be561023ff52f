"""Selects the architecture of a hub model, and assembles its net and its preprocessing."""

from collections.abc import Iterable
from pathlib import Path

from leafsolve.base.errors import InputError, OptionError
from leafsolve.base.files import PathLike
from leafsolve.base.tensor_files import find_tensor_mismatches
from leafsolve.config.registry import restrict_plugins
from leafsolve.interop.building import NetBuilder, UnsupportedError
from leafsolve.interop.hub import decoders, gpt2
from leafsolve.interop.hub.common_keys import read_common_keys
from leafsolve.interop.hub.declaration import Architecture, Declaration
from leafsolve.interop.hub.generation import ignore_generation_settings
from leafsolve.interop.hub.heads import get_class_name, read_head
from leafsolve.interop.hub.onnx_weights import convert_onnx_repository, find_onnx_file
from leafsolve.interop.hub.repository import Repository
from leafsolve.interop.hub.text import encoders
from leafsolve.interop.hub.vision import architectures as vision
from leafsolve.interop.imported import ImportedModel, require_new_files, write_imported_model
from leafsolve.storage.origin import HubOrigin

LANGUAGE_MODELS: dict[str, Architecture] = {"gpt2": gpt2.declare_gpt2, **decoders.ARCHITECTURES}
ARCHITECTURES = {**vision.ARCHITECTURES, **encoders.ARCHITECTURES, **LANGUAGE_MODELS}  # by `model_type`


def import_hub(name: PathLike, out: PathLike, revision: str | None = None, ignore: Iterable[str] = ()) -> Path:
    """Import a model in the hub's layout, and return the path of the model file.

    Args:
        name: A directory, or a model name on the hub.
        out: The output directory.
        revision: A branch, tag or commit on the hub.
        ignore: The items to treat as absent, each a glob for `FILE`, `FILE:KEY` or `tensor:NAME`.
    """
    require_new_files(Path(out))
    if revision and Path(name).is_dir():
        raise InputError(f"{name}: is a directory, and --revision applies only to a name on the hub")
    repository = Repository(str(name), revision, [ignore] if isinstance(ignore, str) else ignore)
    return write_imported_model(convert_repository(repository), Path(out))


def convert_repository(repository: Repository) -> ImportedModel:
    """Convert a model. One error lists all that is unsupported, if possible before the weights are downloaded."""
    if file_name := find_onnx_file(repository):
        return convert_onnx_repository(repository, file_name)
    rejections = repository.rejections
    with restrict_plugins(()):
        try:
            declaration = _declare_model(repository)
            head = read_head(repository)
            weight_files = repository.find_weight_files()
            repository.reject_unread_settings()
            if not (weight_files and repository.is_cached(weight_files)):
                rejections.raise_if_any()
            builder, origin = _build_net(repository, declaration)
        except (UnsupportedError, OptionError) as error:
            rejections.add_feature(str(error))
        except (KeyError, IndexError, ValueError, ZeroDivisionError) as error:
            rejections.add_feature(f"files with a missing or invalid entry: {error}")
        rejections.raise_if_any()
        rejections.require_matched_patterns()
        graph = builder.build_graph(declaration.inputs.shapes, repository.name)
    if mismatches := find_tensor_mismatches(builder.weights, graph.parameter_shapes):
        raise InputError(f"{repository.name}: {'; '.join(mismatches)}")
    model = head.create_model(declaration, graph, builder.weights)
    rejections.raise_if_any()
    return ImportedModel(model._replace(origin=origin), builder.layers)


def _declare_model(repository: Repository) -> Declaration:
    config = repository.config
    model_type = config.get("model_type", "")
    read_common_keys(config)
    if model_type not in LANGUAGE_MODELS:
        ignore_generation_settings(repository)
    if model_type in ARCHITECTURES:
        return ARCHITECTURES[model_type](repository)
    if "architecture" in config:
        return vision.declare_timm_model(repository)
    supported = f"{', '.join(ARCHITECTURES)}, and models of timm"
    raise UnsupportedError(
        f"the architecture {model_type or 'of a config without model_type'} (supported: {supported})"
    )


def _build_net(repository: Repository, declaration: Declaration) -> tuple[NetBuilder, HubOrigin]:
    state_dict = repository.read_state_dict(prefix=declaration.tensor_prefix)
    repository.reject_mismatched_sizes(state_dict)
    builder = NetBuilder(declaration.inputs.shapes)
    declaration.build_net(builder, state_dict)
    repository.reject_unused_tensors()
    return builder, HubOrigin(
        model=repository.name if repository.revision else str(Path(repository.name).resolve()),
        revision=repository.revision,
        architecture=get_class_name(repository.config) or None,
        tensors=state_dict.find_origins(builder.weights),
    )
