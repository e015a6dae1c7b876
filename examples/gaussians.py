"""Fits an image with 2D Gaussians. A step sees one crop, and moves the Gaussians in it."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from pathlib import Path

import numpy
import torch
from kernels import get_kernel
from matplotlib.cbook import get_sample_data
from PIL import Image
from torch import Tensor
from tqdm import trange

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


def rebuild(
    gaussians: Gaussians, optimizer: torch.optim.Optimizer, change: Callable[[Tensor, str], Tensor]
) -> None:
    """Replaces every parameter and state by `change(tensor, name)`."""
    for group in optimizer.param_groups:
        name, (old,) = group["name"], group["params"]
        new = gaussians[name] = change(old.detach(), name).requires_grad_()
        group["params"] = [new]
        state = optimizer.state.pop(old)
        optimizer.state[new] = {
            k: v if k == "step" else change(v, "state") for k, v in state.items()
        }


def densify(gaussians: Gaussians, optimizer: torch.optim.Optimizer) -> None:
    """Splits the third of the Gaussians that is pulled hardest, and drops the faintest."""
    pull = optimizer.state[gaussians["means"]]["exp_avg_sq"].sum(1)
    split = pull > pull.quantile(2 / 3)
    kept = ~split & (gaussians["colors"].abs().amax(1) > 0.004)
    offsets = (
        torch.randn_like(gaussians["means"][split])
        * gaussians["log_scales"][split].exp().detach()
        / 2
    )

    def change(tensor: Tensor, name: str) -> Tensor:
        halves = torch.cat([tensor[split], tensor[split]])
        if name == "means":
            halves += torch.cat([offsets, -offsets])
        elif name == "log_scales":
            halves -= 0.35
        elif name == "state":
            halves.zero_()
        return torch.cat([tensor[kept], halves])

    rebuild(gaussians, optimizer, change)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--image", type=Path, help="default: matplotlib's photo of Grace Hopper")
    parser.add_argument("--steps", type=int, default=3000)
    parser.add_argument("--output", type=Path, default=Path("out/gaussians.png"))
    args = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    photo = Image.open(args.image or str(get_sample_data("grace_hopper.jpg", asfileobj=False)))
    target = (
        torch.tensor(numpy.array(photo.convert("RGB").resize((SIZE, SIZE))), device=device) / 255
    )

    torch.manual_seed(0)
    start = {
        "means": torch.rand(400, 2) * SIZE,
        "log_scales": torch.full((400, 2), 1.4),
        "angles": torch.rand(400) * torch.pi,
        "colors": torch.full((400, 3), 0.1),
    }
    gaussians = {name: tensor.to(device).requires_grad_() for name, tensor in start.items()}
    groups = [
        {"params": [gaussians[name]], "lr": lr, "name": name} for name, lr in LEARNING_RATES.items()
    ]
    optimizer = optim.SelectiveAdam(groups, eps=1e-15, bias_correction="per_row")
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.steps)

    for step in trange(1, args.steps + 1):
        # Clamping shows the edges as often as the middle.
        y, x = torch.randint(-CROP // 2, SIZE - CROP // 2, (2,)).clamp(0, SIZE - CROP).tolist()
        crop, visible = render(gaussians, target.new_tensor([y, x]))
        (crop - target[y : y + CROP, x : x + CROP]).square().mean().backward()
        optimizer.step(visible)
        optimizer.zero_grad()
        scheduler.step()
        if step % max(args.steps // 10, 1) == 0 and step <= args.steps / 2:
            densify(gaussians, optimizer)

    with torch.no_grad():
        corners = range(0, SIZE, CROP)
        strips = [
            [render(gaussians, target.new_tensor([y, x]))[0] for x in corners] for y in corners
        ]
        fitted = torch.cat([torch.cat(strip, 1) for strip in strips]).clamp(0, 1)
    args.output.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray((torch.cat([target, fitted], 1) * 255).byte().cpu().numpy()).save(args.output)
    psnr = -10 * (fitted - target).square().mean().log10()
    print(f"{len(gaussians['means'])} Gaussians, PSNR {psnr:.1f} dB. Saved {args.output}")


if __name__ == "__main__":
    main()
