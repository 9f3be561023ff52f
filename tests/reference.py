"""The PyTorch equivalent of each layer, built from its config. It shares no code with leafsolve."""

import math
from collections import OrderedDict
from functools import reduce

import torch
from torch import nn
from torch.nn import functional as F


class FunctionModule(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


class Linear(nn.Linear):
    def forward(self, x):
        return super().forward(x.flatten(1))


class Residual(nn.Module):
    def __init__(self, body, shortcut):
        super().__init__()
        self.body = body
        self.shortcut = shortcut

    def forward(self, x):
        return self.body(x) + self.shortcut(x)


class Scale(nn.Module):
    def __init__(self, shape, weight, bias):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(shape)) if weight else 1
        self.bias = nn.Parameter(torch.zeros(shape)) if bias else 0
        self.weight_dims = tuple(range(1, 1 + len(shape)))
        self.last_dims = tuple(range(-len(shape), 0))

    def forward(self, x):
        y = x.movedim(self.weight_dims, self.last_dims) * self.weight + self.bias
        return y.movedim(self.last_dims, self.weight_dims)


class Embedding(nn.Embedding):
    def forward(self, x):
        return super().forward(x.long()).movedim(-1, 1)


class ChannelsLastAdapter(nn.Module):
    """Applies a channels-last module to a channel-first input."""

    def __init__(self, module):
        super().__init__()
        self.module = module

    def forward(self, x):
        return self.module(x.movedim(1, -1)).movedim(-1, 1)


class PositionEmbedding(nn.Embedding):
    def forward(self, x):
        return x + self.weight[: x.shape[2]].T


class RobertaPositionEmbedding(nn.Embedding):
    def __init__(self, padding_index, length, channel_count):
        super().__init__(padding_index + 1 + length, channel_count)
        self.padding_index = padding_index

    def forward(self, x, tokens):
        mask = tokens != self.padding_index
        return x + self.weight[mask.cumsum(1) * mask + self.padding_index].mT


class SegmentEmbedding(nn.Module):
    def __init__(self, channel_count):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(channel_count))

    def forward(self, x, segments):
        return x + self.weight[:, None] * segments[:, None].long()


def pool_weighted_tokens(skip, x, lengths):
    positions, stops = torch.arange(x.shape[2]), lengths[:, None]
    weights = (positions + 1) * ((positions >= (stops - 1).clamp(max=skip)) & (positions < stops))
    return (x * weights[:, None]).sum(2) / weights.sum(1, keepdim=True)


class GridEmbedding(nn.Module):
    def __init__(self, *shape):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(shape))

    def forward(self, x):
        return x + F.interpolate(self.weight.permute(2, 0, 1)[None], x.shape[2:], mode="bicubic")


def apply_same_padding(x, kernel_size, stride):
    totals = [
        (math.ceil(size / stride) - 1) * stride + k - size for size, k in zip(x.shape[2:], kernel_size, strict=True)
    ]
    return F.pad(x, [part for total in reversed(totals) for part in (total // 2, total - total // 2)])


class ClassToken(nn.Module):
    def __init__(self, channel_count):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(channel_count))

    def forward(self, x):
        return torch.cat([self.weight.expand(len(x), -1)[..., None], x], 2)


class Bins(nn.Module):
    def __init__(self, *shape):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(shape))

    def forward(self, x):
        edges = torch.linspace(-1, 1, self.weight.shape[1] + 1, dtype=x.dtype)
        bin_fractions = ((x[..., None] - edges[:-1]) / edges.diff()).clamp(0, 1)
        return torch.einsum("nkb,kbo->nko", 2 * bin_fractions - 1, self.weight).flatten(1)


def make_padding_mask(length, lengths):
    return None if lengths is None else torch.arange(length) >= lengths[:, None]


def make_causal_mask(query_count, key_count):
    return torch.ones(query_count, key_count, dtype=torch.bool).triu(1)


class Attention(nn.MultiheadAttention):
    def __init__(self, config, channel_count):
        super().__init__(channel_count, config["num_heads"], bias=config.get("bias", True), batch_first=True)
        self.config = config
        if "relative_buckets" in config:
            self.relative_bias = nn.Parameter(torch.zeros(config["relative_buckets"], self.num_heads))

    def compute_relative_bias(self, length):
        offsets = torch.arange(length) - torch.arange(length)[:, None]
        half, distances = len(self.relative_bias) // 2, offsets.abs()
        exact = half // 2
        far = exact + ((distances.clamp(min=1) / exact).log() / math.log(128 / exact) * (half - exact)).long()
        buckets = torch.where(distances < exact, distances, far.clamp(max=half - 1)) + half * (offsets > 0)
        return self.relative_bias[buckets].permute(2, 0, 1)

    def forward(self, *inputs):
        *inputs, lengths = inputs if "lengths" in self.config else (*inputs, None)
        x, other = inputs[0].mT, inputs[-1].mT
        padding_mask = make_padding_mask(other.shape[1], lengths)
        causal_mask = make_causal_mask(x.shape[1], other.shape[1]) if self.config.get("causal") else None
        if "relative_buckets" in self.config:
            bias = self.compute_relative_bias(x.shape[1]).where(~padding_mask[:, None, None], -math.inf)
            return super().forward(x, x, x, attn_mask=bias.flatten(0, 1))[0].mT
        if not self.config.get("rotary"):
            return super().forward(x, other, other, padding_mask, False, causal_mask)[0].mT
        q, k, v = (
            F.linear(source, self.in_proj_weight, self.in_proj_bias)
            .chunk(3, -1)[i]
            .unflatten(-1, (self.num_heads, -1))
            .transpose(1, 2)
            for i, source in enumerate((x, other, other))
        )
        scores = self.apply_rotary_embedding(q) @ self.apply_rotary_embedding(k).mT / self.head_dim**0.5
        for mask in (padding_mask if lengths is None else padding_mask[:, None, None], causal_mask):
            scores = scores if mask is None else scores.masked_fill(mask, -math.inf)
        return self.out_proj((scores.softmax(-1) @ v).transpose(1, 2).flatten(2)).mT

    def apply_rotary_embedding(self, x):
        dtype = torch.float32 if "num_kv_heads" in self.config else x.dtype
        exponents = torch.arange(0, self.head_dim, 2, dtype=dtype) / self.head_dim
        angles = torch.arange(x.shape[2])[:, None] * (1 / self.config.get("rotary_base", 10000) ** exponents)
        z = torch.complex(*x.chunk(2, -1)) * torch.exp(1j * angles.to(x.dtype))
        return torch.cat([z.real, z.imag], -1)


class GroupedAttention(nn.Module):
    """Attention with separate projections."""

    def __init__(self, config, channel_count):
        super().__init__()
        self.config = config
        head_count, bias = config["num_heads"], config.get("bias", True)
        self.head_dim = size = config.get("head_size", channel_count // head_count)
        if "relative_buckets" in config:
            self.relative_bias = nn.Parameter(torch.zeros(config["relative_buckets"], head_count))
        self.q_proj, self.k_proj, self.v_proj = (
            nn.Linear(channel_count, count * size, config.get("qkv_bias", bias))
            for count in (head_count, config["num_kv_heads"], config["num_kv_heads"])
        )
        self.q_norm, self.k_norm = (nn.RMSNorm(size, 1e-6) if config.get("qk_norm") else nn.Identity() for _ in "qk")
        self.out_proj = nn.Linear(head_count * size, channel_count, bias)

    def forward(self, *inputs):
        *inputs, lengths = inputs if "lengths" in self.config else (*inputs, None)
        q, k, v = (
            projection(x.mT).unflatten(-1, (-1, self.head_dim)).transpose(1, 2)
            for projection, x in ((self.q_proj, inputs[0]), (self.k_proj, inputs[-1]), (self.v_proj, inputs[-1]))
        )
        q, k = (Attention.apply_rotary_embedding(self, x) for x in (self.q_norm(q), self.k_norm(k)))
        query_count, key_count = q.shape[2], k.shape[2]
        distances = torch.arange(query_count)[:, None] - torch.arange(key_count)
        is_masked = (distances >= self.config.get("sliding_window", math.inf)) | (distances < 0) & self.config["causal"]
        if lengths is not None:
            is_masked = is_masked | make_padding_mask(key_count, lengths)[:, None, None]
        bias = torch.zeros((), dtype=q.dtype)
        if "relative_buckets" in self.config:
            bias = Attention.compute_relative_bias(self, max(query_count, key_count))[:, :query_count, :key_count]
        y = F.scaled_dot_product_attention(q, k, v, bias.where(~is_masked, -math.inf), enable_gqa=True)
        return self.out_proj(y.transpose(1, 2).flatten(2)).mT


class GatedBlock(nn.Module):
    """A block of Llama."""

    def __init__(self, config, channel_count):
        super().__init__()
        self.norm1, self.norm2 = nn.RMSNorm(channel_count, 1e-6), nn.RMSNorm(channel_count, 1e-6)
        self.self_attn = GroupedAttention(config, channel_count)
        self.gate, self.linear1 = (nn.Linear(channel_count, config["hidden"], config["bias"]) for _ in range(2))
        self.linear2 = nn.Linear(config["hidden"], channel_count, config["bias"])

    def forward(self, x):
        x = x.mT + self.self_attn(self.norm1(x.mT).mT).mT
        normalized = self.norm2(x)
        return (x + self.linear2(F.silu(self.gate(normalized)) * self.linear1(normalized))).mT


class Transformer(nn.Module):
    def __init__(self, config, channel_count):
        super().__init__()
        self.causal = config.get("causal", False)
        options = {"activation": config.get("activation", "gelu"), "norm_first": config.get("norm_first", True)}
        sizes = channel_count, config["num_heads"], config.get("hidden", 4 * channel_count)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(*sizes, 0, batch_first=True, **options) for _ in range(config.get("repeat", 1))
        )

    def forward(self, x, lengths=None):
        length = x.shape[2]
        x = x.mT
        for block in self.blocks:
            x = block(
                x,
                make_causal_mask(length, length) if self.causal else None,
                make_padding_mask(length, lengths),
                self.causal,
            )
        return x.mT


class Recurrent(nn.Module):
    def __init__(self, config, channel_count):
        super().__init__()
        options = {"bias": config.get("bias", True), "bidirectional": config.get("bidirectional", False)}
        self.cells = getattr(nn, config["type"])(channel_count, config["num_output"], batch_first=True, **options)
        self.returns_final_states = config.get("output") == "last"

    def forward(self, x, lengths=None):
        if lengths is None:
            outputs, final_states = self.cells(x.mT)
        else:
            outputs, final_states = self.cells(nn.utils.rnn.pack_padded_sequence(x.mT, lengths.long(), True, False))
            outputs = nn.utils.rnn.pad_packed_sequence(outputs, True, total_length=x.shape[2])[0]
        final_states = final_states[0] if isinstance(final_states, tuple) else final_states
        return final_states.transpose(0, 1).flatten(1) if self.returns_final_states else outputs.mT


def build_torch_sequential(configs, shape):
    """Return an `nn.Sequential` of the layers `configs`, for an input of `shape`."""
    modules = []
    for config in configs:
        modules.append(build_torch_module(config, shape))
        with torch.no_grad():
            shape = modules[-1].eval()(torch.zeros(shape)).shape
    return nn.Sequential(*modules).train()


def build_torch_module(config, shape):
    """Return the module for one layer, whose first input has `shape`."""
    get_option = config.get
    spatial_rank = len(shape) - 2
    channel_count = shape[1] if len(shape) > 1 else 1
    bias = get_option("bias", True)
    eps = get_option("eps", 1e-5)
    affine = get_option("affine", True)
    class_weights = torch.tensor(config["class_weights"], dtype=torch.float64) if "class_weights" in config else None
    class_options = {"weight": class_weights, "ignore_index": get_option("ignore_label", -100)}

    def build_convolution(name):
        options = {
            "stride": get_option("stride", 1),
            "padding": get_option("pad", 0),
            "dilation": get_option("dilation", 1),
        }
        module_class = getattr(nn, f"{name}{spatial_rank}d")
        return module_class(
            channel_count,
            config["num_output"],
            config["kernel_size"],
            groups=get_option("group", 1),
            bias=bias,
            **options,
        )

    def build_linear():
        if get_option("flatten", True):
            return Linear(math.prod(shape[1:]), config["num_output"], bias)
        return ChannelsLastAdapter(nn.Linear(channel_count, config["num_output"], bias))

    def build_layer_norm():
        if get_option("over") == "channels":
            return ChannelsLastAdapter(nn.LayerNorm(channel_count, eps, affine, bias))
        return nn.LayerNorm(shape[1:], eps, affine, bias)

    def build_pooling():
        name = "Max" if get_option("pool", "max") == "max" else "Avg"
        if get_option("lengths"):
            pool = getattr(nn, f"Adaptive{name}Pool1d")(1)

            def pool_valid_positions(x, lengths):
                return torch.stack([pool(sample[:, : int(n)]) for sample, n in zip(x, lengths.tolist(), strict=True)])

            return FunctionModule(pool_valid_positions)
        if get_option("global_pooling"):
            return getattr(nn, f"Adaptive{name}Pool{spatial_rank}d")(1)
        return getattr(nn, f"{name}Pool{spatial_rank}d")(
            config["kernel_size"],
            get_option("stride"),
            get_option("pad", 0),
            ceil_mode=get_option("round_mode") == "ceil",
        )

    def build_batch_norm():
        module = getattr(nn, f"BatchNorm{max(spatial_rank, 1)}d")(
            channel_count, eps, get_option("momentum", 0.1), affine
        )
        return module.train(not get_option("frozen"))

    def compute_contrastive_loss(a, b, y):
        distance = (a - b).flatten(1).norm(dim=1)
        return ((y * distance**2 + (1 - y) * F.relu(get_option("margin", 1) - distance) ** 2) / 2).mean()

    def compute_hinge_loss(x, y):
        signs = 2 * F.one_hot(y.long(), channel_count) - 1
        return (F.relu(1 - signs * x) ** (2 if get_option("squared") else 1)).sum(1).mean()

    def compute_huber_loss(x, y):
        return F.huber_loss(x, y, reduction="sum", delta=get_option("delta", 1.0)) / (
            len(x) if get_option("reduction") else x.numel()
        )

    def compute_pinball_loss(x, y):
        levels = x.new_tensor(get_option("quantiles", [0.5]))
        errors = y.unsqueeze(-1) - x.reshape(*y.shape, -1)
        return (levels * errors).maximum((levels - 1) * errors).mean()

    def compute_accuracy(x, y):
        is_correct = (x.topk(get_option("top_k", 1), dim=1).indices == y.unsqueeze(1)).any(dim=1)
        return is_correct[y != class_options["ignore_index"]].double().mean()

    def resize_input(x, reference=None):
        mode = get_option("mode") or ("linear", "bilinear")[spatial_rank - 1]
        size = get_option("size") if reference is None else reference.shape[2:]
        return F.interpolate(x, size, get_option("scale"), mode, get_option("coordinates") == "align_corners" or None)

    def unpool_input(x, pooled):
        argmax = F.max_pool2d(pooled, config["kernel_size"], ceil_mode=True, return_indices=True)[1]
        return F.max_unpool2d(x, argmax, config["kernel_size"], output_size=pooled.shape)

    def pad_input(x):
        padding = [config["before"][1], config["after"], config["before"][0], config["after"]]
        return F.pad(x, padding, "reflect" if get_option("reflect") else "constant", get_option("value"))

    def crop_input(x, reference):
        top, left = config["offset"]
        return x[..., top : top + reference.shape[2], left : left + reference.shape[3]]

    def slice_input(x):
        return x[(slice(None),) * (get_option("axis", 1) % x.dim()) + (slice(get_option("start"), get_option("stop")),)]

    return {
        "Linear": build_linear,
        "PositionEmbedding": lambda: (
            RobertaPositionEmbedding(config["padding_index"], shape[2], channel_count)
            if "padding_index" in config
            else PositionEmbedding(get_option("max_length", shape[2]), channel_count)
        ),
        "SegmentEmbedding": lambda: SegmentEmbedding(channel_count),
        "TokenPooling": lambda: FunctionModule(lambda x, lengths: pool_weighted_tokens(config["skip"], x, lengths)),
        "RMSNorm": lambda: ChannelsLastAdapter(nn.RMSNorm(channel_count, get_option("eps", 1e-6))),
        "Permute": lambda: FunctionModule(lambda x: x.permute(config["order"])),
        "Attention": lambda: (GroupedAttention if "num_kv_heads" in config else Attention)(config, channel_count),
        "Transformer": lambda: (
            nn.Sequential(OrderedDict(blocks=nn.Sequential(GatedBlock(config, channel_count))))
            if get_option("gated")
            else Transformer(config, channel_count)
        ),
        **dict.fromkeys(("RNN", "GRU", "LSTM"), lambda: Recurrent(config, channel_count)),
        "Convolution": lambda: build_convolution("Conv"),
        "Deconvolution": lambda: build_convolution("ConvTranspose"),
        "Embedding": lambda: Embedding(config["num_embeddings"], config["num_output"]),
        "Pooling": build_pooling,
        "Upsample": lambda: nn.Upsample(scale_factor=config["scale"]),
        "BatchNorm": build_batch_norm,
        "LayerNorm": build_layer_norm,
        "GroupNorm": lambda: nn.GroupNorm(config["group"], channel_count, eps, affine),
        "LRN": lambda: nn.LocalResponseNorm(
            get_option("size", 5), get_option("alpha", 1e-4), get_option("beta", 0.75), get_option("k", 1)
        ),
        "ReLU": lambda: nn.LeakyReLU(config["negative_slope"]) if get_option("negative_slope") else nn.ReLU(),
        "PReLU": lambda: nn.PReLU(1 if get_option("channel_shared") else channel_count),
        "Scale": lambda: Scale(shape[1 : 1 + get_option("num_axes", 1)], get_option("weight", True), bias),
        "Power": lambda: FunctionModule(
            lambda x: (get_option("scale", 1) * x + get_option("shift", 0)) ** get_option("power", 1)
        ),
        "Clip": lambda: nn.Hardtanh(config["min"], config["max"]),
        "Abs": lambda: FunctionModule(torch.abs),
        "Exp": lambda: FunctionModule(torch.exp),
        "Log": lambda: FunctionModule(torch.log),
        "Hinge": lambda: FunctionModule(compute_hinge_loss),
        "ELU": lambda: nn.ELU(get_option("alpha", 1.0)),
        "GELU": lambda: nn.GELU("tanh" if get_option("approximate") else "none"),
        "Bins": lambda: Bins(channel_count, config["num_bins"], config["num_output"]),
        "Erf": lambda: FunctionModule(torch.erf),
        "Resize": lambda: FunctionModule(resize_input),
        "Unpool": lambda: FunctionModule(unpool_input),
        "Pad": lambda: FunctionModule(pad_input),
        "Crop": lambda: FunctionModule(crop_input),
        "Reduce": lambda: FunctionModule(lambda x: x.mean(config["axes"], config["keep"])),
        "ArgMax": lambda: FunctionModule(
            lambda x: x.topk(config["top_k"], config["axis"]).indices.double().requires_grad_()
        ),
        "ChannelShuffle": lambda: nn.ChannelShuffle(config["group"]),
        "ClassToken": lambda: ClassToken(channel_count),
        "Normalize": lambda: FunctionModule(F.normalize),
        "GridEmbedding": lambda: GridEmbedding(*config["size"], channel_count),
        "SamePad": lambda: FunctionModule(lambda x: apply_same_padding(x, config["kernel_size"], config["stride"])),
        "HardSigmoid": lambda: FunctionModule(lambda x: F.relu6(x + 3) / 6),  # nn.Hardsigmoid's gradient is float32
        "HardSwish": nn.Hardswish,
        "SiLU": nn.SiLU,
        "Sigmoid": nn.Sigmoid,
        "TanH": nn.Tanh,
        "Softplus": nn.Softplus,
        "Softmax": lambda: nn.Softmax(get_option("axis", 1)),
        "LogSoftmax": lambda: nn.LogSoftmax(1),
        "Dropout": lambda: nn.Dropout(get_option("ratio", 0.5)),
        "Add": lambda: FunctionModule(lambda *xs: reduce(torch.add, xs)),
        "Multiply": lambda: FunctionModule(lambda *xs: reduce(torch.mul, xs)),
        "Maximum": lambda: FunctionModule(lambda *xs: reduce(torch.maximum, xs)),
        "Concat": lambda: FunctionModule(lambda *xs: torch.cat(xs, get_option("axis", 1))),
        "Slice": lambda: FunctionModule(slice_input),
        "Reshape": lambda: FunctionModule(lambda x: x.reshape(len(x), *config["shape"])),
        "Flatten": nn.Flatten,
        "Sequential": lambda: build_torch_sequential(config["layers"] * get_option("repeat", 1), shape),
        "Net": lambda: build_torch_sequential(config["layers"], shape),
        "Residual": lambda: Residual(
            build_torch_sequential(config["layers"], shape), build_torch_sequential(get_option("shortcut", []), shape)
        ),
        "SoftmaxCrossEntropy": lambda: FunctionModule(
            lambda x, y: F.cross_entropy(x, y.long(), label_smoothing=get_option("label_smoothing", 0), **class_options)
        ),
        "NegativeLogLikelihood": lambda: FunctionModule(lambda x, y: F.nll_loss(x, y.long(), **class_options)),
        "SigmoidCrossEntropy": nn.BCEWithLogitsLoss,
        "MeanSquaredError": nn.MSELoss,
        "MeanAbsoluteError": nn.L1Loss,
        "Huber": lambda: FunctionModule(compute_huber_loss),
        "Poisson": nn.PoissonNLLLoss,
        "Quantile": lambda: FunctionModule(compute_pinball_loss),
        "Contrastive": lambda: FunctionModule(compute_contrastive_loss),
        "Accuracy": lambda: FunctionModule(compute_accuracy),
        "BinaryAccuracy": lambda: FunctionModule(lambda x, y: ((x > 0) == (y > 0.5)).double().mean()),
    }[config["type"]]()
