"""Detections as labels to correct and train on: YOLO, COCO, CVAT and Label Studio."""
