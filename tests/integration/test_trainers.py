"""`for_trainer` in transformers' Trainer and TRL's, and the recipes of docs/trainers.md."""

import importlib.util
import os
import pickle
import re
import sys
import types
from contextlib import contextmanager, nullcontext
from unittest import mock

import pytest
import torch
from pages import blocks_of, recipe
from support import (
    BF16,
    assert_close,
    assert_same_bits,
    optim,
    params_of,
    relative_error,
    torchrun,
)

# The imports take longer than the tests, so one worker runs them all.
pytestmark = [pytest.mark.callers, pytest.mark.slow, pytest.mark.xdist_group("trainers")]

PAGE = "docs/trainers.md"
LR, BETAS, EPS, DECAY, STEPS = 1e-2, (0.8, 0.95), 1e-4, 0.3, 8
SMALL_STATES = {"master_weights": True, "state_dtype": "int8"}
ADAM = {"betas": BETAS, "eps": EPS}


@pytest.fixture(autouse=True)
def _alone_and_offline(tmp_path, monkeypatch):
    """accelerate's state is global, and TRL would report each trainer to the Hub."""
    from accelerate.state import AcceleratorState, GradientState

    def forget():
        AcceleratorState._reset_state(reset_partial_state=True)
        GradientState._reset_state()

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.chdir(tmp_path)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # these models are too small to share out
    forget()
    with mock.patch.dict(os.environ):  # TrainingArguments leaves settings there
        yield
    forget()
    torch.set_num_threads(threads)


def arguments(trl=False, **changes):
    if trl:
        from trl import SFTConfig as Arguments
    else:
        from transformers import TrainingArguments as Arguments
    usual = {
        "output_dir": "run", "learning_rate": LR, "adam_beta1": BETAS[0], "adam_beta2": BETAS[1],
        "adam_epsilon": EPS, "weight_decay": DECAY, "max_steps": STEPS, "logging_steps": 1,
        "per_device_train_batch_size": 4, "save_strategy": "no", "bf16": False, "use_cpu": True,
        "report_to": "none", "disable_tqdm": True,
    }  # fmt: skip
    return Arguments(**{**usual, **changes})


def tiny_model(dtype=torch.float32, lora=False):
    """In every dtype it starts from the same values."""
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    model = LlamaForCausalLM(
        LlamaConfig(vocab_size=384, num_hidden_layers=1, initializer_range=0.1, **sizes)
    )
    if lora:
        from peft import LoraConfig, get_peft_model

        config = LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM", lora_alpha=32)
        model = get_peft_model(model, config)
    for param in model.parameters():
        param.data = param.data.to(BF16).to(dtype)
    return model


def trainer_for(model, args, **keywords):
    import transformers

    tokens = torch.randint(3, 12, (24, 16), generator=torch.Generator().manual_seed(0))
    if type(args) is transformers.TrainingArguments:
        rows = [{"input_ids": row, "labels": row} for row in tokens]
        return transformers.Trainer(model, args, train_dataset=rows, **keywords)
    import datasets
    import trl

    rows = datasets.Dataset.from_dict({"input_ids": tokens.tolist()})
    tokenizer = transformers.ByT5Tokenizer()
    return trl.SFTTrainer(model, args, train_dataset=rows, processing_class=tokenizer, **keywords)


def trained(args, cls=optim.AdamW, model=None, resume=None, **options):
    pair = optim.for_trainer(args, cls, **options)
    trainer = trainer_for(model or tiny_model(), args, optimizer_cls_and_kwargs=pair)
    trainer.train(resume_from_checkpoint=resume)
    return trainer


def losses_of(trainer):
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def weights_of(trainer):
    return list(trainer.model.parameters())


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


@pytest.mark.parametrize("cls", [optim.AdamW, optim.Muon], ids=["AdamW", "Muon"])
@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
@pytest.mark.parametrize("trl", [False, True], ids=["Trainer", "SFTTrainer"])
def test_a_run_has_the_hyperparameters_follows_torch_and_resumes_exactly(device, trl, lora, cls):
    is_muon, use_cpu = cls is optim.Muon, device == "cpu"
    options = {**SMALL_STATES, "adjust_lr_fn": "match_rms_adamw"} if is_muon else SMALL_STATES

    def run(resume=None):
        args = arguments(trl, use_cpu=use_cpu, save_strategy="steps", save_steps=STEPS // 2)
        model = tiny_model(BF16, lora)
        if lora:
            recipe(PAGE, "keep_adapter_dtype")(model)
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
    theirs = trainer_for(model, arguments(trl, use_cpu=use_cpu), optimizers=(reference, None))
    theirs.train()
    progress = losses_of(theirs)[0] - losses_of(theirs)[-1]
    assert progress > 0.2
    assert losses_of(ours) == pytest.approx(losses_of(theirs), abs=0.02 * progress)

    resumed = run(f"run/checkpoint-{STEPS // 2}")
    assert losses_of(resumed) == losses_of(ours)
    assert_same_bits(weights_of(resumed), weights_of(ours))
    assert_same_bits(resumed.optimizer.state_dict(), ours.optimizer.state_dict())


@pytest.mark.parametrize("dtype", [torch.float32, BF16], ids=str)
def test_adapters_resume_as_float32_unless_peft_is_told_otherwise(dtype):
    def run(resume=None):
        args = arguments(save_strategy="steps", save_steps=STEPS // 2)
        return trained(args, model=tiny_model(dtype, lora=True), resume=resume, **SMALL_STATES)

    whole, resumed = run(), run(f"run/checkpoint-{STEPS // 2}")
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
    ],
)
def test_each_class_takes_what_it_has_and_learns(name, options, expected):
    trainer = trained(arguments(), getattr(optim, name), **options)
    assert_hyperparameters(trainer, expected)
    assert losses_of(trainer)[-1] < losses_of(trainer)[0]


@pytest.mark.parametrize("clipper", ["trainer", "optimizer"])
def test_either_clipping_gives_torchs_weights(clipper):
    theirs = trainer_for(tiny_model(), arguments(max_grad_norm=0.01))
    theirs.train()
    if clipper == "trainer":
        ours = trained(arguments(max_grad_norm=0.01))
    else:
        ours = trained(arguments(max_grad_norm=0), max_grad_norm=0.01)
    assert_close(weights_of(ours), weights_of(theirs))
    assert relative_error(weights_of(trained(arguments(max_grad_norm=0))), weights_of(ours)) > 0.01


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
    ],
)
def test_what_deepspeed_would_break_is_refused(config, cls, options, message):
    from transformers.integrations.deepspeed import unset_hf_deepspeed_config

    try:
        args = arguments(max_grad_norm=0, deepspeed={"zero_optimization": {"stage": 2}, **config})
        with pytest.raises(ValueError, match=message):
            optim.for_trainer(args, cls, **options)
    finally:
        unset_hf_deepspeed_config()


@contextmanager
def timms_factory():
    """The factory and the groups are timm's own. Only its models, which need torchvision, are left
    out, because PyPI's torchvision does not load beside every build of torch."""
    if importlib.util.find_spec("torchvision"):
        yield
        return
    (folder,) = importlib.util.find_spec("timm").submodule_search_locations
    bare = {}
    for name, path in {"timm": "", "timm.models": "models", "timm.layers": "layers"}.items():
        bare[name] = types.ModuleType(name)
        bare[name].__path__ = [f"{folder}/{path}"]
    sys.modules.update(bare)
    try:
        from timm.layers.config import use_reentrant_ckpt

        bare["timm.layers"].use_reentrant_ckpt = use_reentrant_ckpt
        from timm.models._manipulate import group_parameters

        bare["timm.models"].group_parameters = group_parameters
        yield
    finally:
        for name in [name for name in sys.modules if name.partition(".")[0] == "timm"]:
            del sys.modules[name]


def run_recipe(block):
    """After the page's first block, each stands alone."""
    names = {}
    exec(blocks_of(PAGE)[0], names)
    with timms_factory() if "timm" in block else nullcontext():
        exec(block, names)
    return names


# The other blocks only define functions, which have tests of their own.
RECIPES = [block for block in blocks_of(PAGE) if re.search(r"(?m)^\(?optimizer\b", block)]


def name_of(block):
    """The last thing that it imports, or else its place."""
    return (re.findall(r"import (?:\w+, )*(\w+)", block) or [str(RECIPES.index(block))])[-1]


@pytest.mark.parametrize("block", RECIPES, ids=name_of)
def test_a_recipe_of_the_page_steps_every_parameter(block):
    optimizer = run_recipe(block)["optimizer"]
    assert isinstance(optimizer, (optim.AdamW, optim.Muon))
    assert all(optimizer.state[param]["step"] > 0 for param in params_of(optimizer))


def test_the_page_has_no_block_that_is_not_run():
    others = "".join(block for block in blocks_of(PAGE) if block not in RECIPES)
    assert re.findall(r"(?m)^def (\w+)", others) == [
        "make_model", "best_float32_weights", "keep_adapter_dtype", "train_with_zero",
    ]  # fmt: skip
    assert len(blocks_of(PAGE)) == len(RECIPES) + 4


@pytest.mark.parametrize(
    ("name", "info", "options"),
    [
        ("AdamW", {"has_betas": True}, {"betas": BETAS, "eps": EPS}),
        ("Adan", {"has_betas": True, "num_betas": 3}, {"betas": (0.9, 0.8, 0.7), "eps": EPS}),
        ("Lion", {"has_betas": True, "has_eps": False}, {"betas": BETAS}),
        ("SGD", {"has_momentum": True, "has_eps": False}, {"momentum": 0.5}),
    ],
)
def test_timms_factory_passes_on_what_each_class_has(name, info, options):
    model, given = torch.nn.Linear(4, 4), {**ADAM, **options}
    with timms_factory():
        from timm.optim import OptimInfo, OptimizerRegistry

        registry = OptimizerRegistry()
        registry.register(OptimInfo("ours", getattr(optim, name), **info))
        optimizer = registry.create_optimizer(model, "ours", LR, DECAY, **given)
    for group in optimizer.param_groups:
        assert group.items() >= {"lr": LR, **options}.items()
        assert [group["weight_decay"]] == [DECAY * (p.dim() > 1) for p in group["params"]]


def test_stepping_in_backward_has_the_bits_of_clipping_each_tensor():
    from transformers import TrainerCallback

    class ClipEachTensor(TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, model, **_):
            for param in model.parameters():
                torch.nn.utils.clip_grad_norm_(param, 1.0)

    def run(callback, **changes):
        args = arguments(**{"max_grad_norm": 0, **changes})
        pair = optim.for_trainer(args)
        trainer = trainer_for(
            tiny_model(), args, callbacks=[callback], optimizer_cls_and_kwargs=pair
        )
        trainer.train()
        return trainer

    (block,) = [block for block in RECIPES if "StepInBackward" in block]
    callback = run_recipe(block)["StepInBackward"]
    ours = run(callback)
    assert_same_bits(weights_of(ours), weights_of(run(ClipEachTensor)))
    assert ours.state.log_history[0]["grad_norm"] == 0
    for changes in [{"max_grad_norm": 1.0}, {"gradient_accumulation_steps": 2}]:
        with pytest.raises(ValueError, match="step_in_backward needs"):
            run(callback, **changes)


def test_deepspeed_zero(device, tmp_path):
    ranks = 2 if device == "cpu" else 1
    result = torchrun(
        ranks, "integration.test_trainers", device=device, cwd=tmp_path, DS_ACCELERATOR=device
    )
    assert result.stdout.count("ZeRO follows torch") == ranks


def check_zero_on_this_rank(device):
    import deepspeed

    # On the CPU, DeepSpeed would otherwise compile collectives of its own.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    deepspeed.init_distributed("gloo" if device == "cpu" else "nccl")
    rank, ranks = torch.distributed.get_rank(), torch.distributed.get_world_size()
    tokens = torch.randint(3, 12, (4, ranks, 4, 16), generator=torch.Generator().manual_seed(0))

    theirs = tiny_model().to(device)
    optimizer = torch.optim.AdamW(theirs.parameters(), lr=1e-3, eps=EPS)
    for batch in tokens.flatten(1, 2).to(device):
        optimizer.zero_grad()
        theirs(batch, labels=batch).loss.backward()
        assert torch.nn.utils.clip_grad_norm_(theirs.parameters(), 1.0) > 1
        optimizer.step()

    batches = [{"input_ids": batch, "labels": batch} for batch in tokens[:, rank]]
    for stage in (1, 2, 3):
        engine = recipe(PAGE, "train_with_zero")(tiny_model(), batches, stage, eps=EPS)
        assert isinstance(engine.optimizer.optimizer, optim.AdamW)
        with deepspeed.zero.GatheredParameters(list(engine.parameters())):
            assert_close(list(engine.parameters()), list(theirs.parameters()))

    config = {
        "zero_optimization": {"stage": 2, "reduce_bucket_size": 10_000},
        "gradient_clipping": "auto", "train_micro_batch_size_per_gpu": "auto",
    }  # fmt: skip
    saving = {"save_strategy": "steps", "save_steps": STEPS // 2}
    settings = {"deepspeed": config, "use_cpu": False}
    theirs = trainer_for(tiny_model(), arguments(**settings))
    theirs.train()
    ours = trained(arguments(**settings, **saving), state_dtype="int8")
    assert isinstance(ours.model_wrapped.optimizer.optimizer, optim.AdamW)
    assert losses_of(ours) == pytest.approx(losses_of(theirs), rel=0.01)
    checkpoint = f"run/checkpoint-{STEPS // 2}"
    resumed = trained(arguments(**settings), resume=checkpoint, state_dtype="int8")
    assert_same_bits(weights_of(resumed), weights_of(ours))
    print("ZeRO follows torch", flush=True)
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    check_zero_on_this_rank(os.environ["DS_ACCELERATOR"])
