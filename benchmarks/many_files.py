"""The section `many_files`: 5,000 files of one record each, against the same records in one file."""

import itertools
import json

from measure import clear, times_header

FILES = 5000


def many_files(bench):
    times_header()
    with open(bench.work / "chats.jsonl") as corpus:
        chats = [json.loads(line) for line in itertools.islice(corpus, FILES)]
    texts = [{"text": " ".join(message["content"] for message in chat["messages"])} for chat in chats]
    folder, file = bench.work / "many", bench.work / "one.jsonl"
    for kind, records, tokenizer in (("text", texts, "gpt2"), ("chats", chats, "smollm")):
        clear(folder)
        folder.mkdir()
        lines = [json.dumps(record) + "\n" for record in records]
        file.write_text("".join(lines))
        for number, line in enumerate(lines):
            (folder / f"{number:04}.jsonl").write_text(line)
        many, one = f"{kind}: 5,000 files", f"{kind}: one file"
        command = f"varprep tokenize {{}} --tokenizer {tokenizer} -o out"
        bench.time({one: command.format(file.name), many: command.format(folder.name)}, 7)
        bench.ratio(many, one, most=2)

    sizes = []
    for given in (file, folder):
        clear(bench.work / "examples")
        bench.once(
            f"varprep tokenize {given.name} --tokenizer smollm --layout indexed -o examples && "
            "varprep pack examples --seq-len 2048 --layout linked -o out"
        )
        sizes.append((bench.work / "out/varprep.json").stat().st_size)
    bench.compare("a linked plan's manifest: 5,000 files ÷ one file", sizes[1] / sizes[0], most=1.1)
    clear(folder, file)
