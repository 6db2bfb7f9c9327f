"""Plain text, as for pretraining."""

from varprep.model.kinds.example_kind import ExampleKind


class Text(ExampleKind):
    noun = "text"
    overflow_rules = ("split", *ExampleKind.overflow_rules)
    overflow_summary = (
        "Longer text is split and loses nothing. With --overflow truncate it would lose the tokens beyond."
    )
    is_plain = mixes_with_text = True
