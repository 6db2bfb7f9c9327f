"""The one entry to this package: find the records' shape once, then turn blocks of records into examples."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from varprep import digests
from varprep.encode import cautions, engine
from varprep.encode.encoded import Encoded as Encoded
from varprep.encode.encoded import Tally
from varprep.encode.fields import Record, fold, key_for
from varprep.encode.kept import kept_types, read_kept
from varprep.encode.shapes import Layout, find_layout
from varprep.encode.text import encode_texts
from varprep.encode.tokenized import encode_tokenized
from varprep.encode.tokenizer import Tokenizer
from varprep.options.encoding import EncodeOptions


@dataclass(frozen=True)
class Encoder:
    tokenizer: Tokenizer
    options: EncodeOptions
    layout: Layout
    columns: frozenset[str] | None
    kept: dict[str, str]
    fingerprint: str
    facts: dict[str, Any]
    notes: list[str]
    warnings: list[str]

    @property
    def shape(self) -> str:
        return self.layout.shape

    @property
    def kind(self) -> str:
        return self.layout.kind

    def encode(self, records: Sequence[Record]) -> Encoded:
        tally = Tally()
        kept = read_kept(self.kept, records, tally)
        if self.kind == "tokenized":
            examples = encode_tokenized(records, self.layout, self.tokenizer.facts["vocab_size"], tally)
        else:
            literal = self.options.special_tokens == "text"
            examples = encode_texts(
                records, self.layout, self.tokenizer, lambda t: self.tokenizer.engine.encode(t, literal=literal), tally
            )
        return dataclasses.replace(
            examples,
            kept={name: list(map(values.__getitem__, examples.records.tolist())) for name, values in kept.items()},
            bad=[(index, error.reason, error.message) for index, error in sorted(tally.bad.items())],
            empty=sorted(tally.empty),
            counts=dict(+tally.counts),
        )

    def describe(self, counts: Mapping[str, int]) -> list[str]:
        return cautions.describe(counts)


def make_encoder(sample: Sequence[Record], tokenizer: Tokenizer, options: EncodeOptions) -> Encoder:
    layout = find_layout(sample, options)
    kept = kept_types(options.keep, sample, layout.kind)
    keys = set().union(*sample)
    columns = frozenset(key for key in keys if layout.may_read(key) or fold(key) in map(fold, kept))
    used = [key for name in layout.needed if (key := key_for(name, keys))]
    files = {name: digests.of_bytes(content) for name, content in tokenizer.files.items()}
    fingerprint = digests.of_values(files, dataclasses.asdict(options), layout.shape, used, kept)
    facts = {"shape": layout.shape, "columns": used, "engine": f"tokenizers {engine.VERSION}"}
    return Encoder(tokenizer, options, layout, columns, kept, fingerprint, facts, [], list(tokenizer.warnings))
