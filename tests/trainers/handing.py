"""Builds trainers from `trainer_inputs`, and the oracle for one step: its loss and gradients, example by example."""

import torch
import transformers
import trl

import varprep
from tests.samples import IGNORE
from tests.trainers.hugging import ON_THE_CPU
from tests.trainers.recorder import Recorder
from varprep.integrations import trl as ours
from varprep.integrations.transformers import trainer_inputs

TRAINERS = {
    "Trainer": (transformers.Trainer, transformers.TrainingArguments),
    "SFT": (trl.SFTTrainer, trl.SFTConfig),
    "DPO": (ours.DPOTrainer, trl.DPOConfig),
    "KTO": (ours.KTOTrainer, trl.KTOConfig),
    "Reward": (ours.RewardTrainer, trl.RewardConfig),
}
PLAIN_DESCENT = {"optim": "sgd", "learning_rate": 1.0, "lr_scheduler_type": "constant", "max_grad_norm": 0}
"""With these, a step moves each weight by its gradient."""


def arguments(name="Trainer", **settings):
    return TRAINERS[name][1](**ON_THE_CPU | settings)


def build(name, dataset, model, parts=(), **settings):
    return TRAINERS[name][0](**trainer_inputs(dataset, model, arguments(name, **settings)) | dict(parts))


def by_hand(run, model):
    """A `Trainer` that follows a run, and that `trainer_inputs` has never seen."""
    rows = varprep.open(run)
    layout = {"max_steps": rows.steps, "per_device_train_batch_size": len(rows) // rows.steps}
    args = arguments(**layout, train_sampling_strategy="sequential")
    return transformers.Trainer(model, args, transformers.default_data_collator, rows)


def train(trainer, **options):
    """Returns a `Recorder`'s report."""
    trainer.add_callback(recorder := Recorder())
    trainer.train(**options)
    return recorder.report


def descend(trainer):
    """The loss and the gradients of a run of one step, under `PLAIN_DESCENT`."""
    before = weights_of(trainer.model)
    return trainer.train().training_loss, before - weights_of(trainer.model)


def count_labels(prediction):
    """A `compute_metrics`."""
    return {"labels": int((prediction.label_ids != IGNORE).sum())}


def summed_loss(outputs, labels, num_items_in_batch):
    """A `compute_loss_func`, as transformers' docs have it."""
    logits = outputs.logits[:, :-1].transpose(1, 2)
    return torch.nn.functional.cross_entropy(logits, labels[:, 1:], reduction="sum") / num_items_in_batch


def weights_of(model):
    return torch.cat([weight.detach().flatten() for weight in model.parameters()])


def one_by_one(model, examples, weigh=lambda example, trained: trained):
    """The weighted mean loss of the examples' tokens and its gradients, with no packing, padding or collator."""
    total = weight = 0
    for example in examples:
        ids = torch.tensor(example["input_ids"])
        labels = torch.tensor(example.get("labels", example["input_ids"]))[1:]
        losses = torch.nn.functional.cross_entropy(model(ids[None]).logits[0, :-1].double(), labels, reduction="none")
        weights = weigh(example, (labels != IGNORE).double())
        total, weight = total + (weights * losses).sum(), weight + weights.sum()
    return with_gradients(total / weight, model)


def with_gradients(loss, model):
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    gradients = torch.autograd.grad(loss, trained, materialize_grads=True)
    return loss.item(), torch.cat([gradient.flatten() for gradient in gradients])


def dpo_loss_of_sides(model, reference, pairs):
    """Each side of a pair is its ids and its labels."""

    def log_probability(scorer, ids, labels):
        logits = scorer(torch.tensor([ids])).logits[0, :-1].double()
        return -torch.nn.functional.cross_entropy(logits, torch.tensor(labels[1:]), reduction="sum")

    def log_ratio(side):
        return log_probability(model, *side) - log_probability(reference, *side).detach()

    margins = torch.stack([log_ratio(chosen) - log_ratio(rejected) for chosen, rejected in pairs])
    return -torch.nn.functional.logsigmoid(0.1 * margins).mean()


def dpo_one_by_one(model, reference, rows):
    """The loss of stored pairs, and its gradients. An answer with no mask is trained whole."""

    def side(row, name):
        prompt, answer = row["prompt_ids"], row[f"{name}_ids"]
        mask = row.get(f"{name}_mask", [1] * len(answer))
        labels = [token if is_trained else IGNORE for token, is_trained in zip(answer, mask, strict=True)]
        return prompt + answer, [IGNORE] * len(prompt) + labels

    pairs = [(side(row, "chosen"), side(row, "rejected")) for row in rows]
    return with_gradients(dpo_loss_of_sides(model, reference, pairs), model)
