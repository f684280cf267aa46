"""[softmax], a classifier's head, and YOLO9000's WordTree, a hierarchy of classes that it and [region] can use.

p = exp(x / temperature) / sum(exp(x / temperature))
delta = target - p
"""

from collections import defaultdict
from collections.abc import Callable, Mapping
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..base.types import Size
from ..formats.cfg import Tree
from ..sections import heads as specs
from ..sections.spec import Node
from .layer import Layer


class Softmax(Layer[specs.Softmax]):
    """A classifier's head. It offers the same decoding methods as the heads that predict boxes."""

    def __init__(self, node: Node[specs.Softmax], values: Mapping[str, Tensor]) -> None:
        super().__init__(node, values)
        self.tree = WordTree(self.spec.tree) if self.spec.tree else None

    def forward(self, x: Tensor) -> Tensor:
        """The softmax runs over all of a picture's values, and not only over channels (forward_softmax_layer)."""
        logits = x.flatten(1) if self.spec.temperature == 1 else x.flatten(1) / self.spec.temperature
        if self.tree:
            return self.tree.softmax(logits).reshape(x.shape)
        return logits.unflatten(1, (self.spec.groups, -1)).softmax(2).reshape(x.shape)

    def probabilities(self, x: Tensor) -> Tensor:
        """The (N, classes) probabilities. With a tree, each is the product along the class's path to the root."""
        conditional = self(x).flatten(1)
        return self.tree.path_products(conditional) if self.tree else conditional

    def decode(self, x: Tensor, size: Size) -> tuple[Tensor]:
        return (self.probabilities(x.float()),)

    decode_as_c = decode

    def adversarial_delta(self, x: Tensor, size: Size, seen: int) -> Tensor:
        """The delta of a picture with no label, which lowers every probability."""
        return -self(x)

    def delta(self, x: Tensor, targets: Tensor, smoothing: float, cost_scale: float | None) -> tuple[Tensor, Tensor]:
        """The delta, which is the negative gradient for `x`, and the cost. Both are sums over the pictures.

        `targets` is (N, classes), and each row adds up to 1. `smoothing` is the share of a target that is spread over
        the other classes. `cost_scale` is the scale of a [cost] after this layer, if there is one.
        """
        p = self(x.float()).flatten(1)
        if self.tree:  # only the groups on the path to the label learn
            targets = self.tree.with_ancestors(targets)
            error = targets - self.tree.group_totals(targets) * p
        else:
            targets = targets * (1 - smoothing) + (1 - targets) * smoothing / max(p.shape[1] - 1, 1)
            error = targets - p
        # C counts -log p in full for every class with any target, however small (softmax_x_ent_cpu).
        cross_entropy = -p.clamp(min=torch.finfo(p.dtype).tiny).log().where(targets > 0, 0).sum()
        own_weight = 0 if self.spec.noloss else 1
        if cost_scale is None:
            return (own_weight * error).view(x.shape), own_weight * cross_entropy
        # The [cost] adds the same delta again, and C reports the mean of the two costs.
        cost = (own_weight * cross_entropy + error.square().sum()) / 2
        return ((own_weight + cost_scale) * error).view(x.shape), cost


class WordTree(nn.Module):
    """A hierarchy of classes, such as animal > dog > terrier. Every method takes and returns (..., classes).

    The network predicts each class's probability given its parent, with one softmax for each group of siblings. A
    class's own probability is the product along its path to the root:

        P(terrier) = P(terrier | dog) * P(dog | animal) * P(animal)

    A tree has thousands of classes, so the work is done with a few gathers through tables of indices, and with no loop
    over the classes. The tables are buffers, so that they follow the network to its device.

    The tables are padded with the index `len(tree)`, and the values get one more entry for that index to point at.
    """

    from_groups: Tensor  # puts values that are ordered by group back in the order of the classes
    paths: Tensor  # (classes, depth): each class followed by its ancestors
    level0: Tensor  # the roots. level1 holds their children, parents1 the place of each one's parent in level0, etc.
    from_levels: Tensor  # puts values that are ordered by level back in the order of the classes
    is_root: Tensor

    def __init__(self, tree: Tree) -> None:
        super().__init__()
        no_class = len(tree)
        depth = max(map(len, tree.paths))
        # Groups are padded to a power of two, so that all those of one width go through one call.
        by_width: dict[int, list[int]] = defaultdict(list)
        for group in tree.groups:
            width = 1 << (len(group) - 1).bit_length()
            by_width[width] += group + [no_class] * (width - len(group))
        self._counts = {width: len(members) // width for width, members in by_width.items()}
        self._depth = depth
        in_group_order = [member for members in by_width.values() for member in members]
        levels = [[index for index, path in enumerate(tree.paths) if len(path) == level + 1] for level in range(depth)]

        tables = {f"members{width}": torch.tensor(members) for width, members in by_width.items()}
        tables["from_groups"] = torch.tensor(in_group_order).argsort()[: len(tree)]
        tables["paths"] = torch.tensor([[*path, *[no_class] * (depth - len(path))] for path in tree.paths])
        tables["is_root"] = torch.tensor(tree.parents) < 0
        tables["from_levels"] = torch.tensor([index for level in levels for index in level]).argsort()
        for number, (above, level) in enumerate(pairwise([[-1], *levels])):
            places = {index: place for place, index in enumerate(above)}
            tables[f"level{number}"] = torch.tensor(level)
            tables[f"parents{number}"] = torch.tensor([places[tree.parents[index]] for index in level])
        for name, table in tables.items():
            self.register_buffer(name, table, persistent=False)

    def softmax(self, logits: Tensor) -> Tensor:
        """A softmax within each group of siblings, which gives each class's probability given its parent."""
        return self._per_group(logits, lambda groups: groups.softmax(1), padding=-1e30)

    def path_products(self, values: Tensor) -> Tensor:
        """Multiply each class's value by those of its ancestors, one level of the tree at a time."""
        rows = _class_rows(values)
        levels = [rows.index_select(0, self.level0)]
        for number in range(1, self._depth):
            own = getattr(self, f"level{number}")
            parents = getattr(self, f"parents{number}")
            levels.append(rows.index_select(0, own) * levels[-1].index_select(0, parents))
        return torch.cat(levels).index_select(0, self.from_levels).t().reshape(values.shape)

    def is_on_best_path(self, probabilities: Tensor) -> Tensor:
        """1 for the classes met by always taking the likeliest child, and 0 for the others."""
        is_best = self._per_group(
            probabilities, lambda groups: (groups == groups.amax(1, keepdim=True)).float(), padding=-1.0
        )
        return self.path_products(is_best)

    def with_ancestors(self, targets: Tensor) -> Tensor:
        """Add each class's target to all of its ancestors, so that a terrier also counts as a dog."""
        summed = targets.new_zeros(*targets.shape[:-1], len(self.paths) + 1)
        for level in self.paths.T:
            summed.index_add_(-1, level, targets)
        return summed[..., :-1]

    def group_totals(self, targets: Tensor) -> Tensor:
        """For each class, the sum over it and its siblings."""
        return self._per_group(targets, lambda groups: groups.sum(1, keepdim=True).expand_as(groups), padding=0.0)

    def _per_group(self, values: Tensor, function: Callable[[Tensor], Tensor], padding: float) -> Tensor:
        """Apply `function` to the groups of siblings, as (groups, members, boxes) filled up with `padding`."""
        rows = F.pad(_class_rows(values), (0, 0, 0, 1), value=padding)
        done = []
        for width, count in self._counts.items():
            groups = rows.index_select(0, getattr(self, f"members{width}")).unflatten(0, (count, width))
            done.append(function(groups).flatten(0, 1))
        return torch.cat(done).index_select(0, self.from_groups).t().reshape(values.shape)


def _class_rows(values: Tensor) -> Tensor:
    """Rearrange (..., classes) as (classes, boxes), since gathering whole rows is several times faster."""
    return values.flatten(0, -2).t().contiguous()
