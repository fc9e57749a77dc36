"""Lets torch.compile reach the autograd.Functions that torch.func needs, and the precision.

This is imported only while it traces, since the compiler takes a second to load.
"""

import torch

from softfuse._frameworks.torch import modes, transformable

apply = torch.compiler.allow_in_graph(transformable.apply)
# A compiled function has its own guard on this.
allows_tf32 = torch.compiler.assume_constant_result(modes.allows_tf32)
