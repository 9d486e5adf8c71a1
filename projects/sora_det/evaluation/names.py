"""The protocols' names, apart from their code so that the command line starts without NumPy."""

POINTS = "points"
PROTOCOLS = ("visdrone", "coco", "voc", "ultralytics", POINTS)
