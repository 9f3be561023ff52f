"""Times the forward and backward pass of single layers, on data that is already in each framework's best layout."""

import numpy as np

from benchmarks.harness import time_calls

SIZES = {"small": (16, 16, 8, 8), "large": (32, 64, 32, 32)}
BUDGET_SECONDS = 0.25
DEFAULT_OPTION_LAYERS = (
    "BatchNorm", "LayerNorm", "LRN", "ReLU", "PReLU", "ELU", "GELU", "SiLU", "Sigmoid", "TanH", "Softplus", "Dropout",
    "Flatten",
)  # fmt: skip


def list_cases(shape):
    """Return each case's layer options and inputs. An input is a shape, or (class count, shape) for integers."""
    batch_size, channels, *image_size = shape
    matrix_shape = (batch_size * 8, channels * 8)
    conv = {"num_output": channels, "kernel_size": 3, "pad": 1}
    return {
        "Linear": ({"num_output": matrix_shape[1]}, matrix_shape),
        "Convolution": (conv, shape),
        "Convolution, stride 2": (conv | {"stride": 2}, shape),
        "Convolution, dilated": (conv | {"dilation": 2}, shape),
        "Convolution, 4 groups": (conv | {"group": 4}, shape),
        "Convolution, depthwise": (conv | {"group": channels}, shape),
        "Convolution, 1-D": (conv, (batch_size, channels, image_size[0] * image_size[1])),
        "Deconvolution": (conv | {"kernel_size": 4, "stride": 2}, shape),
        "Embedding": (
            {"num_embeddings": 100 * channels, "num_output": channels},
            (100 * channels, (batch_size, 8 * channels)),
        ),
        "Pooling, max": ({"kernel_size": 3, "stride": 2, "pad": 1}, shape),
        "Pooling, average": ({"pool": "average", "kernel_size": 2}, shape),
        "Pooling, global": ({"pool": "average", "global_pooling": True}, shape),
        "Upsample": ({"scale": 2}, shape),
        "GroupNorm": ({"group": 8}, shape),
        **dict.fromkeys(DEFAULT_OPTION_LAYERS, ({}, shape)),
        "Reshape": ({"shape": [channels // 2, -1, image_size[1]]}, shape),
        "Slice": ({"start": 3, "stop": channels // 2}, shape),
        **dict.fromkeys(("Softmax", "LogSoftmax"), ({}, matrix_shape)),
        **dict.fromkeys(("Add", "Multiply", "Maximum", "Concat"), ({}, shape, shape)),
        **dict.fromkeys(
            ("SoftmaxCrossEntropy", "NegativeLogLikelihood"), ({}, matrix_shape, (matrix_shape[1], matrix_shape[:1]))
        ),
        "SoftmaxCrossEntropy, per pixel": ({}, shape, (channels, (batch_size, *image_size))),
        **dict.fromkeys(("SigmoidCrossEntropy", "MeanSquaredError", "MeanAbsoluteError", "Huber"), ({}, shape, shape)),
        "Contrastive": ({}, matrix_shape, matrix_shape, (2, matrix_shape[:1])),
    }


def time_cases(size, time_case):
    """Return `time_case(config, arrays)` for each case, on random inputs."""
    rng = np.random.default_rng(0)

    def make_array(spec):
        if isinstance(spec[1], tuple):
            class_count, shape = spec
            return rng.integers(class_count, size=shape)
        return rng.standard_normal(spec, np.float32)

    return {
        name: time_case({"type": name.split(",")[0], **options}, list(map(make_array, input_specs)))
        for name, (options, *input_specs) in list_cases(SIZES[size]).items()
    }


def time_leafsolve(size):
    """Like PyTorch, write every gradient, and the output unless the layer is a loss."""
    from leafsolve.layers import Layer, Loss, Tape
    from leafsolve.net.builder import GraphBuilder
    from leafsolve.opencl.devices import open_backend
    from leafsolve.ops import Tensor, axes, sum_over, to_expr
    from leafsolve.ops.backward import BackwardPass
    from leafsolve.params import ParameterStore

    def time_case(config, arrays):
        backend = open_backend("cpu")
        tape = Tape(training=True)
        inputs = {
            str(index): Tensor(array.shape, dtype="int32" if array.dtype.kind == "i" else "float32", persistent=True)
            for index, array in enumerate(arrays)
        }
        topology = GraphBuilder(tape, inputs).build([Layer.from_config(config | {"inputs": list(inputs)})])
        (node,) = topology.nodes.values()
        parameters = topology.parameters
        for name, array in ParameterStore(parameters.values(), backend).get_arrays().items():
            array.assign(parameters[name].sample_initial_value(0))
        for tensor, array in zip(inputs.values(), arrays, strict=True):
            backend.write(tensor, array)

        output = node.output
        differentiated = [*inputs.values(), *(parameter.data for parameter in parameters.values())]
        if isinstance(node.layer, Loss):
            indices = axes(output.shape)
            tape.map((1,), lambda _: sum_over(indices, output[indices])).persistent = True
            output_gradients = {output: lambda *_: to_expr(1 / output.size)}
            differentiated = differentiated[:1]
        else:
            output_gradient = output.create_like(persistent=True)
            backend.write(output_gradient, np.random.default_rng(0).standard_normal(output.shape, np.float32))
            output_gradients = {output: output_gradient.at}
        backward = BackwardPass(tape, output_gradients, differentiated, lambda name: node.error_context())
        for gradient in filter(None, map(backward.get_gradient, differentiated)):
            gradient.persistent = True
        output.persistent = not isinstance(node.layer, Loss)
        (program,) = backend.compile(tape.ops)
        return time_calls(lambda: program(seed=0, draw=0), backend.queue.finish, BUDGET_SECONDS)

    return time_cases(size, time_case)


def time_pytorch(size):
    """Time the faster of the two memory formats."""
    import torch

    from benchmarks.torch_peer import convert_layout
    from tests.reference import build_torch_module

    def time_mode(mode, config, arrays):
        module = build_torch_module(config, arrays[0].shape)
        module = module if mode == "eager" else module.to(memory_format=torch.channels_last)
        inputs = [convert_layout(torch.from_numpy(array), mode) for array in arrays]
        output = module(*inputs)
        is_loss = output.dim() == 0
        differentiated = [x.requires_grad_() for x in (inputs[:1] if is_loss else inputs) if x.is_floating_point()]
        differentiated += module.parameters()
        output_gradient = torch.randn_like(output)
        return time_calls(
            lambda: torch.autograd.grad(module(*inputs), differentiated, output_gradient), budget_seconds=BUDGET_SECONDS
        )

    return time_cases(size, lambda *case: min(time_mode(mode, *case) for mode in ("eager", "channels_last")))
