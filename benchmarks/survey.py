"""How well and how fast `sora-det survey` merges a flight's boxes into objects.

    python benchmarks/survey.py accuracy ORTHO.tif...   # flights rendered over real orthomosaics
    python benchmarks/survey.py speed PHOTOS RESULTS    # CPU time per photo of a real flight
    python benchmarks/survey.py growth 300 1200 5000    # time and memory by the number of photos
    python benchmarks/survey.py page PHOTO              # review.html with 10,000 objects, in Chromium

`accuracy` puts herds of objects 2 m apart on the ground, and gives their boxes as `--results`, so it measures no
detector. `growth` makes up the tie points, so it leaves out finding and matching features, which is a fixed cost for
each photo and each pair. Times are CPU times.
"""

from __future__ import annotations

import argparse
import csv
import resource
import shutil
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
from scipy.cluster.hierarchy import fcluster, linkage

from sora_det.common.names import aligned
from sora_det.geometry.detections import Detections
from sora_det.inference.sources import find_sources
from sora_det.media.camera import read_camera
from sora_det.media.images import read_image
from sora_det.media.pixels import open_pixels
from sora_det.media.placing import StandIns, place_boxes
from sora_det.survey.flight import survey_views
from sora_det.survey.results import read_boxes
from sora_det.survey.review import Picture, ReviewObjects, review_page
from sora_det.workflows import survey as workflow

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from helpers.flights import Flight, herds, read_objects, to_degrees, to_metres

CASES = {
    "errors drawn per photo": {},
    "height and heading biased": {"shared": True},
    "oblique, 55 degrees down": {"pitch": -55.0},
    "no features": {"reversed_strip": None},
}
RADII = (0.5, 1, 1.5, 2, 3, 4, 5, 6, 8, 10)


def score(
    owners: np.ndarray, true_owners: np.ndarray, positions: np.ndarray, errors: np.ndarray, objects: np.ndarray
) -> dict:
    """Each object found is measured against the true object that most of its sightings show."""
    table = np.zeros((len(positions), len(objects)), int)
    np.add.at(table, (owners, true_owners), 1)
    distances, truth = np.hypot(*(positions - objects[table.argmax(axis=1)]).T), len(np.unique(true_owners))
    exact = (table.max(axis=1) == table.sum(axis=1)) & (table.max(axis=1) == table.sum(axis=0)[table.argmax(axis=1)])
    return {
        "count": 100 * (len(positions) / truth - 1),
        "exact": 100 * exact.sum() / truth,
        "median": np.median(distances),
        "within": 100 * np.mean(distances <= errors),
        "stated": np.median(errors),
    }


def project_and_cluster(folder: Path, true_owners: np.ndarray, objects: np.ndarray) -> list[dict]:
    """Each photo placed by its metadata alone, then average-linkage clustering at each of `RADII`."""
    sources = find_sources([folder])[0]
    parts = zip(sources, read_boxes(folder / "results.json", sources, None, None), strict=True)
    placed = [place_boxes(read_camera(source.location), part.detections.boxes) for source, part in parts]
    points = to_metres(np.concatenate([each.positions for each in placed]))
    errors, tree, scores = np.concatenate([each.errors for each in placed]), linkage(points, "average"), []
    for radius in RADII:
        owners = fcluster(tree, radius, "distance") - 1
        x, y, error = (np.bincount(owners, values) / np.bincount(owners) for values in (*points.T, errors))
        scores.append(score(owners, true_owners, np.column_stack([x, y]), error, objects))
    return scores


def least_error(flight: Flight, objects: np.ndarray) -> float:
    """The median error of a flight whose shape is exact, and which is shifted, turned and scaled to fit its GPS."""
    true, recorded = (np.array(poses)[:, :2] @ (1, 1j) for poses in (flight.true, flight.recorded))
    factor, shift = np.linalg.lstsq(np.column_stack([true, np.ones(len(true))]), recorded, rcond=None)[0]
    return np.median(np.abs((objects @ (1, 1j)) * (factor - 1) + shift))


def fly(ortho: Path, case: str, seed: int, scratch: Path) -> tuple[dict, list[dict], float]:
    rng, reader = np.random.default_rng(seed), open_pixels(ortho)
    ground = np.full((8, 8, 3), 90, np.uint8) if case == "no features" else reader.whole()
    flight = Flight(strips=4, per_strip=7, steps=(11, 19), height=30, size=(640, 480), **CASES[case]).plan(rng)
    objects, photos = herds(rng, 12, (42, 42)), scratch / "photos"
    true_owners = flight.write(rng, photos, ground, reader.gsd, objects)
    workflow.survey(photos, results=photos / "results.json", out=scratch / "out")
    positions, fields = read_objects(scratch / "out" / "objects.geojson")
    with (scratch / "out" / "sightings.csv").open() as file:
        found = {(row["file_name"], row["score"], row["x"]): int(row["object_id"]) - 1 for row in csv.DictReader(file)}
    sources = find_sources([photos])[0]
    owners = [
        found[source.file_name, f"{round(value, 4):g}", f"{round(box[0], 1):g}"]
        for source, part in zip(sources, read_boxes(photos / "results.json", sources, None, None), strict=True)
        for value, box in zip(part.detections.scores, part.detections.boxes, strict=True)
    ]
    ours = score(np.array(owners), true_owners, positions, fields["error_m"], objects)
    return ours, project_and_cluster(photos, true_owners, objects), least_error(flight, objects[np.unique(true_owners)])


def accuracy(args: argparse.Namespace) -> None:
    def row(name: str, runs: list[dict]) -> list[str]:
        count, exact, median, within, stated = np.array([list(each.values()) for each in runs]).T
        return [
            name,
            f"{np.abs(count).mean():.1f} ({count[np.abs(count).argmax()]:+.1f})",
            f"{exact.mean():.0f}",
            f"{median.mean():.2f} ({median.max():.2f})",
            f"{within.mean():.0f} ({within.min():.0f})",
            f"{stated.mean():.1f}",
        ]

    rows = [["mean (worst flight)", "count error %", "exact %", "median m", "within error %", "stated m"]]
    for case in args.case or CASES:
        runs = []
        for seed in range(args.seeds):
            with tempfile.TemporaryDirectory() as scratch:
                runs.append(fly(args.orthomosaics[seed % len(args.orthomosaics)], case, seed, Path(scratch)))
        # The plain method gets the radius that suits these very flights best, which a user could not know.
        best = np.abs([[each["count"] for each in plain] for _, plain, _ in runs]).mean(axis=0).argmin()
        rows.append(row(f"{case}: survey", [ours for ours, _, _ in runs]))
        rows.append(row(f"  projection, clusters of {RADII[best]} m", [plain[best] for _, plain, _ in runs]))
        least = [each for _, _, each in runs]
        rows.append(["  exact shape, fitted to GPS", "", "", f"{np.mean(least):.2f} ({max(least):.2f})", "", ""])
    print("\n".join(aligned(rows, 3)))


def speed(args: argparse.Namespace) -> None:
    spent = []

    def timed(*arguments):
        start = time.process_time()
        outcome = survey_views(*arguments)
        spent.append(time.process_time() - start)
        return outcome

    workflow.survey_views = timed
    with tempfile.TemporaryDirectory() as scratch:
        start = time.process_time()
        summary = workflow.survey(args.photos, results=args.results, out=scratch)
        total = time.process_time() - start
    print(summary.table())
    print(f"Per photo: {spent[0] / summary.views:.2f} s to align and merge, {total / summary.views:.2f} s in all.")


def made_up_flight(photos: int) -> list[str]:
    rng, strips = np.random.default_rng(0), round((photos / 2) ** 0.5)
    flight = Flight(strips, photos // strips, (11, 19), size=(4000, 3000)).plan(rng)
    half = np.array([flight.per_strip * 11, strips * 19]) / 2
    objects = herds(rng, photos // 5, half)
    (views, true_owners), making, counts = flight.views(rng, objects), [], []

    def match(_, pairs):
        start = time.process_time()
        ties = flight.ties(rng, pairs, lambda points: rng.normal(0, 0.5, len(points)))
        making.append(time.process_time() - start)
        counts.append(len(pairs))
        return ties

    before, start = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.process_time()
    outcome = survey_views(views, StandIns(), lambda _: match)
    seconds, grown = (
        time.process_time() - start - sum(making),
        resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before,
    )
    return [
        f"{len(views):,}",
        f"{len(outcome.owners):,}",
        f"{sum(counts) / len(views):.1f}",
        f"{1000 * seconds / len(views):.1f}",
        f"{grown / 1024:,.0f}",
        f"{100 * (len(outcome.scores) / len(np.unique(true_owners)) - 1):+.2f}",
    ]


def growth(args: argparse.Namespace) -> None:
    rows = [["photos", "boxes", "pairs per photo", "ms per photo", "MiB", "count error %"]]
    for photos in args.photos:
        with ProcessPoolExecutor(1) as fresh:
            rows.append(fresh.submit(made_up_flight, photos).result())
    print("\n".join(aligned(rows, 3)))


def page(args: argparse.Namespace) -> None:
    from playwright.sync_api import sync_playwright

    rng, image, count = np.random.default_rng(0), read_image(args.photo), 10_000
    corners = rng.uniform(0, np.array(image.shape[1::-1]) - 40, (count, 2))
    detections = Detections(
        np.hstack([corners, corners + 40]), rng.random(count), rng.integers(0, 3, count), tuple("abc")
    )
    pictures = [
        Picture(f"{view}.jpg", Path(args.photo), image.shape[:2], detections, lambda: image) for view in range(3)
    ]
    places = to_degrees(corners / 10), np.full(count, 3.0)
    objects = ReviewObjects(np.tile(np.arange(count), 3), detections.labels, detections.scores, *places)
    pictures[0] = replace(pictures[0], positions=places[0])
    with tempfile.TemporaryDirectory() as scratch, sync_playwright() as driver:
        path, start = Path(scratch, "review.html"), time.process_time()
        path.write_bytes(b"".join(review_page(pictures, "many", objects)))
        print(f"Written in {time.process_time() - start:.1f} s: {path.stat().st_size / 1e6:.0f} MB.")
        flags = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
        tab = driver.chromium.launch(executable_path=shutil.which("chromium"), args=flags).new_page(offline=True)
        session = tab.context.new_cdp_session(tab)
        session.send("Performance.enable")

        def seconds() -> float:
            tab.evaluate("new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))")
            return next(
                m["value"] for m in session.send("Performance.getMetrics")["metrics"] if m["name"] == "ThreadTime"
            )

        tab.goto(path.as_uri(), timeout=0)
        opened = seconds()
        for key in "ar" * 10:
            tab.keyboard.press(key)
            now = seconds()
        print(f"The page's main thread: {opened:.1f} s to open, {(now - opened) * 50:.0f} ms for each decision.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True)
    parts = {run: commands.add_parser(run.__name__) for run in (accuracy, speed, growth, page)}
    for run, part in parts.items():
        part.set_defaults(run=run)
    parts[accuracy].add_argument("orthomosaics", nargs="+", type=Path, help="each at least 100 m across")
    parts[accuracy].add_argument("--seeds", type=int, default=6)
    parts[accuracy].add_argument("--case", action="append", choices=CASES)
    parts[speed].add_argument("photos")
    parts[speed].add_argument("results")
    parts[growth].add_argument("photos", nargs="+", type=int)
    parts[page].add_argument("photo")
    args = parser.parse_args()
    cv2.setNumThreads(1)
    args.run(args)


if __name__ == "__main__":
    main()
