"""The section `beside_transformers`: varprep with its [fast] extra on tokenizers 0.x, against varprep by itself."""

from measure import clear, times_header

JOBS = {
    "GPT-2, text": "mixed-100mb.jsonl --tokenizer gpt2",
    "SmolLM2, text": "mixed-100mb.jsonl --tokenizer smollm",
    "GPT-2, chats": "chats.jsonl --tokenizer gpt2 --chat-template chatml",
    "SmolLM2, chats": "chats.jsonl --tokenizer smollm",
}


def beside_transformers(bench):
    times_header()
    for job, arguments in JOBS.items():
        alone, beside = (
            f"{varprep} tokenize {arguments} | {varprep} pack --seq-len 2048 -o out"
            for varprep in ("varprep", f"{bench.peers}/varprep")
        )
        bench.time({f"{job}: alone": alone, f"{job}: beside transformers": beside}, 5)
        bench.ratio(f"{job}: beside transformers", f"{job}: alone", most=1.5)
        clear(bench.work / "rows")
        bench.once(f"{alone} && mv out rows && {beside} && varprep diff rows out >&2")  # it fails if any id differs
