"""Builds a net from Caffe layers: tracks their blobs, and converts their parameter settings and stored weights."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from leafsolve.base.arrays import Array
from leafsolve.interop.building import Config, NetBuilder, reject_if
from leafsolve.interop.caffe.prototxt import TEXT_MESSAGES, get_enum_name
from leafsolve.ops import Shape

FILLER_FIELDS = {
    "constant": ["value"],
    "uniform": ["min", "max"],
    "gaussian": ["mean", "std", "sparse"],
    "xavier": ["variance_norm"],
    "msra": ["variance_norm"],
    "positive_unitball": [],
    "bilinear": [],
}


def convert_filler(filler: Any) -> Config | str:
    """Return the `init` option for a Caffe filler."""
    reject_if(filler.type not in FILLER_FIELDS, f"the filler {filler.type}")
    defaults = TEXT_MESSAGES["Filler"]()
    options = {
        field: get_enum_name(filler, field).lower() if field == "variance_norm" else getattr(filler, field)
        for field in FILLER_FIELDS[filler.type]
        if getattr(filler, field) != getattr(defaults, field)
    }
    if filler.sparse < 0:
        options.pop("sparse", None)
    return {"type": filler.type, **options} if options else str(filler.type)


class ParameterSpec(NamedTuple):
    """One learnable tensor of a Caffe layer, with leafsolve's defaults for it, which a config omits."""

    key: str
    filler: Any  # None to use `default_init`
    default_init: Config | str | None
    default_decay_mult: float = 0


class CaffeNetBuilder(NetBuilder):
    """A `NetBuilder` with the state of a Caffe net's conversion.

    Args:
        blobs: The input array that each blob of the data layers resolves to.
        input_shapes: See `NetBuilder`.
        stored_blobs: The weights of each Caffe layer, from a .caffemodel file.
        layer_names: The names of the Caffe layers, which auxiliary layers may not take.
        is_deploy_net: Whether the net has inputs instead of data layers.
    """

    def __init__(
        self,
        blobs: Mapping[str, str],
        input_shapes: Mapping[str, Shape] | str,
        stored_blobs: Mapping[str, list[Array]],
        layer_names: set[str],
        is_deploy_net: bool,
    ) -> None:
        super().__init__(input_shapes, blobs.values(), layer_names)
        self.blobs = dict(blobs)  # the input or layer that each blob resolves to
        self.stored_blobs = stored_blobs
        self.is_deploy_net = is_deploy_net
        self.unconsumed_outputs: set[str] = set()  # which are the outputs of a Caffe net
        self.mask_windows: dict[str, Config] = {}  # the pooling window of each argmax mask blob
        self.layers_without_weights: list[str] = []  # that have parameters, but none in `stored_blobs`
        self._parameter_owners: dict[str, tuple[Config, str, Any]] = {}  # by name: layer config, key, Param message

    def add_parameters(self, caffe_layer: Any, specs: Sequence[ParameterSpec], statistics_count: int = 0) -> None:
        """Give the last layer the parameter settings and the stored weights of `caffe_layer`.

        Its stored blobs are those of `specs`, followed by `statistics_count` that are not learned.
        """
        config = self.layers[-1]
        blobs = self.stored_blobs.get(caffe_layer.name, [])
        expected_count = len(specs) + statistics_count
        reject_if(blobs and len(blobs) != expected_count, f"{len(blobs)} stored blobs for {len(specs)} parameters")
        params: dict[str, Config] = config.setdefault("params", {})
        for index, spec in enumerate(specs):
            param = caffe_layer.param[index] if index < len(caffe_layer.param) else TEXT_MESSAGES["Param"]()
            if param.name in self._parameter_owners:
                params[spec.key] = self._share_parameter(param, spec.key)
                continue
            if param.name:
                self._parameter_owners[param.name] = config, spec.key, param
            params[spec.key] = _convert_parameter_options(param, spec)
            if blobs:
                self.weights[f"{config['name']}.{spec.key}"] = blobs[index]
            elif config["name"] not in self.layers_without_weights:
                self.layers_without_weights.append(config["name"])

        owners = {options.get("share") for options in params.values()}
        if len(owners) == 1 and None not in owners and config["type"] != "BatchNorm":  # whose statistics are its own
            config["share"] = owners.pop()
            params.clear()
        config["params"] = {key: options for key, options in params.items() if options}
        if not config["params"]:
            del config["params"]

    def _share_parameter(self, param: Any, key: str) -> Config:
        """Return the options that share the tensor named `param.name` with its first user.

        That layer also gets the multipliers that only `param` sets.
        """
        owner_config, owner_key, owner_param = self._parameter_owners[param.name]
        reject_if(owner_key != key, f"sharing '{param.name}' between a {owner_key} and a {key}")
        for option in filter(param.HasField, ("lr_mult", "decay_mult")):
            value = getattr(param, option)
            if not owner_param.HasField(option):
                setattr(owner_param, option, value)
                owner_config.setdefault("params", {}).setdefault(key, {})[option] = value
            reject_if(value != getattr(owner_param, option), f"two values of {option} for '{param.name}'")
        return {"share": owner_config["name"]}


def _convert_parameter_options(param: Any, spec: ParameterSpec) -> Config:
    """Return the options of one tensor that differ from leafsolve's defaults."""
    init = spec.default_init if spec.filler is None else convert_filler(spec.filler)
    options = {"lr_mult": param.lr_mult, "decay_mult": param.decay_mult, "init": init}
    defaults = {"lr_mult": 1, "decay_mult": spec.default_decay_mult, "init": spec.default_init}
    return {option: value for option, value in options.items() if value != defaults[option]}
