"""Turn the heads' outputs into detections, on the device and with fixed shapes.

A detection is a row of left, top, right, bottom, class and score. A score of 0 marks padding.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mlperf_train.benchmarks.retinanet.anchors import area, decode, intersection_sides

PER_IMAGE, COLUMNS = 300, 6
CLASS, SCORE = 4, 5

_PER_LEVEL, _MIN_SCORE = 1000, 0.05
_SUPPRESSING_IOU = 0.5
_AT_ONCE = 5  # A compiled call takes this many detections. More would compile for longer.


class Candidates(nn.Module):
    def __init__(self, image_size: int) -> None:
        super().__init__()
        self._image_size = image_size

    def forward(self, logits: list[Tensor], offsets: list[Tensor], anchors: Tensor) -> Tensor:
        """Return each level's best pairs of an anchor and a class."""
        rows = []
        for level, moves, corners in zip(logits, offsets, anchors.split([x.shape[1] for x in logits]), strict=True):
            count, classes = level.shape[1:]
            # The best pairs lie within as many of the best anchors, which saves sorting millions of logits.
            promising = level.amax(2).topk(min(_PER_LEVEL, count)).indices
            best, pairs = _rows(level, promising).flatten(1).topk(min(_PER_LEVEL, count * classes))
            chosen, scores = promising.gather(1, pairs // classes), best.float().sigmoid()
            boxes = decode(_rows(moves, chosen), corners[chosen]).clamp(0, self._image_size)
            rest = torch.stack([(pairs % classes).float(), scores.where(scores > _MIN_SCORE, 0)], 2)
            rows.append(torch.cat([boxes, rest], 2))
        return torch.cat(rows, 1)


class Suppression(nn.Module):
    def forward(self, candidates: Tensor, scores: Tensor) -> tuple[Tensor, Tensor]:
        """Take each image's next few detections by greedy NMS. Return them, and the scores that are left."""
        boxes, places, taken = candidates[..., :CLASS], torch.arange(scores.shape[1], device=scores.device), []
        for _ in range(_AT_ONCE):
            score, place = scores.max(1, keepdim=True)
            best = _rows(candidates, place)
            width, height = intersection_sides(boxes, best[..., :CLASS]).unbind(2)
            overlaps = width * height > _SUPPRESSING_IOU * (area(boxes) + area(best) - width * height)
            scores = scores.masked_fill(overlaps & (candidates[..., CLASS] == best[..., CLASS]) | (places == place), 0)
            taken.append(torch.cat([best[..., :SCORE], score[..., None]], 2))
        return torch.cat(taken, 1), scores


def best_detections(candidates: Tensor, suppression: Suppression, fixed_shapes: bool) -> Tensor:
    """Return [images, PER_IMAGE, COLUMNS], by falling score. Without `fixed_shapes`, work on padding is skipped."""
    if not fixed_shapes:
        scores = candidates[..., SCORE]
        order = scores.argsort(dim=1, descending=True, stable=True)
        candidates = _rows(candidates, order[:, : max(1, int(scores.count_nonzero(1).max()))])
    scores, taken = candidates[..., SCORE].contiguous(), []
    for _ in range(PER_IMAGE // _AT_ONCE):
        detections, scores = suppression(candidates, scores)
        taken.append(detections)
        if not (fixed_shapes or scores.any()):
            break
    return F.pad(torch.cat(taken, 1), (0, 0, 0, PER_IMAGE - len(taken) * _AT_ONCE))


def _rows(values: Tensor, indices: Tensor) -> Tensor:
    return values.gather(1, indices[..., None].expand(-1, -1, values.shape[2]))
