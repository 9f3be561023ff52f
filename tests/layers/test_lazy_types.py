import subprocess
import sys

SCRIPT = """
import sys
from leafsolve.layers import Layer
Layer.from_config("ReLU")
assert "leafsolve.interop.pretrained" not in sys.modules
layer = Layer.from_config({"type": "pretrained", "model": "model"})
from leafsolve.layers import Pretrained
assert type(layer) is Pretrained
"""


def test_pretrained_is_imported_on_first_use():
    subprocess.run([sys.executable, "-c", SCRIPT], check=True, timeout=60)
