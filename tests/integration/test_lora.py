"""examples/lora.py, on a small Stable Diffusion and a small SDXL with random weights."""

import pytest
import torch
from integration.trainers import IN_ONE_WORKER

pytestmark = IN_ONE_WORKER


def small_pipeline(is_xl):
    from diffusers import (
        AutoencoderKL,
        DDIMScheduler,
        StableDiffusionPipeline,
        StableDiffusionXLPipeline,
        UNet2DConditionModel,
    )
    from transformers import (
        CLIPTextConfig,
        CLIPTextModel,
        CLIPTextModelWithProjection,
        CLIPTokenizer,
    )

    words = {"<|startoftext|>": 0, "<|endoftext|>": 1, "a</w>": 2}
    text = CLIPTextConfig(
        vocab_size=3, hidden_size=16, intermediate_size=16, num_hidden_layers=1,
        num_attention_heads=2, bos_token_id=0, eos_token_id=1, projection_dim=8,
    )  # fmt: skip
    of_xl = {
        "cross_attention_dim": 32, "addition_embed_type": "text_time", "addition_time_embed_dim": 4,
        "projection_class_embeddings_input_dim": 6 * 4 + 8,
    }  # fmt: skip
    unet = UNet2DConditionModel(
        sample_size=8, block_out_channels=(32,), layers_per_block=1,
        down_block_types=("CrossAttnDownBlock2D",), up_block_types=("CrossAttnUpBlock2D",),
        **(of_xl if is_xl else {"cross_attention_dim": 16}),
    )  # fmt: skip
    tokenizer = CLIPTokenizer(vocab=words, merges=[], model_max_length=4)
    scheduler = DDIMScheduler(steps_offset=1, clip_sample=False)
    vae = AutoencoderKL(block_out_channels=(32,))
    if is_xl:
        encoders = CLIPTextModel(text), CLIPTextModelWithProjection(text)
        return StableDiffusionXLPipeline(vae, *encoders, tokenizer, tokenizer, unet, scheduler)
    return StableDiffusionPipeline(
        vae, CLIPTextModel(text), tokenizer, unet, scheduler,
        safety_checker=None, feature_extractor=None, requires_safety_checker=False,
    )  # fmt: skip


@pytest.mark.parametrize("is_xl", [False, True])
def test_a_lora_learns_and_loads_into_the_pipeline(tmp_path, is_xl):
    from PIL import Image

    from examples import lora

    pipeline = small_pipeline(is_xl)
    pipeline.save_pretrained(tmp_path / "model")
    Image.new("RGB", (12, 9), "red").save(tmp_path / "red.png")
    given = [tmp_path / "model", tmp_path, "a", "--steps", 40, "--output", tmp_path / "lora"]
    given += ["--optimizer", "CAME", "--options", '{"lr": 3e-4}']
    lora.main(list(map(str, given)))

    (clean,), text = lora.latents_of(pipeline, tmp_path, 8), lora.conditions_of(pipeline, "a", 8)
    noise, times = torch.randn(32, 4, 8, 8), torch.linspace(0, 999, 32).long()
    noisy = pipeline.scheduler.add_noise(clean, noise, times)
    conditions = torch.utils._pytree.tree_map(lambda own: own.repeat_interleave(32, 0), text)

    def loss():
        return (pipeline.unet(noisy, times, **conditions).sample - noise).square().mean()

    before = loss()
    pipeline.load_lora_weights(tmp_path / "lora")
    assert loss() < 0.9 * before
