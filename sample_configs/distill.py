"""Offline distillation on a CPU: a teacher scores each example once, and a student trains on the packed scores.

    python sample_configs/distill.py sample_configs/data/chats.jsonl out

It needs torch and transformers. The teacher and the student must have the same tokenizer.
"""

import argparse
import tempfile

import torch
from transformers import AutoModelForCausalLM

import varprep
from varprep.integrations.torch import collate


@torch.no_grad()
def scored(teacher, examples, top_k):
    """Each example, with the teacher's `top_k` likeliest tokens for each of its positions."""
    for example in varprep.open(examples):
        ids = example["input_ids"]
        top = teacher(torch.from_numpy(ids)[None]).logits[0, :-1].log_softmax(-1).topk(top_k)
        # The logits at t - 1 predict token t, so they go to entry t, as a label does. Nothing predicts the first token.
        yield {
            "input_ids": ids.tolist(),
            "labels": example.get("labels", ids).tolist(),
            "teacher_ids": [[0] * top_k, *top.indices.tolist()],
            "teacher_logprobs": [[0.0] * top_k, *top.values.tolist()],
        }


def prepare(records, teacher_name, output, *, seq_len, top_k, batch_size):
    """Write a run of one epoch whose rows carry the teacher's scores."""
    teacher = AutoModelForCausalLM.from_pretrained(teacher_name, dtype=torch.float32)
    with tempfile.TemporaryDirectory() as scratch:
        # Cut first, so that the teacher sees exactly the context that the student will.
        short = varprep.truncate(varprep.tokenize(records, tokenizer=teacher_name), max_length=seq_len)
        examples = varprep.tokenize(
            scored(teacher, short.save(f"{scratch}/examples").path, top_k),
            tokenizer=teacher_name,
            token_column=["teacher_ids", "teacher_logprobs"],
        )
    rows = varprep.pack(examples, seq_len=seq_len)
    return varprep.repeat_epochs(rows, epochs=1, batch_size=batch_size, output=output, overwrite=True)


def distillation_loss(student, batch):
    """The mean KL divergence of a trained token, from the teacher's top tokens, renormalized, to the student."""
    # The positions keep a row's examples apart, but only with no cache and no attention mask.
    logits = student(input_ids=batch["input_ids"], position_ids=batch["position_ids"], use_cache=False).logits
    trained = batch["labels"][:, 1:] != -100
    predicted = logits[:, :-1][trained].log_softmax(-1).gather(-1, batch["teacher_ids"][:, 1:][trained])
    wanted = batch["teacher_logprobs"][:, 1:][trained].log_softmax(-1)
    return (wanted.exp() * (wanted - predicted)).sum(-1).mean()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("records")
    parser.add_argument("output")
    parser.add_argument("--teacher", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--student", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--seq-len", type=int, default=256)
    parser.add_argument("--top-k", type=int, default=8)
    parser.add_argument("--batch-size", type=int, default=1)
    args = parser.parse_args()
    run = prepare(
        args.records, args.teacher, args.output, seq_len=args.seq_len, top_k=args.top_k, batch_size=args.batch_size
    )

    student = AutoModelForCausalLM.from_pretrained(args.student, dtype=torch.float32).train()
    optimizer = torch.optim.AdamW(student.parameters(), lr=1e-5)
    for step, rows in enumerate(varprep.open(run.path).batches()):
        loss = distillation_loss(student, collate(rows))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step}: loss {loss.item():.4f}")


if __name__ == "__main__":
    main()
