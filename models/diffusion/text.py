"""The CLIP text encoder of a diffusers folder."""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor
from transformers import CLIPTextModel, CLIPTokenizer

from podia.errors import InputError
from podia.models.pretrained import load_pretrained


def tokenize(folder: Path, texts: Sequence[str]) -> Tensor:
    """Token ids [N, L], padded as the folder says. A text that would be cut off is refused."""
    tokenizer = CLIPTokenizer.from_pretrained(folder / "tokenizer", local_files_only=True)
    limit = tokenizer.model_max_length
    rows = tokenizer(list(texts), padding="max_length", max_length=limit, verbose=False).input_ids
    for text, row in zip(texts, rows, strict=True):
        if len(row) > limit:
            raise InputError(
                f"{text[:50]!r}... is {len(row)} tokens long, and the text encoder reads {limit}. Shorten it."
            )
    return torch.tensor(rows)


@torch.no_grad()
def embed_texts(folder: Path, texts: Sequence[str], device: torch.device) -> Tensor:
    """Embeddings [N, L, D]. The encoder is loaded for this call only, so pass every text at once."""
    encoder = load_pretrained(CLIPTextModel, folder / "text_encoder", device)
    # One at a time, so that a text's embedding does not depend on its neighbours even in the last bit.
    return torch.cat([encoder(ids[None].to(device)).last_hidden_state for ids in tokenize(folder, texts)])
