"""A sitting with `launch.label`, by keyboard, in Chromium."""

import contextlib
import os
import re
import shutil
import signal
import subprocess
import sys

import pytest

from launch import predictor
from tests.pretrained.test_labelling import flags_of, rows_of, write_photos

pytestmark = pytest.mark.slow
OFFLINE = "--disable-background-networking --disable-component-update --disable-sync --disable-quic"
MARKUP = "<img src=x>"


@contextlib.contextmanager
def chromium_page():
    from playwright.sync_api import expect, sync_playwright

    path = shutil.which(os.environ.get("CHROMIUM", "chromium"))
    assert path, "Install Chromium, or name it in CHROMIUM."
    expect.set_options(timeout=120_000)
    with sync_playwright() as playwright:
        arguments = [*OFFLINE.split(), "--disable-gpu", "--no-first-run"]
        browser = playwright.chromium.launch(executable_path=path, args=arguments)
        yield browser.new_context(viewport={"width": 1280, "height": 720}).new_page()


@contextlib.contextmanager
def served(*arguments):
    command = sys.executable, "-m", "launch.label", "--port=0", *arguments
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            yield server, re.search(r"http://\S+", server.stdout.readline())[0]
        finally:
            server.kill()


def test_a_folder_is_labelled_from_nothing_across_a_kill(tmp_path, settings):
    from playwright.sync_api import expect

    photos, given, faults = write_photos(tmp_path / "photos"), {}, []
    arguments = f"--data={photos}", f"--workdir={tmp_path}/run", *flags_of(settings)

    def shown():
        return page.locator("figure .file").inner_text()

    def typed(key, text):
        page.keyboard.press(key)
        page.locator("#naming input").fill(text)
        page.keyboard.press("Enter")

    def saved(count):
        expect(page.locator("#counts")).to_contain_text(re.compile(f"^{count} labelled"))
        expect(page.locator("#saved")).to_have_text("All saved.")

    with chromium_page() as page:
        page.on("pageerror", faults.append)
        with served(*arguments) as (server, address):
            page.goto(address)
            expect(page.locator("#views")).to_contain_text("Unreadable (2)")
            page.reload()
            for count in range(1, 11):
                classes, colour = [*dict.fromkeys(given.values())], (name := shown()).split()[0]
                if colour in classes:
                    page.keyboard.press(str(classes.index(colour) + 1))
                else:
                    typed("/", colour)
                given[name] = colour
                saved(count)
            mistaken = shown()
            page.keyboard.press("1")
            saved(11)
            page.keyboard.press("u")
            saved(10)
            expect(page.locator("figure .file")).to_have_text(mistaken)
            page.keyboard.press("s")
            typed("r", MARKUP)
            expect(page.locator("#classes span").first).to_have_text(MARKUP)
            saved(10)
            second = page.context.new_page()
            second.goto(address)
            expect(second.locator("#counts")).to_contain_text("1 skipped, 13 left")
            second.close()
            server.kill()
            server.wait()
            page.keyboard.press("2")
            expect(page.locator("#problem")).to_contain_text("Not saved")

        with served(*arguments) as (server, address):
            page.goto(address)
            saved(10)
            expect(page.locator("#error")).to_contain_text("95% interval")
            with page.expect_download() as download:
                page.locator("#download").press("Enter")
            table = {row["file"]: row for row in rows_of(download.value.path().read_text())}
            page.locator("#download").blur()
            page.keyboard.press("v")
            expect(page.locator("figure")).to_have_count(13)
            expect(page.locator("#actions")).to_contain_text("Why")
            page.keyboard.press("w")
            expect(page.locator("#why figure").first).to_be_visible()
            page.keyboard.press("Escape")
            page.keyboard.press("Enter")
            saved(23)
            server.send_signal(signal.SIGINT)
            assert server.wait(300) == 0

    renamed = {next(iter(given.values())): MARKUP}
    by_person = {name: row["label"] for name, row in table.items() if row["source"] == "person"}
    assert by_person == {name: renamed.get(colour, colour) for name, colour in given.items()}
    assert table[mistaken]["source"] == "skipped" and not faults
    guessed = [(name.split()[0], x["label"]) for name, x in table.items() if x["source"] == "model"]
    assert len(guessed) == 13 and all(renamed.get(x, x) == guess for x, guess in guessed)
    assert sum(predictor.load(tmp_path / "run").record.data.class_counts) == 23
