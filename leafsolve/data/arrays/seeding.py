"""Makes user code that draws from the global random generators a pure function of a seed."""

import hashlib
import random
import struct
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np

_lock = threading.RLock()  # the generators are shared by all threads


@contextmanager
def preserve_global_generators() -> Iterator[None]:
    """Restore the global generators of `random`, NumPy and PyTorch, if it is imported, at the end of the block."""
    with _lock, ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        if torch := sys.modules.get("torch"):
            stack.callback(torch.set_rng_state, torch.get_rng_state())
        yield


def seed_global_generators(seed: int) -> None:
    """Seed the global generators of `random`, NumPy and PyTorch's CPU backend from the 64-bit `seed`."""
    # All three are Mersenne Twisters, so equal seeds would correlate their outputs.
    digest = hashlib.blake2b(struct.pack("<Q", seed), digest_size=12).digest()
    python_seed, numpy_seed, torch_seed = struct.unpack("<3I", digest)
    random.seed(python_seed)
    np.random.seed(numpy_seed)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(torch_seed)
