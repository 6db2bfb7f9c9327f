"""The way into this package: find the records' shape once, then turn blocks of records into examples."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from varprep.base import digests
from varprep.encode import advice, masks
from varprep.encode.chat import Template, load_template
from varprep.encode.chat.shield import shield_for, turn_markers
from varprep.encode.drafts import draft_records
from varprep.encode.encoded import Encoded, Tally
from varprep.encode.marked import mark_chats, mark_plain
from varprep.encode.records import cautions
from varprep.encode.records.dialogues import is_written_as_chat
from varprep.encode.records.fields import Record, fold
from varprep.encode.records.kept import kept_types, read_kept
from varprep.encode.records.shapes import RecordSchema, find_schema
from varprep.encode.text import Encode, encode_texts
from varprep.encode.tokenized import encode_tokenized
from varprep.encode.tokenizer import engine
from varprep.encode.tokenizer.accelerator import Accelerator, load_accelerator
from varprep.encode.tokenizer.finding import TOKENIZER
from varprep.encode.tokenizer.loading import Tokenizer
from varprep.encode.tokenizer.offsets import ruler_for
from varprep.errors import UsageError
from varprep.options.encoding import EncodeOptions

__all__ = ["Encoded", "Encoder", "make_encoder"]

_VOTERS = 1000
"""The records that decide the shape. Later ones that don't fit it are bad records."""


@dataclass(frozen=True)
class Encoder:
    """It can be pickled. What is compiled stays with the process, and is compiled again where it is missing."""

    tokenizer: Tokenizer
    options: EncodeOptions
    schema: RecordSchema
    template: Template | None
    turn_markers: frozenset[str]
    columns: frozenset[str] | None
    """The keys that it may read, as the sample writes them."""
    kept: dict[str, str]
    """The type of each kept column."""
    fingerprint: str
    """A digest of all that decides the result of `encode`."""
    facts: dict[str, Any]
    notes: list[str]
    warnings: list[str]

    @property
    def shape(self) -> str:
        return self.schema.shape

    @property
    def kind(self) -> str:
        """One of "text", "tokenized", "supervised", "pairs" and "unpaired"."""
        return self.schema.kind

    def encode(self, records: Sequence[Record]) -> Encoded:
        """The records' examples. A bad record is reported in the result, never raised."""
        tally = Tally()
        kept = read_kept(self.kept, records, tally)
        accelerator = _accelerator(self.tokenizer, self.options, self.schema)
        literal = self.options.special_tokens == "text" and not self.template
        encode = functools.partial((accelerator or self.tokenizer.engine).encode, literal=literal)
        if self.kind == "tokenized":
            examples = encode_tokenized(records, self.schema, self.tokenizer.facts["vocab_size"], tally)
        elif self.kind == "text":
            examples = encode_texts(records, self.schema, self.tokenizer, encode, tally)
        else:
            examples = self._encode_answers(records, encode, literal, tally)
        if self.options.special_tokens:
            parsed = tally.counts.pop(cautions.PARSED, 0)
            tally.counts[cautions.UNAVOIDABLE] = parsed if literal else 0
            tally.counts[cautions.SHIELDED] = 0
        if accelerator and accelerator.has_differed:
            tally.counts[cautions.ACCELERATOR] = len(records)
        return dataclasses.replace(
            examples,
            kept={name: list(map(values.__getitem__, examples.records.tolist())) for name, values in kept.items()},
            bad=[(index, error.reason, error.message) for index, error in sorted(tally.bad.items())],
            empty=tally.empty,
            counts=dict(+tally.counts),
        )

    def _encode_answers(self, records: Sequence[Record], encode: Encode, literal: bool, tally: Tally) -> Encoded:
        shields = self.template and self.options.special_tokens != "parse"
        shield = shield_for(self.tokenizer.files[TOKENIZER], self.turn_markers) if shields else None
        drafts = draft_records(records, self.schema, self.options, self.template, shield, tally)
        if self.template:
            marked = mark_chats(drafts, self.tokenizer, encode, shield, tally)
        else:
            marked = mark_plain(drafts, self.tokenizer, encode, literal, tally)
        if self.kind == "pairs":
            return masks.pairs(marked)
        if self.kind == "unpaired":
            return masks.unpaired(marked, drafts.labels)
        return masks.supervised(marked, train_all=self.options.train_on == "all")


def make_encoder(sample: Sequence[Record], tokenizer: Tokenizer, options: EncodeOptions) -> Encoder:
    """An encoder for records like those of `sample`. It starts no thread, so the process may fork afterwards."""
    schema = find_schema(sample[:_VOTERS], options)
    kept = kept_types(options.keep, sample, schema.kind)
    template = _template(sample[:_VOTERS], schema, tokenizer, options)
    accelerator = _accelerator(tokenizer, options, schema)
    if schema.answers or template:
        ruler_for(tokenizer.engine, options.special_tokens == "text" and not template)  # once, for all workers
    keys = set().union(*sample)
    read = {*map(fold, schema.needed), *(schema.optional if template or not schema.answers else ())}
    facts: dict[str, Any] = {
        "shape": schema.shape,
        "columns": sorted(key for key in keys if fold(key) in read),
        "template": template and template.digest,
        "date": template and template.date,
        "engine": f"tokenizers {engine.VERSION}",
        "accelerator": accelerator and accelerator.name,
    }
    fingerprint = digests.of_values(
        {name: digests.of_bytes(content) for name, content in tokenizer.files.items()},
        # Where the files came from doesn't matter.
        vars(options) | dict.fromkeys(["tokenizer", "revision", "chat_template"]),
        vars(schema) | {"rivals": schema.rivals is not None},
        kept,
        facts,
    )
    notes, warnings = advice.unused_columns(sample[:_VOTERS], schema, [*facts["columns"], *kept])
    return Encoder(
        tokenizer,
        options,
        schema,
        template,
        turn_markers(template, tokenizer.engine) if template else frozenset(),
        frozenset(key for key in keys if schema.may_read(key) or fold(key) in map(fold, kept)),
        kept,
        fingerprint,
        facts,
        [
            advice.found(schema, facts["columns"], is_chat=bool(template)),
            *notes,
            *advice.engine_notes(schema, accelerator),
        ],
        [
            *tokenizer.warnings,
            *(template.warnings if template else advice.without_template(sample[:_VOTERS], schema, tokenizer)),
            *warnings,
            *advice.unused_flags(schema, options, is_chat=bool(template)),
        ],
    )


def _accelerator(tokenizer: Tokenizer, options: EncodeOptions, schema: RecordSchema) -> Accelerator | None:
    is_wanted = options.accelerator == "auto" and schema.kind != "tokenized"
    return load_accelerator(tokenizer.files[TOKENIZER]) if is_wanted else None


def _template(
    sample: Sequence[Record], schema: RecordSchema, tokenizer: Tokenizer, options: EncodeOptions
) -> Template | None:
    if schema.kind in ("text", "tokenized"):
        return None
    votes = [is_written_as_chat(record, schema) for record in sample]
    if not options.as_chat and 2 * sum(votes) < len(votes):
        if options.system is not None:
            raise UsageError("--system is for chats, and these prompts are plain text. Add --as-chat.")
        return None
    return load_template(
        tokenizer.files,
        tokens=tokenizer.roles,
        added_tokens=[token.content for token in tokenizer.engine.added.values()],
        arguments=options.template_arg if isinstance(options.template_arg, Mapping) else {},
        name=str(options.chat_template or tokenizer.name),
    )
