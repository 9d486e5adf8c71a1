"""A raster at an `http` or `https` address, such as a COG, which GDAL reads in ranges of bytes."""

from __future__ import annotations

import os
import ssl
from base64 import b64encode
from http.client import HTTPException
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
    try:
        parts = urlsplit(_quoted(address))
        if parts.scheme not in ("http", "https"):
            raise UserError(f"{name}: is not an https address. Give the raster's https address, or download it.")
        asked = request.Request(parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl())
        asked.add_header("Range", "bytes=0-3")
        asked.add_header("User-Agent", "sora-det")
        if parts.username:
            login = unquote(f"{parts.username}:{parts.password or ''}")
            asked.add_unredirected_header("Authorization", f"Basic {b64encode(login.encode()).decode()}")
        opener = request.build_opener(request.HTTPSHandler(context=ssl.create_default_context(cafile=_authorities())))
        with opener.open(asked, timeout=MAX_SILENCE_SECONDS) as answer:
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
    """GDAL's name for the file, and its settings."""
    settings = {
        "GDAL_HTTP_CONNECTTIMEOUT": MAX_SILENCE_SECONDS,
        "GDAL_HTTP_LOW_SPEED_TIME": MAX_SILENCE_SECONDS,
        "GDAL_HTTP_LOW_SPEED_LIMIT": 1,
        "GDAL_HTTP_MAX_RETRY": 3,
        "GDAL_HTTP_RETRY_DELAY": 1,
        "GDAL_HTTP_MERGE_CONSECUTIVE_RANGES": "YES",
        "GDAL_INGESTED_BYTES_AT_OPEN": 1 << 16,
        "CPL_VSIL_CURL_USE_HEAD": "NO",  # a signed address is valid for GET alone
    }
    authorities = {"GDAL_CURL_CA_BUNDLE": _authorities()} if _authorities() else {}
    return f"/vsicurl/{urlsplit(_quoted(address))._replace(fragment='').geturl()}", settings | authorities


def _authorities() -> str | None:
    """The file of certificate authorities that the user has named."""
    return next(filter(None, map(os.environ.get, ("SSL_CERT_FILE", "CURL_CA_BUNDLE"))), None)


def _quoted(address: str) -> str:
    return quote(address, safe="%/:=&?~#+!$,;'@()*[]")
