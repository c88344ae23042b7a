"""digests.json has the hash of each named config's settings in the release of this format."""

import json
import shutil
from pathlib import Path

import pytest

from launch.configs import choice
from launch.runs import run
from launch.workdir import record
from launch.workdir.folder import Workdir
from launch.workdir.migrations import settings as former_settings
from tests.format_2 import write

DIGESTS = json.loads(Path(__file__).with_name("digests.json").read_text())


def test_each_name_gets_its_released_settings_back():
    found = {
        name: record.digest(choice.choose(name, **former_settings.former_defaults(name, {}, 2)))
        for name in DIGESTS
    }
    assert found == DIGESTS


def test_defaults_that_follow_other_settings_come_back_too():
    def former(name, **given):
        return choice.choose(name, **former_settings.former_defaults(name, given, 2) | given)

    digests = [record.digest(former(f"{x}_tick_grid", depth=2)) for x in ("mnist", "cifar10")]
    assert digests == ["e13a3655", "be789458"]
    assert former("pretrained_tick", resolution=336).config.max_image_size == 256


@pytest.mark.parametrize("name", ["cifar100_gmcem", "small_gmcem_warp"])
def test_the_released_command_finds_its_run(name, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert record.digest(run.resolve(name, {}, None)[0]) != DIGESTS[name]
    path = shutil.copytree(write.SAVED / "deep_grid", Path(f"runs/{name}-{DIGESTS[name]}"))
    for folder in None, str(path):
        chosen, workdir = run.resolve(name, {}, folder)
        assert (record.digest(chosen), workdir) == (DIGESTS[name], str(path))
        assert "keeps the settings" in capsys.readouterr().err


def test_a_users_file_keeps_its_settings_when_the_config_that_it_builds_on_has_changed(tmp_path):
    file = tmp_path / "mine.py"
    file.write_text(
        "from launch import configs\n\ndef get_config():\n    return configs.named('cifar10_gmcem')"
    )
    chosen, workdir = run.resolve(str(file), {}, str(write.SAVED / "network"))
    assert vars(chosen.config) | {"data": "", "unlabelled": ""} == vars(
        Workdir(workdir, trust_code=True).read().choice.config
    ) | {"data": "", "unlabelled": ""}
