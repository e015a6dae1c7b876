"""Muon sorts the parameters of real models, with the model and by their names alone."""

import pytest
from support import optim

# The imports take longer than the tests, so one worker runs them all.
pytestmark = [pytest.mark.callers, pytest.mark.slow, pytest.mark.xdist_group("trainers")]

TABLES = "word_embeddings position_embeddings token_type_embeddings"
# The ends of the names of the layers, other than vectors, that AdamW steps.
FOR_ADAMW = {
    "bert": TABLES,
    "roberta": f"{TABLES} classifier.out_proj",
    "llama": "embed_tokens lm_head",
    "lora": "lora_embedding_A.default lora_embedding_B.default score.modules_to_save.default",
    "gpt2": "wte wpe",
    "t5": "shared relative_attention_bias",
    "mixtral": "embed_tokens lm_head",
    "rwkv": "embeddings head",
    "wav2vec2": "lm_head",
    "encodec": "",
    "unet": "conv_in conv_out",
    "vae": "conv_in conv_out",
    "flux": "^proj_out",
    "dit": "embedding_table proj_out_1 proj_out_2",
    "vit": "pos_embed head",
    "deit": "pos_embed head head_dist",
    "resnet": "^fc",
    "convnext": "head.fc",
    "nfnet": "head.fc",
}
# Linear layers that only their type tells from tables.
NAMED_LIKE_TABLES = {"flux": "x_embedder context_embedder"}


@pytest.fixture(scope="module")
def models():
    from real_models import all_models

    return all_models()


@pytest.mark.parametrize("label", FOR_ADAMW)
@pytest.mark.parametrize("has_model", [True, False], ids=["by layers", "by names"])
def test_each_parameter_is_stepped_as_its_role_asks(models, label, has_model):
    model, endings = models[label], FOR_ADAMW[label].split()
    endings += [] if has_model else NAMED_LIKE_TABLES.get(label, "").split()

    def expected(name, param):
        if param.squeeze().dim() < 2 and (param.dim() < 2 or not name.endswith("weight")):
            return "vector"
        layer = f"^{name.removesuffix('.weight')}"
        if any(layer.endswith((f".{own}", f"^{own.lstrip('^')}")) for own in endings):
            return "adamw"
        return "experts" if ".experts." in name else "muon"

    def found(group):
        if group["use_muon"]:
            return "experts" if group["matrices"] == "batched" else "muon"
        return "adamw" if group["weight_decay"] else "vector"

    optimizer = optim.Muon(optim.Muon.groups(model) if has_model else model.named_parameters())
    ways = {name: found(group) for group in optimizer.param_groups for name in group["param_names"]}
    trained = {name: param for name, param in model.named_parameters() if param.requires_grad}
    assert {name: ways[name] for name in trained} == {
        name: expected(name, param) for name, param in trained.items()
    }
