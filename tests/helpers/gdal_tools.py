"""GDAL's own command-line tools, as an independent reader of what we write."""

import csv
import io
import shutil
import subprocess

import pytest

needs_gdal = pytest.mark.skipif(not shutil.which("ogr2ogr"), reason="needs GDAL's command-line tools")


def gdal(*command, text=None):
    """The tool's output. A warning fails the test."""
    done = subprocess.run(command, input=text, capture_output=True, encoding="utf-8", check=True)
    assert not done.stderr
    return done.stdout


def features(path, *options):
    """A layer's rows as text, with the geometry under `WKT`."""
    table = gdal("ogr2ogr", "-f", "CSV", "/vsistdout/", path, "-lco", "GEOMETRY=AS_WKT", *options)
    return list(csv.DictReader(io.StringIO(table)))
