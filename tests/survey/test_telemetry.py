from fractions import Fraction

import av
import numpy as np
import pytest

from sora_det.common.errors import UserError
from sora_det.media.telemetry import read_srt, read_telemetry

SHAPE = (1080, 1920)
NEW = "[focal_len: 24.00] [latitude: {}] [longitude: {}] [rel_alt: 50.0 abs_alt: 250.5] [gb_yaw: {} gb_pitch: -90.0]"


def srt(*texts):
    return "".join(f"{n + 1}\n00:00:{n:02},000 --> 00:00:{n + 1:02},000\n{text}\n\n" for n, text in enumerate(texts))


@pytest.mark.parametrize(
    ("name", "position", "height", "angles", "focal_35mm"),
    [
        ("MAVIC3.srt", (3.41531, -3.3744), -2.4, (None, None), 24),
        ("air2s.srt", (41.424724, 2.234156), None, (None, None), 24),
        ("matrice_300.srt", (36.6146, -6.112), 0.3, (None, None), None),
        ("mavic_2pro_new.SRT", (-35.080155, -60.286702), None, (None, None), 28),
        ("mavic_mini.SRT", (48.0771, -121.7458), 200.7, (None, None), None),
        ("mavic_pro.SRT", (-20.2533, 149.0251), 1.9, (None, None), None),
        ("p4_rtk.SRT", (-34.237922, -58.851745), 85.8, (pytest.approx(110.4), -24.4), None),
    ],
)
def test_real_dialects(real_data, name, position, height, angles, focal_35mm):
    camera = read_srt(real_data / "telemetry" / name).camera_at(0, SHAPE)
    assert (camera.position.latitude, camera.position.longitude) == position
    assert (camera.height, (camera.yaw, camera.pitch)) == (height, angles)
    assert camera.focal_length == (focal_35mm and pytest.approx(focal_35mm * 2400 / 43.267, rel=1e-3))
    assert (camera.position_error is not None) == (name in ("matrice_300.srt", "mavic_mini.SRT", "mavic_pro.SRT"))


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_values_are_interpolated_the_short_way_round(tmp_path, newline):
    text = srt(NEW.format(10.000001, 179.9999, 170), NEW.format(10.000003, -179.9997, -150), NEW.format(0, 0, 0))
    (tmp_path / "a.SRT").write_text("\ufeff" + text, newline=newline)
    telemetry = read_telemetry(tmp_path / "a.mp4")
    camera = telemetry.camera_at(0.5, SHAPE)
    assert (camera.position.latitude, camera.position.longitude, camera.yaw) == (10.000002, -179.9999, -170)
    assert len(telemetry) == 2 and telemetry.camera_at(9, SHAPE) is None


def test_a_file_cut_anywhere_gives_no_wrong_value(tmp_path):
    text = srt(*[NEW.format(46.123456, -92.654321, 45)] * 2)
    for end in range(len(text) // 2, len(text)):
        (tmp_path / "a.srt").write_text(text[:end])
        telemetry = read_srt(tmp_path / "a.srt")
        assert telemetry.camera_at(1, SHAPE) == telemetry.camera_at(0, SHAPE)


def test_files_without_telemetry(tmp_path):
    (tmp_path / "a.srt").write_text(srt("Hello"))
    assert read_telemetry(tmp_path / "a.mp4") is None
    (tmp_path / "a.srt").write_text(srt(NEW.format(1, 2, 3)), "utf-16")
    with pytest.raises(UserError, match=r"a\.srt: holds no subtitles in UTF-8"):
        read_telemetry(tmp_path / "a.mp4")


def test_a_subtitle_track(tmp_path):
    (tmp_path / "other.srt").write_text(
        srt("GPS (8.500001, 47.300001, 17), H 30.0m", "GPS (8.500003, 47.3, 17), H 40.0m")
    )
    with av.open(tmp_path / "other.srt") as subtitles, av.open(tmp_path / "a.mkv", "w") as video:
        frames = video.add_stream("mpeg4", Fraction(1), width=16, height=16)
        track = video.add_stream_from_template(subtitles.streams[0])
        video.mux([*frames.encode(av.VideoFrame.from_ndarray(np.zeros((16, 16, 3), np.uint8))), *frames.encode()])
        for packet in subtitles.demux():
            if packet.size:
                packet.stream = track
                video.mux(packet)
    camera = read_telemetry(tmp_path / "a.mkv").camera_at(0.5, SHAPE)
    assert (camera.position.longitude, camera.height) == (8.500002, 35)
