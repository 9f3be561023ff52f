"""The hub checkpoint that a model was imported from, whose names an exported adapter must use."""

from leafsolve.config import Options


class HubTensor(Options):
    """The tensors of a checkpoint that make up one weight."""

    names: list[str]  # several are equal row ranges of the weight
    shape: list[int]  # of each, as it is stored
    is_transposed: bool = False


class HubOrigin(Options):
    model: str  # a name on the hub, or an absolute directory
    revision: str | None = None
    architecture: str | None = None  # the class in transformers
    tensors: dict[str, HubTensor]  # by the name of each weight that has at least two axes
