"""The documented formulas in float64 torch, for one step from given states."""

import torch


def wide(tensor):
    tensor = tensor.detach().cpu()
    if tensor.is_complex():
        return torch.view_as_real(tensor.resolve_conj()).to(torch.float64, copy=True)
    return tensor.to(torch.float64, copy=True)


def adam(p, g, states, t, *, lr, betas, eps, weight_decay, decoupled=True, skip_zero=False):
    before = [p, *states]
    moved = g != 0
    if decoupled:
        p = p * (1 - lr * weight_decay)
    else:
        g = g + weight_decay * p
    m = betas[0] * states[0] + (1 - betas[0]) * g
    v = betas[1] * states[1] + (1 - betas[1]) * g * g
    states = [m, v, *(torch.maximum(v, highest) for highest in states[2:])]
    denominator = (states[-1] / (1 - betas[1] ** t)).sqrt() + eps
    after = [p - lr / (1 - betas[0] ** t) * m / denominator, *states]
    return [torch.where(moved, *pair) for pair in zip(after, before)] if skip_zero else after


def selective(
    p, g, states, t, visible, *, lr, betas, eps, weight_decay, corrected=True, decoupled=False
):
    """`t` is a number, or has a count for each row. The second moment may have a value for each."""
    by_row = (-1, *[1] * (p.dim() - 1))
    t = t.view(by_row) if torch.is_tensor(t) else t
    g, shrink = (g, 1 - lr * weight_decay) if decoupled else (g + weight_decay * p, 1)
    is_per_row = states[1].dim() < p.dim()
    squares = (g * g).flatten(1).mean(1).view(by_row) if is_per_row else g * g
    old_v = states[1].view(by_row) if is_per_row else states[1]
    m = betas[0] * states[0] + (1 - betas[0]) * g
    v = betas[1] * old_v + (1 - betas[1]) * squares
    factor = (1 - betas[1] ** t) ** 0.5 / (1 - betas[0] ** t) if corrected else 1
    after = [p * shrink - lr * factor * m / (v.sqrt() + eps), m, v]
    p, m, v = (
        torch.where(visible.view(by_row), *pair) for pair in zip(after, [p, states[0], old_v])
    )
    return [p, m, v.view(states[1].shape)]


def adan(p, g, states, t, *, lr, betas, eps, weight_decay, no_prox=False):
    m, n, diff, neg_pre_grad = states
    b1, b2, b3 = betas
    d = torch.zeros_like(g) if t == 1 else g + neg_pre_grad
    m = b1 * m + (1 - b1) * g
    diff = b2 * diff + (1 - b2) * d
    n = b3 * n + (1 - b3) * (g + b2 * d) ** 2
    u = lr * (m / (1 - b1**t) + b2 * diff / (1 - b2**t)) / ((n / (1 - b3**t)).sqrt() + eps)
    p = p * (1 - lr * weight_decay) - u if no_prox else (p - u) / (1 + lr * weight_decay)
    return [p, m, n, diff, -g]


def lion(p, g, states, t, *, lr, betas, weight_decay):
    (m,) = states
    direction = (betas[0] * m + (1 - betas[0]) * g).sign()
    return [p * (1 - lr * weight_decay) - lr * direction, betas[1] * m + (1 - betas[1]) * g]


def sgd(p, g, states, t, *, lr, momentum, dampening, weight_decay, nesterov):
    g = g + weight_decay * p
    if not momentum:
        return [p - lr * g]
    buffer = g if t == 1 else momentum * states[0] + (1 - dampening) * g
    return [p - lr * (g + momentum * buffer if nesterov else buffer), buffer]


def assert_rounded_once(actual, exact, stochastic=False, terms=0.0):
    """Within the rounding of one store, and float32's error in the arithmetic before it.

    `terms` is the size of the values that were summed, whose error remains where they cancel.
    """
    info = torch.finfo(actual.dtype)
    arithmetic = 1e-12 if info.bits == 64 else 1e-5
    spacing = info.eps * (1 if stochastic else 0.5)
    slack = 8 * torch.finfo(torch.promote_types(actual.dtype, torch.float32)).eps * terms
    torch.testing.assert_close(
        wide(actual),
        exact + (wide(actual) - exact).clamp(-slack, slack),
        rtol=spacing + arithmetic,
        atol=arithmetic / 5 + info.tiny * info.eps,
    )


def orthogonalised(u, coefficients=((3.4445, -4.775, 2.0315),) * 5, eps=1e-7):
    x = u / max(u.norm(), eps)
    for a, b, c in coefficients:
        gram = x @ x.T
        x = a * x + (b * gram + c * gram @ gram) @ x
    return x


def muon(p, g, m, *, lr, weight_decay, momentum, nesterov, adjust_lr_fn=None, **iteration):
    m = momentum * m + (1 - momentum) * g
    u = (1 - momentum) * g + momentum * m if nesterov else m
    h, w = p.shape
    ratios = {"match_rms_adamw": 0.2 * max(h, w) ** 0.5, "spectral_unclamped": (h / w) ** 0.5}
    ratio = ratios.get(adjust_lr_fn, max(1, h / w) ** 0.5)
    return p * (1 - lr * weight_decay) - lr * ratio * orthogonalised(u, **iteration), m


def decode_int8(optimizer, entry, key):
    """An 8-bit moment in a checkpoint's entry, as docs/checkpoint-format.md describes it."""
    rule = optimizer._rule
    states = [s for s in (*rule.moments, *rule.otherwise.moments) if s.codes in entry]
    squared = [state.key for state in states if state.kind == "squared"]

    def codes_and_scales(name):
        codes, scales = entry[f"{name}_codes"].cpu(), entry[f"{name}_scale"].cpu()
        if rule.by_rows:
            spread = scales.repeat_interleave(128, 1)[:, : codes.shape[1:].numel()]
            return codes, spread.reshape(codes.shape)
        order = entry["block_layout"].tolist()[:-1]
        if scales.numel() == codes.numel():
            return codes, scales.view(codes.shape)
        runs = scales.view(-1, scales.shape[-1])
        length = codes.numel() // len(runs)
        place = torch.arange(length).expand(len(runs), -1)
        if length % 128 and 128 % length:
            place, runs = place + runs[:, :1].long(), runs[:, 1:]
        spread = torch.empty_permuted(codes.shape, order)
        spread.permute(order).view(-1).copy_(runs.gather(1, place // 128).flatten())
        return codes, spread

    def grid_points(name):
        codes, scales = codes_and_scales(name)
        codes, word = codes.view(torch.uint8).long(), scales.view(torch.int32).long()
        return codes, (word & ~0xFFFF) - ((254 - codes) << (16 + (word & 7)))

    if key in squared:
        codes, points = grid_points(key)
        values = points.int().view(torch.float32).double()
        values[codes == 0], values[codes == 255] = 0, torch.inf
        return values
    codes, scales = codes_and_scales(key)
    if not squared or any(state.kind == "normalized" for state in states if state.key == key):
        return torch.where(codes == -128, torch.nan, codes * codes.double().abs() * scales)
    exponent = (grid_points(squared[0])[1] >> 24 & 127) - 63
    return codes * scales.double() * 2.0 ** exponent.double()


def moments(optimizer, key):
    """A moment of every parameter, in whatever format it is."""
    entries = optimizer.state_dict()["state"].values()
    return [
        decode_int8(optimizer, e, key) if f"{key}_codes" in e else wide(e[key]) for e in entries
    ]
