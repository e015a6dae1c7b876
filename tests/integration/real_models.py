"""Small models of transformers, timm and diffusers, with random weights."""

import importlib.util
import sys
from contextlib import contextmanager
from unittest import mock

import diffusers
import peft
import transformers

TEXT = {
    "vocab_size": 50,
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}


def transformer(name, *, config=None, **options):
    cls = getattr(transformers, name)
    return cls(cls.config_class(**(config or {**TEXT, **options})))


@contextmanager
def timm():
    """PyPI's torchvision does not load beside every torch, and timm's models use nothing of it."""
    parts = ["", ".ops", ".ops.misc", ".models", ".models.feature_extraction", ".transforms"]
    parts += [".transforms.functional", ".datasets"]
    stand_ins = {f"torchvision{part}": mock.MagicMock() for part in parts}
    if importlib.util.find_spec("torchvision"):
        stand_ins = {}
    sys.modules.update(stand_ins)
    try:
        yield importlib.import_module("timm")
    finally:
        for name in [name for name in sys.modules if name.partition(".")[0] == "timm"]:
            del sys.modules[name]
        for name in stand_ins:
            del sys.modules[name]


def of_timm():
    small = {"embed_dim": 16, "depth": 1, "num_heads": 2, "img_size": 32}
    with timm() as package:
        return {
            "vit": package.create_model("vit_tiny_patch16_224", **small),
            "deit": package.create_model("deit_tiny_distilled_patch16_224", **small),
            "resnet": package.create_model("test_resnet"),
            "convnext": package.create_model("test_convnext"),
            "nfnet": package.create_model("test_nfnet"),
        }


def of_transformers():
    encodec = {"num_filters": 4, "hidden_size": 8, "codebook_size": 8, "codebook_dim": 8}
    wav2vec = {"conv_dim": [8, 8], "conv_stride": [2, 2], "conv_kernel": [3, 3]}
    llama = transformer("LlamaForSequenceClassification")
    lora = peft.LoraConfig(task_type="SEQ_CLS", r=2, target_modules=["q_proj", "embed_tokens"])
    bert = transformers.BertModel(transformers.BertConfig(**TEXT), add_pooling_layer=False)
    return {
        "bert": bert,
        "roberta": transformer("RobertaForSequenceClassification"),
        "llama": transformer("LlamaForCausalLM"),
        "lora": peft.get_peft_model(llama, lora),
        "gpt2": transformer("GPT2LMHeadModel"),
        "t5": transformer("T5ForConditionalGeneration", d_ff=32, d_kv=8, num_decoder_layers=1),
        "mixtral": transformer("MixtralForCausalLM", num_key_value_heads=2),
        "rwkv": transformer("RwkvForCausalLM", num_hidden_layers=2),
        "wav2vec2": transformer("Wav2Vec2ForCTC", **wav2vec, num_conv_pos_embedding_groups=2),
        "encodec": transformer("EncodecModel", config=encodec),
    }


def of_diffusers():
    blocks = {"block_out_channels": (8, 8), "norm_num_groups": 4, "layers_per_block": 1}
    heads = {"num_layers": 1, "attention_head_dim": 8, "num_attention_heads": 2, "in_channels": 4}
    return {
        "unet": diffusers.UNet2DConditionModel(
            down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
            up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
            cross_attention_dim=8,
            attention_head_dim=2,
            **blocks,
        ),
        "vae": diffusers.AutoencoderKL(block_out_channels=(8,), norm_num_groups=4),
        "flux": diffusers.FluxTransformer2DModel(
            num_single_layers=1, joint_attention_dim=8, pooled_projection_dim=8, **heads
        ),
        "dit": diffusers.DiTTransformer2DModel(sample_size=4, num_embeds_ada_norm=5, **heads),
    }


def all_models():
    return {**of_transformers(), **of_diffusers(), **of_timm()}
