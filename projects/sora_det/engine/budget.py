"""Spending a number of minutes: when an epoch ends, how far the run has come, and whether there is time to validate."""

from __future__ import annotations

import math
from time import monotonic

import torch
from mmengine.dist import broadcast

from sora_det.common.errors import UserError

MIN_EPOCHS = 10
MAX_EPOCH_SECONDS = 600
VALIDATION_SHARE = 0.05
"""Of the time spent so far, the most that goes to validations before the last."""
MAX_RESERVE = 0.25
"""Of the whole time, the most that training gives up for the last validation and the files."""

_FILES_SECONDS = 8
_DETECTION_COST = 0.3  # of a pixel, beside training on it


class Stopwatch:
    """The seconds of a run, over all its resumes. Every process gets the first one's reading, so all decide alike."""

    def __init__(self) -> None:
        self.started = monotonic()

    def read(self) -> float:
        seconds = torch.tensor(monotonic() - self.started, dtype=torch.float64)
        broadcast(seconds)
        return seconds.item()


class Budget:
    """Cuts `minutes` into epochs of equal time, whatever the size of the data, and keeps time back for the end.

    Attributes:
        progress: from 0 to 1 over the time for training.
        reserved: seconds that the caller needs after the run.
    """

    def __init__(self, minutes: float) -> None:
        if isinstance(minutes, bool) or not isinstance(minutes, int | float) or not 0 < minutes < math.inf:
            raise UserError(f"minutes is {minutes!r}. Give a number above 0.")
        self.seconds = 60 * minutes
        self.epochs = max(MIN_EPOCHS, math.ceil(self.seconds / MAX_EPOCH_SECONDS))
        self.progress = self.reserved = 0.0
        self.validation_pixels = 0
        self._validations: list[float] = []
        self._fastest = math.inf  # seconds per pixel of training; the first iterations are much slower
        self._last: tuple[float, int] | None = None
        self._began, self._took, self._epochs_left = 0.0, 0.0, 1

    def spent(self, now: float) -> bool:
        """Whether the time for training is over."""
        return now >= self._end

    def epochs_left(self, now: float) -> int:
        """How many epochs of the usual length the rest has room for."""
        return math.ceil((1 - now / self.seconds) * self.epochs)

    def forecast(self, now: float, done: int) -> tuple[int, int]:
        """About how many iterations follow this one in the epoch and in the run, after `done` in this epoch."""
        pace = done / (now - self._began) if now > self._began else 0
        in_epoch = max(1, round(pace * (self._began + self._epoch_seconds - now)))
        return in_epoch, max(in_epoch, round(pace * (self._end - now)))

    def start_epoch(self, now: float, epochs_left: int) -> float:
        """Return about how many seconds it will take."""
        self._began, self._epochs_left, self._last = now, epochs_left, None
        return self._epoch_seconds

    def start_iteration(self, now: float, pixels: int) -> bool:
        """Whether this iteration, over so many pixels, is its epoch's last."""
        if self._last is not None:
            self._took = now - self._last[0]
            self._fastest = min(self._fastest, self._took / self._last[1])
        self._last = now, pixels
        self.progress = max(self.progress, min(now / self._end, 1))
        return now + self._took >= self._began + self._epoch_seconds

    def can_validate(self, now: float) -> bool:
        return sum(self._validations) + self._validation_seconds <= VALIDATION_SHARE * now

    def validated(self, seconds: float) -> None:
        self._validations.append(seconds)

    @property
    def _end(self) -> float:
        return self.seconds - self.reserved - min(self._validation_seconds + _FILES_SECONDS, MAX_RESERVE * self.seconds)

    @property
    def _epoch_seconds(self) -> float:
        return (self._end - self._began) / self._epochs_left

    @property
    def _validation_seconds(self) -> float:
        if self._validations:
            return self._validations[-1]
        return _DETECTION_COST * self.validation_pixels * self._fastest if self._fastest < math.inf else 0
