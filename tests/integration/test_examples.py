"""The code in the docs and the examples runs, and learns."""

import os
import re

import pytest
from pages import script_of
from support import ROOT, run_python, torchrun

PAGES = [path for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")] if script_of(path)]
FOR_RANKS = ROOT / "docs/distributed.md"
FOR_CALLERS = ROOT / "docs/trainers.md"  # test_trainer_recipes.py runs it
FOR_CONFIGS = ROOT / "docs/config-files.md"  # test_config_files.py runs it


@pytest.mark.parametrize(
    "page", sorted(set(PAGES) - {FOR_RANKS, FOR_CALLERS, FOR_CONFIGS}), ids=lambda path: path.name
)
def test_the_code_of_a_page_runs(device, page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    exec(compile(script_of(page, device == "cuda"), page.name, "exec"), names)
    assert names["optimizer"].state, "the page took no step"


@pytest.mark.slow
def test_the_code_for_several_ranks_runs(tmp_path):
    ending = """
assert optimizer.param_groups[0]["master_weights"] and optimizer.state[model.bias]["step"] == 1
dist.destroy_process_group()
import time; time.sleep(0.5)  # see the end of examples/fsdp.py
"""
    (tmp_path / "page.py").write_text(script_of(FOR_RANKS) + ending)
    torchrun(2, "page", cwd=tmp_path)


def test_no_page_has_python_that_is_not_run():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        kinds = set(re.findall(r"(?m)^```(.+)", page.read_text()))
        assert kinds <= {"python", "python gpu", "sh", "text"}, page.name


def test_links_between_pages_lead_somewhere():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), ROOT / "build/README.md"]:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name}: {path}"
            if anchor:
                headings = re.findall(r"(?m)^#+ (.*)", target.read_text().lower())
                assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]


@pytest.mark.slow
def test_the_demo_follows_torch(device, tmp_path):
    plot = tmp_path / "demo.png"
    output = run_python("-m", "examples.demo", "--steps", 30, "--device", device, "--plot", plot)
    losses = [list(map(float, row)) for row in re.findall(r"(\S+) +(\S+) +\S+ ms", output.stdout)]
    assert len(losses) == 12 and plot.exists()
    stochastic, nearest = (first - last for first, last in (losses.pop(2), losses.pop(2)))
    assert stochastic > 1.5 * nearest > 0
    for ours, theirs in zip(losses[::2], losses[1::2]):
        assert ours[1] < ours[0] and ours == pytest.approx(theirs, rel=2e-3)


@pytest.mark.slow
@pytest.mark.callers
@pytest.mark.skipif(os.environ.get("HF_HUB_OFFLINE") == "1", reason="it downloads a model")
def test_a_pretrained_model_is_tuned_with_offloading(device, tmp_path):
    (tmp_path / "text").write_text("The state lies in host memory. " * 4)
    arguments = ["--text", tmp_path / "text", "--tokens", 16, "--steps", 4, "--accumulate", 2]
    output = run_python(
        "-m", "examples.large_model", *arguments, "--lr", 1e-4, "--device", device
    ).stdout
    losses = [float(loss) for loss in re.findall(r"loss (\S+),", output)]
    assert len(losses) == 4 and losses[-1] < losses[0] - 1


@pytest.mark.slow
def test_gaussians_fit_an_image(tmp_path):
    picture = tmp_path / "fitted.png"
    output = run_python("-m", "examples.gaussians", "--steps", 500, "--output", picture).stdout
    count, psnr = re.search(r"(\d+) Gaussians, PSNR (\S+)", output).groups()
    assert int(count) > 400 and float(psnr) > 18 and picture.exists()


@pytest.mark.slow
def test_the_study_of_small_row_states_learns():
    output = run_python("-m", "benchmarks.row_states", "--steps", 60, "--seeds", 1).stdout
    rows = re.findall(r"(?m)^\| (?:bfloat16|float32)[^|]*\| (\S+) \| (\S+)", output)
    sizes, scores = ([float(cell) for cell in column] for column in zip(*rows))
    assert sizes[4:] == [8.0, 4.0, 4.06, 2.06]
    assert min(scores[:4]) > 10 and max(scores[4:]) < 4  # guessing has a loss of 6 log 2


@pytest.mark.slow
def test_the_fsdp_example_resumes_on_fewer_ranks(tmp_path):
    arguments = ["examples.fsdp", "--steps", 10, "--checkpoint", tmp_path]
    first, second = (torchrun(ranks, *arguments).stdout for ranks in (2, 1))
    before, after = (
        re.search(r"step 10: loss (\S+),", first),
        re.search(r"step 20: loss (\S+),", second),
    )
    assert float(after[1]) < float(before[1])


def test_the_card_lists_what_the_readme_does():
    readme = re.sub(r"\[([^]]*)\]\([^)]*\)", r"\1", (ROOT / "README.md").read_text())
    table = re.search(r"\| What is in it.*?\n\n", (ROOT / "CARD.md").read_text(), re.DOTALL)[0]
    assert table in readme
