"""Scenes with known objects, and a stand-in for the network that finds exactly those: red and blue squares."""

import json
from pathlib import Path

import av
import cv2
import numpy as np
import rasterio
from PIL import Image

from sora_det.geometry.detections import Detections
from sora_det.weights.spec import ModelSpec

CLASSES = ("car", "=boat")
UTM = {"crs": "EPSG:32633", "transform": rasterio.Affine(0.05, 0, 500000, 0, -0.05, 5000000)}
TAGS = {"RelativeAltitude": 40, "GimbalYawDegree": 90, "GimbalPitchDegree": -90}


class SquareFinder:
    """A runtime. It counts the images that it has `seen`, and acts as Ctrl-C once that reaches `stop_at`."""

    spec, device, streams = ModelSpec({}, CLASSES), "cpu", 1

    def __init__(self):
        self.seen, self.stop_at = 0, None

    def enter_stream(self):
        pass

    def batch_size(self, shape):
        return 1

    def candidates(self, images, shape, min_score, limit):
        return [self._find(image, shape, min_score) for image in images]

    def _find(self, image, shape, min_score):
        if self.seen == self.stop_at:
            raise KeyboardInterrupt
        self.seen += 1
        rows = []
        for label, low, high in ((0, (170, 0, 0), (255, 90, 90)), (1, (0, 0, 170), (90, 90, 255))):
            for outline in cv2.findContours(cv2.inRange(image, low, high), cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)[0]:
                x, y, w, h = cv2.boundingRect(outline)
                rows.append((x, y, x + w, y + h, 0.9 - 0.5 * label, label))
        table = np.array(rows, np.float32).reshape(-1, 6)
        boxes = table[:, :4] * np.float32([shape[1] / image.shape[1], shape[0] / image.shape[0]] * 2)
        return Detections(boxes, table[:, 4], table[:, 5].astype(np.int64), CLASSES)[table[:, 4] > min_score]


def scene(squares=((16, 32, 0),), shape=(96, 128), side=16):
    """Grey texture with a square at each (x, y, label)."""
    noise = np.random.default_rng(0).integers(100, 180, (shape[0] // 8 + 1, shape[1] // 8 + 1), np.uint8)
    image = cv2.cvtColor(cv2.resize(noise, shape[::-1]), cv2.COLOR_GRAY2RGB)
    for x, y, label in squares:
        image[y : y + side, x : x + side] = (0, 0, 255) if label else (255, 0, 0)
    return image


def save_photo(path, image=None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(scene() if image is None else image).save(path, quality=100, subsampling=0, **options)
    return path


def save_drone_photo(path, **changes):
    """From 40 m above 46 N 9 E, looking straight down and facing east, with a 24 mm lens."""
    exif = Image.Exif()
    exif[0x8825] = {1: "N", 2: (46.0, 0.0, 0.0), 3: "E", 4: (9.0, 0.0, 0.0), 6: 540.0}
    exif[0x8769] = {0xA405: 24}
    tags = "".join(f' drone-dji:{name}="{value}"' for name, value in (TAGS | changes).items() if value is not None)
    return save_photo(path, exif=exif.tobytes(), xmp=f"<rdf:Description{tags}/>".encode())


def save_raster(path, pixels, *, meanings=None, mask=None, **profile):
    bands = np.moveaxis(np.atleast_3d(pixels), -1, 0)
    count, height, width = bands.shape
    with rasterio.open(path, "w", "GTiff", width, height, count, dtype=bands.dtype, **{**UTM, **profile}) as file:
        if meanings:
            file.colorinterp = [rasterio.enums.ColorInterp[name] for name in meanings]
        file.write(bands)
        if mask is not None:
            file.write_mask(mask)
    return path


def save_video(path, frames, *, rate=10, rotation=0, sound_seconds=0, **options):
    with av.open(str(path), "w", options=options) as file:
        stream = file.add_stream("libx264", rate, options={"crf": "8", "preset": "ultrafast", "g": "5"})
        stream.codec_context.height, stream.codec_context.width = frames[0].shape[:2]
        if rotation:
            stream.set_display_rotation(rotation)
        if sound_seconds:
            sound = file.add_stream("aac", 8000, layout="mono")
            silence = av.AudioFrame.from_ndarray(np.zeros((1, 8000 * sound_seconds), np.float32), "fltp", "mono")
            silence.sample_rate, silence.pts = 8000, 0
            file.mux([*sound.encode(silence), *sound.encode()])
        for frame in frames:
            file.mux(stream.encode(av.VideoFrame.from_ndarray(np.ascontiguousarray(frame), format="rgb24")))
        file.mux(stream.encode())
    return path


def decode(path):
    with av.open(str(path)) as file:
        return [(frame.time, frame.to_ndarray(format="rgb24")) for frame in file.decode(video=0)]


def records(out):
    return json.loads(Path(out, "predictions.json").read_text())


def contents(folder):
    """The bytes of every file that a user sees."""
    files = (path for path in folder.rglob("*") if path.is_file() and ".sora-det" not in path.parts)
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}
