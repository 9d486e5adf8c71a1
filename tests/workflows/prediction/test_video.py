import socket
from collections import defaultdict
from fractions import Fraction

import numpy as np
import pytest

from helpers.predict_cases import contents, decode, records, save_video, scene
from sora_det import Detections, Detector, UserError
from sora_det.inference.tracking import Tracker
from sora_det.inference.video import detect_video
from sora_det.media import video as video_files
from sora_det.media.video import VideoWriter
from sora_det.workflows.predict import predict

SQUARES = [(60 + 70 * index, 20 + 34 * (index % 5), index % 3 == 0) for index in range(9)]
# The camera jerks by more than an object's width, and turns back for a while.
LEFTS = np.cumsum([0, *[6, 20, 12] * 6, *[-14] * 4, *[18, 24] * 6]).tolist()


def pan(path, **options):
    photo = scene(SQUARES, (192, 800), side=12)
    return save_video(path, [photo[:, left : left + 320] for left in LEFTS], **options)


def slide(path, **options):
    """In frame N the car is at x = 4 N."""
    return save_video(path, [scene([(4 * index, 32, 0)]) for index in range(20)], **options)


def check_slide(out, frames):
    found = records(out)
    assert [each["frame"] for each in found] == list(frames)
    np.testing.assert_allclose([each["bbox"] for each in found], [[4 * n, 32, 16, 16] for n in frames], atol=2)
    np.testing.assert_allclose([each["time"] for each in found], np.array(frames) / 10, atol=1e-3)


@pytest.mark.parametrize("suffix", ["mp4", "MOV", "mkv", "avi", "ts"])
def test_every_frame_is_searched_and_drawn(tmp_path, finder, suffix):
    summary = predict(slide(tmp_path / f"a.{suffix}"), out=tmp_path)
    check_slide(tmp_path, range(20))
    assert not summary.errors and summary.sources[0].frames == 20
    times, images = zip(*decode(tmp_path / "a.detections.mp4"), strict=True)
    np.testing.assert_allclose(times, np.arange(20) / 10, atol=1e-3)
    np.testing.assert_allclose(images[5][40, 28], (255, 0, 0), atol=25)


@pytest.mark.parametrize("suffix", ["mp4", "mkv"])
def test_sound_that_outlasts_the_picture_is_no_error(tmp_path, finder, suffix):
    assert len(list(detect_video(Detector(), slide(tmp_path / f"a.{suffix}", sound_seconds=5)))) == 20


def test_text_formats_of_every_fifth_frame(tmp_path, finder):
    predict(slide(tmp_path / "a.mp4"), out=tmp_path, every=5, formats=["yolo", "visdrone"], drawings=False)
    check_slide(tmp_path, [0, 5, 10, 15])
    rows = np.loadtxt(tmp_path / "visdrone/a.txt", delimiter=",")
    np.testing.assert_allclose(rows[1], [6, -1, 20, 32, 16, 16, 0.9, 4, -1, -1], atol=0.01)
    np.testing.assert_allclose(np.loadtxt(tmp_path / "yolo/a/000005.txt"), [0, 28 / 128, 40 / 96, 1 / 8, 1 / 6], 0.01)
    assert finder.seen == 4 and not (tmp_path / "a.detections.mp4").exists()


def test_a_turned_video_is_upright(tmp_path, finder):
    # The display matrix turns the stored picture counter-clockwise.
    path = save_video(tmp_path / "a.mp4", [np.rot90(scene(), -1)] * 2, rotation=90)
    frames = list(detect_video(Detector(), path))
    np.testing.assert_allclose(frames[1].found.boxes, [[16, 32, 32, 48]], atol=1)


def test_odd_and_changing_sizes_can_be_written(tmp_path):
    with VideoWriter(tmp_path / "a.mp4", Fraction(30000, 1001), (95, 127)) as writer:
        writer.write(scene(shape=(95, 127)), 0)
        writer.write(scene(shape=(64, 64)), 0)
    assert [image.shape for _, image in decode(tmp_path / "a.mp4")] == [(96, 128, 3)] * 2


def test_ids_are_stable_under_a_jerky_pan(tmp_path, finder):
    pytest.importorskip("trackers")
    summary = predict(pan(tmp_path / "pan.mp4"), out=tmp_path, track=True)
    ids = defaultdict(list)
    for each in records(tmp_path):
        ids[round((each["bbox"][0] + LEFTS[each["frame"]] - 60) / 70)].append(each["track_id"])
    assert len(ids) == 9 and all(len(set(given) - {None}) == 1 and given.count(None) <= 3 for given in ids.values())
    assert len({track for given in ids.values() for track in given} - {None}) == 9
    assert summary.distinct == {"car": 6, "=boat": 3}


def test_skipped_frames_are_counted_rightly_or_refused(tmp_path, finder):
    pytest.importorskip("trackers")
    photo = scene(SQUARES, (192, 800), side=12)
    path = save_video(tmp_path / "a.mp4", [photo[:, left : left + 320] for left in range(0, 480, 8)], rate=30)
    assert predict(path, out=tmp_path, track=True, every=3, drawings=False).distinct == {"car": 6, "=boat": 3}
    with pytest.raises(UserError, match=r"1\.00 s between frames.*--every 3 or less"):
        next(detect_video(Detector(), path, track=True, every=30))
    with pytest.raises(UserError, match=r"1\.00 s between frames.*without --track"):
        next(detect_video(Detector(), save_video(tmp_path / "b.mp4", [scene()] * 3, rate=1), track=True))


def test_one_object_with_two_classes_or_a_gap_has_one_id():
    pytest.importorskip("trackers")
    tracker, given = Tracker(10), []
    both = Detections(np.float32([[10, 10, 30, 30]] * 2), np.float32([0.3, 0.26]), np.array([0, 1]), ("car", "van"))
    for found in (both, both, both, both[:0], both[:0], both[1:], both):
        given.append(tracker.update(found, scene()).tolist())
    assert given == [[1, -1], [1, -1], [1, -1], [], [], [1], [1, -1]]


def test_a_stopped_video_keeps_its_frames_and_goes_on_with_the_same_ids(tmp_path, finder):
    pytest.importorskip("trackers")
    path, out = pan(tmp_path / "pan.mp4"), tmp_path / "out"
    predict(path, out=tmp_path / "unbroken", track=True, formats=["visdrone"])
    finder.seen, finder.stop_at = 0, 15
    with pytest.raises(KeyboardInterrupt):
        predict(path, out=out, track=True)
    kept = records(out)[-1]["frame"] + 1
    assert 12 <= kept == len(decode(out / "pan.detections.mp4"))
    finder.seen, finder.stop_at = 0, None
    for _ in range(2):
        predict(path, out=out, track=True, formats=["visdrone"])
        assert finder.seen == len(LEFTS) - kept
    assert contents(tmp_path / "unbroken").items() <= contents(out).items()


@pytest.mark.parametrize(("suffix", "options"), [("mp4", {"movflags": "faststart"}), ("mkv", {}), ("avi", {})])
def test_a_video_cut_short_is_reported_and_its_frames_kept(tmp_path, finder, suffix, options):
    path = slide(tmp_path / f"a.{suffix}", **options)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 6 // 10])
    summary = predict(path, out=tmp_path)
    assert "breaks off" in summary.errors[0]
    assert 5 <= summary.sources[0].frames == len(decode(tmp_path / "a.detections.mp4")) < 20


def test_a_stream_is_read_anew_each_time_and_its_password_is_written_nowhere(tmp_path, finder, server, caplog):
    slide(tmp_path / "live.ts")
    out = tmp_path / "out"
    addresses = [f"http://me:secret@{server.address}/{name}.ts?key=secret" for name in ("live", "absent")]
    for runs in (1, 2):
        summary = predict(addresses, out=out)
        check_slide(out, range(20))
        assert finder.seen == 20 * runs
    assert "absent.ts: cannot be opened" in summary.errors[0] and "secret" not in caplog.text
    assert not any(b"secret" in bytes(path) + path.read_bytes() for path in out.rglob("*") if path.is_file())


def test_a_silent_stream_is_given_up(finder, monkeypatch):
    monkeypatch.setattr(video_files, "MAX_SILENCE_SECONDS", 0.2)
    with socket.create_server(("127.0.0.1", 0)) as silent, pytest.raises(UserError, match="cannot be opened"):
        next(detect_video(Detector(), f"tcp://127.0.0.1:{silent.getsockname()[1]}"))


def test_a_video_opens_no_other_file_or_address(tmp_path, finder, server):
    other = slide(tmp_path / "other.ts")
    playlist = "#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXTINF:2,\n{}\n#EXT-X-ENDLIST\n"
    files = {
        "joined.mp4": "ffconcat version 1.0\nfile other.ts\n",
        "local.m3u8": playlist.format(f"file://{other}"),
        "remote.m3u8": playlist.format(f"http://{server.address}/other.ts"),
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text)
        with pytest.raises(UserError, match="cannot be opened"):
            next(detect_video(Detector(), tmp_path / name))
    assert server.requests == []
    for address in (f"http://{server.address}/local.m3u8", f"concat://{other}"):
        with pytest.raises(UserError):
            next(detect_video(Detector(), address))
    assert len(list(detect_video(Detector(), f"http://{server.address}/remote.m3u8"))) == 20


def test_tags_that_are_not_utf8_are_no_error(tmp_path, finder):
    video = slide(tmp_path / "a.mp4")
    content = video.read_bytes()
    assert b"Lavf" in content and b"VideoHandler" in content
    video.write_bytes(content.replace(b"Lavf", b"L\xe4\xff\xfe").replace(b"VideoHandler", b"Vid\xe9oHandle\xff"))
    assert len(list(detect_video(Detector(), video))) == 20
