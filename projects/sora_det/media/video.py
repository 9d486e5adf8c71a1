"""Decoding video files and streams, and encoding annotated video, with PyAV."""

from __future__ import annotations

import logging
import os
import ssl
import warnings
from collections.abc import Iterator
from contextlib import suppress
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
import numpy as np

from sora_det.common.errors import UserError
from sora_det.common.limits import MAX_FRAME_PIXELS, MAX_SILENCE_SECONDS
from sora_det.media.locations import is_address, public_name

# FFmpeg chooses a format by content. Playlists, which name other files and addresses, are not among these.
_CONTAINERS = "mov,matroska,avi,mpegts,mpeg,flv,h264,hevc"
_HTTP = ("http,https,tcp,tls,crypto", f"{_CONTAINERS},hls,mpjpeg")
_RTSP = ("rtsp,rtsps,rtp,udp,tcp,tls", "rtsp,mpegts")
_RTMP = ("rtmp,rtmps,tcp,tls", "flv")
_PROTOCOLS_AND_FORMATS = {
    "http": _HTTP,
    "https": _HTTP,
    "rtsp": _RTSP,
    "rtsps": _RTSP,
    "rtmp": _RTMP,
    "rtmps": _RTMP,
    "tcp": ("tcp", _CONTAINERS),
    "udp": ("udp", _CONTAINERS),
}
_MISSING_SECONDS = 0.5
_TIME_BASE = Fraction(1, 90000)
_log = logging.getLogger("sora_det")

# Cameras write tags in any encoding. Before version 19, PyAV has to be told not to fail on them.
_LENIENT_METADATA: dict[str, Any] = {"metadata_errors": "ignore"} if int(av.__version__.split(".")[0]) < 19 else {}


class Video:
    """A video file or stream, open for one pass. Use it in a `with` statement.

    Attributes:
        name: its path or address, without secrets.
        rate: frames per second.
        length: the number of frames, as far as the file tells.
    """

    def __init__(self, location: str | Path) -> None:
        self.name = public_name(location)
        self._container = open_container(str(location))
        stream = self._container.streams.best("video")
        if not isinstance(stream, av.VideoStream) or stream.codec_context is None:
            self._container.close()
            raise UserError(f"{self.name}: holds no video that can be decoded. Convert it to H.264, or remove it.")
        codec = stream.codec_context
        if codec.width * codec.height > MAX_FRAME_PIXELS:
            self._container.close()
            raise UserError(f"{self.name}: has frames of over {MAX_FRAME_PIXELS:,} pixels. Scale or crop it first.")
        self._stream = stream
        codec.thread_type = "AUTO"
        codec.options = {"max_pixels": str(MAX_FRAME_PIXELS)}
        self._seconds = (self._container.duration or 0) / av.time_base
        rate = stream.guessed_rate or stream.average_rate
        self.rate = Fraction(rate.numerator, rate.denominator) if rate else Fraction(25)
        if self._container.format.name == "avi":  # FFmpeg shortens its duration to fit a file that was cut
            self._seconds = float(self._stream.frames * (self._stream.time_base or 0))
        self.length = self._stream.frames or round(self._seconds * self.rate) or None

    def __enter__(self) -> Video:
        return self

    def __exit__(self, *_: object) -> None:
        self._container.close()

    def frames(self, every: int = 1) -> Iterator[tuple[int, float, np.ndarray]]:
        """Each frame's number from 0, its seconds since the first, and its upright RGB pixels.

        A video that breaks off gives all the frames that it has, and then raises.
        """
        previous, time = None, -1 / float(self.rate)
        for index, frame in enumerate(self._decode()):
            # Adding up steps keeps time going forward where a stream's clock starts again.
            step = 0.0 if frame.time is None or previous is None else frame.time - previous
            previous, time = frame.time, time + (step if step > 0 else 1 / self.rate)
            if index % every == 0:
                upright = np.rot90(frame.to_ndarray(format="rgb24"), round(frame.rotation / 90))
                yield index, round(time, 6), np.ascontiguousarray(upright)

    def _decode(self) -> Iterator[av.VideoFrame]:
        decoded = damaged = packets = 0
        end, cause = 0.0, None

        def decode(packet: av.Packet | None) -> list[av.VideoFrame]:
            nonlocal decoded, damaged
            try:
                frames = self._stream.decode(packet)
            except av.InvalidDataError:
                frames, damaged = [], damaged + 1
            decoded, damaged = decoded + len(frames), damaged + sum(frame.is_corrupt for frame in frames)
            return frames

        try:
            for packet in self._container.demux():
                if packet.pts is not None and packet.time_base:
                    end = max(end, float((packet.pts + (packet.duration or 0)) * packet.time_base))
                if packet.stream is None or packet.stream.index != self._stream.index:
                    continue
                packets += packet.size > 0
                yield from decode(packet)
        except av.FFmpegError as error:
            cause = _cause(error)
            with suppress(av.FFmpegError):
                yield from decode(None)
        if packets < (self.length or 0) and end < self._seconds - _MISSING_SECONDS:
            cause = cause or f"it should last {self._seconds:.1f} s"
        if not decoded:
            raise UserError(f"{self.name}: has no frame that can be decoded. Convert it to H.264, or remove it.")
        if cause:
            raise UserError(f"{self.name}: breaks off after {decoded} frames ({cause}). Fetch it again for the rest.")
        if damaged:
            _log.warning("%s: %d frame(s) are damaged, so objects in them may be missed.", self.name, damaged)


def open_container(location: str) -> av.container.InputContainer:
    """Open a file or stream so that it can name no other file or address."""
    if is_address(location):
        scheme = location.partition(":")[0].lower()
        if scheme not in _PROTOCOLS_AND_FORMATS:
            raise UserError(
                f"{public_name(location)}: is not a kind of stream that is read. "
                f"Give a file's path, or an address with one of {', '.join(_PROTOCOLS_AND_FORMATS)}."
            )
        protocols, formats = _PROTOCOLS_AND_FORMATS[scheme]
        options = {"tls_verify": "1", "rtsp_flags": "prefer_tcp"}
        if authorities := ssl.get_default_verify_paths().cafile:
            options["ca_file"] = authorities
        target, timeout, fix = location, MAX_SILENCE_SECONDS, "Check the address, and that it is sending."
    else:
        protocols, formats, options = "file", _CONTAINERS, {}
        target, timeout = f"file:{os.path.abspath(os.path.expanduser(location))}", None
        fix = "Replace or remove the file."
    options |= {"protocol_whitelist": protocols, "format_whitelist": formats}
    # TLS is set up for every address, since a redirect or a playlist may lead to it.
    warnings.filterwarnings("ignore", "The demuxer did not use these options", module=__name__)
    try:
        return av.open(target, container_options=options, timeout=timeout, **_LENIENT_METADATA)
    except av.FFmpegError as error:
        # The error holds the whole address, with any password.
        raise UserError(f"{public_name(location)}: cannot be opened as video ({_cause(error)}). {fix}") from None


def _cause(error: av.FFmpegError) -> str:
    return f"nothing came for {MAX_SILENCE_SECONDS} s" if isinstance(error, av.ExitError) else str(error.strerror)


class VideoWriter:
    """H.264 in MP4, at the size of the first frame. Use it in a `with` statement."""

    def __init__(self, path: Path, rate: Fraction, shape: tuple[int, int]) -> None:
        self._container = av.open(f"file:{path.absolute()}", "w", format="mp4")
        self._stream = self._container.add_stream("libx264", rate, options={"preset": "superfast", "crf": "22"})
        assert isinstance(self._stream, av.VideoStream)
        codec = self._stream.codec_context
        codec.height, codec.width = (side + side % 2 for side in shape)
        codec.pix_fmt = "yuv420p"
        codec.time_base, codec.thread_type = _TIME_BASE, "AUTO"
        codec.colorspace = 6  # BT.601, as the conversion from RGB makes it; players would guess BT.709
        self._last = -1

    def __enter__(self) -> VideoWriter:
        return self

    def __exit__(self, *_: object) -> None:
        with self._container:
            self._container.mux(self._stream.encode())

    def write(self, image_rgb: np.ndarray, time: float) -> None:
        height, width = image_rgb.shape[:2]
        if height % 2 or width % 2:
            image_rgb = np.pad(image_rgb, ((0, height % 2), (0, width % 2), (0, 0)), "edge")
        frame = av.VideoFrame.from_numpy_buffer(image_rgb, format="rgb24")
        self._last = max(round(time / _TIME_BASE), self._last + 1)
        frame.pts, frame.time_base = self._last, _TIME_BASE
        self._container.mux(self._stream.encode(frame))
