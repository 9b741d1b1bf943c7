"""torch's operations on lists of tensors, each of which is one kernel on a GPU. Their names are private."""

from __future__ import annotations

import torch
from torch import Tensor

add = torch._foreach_add
add_ = torch._foreach_add_
addcmul_ = torch._foreach_addcmul_
div = torch._foreach_div
div_ = torch._foreach_div_
lerp_ = torch._foreach_lerp_
mul_ = torch._foreach_mul_
sqrt_ = torch._foreach_sqrt_
sub_ = torch._foreach_sub_


def norms(tensors: list[Tensor]) -> Tensor:
    """Give the Euclidean norm of each tensor, in one vector."""
    return torch.stack(torch._foreach_norm(tensors))
