"""A tiny random model, and the oracle: its loss on examples given one by one."""

import torch
from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

import varprep
from tests.samples import BOS, EOS, IGNORE, manifest, table, tiny_tokenizer

TOLERANCE = 1e-5
LEAK = 100 * TOLERANCE
"""A control that leaks must miss the oracle by this much, so that rounding can't be what fails it."""
VOCABULARY, HIDDEN, HEADS, LAYERS = 306, 32, 2, 2


def tokenizer():
    return PreTrainedTokenizerFast.from_pretrained(tiny_tokenizer(), pad_token="</s>")


def save(folder):
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=HIDDEN,
        intermediate_size=HIDDEN,
        num_attention_heads=HEADS,
        num_hidden_layers=LAYERS,
        rms_norm_eps=1e-5,
        bos_token_id=BOS,
        eos_token_id=EOS,
        initializer_range=0.3,  # with the usual small weights, the context hardly moves the loss
    )
    LlamaForCausalLM(config).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return folder


def load(folder):
    return AutoModelForCausalLM.from_pretrained(folder)


@torch.no_grad()
def loss_one_by_one(model, examples):
    """The mean loss of a trained token, with no packing, padding or collator. `model` may be its folder."""
    model, total, count = model if callable(model) else load(model), 0.0, 0
    for example in table(examples).to_pylist():
        ids = torch.tensor(example["input_ids"])
        labels = torch.tensor(example.get("labels", example["input_ids"]))[1:]
        logits = model(ids[None]).logits[0, :-1].double()
        total += torch.nn.functional.cross_entropy(logits, labels, ignore_index=IGNORE, reduction="sum").item()
        count += (labels != IGNORE).sum().item()
    return total / count


def one_batch(stage, examples, target, output):
    """A run whose only batch holds every example, whole and once."""
    rows = getattr(varprep, stage)(examples, seq_len=128, overflow="error", target=target, output=f"{output}-rows")
    count = manifest(rows)["splits"]["train"]["rows"]
    return varprep.repeat_epochs(rows, epochs=1, batch_size=count, output=output).path
