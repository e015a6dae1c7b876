"""The ways in which a model and its optimizer go to disk and back, on one rank or on many."""

import json

import safetensors.torch
import torch
import torch.distributed as dist
from torch.distributed import checkpoint
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
    set_state_dict,
)


def rank():
    return dist.get_rank() if dist.is_initialized() else 0


def state_of(model, optimizer, **options):
    states = get_state_dict(model, optimizer, options=StateDictOptions(**options))
    return dict(zip(["model", "optimizer"], states))


def set_state(model, optimizer, state, **options):
    set_state_dict(
        model,
        optimizer,
        model_state_dict=state["model"],
        optim_state_dict=state["optimizer"],
        options=StateDictOptions(**options),
    )


class TorchSave:
    """A file for each rank."""

    def save(self, model, optimizer, folder):
        torch.save([model.state_dict(), optimizer.state_dict()], folder / f"{rank()}.pt")

    def load(self, model, optimizer, folder):
        for owner, state in zip((model, optimizer), torch.load(folder / f"{rank()}.pt")):
            owner.load_state_dict(state)


class Safetensors:
    """Tensors in safetensors, which has no DTensors, and the groups in JSON."""

    def save(self, model, optimizer, folder):
        saved = optimizer.state_dict()
        tensors = {
            f"{number}/{key}": value.to("cpu")
            for number, entry in saved["state"].items()
            for key, value in entry.items()
        }
        safetensors.torch.save_file(tensors, folder / "state")
        (folder / "groups").write_text(json.dumps(saved["param_groups"]))
        torch.save(model.state_dict(), folder / "model")

    def load(self, model, optimizer, folder):
        state = {}
        for name, value in safetensors.torch.load_file(folder / "state").items():
            number, key = name.split("/")
            state.setdefault(int(number), {})[key] = value
        groups = json.loads((folder / "groups").read_text())
        model.load_state_dict(torch.load(folder / "model"))
        optimizer.load_state_dict({"state": state, "param_groups": groups})


class Distributed:
    def __init__(self, **options):
        self.options = options

    def save(self, model, optimizer, folder):
        checkpoint.save(state_of(model, optimizer, **self.options), checkpoint_id=folder)

    def load(self, model, optimizer, folder):
        state = state_of(model, optimizer, **self.options)
        checkpoint.load(state, checkpoint_id=folder)
        set_state(model, optimizer, state, **self.options)


class Full:
    """One file of whole tensors, as transformers' Trainer writes under FSDP2."""

    def __init__(self, broadcasts):
        self.broadcasts = broadcasts

    def save(self, model, optimizer, folder):
        state = state_of(model, optimizer, full_state_dict=True, cpu_offload=True)
        if rank() == 0:
            torch.save(state, folder / "full.pt")

    def load(self, model, optimizer, folder):
        if not self.broadcasts:
            return set_state(model, optimizer, torch.load(folder / "full.pt"), full_state_dict=True)
        state = torch.load(folder / "full.pt") if rank() == 0 else {"model": {}, "optimizer": {}}
        options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
        set_model_state_dict(model, state["model"], options=options)
        set_optimizer_state_dict(model, optimizer, state["optimizer"], options=options)


ROUTES = {
    "torch.save": TorchSave(),
    "safetensors": Safetensors(),
    "sharded": Distributed(),
    "flattened": Distributed(flatten_optimizer_state_dict=True),
    "full": Full(broadcasts=False),
    "broadcast": Full(broadcasts=True),
}
