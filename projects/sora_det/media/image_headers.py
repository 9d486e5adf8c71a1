"""An image's format, size and EXIF orientation, without decoding it.

Indexing a data set reads every image's header, so JPEG and PNG are walked here, many times faster than Pillow
opens them. EXIF data is itself a TIFF directory, so the same code reads TIFFs whose bands Pillow refuses.
"""

from __future__ import annotations

import io
import struct
from typing import BinaryIO, NamedTuple

from sora_det.common.limits import MAX_HEADER_PIECES, MAX_IMAGE_BYTES, in_units

_KIND, _WIDTH, _HEIGHT, _ORIENTATION, _SUB_IMAGES, _GEO_KEYS, _DNG = _TAGS = 254, 256, 257, 274, 330, 34735, 50706
_TIFF_INTEGERS = {1: "B", 3: "H", 4: "I", 13: "I", 16: "Q", 18: "Q"}
_JP2_STARTS = (b"\0\0\0\x0cjP  \r\n\x87\n", b"\xff\x4f\xff\x51")
TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_JPEG_FRAMES = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_JPEG_SCAN, _JPEG_APP1 = 0xDA, 0xE1
_EXIF_PREFIX = b"Exif\0\0"
_NO_PIXELS = f"is damaged: no pixels follow the first {MAX_HEADER_PIECES:,} pieces of its header"


class Header(NamedTuple):
    """What the start of a file says.

    Attributes:
        height, width: of the stored pixels; 0 for JPEG 2000 and VRT, which only GDAL reads.
        orientation: EXIF's 1 to 8.
        bits, has_alpha: of a PNG.
    """

    format: str
    height: int
    width: int
    orientation: int
    bits: int = 8
    has_alpha: bool = False

    @property
    def is_raster(self) -> bool:
        return self.format in ("TIFF", "JPEG 2000", "VRT")

    @property
    def upright_shape(self) -> tuple[int, int]:
        return (self.width, self.height) if self.orientation > 4 else (self.height, self.width)


def read_header(file: BinaryIO) -> Header:
    """Recognise an image by its content. Raises ValueError, saying what is wrong with it."""
    start = file.read(12)
    file.seek(0)
    try:
        if start.startswith(b"\xff\xd8"):
            return _jpeg(file)
        if start.startswith(b"\x89PNG"):
            return _png(file)
        if start.startswith(TIFF_STARTS):
            tags = _tiff_tags(file)
            if _DNG in tags or start[8:11] == b"CR\2" or (tags.get(_KIND, 0) & 1 and _SUB_IMAGES in tags):
                raise ValueError("is a raw photo, of which only a preview could be read. Convert it to JPEG or TIFF.")
            # Maps are placed by their transform, whatever the tag says.
            return Header("TIFF", tags[_HEIGHT], tags[_WIDTH], 1 if _GEO_KEYS in tags else _orientation(tags))
        if start[8:] == b"WEBP" or start.startswith(b"BM"):
            return _webp_or_bmp(file, "WebP" if start[8:] == b"WEBP" else "BMP")
        if start.startswith(_JP2_STARTS):
            return Header("JPEG 2000", 0, 0, 1)
        if b"<VRTDataset" in file.read(1024):
            return Header("VRT", 0, 0, 1)
    except (struct.error, LookupError, OSError, SyntaxError, OverflowError, EOFError) as error:
        raise ValueError("is cut short or damaged") from error
    raise ValueError("is not a JPEG, PNG, WebP, BMP, TIFF, JPEG 2000 or VRT image" if start else "is empty")


def _jpeg(file: BinaryIO) -> Header:
    file.seek(2)
    height, width, exif = 0, 0, b""
    previous = 0
    for _ in range(MAX_HEADER_PIECES):
        marker = file.read(1)[0]
        follows_mark, previous = previous == 0xFF, marker
        if not follows_mark or marker in (0, 0xFF):  # some cameras leave stray bytes between segments
            continue
        if marker == _JPEG_SCAN:
            if not (height and width):
                raise ValueError("is a JPEG without a size")
            return Header("JPEG", height, width, _exif_orientation(exif))
        length = max(struct.unpack(">H", file.read(2))[0] - 2, 0)
        if marker in _JPEG_FRAMES:
            height, width = struct.unpack_from(">xHH", file.read(length))
        elif marker == _JPEG_APP1 and not exif:
            segment = file.read(length)
            exif = segment if segment.startswith(_EXIF_PREFIX) else b""
        else:
            file.seek(length, io.SEEK_CUR)
    raise ValueError(_NO_PIXELS)


def _png(file: BinaryIO) -> Header:
    width, height, bits, colours = struct.unpack(">16xIIBB7x", file.read(33))
    for _ in range(MAX_HEADER_PIECES):
        length, kind = struct.unpack(">I4s", file.read(8))
        if kind in (b"eXIf", b"IDAT"):
            exif = file.read(min(length, 1 << 20)) if kind == b"eXIf" else b""
            return Header("PNG", height, width, _exif_orientation(exif), 16 if bits == 16 else 8, colours == 6)
        file.seek(length + 4, io.SEEK_CUR)
    raise ValueError(_NO_PIXELS)


def _webp_or_bmp(file: BinaryIO, format: str) -> Header:
    from sora_det.media.pillow_files import open_with_pillow

    if file.seek(0, io.SEEK_END) > MAX_IMAGE_BYTES:  # Pillow reads all of a WebP to learn its size
        raise ValueError(f"is larger than the limit of {in_units(MAX_IMAGE_BYTES)}")
    file.seek(0)
    image = open_with_pillow(file, format)
    return Header(format, image.height, image.width, _exif_orientation(image.info.get("exif", b"")))


def _tiff_tags(file: BinaryIO) -> dict[int, int]:
    """The whole-number tags in the first directory of a TIFF or BigTIFF."""
    start = file.read(16)
    order = "<" if start.startswith(b"II") else ">"
    first, count, entry = ("8xQ", "Q", "HH8x8s") if b"+" in start[2:4] else ("4xI", "H", "HH4x4s")
    file.seek(struct.unpack_from(order + first, start)[0])
    (entries,) = struct.unpack(order + count, file.read(struct.calcsize(order + count)))
    table = file.read(min(entries, 1 << 16) * struct.calcsize(order + entry))
    return {
        tag: struct.unpack_from(order + _TIFF_INTEGERS[kind], value)[0]
        for tag, kind, value in struct.iter_unpack(order + entry, table)
        if tag in _TAGS and kind in _TIFF_INTEGERS
    }


def _exif_orientation(exif: bytes) -> int:
    if not exif:
        return 1
    try:
        return _orientation(_tiff_tags(io.BytesIO(exif.removeprefix(_EXIF_PREFIX))))
    except (struct.error, OverflowError, ValueError):  # viewers show a picture with damaged EXIF data as it is stored
        return 1


def _orientation(tags: dict[int, int]) -> int:
    return tags[_ORIENTATION] if tags.get(_ORIENTATION) in range(1, 9) else 1
