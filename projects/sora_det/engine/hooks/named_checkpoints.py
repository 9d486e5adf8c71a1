"""The files that `save_best` and `max_keep_ckpts` ask for, under the names that mmengine gives them."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from sora_det.common.errors import UserError
from sora_det.common.files import write_file
from sora_det.engine.metric import FITNESS

# MMDetection's names for our scores.
_ALIASES = {"auto": FITNESS, "mAP": "AP", "bbox_mAP": "AP", "bbox_mAP_50": "AP50", "bbox_mAP_75": "AP75"}


class NamedCheckpoints:
    """Writes `best_KEY_epoch_N.pth` for each key of `save_best`, and keeps the last few `epoch_N.pth`.

    Args:
        save_best: scores by name. The first also chooses `best.safetensors`; by default the fitness does.
        rule: "greater" or "less", for all or for each. By default less for a loss or an error, else greater.
        keep: how many `epoch_N.pth` stay: all if it is below 1, and none are written if it is None.

    Attributes:
        merits: by key, the best score so far, with the sign that makes greater better.
    """

    def __init__(self, save_best: str | Sequence[str] | None, rule: str | Sequence[str] | None, keep: int | None):
        self.keys = [save_best] if isinstance(save_best, str) else list(save_best or ())
        rules = [rule] * len(self.keys) if isinstance(rule, str | None) else rule
        if len(rules) != len(self.keys) or not set(rules) <= {"greater", "less", None}:
            raise ValueError(f"rule is {rule!r}; give greater or less, once or for each key of save_best")
        self._signs = {
            key: -1 if each == "less" or (each is None and re.search("loss|RMSE", key)) else 1
            for key, each in zip(self.keys, rules, strict=True)
        }
        self.keep = keep
        self.merits: dict[str, float] = {}

    def merit(self, row: Mapping[str, float], key: str | None = None) -> float:
        """A row's score under `key`, by default the one that chooses `best`. Without a score it is -inf."""
        key = key or next(iter(self.keys), FITNESS)
        value = row.get(_column(key, row), math.nan)
        return -math.inf if math.isnan(value) else self._signs.get(key, 1) * value

    def check(self, row: Mapping[str, float]) -> None:
        """Which scores a metric has is known only once it has run."""
        for key in self.keys:
            if FITNESS in row and _column(key, row) not in row:
                raise UserError(f"save_best: there is no score {key!r}. Choose from {', '.join(row)}, and resume.")

    def write_best(self, folder: Path, row: Mapping[str, float], content: Callable[[], bytes]) -> None:
        for key in self.keys:
            if (merit := self.merit(row, key)) > self.merits.get(key, -math.inf):
                self.merits[key], start = merit, f"best_{FITNESS if key == 'auto' else key.replace('/', '_')}_epoch_"
                write_file(path := folder / f"{start}{row['epoch']}.pth", content())
                for earlier in set(_numbered(folder, start).values()) - {path}:
                    earlier.unlink()

    def write_epoch(self, folder: Path, epoch: int, content: bytes) -> None:
        if self.keep is None:
            return
        write_file(folder / f"epoch_{epoch}.pth", content)
        files = _numbered(folder, "epoch_")
        for number in sorted(each for each in files if each <= epoch)[: -self.keep] if self.keep > 0 else ():
            files[number].unlink()


def _column(key: str, row: Mapping[str, float]) -> str:
    name = key.rpartition("/")[2]
    return name if name in row else _ALIASES.get(name, name)


def _numbered(folder: Path, start: str) -> dict[int, Path]:
    matches = ((re.fullmatch(rf"{re.escape(start)}(\d+)\.pth", path.name), path) for path in folder.iterdir())
    return {int(match[1]): path for match, path in matches if match}
