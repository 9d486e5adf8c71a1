"""Telling paths from addresses, and showing either without its secrets."""

from __future__ import annotations

import os
import re
from pathlib import Path

_ADDRESS = re.compile(r"([a-zA-Z][a-zA-Z0-9+]+://)([^?#]*)(.*)", re.DOTALL)


def is_address(location: str) -> bool:
    return _ADDRESS.match(location) is not None


def identity(location: str) -> str:
    """The same however a source is named. A link to a file is a source of its own, with results under its name."""
    folder, name = os.path.split(location)
    return location if is_address(location) else os.path.join(os.path.realpath(folder), name)


def public_name(location: str | Path) -> str:
    """A source as messages and results show it: an address without its password and query, which may hold a key."""
    if address := _ADDRESS.match(str(location)):
        scheme, place, query = address.groups()
        # An @ after ? or # leaves open which side of it is the secret.
        return printable(scheme + ("" if "@" in query else place.rpartition("@")[2]))
    return printable(str(location))


def printable(text: str) -> str:
    """Text with a file name in it, fit to be written as UTF-8."""
    return os.fsencode(text).decode(errors="replace")
