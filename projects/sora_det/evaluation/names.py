"""The protocols' names, apart from their code so that the command line starts without NumPy."""

DOTA, POINTS = "dota", "points"
PROTOCOLS = ("visdrone", "coco", "voc", "ultralytics", DOTA, POINTS)
