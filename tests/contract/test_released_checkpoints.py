"""Files that each release saved open whole, and go on as that release did."""

import pytest
import released_samples
import torch
from routes import ROUTES
from support import ROOT, assert_close, assert_same_bits, optim, through_a_file

EVERY_SAMPLE = [
    (version, label) for version, own in released_samples.SAMPLES.items() for label in own
]
FORMAT_1 = torch.load(ROOT / "tests/data/format_1.pt")


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    folder = tmp_path_factory.mktemp("samples")
    for version in released_samples.SAMPLES:
        released_samples.unpack(version, folder / str(version))
    return folder


@pytest.mark.parametrize(("version", "label"), EVERY_SAMPLE)
@pytest.mark.parametrize("repeats_options", [False, True])
def test_a_file_goes_on_bit_for_bit(device, samples, version, label, repeats_options):
    name, dtype, options = released_samples.SAMPLES[version][label]
    folder = samples / str(version) / label / "alone"
    model, optimizer = released_samples.build(
        (name, dtype, options if repeats_options else {}), device
    )
    ROUTES["torch.save"].load(model, optimizer, folder)
    weights = released_samples.take_steps(optimizer, device)
    released_samples.assert_went_on(weights, label, folder, device)


@pytest.mark.parametrize("case", FORMAT_1)
@pytest.mark.parametrize("saved_again", [False, True])
def test_format_1_in_every_precision(device, case, saved_again):
    """The file holds weights and a state_dict, a gradient, and the weights two steps on."""
    kept, saved = FORMAT_1[case], through_a_file(FORMAT_1[case]["state_dict"])
    group, param = saved["param_groups"][0], kept["weight"].to(device, copy=True)
    name = "Adan" if "no_prox" in group else "SelectiveAdam" if case == "per_row" else "Adam"
    for _ in range(1 + saved_again):
        optimizer = getattr(optim, name)([param])
        optimizer.load_state_dict(saved)
        saved = through_a_file(optimizer.state_dict())
    for _ in range(2):
        param.grad = kept["grad"].to(device)
        optimizer.step()
    if (device, name) == ("cuda", "Adam") and "block_layout" in optimizer.state[param]:
        return assert_close(param, kept["weight_after"], max(torch.finfo(param.dtype).eps, 2e-4))
    assert_same_bits(param, kept["weight_after"])
