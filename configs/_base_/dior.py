"""DIOR with horizontal boxes, on its official division: trainval to train on, test to score.

A tenth of trainval is held out to choose the best epoch and the thresholds, so that test chooses nothing.
"""

dior_classes = [
    "airplane",
    "airport",
    "baseballfield",
    "basketballcourt",
    "bridge",
    "chimney",
    "dam",
    "Expressway-Service-area",
    "Expressway-toll-station",
    "golffield",
    "groundtrackfield",
    "harbor",
    "overpass",
    "ship",
    "stadium",
    "storagetank",
    "tenniscourt",
    "trainstation",
    "vehicle",
    "windmill",
]
dior_data = dict(data_root="data/DIOR", roles=dict(train="trainval", val=None))
