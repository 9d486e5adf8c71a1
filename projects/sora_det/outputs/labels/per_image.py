"""Label formats with a text file per image, in folders that mirror those of the images."""

from __future__ import annotations

import posixpath
from collections import Counter
from collections.abc import Iterator, Sequence

from sora_det.geometry.detections import Detections
from sora_det.inference.sources import Source
from sora_det.outputs.results import ImageFolder, SourceResult, as_written


class LabelStems:
    """Each image's path without its suffix; but its name in the job where two labels would share a path."""

    def __init__(self, sources: Sequence[Source], images: ImageFolder) -> None:
        stills = [source for source in sources if not source.is_video]
        stems = [posixpath.splitext(images.path_of(source))[0] for source in stills]
        uses = Counter(stem.casefold() for stem in stems)
        videos = {source.name.casefold() for source in sources if source.is_video}
        self._stems = {
            each.location: each.name if uses[key := stem.casefold()] > 1 or posixpath.dirname(key) in videos else stem
            for each, stem in zip(stills, stems, strict=True)
        }

    def images(self, result: SourceResult) -> Iterator[tuple[str, Detections, tuple[int, int]]]:
        """The stem, objects, and height and width of a picture, or of each frame of a video."""
        if result.source.is_video:
            for frame in result.frames():
                yield f"{result.source.name}/{frame.number:06d}", as_written(frame.detections), frame.shape
        else:
            yield self._stems[result.source.location], as_written(result.detections()), result.shape
