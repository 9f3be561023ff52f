"""Train neural nets described in YAML, on generated OpenCL kernels."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from leafsolve.base.errors import DeviceError as DeviceError
    from leafsolve.base.errors import InputError as InputError
    from leafsolve.base.failures import DivergedError as DivergedError
    from leafsolve.interop.caffe.importer import import_caffe as import_caffe
    from leafsolve.interop.hub.importer import import_hub as import_hub
    from leafsolve.interop.onnx_importer import import_onnx as import_onnx
    from leafsolve.interop.pytorch.importer import import_torch as import_torch
    from leafsolve.interop.pytorch.weights import load_into_torch as load_into_torch
    from leafsolve.model.assessment import assess as assess
    from leafsolve.model.model import Model as Model
    from leafsolve.model.model import load as load
    from leafsolve.net.gradcheck import check_layer as check_layer
    from leafsolve.net.net import Net as Net
    from leafsolve.solvers.stepper import Stepper as Stepper
    from leafsolve.tools.compare.comparison import compare as compare
    from leafsolve.tools.estimators import Classifier as Classifier
    from leafsolve.tools.estimators import Regressor as Regressor
    from leafsolve.tools.sweep.runner import sweep as sweep
    from leafsolve.training.callbacks import StopTraining as StopTraining
    from leafsolve.training.run import Run as Run
    from leafsolve.training.run import train as train

# The module of each public name. It is imported on first use, so that a command loads only what it needs.
_MODULES = {
    "Classifier": "tools.estimators",
    "DeviceError": "base.errors",
    "DivergedError": "base.failures",
    "InputError": "base.errors",
    "Model": "model.model",
    "Net": "net.net",
    "Regressor": "tools.estimators",
    "Run": "training.run",
    "Stepper": "solvers.stepper",
    "StopTraining": "training.callbacks",
    "assess": "model.assessment",
    "check_layer": "net.gradcheck",
    "compare": "tools.compare.comparison",
    "import_caffe": "interop.caffe.importer",
    "import_hub": "interop.hub.importer",
    "import_onnx": "interop.onnx_importer",
    "import_torch": "interop.pytorch.importer",
    "load": "model.model",
    "load_into_torch": "interop.pytorch.weights",
    "sweep": "tools.sweep.runner",
    "train": "training.run",
}
_SUBPACKAGES = ("layers", "solvers")

# Importers and estimators are left out because they need extras.
__all__ = [name for name, module in _MODULES.items() if not module.endswith(("importer", "estimators"))]


def __dir__() -> list[str]:
    return [*__all__, *_SUBPACKAGES]


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return import_module("importlib.metadata").version("leafsolve")
    if name in _SUBPACKAGES:
        return import_module(f"leafsolve.{name}")
    if name not in _MODULES:
        raise AttributeError(f"module 'leafsolve' has no attribute '{name}'")
    return getattr(import_module(f"leafsolve.{_MODULES[name]}"), name)
