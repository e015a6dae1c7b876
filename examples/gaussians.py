"""Fits an image with 2D Gaussians. A step sees one crop, and moves the Gaussians in it."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

import numpy
import torch
from kernels import get_kernel
from matplotlib.cbook import get_sample_data
from PIL import Image
from torch import Tensor
from tqdm import tqdm

optim = get_kernel("org/fused-optim", version=1)

SIZE, CROP = 128, 32
LEARNING_RATES = {"means": 0.3, "log_scales": 0.05, "angles": 0.1, "colors": 0.04}

Gaussians = dict[str, Tensor]


def render(gaussians: Gaussians, corner: Tensor) -> tuple[Tensor, Tensor]:
    """The crop at `corner`, and which Gaussians are visible in it."""
    reach = CROP / 2 + 3 * gaussians["log_scales"].exp().amax(1)
    visible = (gaussians["means"] - corner - CROP / 2).abs().amax(1) < reach
    means, log_scales, angles, colors = (tensor[visible] for tensor in gaussians.values())
    axis = torch.arange(CROP, device=corner.device) + 0.5
    dy, dx = (torch.cartesian_prod(axis, axis) + corner).T[:, :, None] - means.T[:, None]
    scales, cos, sin = log_scales.exp(), angles.cos(), angles.sin()
    distance = ((cos * dx + sin * dy) / scales[:, 0]) ** 2 + (
        (cos * dy - sin * dx) / scales[:, 1]
    ) ** 2
    weights = (-distance.clamp(max=40) / 2).exp()
    return (weights @ colors).view(CROP, CROP, 3), visible


@torch.no_grad()
def densify(gaussians: Gaussians, optimizer: Any) -> None:
    """Splits the third of the Gaussians that is pulled hardest, and drops the faintest."""
    squares = optimizer.state[gaussians["means"]]["exp_avg_sq"]
    pull = squares.float().view(len(squares), -1).mean(1)
    split = pull > pull.quantile(2 / 3)
    (kept,) = torch.where(~split & (gaussians["colors"].abs().amax(1) > 0.004))
    offsets = torch.randn_like(gaussians["means"][split]) * gaussians["log_scales"][split].exp() / 2
    changes: dict[str, Any] = {"means": torch.cat([offsets, -offsets]), "log_scales": -0.35}

    # The kept Gaussians bring their state along, and the halves start afresh.
    rows = torch.cat([kept, kept.new_full([2 * len(offsets)], -1)])
    for name, old in gaussians.items():
        halves = torch.cat([old[split], old[split]]) + changes.get(name, 0)
        gaussians[name] = torch.cat([old[kept], halves]).requires_grad_()
        optimizer.replace_parameter(old, gaussians[name], rows)


def load_image(path: Path | None) -> Tensor:
    photo = Image.open(path or str(get_sample_data("grace_hopper.jpg", asfileobj=False)))
    pixels = numpy.array(photo.convert("RGB").resize((SIZE, SIZE)))
    return torch.tensor(pixels, device="cuda" if torch.cuda.is_available() else "cpu") / 255


def fit(target: Tensor, steps: int, seed: int = 0, **options: Any) -> tuple[Gaussians, Any]:
    """The fitted Gaussians and their optimizer, to which `options` go."""
    torch.manual_seed(seed)
    start = {
        "means": torch.rand(400, 2) * SIZE,
        "log_scales": torch.full((400, 2), 1.4),
        "angles": torch.rand(400) * torch.pi,
        "colors": torch.full((400, 3), 0.1),
    }
    gaussians = {name: tensor.to(target.device).requires_grad_() for name, tensor in start.items()}
    groups = [
        {"params": [gaussians[name]], "lr": lr, "name": name} for name, lr in LEARNING_RATES.items()
    ]
    optimizer = optim.SelectiveAdam(
        groups, eps=1e-15, bias_correction="per_row", seed=seed, **options
    )
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    # Clamping shows the edges as often as the middle.
    corners = torch.randint(-CROP // 2, SIZE - CROP // 2, (steps, 2)).clamp(0, SIZE - CROP)

    for step, (y, x) in enumerate(tqdm(corners.tolist(), leave=False), 1):
        crop, visible = render(gaussians, target.new_tensor([y, x]))
        (crop - target[y : y + CROP, x : x + CROP]).square().mean().backward()
        optimizer.step(visible)
        optimizer.zero_grad()
        scheduler.step()
        if step % max(steps // 10, 1) == 0 and step <= steps / 2:
            densify(gaussians, optimizer)
    return gaussians, optimizer


@torch.no_grad()
def render_all(gaussians: Gaussians) -> Tensor:
    corner, starts = gaussians["means"].new_tensor, range(0, SIZE, CROP)
    strips = [[render(gaussians, corner([y, x]))[0] for x in starts] for y in starts]
    return torch.cat([torch.cat(strip, 1) for strip in strips]).clamp(0, 1)


def psnr(fitted: Tensor, target: Tensor) -> float:
    return float(-10 * (fitted - target).square().mean().log10())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--image", type=Path, help="default: matplotlib's photo of Grace Hopper")
    parser.add_argument("--steps", type=int, default=3000)
    parser.add_argument("--output", type=Path, default=Path("out/gaussians.png"))
    args = parser.parse_args()
    target = load_image(args.image)
    gaussians, _ = fit(target, args.steps)
    fitted = render_all(gaussians)
    args.output.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray((torch.cat([target, fitted], 1) * 255).byte().cpu().numpy()).save(args.output)
    count = len(gaussians["means"])
    print(f"{count} Gaussians, PSNR {psnr(fitted, target):.1f} dB. Saved {args.output}")


if __name__ == "__main__":
    main()
