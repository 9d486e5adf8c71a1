"""From a flight's photos to each object once: aligning the photos, merging sightings, and reviewing the result."""
