"""Self-adversarial training, from YOLOv4: a mini-batch is first changed so as to hide its objects from the network.

The network then trains on the changed pictures with their true labels.
"""

import torch
from torch import Tensor

from ..network.network import Network, head_layers
from ..ops.layout import safely_laid_out


def attacked(network: Network, x: Tensor, rate: float) -> Tensor:
    """Move the input `x`, (N, C, H, W) in [0, 1], one step toward showing no objects (train_network_datum_gpu).

    This is gradient descent on the pixels in place of the weights. It takes one pass with no labels, in which batch
    norm uses its running statistics. A delta is the negative of a gradient, so it is added.
    """
    x = x.detach().requires_grad_()
    size = (x.shape[3], x.shape[2])
    try:
        outputs = network.eval()(x)
    finally:
        network.train()
    with torch.no_grad():
        pairs = zip(head_layers(network), outputs, strict=True)
        deltas = [safely_laid_out(head.adversarial_delta(output, size, network.seen)) for head, output in pairs]
    [delta] = torch.autograd.grad(outputs, x, deltas)
    return (x.detach() + rate * delta.nan_to_num(0, 0, 0)).clamp(0, 1)
