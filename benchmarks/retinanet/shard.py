"""Images with their boxes."""

import io
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import cast

import numpy as np
from PIL import Image

from mlperf_train.benchmarks.retinanet.annotations import Annotations
from mlperf_train.data.images import pillow
from mlperf_train.data.images.hold_out import Divisible
from mlperf_train.data.split import Read, Sample, Split
from mlperf_train.errors import InputError, reading

_SWAPS_SIDES = {Image.Transpose[name] for name in ("ROTATE_90", "ROTATE_270", "TRANSPOSE", "TRANSVERSE")}


@dataclass(frozen=True, eq=False)
class CocoImages(Divisible):
    """Some images of a COCO file. `path` is their folder."""

    annotations: Annotations
    rows: range | np.ndarray
    classes: np.ndarray  # The model's class for each of the file's categories.
    foreign_folders: int = 0  # Each file_name starts with this many folders of the machine that wrote it.
    as_displayed: bool = True

    def select(self, indices: np.ndarray) -> "CocoImages":
        return replace(self, count=len(indices), rows=np.asarray(self.rows)[indices])

    def open(self) -> Read:
        images, boxes, names = map(self.annotations.mapped, ("images", "boxes", "names"))

        def sample(index: int) -> Sample:
            image, following = images[self.rows[index] : self.rows[index] + 2]
            with reading(path := self._file(names[image["name"] : following["name"]].tobytes())):
                encoded, size = self._checked(path, path.read_bytes(), (image["width"], image["height"]))
            own = boxes[image["boxes"] : following["boxes"]]
            objects = {"boxes": own["bbox"].astype(np.float32), "labels": self.classes[own["label"]]}
            return {"image": encoded, "size": size, "origin": str(path), "row": self.rows[index]} | objects

        return lambda start, stop: list(map(sample, range(start, stop)))

    def truth(self) -> np.ndarray:
        """Return the `BOX` records, with the model's classes."""
        boxes = self.annotations.mapped("boxes")
        boxes = boxes[np.isin(boxes["image"], self.rows)]
        boxes["label"] = self.classes[boxes["label"]]
        return boxes

    def files(self) -> Iterator[Path]:
        yield self.annotations.source
        yield from self.own_files()

    def own_files(self) -> Iterator[Path]:
        starts, names = self.annotations.mapped("images")["name"], self.annotations.mapped("names")
        return (self._file(names[starts[row] : starts[row + 1]].tobytes()) for row in self.rows)

    def copies(self) -> list[Path]:
        return self.annotations.files()

    def origin(self, index: int) -> str:
        """`Reader` calls this for every sample, so it opens no file."""
        return f"{self.annotations.source}, image {self.rows[index] + 1} in the order of ids"

    def _file(self, name: bytes) -> Path:
        return self.path / name.decode(errors="surrogateescape").split("/", self.foreign_folders)[-1]

    def _checked(self, path: Path, encoded: bytes, stated: tuple[float, float]) -> tuple[bytes, tuple[int, int]]:
        """Return the image and its width and height, in the orientation in which its boxes were drawn."""
        image = pillow.open_image(encoded)
        stored = image.size
        if not self.as_displayed:  # The reference never looks at the stated size.
            return encoded, stored
        # Pillow itself rotates a TIFF.
        is_turned = image.format != "TIFF" and pillow.exif_transpose(image) in _SWAPS_SIDES
        displayed = (stored[1], stored[0]) if is_turned else stored
        if stated == displayed or not all(stated):
            return encoded, displayed
        if stated != stored:
            raise InputError(
                f"{path} has {displayed[0]} x {displayed[1]} pixels, but {self.annotations.source} states "
                f"{stated[0]:g} x {stated[1]:g}, so its boxes would be misplaced"
            )
        without_rotation = io.BytesIO()  # The labelling tool has ignored the EXIF rotation.
        Image.fromarray(np.asarray(pillow.to_rgb(image, as_displayed=False))).save(without_rotation, "BMP")
        return without_rotation.getvalue(), stored


def rows_of(split: Split) -> np.ndarray:
    """Return the rising numbers that the split's images have in their COCO file."""
    return np.concatenate([np.asarray(shard.rows) for shard in coco_shards(split)])


def truth_of(split: Split) -> np.ndarray:
    """Return the split's `BOX` records, with each image's position in the split."""
    boxes = np.concatenate([shard.truth() for shard in coco_shards(split)])
    boxes["image"] = np.searchsorted(rows_of(split), boxes["image"])
    return boxes


def coco_shards(split: Split) -> list[CocoImages]:
    return cast(list[CocoImages], split.shards)
