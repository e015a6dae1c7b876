"""Trains a LoRA for Stable Diffusion or SDXL on a folder of images, with any of the optimizers.

python -m examples.lora stabilityai/sd-turbo photos/ "a photo of a corgi" --optimizer Prodigy
"""

from __future__ import annotations

import argparse
import json
from pathlib import Path
from typing import Any

import torch
from diffusers import DDPMScheduler, DiffusionPipeline
from kernels import get_kernel
from peft import LoraConfig, get_peft_model_state_dict
from PIL import Image, ImageOps
from torch import Tensor
from tqdm import trange

optim = get_kernel("org/fused-optim", version=1, trust_remote_code=True)


@torch.no_grad()
def latents_of(pipeline: Any, folder: Path, size: int) -> list[Tensor]:
    paths = sorted(p for p in folder.iterdir() if p.suffix.lower() in Image.registered_extensions())
    if not paths:
        raise SystemExit(f"{folder} has no images")
    images = (ImageOps.fit(Image.open(path).convert("RGB"), (size, size)) for path in paths)
    vae = pipeline.vae
    pixels = (pipeline.image_processor.preprocess(i).to(vae.device, vae.dtype) for i in images)
    return [vae.encode(own).latent_dist.mode() * vae.config.scaling_factor for own in pixels]


@torch.no_grad()
def conditions_of(pipeline: Any, prompt: str, size: int) -> dict[str, Any]:
    text, _, *pooled = pipeline.encode_prompt(
        prompt, device=pipeline.device, num_images_per_prompt=1, do_classifier_free_guidance=False
    )
    if not pooled:
        return {"encoder_hidden_states": text}
    # SDXL is also told the image's size, where it was cropped, and the size to make.
    added = {
        "text_embeds": pooled[0],
        "time_ids": text.new_tensor([[size, size, 0, 0, size, size]]),
    }
    return {"encoder_hidden_states": text, "added_cond_kwargs": added}


def train(pipeline: Any, args: argparse.Namespace) -> None:
    unet, scheduler = pipeline.unet, DDPMScheduler.from_config(pipeline.scheduler.config)
    size = args.size or unet.config.sample_size * pipeline.vae_scale_factor
    latents = latents_of(pipeline, args.images, size)
    conditions = conditions_of(pipeline, args.prompt, size)
    layers = ["to_q", "to_k", "to_v", "to_out.0", "ff.net.0.proj", "ff.net.2"]
    unet.requires_grad_(False)
    unet.add_adapter(LoraConfig(r=args.rank, lora_alpha=args.rank, target_modules=layers))

    params = [param for param in unet.parameters() if param.requires_grad]
    optimizer = getattr(optim, args.optimizer)(params, **{"max_grad_norm": 1.0, **args.options})
    for step in (progress := trange(args.steps)):
        clean = latents[step % len(latents)]
        noise = torch.randn_like(clean)
        time = torch.randint(scheduler.config.num_train_timesteps, (1,), device=clean.device)
        is_velocity = scheduler.config.prediction_type == "v_prediction"
        target = scheduler.get_velocity(clean, noise, time) if is_velocity else noise
        prediction = unet(scheduler.add_noise(clean, noise, time), time, **conditions).sample
        loss = torch.nn.functional.mse_loss(prediction.float(), target.float())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        progress.set_postfix(loss=loss.item())
    if isinstance(optimizer, optim.AdamWScheduleFree):
        optimizer.eval()


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a pipeline's name on the Hub, or its folder")
    parser.add_argument("images", type=Path)
    parser.add_argument("prompt")
    parser.add_argument("--optimizer", default="AdamW", help="the name of a class")
    parser.add_argument("--options", type=json.loads, default={}, help='such as {"lr": 1e-4}')
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--size", type=int, help="in pixels; by default the model's own")
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--output", type=Path, default=Path("out/lora"))
    args = parser.parse_args(arguments)

    has_gpu = torch.cuda.is_available()
    dtype = torch.bfloat16 if has_gpu else torch.float32
    pipeline = DiffusionPipeline.from_pretrained(args.model, dtype=dtype)
    train(pipeline.to("cuda" if has_gpu else "cpu"), args)
    weights = get_peft_model_state_dict(pipeline.unet)
    pipeline.save_lora_weights(args.output, unet_lora_layers=weights)
    print(f"Saved {args.output}; load it with pipeline.load_lora_weights")


if __name__ == "__main__":
    main()
