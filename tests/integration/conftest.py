import os
from unittest import mock

import pytest
import torch
from integration.trainers import forget_accelerates_state


@pytest.fixture
def alone_and_offline(tmp_path, monkeypatch):
    """accelerate's state is global, and TRL would report each trainer to the Hub."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.chdir(tmp_path)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # these models are too small to share out
    forget_accelerates_state()
    with mock.patch.dict(os.environ):  # TrainingArguments leaves settings there
        yield
    forget_accelerates_state()
    torch.set_num_threads(threads)
