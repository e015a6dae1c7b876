"""transformers, Lightning, accelerate and gsplat drive the optimizers, as they drive torch's."""

import copy
import os
import shutil

import pytest
import references
import torch
from pages import recipe
from support import assert_close, assert_same_bits, optim, set_grads
from table import CLASSES, each

pytestmark = [pytest.mark.callers, pytest.mark.slow]


@pytest.mark.skipif(os.environ.get("HF_HUB_OFFLINE") == "1", reason="downloads distilgpt2")
@pytest.mark.xdist_group("large")
def test_trainer_stops_resumes_and_follows_torch(tmp_path):
    from examples.finetune import make_trainer

    def run(folder, ours, resume=None):
        trainer = make_trainer(tmp_path / folder, 6, ours)
        trainer.train(resume_from_checkpoint=resume)
        assert isinstance(trainer.optimizer.optimizer, optim.AdamW) == ours
        losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
        return losses, [p.detach().cpu() for p in trainer.model.parameters()]

    try:
        their_losses, their_weights = run("torch", False)
        losses, weights = run("ours", True)
        resumed_losses, resumed_weights = run("resumed", True, str(tmp_path / "ours/checkpoint-3"))
    finally:
        shutil.rmtree(tmp_path)  # gigabytes
    assert len(losses) == 6
    assert losses == pytest.approx(their_losses, rel=1e-3)
    assert_close(weights, their_weights, 1e-4)
    assert resumed_losses == losses
    assert_same_bits(resumed_weights, weights)


@pytest.mark.parametrize("save_only_model", [False, True])
def test_the_best_float32_weights_after_load_best_model_at_end(save_only_model, tmp_path):
    import transformers

    class KeepMasterWeights(transformers.TrainerCallback):
        def on_save(self, args, state, control, **_):
            exported = trainer.optimizer.optimizer.master_state_dict(model)
            at_step[state.global_step] = copy.deepcopy(exported)

    config = transformers.GPT2Config(vocab_size=50, n_positions=8, n_embd=16, n_layer=1, n_head=2)
    model, at_step, scores = transformers.GPT2LMHeadModel(config).bfloat16(), {}, iter([1, 3, 2])
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(50, (16, 8))]
    arguments = transformers.TrainingArguments(
        str(tmp_path), max_steps=6, eval_strategy="steps", eval_steps=2, save_steps=2,
        load_best_model_at_end=True, metric_for_best_model="score", save_only_model=save_only_model,
        learning_rate=1e-3, report_to="none",
    )  # fmt: skip
    trainer = transformers.Trainer(
        model, arguments, train_dataset=rows, eval_dataset=rows, callbacks=[KeepMasterWeights],
        compute_metrics=lambda _: {"score": next(scores)},
        preprocess_logits_for_metrics=lambda logits, labels: labels,
        optimizer_cls_and_kwargs=optim.for_trainer(arguments, master_weights=True),
    )  # fmt: skip
    trainer.train()
    best = recipe("docs/trainers.md", "best_float32_weights")(trainer)
    if save_only_model:
        assert_same_bits(best, {key: value.float() for key, value in model.state_dict().items()})
    else:
        assert_same_bits(best, at_step[4])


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
    ("dtype", "correction"),
    [(torch.float32, "none"), (torch.float32, "per_row"), (torch.bfloat16, "per_row")],
    ids=str,
)
def test_gsplat_densifies_between_steps(device, dtype, correction):
    from gsplat.strategy import ops

    shapes = {"means": (3,), "scales": (3,), "quats": (4,), "opacities": (), "shN": (15, 3)}
    dtypes = {name: dtype if name == "shN" else torch.float32 for name in shapes}
    params = {
        name: torch.nn.Parameter(torch.randn(60, *shape).to(device, dtypes[name]))
        for name, shape in shapes.items()
    }
    optimizers = {
        name: optim.SelectiveAdam(
            [{"params": p, "lr": 0.01, "name": name}], eps=1e-15, bias_correction=correction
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
            references.assert_rounded_once(param, exact[0])
    assert len(params["means"]) != 60
