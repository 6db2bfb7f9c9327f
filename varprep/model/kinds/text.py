"""Plain text, as for pretraining."""

from varprep.model.kinds.base import ExampleKind


class Text(ExampleKind):
    noun = "text"
    overflow_rules = ("split", *ExampleKind.overflow_rules)
    is_plain = mixes_with_text = True
