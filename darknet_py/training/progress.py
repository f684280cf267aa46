"""What a run tells of each update."""

from dataclasses import dataclass

LOSS_PARTS = ("box_loss", "objectness_loss", "class_loss")
MOST_AVERAGED = 20


def updates_to_average(done: int) -> int:
    """How many updates a printed or charted loss is the mean of, once so many are done.

    C's running average is no use for this. The first loss may be a thousand times the later ones, and while that fades
    from the average, a flat run seems to improve.
    """
    return min(max(done // 10, 1), MOST_AVERAGED)


@dataclass(frozen=True)
class Update:
    """One iteration of training.

    `average_loss` is C's running average, which lags. `rate` is the learning rate and `seen` counts the pictures
    trained on so far. `score` is the mAP, or a classifier's top-k accuracy, if it was measured at this iteration.
    A detector's `loss` is the sum of the three that follow `score`. With a score it has the `ap` of each class, which
    is NaN for one that has no validation label.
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
