"""The most that is taken from a user's file. Each is above real use, and stated in docs/limits.md."""

MAX_PIXELS = 16384 * 16384
"""Of an image that is decoded whole."""
MAX_IMAGE_BYTES = 2 << 30
"""Of any image but a TIFF."""
MAX_HEADER_PIECES = 200_000
"""The segments, chunks and stray bytes before a JPEG's or PNG's pixels."""
MAX_JPEG_SCANS = 500
"""Each is a pass over the whole picture, and takes a few bytes to write. Encoders write about ten."""

MAX_RASTER_SIDE = 2_000_000
MAX_RASTER_PIXELS = 10**12
MAX_BANDS = 4096
MAX_BLOCKS = 1 << 25
MAX_BLOCK_BYTES = 4 << 30
"""Of one tile or strip of a TIFF, decoded."""
MAX_SIDE_FILE_BYTES = 64 << 20
"""Of a VRT, an `.aux.xml`, a world file or a `.prj`."""
MAX_VRT_SOURCES = 500_000
MAX_SIZE = 8192
"""Of the long side of a network's input."""
MAX_FRAME_PIXELS = 8192 * 8192
MAX_SILENCE_SECONDS = 15
"""Of a stream, or of a raster's server."""

MAX_TEXT_BYTES = 64 << 20
"""Of one image's annotations or results, a list, or a run's record. The densest aerial scenes take about 5 MiB."""
MAX_YAML_BYTES = 1 << 20
MAX_COCO_BYTES = 8 << 30
MAX_RESULT_BYTES = 4 << 30
MAX_BOXES_PER_IMAGE = 1_000_000
MAX_BOXES = 100_000_000
"""Of one split, or of the results for one."""
MAX_COORDINATE = 1e9
MAX_CLASSES = 10_000
MAX_NAME_LETTERS = 1000

MAX_WEIGHTS_BYTES = 8 << 30
"""Of the file, and of its tensors in memory."""
MAX_INFLATION = 10
"""How many times its own size a checkpoint may unpack to. PyTorch does not compress them."""
MAX_TENSORS = 50_000
MAX_EXPORT_BYTES = 2 << 30


def in_units(size: int) -> str:
    """A limit in bytes, as messages give it."""
    return f"{size >> 30} GiB" if size >> 30 else f"{size >> 20} MiB"
