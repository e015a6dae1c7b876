"""`for_trainer` in transformers' Trainer and TRL's."""

import pickle

import pytest
import torch
from integration.trainers import (
    ADAM,
    BETAS,
    DECAY,
    EPS,
    HALFWAY,
    IN_ONE_WORKER,
    LR,
    SAVING,
    SMALL_STATES,
    STEPS,
    arguments,
    from_the_page,
    losses_of,
    tiny_model,
    trained,
    trainer_for,
    weights_of,
)
from support import BF16, assert_close, assert_same_bits, optim, params_of, relative_error

pytestmark = IN_ONE_WORKER


def is_hidden_matrix(name):
    return "_proj." in name


class TorchsMuonAndAdamW(torch.optim.Optimizer):
    def __init__(self, model):
        named = [(name, p) for name, p in model.named_parameters() if p.requires_grad]
        matrices = [p for name, p in named if is_hidden_matrix(name)]
        rest = [
            {"params": [p], "weight_decay": DECAY * (p.dim() > 1)}
            for name, p in named
            if not is_hidden_matrix(name)
        ]
        self.parts = [torch.optim.Muon(matrices, LR, DECAY, adjust_lr_fn="match_rms_adamw")]
        self.parts += [torch.optim.AdamW(rest, LR, **ADAM)] if rest else []
        super().__init__([group for part in self.parts for group in part.param_groups], {})

    def load_state_dict(self, state_dict):
        """accelerate loads the empty state back, which would part the groups from their owners."""
        assert not state_dict["state"]

    def step(self, closure=None):
        for part in self.parts:
            part.step()


def assert_hyperparameters(trainer, expected):
    """Also that exactly the trainable parameters are there, and that only vectors do not decay."""
    optimizer = trainer.optimizer.optimizer
    assert set(params_of(optimizer)) == {p for p in weights_of(trainer) if p.requires_grad}
    for group in optimizer.param_groups:
        assert group["initial_lr"] == LR
        assert {key: group[key] for key in expected} == expected
        assert all(group["weight_decay"] == DECAY * (p.dim() > 1) for p in group["params"])


# Every pair of two choices occurs.
@pytest.mark.parametrize(
    ("trl", "lora", "cls"),
    [
        pytest.param(False, False, optim.AdamW, id="Trainer-full-AdamW"),
        pytest.param(False, True, optim.Muon, id="Trainer-lora-Muon"),
        pytest.param(True, False, optim.Muon, id="SFTTrainer-full-Muon"),
        pytest.param(True, True, optim.AdamW, id="SFTTrainer-lora-AdamW"),
    ],
)
def test_a_run_has_the_hyperparameters_follows_torch_and_resumes_exactly(device, trl, lora, cls):
    from trl import SFTConfig

    kind, is_muon, use_cpu = SFTConfig if trl else None, cls is optim.Muon, device == "cpu"
    options = {**SMALL_STATES, "adjust_lr_fn": "match_rms_adamw"} if is_muon else SMALL_STATES

    def run(resume=None):
        args = arguments(kind, use_cpu=use_cpu, **SAVING)
        model = tiny_model(BF16, lora)
        if lora:
            from_the_page("keep_adapter_dtype")(model)
        return trained(args, cls, model, resume, **options)

    ours = run()
    optimizer = ours.optimizer.optimizer
    assert type(optimizer) is cls
    assert {param.device.type for param in params_of(optimizer)} == {device}
    assert_hyperparameters(ours, {"adamw_betas": BETAS, "adamw_eps": EPS} if is_muon else ADAM)
    for entry in optimizer.state.values():
        assert "residual" in entry and torch.int8 in {value.dtype for value in entry.values()}
    if is_muon:
        for group in optimizer.param_groups:
            assert {is_hidden_matrix(name) for name in group["param_names"]} == {group["use_muon"]}

    model = tiny_model(lora=lora).to(device)
    reference = TorchsMuonAndAdamW(model) if is_muon else None
    theirs = trainer_for(model, arguments(kind, use_cpu=use_cpu), optimizers=(reference, None))
    theirs.train()
    progress = losses_of(theirs)[0] - losses_of(theirs)[-1]
    assert progress > 0.2
    assert losses_of(ours) == pytest.approx(losses_of(theirs), abs=0.02 * progress)

    resumed = run(HALFWAY)
    assert losses_of(resumed) == losses_of(ours)
    assert_same_bits(weights_of(resumed), weights_of(ours))
    assert_same_bits(resumed.optimizer.state_dict(), ours.optimizer.state_dict())


@pytest.mark.parametrize("dtype", [torch.float32, BF16], ids=str)
def test_adapters_resume_as_float32_unless_peft_is_told_otherwise(dtype):
    def run(resume=None):
        args = arguments(**SAVING)
        return trained(args, model=tiny_model(dtype, lora=True), resume=resume, **SMALL_STATES)

    whole, resumed = run(), run(HALFWAY)
    assert {param.dtype for param in params_of(resumed.optimizer)} == {torch.float32}
    if dtype == torch.float32:
        assert_same_bits(weights_of(resumed), weights_of(whole))
    else:
        assert relative_error(params_of(resumed.optimizer), params_of(whole.optimizer)) < 0.01


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("Adam", {}, ADAM),
        ("SelectiveAdam", {}, ADAM),
        ("Lion", {}, {"betas": BETAS}),
        ("Adan", {"betas": (0.9, 0.8, 0.7)}, {"betas": (0.9, 0.8, 0.7), "eps": EPS}),
        ("SGD", {"momentum": 0.9}, {"momentum": 0.9}),
        ("Muon", {"eps": 1e-5}, {"eps": 1e-5, "adamw_eps": EPS, "adamw_betas": BETAS}),
        ("AdamWScheduleFree", {}, ADAM),
        ("RAdam", {}, ADAM),
        ("Lamb", {}, {**ADAM, "max_grad_norm": None}),
        ("Adafactor", {}, {"relative_step": False, "scale_parameter": False}),
        ("RMSprop", {}, {"eps": EPS}),
    ],
)
def test_each_class_takes_what_it_has_and_learns(name, options, expected):
    trainer = trained(arguments(), getattr(optim, name), **options)
    assert_hyperparameters(trainer, expected)
    assert losses_of(trainer)[-1] < losses_of(trainer)[0]


def test_prodigy_learns_at_a_rate_of_1_and_is_refused_at_the_usual_ones():
    with pytest.raises(ValueError, match="learning_rate=1.0"):
        optim.for_trainer(arguments(learning_rate=5e-5), optim.Prodigy)
    trainer = trained(arguments(learning_rate=1.0), optim.Prodigy, d0=1e-3)
    assert losses_of(trainer)[-1] < losses_of(trainer)[0]


def test_either_clipping_gives_torchs_weights():
    theirs = trainer_for(tiny_model(), arguments(max_grad_norm=0.01))
    theirs.train()
    by_trainer = trained(arguments(max_grad_norm=0.01))
    by_optimizer = trained(arguments(max_grad_norm=0), max_grad_norm=0.01)
    assert_close([weights_of(by_trainer), weights_of(by_optimizer)], [weights_of(theirs)] * 2)
    unclipped = trained(arguments(max_grad_norm=0))
    assert relative_error(weights_of(unclipped), weights_of(theirs)) > 0.01


@pytest.mark.parametrize("options", [{}, {"max_grad_norm": 0.01, "fused": True}], ids=str)
def test_fp16_skips_overflows_and_clips_unscaled_gradients(device, options):
    def run(limit, ours):
        args = arguments(
            fp16=True, use_cpu=device == "cpu", max_grad_norm=limit, lr_scheduler_type="constant"
        )
        pair = optim.for_trainer(args, **options) if ours else None
        trainer = trainer_for(tiny_model(), args, optimizer_cls_and_kwargs=pair)
        # On the CPU accelerate has no scaler of its own. This one's first steps overflow.
        trainer.accelerator.native_amp = True
        trainer.accelerator.scaler = torch.amp.GradScaler(device, 2.0**24, backoff_factor=1 / 64)
        trainer.train()
        return trainer

    ours, theirs = run(0 if options else 0.01, ours=True), run(0.01, ours=False)
    (steps,) = {int(entry["step"]) for entry in ours.optimizer.state.values()}
    assert 0 < steps < STEPS
    assert_close(weights_of(ours), weights_of(theirs), 1e-3)


@pytest.mark.parametrize("cls", [optim.AdamW, optim.Muon], ids=["AdamW", "Muon"])
def test_each_trial_of_a_search_gets_its_own_model_and_hyperparameters(cls):
    """A search sets fields of the arguments, and trains again."""
    args = arguments(max_steps=1, learning_rate=1.0, weight_decay=0.0)
    pair = optim.for_trainer(args, cls)
    trainer = trainer_for(
        None, args, model_init=lambda: tiny_model(), optimizer_cls_and_kwargs=pair
    )
    trainer.train()
    args.learning_rate, args.weight_decay = LR, DECAY
    trainer.train()
    assert_hyperparameters(trainer, {})


def test_the_arguments_stay_as_they_are_and_the_result_pickles():
    args = arguments()
    before = args.to_dict()
    _, keywords = pickle.loads(pickle.dumps(optim.for_trainer(args, optim.Muon, seed=3)))
    assert args.to_dict() == before
    assert keywords == {
        "lr": LR, "weight_decay": DECAY, "adamw_betas": BETAS, "adamw_eps": EPS, "seed": 3,
    }  # fmt: skip


@pytest.mark.parametrize(
    ("cls", "options", "error", "message"),
    [
        (optim.AdamW, {"lr": 1e-3}, ValueError, r"lr: .*\(learning_rate="),
        (optim.SGD, {"weight_decay": 0.1}, ValueError, r"\(weight_decay="),
        (optim.Lion, {"betas": (0.9, 0.99)}, ValueError, "adam_beta1=..., adam_beta2="),
        (optim.Adan, {"eps": 1e-6}, ValueError, "adam_epsilon="),
        (optim.Muon, {"adamw_eps": 1e-6}, ValueError, "adam_epsilon="),
        (optim.AdamW, {"max_grad_norm": 5.0}, ValueError, "would clip to 1.0 first"),
        (optim.AdamW, {"params": []}, ValueError, r"optimizers=\(optimizer, None\)"),
        (optim.AdamW, {"adamw": ["lm_head"]}, TypeError, "adamw"),
        (optim.Muon, {"master_weight": True}, TypeError, "master_weight"),
        (optim.AdamW, {"rounding": "up"}, ValueError, "rounding"),
        (torch.optim.AdamW, {}, TypeError, "cls: expected one of this package's"),
        ("AdamW", {}, TypeError, "cls: expected one of this package's"),
    ],
)
def test_what_would_not_arrive_is_refused_at_once(cls, options, error, message):
    with pytest.raises(error, match=message):
        optim.for_trainer(arguments(), cls, **options)


def test_what_was_meant_for_another_optimizer_does_not_pass_in_silence():
    with pytest.raises(ValueError, match="optim_args: SGD would not get 'momentum=0.9'"):
        optim.for_trainer(arguments(optim_args="momentum=0.9"), optim.SGD)
    with pytest.warns(UserWarning, match="AdamW takes the place of optim='adamw_8bit'"):
        optim.for_trainer(arguments(optim="adamw_8bit"))


def test_a_generator_of_names_for_adamw_serves_every_run():
    factory, keywords = optim.for_trainer(arguments(), optim.Muon, adamw=iter(["mlp"]))
    runs = [factory()(tiny_model(), **keywords) for _ in range(2)]
    assert [len(run.param_groups[0]["params"]) for run in runs] == [4, 4]


def test_muon_leaves_the_head_that_peft_has_copied_to_adamw():
    import peft
    from transformers import LlamaForSequenceClassification

    model = LlamaForSequenceClassification(tiny_model().config)
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_CLS"))
    groups = {group["name"]: dict(group["params"]) for group in optim.Muon.groups(model)}
    assert [*groups["embeddings"]] == ["base_model.model.score.modules_to_save.default.weight"]
    assert all("lora_" in name for name in groups["matrices"])


def test_other_things_than_arguments_are_refused():
    with pytest.raises(TypeError, match="args: expected TrainingArguments, got dict"):
        optim.for_trainer({"learning_rate": LR})


def test_adan_warns_of_betas_that_it_does_not_use(recwarn):
    optim.for_trainer(arguments(adam_beta1=0.9, adam_beta2=0.999), optim.Adan)
    assert not [warning for warning in recwarn if "Adan" in str(warning.message)]
    with pytest.warns(UserWarning, match="Adan does not use adam_beta1"):
        optim.for_trainer(arguments(), optim.Adan)


def test_muon_leaves_named_modules_to_adamw_but_not_all_of_them():
    trainer = trained(arguments(max_steps=1), optim.Muon, adamw=["mlp"])
    (group,) = [group for group in trainer.optimizer.param_groups if group["use_muon"]]
    assert len(group["params"]) == 4 and all("self_attn" in name for name in group["param_names"])
    with pytest.raises(ValueError, match="no trainable hidden matrix"):
        trained(arguments(), optim.Muon, adamw=["layers"])


def test_muon_says_what_to_do_if_it_is_given_groups_as_by_transformers_4():
    factory, keywords = optim.for_trainer(arguments(), optim.Muon)
    with pytest.raises(TypeError, match="Muon needs the model.*optimizers="):
        factory([{"params": list(tiny_model().parameters())}], **keywords)


@pytest.mark.parametrize(
    ("config", "cls", "options", "message"),
    [
        ({"optimizer": {"type": "Adam"}}, optim.AdamW, {}, "remove 'optimizer'"),
        ({}, optim.Muon, {}, "DeepSpeed flattens"),
        ({}, optim.SelectiveAdam, {}, "DeepSpeed flattens"),
        ({}, optim.AdamW, {"max_grad_norm": 1.0}, "gradient_clipping"),
        ({}, optim.AdamW, {"skip_nonfinite": True}, "one rank's part"),
        ({}, optim.AdamW, {"ema_decay": 0.9}, "DeepSpeed's flat copies"),
        ({}, optim.AdamW, {"step_in_backward": True}, "not built for DeepSpeed"),
    ],
)
def test_what_deepspeed_would_break_is_refused(config, cls, options, message):
    from transformers.integrations.deepspeed import unset_hf_deepspeed_config

    try:
        args = arguments(max_grad_norm=0, deepspeed={"zero_optimization": {"stage": 2}, **config})
        with pytest.raises((ValueError, RuntimeError), match=message):
            optim.for_trainer(args, cls, **options)
    finally:
        unset_hf_deepspeed_config()
