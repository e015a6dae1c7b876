"""How Muon sorts parameters: those of a model, and those that come with or without names."""

import copy
from functools import partial

import pytest
import torch
import torch.distributed.checkpoint as dcp
from pages import recipe
from support import (
    assert_same_bits,
    make_params,
    optim,
    params_of,
    snapshot,
    through_a_file,
    train,
    twins,
)
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from torch.nn.utils import parametrizations, prune


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.pos_embed = torch.nn.Parameter(torch.zeros(1, 5, 4))
        self.cls = torch.nn.Parameter(torch.zeros(1, 1, 4))
        self.experts = torch.nn.Parameter(torch.zeros(3, 4, 6))
        self.expert_bias = torch.nn.Parameter(torch.zeros(3, 6))
        self.words, self.norm = torch.nn.Embedding(9, 4), torch.nn.LayerNorm(4, bias=False)
        self.conv = torch.nn.Conv1d(4, 4, 3, bias=False)
        self.hidden, self.head, self.value, self.frozen = (
            torch.nn.Linear(4, 4, bias=False) for _ in range(4)
        )
        self.frozen.requires_grad_(False)

    def get_output_embeddings(self):
        return self.head


@pytest.mark.parametrize(
    "pick",
    [
        lambda m: "value",
        lambda m: ["value.weight"],
        lambda m: m.value.parameters(),
        lambda m: [m.value],
    ],
)
def test_groups_of_a_model(pick):
    model = Model()
    optimizer = optim.Muon(optim.Muon.groups(torch.nn.Sequential(model), adamw=pick(model)))
    found = {
        group["name"]: (
            [name.split(".")[1] for name in group["param_names"]],
            *(group[key] for key in ("use_muon", "matrices", "weight_decay")),
        )
        for group in optimizer.param_groups
    }
    assert found == {
        "matrices": (["hidden"], True, None, 0.1),
        "filters": (["conv"], True, "flatten", 0.1),
        "experts": (["experts"], True, "batched", 0.1),
        "embeddings": (["pos_embed", "words", "head", "value"], False, None, 0.1),
        "vectors": (["cls", "expert_bias", "norm"], False, None, 0.0),
    }


def test_groups_keeps_what_is_no_hidden_matrix_from_muon():
    def holding(**shapes):
        return torch.nn.ParameterDict({key: torch.zeros(shape) for key, shape in shapes.items()})

    linear = partial(torch.nn.Linear, 4, 4, bias=False)
    modules = {
        "ia3": holding(default=(4, 1)),
        "lora_embedding_A": holding(default=(2, 9)),
        "attention_biases": holding(default=(2, 9)),
        "norm": torch.nn.LayerNorm([8, 4, 4]),
        "score": linear(),
        "classifier": torch.nn.Sequential(linear(), torch.nn.Tanh(), linear()),
        "last": linear(),
        "inner": torch.nn.ModuleDict({"last": linear()}),
    }
    groups = optim.Muon.groups(torch.nn.ModuleDict(modules), adamw=["last"])
    assert {g["name"]: [name.split(".")[0] for name, _ in g["params"]] for g in groups} == {
        "matrices": ["classifier", "inner"],
        "embeddings": ["lora_embedding_A", "score", "classifier", "last"],
        "vectors": ["ia3", "attention_biases", "norm", "norm"],
    }


@pytest.mark.parametrize("wanted", ["val", torch.zeros(4, 4), torch.nn.Linear(1, 1)])
def test_groups_refuses_what_is_not_in_the_model(wanted):
    with pytest.raises(ValueError, match="adamw"):
        optim.Muon.groups(Model(), adamw=[wanted])


def ways(optimizer):
    """How each parameter is stepped, by its name."""

    def way(group, param):
        if not group["use_muon"]:
            return "adamw" if group["weight_decay"] else "vector"
        return group["matrices"] if param.dim() > 2 else "matrix"

    return {
        name: way(group, param)
        for group in optimizer.param_groups
        for name, param in zip(group["param_names"], group["params"])
    }


each_sorting = pytest.mark.parametrize(
    "sort", [optim.Muon.groups, nn.Module.named_parameters], ids=["by layers", "by names"]
)
linear = partial(nn.Linear, 4, 4, bias=False)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@each_sorting
@pytest.mark.parametrize(
    ("wrap", "weight", "gain"),
    [
        (
            parametrizations.weight_norm,
            "parametrizations.weight.original1",
            "parametrizations.weight.original0",
        ),
        (parametrizations.spectral_norm, "parametrizations.weight.original", None),
        (nn.utils.weight_norm, "weight_v", "weight_g"),
        (nn.utils.spectral_norm, "weight_orig", None),
        (partial(prune.identity, name="weight"), "weight_orig", None),
    ],
    ids=["weight_norm", "spectral_norm", "old weight_norm", "old spectral_norm", "pruned"],
)
def test_a_parametrized_weight_goes_where_the_plain_one_does(sort, wrap, weight, gain):
    layers = {
        "embed": (nn.Embedding(9, 4), "adamw"),
        "conv": (nn.Conv1d(4, 6, 3), "flatten"),
        "up": (nn.ConvTranspose1d(6, 4, 3), "flatten"),
        "image": (nn.Conv2d(4, 1, 1), "flatten"),
        "hidden": (nn.Linear(4, 6), "matrix"),
        "gate": (nn.Linear(4, 1), "matrix"),
        "classifier": (nn.Linear(4, 3), "adamw"),
    }
    model = nn.ModuleDict({name: wrap(layer) for name, (layer, _) in layers.items()})
    before = copy.deepcopy(model.state_dict())
    expected = {f"{name}.{weight}": way for name, (_, way) in layers.items()}
    expected |= {f"{name}.{gain}": "vector" for name in layers if gain}
    expected |= {f"{name}.bias": "vector" for name in layers if name != "embed"}
    assert ways(optim.Muon(sort(model))) == expected
    assert_same_bits(model.state_dict(), before)  # a spectral norm iterates when it is read


def model_with(paths):
    model = nn.Module()
    for path in paths:
        *parents, last = path.split(".")
        module = model
        for name in parents:
            if not hasattr(module, name):
                module.add_module(name, nn.Module())
            module = getattr(module, name)
        module.add_module(last, linear())
    return model


@each_sorting
@pytest.mark.parametrize(
    ("hidden", "ends"),
    [
        ("body", "head"),
        ("layers.0.attention.wo", "output"),
        ("module.0.body", "module.1.head"),
        ("body head.0", "head.2"),
        ("body", "policy_head value_head"),
        ("layer1.0.se.fc", "fc"),
        ("fc last", ""),
        ("attention.output output.dense", ""),
        ("blocks.7.output h.0.head", "head"),
        ("0.output 1.output", "2.head"),
        ("down_blocks.0.proj_out res_blocks.0.conv_out", "conv_in decoder.conv_out proj_out"),
        ("overhead outputs header", ""),
        ("body", "head.base_layer head.lora_A.default head.lora_B.default"),
    ],
)
def test_heads_are_told_from_hidden_layers_of_the_same_name(sort, hidden, ends):
    expected = dict.fromkeys(hidden.split(), "matrix") | dict.fromkeys(ends.split(), "adamw")
    found = ways(optim.Muon(sort(model_with(expected))))
    assert found == {f"{path}.weight": way for path, way in expected.items()}


def small_model(device="cpu"):
    layers = {
        "embed": nn.Embedding(9, 4),
        "conv": nn.Conv1d(4, 6, 3),
        "hidden": nn.Linear(6, 8),
        "norm": nn.LayerNorm(8),
        "head": nn.Linear(8, 9),
    }
    return nn.ModuleDict(layers).to(device)


def test_named_parameters_step_as_the_models_groups_do(device):
    model = small_model(device)
    twin = copy.deepcopy(model)
    for own, groups in ((model, model.named_parameters()), (twin, optim.Muon.groups(twin))):
        optimizer = optim.Muon(groups, lr=0.1)
        torch.manual_seed(1)
        for _ in range(3):
            for param in own.parameters():
                param.grad = torch.randn_like(param)
            optimizer.step()
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), atol=2e-3, rtol=0)


def summary(optimizer, *keys):
    return [
        ([tuple(param.shape) for param in group["params"]], *(group.get(key) for key in keys))
        for group in optimizer.param_groups
    ]


def test_parameters_without_names_are_sorted_by_their_shapes():
    shapes = [(4,), (4, 3), (), (1, 1, 4), (6, 4, 3), (2, 129, 130), (6, 4, 3, 3), (4, 1)]
    params = [*make_params("cpu", shapes=shapes), *make_params("cpu", torch.complex64, [(2, 2)])]
    params[1].requires_grad_(False)  # it may be thawed later
    optimizer = optim.Muon(iter(params))
    assert summary(optimizer, "use_muon", "matrices", "weight_decay") == [
        ([(4, 3), (6, 4, 3), (6, 4, 3, 3)], True, "flatten", 0.1),
        ([(2, 129, 130)], True, "batched", 0.1),
        ([(2, 2)], False, None, 0.1),
        ([(4,), (), (1, 1, 4), (4, 1)], False, None, 0.0),
    ]
    before = twins(params)
    train(optimizer, steps=1)
    assert not any(map(torch.equal, params, before))


@pytest.mark.parametrize("is_named", [False, True])
def test_matrices_stay_one_group_as_in_torch(is_named):
    params = make_params("cpu", shapes=[(4, 3), (1, 9), (9, 1)])
    given = [(f"w{number}", param) for number, param in enumerate(params)] if is_named else params
    theirs, ours = torch.optim.Muon(given), optim.Muon(given)
    train(theirs)
    ours.load_state_dict(theirs.state_dict())
    assert summary(ours, "use_muon", "matrices") == [([(4, 3), (1, 9), (9, 1)], True, None)]


def test_a_trainers_groups_of_matrices_and_of_vectors_stay_two():
    params = list(small_model().parameters())
    groups = [
        {"params": [p for p in params if p.dim() > 1], "weight_decay": 0.3},
        {"params": (p for p in params if p.dim() == 1), "weight_decay": 0.01},
        {"params": []},
    ]
    optimizer = optim.Muon(groups)
    assert all(own is given for own, given in zip(optimizer.param_groups, groups))
    assert [own[1:] for own in summary(optimizer, "use_muon", "weight_decay")] == [
        (True, 0.3),
        (False, 0.01),
        (True, 0.1),
    ]
    assert len(params_of(optimizer)) == len(params)


@pytest.mark.parametrize("as_pairs", [True, False])
def test_the_parts_of_a_mixed_group_have_its_options(as_pairs):
    model = small_model()
    optimizer = optim.Muon(model.hidden.named_parameters("hidden"))
    names, params = zip(*(own for own in model.named_parameters() if "hidden" not in own[0]))
    members = (
        {"params": zip(names, params)} if as_pairs else {"params": params, "param_names": names}
    )
    group = {**members, "lr": 0.5, "weight_decay": 0.2, "name": "rest", "mine": 7}
    optimizer.add_param_group(group)
    assert summary(optimizer, "name", "use_muon", "lr", "weight_decay", "mine")[2:] == [
        ([(6, 4, 3)], "rest", True, 0.5, 0.2, 7),
        ([(9, 4), (6,), (8,), (8,), (9, 8), (9,)], "rest/embeddings", False, 0.5, 0.2, 7),
    ]
    # The caller's dict still has them all, for another optimizer.
    assert ways(optim.Muon([group])).keys() == set(names)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda group, taken: group["params"].append(taken), "more than one parameter group"),
        (lambda group, _: group["params"].append(group["params"][1] * 2), "non-leaf"),
        (lambda group, _: group.update(betas=(0.8, 0.9)), "adamw_betas"),
        (lambda group, _: group.update(eps=1e-3), "adamw_eps"),
        (lambda group, _: group.update(adamw_eps=-1.0), "adamw_eps"),
    ],
)
def test_a_mixed_group_is_refused_whole(spoil, message):
    optimizer = optim.Muon(nn.Linear(3, 3).parameters())
    group = {"params": list(nn.Linear(3, 3).parameters())}
    spoil(group, params_of(optimizer)[1])
    with pytest.raises(ValueError, match=message):
        optimizer.add_param_group(group)
    assert len(optimizer.param_groups) == 2


def test_parameters_with_no_matrix_are_refused_unless_adamw_is_asked_for():
    flat = make_params("cpu", shapes=[(12,), (0,)])  # as ZeRO leaves them
    with pytest.raises(ValueError, match="AdamW would step them all"):
        optim.Muon(flat)
    train(optim.Muon([{"params": flat, "use_muon": False}]))


def test_the_shards_of_fsdp1_are_refused():
    params = make_params("cpu", shapes=[(3, 3), (12,)])
    params[1]._is_flat_param = True
    with pytest.raises(ValueError, match="FSDP1"):
        optim.Muon(params)


@pytest.mark.parametrize("sort", [nn.Module.parameters, nn.Module.named_parameters])
def test_sorted_parameters_resume_exactly(device, sort):
    first = small_model(device)
    source = optim.Muon(sort(first))
    train(source)
    target = optim.Muon(sort(copy.deepcopy(first)))
    target.load_state_dict(through_a_file(source.state_dict()))
    train(source, target, steps=2)
    assert_same_bits(snapshot(target), snapshot(source))


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("is_distributed", [False, True])
def test_a_checkpoint_that_was_sorted_otherwise_opens_by_the_manual(is_distributed, tmp_path):
    def build():
        model = small_model()
        parametrizations.weight_norm(model.conv)
        return model

    first, second = build(), build()
    named = dict(first.named_parameters())
    release_2 = [
        ({"name": "matrices", "use_muon": True}, ["hidden.weight", "head.weight"]),
        ({"name": "experts", "matrices": "batched"}, ["conv.parametrizations.weight.original1"]),
        ({"name": "embeddings", "use_muon": False}, ["embed.weight"]),
    ]
    groups = [{**own, "params": [(n, named.pop(n)) for n in names]} for own, names in release_2]
    rest = {"name": "vectors", "use_muon": False, "weight_decay": 0.0, "params": named.items()}
    source = optim.Muon([*groups, rest], lr=0.05)
    train(source)
    second.load_state_dict(first.state_dict())
    with pytest.raises(ValueError, match="in this optimizer's order"):
        optim.Muon(optim.Muon.groups(second)).load_state_dict(source.state_dict())

    groups_as_saved = recipe("docs/muon.md", "groups_as_saved")
    if is_distributed:
        source.zero_grad()
        dcp.save({"optimizer": get_optimizer_state_dict(first, source)}, checkpoint_id=tmp_path)
        target = optim.Muon(
            groups_as_saved(second, recipe("docs/muon.md", "read_groups")(tmp_path))
        )
        state = {"optimizer": get_optimizer_state_dict(second, target)}
        dcp.load(state, checkpoint_id=tmp_path)
        set_optimizer_state_dict(second, target, state["optimizer"])
    else:
        checkpoint = through_a_file(source.state_dict())
        target = optim.Muon(groups_as_saved(second, checkpoint["param_groups"]))
        target.load_state_dict(checkpoint)
    train(source, target, steps=2)
    assert_same_bits(snapshot(target), snapshot(source))
