"""The only importer of pyopencl: devices, buffers, and the replay of plans."""

import os

# pyopencl's own caches fail when they are damaged or cannot be written. `program_cache` replaces them.
os.environ.setdefault("PYOPENCL_NO_CACHE", "1")
