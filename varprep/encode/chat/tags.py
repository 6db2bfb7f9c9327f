"""Honours a template's `generation` blocks."""

from varprep.encode.chat.markup import Stops
from varprep.encode.chat.trace import Span


def narrow_to_tags(text: str, spans: list[Span], tags: list[tuple[int, int]], stops: Stops) -> list[Span]:
    """Keep what `generation` blocks cover, and the stop token of any turn that has one of them."""
    tokens = [ending[: len(ending) - after] for ending, after in stops.endings] + list(stops.ahead)
    narrowed: list[Span] = []
    for index, start, end in spans:
        kept = [(max(start, left), min(end, right)) for left, right in tags if left <= end and right >= start]
        if not kept:
            continue
        kept.append((end - max((len(stop) for stop in tokens if text.endswith(stop, start, end)), default=0), end))
        for left, right in sorted(kept):
            if narrowed and narrowed[-1][0] == index and not text[narrowed[-1][2] : left].strip():
                narrowed[-1] = (index, narrowed[-1][1], max(right, narrowed[-1][2]))
            elif left < right:
                narrowed.append((index, left, right))
    return narrowed
