"""The rows of the new kind in CONTRIBUTING.md train a classifier, by the settings on their card."""

import datasets
import pytest
import torch
import transformers

from tests import manual, samples
from tests.trainers import tiny


def test_a_classifier_has_the_loss_of_the_texts_one_by_one(shell, tmp_path):
    records = samples.classified(8)
    samples.write_jsonl(tmp_path / "records.jsonl", records)
    shell(f"""
        set -eo pipefail; export PYTHONPATH='{manual.extended_source(tmp_path / "source")}'
        varprep tokenize records.jsonl --shape classified --tokenizer {samples.tiny_tokenizer()} |
          varprep pad --seq-len 32 | varprep repeat-epochs --epochs 1 --batch-size 8 -o rows
    """)
    torch.manual_seed(0)
    config = transformers.BertConfig(
        vocab_size=tiny.VOCABULARY,
        hidden_size=tiny.HIDDEN,
        intermediate_size=tiny.HIDDEN,
        num_attention_heads=tiny.HEADS,
        num_hidden_layers=tiny.LAYERS,
        hidden_dropout_prob=0,
        attention_probs_dropout_prob=0,
        initializer_range=0.3,
        num_labels=len(samples.CLASSES),
    )
    model = transformers.AutoModelForSequenceClassification.from_config(config)
    losses = [
        model(
            input_ids=torch.tensor([samples.ids_of(record["text"])]),
            labels=torch.tensor([samples.CLASSES.index(record["label"])]),
        ).loss.item()
        for record in records
    ]

    names = {
        "FOLDER": str(tmp_path / "rows"),
        "model": model,
        "load_from_disk": datasets.load_from_disk,
        "default_data_collator": transformers.default_data_collator,
        "Trainer": transformers.Trainer,
        "TrainingArguments": lambda **given: transformers.TrainingArguments(tmp_path / "out", use_cpu=True, **given),
    }
    exec("\n".join(samples.card_settings(tmp_path / "rows")), names)
    assert names["trainer"].train().training_loss == pytest.approx(sum(losses) / len(losses), abs=tiny.TOLERANCE)
