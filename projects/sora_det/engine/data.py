"""Data sets and the sampler, as the Runner builds them."""

from __future__ import annotations

import logging
import socket
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property, partial
from itertools import count
from typing import Any, NamedTuple

import numpy as np
import torch
from mmengine.dataset import Compose
from mmengine.dist import all_gather_object, barrier, get_dist_info
from msgspec import structs
from torch import Tensor
from torch.utils.data import Dataset, Sampler, get_worker_info

from sora_det.common.errors import UserError
from sora_det.datasets.annotations import Split
from sora_det.datasets.augment import check_side
from sora_det.datasets.crops import Cropping, CropSet
from sora_det.datasets.dataset import check_images, open_dataset
from sora_det.datasets.image_cache import ImageCache
from sora_det.datasets.resolution import with_raster_gsds
from sora_det.datasets.scale import measure_scale
from sora_det.datasets.training import Augmentation, Draw, Sample, TrainingSet
from sora_det.datasets.training_images import TrainingImages
from sora_det.models.losses.targets import GroundTruth
from sora_det.weights.spec import Preprocessing

logger = logging.getLogger("sora_det")


class AerialDataset(Dataset[Any]):
    """One split of a data set in any format that we read. Its items are MMDetection's, for any of its pipelines.

    Args:
        data_root: the data set as it is shipped, or several.
        split: a split's name; by default the one to score.
        roles: the splits to `train` and to `val`idate on, each None for the data's own. With it, `split` is one
            of those two words, and data without a validation split has one held out.
        held_out: from the weights under test; their validation split is the default if this data has it.
        classes: the order of the labels; by default the data's.
        test_mode: puts the `Split` in `metainfo`, for `AerialMetric`.
        lazy_init: opens no file until an item is needed.
        options: the fields of `DataOptions`.
        trained_on: from the weights under test; those images are not scored unasked.
    """

    def __init__(
        self,
        data_root: str | Sequence[str],
        split: str | None = None,
        roles: Mapping[str, str | None] | None = None,
        classes: Sequence[str] | None = None,
        held_out: Sequence[str] | None = None,
        pipeline: Sequence[Any] = (),
        test_mode: bool = False,
        lazy_init: bool = False,
        options: Mapping[str, Any] | None = None,
        trained_on: Sequence[str | None] = (),
    ) -> None:
        self._source = data_root, split, roles, classes, held_out, options, trained_on
        self._transforms, self.test_mode = pipeline, test_mode
        if not lazy_init:
            self.full_init()

    def full_init(self) -> None:
        if hasattr(self, "split"):
            return
        data_root, name, roles, classes, held_out, options, trained_on = self._source
        data = open_dataset(data_root, options)
        if roles is None:
            split = data.for_scoring(name, held_out, trained_on)
        else:
            split = data.for_training(roles.get("train"), roles.get("val"))[("train", "val").index(str(name))]
        self.split: Split = split if classes is None else split.with_classes(classes)
        check_images(self.split)

    @property
    def metainfo(self) -> dict[str, Any]:
        if not hasattr(self, "split"):
            return {"palette": "random"}
        return {"classes": self.split.classes, **({"split": self.split} if self.test_mode else {})}

    @cached_property
    def pipeline(self) -> Compose:
        return Compose(list(self._transforms))

    def get_data_info(self, index: int) -> dict[str, Any]:
        self.full_init()
        split = self.split
        boxes, labels = split.objects(index)
        rows = [(box, label, 0) for box, label in zip(boxes.tolist(), labels.tolist(), strict=True)]
        rows += [(box, 0, 1) for box in split.ignored(index).tolist()]
        height, width = split.shapes[index].tolist()
        return {
            "img_id": split.image_ids[index],
            "img_path": split.paths[index],
            "height": height,
            "width": width,
            "instances": [{"bbox": box, "bbox_label": label, "ignore_flag": flag} for box, label, flag in rows],
        }

    def __len__(self) -> int:
        self.full_init()
        return len(self.split)

    def __getitem__(self, index: int) -> Any:
        return self.pipeline(self.get_data_info(index))


class AerialTrainingSet(AerialDataset):
    """The training split on the fast path: cached images and our augmentation instead of a pipeline.

    Args:
        size, classes, preprocessing, oriented: `TrainLoop` gives the model's.
        augmentation: the fields of `Augmentation`.
        crops: the fields of `Cropping`, to train on crops instead.
        cache_gib: the most memory that decoded images take on each machine; by default half of what is free.

    Attributes:
        preprocessing: with the scale that was measured, if none was given.
    """

    def __init__(
        self,
        data_root: str | Sequence[str],
        size: int | None = None,
        classes: Sequence[str] | None = None,
        roles: Mapping[str, str | None] | None = None,
        augmentation: Mapping[str, Any] | None = None,
        cache_gib: float | None = None,
        crops: Mapping[str, Any] | None = None,
        options: Mapping[str, Any] | None = None,
        preprocessing: Preprocessing | None = None,
        oriented: bool = False,
    ) -> None:
        if crops is not None and augmentation:
            raise UserError(
                "The config has both crops and augmentation. Change the fields of crops, or set it to None."
            )
        preprocessing = preprocessing or Preprocessing()
        size = size or preprocessing.size
        try:
            check_side("size", size)
            settings = Augmentation(size=size, **(augmentation or {})) if crops is None else Cropping(**crops)
        except (TypeError, ValueError) as error:
            raise UserError(f"The augmentation cannot be used: {error}.") from error
        if settings.rotate and not oriented:
            raise UserError("The augmentation's `rotate` would loosen upright boxes. Add --oriented, or leave it out.")
        super().__init__(data_root, "train", roles or {}, classes, options=options)
        self.split = with_raster_gsds(self.split.as_oriented() if oriented else self.split)
        scale = preprocessing.scale or measure_scale(self.split, size)
        self.preprocessing = structs.replace(preprocessing, size=size, scale=scale)
        cache = partial(_machine_cache, preprocessing, None if cache_gib is None else int(cache_gib * 2**30))
        images = TrainingImages(self.split, size, scale, getattr(settings, "detail", 1), cache)
        self.samples = (
            CropSet(self.split, settings, images)
            if isinstance(settings, Cropping)
            else TrainingSet(self.split, settings, images)
        )

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, draw: Draw) -> Sample:  # type: ignore[override]
        return self.samples[draw]


def _machine_cache(preprocessing: Preprocessing, budget: int | None, split: Split, factors: np.ndarray) -> ImageCache:
    """Every rank makes a cache, which costs nothing while it is empty, and then joins the first on its machine."""
    make = partial(ImageCache, split, factors, preprocessing.bands, preprocessing.value_range)
    own = make(budget)
    addresses = dict(reversed(all_gather_object((socket.gethostname(), own.address))))
    first = addresses[socket.gethostname()]
    try:
        shared = own if first == own.address else make(join=first)
    except OSError:  # ranks in separate containers on one host
        shared = own
    barrier()
    if shared.held < len(split):
        logger.warning(
            "%d of %d images fit in the cache; all would take %.1f GiB. The rest are decoded at every use.",
            *(shared.held, len(split), shared.needed / 2**30),
        )
    return shared


class Batch(NamedTuple):
    """uint8 `(B, bands, H, W)` images with the channels last, and each one's ground truth."""

    images: Tensor
    ground_truths: list[GroundTruth]


def collate(samples: Sequence[Sample]) -> Batch:
    images = torch.from_numpy(np.stack([sample.image for sample in samples])).permute(0, 3, 1, 2)
    if get_worker_info():  # left to the queue's thread, a lack of shared memory would lose the batch and hang the run
        images.share_memory_()
    return Batch(images, [GroundTruth(*sample[1:]) for sample in samples])


class DrawSampler(Sampler[Draw]):
    """This process's share of each epoch's shuffled draws, rounded up so that every batch is whole.

    An `endless` epoch goes over the data again and again, until the loop leaves it. The loop keeps `expected` at
    the number of draws that it will come to, which is then the length that hooks and the log see.
    """

    def __init__(
        self, dataset: AerialTrainingSet, seed: int, batch_size: int, epochs: int, endless: bool = False
    ) -> None:
        self.endless, self.expected = endless, 0
        self.rank, self.world_size = get_dist_info()
        self.total = len(dataset) + -len(dataset) % (batch_size * self.world_size)
        self.images, self.seed, self.epochs, self.epoch = len(dataset), seed, epochs, 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __len__(self) -> int:
        return self.expected or self.total // self.world_size

    def __iter__(self) -> Iterator[Draw]:
        rng = np.random.default_rng([self.seed, self.epoch])
        for turn in count() if self.endless else range(1):
            laps = np.arange(self.total) // self.images + turn * self.total
            indices = np.resize(rng.permutation(self.images), self.total) + laps * self.images
            yield from (
                Draw(self.epoch, i, self.seed, self.epochs) for i in indices[self.rank :: self.world_size].tolist()
            )
