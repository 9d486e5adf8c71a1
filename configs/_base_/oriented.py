"""The head, assigner and loss for oriented boxes. `--oriented` puts the same parts into any one-stage config."""

from sora_det.registry import OrientedAssigner, OrientedDFLHead, OrientedLoss

oriented_head = dict(
    type=OrientedDFLHead,
    box_prior=0.5,
    assigner=dict(type=OrientedAssigner, topk=10, alpha=0.5, beta=6.0),
    loss=dict(type=OrientedLoss, box_gain=7.5, class_gain=0.5, dfl_gain=1.5, angle_gain=2.0),
)
