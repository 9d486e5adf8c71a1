import shutil
import ssl
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
import rasterio

from helpers.predict_cases import records, save_raster, scene
from sora_det import Detector, UserError
from sora_det.media import rasters
from sora_det.media.pixels import content_stamp, open_pixels
from sora_det.workflows.predict import predict

TILES = {"tiled": True, "blockxsize": 256, "blockysize": 256}


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    if not shutil.which("openssl"):
        pytest.skip("needs openssl")
    key, public = (tmp_path_factory.mktemp("tls") / name for name in ("key.pem", "public.pem"))
    options = (
        "-x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    )
    subprocess.run(
        ["openssl", "req", *options.split(), "-keyout", key, "-out", public], check=True, capture_output=True
    )
    return public, key


@pytest.fixture
def https(tmp_path, monkeypatch, certificate):
    """Serves ranges of `tmp_path`'s files on the loopback interface, at `.address`; `.sent` counts the bytes."""

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(200)
            self.send_header("Content-Length", str((tmp_path / self.path[1:].partition("?")[0]).stat().st_size))
            self.end_headers()

        def do_GET(self):
            path = tmp_path / self.path[1:].partition("?")[0]
            if not path.is_file():
                return self.send_error(404)
            data = path.read_bytes()
            first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
            part = data[first : last + 1]
            self.send_response(206)
            self.send_header("Content-Range", f"bytes {first}-{first + len(part) - 1}/{len(data)}")
            self.send_header("Content-Length", str(len(part)))
            self.send_header("ETag", f'"{hash(data)}"')
            self.end_headers()
            running.sent += self.wfile.write(part)

        def log_message(self, *_):
            pass

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate[0]))
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(*certificate)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as running:
        running.socket = context.wrap_socket(running.socket, server_side=True)
        running.address, running.sent = f"127.0.0.1:{running.server_port}", 0
        threading.Thread(target=running.serve_forever, args=(0.01,), daemon=True).start()
        yield running
        running.shutdown()


def test_only_the_windows_part_is_fetched(tmp_path, https, monkeypatch):
    monkeypatch.setattr(rasters, "_CELL_SIDE", 256)
    pixels = scene(shape=(1536, 1536))
    size = save_raster(tmp_path / "a.tif", pixels, **TILES).stat().st_size
    reader = open_pixels(f"https://{https.address}/a.tif")
    np.testing.assert_array_equal(reader.read(700, 800, 100, 200), pixels[700:800, 800:1000])
    assert reader.gsd == 0.05 and https.sent < size / 8


def test_a_mask_at_the_files_end_is_honoured(tmp_path, https):
    mask = np.tile(np.arange(400) < 200, (400, 1))
    with rasterio.open(save_raster(tmp_path / "a.tif", scene(shape=(400, 400)), **TILES), "r+") as file:
        file.write_mask(mask)
    np.testing.assert_array_equal(open_pixels(f"https://{https.address}/a.tif").valid_mask(400), mask)


def test_detector_and_predict_take_an_address_and_keep_its_key(tmp_path, https, finder, caplog):
    save_raster(tmp_path / "ortho.tif", scene(), **TILES)
    address, out = f"https://me:secret@{https.address}/ortho.tif?key=secret", tmp_path / "out"
    np.testing.assert_allclose(Detector()(address).boxes, [[16, 32, 32, 48]], atol=0.01)
    summary = predict([address, address.replace("ortho", "absent")], out=out, formats=["geojson"])
    assert [each["image_id"] for each in records(out)] == ["ortho"] and (out / "ortho.geojson").exists()
    assert "absent.tif: cannot be fetched (the server answers 404)" in summary.errors[0]
    assert not any(b"secret" in path.read_bytes() for path in out.rglob("*") if path.is_file())
    assert "secret" not in caplog.text


def test_a_changed_file_is_fetched_anew(tmp_path, https):
    address, stamps = f"https://{https.address}/a.tif", set()
    for pixels in (scene(), 255 - scene()):
        save_raster(tmp_path / "a.tif", pixels, **TILES)
        stamps.add(content_stamp(address))
        np.testing.assert_array_equal(open_pixels(address).whole(), pixels)
    assert len(stamps) == 2


def test_what_cannot_be_read_by_window_is_refused(tmp_path, https, server, monkeypatch):
    save_raster(tmp_path / "a.tif", scene(), **TILES)
    (tmp_path / "b.tif").write_text("<VRTDataset/>")
    with pytest.raises(UserError, match="does not send parts"):
        open_pixels(f"http://{server.address}/a.tif")
    with pytest.raises(UserError, match="is not a TIFF"):
        open_pixels(f"https://{https.address}/b.tif")
    monkeypatch.delenv("SSL_CERT_FILE")
    monkeypatch.delenv("CURL_CA_BUNDLE", raising=False)
    with pytest.raises(UserError, match=r"cannot be fetched .*certificate"):
        open_pixels(f"https://{https.address}/a.tif")
