import numpy as np
import pytest
import rasterio
import rasterio.shutil

from helpers.predict_cases import UTM, save_photo, save_raster, scene
from sora_det import Detector, UserError
from sora_det.inference.inputs import as_reader
from sora_det.inference.sources import find_sources
from sora_det.media.pixels import content_stamp, open_pixels

PICTURE = scene([(56, 32, 0)])


def source(name, left, band, width=64, extra=""):
    return (
        f'<ComplexSource><SourceFilename relativeToVRT="1">{name}</SourceFilename><SourceBand>{band}</SourceBand>'
        '<SrcRect xOff="0" yOff="0" xSize="64" ySize="96"/>'
        f'<DstRect xOff="{left}" yOff="0" xSize="{width}" ySize="96"/>{extra}</ComplexSource>'
    )


def write_vrt(path, content, attributes=""):
    """`content(band)` is what each of three bands holds."""
    bands = "".join(
        f'<VRTRasterBand dataType="Byte" band="{band}" {attributes}>{content(band)}</VRTRasterBand>'
        for band in (1, 2, 3)
    )
    place = "<SRS>EPSG:32633</SRS><GeoTransform>500000, 0.05, 0, 5000000, 0, -0.05</GeoTransform>"
    path.write_text(f'<VRTDataset rasterXSize="192" rasterYSize="96">{place}{bands}</VRTDataset>')
    return path


@pytest.fixture
def mosaic(tmp_path):
    save_raster(tmp_path / "west & co.tif", PICTURE[:, :64])
    save_photo(tmp_path / "more/east.png", PICTURE[:, 64:])

    def content(band):
        return f"<NoDataValue>0</NoDataValue>{source('west &amp; co.tif', 0, band)}{source('more/east.png', 64, band)}"

    return write_vrt(tmp_path / "all.vrt", content)


def test_a_mosaic_is_one_raster(mosaic, finder):
    reader = open_pixels(mosaic)
    np.testing.assert_array_equal(reader.read(10, 50, 70, 30), PICTURE[10:80, 50:80])
    assert reader.read(0, 128, 96, 64) is None and reader.georeference.transform == UTM["transform"]
    np.testing.assert_allclose(Detector()(mosaic).boxes, [[56, 32, 72, 48]], atol=0.01)


def test_a_mosaics_parts_are_not_counted_twice(mosaic):
    save_photo(mosaic.with_name("other.png"))
    assert [each.name for each in find_sources([mosaic.parent])[0]] == ["all", "other"]
    save_raster(mosaic.with_name("wide.tif"), PICTURE)
    write_vrt(mosaic.with_name("crop.vrt"), lambda band: source("wide.tif", 0, band))
    assert [each.name for each in find_sources([mosaic.parent])[0]] == ["all", "crop", "other", "wide"]
    stamp = content_stamp(mosaic)
    save_raster(mosaic.with_name("west & co.tif"), PICTURE[:, 64:], compress="lzw")
    assert content_stamp(mosaic) != stamp


def test_resampling_scaling_and_nesting_are_as_in_gdal(mosaic):
    def content(band):
        return source("all.vrt", 0, 4 - band, 40, "<ScaleRatio>0.5</ScaleRatio>") + source(
            "more/east.png", 30, band, 99
        )

    path = write_vrt(mosaic.with_name("outer.vrt"), content)
    with rasterio.open(path) as file:
        np.testing.assert_array_equal(open_pixels(path).whole(), np.moveaxis(file.read(), 0, 2))


def test_a_stack_of_bands_of_several_types(mosaic):
    mosaic.write_text(mosaic.read_text().replace('"Byte" band="2"', '"UInt16" band="2"'))
    np.testing.assert_array_equal(open_pixels(mosaic, value_range=(0, 255)).read(0, 0, 96, 128), PICTURE)


def test_a_vrt_that_gdal_wrote_keeps_its_mask(tmp_path):
    mask = np.tile(np.arange(128) < 64, (96, 1))
    rasterio.shutil.copy(save_raster(tmp_path / "a.tif", PICTURE, mask=mask), tmp_path / "a.vrt", driver="VRT")
    reader = open_pixels(tmp_path / "a.vrt")
    np.testing.assert_array_equal(reader.valid_mask(128), mask)
    np.testing.assert_array_equal(reader.read(0, 0, 96, 64), PICTURE[:, :64])


def test_a_vrt_reads_nothing_but_local_rasters(tmp_path, server, monkeypatch):
    monkeypatch.setenv("GDAL_VRT_ENABLE_PYTHON", "YES")
    address, ran = f"/vsicurl/http://{server.address}/a.tif", tmp_path / "ran"
    (tmp_path / "notes.txt").write_text("private " * 4000)
    write_vrt(tmp_path / "inner.tif", lambda band: source(address, 0, band))
    with rasterio.open(save_raster(tmp_path / "linked.tif", PICTURE), "r+") as file:
        file.update_tags(ns="OVERVIEWS", OVERVIEW_FILE=address)
    code = (
        "<PixelFunctionType>f</PixelFunctionType><PixelFunctionLanguage>Python</PixelFunctionLanguage>"
        f"<PixelFunctionCode>open({str(ran)!r}, 'w')</PixelFunctionCode>"
    )
    names = (address, address[9:], "notes.txt", "inner.tif", "linked.tif", "a.vrt", "absent.tif")
    cases = [(source(name, 0, 1, 16), "") for name in names]
    cases.append((code, 'SUBCLASS="VRTDerivedRasterBand"'))
    cases.append(('<SourceFilename relativeToVRT="1">notes.txt</SourceFilename>', 'subClass="VRTRawRasterBand"'))
    for content, attributes in cases:
        with pytest.raises(UserError, match=r"(a\.vrt|inner\.tif): "):
            open_pixels(write_vrt(tmp_path / "a.vrt", lambda band, text=content: text, attributes)).whole()
    with pytest.raises(UserError, match="is a VRT"):
        as_reader((tmp_path / "a.vrt").read_bytes())
    assert server.requests == [] and not ran.exists()
