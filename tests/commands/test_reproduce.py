import itertools
import json

import pytest

from launch import reproduce
from launch.experiments import jobs
from launch.experiments.study import Finished, Scale
from launch.runtime.console import UserError


def entries_of(result, size="cpu", dataset="mnist", shared=()):
    return reproduce._entries(reproduce.STUDIES[result], Scale(size, dataset), shared)


def cells(table):
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines()]


def finished(result, figures, dataset="mnist"):
    """`figures(label, seed)` in place of training."""
    labels = [entry.label for entry in entries_of(result)]
    results = {label: [figures(label, seed) for seed in range(2)] for label in labels}
    return Finished(dataset, results, {}, {})


@pytest.mark.parametrize("size", ["cpu", "paper"])
def test_a_label_means_one_config_in_every_result(size, tmp_path):
    configs = {}
    for result in reproduce.STUDIES:
        for entry in entries_of(result, size, "cifar10"):
            config = entry.run_at(0, tmp_path)[0].config
            assert configs.setdefault(entry.label, config) == config
            assert config.data == "cifar10"
    pooled, by_equation = configs["resnet18-pooled-10x"], configs["resnetpa-gmcem-5x"]
    assert (pooled.pooled, pooled.synthetic_ratio) == (True, 9)
    assert (by_equation.pooled, by_equation.synthetic_weight) == (False, 0.5)
    assert not configs["resnet18-pmda-2x"].fresh
    assert pooled.optimizer == {"cpu": "adam", "paper": "adadelta"}[size]


def test_the_published_scores_are_of_every_test_image():
    result = {"error": 0.3, "nlpd": 1.0, "error_with_copies": 0.2, "nlpd_with_copies": 0.5}
    assert reproduce._as_published(result) == {"error": 0.2, "nlpd": 0.5}
    assert reproduce._as_published({"error": 0.3}) == {"error": 0.3}


def test_the_papers_size_has_the_set_up_of_each_table(tmp_path):
    entries = entries_of("shallow", "paper") + entries_of("depth", "paper")
    runs = {entry.label: entry.run_at(1, tmp_path) for entry in entries}
    for label, expected in [
        ("shallow-tick", (50_000, 128, (1000,), (1,))),
        ("convgp-depth-1", (300_000, 32, (384,), (1,))),
        ("tick-depth-3", (300_000, 32, (384,), (1,))),
    ]:
        config = runs[label][0].config
        assert (config.steps, config.batch_size, config.num_inducing, config.stride) == expected
    assert runs["tick-depth-3"][0].config.warm_start == str(runs["tick-depth-2"][1].path)


def test_published_figures_stand_beside_ours_for_their_data_set_only():
    def figures(label, seed):
        return {"error": 0.01 + 0.002 * seed, "nlpd": 0.05, "neg_elbo": 7000}

    study = reproduce.STUDIES["depth"]
    ours = "1.10 ± 0.10", "0.050 ± 0.000", "7000 ± 0"
    for dataset, published in ("mnist", ("0.67", "0.02", "4250")), ("fashion", ["none"] * 3):
        runs = finished("depth", figures, dataset)
        row = ["`tick-depth-2`", *itertools.chain(*zip(ours, published, strict=True))]
        assert row in cells(study.table(runs))
        assert bool(study.plot(runs).legends) == (dataset == "mnist")


def test_model_selection_gives_each_familys_rank_correlation():
    labels = [entry.label for entry in entries_of("selection")]

    def figures(label, seed):
        place = labels.index(label)
        objective = {"train_objective": -place} if "cnn" in label else {"neg_elbo": 2**place}
        return objective | {"nlpd": place / 10, "error": 0.1}

    runs, study = finished("selection", figures), reproduce.STUDIES["selection"]
    lines = [line for line in study.table(runs).splitlines() if "correlation" in line]
    assert [line.split()[-1] for line in lines] == ["1.00.", "-1.00."]
    assert [len(axes.lines) for axes in study.plot(runs).axes] == [6, 6]


def test_accuracy_is_tabulated_by_method_and_size():
    errors = {"resnet18-plain": 0.3, "resnet18-gmcem-2x": 0.2, "resnet18-pooled-10x": 0.1}
    runs = finished("resnet18", lambda label, seed: {"error": errors.get(label, 0.5)})
    study = reproduce.STUDIES["resnet18"]
    table = {name: [cell[:2] for cell in row] for name, *row in cells(study.table(runs))}
    assert table["No augmentation"] == ["70", "70", "70"]
    assert table["GMCEM, pooled weight"] == ["80", "50", "90"]
    assert list(study.plot(runs).axes[0].containers[3][0].get_ydata()) == [80, 50, 90]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "--result"),
        ("--result=deep", r"one of <shallow\|depth"),
        ("--result=depth --config.stpes=3", "Did you mean --config.steps"),
        ("--result=selection --config.width=0", "at least 1"),
    ],
)
def test_a_mistake_is_named_before_any_run(arguments, message, tmp_path):
    with pytest.raises(UserError, match=message):
        reproduce.main([*arguments.split(), f"--workdir={tmp_path}"])
    assert not list(tmp_path.iterdir())


def test_a_study_with_failed_runs_has_the_plain_table(tmp_path, monkeypatch, capsys):
    given = []
    monkeypatch.setattr(jobs, "run", lambda x, _: given.extend(x) or {job.name: "No." for job in x})
    with pytest.raises(UserError, match="6 of 6 runs failed"):
        reproduce.main(["--result=depth", "--size=paper", f"--workdir={tmp_path}"])
    assert given[-1].after == given[-3].name == "tick-depth-2, seed 0"
    assert capsys.readouterr().out == (tmp_path / "depth" / "table.md").read_text()


@pytest.mark.slow
def test_results_share_their_runs_and_say_their_size(stripes, tmp_path, monkeypatch, capsys):
    settings = {"data": stripes, "classifier": "small", "steps": 4, "eval_every": 2}
    arguments = [f"--workdir={tmp_path}", *(f"--config.{k}={v}" for k, v in settings.items())]
    reproduce.main(["--result=samples", *arguments])
    table = (tmp_path / "samples" / "table.md").read_text()
    assert capsys.readouterr().out.endswith(table)
    assert "for two CPU cores, not the paper's" in table
    assert "54 training images" in table
    workdir = tmp_path / "resnet18-gmcem-2x-all" / "seed-0"
    result = json.loads((workdir / "result.json").read_text())
    assert f"| {100 - 100 * result['error']:.2f} " in table

    time, plots = reproduce.STUDIES["time"], []
    study = time._replace(
        entries=lambda scale: time.entries(scale)[-1:],
        plot=lambda runs: plots.append(time.plot(runs)) or plots[-1],
    )
    monkeypatch.setitem(reproduce.STUDIES, "time", study)
    monkeypatch.delattr(jobs, "_Process")
    reproduce.main(["--result=time", *arguments])
    seconds, accuracy = plots[0].axes[0].lines[0].get_xydata()[-1]
    assert seconds == pytest.approx(result["train_seconds"])
    assert accuracy == pytest.approx(100 - 100 * result["val_error"])
