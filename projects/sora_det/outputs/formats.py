"""The names of `predict`'s formats, apart from the code so that `--help` imports nothing heavy."""

LAYER_FORMATS = ("gpkg", "geojson", "kml")
FORMATS = ("csv", *LAYER_FORMATS, "coco", "yolo", "dota", "cvat", "labelstudio", "visdrone")
