"""Opening a photo of any size with Pillow."""

from __future__ import annotations

import threading
from typing import IO, Any

from PIL import BmpImagePlugin, Image, ImageFile, JpegImagePlugin, PngImagePlugin, WebPImagePlugin

_OPENERS: dict[str, Any] = {
    "BMP": BmpImagePlugin.BmpImageFile,
    "JPEG": JpegImagePlugin.JpegImageFile,
    "PNG": PngImagePlugin.PngImageFile,
    "WebP": WebPImagePlugin.WebPImageFile,
}
_lock = threading.Lock()


def open_with_pillow(file: IO[bytes], format: str) -> ImageFile.ImageFile:
    """Read the header of a file of that `Header.format`. Pillow's own limit, below real cameras', is lifted for it."""
    with _lock:
        limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
        try:
            return _OPENERS[format](file)
        finally:
            Image.MAX_IMAGE_PIXELS = limit
