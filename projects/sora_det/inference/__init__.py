"""Running a detector on photos, rasters and video."""
