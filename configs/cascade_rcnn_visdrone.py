"""Cascade R-CNN on VisDrone: Faster R-CNN with three box heads, trained at IoU 0.5, 0.6 and 0.7."""

from mmengine.config import read_base

with read_base():
    from .faster_rcnn_visdrone import *

model.rpn_head.update(loss_bbox=dict(type="SmoothL1Loss", beta=1 / 9))
model.roi_head.update(type="CascadeRoIHead", num_stages=3, stage_loss_weights=[1.0, 0.5, 0.25])
model.roi_head.bbox_head = [
    dict(
        type="Shared2FCBBoxHead",
        in_channels=256,
        fc_out_channels=1024,
        reg_class_agnostic=True,
        bbox_coder=dict(type="DeltaXYWHBBoxCoder", target_stds=spread),
    )
    for spread in ([0.1, 0.1, 0.2, 0.2], [0.05, 0.05, 0.1, 0.1], [0.033, 0.033, 0.067, 0.067])
]
model.train_cfg.rcnn = [
    dict(
        assigner=dict(type="ChunkedMaxIoUAssigner", pos_iou_thr=iou, neg_iou_thr=iou, match_low_quality=False),
        sampler=dict(type="RandomSampler", num=1024, pos_fraction=0.25),
        pos_weight=-1,
    )
    for iou in (0.5, 0.6, 0.7)
]
