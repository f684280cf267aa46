"""What a run tells of each update."""

from dataclasses import dataclass

LOSS_PARTS = ("box_loss", "objectness_loss", "class_loss")


@dataclass(frozen=True)
class Update:
    """One iteration of training.

    `rate` is the learning rate and `seen` counts the pictures trained on so far. `score` is the mAP, or a classifier's
    top-k accuracy, if it was measured at this iteration. A detector's `loss` is the sum of the three that follow
    `score`, and with a score it has the `ap` of each class.
    """

    iteration: int
    max_batches: int
    loss: float
    average_loss: float
    rate: float
    seconds: float
    seen: int
    score: float | None
    box_loss: float | None = None
    objectness_loss: float | None = None
    class_loss: float | None = None
    ap: tuple[float, ...] | None = None
