"""JSON Lines, a JSON array, or pretty-printed objects in a row. The content tells which, not the name."""

import io
import json
import re
from collections.abc import Iterable

from varprep.read.blocks import Block
from varprep.read.json_records import all_records, one_record
from varprep.read.lines import cut_lines
from varprep.read.opening import Opened
from varprep.read.records import Records, collect, one_a_line

_OPENS_AND_GOES_ON = re.compile(r'\{\s*"[^"\n]*"\s*:')


def cut(opened: Opened) -> Iterable[Block]:
    if _has_a_record_a_line(opened.stream.peek().decode(errors="replace").lstrip()):
        return cut_lines(opened, parse_lines)
    from varprep.read.json_values import value_blocks

    return value_blocks(opened)


def parse_lines(data: bytes) -> Records:
    # One call for each line: joined into an array, two broken halves could pass for a record.
    if (values := all_records(io.BytesIO(data))) is not None:
        return one_a_line(values)
    lines = io.BytesIO(data).readlines()
    return collect(((number, one_record(line)) for number, line in enumerate(lines, 1) if line.strip()), len(lines))


def _has_a_record_a_line(head: str) -> bool:
    """Broken JSON counts as lines where it can, since there one bad record doesn't hide the next."""
    lines = [line.rstrip() for line in head.split("\n")[:-1] if line.strip()]
    whole = sum(line.startswith("{") and line.endswith("}") for line in lines)
    if head.startswith("["):
        # An array that ends with the first of several lines is one record: a chat's messages, or a bad one.
        first, _, rest = head.partition("\n")
        return first.rstrip().endswith("]") and (whole > 0 or rest.lstrip().startswith("["))
    decoder, start = json.JSONDecoder(), 0
    while start < len(head):
        try:
            end = decoder.raw_decode(head, start)[1]
        except (ValueError, RecursionError):
            # The record is broken or longer than the head. Only pretty-printing indents what follows.
            second = head[start:].split("\n", 2)[1:2]
            spread = bool(second and _OPENS_AND_GOES_ON.match(head, start) and second[0].lstrip()[:1] not in ("", "{"))
            nested = bool(second and second[0][:1].isspace() and head[start:].partition("\n")[0].rstrip()[-1] in "[{")
            return not (spread or nested) or 2 * whole >= len(lines) > 0
        following = len(head) - len(head[end:].lstrip())
        if "\n" in head[start:end]:
            return 2 * whole > len(lines)
        if not start and head[following : following + 1] in ("{", ",") and "\n" not in head[end:following]:
            return False
        start = following
    return True
