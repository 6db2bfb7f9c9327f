"""Every name that a user's program may rely on, one a line. To add new ones: python -m tests.released.surface"""

import ast
import inspect
import shutil
import tempfile
from pathlib import Path

import varprep
from tests.samples import chats, texts, tiny_tokenizer, write_jsonl
from varprep.cli.main import all_commands
from varprep.reader import Reader

HERE = Path(__file__).parent
RELEASED = HERE / "surface.txt"


def project(folder):
    """The released recipe, beside the files that it names."""
    write_jsonl(folder / "text.jsonl", texts(80))
    write_jsonl(folder / "chats.jsonl", chats(80))
    shutil.copytree(tiny_tokenizer(), folder / "tokenizer")
    varprep.tokenize(folder / "text.jsonl", tokenizer=folder / "tokenizer", limit=20, output=folder / "examples")
    return Path(shutil.copy(HERE / "recipe-v1.yaml", folder))


def current(folder):
    return {*_library(), *_integrations(), *_commands(), *_json(folder)}


def _library():
    owners = {"varprep": (varprep, varprep.__all__), "Dataset": (varprep.Dataset, ()), "Reader": (Reader, ())}
    for prefix, (owner, names) in owners.items():
        for name in names or (name for name in vars(owner) if not name.startswith("_")):
            yield f"{prefix}.{name}"
            if inspect.isfunction(value := getattr(owner, name)):
                for place, parameter in enumerate(inspect.signature(value).parameters.values()):
                    position = f" at {place}" * (parameter.kind is parameter.POSITIONAL_OR_KEYWORD)
                    yield f"{prefix}.{name}({parameter.replace(annotation=parameter.empty)}){position}"


def _integrations():
    """Read and not imported, since they need torch."""
    for path in Path(varprep.__file__).with_name("integrations").glob("*.py"):
        for node in ast.parse(path.read_text()).body:
            if isinstance(node, ast.FunctionDef | ast.ClassDef) and not node.name.startswith("_"):
                yield f"varprep.integrations.{path.stem}.{node.name}"


def _commands():
    for name, command in all_commands().items():
        yield f"varprep {name}"
        for parameter in command.params:
            choices = getattr(getattr(parameter.type, "kind", None), "choices", ())
            for flag in (flag for flag in parameter.opts if flag.startswith("-")):
                yield f"varprep {name} {flag}"
                yield from (f"varprep {name} {flag} {choice}" for choice in choices)


def _json(folder):
    recipe = project(folder)
    run = varprep.run(recipe, no_cache=True)
    buckets = varprep.repeat_epochs(varprep.pad(folder / "examples", seq_len=64), epochs=1, buckets=[32])
    for dataset in (run, buckets, folder / "examples"):
        yield from _keys("stats", varprep.stats(dataset))
    yield from _keys("verify", varprep.verify(run, source=True, steps=10**6))
    yield from _keys("dry-run", varprep.run(recipe, dry_run=True))
    yield from _keys("cache", varprep.cache(cache_dir=folder))


def _keys(path, value):
    for item in value if isinstance(value, list) else ():
        yield from _keys(f"{path}[]", item)
    for key, item in value.items() if isinstance(value, dict) else ():
        yield f"json {path}.{key}"
        if key not in ("dropped", "skipped"):  # their keys are the reasons that the data gave
            yield from _keys(f"{path}.{key}", item)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        lines = current(Path(temporary)) | set(RELEASED.read_text().splitlines())
    RELEASED.write_text("".join(f"{line}\n" for line in sorted(lines)))
