"""The evaluation loss as one mean over the whole split, and over each source, whatever the batch size and the ranks.

A trainer's own is a mean of its batches' means, and with several ranks it fills the last batches with rows that it has
already had. So each batch's loss is taken here with its weight. A batch that repeats rows, or that has several
sources, is evaluated in parts.
"""

import collections
import dataclasses
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from varprep.base.arrays import Ints
from varprep.base.frozen import frozen
from varprep.integrations.trainer import hooks, packed_pairs, step_loss
from varprep.model.manifest import Manifest


def average_by_token(trainer: Any, manifest: Manifest) -> None:
    evaluation = _TokenMean(trainer, manifest)
    for name in ("evaluation_loop", "prediction_step", "compute_loss"):
        hooks.wrap(trainer, name, getattr(evaluation, name))


@frozen
class _SourceRows:
    """Rows of one source. Without a source, they only keep this rank in step with the others, and don't count."""

    rows: Sequence[int]
    source: int | None
    is_whole_batch: bool = False


def _parts_by_batch(loader: Any, sources: Ints | None) -> Iterator[list[_SourceRows]]:
    """The parts of each of this rank's batches. Every rank gets as many, since ranks wait for each other."""
    sampler = loader.batch_sampler  # with several ranks it is accelerate's, which deals out the batches of another
    rank, ranks = getattr(sampler, "process_index", 0), getattr(sampler, "num_processes", 1)
    batches = list(getattr(sampler, "batch_sampler", sampler))

    def by_source(rows: list[int]) -> list[_SourceRows]:
        groups = collections.defaultdict(list)
        for row in rows:
            groups[0 if sources is None else int(sources[row])].append(row)
        return [_SourceRows(group, source) for source, group in groups.items()]

    for first, given in zip(itertools.count(0, ranks), sampler, strict=False):
        of_ranks = [by_source(rows) for rows in batches[first : first + ranks]]
        own = of_ranks[rank] if rank < len(of_ranks) else []
        own = [dataclasses.replace(part, is_whole_batch=part.rows == list(given)) for part in own]
        missing = max(map(len, of_ranks)) - len(own)
        yield own + [_SourceRows(given[:1], None) for _ in range(missing)]


class _TokenMean:
    def __init__(self, trainer: Any, manifest: Manifest) -> None:
        self._trainer, self._manifest = trainer, manifest
        self._loader: Any = None
        self._parts: Iterator[list[_SourceRows]] = iter(())
        self._source: int | None = None
        """That of the part whose loss is being computed, if it counts."""
        self._sums = torch.zeros(0)
        """For each source, the sum of loss × weight and the sum of the weights."""

    def evaluation_loop(self, original: Callable[..., Any], dataloader: Any, *given: Any, **options: Any) -> Any:
        if not hasattr(dataloader.dataset, "__len__"):
            return original(dataloader, *given, **options)
        reader = getattr(dataloader.dataset, "reader", None)  # a dataset of the user's own has none
        names = [source.name for source in reader._manifest.sources] if reader else [""]
        sources = reader._row_sources() if reader and len(names) > 1 else None
        self._loader, self._parts = dataloader, _parts_by_batch(dataloader, sources)
        self._sums = torch.zeros(len(names), 2, dtype=torch.float64)
        try:
            output = original(dataloader, *given, **options)
        finally:
            self._loader = self._source = None
        sums = self._trainer.accelerator.reduce(self._sums.float().to(self._trainer.args.device), "sum").cpu().double()
        prefix = options.get("metric_key_prefix", "eval")
        losses = {f"{prefix}_loss": sums.sum(0)}
        if sources is not None:
            for number, name in enumerate(names):
                unique = name if names.count(name) == 1 else f"{name}_{number}"
                losses[f"{prefix}_{unique}_loss"] = sums[number]
        output.metrics.update({key: float(total / weight) for key, (total, weight) in losses.items() if weight})
        return output

    def prediction_step(
        self, original: Callable[..., Any], model: Any, inputs: Any, prediction_loss_only: bool, **options: Any
    ) -> Any:
        if self._loader is None:
            return original(model, inputs, prediction_loss_only, **options)
        parts, accelerator = next(self._parts), self._trainer.accelerator
        if not prediction_loss_only:  # `compute_metrics` gets the outputs of whole batches
            # Where one rank needs parts, all ranks must make as many passes.
            needs_parts = torch.tensor(int(not parts[0].is_whole_batch), device=accelerator.device)
            if accelerator.reduce(needs_parts, "sum") == 0:
                self._source = parts[0].source
                return original(model, inputs, False, **options)
            self._source = None
            outputs = original(model, dict(inputs), False, **options)
        with packed_pairs.uneven_gathering(accelerator):
            for part in parts:
                self._source = part.source
                rows = self._loader.dataset
                batch = inputs if part.is_whole_batch else self._loader.collate_fn([rows[row] for row in part.rows])
                result = original(model, batch, True, **options)
        return result if prediction_loss_only else outputs

    def compute_loss(
        self, original: Callable[..., Any], model: Any, inputs: Mapping[str, Any], *given: Any, **options: Any
    ) -> Any:
        if self._loader is None:
            return original(model, inputs, *given, **options)
        count, args = step_loss.weight_of(inputs, self._manifest), self._trainer.args
        # A loss function may divide by this. With the count of this batch alone, or with none, it gives its mean.
        if options.get("num_items_in_batch") is not None or self._trainer.compute_loss_func is not None:
            options["num_items_in_batch"] = count.clamp(min=torch.finfo(count.dtype).tiny)
        was_averaging, args.average_tokens_across_devices = args.average_tokens_across_devices, False
        try:  # with that setting, the trainer would multiply the loss by the number of ranks
            result = original(model, inputs, *given, **options)
        finally:
            args.average_tokens_across_devices = was_averaging
        weight = float(count)
        if self._source is not None and weight:
            mean = float(result[0] if isinstance(result, tuple) else result)
            self._sums[self._source] += torch.tensor([mean * weight, weight], dtype=torch.float64)
        return result
