"""A raster at an `http` or `https` address, such as a COG, which GDAL reads in ranges of bytes."""

from __future__ import annotations

import os
import ssl
import zlib
from base64 import b64encode
from functools import lru_cache
from http.client import HTTPException, HTTPResponse
from typing import Any
from urllib import request
from urllib.error import HTTPError
from urllib.parse import quote, unquote, urlsplit

from sora_det.common.errors import UserError
from sora_det.common.limits import MAX_SILENCE_SECONDS
from sora_det.media.image_headers import TIFF_STARTS
from sora_det.media.locations import public_name

_DOWNLOAD = "Download the file, and give its path."


def remote_stamp(address: str) -> str:
    """A text that changes when the file does. Raises unless the address gives parts of a TIFF."""
    name = public_name(address)
    if not address.lower().startswith(("http:", "https:")):
        raise UserError(f"{name}: is not an https address. Give the raster's https address, or download it.")
    try:
        with _ask(address, "GET", {"Range": "bytes=0-3"}) as answer:
            start, status, headers = answer.read(4), answer.status, answer.headers
    except (OSError, HTTPException, ValueError) as error:
        # Only the cause is shown, since the error may hold the whole address with its key.
        reason = getattr(error, "reason", error)
        cause = getattr(reason, "verify_message", None) or getattr(reason, "strerror", None) or type(reason).__name__
        cause = f"the server answers {error.code}" if isinstance(error, HTTPError) else cause
        raise UserError(f"{name}: cannot be fetched ({cause}). Check the address.") from None
    if start not in TIFF_STARTS:
        raise UserError(f"{name}: is not a TIFF, and only those are read from an address. {_DOWNLOAD}")
    if status != 206:
        raise UserError(f"{name}: its server does not send parts of a file (range requests). {_DOWNLOAD}")
    return " ".join(headers.get(key, "") for key in ("Content-Range", "ETag", "Last-Modified"))


def gdal_address(address: str) -> tuple[str, dict[str, Any]]:
    """GDAL's name for the file as it is now, and its settings."""
    # GDAL caches by address for as long as the process lives. The fragment, which is not sent, tells versions apart.
    parts = urlsplit(_quoted(address))._replace(fragment=f"{zlib.crc32(remote_stamp(address).encode()):x}")
    settings = {
        "GDAL_HTTP_CONNECTTIMEOUT": MAX_SILENCE_SECONDS,
        "GDAL_HTTP_LOW_SPEED_TIME": MAX_SILENCE_SECONDS,
        "GDAL_HTTP_LOW_SPEED_LIMIT": 1,
        "GDAL_HTTP_MAX_RETRY": 3,
        "GDAL_HTTP_RETRY_DELAY": 1,
        "GDAL_HTTP_MERGE_CONSECUTIVE_RANGES": "YES",
        "GDAL_INGESTED_BYTES_AT_OPEN": 1 << 16,
        "CPL_VSIL_CURL_USE_HEAD": _answers_head(address),
    }
    authorities = {"GDAL_CURL_CA_BUNDLE": _authorities()} if _authorities() else {}
    return f"/vsicurl/{parts.geturl()}", settings | authorities


def _answers_head(address: str) -> bool:
    """A signed address is valid for GET alone. GDAL then learns the size by starting a download."""
    try:
        with _ask(address, "HEAD", {}) as answer:
            return "Content-Length" in answer.headers
    except (OSError, HTTPException):
        return False


def _ask(address: str, method: str, headers: dict[str, str]) -> HTTPResponse:
    parts = urlsplit(_quoted(address))
    plain = parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl()
    asked = request.Request(plain, headers={"User-Agent": "sora-det", **headers}, method=method)
    if parts.username:
        login = unquote(f"{parts.username}:{parts.password or ''}")
        asked.add_unredirected_header("Authorization", f"Basic {b64encode(login.encode()).decode()}")
    return _opener(_authorities()).open(asked, timeout=MAX_SILENCE_SECONDS)


@lru_cache(1)
def _opener(authorities: str | None) -> request.OpenerDirector:
    return request.build_opener(request.HTTPSHandler(context=ssl.create_default_context(cafile=authorities)))


def _authorities() -> str | None:
    """The file of certificate authorities that the user has named."""
    return next(filter(None, map(os.environ.get, ("SSL_CERT_FILE", "CURL_CA_BUNDLE"))), None)


def _quoted(address: str) -> str:
    return quote(address, safe="%/:=&?~#+!$,;'@()*[]")
