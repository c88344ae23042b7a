"""Chromium, a server whose replies can be held back or lost, and a person at one tab."""

import contextlib
import os
import re
import shutil
import subprocess
import sys
import threading

OFFLINE = "--disable-background-networking --disable-component-update --disable-sync --disable-quic"
VIEWPORT = {"width": 1280, "height": 720}


@contextlib.contextmanager
def chromium():
    from playwright.sync_api import expect, sync_playwright

    path = shutil.which(os.environ.get("CHROMIUM", "chromium"))
    assert path, "Install Chromium, or name it in CHROMIUM."
    expect.set_options(timeout=120_000)
    with sync_playwright() as playwright:
        arguments = [*OFFLINE.split(), "--disable-gpu", "--no-first-run"]
        yield playwright.chromium.launch(executable_path=path, args=arguments)


def expect(locator):
    from playwright.sync_api import expect

    return expect(locator)


@contextlib.contextmanager
def served(*arguments):
    """Run the command itself, and yield its process and its address."""
    command = sys.executable, "-m", "launch.label", "--port=0", *arguments
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            yield server, re.search(r"http://\S+", server.stdout.readline())[0]
        finally:
            server.kill()


class Network:
    """Serves an app on loopback. `passing` stands between the app and each request to sync."""

    def __init__(self, app):
        from werkzeug.serving import make_server

        self.app, self.is_open = app, threading.Event()
        self.is_open.set()
        self._server = make_server("127.0.0.1", 0, self, threaded=True)
        self.address = f"http://127.0.0.1:{self._server.port}/secret/"
        threading.Thread(target=self._server.serve_forever, args=[0.02], daemon=True).start()

    def __call__(self, environ, start_response):
        from werkzeug import Request, Response

        def answer():
            return Response.from_app(self.app, environ, buffered=True)

        is_sync = environ["PATH_INFO"].endswith("/sync")
        response = self.passing(Request(environ), answer) if is_sync else answer()
        return (response or Response(status=502))(environ, start_response)

    def passing(self, request, answer):
        self.is_open.wait()
        return answer()

    @contextlib.contextmanager
    def held(self):
        """Nothing more reaches the server meanwhile, which is worse than any delay."""
        self.is_open.clear()
        try:
            yield
        finally:
            self.is_open.set()

    def close(self):
        self.passing = lambda request, answer: None  # For connections that are kept alive.
        self.is_open.set()
        self._server.shutdown()
        self._server.server_close()


class Tab:
    def __init__(self, context, address):
        self.page, self.faults = context.new_page(), []
        self.page.on("pageerror", lambda fault: self.faults.append(fault))
        self.page.set_default_timeout(120_000)
        self.page.goto(address)
        expect(self.at("#counts")).to_contain_text("labelled")

    def at(self, selector):
        return self.page.locator(selector)

    def has(self, selector, text):
        expect(self.at(selector)).to_contain_text(text)

    def loaded(self):
        """Wait for the images on the screen, and for those that come next."""
        self.at("#stage figure, #stage li").first.wait_for()
        script = "() => Promise.allSettled([...document.images].map((image) => image.decode()))"
        self.page.evaluate(script)

    def names(self):
        self.loaded()
        return self.at("#stage .file").all_text_contents()

    def shown(self):
        self.loaded()
        return self.at("#stage .current .file").text_content()

    def press(self, *keys):
        for key in keys:
            self.page.keyboard.press(key)

    def label(self, key):
        """Press a key on the current image, and return its name."""
        name = self.shown()
        self.press(key)
        return name

    def typed(self, key, text):
        self.press(key)
        self.at("#naming input").fill(text)
        self.press("Enter")

    def rename(self, old, new):
        self.press("r")
        self.at("#naming select").select_option(old)
        self.at("#naming input").fill(new)

    def enter(self):
        """Press Enter, once the screen has been there for long enough."""
        expect(self.at("#main")).to_have_attribute("aria-disabled", "false")
        self.press("Enter")

    def open(self, title):
        self.at("#views").get_by_role("button", name=re.compile(rf"^{title}( \(|$)")).click()

    def saved(self):
        expect(self.at("#saved")).to_have_text("All saved.")
