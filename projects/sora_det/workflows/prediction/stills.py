"""Opening a job's photos and rasters, to search them and to show them."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from sora_det.common.errors import UserError
from sora_det.geometry.detections import Detections, rescale
from sora_det.geometry.resize import fitted_shape
from sora_det.inference.sources import Source, still_location
from sora_det.inference.tiling.windows import WindowReader
from sora_det.media.bands import RGB, Bands, bands_for
from sora_det.media.pixels import PixelReader, open_pixels
from sora_det.outputs.results import is_raster
from sora_det.visualization.drawing import draw_detections

if TYPE_CHECKING:
    from sora_det.outputs.regions import Area

MAX_DRAWING_SIDE = 8192


@dataclass(frozen=True)
class Stills:
    """How a job reads photos and rasters.

    Attributes:
        needed, value_range: the detector's bands and range.
        chosen: the bands of rasters that the user chose to serve as the `needed` ones.
    """

    needed: tuple[str, ...]
    value_range: tuple[float, float] | None
    chosen: Bands | None = None
    area: Area | None = None

    def __post_init__(self) -> None:
        bands_for(self.needed, self.chosen)

    def open(self, source: Source) -> PixelReader:
        """In the detector's bands. A small source is decoded here, where an error ends only that source."""
        chosen = self.chosen if self.chosen and is_raster(source) else None
        bands = bands_for(self.needed, chosen)
        return open_pixels(still_location(source.location), bands, self.value_range, one_pass=True).load()

    def in_colour(self, source: Source, opened: PixelReader | None = None) -> PixelReader:
        """The bands searched if they are RGB, else the source's colours, else the first band searched as grey."""
        reader = opened or self.open(source)
        if self.needed == RGB:
            return reader
        try:
            return reader.with_bands(RGB)
        except UserError:
            return reader.with_bands(reader.bands[:1] * 3)

    def for_review(self, source: Source) -> WindowReader:
        """In colour, and blank outside the area, which spares reading the rest."""
        reader = self.in_colour(source)
        return self.area.reader(reader) if self.area else reader

    def unsearched(self, source: Source) -> np.ndarray | None:
        """The rectangles that the area leaves out of a source."""
        georeference = self.area and self.in_colour(source).georeference
        return self.area.unsearched(georeference) if self.area and georeference else None

    def draw(self, source: Source, detections: Detections, opened: PixelReader | None = None) -> np.ndarray | None:
        """The source with its objects; with an area, only the part around it, or None if that is nothing."""
        reader = self.in_colour(source, opened)
        if self.area and reader.georeference:
            if (window := self.area.window(reader.georeference)) is None:
                return None
            left, top, width, height = window
            reader = reader.view(left, top, width, height)
            detections = replace(detections, boxes=detections.kind.shift(detections.boxes, -left, -top))
        image = None
        if reader.small:
            image = reader.read(
                0, 0, *reader.shape, fitted_shape(reader.shape, min(max(reader.shape), MAX_DRAWING_SIDE))
            )
        if image is None:
            image = reader.overview(MAX_DRAWING_SIDE)
        return draw_detections(image, rescale(detections, reader.shape, (image.shape[0], image.shape[1])))
