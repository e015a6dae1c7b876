"""DeepSpeed's ZeRO on one rank of several. As a script, it runs on a GPU."""

import pytest
import torch
from integration.trainers import (
    EPS,
    HALFWAY,
    SAVING,
    arguments,
    from_the_page,
    losses_of,
    tiny_model,
    trained,
    trainer_for,
    weights_of,
)
from support import assert_close, assert_same_bits, optim


def zero(device="cpu"):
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
        engine = from_the_page("train_with_zero")(tiny_model(), batches, stage, eps=EPS)
        assert isinstance(engine.optimizer.optimizer, optim.AdamW)
        with deepspeed.zero.GatheredParameters(list(engine.parameters())):
            assert_close(list(engine.parameters()), list(theirs.parameters()))

    config = {
        "zero_optimization": {"stage": 2, "reduce_bucket_size": 10_000},
        "gradient_clipping": "auto", "train_micro_batch_size_per_gpu": "auto",
    }  # fmt: skip
    settings = {"deepspeed": config, "use_cpu": False}
    theirs = trainer_for(tiny_model(), arguments(**settings))
    theirs.train()
    ours = trained(arguments(**settings, **SAVING), state_dtype="int8")
    assert isinstance(ours.model_wrapped.optimizer.optimizer, optim.AdamW)
    assert losses_of(ours) == pytest.approx(losses_of(theirs), rel=0.01)
    resumed = trained(arguments(**settings), resume=HALFWAY, state_dtype="int8")
    assert_same_bits(weights_of(resumed), weights_of(ours))


if __name__ == "__main__":
    zero("cuda")
    torch.distributed.destroy_process_group()
