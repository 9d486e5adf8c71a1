"""Made-up images of bright bars at known angles, with DOTA's labels."""

import cv2
import numpy as np

from helpers.oriented_cases import turned


def write_bars(root, splits, shape=(96, 128), name="ship", header=""):
    """`splits` holds a list of rows for each image: x, y, length, width and degrees, and 1 if it is difficult."""
    for split, images in splits.items():
        for folder in ("images", "labelTxt"):
            (root / split / folder).mkdir(parents=True, exist_ok=True)
        for number, rows in enumerate(images):
            image, lines = np.full((*shape, 3), number + len(split), np.uint8), [header]
            for row in rows:
                corners, difficult = turned(*row[:5]), len(row) > 5
                colour = (0, 255, 0) if difficult else (0, 0, 255)
                cv2.fillPoly(image, [np.round(16 * (corners - 0.5)).astype(np.int32)], colour, shift=4)
                lines.append(" ".join([*(f"{value:.3f}" for value in corners.ravel()), name, str(int(difficult))]))
            cv2.imwrite(str(root / split / "images" / f"{split}{number}.png"), image)
            (root / split / "labelTxt" / f"{split}{number}.txt").write_text("\n".join(lines))
    return root
