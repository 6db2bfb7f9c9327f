import json

import pytest
from jinja2.sandbox import ImmutableSandboxedEnvironment

from varprep.encode.chat import load_template

ADDED = ("<s>", "</s>", "<|go|>", "<|end|>", "<|user|>", "<|bot|>", "<|tool|>", "<call>", "</call>", "<got>", "</got>")


@pytest.fixture(scope="session")
def load():
    def load(source, eos="<|end|>", added=ADDED, **arguments):
        files = source if isinstance(source, dict) else {"chat_template.jinja": source.encode()}
        tokens = {"bos_token": "<s>", "eos_token": eos}
        return load_template(files, tokens=tokens, added_tokens=added, arguments=arguments, name="model")

    return load


@pytest.fixture(scope="session")
def stock_jinja():
    """Compiles a template with Jinja's own sandbox, which is the oracle for the text."""
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False, **options})
    environment.globals.update(bos_token="<s>", eos_token="<|end|>")
    return environment.from_string


@pytest.fixture(scope="session")
def chatml():
    return (
        "{% for m in messages %}<|go|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|go|>assistant\n{% endif %}"
    )


@pytest.fixture(scope="session")
def chat():
    def chat(*contents):
        """The user and the assistant in turn; a dict is taken as it is."""
        return [
            said if isinstance(said, dict) else {"role": ("user", "assistant")[index % 2], "content": said}
            for index, said in enumerate(contents)
        ]

    return chat


@pytest.fixture(scope="session")
def trained():
    return lambda rendered: [(index, rendered.text[start:end]) for index, start, end in rendered.spans]
