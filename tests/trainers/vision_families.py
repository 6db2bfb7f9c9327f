"""Five families of vision-language models: a saved processor for each, a tiny random model, and the oracle for ids.

SmolVLM's processor is the published one, with smaller tiles. The others are their real classes and TRL's copies of
their chat templates, with a small tokenizer that has their special tokens.
"""

import json
import random
from importlib.util import find_spec
from pathlib import Path

import transformers
from PIL import Image, ImageDraw
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

ALL = ["qwen2_5_vl", "qwen3_vl", "gemma3", "llava_next", "smolvlm"]
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
WORDS = ["what", "is", "in", "this", "picture", "the", "red", "green", "blue", "circle", "square", "one", "two", "no"]

_TEMPLATES = Path(find_spec("trl").origin).parent / "chat_templates"
_QWEN_TOKENS = {"eos_token": "<|im_end|>", "pad_token": "<|endoftext|>"}
_QWEN_MARKS = ["<|im_start|>", "<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
_GEMMA_IMAGE = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
_PINPOINTS = [[16, 32], [32, 16], [32, 32], [48, 16], [16, 48]]
_TEXT = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "initializer_range": 0.2,  # with the usual small weights, the context hardly moves the loss
}
_TOWER = {"hidden_size": 16, "intermediate_size": 16, "initializer_range": 0.2}


def save_processor(family, folder):
    """Writes the files as a model's folder on the Hub has them. That needs neither torch nor torchvision."""
    folder = Path(folder)
    if family == "smolvlm":
        small = {"size": {"longest_edge": 96}, "max_image_size": {"longest_edge": 32}, "image_seq_len": 4}
        transformers.AutoProcessor.from_pretrained(SMOLVLM, **small).save_pretrained(folder)
        return folder
    if family.startswith("qwen"):
        kind = {"qwen2_5_vl": "Qwen2_5_VLProcessor", "qwen3_vl": "Qwen3VLProcessor"}[family]
        tokenizer, settings = _tokenizer(_QWEN_TOKENS, _QWEN_MARKS), {}
        images = {"image_processor_type": "Qwen2VLImageProcessor", "patch_size": 4}
        images["size"] = {"shortest_edge": 16 * 16, "longest_edge": 48 * 48}
    elif family == "gemma3":
        kind, settings = "Gemma3Processor", {"image_seq_length": 16}
        roles = {"bos_token": "<bos>", "eos_token": "<eos>", "pad_token": "<pad>"}
        tokenizer = _tokenizer(roles, ["<start_of_turn>", "<end_of_turn>"], _GEMMA_IMAGE)
        images = {"image_processor_type": "Gemma3ImageProcessor", "size": {"height": 32, "width": 32}}
    else:
        kind = "LlavaNextProcessor"
        settings = {"patch_size": 8, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
        roles = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>"}
        tokenizer = _tokenizer(roles, [], {"image_token": "<image>"})
        images = {"image_processor_type": "LlavaNextImageProcessor", "image_grid_pinpoints": _PINPOINTS}
        images |= {"size": {"shortest_edge": 16}, "crop_size": {"height": 16, "width": 16}}
    tokenizer.chat_template = (_TEMPLATES / f"{family}.jinja").read_text()
    tokenizer.save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps(images | {"processor_class": kind}))
    if settings:
        (folder / "processor_config.json").write_text(json.dumps(settings | {"processor_class": kind}))
    return folder


def _tokenizer(roles, marks, image_roles=None):
    """Like Gemma's, it has tokens for several newlines, so an image's text can merge with the text around it."""
    engine, image_roles = Tokenizer(models.BPE()), image_roles or {}
    engine.pre_tokenizer, engine.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    texts = [" ".join(WORDS), *WORDS, "user", "assistant", "model", "system", "\n\n", "\n\n\n", "\n\n\n\n"]
    engine.train_from_iterator(texts, trainers.BpeTrainer(initial_alphabet=alphabet, show_progress=False))
    engine.add_special_tokens([*roles.values(), *marks, *image_roles.values()])
    if bos := roles.get("bos_token"):
        engine.post_processor = processors.TemplateProcessing(
            single=f"{bos} $A", special_tokens=[(bos, engine.token_to_id(bos))]
        )
    return transformers.PreTrainedTokenizerFast(tokenizer_object=engine, extra_special_tokens=image_roles, **roles)


def load_processor(folder, **settings):
    """The model's own processor. Some also hold one for video, which needs torchvision, so that is left out."""
    name = json.loads(next(Path(folder).glob("*processor_config.json")).read_text())["processor_class"]
    if not name.startswith(("Qwen", "LlavaOnevision")):
        return transformers.AutoProcessor.from_pretrained(folder, **settings)
    attributes = classmethod(lambda cls: ["image_processor", "tokenizer"])
    return type(name, (getattr(transformers, name),), {"get_attributes": attributes}).from_pretrained(
        folder, **settings
    )


def build_model(family, folder, attention=None, **text_settings):
    """A tiny random model for the processor in this folder."""
    import torch

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    number = tokenizer.convert_tokens_to_ids
    ends = {name: getattr(tokenizer, name) for name in ("bos_token_id", "eos_token_id", "pad_token_id")}
    text = _TEXT | ends | {"vocab_size": len(tokenizer)}
    tower = _TOWER | {"num_hidden_layers": 2, "num_attention_heads": 2}
    if family.startswith("qwen"):
        text["rope_parameters"] = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 3, 3]}
        tower = _TOWER | {"depth": 2, "num_heads": 2, "out_hidden_size": 32, "patch_size": 4}
        if family == "qwen3_vl":
            tower |= {"deepstack_visual_indexes": [0], "num_position_embeddings": 64}
        else:
            tower |= {"window_size": 16, "fullatt_block_indexes": [1]}
        names = {"image": "image_pad", "video": "video_pad", "vision_start": "vision_start", "vision_end": "vision_end"}
        settings = {f"{role}_token_id": number(f"<|{token}|>") for role, token in names.items()}
    elif family == "gemma3":
        text |= {"sliding_window": 24, "layer_types": ["sliding_attention", "full_attention"]}
        tower |= {"image_size": 32, "patch_size": 4, "vision_use_head": False}
        settings = {f"{role}_index": number(token) for role, token in _GEMMA_IMAGE.items()}
        settings["mm_tokens_per_image"] = 16
    elif family == "llava_next":
        text["model_type"] = "llama"
        tower |= {"model_type": "clip_vision_model", "image_size": 16, "patch_size": 8}
        settings = {"image_token_index": number("<image>"), "image_grid_pinpoints": _PINPOINTS}
    else:
        text["model_type"] = "llama"
        tower |= {"image_size": 32, "patch_size": 8}
        settings = {"image_token_id": number("<image>"), "scale_factor": 2, "pad_token_id": tokenizer.pad_token_id}
    kind = "idefics3" if family == "smolvlm" else family
    config = transformers.AutoConfig.for_model(kind, text_config=text | text_settings, vision_config=tower, **settings)
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config, attn_implementation=attention)
    if family == "gemma3":  # it starts at zero, and then no image would matter
        torch.nn.init.normal_(model.model.multi_modal_projector.mm_input_projection_weight)
    return model


def save(family, folder):
    """A folder with the processor and the model."""
    build_model(family, save_processor(family, folder)).save_pretrained(folder)
    return Path(folder)


def load_model(folder, **options):
    return transformers.AutoModelForImageTextToText.from_pretrained(folder, **options)


def draw(width, height, seed=0):
    rng = random.Random(seed)
    picture = Image.new("RGB", (width, height), tuple(rng.choices(range(256), k=3)))
    for _ in range(4):
        left, top = rng.randrange(width), rng.randrange(height)
        box = (left, top, left + width // 2, top + height // 2)
        ImageDraw.Draw(picture).ellipse(box, tuple(rng.choices(range(256), k=3)))
    return picture


def chats(folder, image_counts, seed=0):
    """A record for each count, with that many pictures of assorted sizes, which are written to `folder`."""
    rng, records = random.Random(seed), []

    def said(role, images=0):
        text = " ".join(rng.choices(WORDS, k=rng.randint(1, 6)))
        return {"role": role, "content": [*[{"type": "image"}] * images, {"type": "text", "text": text}]}

    for number, count in enumerate(image_counts):
        paths = [Path(folder, f"{seed}-{number}-{place}.png") for place in range(count)]
        for path in paths:
            draw(rng.randint(10, 90), rng.randint(10, 90), rng.random()).save(path)
        later = rng.randint(0, count // 2)
        messages = [said("user", count - later), said("assistant")]
        if later or rng.random() < 0.3:
            messages += [said("user", later), said("assistant")]
        records.append({"messages": messages, "images": [str(path) for path in paths]})
    return records


def processed(processor, record, return_tensors="pt"):
    """What the processor itself makes of one of those records: the oracle for ids, and the model's inputs."""
    paths = iter(record["images"])

    def filled(part):
        return {"type": "image", "path": next(paths)} if part["type"] == "image" else part

    messages = [{**message, "content": [filled(part) for part in message["content"]]} for message in record["messages"]]
    return processor.apply_chat_template(messages, tokenize=True, return_dict=True, return_tensors=return_tensors)
