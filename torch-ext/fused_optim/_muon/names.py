"""What parameters' names say about their roles."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable

# What a parametrization, pruning or an old-style norm stores in place of a tensor. `_g` and
# `original0` are left as they are, because they are a gain beside it.
_STAND_IN = re.compile(r"parametrizations\.(\w+)\.original1?$|(?<!\w)(weight)_(?:v|orig)$")
# PEFT's and torch's wrappers, which are no layers of the model.
_WRAPPER = re.compile(
    r"\.(base_layer|original_module|modules_to_save\.\w+|_orig_mod|_checkpoint_wrapped_module)\b"
)
# From here on, a name tells of a part of its layer.
_PART = re.compile(r"\.(parametrizations\.|lora_[AB]\.|weight(_g)?$).*")

# Parts of the names of tables that are bare parameters, such as a vision transformer's pos_embed.
_BARE_TABLE = re.compile(r"embed|_token|_table|pos_emb|rel_pos|A_log")
_TABLE_LAYER = re.compile(r"emb(?!.*proj)|_bias$|^(wte|wpe|shared|codebook|tokens?)$")

# What transformers calls the heads of models that have no output embeddings.
_HEAD = re.compile(r"classifier|score|lm_head|qa_outputs")
# These are a model's first or last layer, unless they lie in one of its blocks.
_END = re.compile(r"(\w+_)?head(_dist)?|output|conv_in|conv_out|proj_out(_\d)?")
_BLOCK = re.compile(
    r"(layer|block|stage)\w*\.\d|\bh\.\d|attn|attention|\b(mlp|ffn|feed_forward)\b", re.IGNORECASE
)


def plain_name(name: str) -> str:
    """The name that the tensor would have without a parametrization or a wrapper."""
    return _WRAPPER.sub("", _STAND_IN.sub(lambda found: found[1] or found[2], name))


def layer_of(name: str) -> str:
    """The path of the layer whose weight this is or is part of. A bare parameter is its own."""
    return _PART.sub("", plain_name(name))


def is_bare_table(own_name: str) -> bool:
    return bool(_BARE_TABLE.search(own_name))


def is_table(name: str) -> bool:
    """For where the layer's type is not known."""
    words = [word for word in layer_of(name).split(".") if not word.isdigit()]
    is_adapter = ".lora_embedding_" in name or ".trainable_tokens_" in name
    return is_adapter or any(is_bare_table(own) or _TABLE_LAYER.search(own) for own in words[-1:])


def end_layers(layers: Iterable[str]) -> set[str]:
    """The heads and first filters among the layers that have a matrix, given in the model's order.

    A head may have hidden layers, so only its last one counts.
    """
    last_in: dict[str, str] = {}
    for layer in layers:
        words = layer.split(".")
        last_in.update({".".join(words[:end]): layer for end in range(len(words) + 1)})
    unnumbered = {path: re.sub(r"\b\d+\b", "", path) for path in last_in}
    repeats = Counter(unnumbered.values())

    def is_end(path: str) -> bool:
        parent, _, own = path.rpartition(".")
        is_berts = own == "output" and last_in[path] == f"{path}.dense"
        is_in_block = is_berts or _BLOCK.search(parent) or repeats[unnumbered[path]] > 1
        # A ResNet's head. Anywhere else, it is any linear layer's name.
        is_last_fc = own == "fc" and last_in[""] == path
        return bool(
            _HEAD.fullmatch(own) or (not is_in_block and (_END.fullmatch(own) or is_last_fc))
        )

    return {layer for path, layer in last_in.items() if is_end(path)}
