"""`for_trainer` in sentence-transformers, whose losses may have parameters of their own."""

import copy

import pytest
import torch
from integration.embeddings import parts
from integration.trainers import IN_ONE_WORKER, LR, arguments, from_the_page
from support import assert_close, optim

pytestmark = IN_ONE_WORKER

RATES = {r"classifier\.weight": 0.05, r"linear\.": 0.002}


def assert_all_moved(loss, before):
    assert {"classifier.weight", "classifier.bias"} < before.keys()
    assert not [name for name, own in loss.state_dict().items() if torch.equal(own, before[name])]


@pytest.mark.parametrize(
    ("rates", "several", "options"),
    [({}, False, {}), (RATES, True, {}), (RATES, False, {"step_in_backward": True})],
    ids=["plain", "dict_of_losses", "in_backward"],
)
def test_it_trains_what_its_own_optimizer_does(rates, several, options):
    from datasets import DatasetDict
    from sentence_transformers import SentenceTransformerTrainer

    def run(make, **options):
        model, args, data, loss = parts(learning_rate_mapping=rates, max_grad_norm=0)
        before = copy.deepcopy(loss.state_dict())
        data, given = (DatasetDict(pairs=data), {"pairs": loss}) if several else (data, loss)
        make(model, args, data, loss=given, **options).train()
        assert_all_moved(loss, before)
        return loss.state_dict()

    assert_close(
        run(from_the_page("embedding_trainer"), **options), run(SentenceTransformerTrainer)
    )


def test_muon_leaves_the_losss_parameters_to_adamw():
    model, args, data, loss = parts(learning_rate_mapping=RATES)
    before = copy.deepcopy(loss.state_dict())
    trainer = from_the_page("embedding_trainer")(model, args, data, loss, cls=optim.Muon)
    trainer.train()
    assert_all_moved(loss, before)
    found = {
        name: (group["use_muon"], group["initial_lr"])
        for group in trainer.optimizer.param_groups
        for name in group["param_names"]
    }
    assert found == {
        "0.embedding.weight": (False, LR), "1.linear.weight": (True, 0.002),
        "1.linear.bias": (False, 0.002), "classifier.weight": (False, 0.05),
        "classifier.bias": (False, LR),
    }  # fmt: skip


def test_a_loss_that_the_trainer_builds_is_given_afterwards():
    from sentence_transformers import SentenceTransformerTrainer

    model, args, data, loss = parts(max_steps=1)
    trainer = SentenceTransformerTrainer(model, args, data, loss=lambda own: type(loss)(own, 8, 2))
    before = copy.deepcopy(trainer.loss.state_dict())
    trainer.optimizer_cls_and_kwargs = optim.for_trainer(args, loss=trainer.loss)
    trainer.train()
    assert_all_moved(trainer.loss, before)


def test_what_would_leave_parameters_untrained_is_refused():
    from sentence_transformers import SentenceTransformerTrainer

    model, args, data, loss = parts()
    with pytest.raises(ValueError, match=r"untrained.*for_trainer\(args, loss=loss\)"):
        optim.for_trainer(args)
    with pytest.raises(TypeError, match="loss: expected a module or a dict of modules"):
        optim.for_trainer(args, loss={"pairs": type(loss)})
    with pytest.raises(ValueError, match="loss: expected it only beside"):
        optim.for_trainer(arguments(), loss=loss)

    pair = optim.for_trainer(args, loss=parts()[-1])
    trainer = SentenceTransformerTrainer(
        model, args, data, loss=loss, optimizer_cls_and_kwargs=pair
    )
    with pytest.raises(ValueError, match="holds the trainer's model"):
        trainer.train()
    args.learning_rate_mapping = {"decoder": 0.1}
    with pytest.raises(ValueError, match="no parameter matches 'decoder'"):
        from_the_page("embedding_trainer")(model, args, data, loss).train()
