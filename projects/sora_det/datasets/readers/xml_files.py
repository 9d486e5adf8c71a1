"""Parsing XML without entities, and with errors that name the line."""

from __future__ import annotations

import codecs
from collections.abc import Iterator
from contextlib import contextmanager
from xml.etree import ElementTree
from xml.parsers import expat

from sora_det.common.errors import UserError
from sora_det.common.limits import MAX_TEXT_BYTES
from sora_det.common.reading import read_file


def read_xml(path: str, limit: int = MAX_TEXT_BYTES) -> tuple[bytes, int]:
    """A file's bytes from its first tag on, and the number of lines before that."""
    data = read_file(path, limit)
    body = data.removeprefix(codecs.BOM_UTF8).lstrip()
    return body, data.count(b"\n", 0, len(data) - len(body))


def parse_tree(path: str) -> ElementTree.Element:
    body, skipped = read_xml(path)
    try:
        if b"<!" in body or b"\0" in body:  # may declare entities
            stream_parser().Parse(body, True)
        return ElementTree.fromstring(body)
    except (SyntaxError, expat.ExpatError, ValueError, LookupError):
        with naming_xml(path, skipped):
            raise


def stream_parser() -> expat.XMLParserType:
    """A parser that stops at the first declaration of an entity."""

    def refuse(name: str, *_: object) -> None:
        raise ValueError(name)

    parser = expat.ParserCreate()
    parser.EntityDeclHandler = refuse
    parser.buffer_text = True
    return parser


@contextmanager
def naming_xml(path: str, skipped_lines: int) -> Iterator[None]:
    """Turn a parser's errors into UserErrors."""
    try:
        yield
    except (ElementTree.ParseError, expat.ExpatError) as error:
        line = skipped_lines + (error.lineno if isinstance(error, expat.ExpatError) else error.position[0])
        fault = expat.ErrorString(error.code)
        raise UserError(
            f"{path}, line {line}: is not valid XML ({fault}). Correct it, and save it as UTF-8."
        ) from error
    except (ValueError, LookupError) as error:
        raise UserError(
            f"{path}: declares entities or an encoding that is not read ({error}). Save it as plain XML in UTF-8."
        ) from error
