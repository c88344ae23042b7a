import dataclasses

import jax
import jax.numpy as jnp
import pytest

from bda_jax import Batch, algorithms, nets, warps
from launch import configs, train
from launch.configs import choice, presets
from launch.configs.choice import Choice
from launch.data import feed, splits
from launch.experiments import sweep
from launch.runtime.console import UserError
from launch.training.compiled import Compiled
from launch.workdir import folder
from launch.workdir.record import Record
from tests import tiny
from tests.commands import running

TASK = configs.Task(
    image_shape=(8, 8, 3),
    class_counts=(5, 5, 10),
    schedule_steps=10,
    dtype=jnp.bfloat16,
    axis_name=None,
)
GREY = dataclasses.replace(TASK, image_shape=(8, 8, 1))


@pytest.mark.parametrize("name", presets.NAMES)
def test_every_name_builds_its_algorithm(name):
    if name.endswith("tick_grid"):
        assert configs.named(name).used_values(TASK)["num_inducing"] > 0
        return
    algorithm = configs.named(name).make_algorithm(TASK)
    assert (algorithm.sample is not None) == ("gmcem" in name or "acgan" in name)


@pytest.mark.parametrize(
    ("schedule", "rates"), [("constant", [0, 1, 2, 2, 2]), ("cosine", [0, 1, 2, 1, 0])]
)
def test_a_warm_up_comes_before_the_schedule(schedule, rates):
    rate = configs.named("small_plain", schedule=schedule, warmup_fraction=0.2).rate(2.0, TASK)
    assert [rate(step) for step in (0, 1, 2, 6, 10)] == pytest.approx(rates, abs=1e-6)


def test_an_extension_moves_the_end_of_the_decay_and_not_of_the_warm_up():
    config = configs.named("small_plain", schedule="linear", warmup_fraction=0.2)
    rate = config.rate(2.0, dataclasses.replace(TASK, schedule_steps=18, first_steps=10))
    assert [rate(step) for step in (1, 2, 10, 18)] == pytest.approx([1, 2, 1, 0])


@pytest.mark.parametrize("preset", ["mnist", "fashion", "cifar10", "cifar100"])
def test_the_large_presets_have_the_fast_network_and_keep_the_papers(preset):
    for method in "plain", "pmda", "standard", "trivial", "gmcem", "gmcem_warp", "acgan":
        name = f"{preset}_{method}"
        fast, paper = configs.named(name), configs.named(f"{name}_paper")
        assert (fast.classifier, fast.optimizer) == ("fast", "muon")
        assert (paper.classifier, paper.optimizer) == ("resnet18", "adadelta")
    gmcem = configs.named(f"{preset}_gmcem")
    assert gmcem.used_values(TASK)["synthetic_weight"] >= 0.1
    assert gmcem.used_values(TASK)["flip"] and gmcem.max_shift
    assert not gmcem.used_values(GREY)["flip"]


@pytest.mark.parametrize("classifier", ["wide_resnet", "resnet18", "dropout_cnn", "small", "fast"])
def test_another_classifier_changes_nothing_else(classifier):
    for name in "cifar100_gmcem", "small_gmcem_warp", "mnist_acgan", "cifar10_gmcem_paper":
        expected = dataclasses.replace(configs.named(name), classifier=classifier)
        assert configs.named(name, classifier=classifier) == expected
        assert choice.implied(name, {"classifier": classifier}) == {}


@pytest.mark.slow
@pytest.mark.parametrize("classifier", ["wide_resnet", "dropout_cnn"])
def test_another_classifier_learns_under_the_fast_networks_optimiser(classifier):
    config = configs.named("cifar100_plain", classifier=classifier, wide_depth=10, widen_factor=1)
    task = dataclasses.replace(GREY, schedule_steps=60, dtype=jnp.float32)
    algorithm, key = config.make_algorithm(task), jax.random.key(0)
    seen, unseen = (
        Batch.of(images[..., None] / 127.5 - 1, labels)
        for images, labels in (tiny.stripes(24, seed=seed) for seed in (0, 1))
    )
    state, step = jax.jit(algorithm.init)(key, seen), jax.jit(algorithm.step)
    for _ in range(task.schedule_steps):
        state, _ = step(key, state, seen)
    predicted = jax.jit(algorithm.predict)(key, state, unseen.images).argmax(axis=1)
    assert (predicted == unseen.labels).mean() > 0.9


@pytest.mark.parametrize(
    ("name", "overrides", "expected"),
    [
        ("mnist_tick", {"depth": 2}, {"steps": 300_000, "batch_size": 32, "num_inducing": (384,)}),
        ("mnist_tick", {"depth": 2, "steps": 9, "batch_size": 3}, {"num_inducing": (384,)}),
        ("small_gmcem_tick", {"warm_start": "shallow"}, {"num_inducing": (384,)}),
        ("small_tick_grid", {"depth": 2}, {"hidden_inducing": 48, "hidden_maps": 24}),
        ("pretrained_tick", {"resolution": 448}, {"max_image_size": 672}),
        ("pretrained_anomaly", {"resolution": 224}, {"max_image_size": 256}),
        ("cifar100_gmcem", {"generator": "small", "seed": 1}, {}),
        ("cifar100_gmcem_paper", {}, {}),
        (str(running.TINY), {"steps": 3}, {}),
    ],
)
def test_the_settings_that_overrides_imply(name, overrides, expected):
    assert choice.implied(name, overrides) == expected


def test_a_generator_brings_its_methods_settings():
    implied = choice.implied("cifar100_gmcem", {"generator": "warp"})
    changed = dataclasses.replace(configs.named("cifar100_gmcem"), generator="warp", **implied)
    assert changed == configs.named("cifar100_gmcem_warp")


def messages_before_the_data(arguments, capsys):
    with pytest.raises(UserError, match="no data at"):
        train.main([*arguments.split(), "--config.data=absent.npz"])
    return capsys.readouterr().err


def test_a_run_prints_the_implied_settings_once(capsys):
    assert messages_before_the_data("--config=small_tick --config.depth=2", capsys) == (
        "The overrides of small_tick also set: steps=1500 num_inducing=64,256 stride=2,1\n"
    )
    assert not messages_before_the_data("--config=small_tick --config.steps=2", capsys)


@pytest.mark.parametrize(
    ("arguments", "is_slow"),
    [
        ("--config=cifar100_gmcem_paper", True),
        ("--config=mnist_tick", True),
        ("--config=cifar100_gmcem --config.classifier=wide_resnet", True),
        ("--config=cifar100_gmcem", False),
        ("--config=cifar100_gmcem_paper --config.steps=6", False),
        ("--config=cifar100_tick_grid", False),
    ],
)
def test_a_run_of_hours_says_that_it_found_no_accelerator(arguments, is_slow, capsys):
    assert ("No accelerator was found" in messages_before_the_data(arguments, capsys)) == is_slow


@pytest.mark.parametrize("name", ["small_plain", "pretrained_tick"])
def test_the_search_for_near_copies_can_be_turned_off(name):
    assert configs.named(name).near_copies
    assert sweep.settings_of(name, ["--config.near_copies=false"]) == {"near_copies": False}


def test_every_config_answers_for_itself():
    gp, grid = configs.named("small_tick", warm_start="shallow"), configs.named("small_tick_grid")
    assert (gp.schedule_steps(501), grid.schedule_steps(501)) == (2000, 3)
    assert gp.for_cross_validation() == dataclasses.replace(gp, warm_start="")
    assert grid.for_cross_validation() == grid
    assert gp.make_backbone(TASK) is None
    assert [gp.compute_dtype(x) for x in ("cpu", "gpu")] == [jnp.float32, jnp.bfloat16]
    for precision in "float32", "bfloat16":
        chosen = dataclasses.replace(gp, precision=precision)
        assert {jnp.dtype(chosen.compute_dtype(x)).name for x in ("cpu", "gpu")} == {precision}


def test_a_subclass_overrides_a_hook_and_reaches_the_usual_one():
    calls = []

    class Own(configs.GmcemConfig):
        def make_generator(self, task):
            calls.append(task)
            return super().make_generator(task)

    assert Own().make_algorithm(TASK).sample is not None
    assert calls == [TASK]


def test_the_samples_count_late_and_end_with_a_tenth_of_the_loss(monkeypatch):
    given = {}
    monkeypatch.setattr(algorithms, "gmcem", lambda *_, **options: given.update(options))
    configs.named("cifar100_gmcem").make_algorithm(dataclasses.replace(TASK, schedule_steps=100))
    weights = [float(given["synthetic_weight"](step)) for step in (0, 75, 85, 95, 99)]
    assert weights == pytest.approx([0, 0, 0.05, 0.1, 0.1])


def test_a_resnets_stem_is_not_ignored_in_silence():
    with pytest.raises(UserError, match="classifier=resnet18"):
        configs.named("cifar10_plain", stem="cifar")


def test_the_small_preset_takes_the_fast_network_and_muon_for_colour_only():
    config, filters = configs.named("small_plain", width_multiplier=2.0), jnp.ones((3, 3, 1, 1))
    assert config.make_network(TASK, 3) == nets.FastCNN(3, 64, TASK.dtype)
    assert isinstance(config.make_network(GREY, 3), nets.SmallCNN)
    states = [str(config.make_optimizer(task).init(filters)) for task in (TASK, GREY)]
    assert ["MuonState" in state for state in states] == [True, False]


@pytest.mark.parametrize(("task", "is_averaged"), [(TASK, True), (GREY, False)])
def test_predictions_average_flips_only_if_training_makes_them(task, is_averaged):
    algorithm = tiny.algorithm("plain")
    wrapped = configs.named("cifar10_standard").wrap_algorithm(algorithm, task)
    assert (wrapped.predict is not algorithm.predict) == is_averaged


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_the_fast_step_lowers_for_accelerators_in_bfloat16(platform):
    algorithm = configs.named("cifar100_gmcem").make_algorithm(TASK)
    key, batch = jax.random.key(0), tiny.batch(4, TASK.image_shape)
    traced = jax.jit(algorithm.step).trace(key, jax.eval_shape(algorithm.init, key, batch), batch)
    lines = traced.lower(lowering_platforms=(platform,)).as_text().splitlines()
    convolutions = [line for line in lines if "stablehlo.convolution" in line]
    assert len(convolutions) > 20
    assert all(line.endswith("xbf16>") for line in convolutions)


@pytest.mark.parametrize(
    ("optimizer", "gradient", "changes"), [("nesterov", 1, [-1.9, -1.9]), ("adamw", 0, [-0.05, 0])]
)
def test_the_optimisers_first_update_of_a_kernel_and_a_bias(optimizer, gradient, changes):
    transform = configs.NetworkConfig(optimizer=optimizer).make_optimizer(TASK)
    params = [jnp.ones((1, 1)), jnp.ones(1)]
    updates, _ = transform.update([gradient * x for x in params], transform.init(params), params)
    assert [update.item() for update in updates] == pytest.approx(changes)


def test_the_wide_resnet_is_wrn_28_2():
    classifier = configs.NetworkConfig(classifier="wide_resnet").make_classifier(TASK, 10)
    params, _ = jax.eval_shape(classifier.init, jax.random.key(0), jnp.zeros((1, 32, 32, 3)))
    assert sum(leaf.size for leaf in jax.tree.leaves(params)) == 1_467_610


def test_the_papers_set_ups():
    def settings(name, fields, **overrides):
        return [getattr(configs.named(name, **overrides), field) for field in fields.split()]

    assert settings("cifar100_gmcem_paper", "data classifier stem batch_size steps") == [
        "cifar100", "resnet18", "imagenet", 100, 50_000,
    ]  # fmt: skip
    recipe = "synthetic_ratio synthetic_weight ramp generator authenticator"
    assert settings("cifar100_gmcem_paper", recipe) == [1, 0.5, 0.5, "conditional", "projection"]
    assert settings("cifar100_gmcem_paper", recipe, generator="paper") == [
        1,
        0.5,
        0,
        "paper",
        "paper",
    ]
    sizes = "num_inducing batch_size steps patch_size stride"
    assert settings("mnist_tick", sizes) == [(1000,), 128, 50_000, (5,), (1,)]
    assert settings("mnist_tick", sizes, depth=3) == [(384,), 32, 300_000, (5,), (1,)]


@pytest.mark.slow
def test_the_literal_recipe_lowers_for_a_tpu_in_bfloat16():
    algorithm = configs.named("cifar100_gmcem_paper", generator="paper").make_algorithm(TASK)
    key, batch = jax.random.key(0), tiny.batch(2, TASK.image_shape)
    traced = jax.jit(algorithm.step).trace(key, jax.eval_shape(algorithm.init, key, batch), batch)
    lines = traced.lower(lowering_platforms=("tpu",)).as_text().splitlines()
    convolutions = [line for line in lines if "stablehlo.convolution" in line]
    assert len(convolutions) > 50
    assert all(line.endswith("xbf16>") for line in convolutions)


@pytest.mark.slow
@pytest.mark.parametrize(("statistics", "most"), [("device", 10), ("global", 100)])
def test_the_papers_step_crosses_devices_in_few_collectives(statistics, most):
    task = dataclasses.replace(TASK, axis_name="devices")
    algorithm = configs.named("cifar100_gmcem_paper", batch_statistics=statistics).make_algorithm(
        task
    )
    key, batch = jax.random.key(0), tiny.batch(2, TASK.image_shape)
    step = jax.pmap(algorithm.step, "devices", in_axes=(None, None, 0), out_axes=None)
    halves = jax.tree.map(lambda rows: rows[:, None], batch)
    traced = jax.jit(step).trace(key, jax.eval_shape(algorithm.init, key, batch), halves)
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert 3 <= text.count("stablehlo.all_reduce") <= most
    convolutions = [line for line in text.splitlines() if "stablehlo.convolution" in line]
    assert len(convolutions) > 50
    assert all(line.endswith("xbf16>") for line in convolutions)


def test_the_pooled_weight():
    config = configs.named("small_gmcem", pooled=True, synthetic_ratio=4, ramp=0.0)
    algorithm = config.make_algorithm(dataclasses.replace(TASK, dtype=jnp.float32))
    key, batch = jax.random.key(0), tiny.batch(2, TASK.image_shape)
    shapes = jax.eval_shape(algorithm.init, key, batch)
    weight = jax.jit(lambda state: algorithm.step(key, state, batch)[1]["synthetic_weight"])
    assert weight(jax.tree.map(jnp.zeros_like, shapes)) == pytest.approx(0.8)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "small_gmcem .*mnist_tick .*cifar100_gmcem"),
        ("--config=cifar100_gmcm", r"Did you mean cifar100_gmcem\?.*small_plain"),
        ("--config=small_gmcem --config.stpes=3", r"Did you mean --config.steps\?"),
        ("--config=small_gmcem --steps=3", r"Did you mean --config.steps\?"),
        ("--config=small_gmcem --wrkdir=x", r"Did you mean --workdir\?"),
        ("--config=small_gmcem config.steps=3", "Unexpected argument 'config.steps=3'"),
        ("--config=small_gmcem --config.steps=many", "config.steps=many"),
        ("--config=small_gmcem --config.steps=0", "config.steps must be at least 1"),
        ("--config=small_gmcem --config.l2=nan", "config.l2 must be finite"),
        ("--config=small_gmcem --config.synthetic_weight=2", "at most 1"),
        ("--config=small_gmcem --config.classifier=vgg", "resnet18.resnetpa"),
        ("--config=small_pmda --config.synthetic_ratio=9", "set config.fresh=false"),
        ("--config=small_tick --config.stride=1,x", "config.stride"),
        ("--config=small_tick --config.depth=3 --config.stride=2,1", "layer 3"),
        ("--config=small_tick --config.depth=2 --config.patch_size=5,15", "layer 2"),
        ("--config=absent.py", "does not exist"),
        ("--config=small_plain --config.data=absent.npz", "no data at 'absent.npz'"),
    ],
)
def test_a_mistake_is_named(arguments, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match=f"(?s){message}"):
        train.main(arguments.split())
    assert not list(tmp_path.rglob("config.json"))


def test_a_config_files_missing_neighbour_is_named(tmp_path):
    (tmp_path / "config.py").write_text("import my_networks")
    with pytest.raises(UserError, match=r"imports my_networks, which is neither .* in gone\."):
        choice.saved_kind("mine", tmp_path / "config.py", "gone/mine.py")


def test_a_mistake_ends_without_a_traceback():
    _, messages = running.finish(running.start("train", ["--config=nothing"]), status=1)
    assert messages.startswith("Error: Unknown config 'nothing'")


def test_help_lists_configs_and_fields(capsys):
    for arguments, expected in ([], presets.NAMES), (["--config=small_tick"], ["--config.depth=1"]):
        with pytest.raises(SystemExit, match="0"):
            train.main([*arguments, "--help"])
        printed = capsys.readouterr().out
        assert all(text in printed for text in expected)


def test_the_default_workdir_follows_the_settings_but_not_the_intervals():
    def path(**overrides):
        return folder.Path(folder.resolve("small_gmcem", overrides, None)[1])

    assert path() == path(log_every=7, eval_every=7, checkpoint_every=7)
    assert len({path(), path(seed=1), path(steps=5), path(ramp=0.1)}) == 4
    assert path().match("runs/small_gmcem-????????")


@pytest.mark.slow
@pytest.mark.parametrize("depth", [1, 2])
def test_a_dispatch_of_gp_steps_lowers_for_accelerators(depth, stripes):
    config = configs.named(
        "mnist_tick", data=str(stripes), depth=depth, num_inducing=8, patch_size=(3,)
    )
    data = splits.load(config)
    model = Compiled(config, Record.new(Choice("", config), data.description).task)
    batches = feed.choose(data.train.split, model.plan)
    inputs = model.init(data.train.split), batches.shared, batches.inputs(range(10))
    traced = jax.jit(model.compile_steps(batches, 10)).trace(*inputs)
    for platform in "cuda", "tpu":
        text = traced.lower(lowering_platforms=(platform,)).as_text()
        assert "cusolver_potrf" in text or "stablehlo.cholesky" in text
        assert "lapack" not in text
        assert "callback" not in text


@pytest.mark.parametrize("method", ["plain", "pmda", "standard", "trivial", "gmcem", "gmcem_warp"])
def test_the_small_methods_share_a_classifier_and_a_budget(method):
    config = configs.named(f"small_{method}")
    samples = config.synthetic_ratio if "gmcem" in method else 0
    real = getattr(config, "synthetic_weight", 0) < 1
    assert config.batch_size * (real + samples) == 128
    for field in "classifier", "optimizer", "learning_rate", "schedule", "l2", "steps", "calibrate":
        assert getattr(config, field) == getattr(configs.named("small_plain"), field)


def test_colour_images_are_mirrored_unless_told_otherwise():
    grey = dataclasses.replace(TASK, image_shape=(8, 8, 1))
    for flip, expected in ("auto", [True, False]), (True, [True, True]), (False, [False, False]):
        config = configs.named("small_standard", flip=flip)
        assert [config.used_values(task)["flip"] for task in (TASK, grey)] == expected


@pytest.mark.parametrize(
    ("passes", "deformed", "mixed", "penalty"),
    [(0.5, 0.8 / 300, 0.5 / 300**2, 1), (15, 0.08, 0.005, 1 / 15), (600, 0.8, 0.5, 0.02)],
)
def test_warps_are_as_harsh_as_the_run_is_repetitive(passes, deformed, mixed, penalty, monkeypatch):
    given = {}
    monkeypatch.setattr(warps, "warp_generator", lambda *_, **options: given.update(options))
    monkeypatch.setattr(algorithms, "gmcem", lambda *_, **options: given.update(options))
    monkeypatch.setattr(
        configs.base, "with_mixing", lambda _, share: given.update(mixed_share=share)
    )
    task = dataclasses.replace(TASK, class_counts=(64, 64), schedule_steps=round(2 * passes))
    config = configs.named("small_gmcem_tick", generator="warp", mixed_share=0.5)
    config.make_algorithm(task)
    used = {"deformed_share": deformed, "mixed_share": mixed, "penalty_weight": penalty}
    used |= {"synthetic_weight": 1, "synthetic_ratio": 1, "flip": False}
    assert config.used_values(task) == pytest.approx(used)
    assert given["penalty_weight"] == pytest.approx(penalty)
    for name, first in ("deformed_share", deformed), ("mixed_share", mixed):
        shares = [float(given[name](run * task.schedule_steps)) for run in (0, 1, 2)]
        assert shares == pytest.approx([first, 0.4 * first, 0.4 * first], rel=1e-5)


@pytest.mark.parametrize(("passes", "recombined", "retoned"), [(37.5, 0.5, 0.125), (600, 1, 0.5)])
def test_a_short_run_recombines_and_retones_fewer_samples(passes, recombined, retoned, monkeypatch):
    given = {}
    monkeypatch.setattr(warps, "warp_generator", lambda *_, **options: given.update(options))
    task = dataclasses.replace(TASK, class_counts=(128, 128), schedule_steps=round(2 * passes))
    configs.named("small_gmcem_warp").make_generator(task)
    assert given["recombined_share"](0) == pytest.approx(recombined)
    assert given["retoned_share"](0) == pytest.approx(retoned)


@pytest.mark.parametrize(
    ("kind", "alone"),
    [(configs.GmcemConfig, configs.NetworkConfig), (configs.GmcemGPConfig, configs.GPConfig)],
)
def test_a_classifier_keeps_its_defaults_inside_gmcem(kind, alone):
    assert vars(alone()).items() <= vars(kind()).items()
