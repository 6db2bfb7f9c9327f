"""The way into this package: find the records' shape once, then turn blocks of records into examples."""

import dataclasses
import functools
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from varprep.base import digests
from varprep.base.arrays import Ints
from varprep.base.frozen import frozen
from varprep.encode import summary_lines
from varprep.encode.chat import Template, has_template
from varprep.encode.chat.shield import shield_for, turn_markers
from varprep.encode.encoded import Encoded, Tally
from varprep.encode.images.image_rules import ImageRules, expects_images, with_processor_template
from varprep.encode.images.loading import ImageLoader
from varprep.encode.plain_text import Encode, encode_texts
from varprep.encode.records import counted_warnings
from varprep.encode.records.field_values import Record, fold, keys_in
from varprep.encode.records.image_fields import names_images
from varprep.encode.records.kept_columns import kept_types, read_kept
from varprep.encode.records.keys import snake_case
from varprep.encode.records.label_column import read_labels
from varprep.encode.records.mapping import MappedRecords, RecordMap
from varprep.encode.records.shapes import RecordSchema, find_schema
from varprep.encode.records.token_columns import token_channels
from varprep.encode.records.unused_columns import ColumnRule
from varprep.encode.records.unused_keys import ignored_names
from varprep.encode.records.weight_column import WEIGHTLESS, check_weight_column, read_weights
from varprep.encode.remedy_check import RemedyCheck, representatives
from varprep.encode.tokenized import encode_tokenized
from varprep.encode.tokenizer import engine
from varprep.encode.tokenizer.accelerator import Accelerator, AcceleratorDiffered, load_accelerator
from varprep.encode.tokenizer.finding import PROCESSOR_TEMPLATE, TOKENIZER, has_processor
from varprep.encode.tokenizer.loading import Tokenizer, chosen_template
from varprep.encode.tokenizer.offsets import ruler_for
from varprep.errors import RecordError
from varprep.model.channels import WEIGHTS, Channel
from varprep.options.encoding import EncodeOptions

__all__ = ["Encoded", "Encoder", "column_rule_of", "make_encoder"]

_VOTERS = 1000
"""The records that decide the shape. Later ones that don't fit it are bad records."""


@frozen
class Encoder:
    """It can be pickled. What is compiled stays with the process, and is compiled again where it is missing."""

    tokenizer: Tokenizer
    options: EncodeOptions
    record_map: RecordMap | None
    rule: ColumnRule
    template: Template | None
    turn_markers: frozenset[str]
    columns: "WantedColumns | None"
    """The columns that a table needs to decode for it. None for all."""
    kept: dict[str, str]
    """The type of each kept column."""
    token_columns: tuple[Channel, ...]
    fingerprint: str
    """A digest of all that decides the result of `encode`."""
    facts: dict[str, Any]
    notes: list[str]
    warnings: list[str]
    first_records: tuple[Record, ...]
    """A few like those that it was made from, on which remedies are tried."""
    images: ImageRules | None
    """None unless the records are chats, and the model takes images."""
    others: Mapping[int, "Encoder"] = dataclasses.field(default_factory=dict)
    """The encoders of the input files that have another shape or other columns, by the file's number."""

    def for_file(self, file: int) -> "Encoder":
        return self.others.get(file, self)

    @property
    def takes_images(self) -> bool:
        """Whether any of its files may bring images."""
        return any(encoder.images for encoder in (self, *self.others.values()))

    @property
    def schema(self) -> RecordSchema:
        return self.rule.schema

    @property
    def shape(self) -> str:
        return self.schema.shape

    @property
    def kind(self) -> str:
        """A key of `KINDS`."""
        return self.schema.kind

    def encode(self, records: Sequence[Record], loader: ImageLoader | None = None) -> Encoded:
        """The records' examples. A bad record is reported in the result, never raised. `loader` gets their images."""
        loader = loader or ImageLoader(os.fspath(self.options.image_root or "."))
        if self.record_map is None:
            return self._encode(records, loader)
        mapped = self.record_map.apply(records)
        examples = self._encode(mapped.records, loader)
        # A record is trained whole or not at all, so one that gave a bad record keeps none of its others.
        if spoiled := {mapped.origins[index] for index, _, _ in examples.bad}:
            for index, reason, message in examples.bad:
                mapped.bad.setdefault(mapped.origins[index], RecordError(reason, f"after --map, {message}"))
            mapped = mapped.without(spoiled)
            examples = self._encode(mapped.records, loader)
        return _of_origins(examples, mapped)

    def faults(self, records: Sequence[Record]) -> dict[int, RecordError]:
        """The error of each record that would not be trained, by its index."""
        self._examples(records, tally := Tally(), ImageLoader(os.fspath(self.options.image_root or ".")))
        empty = dict.fromkeys(tally.empty, RecordError("empty", ""))
        return empty | {index: error for index, error in tally.bad.items() if error is not WEIGHTLESS}

    def _with_options(self, image_root: str, sample: Sequence[Record], options: EncodeOptions) -> "Encoder":
        options = dataclasses.replace(options, accelerator="off")
        if has_processor(self.tokenizer.files):
            options = dataclasses.replace(options, image_root=image_root)
        return make_encoder(sample, self.tokenizer, options, self.kept or None, template=self.template)

    def _encode(self, records: Sequence[Record], loader: ImageLoader) -> Encoded:
        examples = self._examples(records, tally := Tally(), loader)
        with_options = functools.partial(self._with_options, loader.root)
        RemedyCheck(self.options, self.first_records, with_options).add_remedies(tally.bad, records)
        bad = [(at, error.reason, error.message) for at, error in sorted(tally.bad.items()) if error is not WEIGHTLESS]
        return dataclasses.replace(examples, bad=bad)

    def _examples(self, records: Sequence[Record], tally: Tally, loader: ImageLoader) -> Encoded:
        kept = read_kept(self.kept, self.options.source_column, records, tally)
        weight_column = self.options.weight_column
        weights = read_weights(weight_column, records, tally) if weight_column else None
        records = _without_ignored(records, self.options)
        labels = read_labels(self.schema, records, tally)
        accelerator = load_accelerator(self.tokenizer.files[TOKENIZER]) if self.facts["accelerator"] else None
        literal = self.options.special_tokens == "text" and not self.template
        encode = functools.partial((accelerator or self.tokenizer.engine).encode, literal=literal)
        if self.kind == "tokenized":
            examples = encode_tokenized(records, self.rule, self.tokenizer, tally, self.token_columns)
        elif self.schema.form == "text":
            examples = encode_texts(records, self.rule, self.tokenizer, encode, tally)
        else:
            examples = self._encode_answers(records, labels, encode, literal, tally, loader)
        if self.options.special_tokens:
            parsed = tally.counts.pop(counted_warnings.PARSED, 0)
            tally.counts[counted_warnings.UNAVOIDABLE] = parsed if literal else 0
            tally.counts[counted_warnings.SHIELDED] = 0
        if accelerator and accelerator.has_differed:
            raise AcceleratorDiffered(accelerator.complaint)
        return dataclasses.replace(
            examples if weights is None else _apply_weights(examples, weights[examples.records]),
            label=None if labels is None else labels[examples.records],
            kept={name: list(map(values.__getitem__, examples.records.tolist())) for name, values in kept.items()},
            weightless=[index for index, error in tally.bad.items() if error is WEIGHTLESS],
            empty=tally.empty,
            images=self.images.processor.settings if self.images and loader.has_loaded else None,
            counts=dict(+tally.counts),
        )

    def _encode_answers(
        self,
        records: Sequence[Record],
        labels: Ints | None,
        encode: Encode,
        literal: bool,
        tally: Tally,
        loader: ImageLoader,
    ) -> Encoded:
        from varprep.encode import masks  # plain text needs none of these
        from varprep.encode.drafts import draft_records
        from varprep.encode.images.chat_images import ChatImages
        from varprep.encode.images.image_tokens import with_image_tokens
        from varprep.encode.marked import mark_chats, mark_plain

        shields = self.template and self.options.special_tokens != "parse"
        shield = shield_for(self.tokenizer.files[TOKENIZER], self.turn_markers) if shields else None
        images = ChatImages(self.images, loader, ignored_names(self.options.ignore)) if self.images else None
        drafts = draft_records(records, labels, self.rule, self.options, self.template, shield, tally, images)
        if self.template:
            marked = mark_chats(drafts, self.tokenizer, encode, shield, tally)
        else:
            marked = mark_plain(drafts, self.tokenizer, encode, literal, tally)
        if self.images:
            marked = with_image_tokens(marked, drafts, self.images, tally)
        if self.kind == "pairs":
            return masks.pairs(marked, is_chat=bool(self.template))
        if self.kind == "unpaired":
            return masks.unpaired_examples(marked)
        tally.counts[counted_warnings.REPEATED] += masks.repeated_tokens(marked)
        return masks.supervised_examples(marked, train_all=self.options.train_on == "all")


@frozen
class WantedColumns:
    """Those that are read, and those that could make a record a bad one."""

    rule: ColumnRule
    named: frozenset[str]
    harmless: frozenset[str]
    """Columns that are ignored, or that hold plain metadata in the first records."""

    def __contains__(self, key: object) -> bool:
        if fold(key) in self.named:
            return True
        if key in self.harmless:
            return False
        return (
            self.rule.schema.form != "text" or self.rule.schema.looks_at(str(key)) or self.rule.could_refuse(str(key))
        )


def _without_ignored(records: Sequence[Record], options: EncodeOptions) -> Sequence[Record]:
    ignored = ignored_names(options.ignore)
    if not ignored or not (keys := {key for key in set().union(*records) if snake_case(key) in ignored}):
        return records
    return [{key: value for key, value in record.items() if key not in keys} for record in records]


def _of_origins(examples: Encoded, mapped: MappedRecords) -> Encoded:
    """The examples of the records that a map made, as those of the records that it was given."""
    origins = np.array(mapped.origins, np.int64)
    records = origins[examples.records]
    weightless = np.setdiff1d(origins[examples.weightless], records)
    return dataclasses.replace(
        examples,
        records=records,
        bad=[(index, error.reason, error.message) for index, error in sorted(mapped.bad.items())],
        empty=np.setdiff1d(origins[examples.empty], np.concatenate([records, weightless])).tolist(),
        weightless=weightless.tolist(),
        left_out=mapped.left_out,
    )


def _apply_weights(examples: Encoded, weights: Ints) -> Encoded:
    """The examples, with the weights of their tokens multiplied by one for each example."""
    if (weights == 1).all():
        return examples
    product = np.repeat(weights, examples.lengths) * examples.channels.get(WEIGHTS.name, np.float32(1))
    return dataclasses.replace(examples, channels=examples.channels | {WEIGHTS.name: product})


def _named_columns(options: EncodeOptions) -> list[str]:
    """The columns that are read whatever the records' shape."""
    return [*options.keep, *options.token_column, *filter(None, [options.weight_column])]


def has_images(sample: Sequence[Record], tokenizer: Tokenizer, options: EncodeOptions) -> bool:
    rule = column_rule_of(sample, tokenizer, options)[0]
    return expects_images(_without_ignored(sample[:_VOTERS], options), rule, options)


def column_rule_of(
    sample: Sequence[Record], tokenizer: Tokenizer, options: EncodeOptions
) -> tuple[ColumnRule, list[str]]:
    """The records' schema with its rule, and the columns that it reads. Files with one layout share an encoder."""
    voters = _without_ignored(sample[:_VOTERS], options)
    can_chat = has_template(tokenizer.files) or PROCESSOR_TEMPLATE in tokenizer.files
    schema = find_schema(voters, options, has_template=can_chat)
    takes_images = schema.is_chat and has_processor(tokenizer.files)
    read = [key for key in keys_in(voters) if schema.reads(key) or (takes_images and names_images(key))]
    return ColumnRule.of(schema, voters, options, can_chat, has_processor(tokenizer.files)), sorted(read)


def _wanted_columns(sample: Sequence[Record], rule: ColumnRule, options: EncodeOptions) -> WantedColumns:
    ignored = ignored_names(options.ignore)
    harmless = [key for key in keys_in(sample) if snake_case(key) in ignored or rule.is_harmless(key, sample)]
    return WantedColumns(rule, frozenset(map(fold, _named_columns(options))), frozenset(harmless))


def make_encoder(
    sample: Sequence[Record],
    tokenizer: Tokenizer,
    options: EncodeOptions,
    kept: dict[str, str] | None = None,
    record_map: RecordMap | None = None,
    template: Template | None = None,
) -> Encoder:
    """An encoder for records like those of `sample`, which `record_map` has already reshaped.

    It leaves no thread, so the process may fork afterwards. It never loads `options.map`: only a caller that knows
    that the user asked for it passes a `record_map`. A `template` that these options gave before saves loading it.
    """
    rule, read = column_rule_of(sample, tokenizer, options)
    voters = _without_ignored(sample[:_VOTERS], options)
    if has_processor(tokenizer.files) and expects_images(voters, rule, options):
        given, tokenizer = tokenizer, with_processor_template(tokenizer)
        options, template = dataclasses.replace(options, with_images=True), template if tokenizer is given else None
    schema, options = rule.schema, dataclasses.replace(options, map=None)
    columns = None if record_map else _wanted_columns(sample[:_VOTERS], rule, options)
    if tokenizer.setting("split_special_tokens") and not options.special_tokens:
        options = dataclasses.replace(options, special_tokens="text")
    if options.weight_column and kept is None:  # in a later file, its absence makes bad records
        check_weight_column(options.weight_column, sample, schema.kind)
    kept = kept_types(options.keep, options.source_column, sample, schema.kind) if kept is None else kept
    token_columns = token_channels(options.token_column, sample[:_VOTERS], schema.kind)
    template = (template or chosen_template(tokenizer, options)) if schema.is_chat else None
    images = ImageRules.of(voters, tokenizer, template, options, record_map is not None)
    load = functools.partial(_accelerator, tokenizer, options, schema)
    accelerator = images.load_beside(load) if images else load()
    if schema.answers or template:
        ruler_for(tokenizer.engine, options.special_tokens == "text" and not template)  # once, for all workers
    facts: dict[str, Any] = {
        "shape": schema.shape,
        "columns": read,
        "template": template and template.digest,
        "date": template and template.date,
        "engine": f"tokenizers {engine.VERSION}",
        "accelerator": accelerator and accelerator.name,
    }
    if record_map:
        facts["map"] = record_map.digest
    if images:
        facts["images"] = images.facts
    fingerprint = digests.of_values(
        {name: digests.of_bytes(content) for name, content in tokenizer.files.items()},
        # Where the files came from doesn't matter.
        vars(options) | dict.fromkeys(["tokenizer", "revision", "chat_template", "image_root"]),
        dataclasses.replace(schema, other_shapes_columns=None if schema.other_shapes_columns is None else frozenset()),
        [sorted(names) for names in (rule.accounted, rule.chat_columns, columns.harmless if columns else ())],
        kept,
        token_columns,
        facts,
    )
    return Encoder(
        tokenizer,
        options,
        record_map,
        rule,
        template,
        turn_markers(template, tokenizer.engine) if template else frozenset(),
        columns,
        kept,
        token_columns,
        fingerprint,
        facts,
        [
            summary_lines.found(schema, facts["columns"]),
            *summary_lines.left_out(sample[:_VOTERS], schema, [*read, *_named_columns(options)]),
            *summary_lines.engine_notes(schema, accelerator),
        ],
        [
            *tokenizer.warnings,
            *(
                summary_lines.with_template(template, options)
                if template
                else summary_lines.without_template(schema, tokenizer)
            ),
            *summary_lines.unused_flags(schema, options),
        ],
        representatives(sample[:_VOTERS]),
        images,
    )


def _accelerator(tokenizer: Tokenizer, options: EncodeOptions, schema: RecordSchema) -> Accelerator | None:
    is_wanted = options.accelerator == "auto" and schema.kind != "tokenized"
    accelerator = load_accelerator(tokenizer.files[TOKENIZER]) if is_wanted else None
    return accelerator if accelerator and not accelerator.has_differed else None
