"""The scale rule: show objects to the network at the sizes at which it was trained. docs/tiling.md gives the cases."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from sora_det.geometry.detections import SourceScale
from sora_det.geometry.resize import MAX_FRAME, Shape, has_camera_aspect
from sora_det.inference.tiling.grid import Window, plan_windows, windows_at, with_overview
from sora_det.inference.tiling.windows import WindowReader
from sora_det.inference.trial import Inferred
from sora_det.media.reader import PixelReader
from sora_det.weights.spec import Preprocessing, Scale

MAX_ENLARGEMENT = 2.0
"""Beyond the weights' own. More adds no detail, and time grows with its square."""
MAX_PHOTO_SHRINKING = 3
"""Beyond that of a frame. After a take-off from a cliff or a roof, the recorded height can be near 0."""
FRAME_SPREAD = 1.6
"""The factor by which the GSDs of camera frames lie around their median: that of the quartiles in VisDrone."""
SIZE_TOLERANCE = 1.6
"""An image whose long side is within this factor of a typical training image's is taken to be like those."""
SMALLEST_FRAME = 640

Inference = Callable[[float | None], Inferred | None]
"""`Trial.infer` for the source at hand."""


class SourceFacts(NamedTuple):
    """What is known of a source without looking at its pixels.

    Attributes:
        gsd_reason: where the GSD is from.
        from_camera: whether that is a photo's height and focal length.
    """

    shape: Shape
    gsd: float | None = None
    gsd_reason: str = "as given"
    georeferenced: bool = False
    from_camera: bool = False

    @classmethod
    def of(cls, reader: WindowReader, given_gsd: float | None = None) -> SourceFacts:
        """A reader of the caller's own needs no more than a shape."""
        georeferenced = getattr(reader, "georeference", None) is not None
        if given_gsd is not None:
            return cls(reader.shape, given_gsd, georeferenced=georeferenced)
        if isinstance(reader, PixelReader):
            return cls(reader.shape, reader.gsd, reader.gsd_reason or "", georeferenced, not georeferenced)
        reason = getattr(reader, "gsd_reason", None) or "from its reader"
        return cls(reader.shape, getattr(reader, "gsd", None), reason, georeferenced)


class Plan(NamedTuple):
    """How one source is searched."""

    scale: SourceScale
    windows: list[Window]


class _Choice(NamedTuple):
    """A zoom at the weights' own size. With `overview`, the image is also seen whole, and the two vote."""

    zoom: float
    reason: str
    overview: bool = False


@dataclass(frozen=True)
class ScaleRule:
    """Chooses each source's zoom and windows.

    Attributes:
        size: the user's long side for a frame, or None. It multiplies every zoom by its ratio to the weights' own.
        tile: "auto" for the rule, else the user's "off" or side of a tile.
        fixed_input: the only height and width that the network takes, if it is so exported.
    """

    preprocessing: Preprocessing
    size: int | None = None
    tile: str | int = "auto"
    fixed_input: Shape | None = None

    @property
    def long_side(self) -> int:
        return self.size or self.preprocessing.size

    def plan(self, source: SourceFacts, infer: Inference | None = None) -> Plan:
        """Without `infer`, a photo is seen whole and anything else at the weights' usual zoom."""
        trained = self.preprocessing.scale
        if self.tile != "auto":
            windows = plan_windows(source.shape, self.long_side, self.tile, self.size)
            reason = "seen whole, as asked" if self.tile == "off" else f"tiles of {self.tile} px, as asked"
        elif trained is None:
            windows, reason = self._without_stored_scale(source.shape)
        else:
            zoom, reason, overview = self._zoom(trained, source, infer)
            zoom *= self.long_side / self.preprocessing.size
            windows = windows_at(source.shape, zoom, self.long_side, self.fixed_input)
            if overview:
                windows = with_overview(windows, source.shape, self.long_side)
            return Plan(SourceScale(zoom, source.gsd, reason), windows)
        return Plan(SourceScale(max(window.scale for window in windows), source.gsd, reason), windows)

    def _zoom(self, trained: Scale, source: SourceFacts, infer: Inference | None) -> _Choice:
        if source.gsd is None or trained.gsd is None:
            return self._zoom_from_pixels(trained, source, infer)
        known = f"{_length(source.gsd)} per pixel ({source.gsd_reason}), for weights trained at {_length(trained.gsd)}"
        zoom, native = source.gsd / trained.gsd, max(trained.zoom, 1)
        as_frame = self.preprocessing.size / max(source.shape)
        if trained.frames and source.from_camera:
            zoom = min(max(as_frame, zoom / FRAME_SPREAD), zoom * FRAME_SPREAD)
            if zoom == as_frame:
                return _Choice(zoom, f"{known}: within their range when seen whole at {self.long_side} px")
            if zoom < (least := as_frame / MAX_PHOTO_SHRINKING):
                return _Choice(least, f"{known}; shrunk less than that, as the ground may lie below the take-off point")
        elif trained.frames:  # enlarging adds no detail, so it stops where the range of trained sizes begins
            zoom = min(zoom, max(native, zoom / FRAME_SPREAD))
        most = MAX_ENLARGEMENT * native
        if zoom <= most:
            return _Choice(zoom, known)
        if zoom <= 2 * most:
            return _Choice(most, f"{known}: so coarse that the smaller objects will be missed")
        choice = self._zoom_from_pixels(trained, source, infer)
        return choice._replace(reason=f"{known}: too coarse to show their objects, if true; instead {choice.reason}")

    def _zoom_from_pixels(self, trained: Scale, source: SourceFacts, infer: Inference | None) -> _Choice:
        as_frame = self.preprocessing.size / max(source.shape)
        whole = _Choice(as_frame, f"a frame, seen whole at {self.long_side} px as in training")
        usual = _Choice(trained.zoom, "taken to have the resolution of the training images")
        ratio = trained.zoom / as_frame  # of its long side to a typical training image's
        may_be_frame = trained.frames and not source.georeferenced and max(source.shape) <= MAX_FRAME
        if may_be_frame and (infer is None or self._is_ordinary_frame(source.shape, ratio)):
            return whole
        if infer is None or (not trained.frames and ratio <= SIZE_TOLERANCE):
            return usual
        inferred = infer(as_frame if may_be_frame and ratio > 1 and has_camera_aspect(source.shape) else None)
        if inferred is None:
            return usual._replace(reason=f"{usual.reason}, since a trial found too little to go by")
        doubt = ", and also seen whole, since that was about as likely" if inferred.doubtful else ""
        reason = f"inferred from the sizes of the objects that a trial found{doubt}"
        return _Choice(inferred.zoom, reason, inferred.doubtful)

    def _is_ordinary_frame(self, shape: Shape, ratio: float) -> bool:
        if ratio > SIZE_TOLERANCE:
            return False
        if self.size is not None:
            return True
        return has_camera_aspect(shape) and (max(shape) >= SMALLEST_FRAME or ratio >= 1 / SIZE_TOLERANCE)

    def _without_stored_scale(self, shape: Shape) -> tuple[list[Window], str]:
        """Format version 1 was trained on whole images, and tells at most how long they were.

        Halving an image is always allowed, and shrinking it by more than 3.2 never; in between, up to 2048 px stay
        whole. A larger image is searched at two scales, which vote, since neither is known to be right.
        """
        size = max(self.long_side, self.preprocessing.size)  # a smaller size asks for speed, not for tiles
        zoom = min(1, size / (self.preprocessing.source_size or 1))
        whole = max(shape) * zoom <= min(max(2048, 2 * size), 3.2 * size)
        windows = plan_windows(shape, self.long_side, "off" if whole else "auto", auto_scale=zoom)
        seen = f"whole at {self.long_side} px" if whole else "in tiles and as an overview"
        return windows, f"seen {seen}, since these weights do not store their scale"


def _length(metres: float) -> str:
    return f"{100 * metres:.3g} cm" if metres < 1 else f"{metres:.3g} m"
