"""Lets torch.compile reach the autograd.Functions that torch.func needs.

This is imported only while it traces, since the compiler takes a second to load.
"""

import torch

from softfuse._frameworks.torch import transformable

apply = torch.compiler.allow_in_graph(transformable.apply)
