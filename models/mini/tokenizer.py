"""A CLIP tokenizer for the mini world's words, in the published file layout."""

import json
from pathlib import Path
from string import ascii_lowercase

from transformers import CLIPTextConfig

from podia.models.mini.photos import WORDS

TEXT_LENGTH = 8
START, END, PAD = "<|startoftext|>", "<|endoftext|>", "!"

# Each word is merged from its end backward. Only one pair at a time touches the end, so merges never compete.
_MERGES = list(dict.fromkeys((word[-n - 1], word[-n:] + "</w>") for word in WORDS for n in range(1, len(word))))
_TOKENS = [PAD, *ascii_lowercase, *(f"{letter}</w>" for letter in ascii_lowercase), *map("".join, _MERGES), START, END]


def write_tokenizer(folder: Path) -> None:
    special = {"bos_token": START, "eos_token": END, "unk_token": END, "pad_token": PAD}
    files = {
        "vocab.json": json.dumps({token: index for index, token in enumerate(_TOKENS)}),
        "merges.txt": "\n".join(["#version: 0.2", *map(" ".join, _MERGES)]),
        "special_tokens_map.json": json.dumps(special),
        "tokenizer_config.json": json.dumps(
            {"tokenizer_class": "CLIPTokenizer", "model_max_length": TEXT_LENGTH} | special
        ),
    }
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        (folder / name).write_text(text + "\n", encoding="utf-8")


def text_config() -> CLIPTextConfig:
    return CLIPTextConfig(
        vocab_size=len(_TOKENS),
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=1,
        num_attention_heads=2,
        max_position_embeddings=TEXT_LENGTH,
        hidden_act="gelu",
        pad_token_id=_TOKENS.index(PAD),
        bos_token_id=_TOKENS.index(START),
        eos_token_id=_TOKENS.index(END),
    )
