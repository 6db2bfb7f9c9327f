"""Text from the data, with nothing in it that is invisible, acts on a terminal or passes for a mark."""

import re

from varprep.base import words

GUTTER = "┃"
MARK = re.compile("([↵⇥␣]|⟨[^⟩]*⟩)")
"""Matches the marks that `visible` puts in place of invisible characters."""

_HIDDEN = re.compile(f"[{GUTTER}↵⇥␣⟨⟩\u2329\u232a\u00ad\u200b\u2060-\u2064\ufeff\U000e0000-\U000e007f]")
_UNUSUAL = re.compile("[^\n\t -~]")
_LAST_SPACES = re.compile(r"(?<! ) +\Z")


def visible(text: str) -> str:
    """A line ends in ↵, a tab is ⇥, a space at the very end is ␣, and any other hidden character is ⟨its escape⟩."""
    text = _UNUSUAL.sub(_spelt, text).replace("\t", "⇥").replace("\n", "↵\n")
    return _LAST_SPACES.sub(lambda spaces: "␣" * len(spaces[0]), text)


def one_line(text: str) -> str:
    return visible(text).replace("\n", "")


def _spelt(match: re.Match[str]) -> str:
    if _HIDDEN.match(match[0]) or words.printable(match[0]) != match[0]:
        return f"⟨{match[0].encode('unicode_escape').decode()}⟩"
    return match[0]
