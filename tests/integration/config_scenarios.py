"""Runs the real stacks by docs/config-files.md. `save` and `reopen` are two processes."""

import re
import sys
from pathlib import Path

import lightning
import torch
import yaml
from hydra import compose, initialize_config_dir
from hydra.utils import instantiate
from lightning.pytorch.cli import LightningCLI, OptimizerCallable
from stable_baselines3 import PPO

PAGE = (Path(__file__).parents[2] / "docs/config-files.md").read_text()
# The page's own class, and the one that sorts its parameters.
CLASSES = {"AdamW": {}, "Muon": {"AdamW": "Muon", "betas": "adamw_betas"}}


def block(heading, name="AdamW"):
    text = re.search(rf"## {heading}\n.*?```\w+\n(.*?)```", PAGE, re.DOTALL)[1]
    for old, new in CLASSES[name].items():
        text = text.replace(old, new)
    return text


def network():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 4))


def assert_is_ours(optimizer, name, model, steps):
    """Every parameter has had every step."""
    assert type(optimizer) is getattr(sys.modules["fused_optim"], name)
    assert {int(optimizer.state[param]["step"]) for param in model.parameters()} == {steps}


def assert_equal(model, weights):
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)


def hydra(is_first):
    def train(model, optimizer):
        for _ in range(2):
            optimizer.zero_grad()
            model(torch.eye(4)).square().mean().backward()
            optimizer.step()

    for name in CLASSES:
        if is_first:
            Path(f"{name}.yaml").write_text(block("Hydra", name))
        with initialize_config_dir(str(Path.cwd()), version_base=None):
            config = compose(name, ["+optimizer.state_dtype=bfloat16"])
        model = network()
        optimizer = instantiate(config.optimizer)(model.parameters())
        if is_first:
            train(model, optimizer)
            torch.save([model.state_dict(), optimizer.state_dict()], f"{name}.pt")
            train(model, optimizer)
            torch.save(model.state_dict(), f"{name}-end.pt")
            continue
        for own, saved in zip((model, optimizer), torch.load(f"{name}.pt")):
            own.load_state_dict(saved)
        train(model, optimizer)
        assert_is_ours(optimizer, name, model, 4)
        assert_equal(model, torch.load(f"{name}-end.pt"))


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.network = network()

    def training_step(self, batch):
        return self.network(batch).square().mean()

    def train_dataloader(self):
        return torch.utils.data.DataLoader(torch.eye(4), batch_size=4)


class ModuleWithArgument(Module):
    def __init__(self, optimizer: OptimizerCallable = torch.optim.Adam):
        super().__init__()
        self.save_hyperparameters()
        self.make_optimizer = optimizer

    def configure_optimizers(self):
        return self.make_optimizer(self.parameters())


def lightning_cli(is_first):
    def fit(cls, config, steps, *more):
        flags = f"max_steps={steps} accelerator=cpu logger=false enable_progress_bar=false"
        arguments = [f"--trainer.{flag}" for flag in flags.split()]
        return LightningCLI(
            cls,
            args=["fit", f"--config={config}", *arguments, *more],
            save_config_kwargs={"overwrite": True},
            auto_configure_optimizers=cls is Module,
        )

    for name, cls in (("AdamW", Module), ("Muon", Module), ("AdamW", ModuleWithArgument)):
        label = f"{name}-{cls.__name__}"
        if is_first:
            config = yaml.safe_load(block("LightningCLI", name))
            Path("given.yaml").write_text(yaml.dump(config if cls is Module else {"model": config}))
            torch.save(fit(cls, "given.yaml", 4).model.state_dict(), f"{label}-end.pt")
            fit(cls, "given.yaml", 2).trainer.save_checkpoint(f"{label}.ckpt")
            Path("config.yaml").rename(f"{label}.yaml")  # as Lightning has written it
            continue
        cli = fit(cls, f"{label}.yaml", 4, f"--ckpt_path={label}.ckpt")
        assert_is_ours(cli.trainer.optimizers[0], name, cli.model, 4)
        assert_equal(cli.model, torch.load(f"{label}-end.pt"))
    if not is_first:
        reopened = ModuleWithArgument.load_from_checkpoint(f"{label}.ckpt", map_location="cpu")
        assert type(reopened.configure_optimizers()) is sys.modules["fused_optim"].AdamW


def lightning_parses_every_class():
    from lightning.pytorch.cli import LightningArgumentParser, instantiate_class

    package = sys.modules["fused_optim"]
    for name in (own for own in package.__all__ if isinstance(getattr(package, own), type)):
        parser = LightningArgumentParser()
        parser.add_optimizer_args((torch.optim.Optimizer,))
        options = ["lr=0.5", "state_dtype=bfloat16", "max_grad_norm=1"]
        options += ["relative_step=False"] * (name == "Adafactor")
        flags = [f"--optimizer=fused_optim.{name}", *(f"--optimizer.{own}" for own in options)]
        saved = parser.dump(parser.parse_args(flags))
        assert f"class_path: fused_optim.{name}\n" in saved
        config = parser.parse_string(saved).optimizer.as_dict()
        group = instantiate_class(network().parameters(), config).param_groups[0]
        assert (group["lr"], group["state_dtype"]) == (0.5, torch.bfloat16)


def stable_baselines(is_first):
    if is_first:
        exec(block("stable-baselines3"), {})
        return
    import gymnasium

    agent = PPO.load("ppo", env=gymnasium.make("CartPole-v1"), device="cpu")
    assert_is_ours(agent.policy.optimizer, "Adam", agent.policy, agent.n_epochs)
    agent.learn(64)
    assert_is_ours(agent.policy.optimizer, "Adam", agent.policy, 2 * agent.n_epochs)
    assert agent.policy.optimizer.param_groups[0]["eps"] == 1e-5


if __name__ == "__main__":
    is_first = sys.argv.pop() == "save"  # LightningCLI warns of other arguments
    if is_first:
        from kernels import get_kernel

        get_kernel("org/fused-optim", version=1)
        lightning_parses_every_class()
    # The second process has only the wheel, which each stack must find by itself.
    for stack in (stable_baselines, hydra, lightning_cli):
        stack(is_first)
        print("passed", stack.__name__)
