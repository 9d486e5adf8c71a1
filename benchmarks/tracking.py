"""How well `--track` keeps ids, on videos made by panning over annotated photos.

    python benchmarks/tracking.py --data data/VisDrone

The camera sways over each photo, and turns a little. Every tracked box is taken back into the photo and matched to
its annotations, so each real object has a list of the ids that it was given. The same detections are then
tracked with frames left out, which shows why `--every` is limited.
"""

from __future__ import annotations

import argparse
import tempfile
from collections import Counter, defaultdict
from fractions import Fraction
from pathlib import Path

import cv2
import numpy as np

from sora_det import Detector
from sora_det.geometry.boxes import from_xywh, iou
from sora_det.inference.tracking import NO_TRACK, Tracker
from sora_det.inference.video import detect_video
from sora_det.media.images import read_image
from sora_det.media.video import VideoWriter

HEIGHT, WIDTH, RATE = 360, 640, 30
STEPS = (2, 3, 6, 30)


def camera(shape: tuple[int, ...], progress: float) -> np.ndarray:
    """The 2 x 3 map from the frame to the photo."""
    view = cv2.getRotationMatrix2D((WIDTH / 2, HEIGHT / 2), 3 * np.sin(progress * 5), 1)
    view[:, 2] += 20 + progress * (shape[1] - WIDTH - 40), (shape[0] - HEIGHT) * (0.6 + 0.25 * np.sin(progress * 4))
    return view


def write_video(photo: np.ndarray, frames: int, path: Path) -> list[np.ndarray]:
    views = [camera(photo.shape, index / frames) for index in range(frames)]
    with VideoWriter(path, Fraction(RATE), (HEIGHT, WIDTH)) as writer:
        for index, view in enumerate(views):
            frame = cv2.warpAffine(photo, view, (WIDTH, HEIGHT), flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP)
            writer.write(frame, index / RATE)
    return views


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, required=True, help="VisDrone, with its val split")
    parser.add_argument("--photos", type=int, default=3)
    parser.add_argument("--frames", type=int, default=60)
    args = parser.parse_args()

    detector, totals = Detector(size=640), Counter[str]()
    photos = sorted(args.data.glob("*val/images/*.jpg"))
    for path in photos[:: len(photos) // args.photos][: args.photos]:
        rows = np.loadtxt(path.parents[1] / "annotations" / f"{path.stem}.txt", delimiter=",", usecols=range(5))
        ground_truth = from_xywh(rows[rows[:, 4] > 0, :4])
        given: defaultdict[int, Counter[int]] = defaultdict(Counter)
        ids = set()
        with tempfile.TemporaryDirectory() as folder:
            views = write_video(read_image(path), args.frames, Path(folder, "pan.mp4"))
            sparse = {every: (Tracker(RATE, every), {NO_TRACK}) for every in STEPS}
            for frame in detect_video(detector, Path(folder, "pan.mp4"), track=True):
                for every, (tracker, seen) in sparse.items():
                    if frame.number % every == 0:
                        seen.update(tracker.update(frame.found, frame.image).tolist())
                tracked = frame.track_ids > 0
                boxes, view = frame.found.boxes[tracked], views[frame.number]
                centres = (boxes[:, :2] + boxes[:, 2:]) / 2
                shift = centres @ view[:, :2].T + view[:, 2] - centres
                overlaps = iou((boxes + np.tile(shift, 2))[:, None], ground_truth[None])
                for track, row in zip(frame.track_ids[tracked].tolist(), overlaps, strict=True):
                    ids.add(track)
                    if row.max() >= 0.5:
                        given[int(row.argmax())][track] += 1
        totals.update({f"every {every}": len(seen) - 1 for every, (_, seen) in sparse.items()})
        totals["objects"] += len(given)
        totals["one id"] += sum(len(each) == 1 for each in given.values())
        totals["boxes"] += sum(each.total() for each in given.values())
        totals["main id"] += sum(max(each.values()) for each in given.values())
        totals["ids on objects"] += len({track for each in given.values() for track in each})
        totals["ids"] += len(ids)

    print(f"annotated objects tracked   {totals['objects']}")
    print(
        f"ids given to them           {totals['ids on objects']} ({totals['ids on objects'] / totals['objects']:.2f}x)"
    )
    print(f"objects with a single id    {totals['one id'] / totals['objects']:.1%}")
    print(f"boxes with the main id      {totals['main id'] / totals['boxes']:.1%}")
    print(f"ids on nothing annotated    {totals['ids'] - totals['ids on objects']}")
    print(f"ids in all                  {totals['ids']}")
    for every in STEPS:
        print(f"ids with --every {every:<11}{totals[f'every {every}']}")


if __name__ == "__main__":
    main()
