"""gsplat's own strategies densify between steps, in every precision."""

import copy

import pytest
import torch
from pinning import driver_fixture  # noqa: F401
from support import (
    BF16,
    FORMATS,
    PRECISIONS,
    assert_same_bits,
    optim,
    randn,
    snapshot,
    through_a_file,
)
from table import BY_LABEL, each, each_format, is_packed

pytestmark = pytest.mark.callers

SHAPES = {"means": (3,), "scales": (3,), "quats": (4,), "opacities": (), "shN": (15, 3)}
ROWS = [BY_LABEL[label] for label in ("Adam", "SelectiveAdam", "PerRowAdam", "RowWiseAdam")]
COUNT, STEPS, SAVED_AFTER = 60, 9, 4


def relocation(opacities, scales, ratios, binoms):
    """gsplat's CUDA kernel: equation 9 of "3D Gaussian Splatting as Markov Chain Monte Carlo"."""
    ratios = ratios.clamp(1, len(binoms))
    new = 1 - (1 - opacities) ** (1 / ratios)
    k = torch.arange(len(binoms), device=binoms.device)
    terms = binoms.cumsum(0)[ratios - 1] * (-1) ** k / (k + 1).sqrt() * new[:, None] ** (k + 1)
    return new, (opacities / terms.sum(1))[:, None] * scales


@pytest.fixture(params=["default", "mcmc"])
def strategy(request, monkeypatch):
    from gsplat.cuda import _torch_impl
    from gsplat.strategy import DefaultStrategy, MCMCStrategy, ops

    # On a GPU too, where the real ones would first compile all of gsplat.
    monkeypatch.setattr(ops, "compute_relocation", relocation)
    monkeypatch.setattr(ops, "quat_scale_to_covar_preci", _torch_impl._quat_scale_to_covar_preci)
    schedule = {"refine_start_iter": 0, "refine_every": 2}
    if request.param == "mcmc":
        return MCMCStrategy(**schedule, noise_lr=1.0, min_opacity=0.2)
    return DefaultStrategy(**schedule, grow_grad2d=1.5, grow_scale3d=2.0, prune_opa=0.2)


class Trainer:
    """As gsplat's: an optimizer for each attribute. Its geometry works in float32 alone."""

    def __init__(self, strategy, row, dtype, options, values):
        self.strategy, self.row = strategy, row
        self.params = torch.nn.ParameterDict(
            {name: value.to(dtype) if name == "shN" else value for name, value in values.items()}
        )
        self.optimizers = {
            name: row([{"params": param, "lr": 0.01, "name": name}], eps=1e-3, **options)
            for name, param in self.params.items()
        }
        self.state = strategy.initialize_state()
        strategy.check_sanity(self.params, self.optimizers)

    def step(self, number):
        torch.manual_seed(number)
        count, device = len(self.params["means"]), self.params["means"].device
        self.visible = (torch.rand(count) < 0.7).to(device)
        for name, param in self.params.items():
            param.grad = randn(param.shape, device, param.dtype)
            self.optimizers[name].step(*[self.visible] * self.row.by_rows)

    def densify(self, number):
        count, device = len(self.visible), self.visible.device
        means2d = torch.zeros(1, count, 2, device=device)
        means2d.grad = randn(means2d.shape, device)
        info = {"width": 2, "height": 2, "n_cameras": 1, "gaussian_ids": None, "means2d": means2d}
        info["radii"] = self.visible.int()[None, :, None].expand(1, count, 2)
        lr = {"lr": 0.01} if "binoms" in self.state else {}
        self.strategy.step_post_backward(
            self.params, self.optimizers, self.state, number, info, **lr
        )

    def train(self, numbers):
        for number in numbers:
            self.step(number)
            self.densify(number)

    def snapshot(self):
        return {name: snapshot(optimizer) for name, optimizer in self.optimizers.items()}

    def dtypes(self):
        states = {name: self.optimizers[name].state[p] for name, p in self.params.items()}
        return {(name, k): v.dtype for name, entry in states.items() for k, v in entry.items()}


def splats(device):
    return {name: randn((COUNT, *shape), device) for name, shape in SHAPES.items()}


@each_format(ROWS)
def test_states_keep_their_dtypes_and_the_run_resumes(device, strategy, row, dtype, options):
    options = options if row.by_rows or not is_packed(dtype, options) else {}
    run = Trainer(strategy, row, dtype, options, splats(device))
    run.step(0)
    dtypes = run.dtypes()
    run.train(range(1, SAVED_AFTER + 1))
    assert len(run.params["means"]) != COUNT and run.dtypes() == dtypes

    values = {name: param.detach().clone() for name, param in run.params.items()}
    resumed = Trainer(strategy, row, dtype, options, values)
    resumed.state = copy.deepcopy(run.state)
    for name, optimizer in resumed.optimizers.items():
        optimizer.load_state_dict(through_a_file(run.optimizers[name].state_dict()))
    for each_run in (run, resumed):
        each_run.train(range(SAVED_AFTER + 1, STEPS))
    assert resumed.dtypes() == dtypes
    assert_same_bits(resumed.snapshot(), run.snapshot())


@each(ROWS)
@pytest.mark.parametrize("precision", ["stochastic", "master_int8"])
def test_offloaded_states_stay_so_and_have_the_same_bits(device, driver, strategy, row, precision):
    options = PRECISIONS[precision if row.by_rows else precision.removesuffix("_int8")]
    values, ends = splats(device), []
    for offload in (False, True):
        run = Trainer(strategy, row, BF16, {**options, "offload": offload}, copy.deepcopy(values))
        run.train(range(STEPS))
        ends.append(run.snapshot())
    assert_same_bits(*ends)
    for name, param in run.params.items():
        entry = run.optimizers[name].state[param]
        assert entry.get("exp_avg", entry.get("exp_avg_codes")).data_ptr() in driver.regions


def test_adam_follows_torch(device, strategy):
    values, ours = splats(device), BY_LABEL["Adam"]
    runs = [
        Trainer(strategy, row, torch.float32, {}, copy.deepcopy(values))
        for row in (ours, ours._replace(cls=torch.optim.Adam))
    ]
    for run in runs:
        run.train(range(STEPS))
    torch.testing.assert_close(*(dict(run.params) for run in runs), rtol=1e-4, atol=1e-4)


@each(ROWS)
def test_rows_that_stay_keep_their_master_weights(device, row):
    from gsplat.strategy import ops

    params = {"shN": torch.nn.Parameter(randn((COUNT, 15, 3), device, BF16))}
    optimizer = row(params.values(), master_weights=True)
    params["shN"].grad = torch.ones_like(params["shN"])
    optimizer.step()
    exact, chosen = optimizer.master_weight(params["shN"]), torch.arange(COUNT, device=device) < 9
    ops.duplicate(params, {"shN": optimizer}, {}, chosen)
    copies = params["shN"].detach()[:9].float()
    assert_same_bits(optimizer.master_weight(params["shN"]), torch.cat([exact, copies]))


@pytest.mark.parametrize(
    ("dtype", "options", "named"),
    [(own, options, "int8") for own, options in FORMATS if is_packed(own, options)]
    + [(torch.float32, {"ema_decay": 0.9}, "ema_decay")],
    ids=str,
)
def test_what_gsplat_would_break_is_refused(device, strategy, dtype, options, named):
    run = Trainer(strategy, BY_LABEL["Adam"], dtype, options, splats(device))
    run.step(1)
    run.step(2)
    before = [copy.deepcopy(list(own.state.values())) for own in run.optimizers.values()]
    with pytest.raises(ValueError, match=f"{named}.*replace_parameter"):
        run.densify(2)
    assert_same_bits([list(own.state.values()) for own in run.optimizers.values()], before)


def test_an_8_bit_state_may_still_be_dropped():
    param = torch.ones(300)
    param.grad, optimizer = torch.ones(300), optim.Adam([param], state_dtype=torch.int8)
    optimizer.step()
    optimizer.state.pop(param)
    optimizer.step()
    assert optimizer.state[param]["step"] == 1
