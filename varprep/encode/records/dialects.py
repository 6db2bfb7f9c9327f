"""The names that trainers and APIs give to the parts of a record. To read another spelling, add it here."""

SHAPES = {
    "text": ("text",),
    "tokenized": ("input_ids",),
    "prompt-completion": ("prompt", "completion"),
    "alpaca": ("instruction", "output"),
    "messages": ("messages",),
    "sharegpt": ("conversations",),
    "pairs": ("chosen", "rejected"),
}
"""The usual columns of each shape."""

SIDES = (
    SHAPES["pairs"],
    ("preferred_output", "non_preferred_output"),  # OpenAI
    ("chosen_messages", "rejected_messages"),  # LLaMA-Factory
    ("chosen_response", "rejected_response"),  # Axolotl
    *((chosen, "rejected_response") for chosen in ("response", "output", "messages", "conversations")),  # ms-swift
    ("messages", "rejected_messages"),  # ms-swift
)
"""The chosen and the rejected column of a pair. The first that a record has are read."""

# These are tried only if the records have none of the above.
QUESTIONS = ("instruction", "prompt", "question", "query", "problem", "input")
ANSWERS = ("response", "answer", "output", "completion", "solution")
OTHER_CHAT = "conversation"  # ms-swift, LMSYS
OTHER_TEXT = "content"  # The Stack

CHAT_COLUMNS = {
    "system": "system",
    "tools": "tools",
    "functions": "tools",  # OpenAI, before tools
    "chat_template_kwargs": "chat_template_kwargs",
    "enable_thinking": "enable_thinking",  # verl
}
"""The columns that any chat may have, and what each is read as."""
ALPACA_COLUMNS = {"input": "input", "history": "history"}
QUESTION_COLUMNS = {"system_prompt": "system"}  # ms-swift, OpenOrca
MEDIA_COLUMNS = ("image", "images", "audio", "audios", "video", "videos", "rejected_images")
LOSS_MASKS = ("completion_mask", "assistant_masks", "assistant_mask", "assistant_tokens_mask", "loss_mask")
POSITIONS = ("position_ids", "input_pos")
BOUNDARIES = ("seq_lengths", "seq_lens", "cu_seqlens")

MESSAGE_KEYS = {"from": "role", "value": "content"}  # ShareGPT
CALL_ROLES = ("function_call", "tool_call")  # LLaMA-Factory, ms-swift
"""The content of such a message is a tool call."""
ROLE_NAMES = {
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "model", "bot", *CALL_ROLES), "assistant"),
    **dict.fromkeys(("observation", "observations", "function", "function_response", "tool_response"), "tool"),
}
PARTS = {
    **dict.fromkeys(("text", "input_text", "output_text"), "text"),
    **dict.fromkeys(("reasoning", "thinking"), "reasoning"),
    "tool_call": "call",  # LLaMA-Factory
    "tool_use": "call",  # Anthropic
    "tool_result": "result",  # Anthropic
}
"""What a part of a message's content holds, by its type."""
ARGUMENTS = ("arguments", "parameters", "input")
"""The key of a tool call's arguments: OpenAI's, Llama's and Anthropic's."""
TOOL_KEYS = {"input_schema": "parameters"}  # Anthropic

WEIGHTS = (
    "weight",  # OpenAI, Axolotl
    "loss_weight",  # LLaMA-Factory
    "loss_scale",  # ms-swift
)
"""Keys of a message that hold a number, where 0 leaves it untrained."""
SWITCHES = {
    "train": True,  # Axolotl
    "training": True,  # Axolotl
    "trainable": True,
    "loss": True,  # ms-swift
    "loss_mask": True,  # verl
    "step_loss_mask": True,  # slime
    "masked": False,  # torchtune
}
"""Keys of a message that hold true or false, and the value that lets it be trained."""
PARTIAL_MARKS = ("train_detail", "training_detail", "reasoning_training_detail")  # Axolotl
"""Keys that mark only some characters of a message as trained."""
