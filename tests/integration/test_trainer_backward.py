"""`step_in_backward` and `offload_gradients` in the real Trainer."""

import os
import pickle

import pytest
import torch
from integration.trainers import (
    HALFWAY,
    IN_ONE_WORKER,
    SAVING,
    SMALL_STATES,
    arguments,
    losses_of,
    tiny_model,
    trained,
    trainer_for,
    weights_of,
)
from pinning import driver_fixture  # noqa: F401
from support import BF16, assert_same_bits, optim, private_module, relative_error

pytestmark = IN_ONE_WORKER


@pytest.fixture(autouse=True)
def _small_buckets(monkeypatch):
    monkeypatch.setattr(private_module("_backward.handle"), "BUCKET_ELEMENTS", 1000)


def unclipped(device="cpu", **changes):
    return arguments(**{"max_grad_norm": 0, "use_cpu": device == "cpu", **changes})


def assert_same_run(actual, expected):
    assert losses_of(actual) == losses_of(expected)
    assert_same_bits(weights_of(actual), weights_of(expected))
    assert_same_bits(actual.optimizer.state_dict(), expected.optimizer.state_dict())


def count_gradients(model):
    """For each backward, how many parameters hold one when it reaches the embedding."""
    counts = []
    model.get_input_embeddings().weight.register_hook(
        lambda _: counts.append(sum(param.grad is not None for param in model.parameters()))
    )
    return counts


# An epoch has six batches, so with four to a step it ends in a step of two.
@pytest.mark.parametrize(
    ("accumulated", "is_last"),
    [(1, [1] * 8), (2, [0, 1] * 8), (4, [0, 0, 0, 1, 0, 1] * 4)],
    ids=["alone", "accumulated", "short_step"],
)
def test_it_frees_gradients_has_the_same_bits_and_resumes(device, accumulated, is_last):
    def run(resume=None, **options):
        args = unclipped(device, gradient_accumulation_steps=accumulated, **SAVING)
        model = tiny_model(BF16).to(device)
        counts = count_gradients(model)
        return trained(args, model=model, resume=resume, ema_decay=0.9, **options), counts

    (plain, plain_counts), (ours, counts) = run(), run(step_in_backward=True)
    assert type(ours.optimizer.optimizer) is optim.AdamW
    assert_same_run(ours, plain)
    assert min(plain_counts) >= 11
    assert [count <= 3 for count in counts] == is_last
    assert_same_run(run(HALFWAY, step_in_backward=True)[0], plain)


@pytest.mark.parametrize("checkpointing", [None, "reentrant", "not reentrant"])
def test_offloaded_gradients_accumulate_clip_and_resume(device, driver, checkpointing):
    def run(resume=None, **options):
        args = arguments(
            use_cpu=device == "cpu", max_grad_norm=0.5, gradient_accumulation_steps=4, **SAVING,
            gradient_checkpointing=bool(checkpointing),
            gradient_checkpointing_kwargs={"use_reentrant": checkpointing == "reentrant"},
        )  # fmt: skip
        model = tiny_model(BF16, tie_word_embeddings=True, use_cache=False)
        return trained(args, model=model, resume=resume, **SMALL_STATES, **options)

    plain, ours = run(), run(offload_gradients=True)
    assert sum(driver.regions.values()) == sum(param.nbytes for param in weights_of(ours))
    resumed = run(HALFWAY, offload_gradients=True)
    for own in (ours, resumed):
        assert losses_of(own) == losses_of(plain)
        assert_same_bits(weights_of(own), weights_of(plain))
        assert_same_bits(*(t.optimizer.state_dict()["state"] for t in (own, plain)))
    assert min(entry.get("grad_norm", 1) for entry in ours.state.log_history) > 0.5


def test_it_works_with_checkpointing_tied_weights_and_offload(device):
    def run(**options):
        args = unclipped(device, gradient_checkpointing=True, max_steps=3)
        model = tiny_model(BF16, tie_word_embeddings=True)
        return trained(args, model=model, offload=True, **SMALL_STATES, **options)

    assert_same_run(run(step_in_backward=True), run())


def test_muon_follows_its_ordinary_run(device):
    def run(**options):
        args = unclipped(device, gradient_accumulation_steps=2, max_steps=4)
        model = tiny_model().to(device)
        counts = count_gradients(model)
        return weights_of(trained(args, optim.Muon, model, **options)), counts

    (plain, _), (ours, counts) = run(), run(step_in_backward=True)
    assert max(counts[1::2]) <= 3
    # Other matrices share a batched product, which may then round otherwise.
    assert relative_error(ours, plain) < 0.02 * relative_error(tiny_model().parameters(), plain)


@pytest.mark.parametrize("announces_batches", [True, False])
def test_the_limit_has_the_bits_of_clipping_each_tensor(announces_batches):
    from transformers import TrainerCallback

    class ClipEachTensor(TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, model, **_):
            norms.extend(torch.nn.utils.clip_grad_norm_(p, 0.1) for p in model.parameters())

    class AsWithItsOwnTrainingStep(TrainerCallback):
        def on_train_begin(self, args, state, control, optimizer, **_):
            optimizer.train = lambda: None

    def run(callbacks, **options):
        args = unclipped(gradient_accumulation_steps=2, max_steps=3)
        pair = optim.for_trainer(args, **options)
        trainer = trainer_for(
            tiny_model(), args, callbacks=callbacks, optimizer_cls_and_kwargs=pair
        )
        trainer.train()
        return trainer

    norms, callbacks = [], [] if announces_batches else [AsWithItsOwnTrainingStep]
    ours = run(callbacks, step_in_backward=True, max_param_grad_norm=0.1)
    assert_same_run(ours, run([ClipEachTensor]))
    assert min(norms) < 0.1 < max(norms)
    assert (ours.state.log_history[0]["grad_norm"] == 0) == announces_batches


def assert_backward_steps_nothing(model):
    before, row = [p.detach().clone() for p in model.parameters()], torch.arange(3, 12)[None]
    model(row, labels=row).loss.backward()
    assert all(param.grad is not None for param in model.parameters())
    assert_same_bits(list(model.parameters()), before)


def test_nothing_stays_hooked_after_training():
    trainer = trained(unclipped(max_steps=1), step_in_backward=True)
    assert_backward_steps_nothing(trainer.model)


@pytest.mark.parametrize("resumes", [True, False])
def test_a_run_that_failed_in_backward_resumes_or_ends_its_step(resumes):
    def fail(_):
        if trainer.state.global_step == 5 and trainer.accelerator.sync_gradients:
            raise ZeroDivisionError

    args, model = unclipped(gradient_accumulation_steps=2, **SAVING), tiny_model()
    pair = optim.for_trainer(args, step_in_backward=True)
    trainer = trainer_for(model, args, optimizer_cls_and_kwargs=pair)
    with model.get_input_embeddings().weight.register_hook(fail), pytest.raises(ZeroDivisionError):
        trainer.train()
    if resumes:
        trainer.train(HALFWAY)
        assert_same_bits(weights_of(trainer), weights_of(trained(args)))
    else:
        trainer.optimizer.zero_grad()
        trainer.optimizer.step()
        assert_backward_steps_nothing(model)


def test_the_result_pickles():
    pair = optim.for_trainer(unclipped(), step_in_backward=True)
    cls, keywords = pickle.loads(pickle.dumps(pair))
    model = tiny_model()
    optimizer = cls([{"params": list(model.parameters())}], **keywords)
    assert type(optimizer) is optim.AdamW and callable(optimizer.train)


@pytest.mark.parametrize(
    ("changes", "options", "error", "message"),
    [
        ({"max_grad_norm": 1.0}, {}, RuntimeError, "Trainer's max_grad_norm=1.0.*set it to 0"),
        ({"fp16": True}, {}, RuntimeError, "not built for fp16"),
        ({"auto_find_batch_size": True}, {}, RuntimeError, "not built for auto_find_batch_size"),
        ({}, {"max_grad_norm": 1.0}, RuntimeError, "not built for max_grad_norm"),
        ({}, {"skip_nonfinite": True}, RuntimeError, "not built for skip_nonfinite"),
        ({}, {"cls": optim.SelectiveAdam}, RuntimeError, "not built for SelectiveAdam"),
        ({}, {"max_param_grad_norm": 0}, ValueError, "expected a number > 0"),
        ({}, {"max_param_grad_norm": 1, "step_in_backward": False}, ValueError, "beside it"),
    ],
)
def test_what_it_cannot_do_is_refused_at_once(changes, options, error, message):
    with pytest.raises(error, match=message):
        optim.for_trainer(unclipped(**changes), **{"step_in_backward": True, **options})


def test_fp16_from_accelerates_launcher_is_refused():
    os.environ["ACCELERATE_MIXED_PRECISION"] = "fp16"
    with pytest.raises(RuntimeError, match="not built for fp16"):
        optim.for_trainer(unclipped(), step_in_backward=True)


def test_a_limit_that_is_set_later_is_refused_before_the_first_step():
    args = unclipped()
    pair = optim.for_trainer(args, step_in_backward=True)
    trainer = trainer_for(tiny_model(), args, optimizer_cls_and_kwargs=pair)
    args.max_grad_norm = 1.0
    with pytest.raises(RuntimeError, match="max_grad_norm=1.0"):
        trainer.train()
    assert_same_bits(weights_of(trainer), list(tiny_model().parameters()))
