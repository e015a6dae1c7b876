"""transformers, Lightning, accelerate and gsplat drive the optimizers, as they drive torch's."""

import copy

import pytest
import references
import torch
from integration.trainers import IN_ONE_WORKER, tiny_model
from support import assert_close, assert_same_bits, optim, set_grads
from table import CLASSES, each

pytestmark = IN_ONE_WORKER


def test_the_example_stops_resumes_and_follows_torch(tmp_path):
    from transformers import ByT5Tokenizer

    from examples.finetune import make_trainer

    for part in (tiny_model(), ByT5Tokenizer()):
        part.save_pretrained("model")

    def run(folder, ours, resume=None):
        trainer = make_trainer(tmp_path / folder, 6, ours, "model")
        trainer.train(resume_from_checkpoint=resume)
        assert isinstance(trainer.optimizer.optimizer, optim.AdamW) == ours
        losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
        return losses, [p.detach().cpu() for p in trainer.model.parameters()]

    their_losses, their_weights = run("torch", False)
    losses, weights = run("ours", True)
    resumed_losses, resumed_weights = run("resumed", True, str(tmp_path / "ours/checkpoint-3"))
    assert len(losses) == 6
    assert losses == pytest.approx(their_losses, rel=1e-3)
    assert_close(weights, their_weights)
    assert resumed_losses == losses
    assert_same_bits(resumed_weights, weights)


def regression():
    model = torch.nn.Sequential(torch.nn.Linear(8, 32), torch.nn.Tanh(), torch.nn.Linear(32, 1))
    return model, torch.utils.data.DataLoader(torch.randn(96, 8), batch_size=8)


def loss_of(model, batch):
    return (model(batch).float() - batch.sum(1, keepdim=True)).square().mean()


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("clipper", ["lightning", "optimizer"])
def test_lightning_with_mixed_precision_and_clipping(device, clipper):
    import lightning

    class Module(lightning.LightningModule):
        def training_step(self, batch):
            return loss_of(self.model, batch)

        def configure_optimizers(self):
            return self.make_optimizer(self.parameters())

    def fit(cls, **options):
        module = Module()
        module.model = copy.deepcopy(model)
        module.make_optimizer = lambda params: cls(params, lr=0.01, **options)
        lightning.Trainer(
            accelerator=device,
            devices=1,
            max_epochs=2,
            barebones=True,
            precision="16-mixed" if device == "cuda" else "bf16-mixed",
            gradient_clip_val=None if options else 0.5,
        ).fit(module, loader)
        return list(module.parameters())

    model, loader = regression()
    ours = fit(
        optim.AdamW, **({"max_grad_norm": 0.5, "fused": True} if clipper == "optimizer" else {})
    )
    assert_close(ours, fit(torch.optim.AdamW), 2e-3)
    assert (ours[0].cpu() - model[0].weight).abs().max() > 0.05


def test_the_fine_tuning_study_tells_the_default_from_the_control(device):
    from benchmarks import finetune

    words = ["--model", "tiny", "--pretraining-steps", "30", "--device", device]
    exact, default, nearest = finetune.study(finetune.parse(words)).values()
    assert exact.fall > 0 and default.fall == pytest.approx(exact.fall, rel=0.05)
    assert nearest.fall < 0.3 * exact.fall
    assert exact.unmoved < 0.01 and default.unmoved < 0.7 and nearest.unmoved > 0.85


@each(CLASSES)
def test_accelerate_prepare(row):
    from accelerate import Accelerator

    accelerator, (model, loader) = Accelerator(), regression()
    plain = copy.deepcopy(model).to(accelerator.device)
    optimizers = [row(own.parameters(), lr=0.01) for own in (model, plain)]
    model, optimizers[0], loader = accelerator.prepare(model, optimizers[0], loader)
    for batch in loader:
        for own, optimizer in zip((model, plain), optimizers):
            optimizer.zero_grad()
            optimizer.step(lambda own=own, batch=batch: accelerator.backward(loss_of(own, batch)))
    assert_same_bits(list(model.parameters()), list(plain.parameters()))
    assert [entry["step"] for entry in optimizers[0].state.values()] == [12] * 4


@pytest.mark.parametrize(
    ("dtype", "correction", "rounding"),
    [
        (torch.float32, "none", None),
        (torch.float32, "per_row", None),
        (torch.bfloat16, "per_row", None),
        (torch.bfloat16, "per_row", "nearest"),
    ],
    ids=str,
)
def test_gsplat_densifies_between_steps(device, dtype, correction, rounding):
    from gsplat.strategy import ops

    shapes = {"means": (3,), "scales": (3,), "quats": (4,), "opacities": (), "shN": (15, 3)}
    dtypes = {name: dtype if name == "shN" else torch.float32 for name in shapes}
    params = {
        name: torch.nn.Parameter(torch.randn(60, *shape).to(device, dtypes[name]))
        for name, shape in shapes.items()
    }
    optimizers = {
        name: optim.SelectiveAdam(
            [{"params": p, "lr": 0.01, "name": name}],
            eps=1e-15,
            bias_correction=correction,
            rounding=rounding,
        )
        for name, p in params.items()
    }
    for operation in [None, ops.duplicate, ops.split, ops.remove, ops.duplicate]:
        if operation:
            operation(params, optimizers, {}, torch.rand(len(params["means"]), device=device) < 0.3)
        visible = torch.rand(len(params["means"])) < 0.6
        set_grads(params.values())
        for name, param in params.items():
            state, zeros = optimizers[name].state.get(param, {}), torch.zeros_like(param)
            p, g, *moments = map(
                references.wide,
                (param, param.grad, state.get("exp_avg", zeros), state.get("exp_avg_sq", zeros)),
            )
            steps = references.wide(state.get("row_step", torch.zeros(len(param)))) + 1
            exact = references.selective(
                p,
                g,
                moments,
                steps,
                visible,
                lr=0.01,
                betas=(0.9, 0.999),
                eps=1e-15,
                weight_decay=0,
                corrected=correction != "none",
            )
            optimizers[name].step(visible.to(device))
            is_stochastic = param.dtype == torch.bfloat16 and rounding is None
            references.assert_rounded_once(param, exact[0], is_stochastic)
    assert len(params["means"]) != 60
