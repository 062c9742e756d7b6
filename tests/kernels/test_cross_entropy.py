"""The chunked cross-entropy against torch's."""

import torch
import torch.nn.functional as F

from colossal_lite.kernels import cross_entropy
from tests.ranks import relative_error


def test_the_fused_loss_in_fp16_with_large_activations():
    head, hidden, targets = torch.nn.Linear(8, 5), torch.full((400, 8), 9.0), torch.zeros(400, dtype=torch.long)
    head.weight.data.zero_()
    (expected,) = torch.autograd.grad(F.cross_entropy(head(hidden), targets, reduction="sum"), head.weight)
    with torch.autocast("cpu", torch.float16):
        loss = cross_entropy.head_cross_entropy(head, hidden, targets, cross_entropy.Logits(5))
    assert relative_error(torch.autograd.grad(loss, head.weight)[0], expected) < 0.01
