"""The loss as its definition reads: every box against every anchor, one image at a time, with dense targets."""

import torch
from torch.nn import functional as F
from torchvision.ops import complete_box_iou_loss


def inside(boxes, anchors, least):
    """(N, A): the anchors strictly inside each box, once it is widened to `least`."""
    boxes = boxes.double()
    centres, sides = (boxes[:, :2] + boxes[:, 2:]) / 2, (boxes[:, 2:] - boxes[:, :2]).clamp(min=least)
    return ((anchors[None, :, :2] - centres[:, None]).abs() < sides[:, None] / 2).all(2)


def assign(predicted, scores, anchors, boxes, labels, min_weight):
    """(N, A) weights."""
    count, total = len(boxes), len(anchors)
    pairs = predicted.repeat(count, 1), boxes.repeat_interleave(total, 0)
    ciou = 1 - complete_box_iou_loss(*pairs).reshape(count, total)
    u = ciou.clamp(min=0)
    t = scores[:, labels].T ** 0.5 * u**6
    candidates = inside(boxes, anchors, 2 * anchors[0, 2])
    merit = torch.where(ciou > 0, t, ciou).tolist()
    picks = [sorted(row.nonzero()[:, 0].tolist(), key=lambda a: -merit[n][a])[:10] for n, row in enumerate(candidates)]

    def settle(claims):
        owners = {}
        for n, a in claims:
            if a not in owners or u[n, a] > u[owners[a], a]:
                owners[a] = n
        return owners

    def held(n):
        return [a for a in picks[n] if owner[a] == n]

    owner = settle((n, a) for n in range(count) for a in picks[n])
    if min_weight:
        needed = {a for n in range(count) for a in held(n)[:1]}
        owner |= settle(
            (n, a) for n in range(count) if not held(n) for a in [a for a in picks[n] if a not in needed][:1]
        )
    weights = torch.zeros(count, total)
    for n in range(count):
        if mine := held(n):
            weights[n, mine] = t[n, mine] * u[n, mine].max() / (t[n, mine].max() + 1e-9)
            weights[n, mine[0]] = weights[n, mine[0]].clamp(min=min_weight)
    return weights


def dense_loss(predictions, ground_truths, min_weight):
    anchors = predictions.anchors
    cls = box = dfl = total = 0
    for box_logits, class_logits, ground_truth in zip(
        predictions.box_logits, predictions.class_logits, ground_truths, strict=True
    ):
        boxes, labels, ignored = map(torch.from_numpy, ground_truth[:3])
        bins = box_logits.reshape(-1, 4, 16)
        left, top, right, bottom = (bins.softmax(2) @ torch.arange(16.0) * anchors[:, 2:]).T
        x, y, stride = anchors.T
        predicted = torch.stack([x - left, y - top, x + right, y + bottom], 1)
        weights = assign(predicted.detach(), class_logits.detach().sigmoid(), anchors, boxes, labels, min_weight)
        n, a = weights.nonzero().T
        w = weights[n, a]
        target = torch.zeros_like(class_logits)
        target[a, labels[n]] = w
        counted = ~inside(ignored, anchors, 2 * anchors[0, 2]).any(0) | (weights > 0).any(0)
        cls += F.binary_cross_entropy_with_logits(class_logits[counted], target[counted], reduction="sum")
        box += (complete_box_iou_loss(predicted[a], boxes[n]) * w).sum()
        x1, y1, x2, y2 = boxes[n].T
        distance = (torch.stack([x[a] - x1, y[a] - y1, x2 - x[a], y2 - y[a]], 1) / stride[a, None]).clamp(0, 14.99)
        low, logits = distance.long(), bins[a].transpose(1, 2)
        entropy = F.cross_entropy(logits, low, reduction="none") * (low + 1 - distance)
        entropy += F.cross_entropy(logits, low + 1, reduction="none") * (distance - low)
        dfl += (entropy.mean(1) * w).sum()
        total += w.sum()
    scale = len(ground_truths) / max(total, 1)
    return {"loss_box": 7.5 * box * scale, "loss_cls": 0.5 * cls * scale, "loss_dfl": 1.5 * dfl * scale}
