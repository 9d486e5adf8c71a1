"""The names of `predict`'s formats, apart from the code so that `--help` imports nothing heavy."""

FORMATS = ("coco", "csv", "yolo", "visdrone", "geojson")
