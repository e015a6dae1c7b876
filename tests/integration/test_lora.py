"""examples/lora.py, on a small Stable Diffusion with random weights."""

import torch
from integration.trainers import IN_ONE_WORKER

pytestmark = IN_ONE_WORKER


def small_pipeline():
    from diffusers import (
        AutoencoderKL,
        DDIMScheduler,
        StableDiffusionPipeline,
        UNet2DConditionModel,
    )
    from transformers import CLIPTextConfig, CLIPTextModel, CLIPTokenizer

    words = {"<|startoftext|>": 0, "<|endoftext|>": 1, "a</w>": 2}
    text = CLIPTextConfig(
        vocab_size=3, hidden_size=16, intermediate_size=16, num_hidden_layers=1,
        num_attention_heads=2, bos_token_id=0, eos_token_id=1,
    )  # fmt: skip
    unet = UNet2DConditionModel(
        sample_size=8, block_out_channels=(32,), layers_per_block=1, cross_attention_dim=16,
        down_block_types=("CrossAttnDownBlock2D",), up_block_types=("CrossAttnUpBlock2D",),
    )  # fmt: skip
    tokenizer = CLIPTokenizer(vocab=words, merges=[], model_max_length=4)
    scheduler = DDIMScheduler(steps_offset=1, clip_sample=False)
    return StableDiffusionPipeline(
        AutoencoderKL(block_out_channels=(32,)), CLIPTextModel(text), tokenizer, unet, scheduler,
        safety_checker=None, feature_extractor=None, requires_safety_checker=False,
    )  # fmt: skip


def test_a_lora_learns_and_loads_into_the_pipeline(tmp_path):
    from PIL import Image

    from examples import lora

    pipeline = small_pipeline()
    pipeline.save_pretrained(tmp_path / "model")
    Image.new("RGB", (12, 9), "red").save(tmp_path / "red.png")
    given = [tmp_path / "model", tmp_path, "a", "--steps", 40, "--output", tmp_path / "lora"]
    given += ["--optimizer", "CAME", "--options", '{"lr": 3e-4}']
    lora.main(list(map(str, given)))

    (clean,), text = lora.latents_of(pipeline, tmp_path, 8), lora.conditions_of(pipeline, "a", 8)
    noise, times = torch.randn(32, 4, 8, 8), torch.linspace(0, 999, 32).long()
    noisy = pipeline.scheduler.add_noise(clean, noise, times)
    inputs = noisy, times, text["encoder_hidden_states"].expand(32, -1, -1)
    before = (pipeline.unet(*inputs).sample - noise).square().mean()
    pipeline.load_lora_weights(tmp_path / "lora")
    assert (pipeline.unet(*inputs).sample - noise).square().mean() < 0.9 * before
