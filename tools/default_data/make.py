"""Make the data set that calibrates the default model, in VisDrone's format. docs/model-card.md has the commands.

It holds VisDrone's training frames, turned copies of those that look steeply down, and scenes of empty ground with
objects pasted in. Whole sequences and whole photos of ground are held out as its `val`.
"""

from __future__ import annotations

import argparse
import shutil
from collections.abc import Iterable
from pathlib import Path

import cv2
import numpy as np
import yaml
from cutouts import PEOPLE, VEHICLES, Cutout, clutter, cut_out, is_steep
from scenes import WIDTH, groups, scene

from sora_det.datasets.annotations import Split
from sora_det.datasets.dataset import open_dataset
from sora_det.geometry.boxes import to_xywh

GROUND_WIDTH = 2400
HELD_OUT_FRAMES = 60


def read(path: str | Path) -> np.ndarray:
    return cv2.imread(str(path), cv2.IMREAD_COLOR_RGB)


def write(folder: Path, name: str, image: np.ndarray, objects: Iterable[tuple[np.ndarray, int]]) -> None:
    """Objects of class -1 are written as ignored regions."""
    cv2.imwrite(str(folder / "images" / f"{name}.jpg"), image[..., ::-1], [cv2.IMWRITE_JPEG_QUALITY, 93])
    rows = [[*to_xywh(box.round()[None])[0], label >= 0, label + 1, 0, 0] for box, label in objects]
    np.savetxt(folder / "annotations" / f"{name}.txt", np.reshape(rows, (-1, 8)), "%d", ",")


def empty_ground(root: Path, width: int = GROUND_WIDTH) -> list[np.ndarray]:
    listed, grounds = yaml.safe_load(Path(__file__).with_name("empty_ground.yaml").read_text()), []
    for folder, photos in listed.items():
        for name, window in photos.items():
            if (path := next((root / folder).glob(f"**/{name}"), None)) is None:
                raise SystemExit(f"{root / folder} has no {name}. docs/model-card.md says where to get it.")
            photo = read(path)
            zoom = min(width / photo.shape[1], 1)
            photo = cv2.resize(photo, None, fx=zoom, fy=zoom, interpolation=cv2.INTER_AREA)
            left, top, right, bottom = (np.array(window) * np.tile(photo.shape[1::-1], 2)).astype(int)
            grounds.append(photo[top:bottom, left:right])
    return grounds


def held_out(split: Split, rng: np.random.Generator) -> np.ndarray:
    """A mask of whole short sequences."""
    _, sequences, lengths = np.unique(
        [Path(path).name.split("_")[0] for path in split.paths], return_inverse=True, return_counts=True
    )
    short = rng.permutation(np.flatnonzero(lengths <= 6))
    return np.isin(sequences, short[np.cumsum(lengths[short]) <= HELD_OUT_FRAMES])


def add_frames(split: Split, folder: Path, rng: np.random.Generator, turn: bool) -> list[Cutout]:
    """Copy the frames, add a turned copy of each steep one if asked, and return objects cut out of them."""
    cutouts = []
    for index, path in enumerate(map(Path, split.paths)):
        shutil.copy(path, folder / "images")
        shutil.copy(path.parents[1] / "annotations" / f"{path.stem}.txt", folder / "annotations")
        boxes, labels = split.objects(index)
        image, steep = read(path), is_steep(boxes, labels, split.shapes[index, 0])
        # Off the middle of a photo from straight above, people lean outwards and look as they do from the side.
        rows = np.flatnonzero(_stands_alone(boxes, labels) & np.isin(labels, PEOPLE + VEHICLES * steep))
        found = list(filter(None, (cut_out(image, boxes[row], int(labels[row])) for row in rows)))
        cutouts += found * 3 if steep else found[:1]
        if steep and turn:
            ignored = split.ignored(index)
            boxes, labels = np.r_[boxes, ignored], np.r_[labels, [-1] * len(ignored)]
            for _ in range(rng.integers(1, 4)):
                left, top, right, bottom = boxes.T
                boxes = np.stack([top, image.shape[1] - right, bottom, image.shape[1] - left], 1)
                image = np.rot90(image)
            write(folder, f"turned_{path.stem}", image, zip(boxes, labels, strict=True))
    return cutouts


def _stands_alone(boxes: np.ndarray, labels: np.ndarray) -> np.ndarray:
    reach = np.where(np.isin(labels, PEOPLE), (boxes[:, 2:] - boxes[:, :2]).max(1) / 2, -2)[:, None, None]
    near = ((boxes[:, None, :2] - reach < boxes[:, 2:]) & (boxes[:, None, 2:] + reach > boxes[:, :2])).all(2)
    return near.sum(1) == 1


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("visdrone", type=Path, help="the folder VisDrone2019-DET-train")
    parser.add_argument("ground", type=Path, help="the folder that holds those of empty_ground.yaml")
    parser.add_argument("out", type=Path, help="a new folder")
    parser.add_argument("--scenes", type=int, default=240)
    parser.add_argument("--empty", action="store_true", help="add the ground as frames without objects, for a gate")
    args = parser.parse_args()

    rng, data = np.random.default_rng(0), open_dataset(args.visdrone)
    frames, grounds = data.split(data.split_names[0]), empty_ground(args.ground)
    validates = held_out(frames, rng)
    for name, is_val in (("train", False), ("val", True)):
        folder = args.out / name
        for part in ("images", "annotations"):
            (folder / part).mkdir(parents=True)
        own = [ground for place, ground in enumerate(grounds) if (place % 7 == 5) == is_val]
        cutouts = add_frames(frames.subset(validates == is_val), folder, rng, turn=not is_val)
        kinds = groups(cutouts + [each for ground in own for each in clutter(ground)])
        for number in range(args.scenes // 30 if is_val else args.scenes):
            write(folder, f"scene{name}{number}", *scene(own, kinds, rng))
        for place, ground in enumerate(empty_ground(args.ground, WIDTH) if args.empty else []):
            if (place % 7 == 5) == is_val:
                write(folder, f"empty{place}", ground, [])
        print(f"{name}: {len(list((folder / 'images').iterdir()))} images; cutouts: {[len(kind) for kind in kinds]}")


if __name__ == "__main__":
    main()
