"""The labelling page in Chromium. One sitting has the command itself, and the rest a stand-in."""

import contextlib
import io
import random
import re
import signal
import time

import pytest

from launch import predictor
from launch.label_page.store import NO_CLASS, SKIPPED
from tests.pretrained.browsing import VIEWPORT, Network, Tab, chromium, expect, served
from tests.pretrained.page import (
    COLOURS,
    ColourPage,
    colour_of,
    flags_of,
    rows_of,
    write_colours,
    write_photos,
)

pytestmark = pytest.mark.slow
MARKUP = "<img src=x>"


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


class Sitting:
    """A server with its tabs, which may be started again."""

    def __init__(self, context, folder, settings):
        self.context, self.tabs = context, []
        self._arguments = write_colours(folder / "photos", 120), folder / "run", settings, COLOURS
        self.start()

    def start(self):
        self.server = ColourPage(*self._arguments)
        self.network = Network(self.server.app)

    def stop(self):
        self.network.close()
        self.server.close()

    def tab(self, view="next"):
        self.tabs.append(Tab(self.context, f"{self.network.address}#view={view}"))
        return self.tabs[-1]

    def with_labels(self, num_slips=0, unfamiliar=()):
        """Label the first 45 draws, some red ones as blue, and fit. Return those slips."""
        names = self.server.models.ids[:45]
        slips = [name for name in names if colour_of(name) == "red"][:num_slips]
        self.server.mark(names, "random")
        for slip in slips:
            self.server.mark([slip], "picked", "blue")
        self.server.fit(unfamiliar)
        self.settled()
        self.before = self.server.labels()
        return slips

    def settled(self):
        while self.server.sync()["isGuessing"]:
            time.sleep(0.02)

    def changes(self):
        return dict(self.server.labels().items() - self.before.items())


@pytest.fixture
def sitting(browser, tmp_path, settings):
    with browser.new_context(viewport=VIEWPORT) as context:
        sitting = Sitting(context, tmp_path, settings)
        yield sitting
        sitting.stop()
    assert not [fault for tab in sitting.tabs for fault in tab.faults]


def test_the_key_after_an_undo_labels_the_undone_image(sitting):
    tab = sitting.tab()
    name = tab.shown()
    with sitting.network.held():
        tab.press("1", "u", "2")
        expect(tab.at("#saved")).to_have_text("Saving…")
    tab.saved()
    assert sitting.server.labels() == {name: "green"}


def test_a_new_name_and_the_next_key_each_go_to_the_image_that_was_shown(sitting):
    tab = sitting.tab()
    first = tab.shown()
    with sitting.network.held():
        tab.typed("/", "pink")
        second, third = tab.label("1"), tab.label("4")
    tab.saved()
    assert sitting.server.labels() == {first: "pink", second: "red", third: "pink"}


def test_a_late_reply_does_not_move_the_cursor(sitting):
    sitting.with_labels()
    tab = sitting.tab()
    with sitting.network.held():
        tab.open("Predicted")
        tab.open("Predicted")
    fourth = tab.names()[3]
    tab.at("#stage figure").nth(3).click()
    for _ in range(2):
        tab.page.wait_for_event("requestfinished", lambda request: request.url.endswith("sync"))
    tab.press("3")
    tab.saved()
    assert sitting.changes() == {fourth: "blue"}


def test_enter_confirms_only_a_screenful_that_could_be_seen(sitting):
    sitting.with_labels()
    tab = sitting.tab("grid")
    names = tab.names()
    expect(tab.at("#main")).to_have_attribute("aria-disabled", "false")
    # Enter, Enter again, and once more at the very moment when the next screenful has loaded.
    tab.page.evaluate("""async () => {
      const enter = () => document.body.dispatchEvent(new KeyboardEvent("keydown", { key: "Enter", bubbles: true }));
      enter(), enter();
      await new Promise((go) => new MutationObserver(go).observe(stage, { childList: true }));
      await Promise.all([...stage.querySelectorAll("img")].map((image) => image.decode()));
      enter();
    }""")  # noqa: E501
    tab.has("#said", "only just appeared")
    tab.saved()
    assert sitting.changes() == {name: colour_of(name) for name in names} and len(names) == 18


def test_a_download_has_every_label_that_came_before_it(sitting):
    tab = sitting.tab()
    with tab.page.expect_download() as download, sitting.network.held():
        names = {tab.label("1") for _ in range(4)}
        tab.at("#download").click()
    rows = rows_of(download.value.path().read_text())
    assert {row["file"] for row in rows if row["source"] == "person"} == names and len(names) == 4


def test_a_tab_neither_skips_nor_undoes_another_tabs_label(sitting):
    first, second = sitting.tab("check"), sitting.tab("check")
    name = first.label("1")
    first.saved()
    second.has("#counts", "1 of 120")
    second.press("u")
    second.has("#said", "This tab has nothing to undo")
    assert second.label("s") == name
    second.has("#problems", f"{name} has the label “red” now, which stays")
    expect(second.at("#saved")).to_have_text("1 change not saved.")
    assert sitting.server.labels() == {name: "red"}
    second.press("u")
    second.has("#stage .label", "red")
    second.label("2")
    expect(second.at("#classes small").nth(1)).to_have_text("1")
    first.press("u")
    first.has("#problems", "Another tab has changed that since")
    assert sitting.server.labels() == {name: "green"}


@pytest.mark.parametrize("reloads", [False, True])
def test_an_undone_mistake_is_no_guess(sitting, reloads):
    sitting.with_labels()
    tab = sitting.tab()
    name, guess = tab.shown(), tab.at("#stage .guess").text_content()
    wrong = (COLOURS.index(colour_of(name)) + 1) % 3
    tab.press(str(wrong + 1))
    tab.saved()
    sitting.settled()
    sitting.server.fit()
    if reloads:
        tab.page.reload()
        tab.has("#recent", COLOURS[wrong])
    tab.press("u")
    tab.saved()
    tab.has("#said", f"Undid “{COLOURS[wrong]}” for {name}")
    assert tab.shown() == name and guess.startswith(colour_of(name)) and not sitting.changes()
    tab.has("#stage .guess", f"{colour_of(name)}?" if reloads else guess)


def test_an_undone_screenful_comes_back_in_place_and_a_tile_can_be_left_out(sitting):
    sitting.with_labels()
    tab = sitting.tab("grid")
    names = tab.names()
    tab.press("ArrowRight", "Space")
    tab.enter()
    tab.saved()
    assert sitting.changes().keys() == {*names} - {names[1]} and not {*tab.names()} & {*names}
    assert sitting.server.sync()["skipped"] == 0
    tab.press("u")
    assert tab.names() == names
    tab.has("#said", "Undid 17 confirmed guesses")
    tab.saved()
    assert not sitting.changes()


def test_enter_confirms_after_a_click_on_download(sitting):
    sitting.with_labels()
    tab, downloads = sitting.tab(), []
    tab.page.on("download", lambda download: downloads.append(download))
    name = tab.shown()
    with tab.page.expect_download():
        tab.at("#download").click()
    tab.enter()
    tab.saved()
    assert sitting.changes() == {name: colour_of(name)} and len(downloads) == 1


def test_every_view_has_a_classes_new_name_at_once(sitting):
    sitting.with_labels(num_slips=1)
    tab, other = sitting.tab("suspects"), sitting.tab("suspects")
    other.has("#stage", "model: red")
    tab.has("#stage", "model: red")
    with sitting.network.held():
        tab.rename("red", MARKUP)
        tab.press("Enter")
        tab.has("#stage", f"model: {MARKUP}")
    tab.saved()
    other.has("#stage", f"model: {MARKUP}")
    tab.press("w")
    tab.has("#why p", f"speaks for {MARKUP}")
    expect(tab.at("#why figure").last).to_have_text(MARKUP)
    tab.press("Escape")
    count = [*sitting.server.labels().values()].count(MARKUP)
    tab.rename(MARKUP, "Blue")
    tab.has("#hint", f"moves {count} labels to “blue”")
    tab.press("Enter")
    tab.has("#stage", "The model disputes no label")
    tab.press("u")
    tab.has("#stage", f"model: {MARKUP}")


def test_a_typed_name_is_completed_unless_a_new_class_is_chosen(sitting):
    sitting.server.act("rename", old=None, new="RiverLake")
    tab, expected = sitting.tab(), {}
    for text in "River", "riverlake":
        expected[tab.shown()] = "RiverLake"
        tab.typed("/", text)
    expected[tab.shown()] = "River"
    tab.press("/", *"River", "ArrowDown", "Enter")
    tab.saved()
    assert sitting.server.labels() == expected


def test_enter_says_that_an_unfamiliar_image_is_of_no_class(sitting):
    odd = sitting.server.models.ids[-2:]
    sitting.with_labels(unfamiliar=odd)
    tab = sitting.tab("unfamiliar")
    assert tab.names() == odd
    tab.has("#main", "None of these")
    tab.enter()
    tab.saved()
    table = sitting.server.downloaded()
    assert [table[name]["source"] for name in odd] == ["no_class", "model"]
    assert not sitting.changes()


def test_a_suspect_label_that_is_kept_does_not_return(sitting):
    slips = sitting.with_labels(num_slips=2)
    tab = sitting.tab("suspects")
    kept = tab.shown()
    tab.enter()
    tab.saved()
    sitting.stop()
    sitting.start()
    sitting.server.fit()
    assert {*sitting.tab("suspects").names()} == {*slips} - {kept} and not sitting.changes()


@pytest.mark.parametrize("count", [14, 40])
def test_every_classes_key_is_on_the_screen(sitting, count):
    sitting.server.store.start({}, [f"class {at}" for at in range(3, count)])
    tab = sitting.tab()
    keys = tab.at("#classes .class kbd")
    assert len({*keys.all_text_contents()} - {"/"}) == count
    for key in keys.first, keys.last:
        expect(key).to_be_in_viewport(ratio=1)
    name = tab.label(keys.last.text_content().replace("⇧", "Shift+"))
    tab.saved()
    assert sitting.server.labels() == {name: f"class {count - 1}"}


def test_a_grid_that_is_labelled_by_hand_gives_way_to_the_next(sitting):
    sitting.with_labels()
    tab = sitting.tab("grid")
    names = tab.names()
    tab.press(*(str(COLOURS.index(colour_of(name)) + 1) for name in names))
    tab.saved()
    assert sitting.changes() == {name: colour_of(name) for name in names}
    assert len({*tab.names()} - {*names}) == 18


def test_a_stopped_or_restarted_server_claims_nothing_new_and_shows_the_last_fit(sitting):
    sitting.with_labels(num_slips=1)
    tab = sitting.tab()
    tab.has("#wrong", "If you stop now")
    figures = tab.at("#wrong b").text_content()
    tab.loaded()
    sitting.stop()
    tab.press("1")
    tab.has("#problems", "The server does not answer")
    expect(tab.at("#saved")).to_have_text("No connection.")
    tab.open("Suspect labels")
    tab.has("#stage", "not known while the server does not answer")
    tab.has("#wrong b", figures)
    sitting.start()
    tab = sitting.tab("suspects")
    tab.has("#stage", "not known until the model has been fitted")
    tab.has("#wrong", re.compile(f"last fit.*{figures}"))


def test_the_view_is_in_the_address_and_only_views_with_images_are_offered(sitting):
    tab = sitting.tab()
    expect(tab.at("#views button")).to_have_text(["Label", "Spot check"])
    sitting.with_labels()
    tab.open("Labelled")
    tab.press("]")
    names = tab.names()
    tab.page.reload()
    assert tab.names() == names and {*map(colour_of, names)} == {"green"}
    tab.open("Grid")
    tab.page.go_back()
    expect(tab.at("#views [aria-current=true]")).to_have_text("Labelled")
    assert tab.names() == names


def test_back_leaves_the_printed_address(sitting):
    sitting.tabs.append(tab := Tab(sitting.context, sitting.network.address))
    assert tab.page.url.endswith("#view=next")
    tab.page.go_back()
    assert tab.page.url == "about:blank"


def test_an_image_that_failed_to_load_takes_no_label_and_is_fetched_again(sitting):
    sitting.context.route("**/image/**", lambda route: route.abort())
    tab = sitting.tab()
    name = tab.label("1")
    tab.has("body", "The image had not appeared")
    sitting.context.unroute("**/image/**")
    expect(tab.at("#stage img")).not_to_have_js_property("naturalWidth", 0)
    assert tab.label("2") == name
    tab.saved()
    assert sitting.server.labels() == {name: "green"}


def test_a_recent_decision_is_mended_and_the_page_goes_on_where_it_was(sitting):
    tab = sitting.tab()
    first, second = tab.label("1"), tab.label("1")
    third = tab.shown()
    tab.at("#recent button").last.click()
    assert tab.label("2") == first and tab.shown() == third
    tab.press("Backspace", "Backspace")
    assert tab.label("3") == second
    tab.saved()
    assert sitting.server.labels() == {first: "green", second: "blue"}


def test_the_advice_leads_to_the_aim_that_is_typed(sitting):
    sitting.with_labels(num_slips=2)
    tab = sitting.tab()
    tab.at("#target").fill(str(int(sitting.server.sync()["outlook"]["wrong"]["high"]) - 1))
    tab.press("Enter")
    tab.has("#advice", re.compile(r"Check these \d+ more, and about \d+ wrong"))
    tab.at("#advice button").click()
    assert len(tab.names()) == sitting.server.sync()["advice"]["count"]
    tab.enter()
    tab.has("#advice", "You can stop")


# Notes what the document showed at each key or click, under the id of any action that follows.
WITNESS = """
window.witnessed = {};
let last;
const texts = (selector) => [...document.querySelectorAll(selector)].map((x) => x.textContent);
function look(event) {
  const classes = [...document.querySelectorAll("#classes .class")];
  const clicked = event.type === "click" && event.target.closest("button");
  const key = clicked ? clicked.querySelector("kbd")?.textContent : event.key;
  const open = [...document.querySelectorAll("#stage figure:has(.guess):not(:has(.label))")];
  last = {
    key,
    name: texts("#stage .current .file")[0],
    ofKey: classes.find((x) => x.firstChild.textContent === key)?.title,
    guesses: open.map((x) => [x.title, x.querySelector(".guess span").textContent.slice(0, -1)]),
  };
}
for (const type of ["keydown", "click"]) addEventListener(type, look, true);
const newId = crypto.randomUUID.bind(crypto);
crypto.randomUUID = () => {
  const id = newId();
  witnessed[id] = last;
  return id;
};
"""


def play(tab, chance):
    """One random key, click or undo."""
    move = chance.choices(["class", "undo", "key", "view", "click"], [8, 3, 6, 1, 4])[0]
    if move == "click":
        parts = "#stage.grid figure", "#recent button", "#classes .class", "#main"
        boxes = tab.at(chance.choice(parts)).evaluate_all(
            "(all) => all.map((one) => one.getBoundingClientRect().toJSON())"
        )
        if boxes:
            box = chance.choice(boxes)
            tab.page.mouse.click(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)
        return
    keys = {
        "class": ["1", "2", "3"],
        "undo": ["u"],
        "key": ["Enter", "Enter", "s", "-", "Space", "ArrowRight", "ArrowDown", "Backspace"],
        "view": ["v", "Shift+V"],
    }
    tab.press(chance.choice(keys[move]))


def test_random_play_in_two_tabs_saves_what_was_on_the_screen(sitting):
    sitting.with_labels()
    chance, luck, arrivals, losses = random.Random(0), random.Random(1), {}, []

    def passing(request, answer):
        fate, delay = luck.random(), luck.uniform(0, 0.4)
        if fate < 0.05:
            return None
        asked = request.get_json()
        request.environ["wsgi.input"] = io.BytesIO(request.get_data())
        with sitting.server.store.lock:
            response = answer()
            for action in asked["actions"]:
                is_refused = action["id"] in response.json["refusals"]
                arrivals.setdefault(action["id"], (action, is_refused))
        time.sleep(delay)
        if fate < 0.15:
            return losses.extend(asked["actions"])
        return response

    sitting.context.add_init_script(WITNESS)
    tabs = sitting.tab(), sitting.tab()
    sitting.network.passing = passing
    for _ in range(300):
        play(chance.choice(tabs), chance)
        time.sleep(chance.choice([0, 0, 0, 0.02, 0.1, 0.5]))
    for tab in tabs:
        expect(tab.at("#saved")).to_have_text(re.compile("saved"))

    seen = [tab.page.evaluate("witnessed") for tab in tabs]
    table, replaced = dict(sitting.before), {}
    for name, (action, is_refused) in arrivals.items():
        tab, witnessed = next(x for x in zip(tabs, seen, strict=True) if name in x[1])
        screen = witnessed[name]
        assert tab.at(f'#problems [id="{name}"]').count() == is_refused
        if is_refused:
            continue
        if screen["key"] == "u":
            assert action["of"] in witnessed
            changes = replaced.pop(action["of"])
        elif screen["key"] == "Enter":
            changes = dict(screen["guesses"])
        else:
            label = {"s": SKIPPED, "-": NO_CLASS}.get(screen["key"], screen.get("ofKey"))
            changes = {screen["name"]: label}
        replaced[name] = {file: table.get(file) for file in changes}
        table |= changes
    marks = {file: label for file, label in table.items() if label is not None}
    assert {file: mark.label for file, mark in sitting.server.store.marks.items()} == marks
    assert sitting.server.labels() == {x: label for x, label in marks.items() if label in COLOURS}
    begun = {name for witnessed in seen for name, screen in witnessed.items() if screen}
    num_refused = sum(is_refused for _, is_refused in arrivals.values())
    assert begun == arrivals.keys() and len(begun) > 50 and num_refused and losses


def test_a_folder_is_labelled_from_nothing_across_a_kill(browser, tmp_path, settings):
    photos, given = write_photos(tmp_path / "photos"), {}
    arguments = f"--data={photos}", f"--workdir={tmp_path}/run", *flags_of(settings)
    with contextlib.closing(browser.new_context(viewport=VIEWPORT)) as context:
        with served(*arguments) as (server, address):
            first = tab = Tab(context, address)
            tab.has("#views", "Unreadable (2)")
            tab.page.reload()
            for _ in range(10):
                classes, colour = [*dict.fromkeys(given.values())], colour_of(name := tab.shown())
                if colour in classes:
                    tab.press(str(classes.index(colour) + 1))
                else:
                    tab.typed("/", colour)
                given[name] = colour
            skipped = tab.label("s")
            tab.typed("r", MARKUP)
            expect(tab.at("#classes span").first).to_have_text(MARKUP)
            tab.label("1")
            tab.saved()
            server.kill()

        with served(*arguments) as (server, address):
            tab = Tab(context, address)
            tab.press("u")
            tab.has("#counts", "10 of 24 labelled")
            tab.open("Grid")
            tab.has("#actions", "Why")
            with tab.page.expect_download() as download:
                tab.at("#download").click()
            table = {row["file"]: row for row in rows_of(download.value.path().read_text())}
            tab.open("Grid")
            assert len(tab.names()) == 13
            tab.press("w")
            expect(tab.at("#why figure").first).to_be_visible()
            tab.press("Escape")
            tab.enter()
            tab.has("#advice", "Every image has your own decision")
            server.send_signal(signal.SIGINT)
            assert server.wait(300) == 0

    renamed = {next(iter(given.values())): MARKUP}
    by_person = {name: row["label"] for name, row in table.items() if row["source"] == "person"}
    assert by_person == {name: renamed.get(colour, colour) for name, colour in given.items()}
    assert table[skipped]["source"] == "skipped" and not first.faults + tab.faults
    guessed = [(colour_of(name), x["label"]) for name, x in table.items() if x["source"] == "model"]
    assert len(guessed) == 13 and all(renamed.get(x, x) == guess for x, guess in guessed)
    assert sum(predictor.load(tmp_path / "run").record.data.class_counts) == 23
