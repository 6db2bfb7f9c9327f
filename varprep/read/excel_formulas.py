"""The formulas of an .xlsx sheet that were saved with no value, as libraries write them. calamine gives empty cells."""

import posixpath
import re
import zipfile
from collections.abc import Iterator
from typing import IO
from xml.etree import ElementTree

from varprep.read.opening import CHUNK

_FORMULA = re.compile(rb"<(?:\w+:)?f[ >/]")
_UNSAVED = re.compile(
    rb'<(?:\w+:)?c r="([A-Z]+)(\d+)"(?![^>]*t="str")[^>/]*>\s*'  # t="str" marks a result, which may be empty text
    rb"<(?:\w+:)?f(?:[^>]*/>|[^>]*>[^<]*</[\w:]+>)\s*"
    rb"(?:<(?:\w+:)?v\s*/>|<(?:\w+:)?v></[\w:]+>)?\s*</(?:\w+:)?c>"
)


def unsaved_formulas(file: IO[bytes], sheet_name: str) -> dict[int, list[int]]:
    """For each row that has some, their columns. Both count from 0. Other kinds of workbook give none."""
    found: dict[int, list[int]] = {}
    if not zipfile.is_zipfile(file):
        return found
    with zipfile.ZipFile(file) as archive:
        if (path := _path_of_sheet(archive, sheet_name)) is None:
            return found
        with archive.open(path) as sheet:
            for rows in filter(_FORMULA.search, _whole_rows(sheet)):
                for letters, number in _UNSAVED.findall(rows):
                    found.setdefault(int(number) - 1, []).append(_column_index(letters))
    return found


def _path_of_sheet(archive: zipfile.ZipFile, name: str) -> str | None:
    if "xl/workbook.xml" not in archive.namelist():
        return None
    sheets = ElementTree.fromstring(archive.read("xl/workbook.xml")).iterfind(".//{*}sheet")
    ids = [value for one in sheets if one.get("name") == name for key, value in one.items() if key.endswith("}id")]
    for link in ElementTree.fromstring(archive.read("xl/_rels/workbook.xml.rels")):
        if link.get("Id") in ids:
            path = posixpath.join("/xl", link.get("Target", "")).lstrip("/")
            return path if path in archive.namelist() else None
    return None


def _whole_rows(sheet: IO[bytes]) -> Iterator[bytes]:
    """The sheet's XML in pieces that end where a row does."""
    rest = b""
    while chunk := sheet.read(max(CHUNK, len(rest))):
        rows, _, rest = (rest + chunk).rpartition(b"row>")
        yield rows


def _column_index(letters: bytes) -> int:
    number = 0
    for letter in letters:
        number = 26 * number + letter - ord("A") + 1
    return number - 1
