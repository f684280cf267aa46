"""The length of a run that goes by the clock or by its score, and when it is scored."""

import math
import time
from collections import deque
from dataclasses import replace
from statistics import median
from typing import Any

from ..sections.net import NetOptions
from .options import TrainingOptions
from .recipe import scaled_schedule

_SCORINGS = 10  # in a run of known length, which is enough for a curve
_MOST_TIME_SCORING = 0.08  # as a share of the run's
_FEWEST_UPDATES_BETWEEN_SCORES = 20
_SECONDS_TO_FINISH = 5  # for the last checkpoints, the chart and the report
_SCORINGS_TO_LEVEL_OFF = 5
_HOUR = 60  # minutes


class Pace:
    """Fits the schedule again after each update, since a machine's speed is not known beforehand and does not stay.

    The learning rate thus always ends at its lowest. `options.pace` has whichever of these keys apply, and is stored
    with the training state, so that a resumed run keeps its plan:

        spent        the seconds that the run has taken so far
        done         the updates that it has done
        length       its number of updates, as last fitted
        most         the greatest length, for a run that ends once its score has levelled off, or after an hour
        last_scores  how many scorings' time it needs after its last update
    """

    def __init__(self, options: TrainingOptions, net: NetOptions) -> None:
        self.state: dict[str, Any] = {"spent": 0, "length": net.max_batches, "last_scores": 1, **(options.pace or {})}
        # A run that was stopped just after its last update does one more, and so comes to its proper end.
        self.state["length"] = max(self.state["length"], self.state.get("done", 0) + 1)
        if options.minutes:
            self.state.pop("most", None)
        minutes = options.minutes or (_HOUR if "most" in self.state else math.inf)
        self._net = net
        self._started = options.started - self.state["spent"]
        self._deadline = self._started + 60 * minutes
        self._update_seconds: deque[float] = deque(maxlen=50)
        self._scoring_seconds = 0.0

    @property
    def net(self) -> NetOptions:
        """The schedule, for the present length."""
        length = self.state["length"]
        return replace(self._net, **scaled_schedule(self._net, length), max_batches=length)

    def after_update(self, iteration: int, seconds: float) -> None:
        self._update_seconds.append(seconds)
        now = time.monotonic()
        self.state |= {"spent": now - self._started, "done": iteration}
        if math.isfinite(self._deadline):
            left = self._deadline - now - _SECONDS_TO_FINISH - self.state["last_scores"] * self._scoring_seconds
            updates = int(left * (1 - _MOST_TIME_SCORING) / median(self._update_seconds))
            self.state["length"] = min(iteration + max(updates, 0), self.state.get("most", math.inf))

    def after_scoring(self, iteration: int, seconds: float, scorings_since_best: int) -> None:
        """A run that has levelled off does not stop at once. A falling rate gives the last of its score."""
        self._scoring_seconds = seconds
        if "most" in self.state and scorings_since_best >= _SCORINGS_TO_LEVEL_OFF:
            self.state["most"] = min(self.state["most"], math.ceil(1.25 * iteration))

    def is_scoring_due(self, iteration: int, last_scored: int) -> bool:
        length = self.state["length"]
        gap = max(length / _SCORINGS, _FEWEST_UPDATES_BETWEEN_SCORES)
        if "most" in self.state:  # ever rarer, so that five scorings span nearly half of the run so far
            gap = min(gap, max(iteration / 8, 100))
        if math.isfinite(self._deadline):
            gap = max(gap, self._scoring_seconds / _MOST_TIME_SCORING / median(self._update_seconds))
        return iteration >= length or last_scored + gap <= iteration <= length - gap / 2
