"""Solvers and learning rate policies. Defining a subclass of `ISolver` or `Policy` registers it as a `type`."""

from leafsolve.solvers.adam import Adam, AdaMax, AdamW, AMSGrad, Lion, NAdam, RAdam
from leafsolve.solvers.adaptive import AdaDelta, AdaGrad, RMSProp
from leafsolve.solvers.base import ISolver
from leafsolve.solvers.layerwise import LAMB, LARS
from leafsolve.solvers.lbfgs import LBFGS
from leafsolve.solvers.matrices import SOAP, Adafactor, Muon
from leafsolve.solvers.mixed import Mixed
from leafsolve.solvers.momentum import SGD, Momentum, Nesterov
from leafsolve.solvers.parameter_free import Prodigy, ScheduleFree
from leafsolve.solvers.schedules import Policy
from leafsolve.solvers.sgd import OwnDecay, SGDSolver, TensorSolver
from leafsolve.solvers.tensor_update import TensorUpdate
from leafsolve.solvers.update import Update, average
from leafsolve.solvers.wrappers import SAM, Cautious, Lookahead, Wrapper

__all__ = [
    "LAMB", "LARS", "LBFGS", "SAM", "SGD", "SOAP", "AMSGrad", "AdaDelta", "AdaGrad", "AdaMax", "Adafactor", "Adam",
    "AdamW", "Cautious", "ISolver", "Lion", "Lookahead", "Mixed", "Momentum", "Muon", "NAdam", "Nesterov", "OwnDecay",
    "Policy", "Prodigy", "RAdam", "RMSProp", "SGDSolver", "ScheduleFree", "TensorSolver", "TensorUpdate", "Update",
    "Wrapper", "average",
]  # fmt: skip
