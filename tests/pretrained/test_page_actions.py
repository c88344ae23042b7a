"""What the labelling page's server does with actions, and what it says of when to stop."""

import time

import pytest

from launch.label_page.store import NO_CLASS
from tests.pretrained.page import COLOURS, ColourPage, colour_of, write_colours

RED, GREEN, BLUE = "red 00.png", "green 01.png", "blue 02.png"


@pytest.fixture
def page(tmp_path, settings):
    page = ColourPage(write_colours(tmp_path / "photos", 90), tmp_path / "run", settings, COLOURS)
    yield page
    page.close()


def test_an_action_that_is_sent_again_is_applied_once(page):
    mark = {"id": "a", "kind": "mark", "marks": page.marks([RED]), "how": "chosen"}
    stale = mark | {"id": "b", "marks": page.marks([GREEN, RED], "blue")}
    actions = [mark, stale, {"id": "c", "kind": "undo", "of": "a"}]
    for count in 2, 3, 3:
        refusals = page.sync(actions=actions[:count])["refusals"]
        assert refusals.keys() == {"b"} and "has the label “red” now" in refusals["b"]
        assert page.labels() == ({RED: "red"} if count == 2 else {})


def test_an_undo_never_takes_back_another_tabs_change(page):
    page.mark([RED], id="mine")
    page.act(
        "mark", id="with class", marks=page.marks([BLUE], "navy"), how="chosen", newClass="navy"
    )
    page.mark([GREEN], label="navy", tab="second", id="theirs")
    page.mark([RED], label="blue", tab="second", id="over mine")
    assert [x["id"] for x in page.sync(wantsHistory=True)["history"]] == ["mine", "with class"]
    for mine in "mine", "with class":
        assert "Another tab" in page.refusal("undo", of=mine)
    page.act("undo", of="over mine", tab="second")
    page.act("undo", of="mine")
    assert page.labels() == {BLUE: "navy", GREEN: "navy"}


def test_guesses_follow_renamings_and_merges_without_a_fit(page):
    page.mark(page.models.ids[:24], "random")
    page.fit()
    for old, new in ("red", "swap"), ("green", "red"), ("swap", "green"), ("blue", "red"):
        page.act("rename", old=old, new=new)
    present = {"red": "green", "green": "red", "blue": "red"}
    assert all(x["label"] == present[colour_of(name)] for name, x in page.downloaded().items())
    assert page.view("suspects") == [] and page.sync()["outlook"]["wrong"]["value"] < 2


def test_advice_is_a_step_that_can_be_taken_until_the_aim_is_met(page):
    assert page.act("target", target=0)["advice"] == {"step": "classes"}
    assert page.mark(page.models.ids[:12], "random")["advice"] == {"step": "draw", "count": 8}
    assert page.mark(page.models.ids[12:20], "random")["advice"] == {"step": "wait"}
    page.fit()
    assert page.sync()["advice"]["needed"] == 70
    target = int(page.sync()["outlook"]["wrong"]["high"]) - 1
    advice = page.act("target", target=target)["advice"]
    names = [tile["name"] for tile in page.view("review")]
    assert 0 < len(names) == advice["count"] == advice["needed"] < 54
    assert page.mark(names[:-1], "grid")["advice"]["count"] == 1
    state = page.mark(names[-1:], "grid")
    assert state["advice"] == {"step": "stop"} and state["outlook"]["wrong"]["high"] <= target
    assert state["outlook"]["wrong"]["value"] == pytest.approx(advice["remaining"])
    assert state["outlook"]["guesses"] == 70 - len(names)


def test_no_label_that_the_model_led_to_flatters_the_estimate(page):
    names = page.models.ids
    page.mark(names[:30], "random")
    slips = [name for name in names[:30] if colour_of(name) == "red"][:2]
    page.mark(slips, "picked", "blue")
    page.fit()
    before = page.sync()["outlook"]["error"]
    assert {tile["name"] for tile in page.view("suspects")} == {*slips}
    page.mark(slips, "review")
    after = page.mark(names[30:60], "grid")["outlook"]["error"]
    assert (after["value"], after["high"]) == (before["value"], before["high"])
    assert after["low"] < before["low"] and page.view("suspects") == []
    assert page.mark(names[60:70], "chosen")["outlook"]["error"]["value"] < before["value"]


def test_a_draw_of_no_class_counts_as_a_wrong_guess(page):
    page.mark(page.models.ids[:24], "random")
    page.fit()
    before = page.sync()["outlook"]["wrong"]["value"]
    state = page.mark(page.models.ids[24:30], "random", NO_CLASS)
    assert state["outlook"]["wrong"]["value"] > 2 * before and len(page.labels()) == 24


def test_the_grid_offers_the_image_that_was_last_shown_alone(page):
    action = {"id": "a", "kind": "mark", "marks": page.marks(page.models.ids[:-2]), "how": "chosen"}
    while page.sync(actions=[action], showing=89)["isGuessing"]:
        time.sleep(0.02)
    assert [tile["row"] for tile in page.view("grid")] == [88, 89]


def test_a_new_aim_leaves_the_fit_current(page):
    page.mark(page.models.ids[:24], "random")
    page.fit()
    assert page.act("target", target=3)["isCurrent"]


def test_a_new_tab_undoes_no_earlier_sitting_past_another_tabs_work(page):
    page.mark([RED], tab="", id="yesterday's")
    assert [x["id"] for x in page.sync(wantsHistory=True)["history"]] == ["yesterday's"]
    page.mark([GREEN], tab="closed")
    assert page.sync(wantsHistory=True)["history"] == []
