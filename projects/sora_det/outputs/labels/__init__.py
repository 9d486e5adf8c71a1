"""Detections as labels to correct and train on: YOLO, DOTA, COCO, CVAT and Label Studio."""
