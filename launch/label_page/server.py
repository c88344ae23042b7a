"""The page's routes. All lie below a secret path, and an image is asked for by its row alone."""

import io
import re
import secrets
import time
from typing import Any

import flask
from flask import request

from launch.data.table_writing import write_table
from launch.label_page import views
from launch.label_page.actions import Ledger, checked_row
from launch.label_page.models import Models
from launch.runtime.console import UserError
from launch.workdir.grids import as_image

_SIDES = {"tile": 256, "large": 900, "zoomed": 2400}
_LOOPBACK = re.compile(r"(localhost|127\.0\.0\.1|\[::1\])(:\d+)?")
_GUESS_SECONDS = 10
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


def make_app(models: Models, token: str) -> flask.Flask:
    app = flask.Flask(__name__, static_url_path=f"/{token}/static")
    page, ledger = flask.Blueprint("page", __name__), Ledger(models)

    @app.before_request
    def guard() -> Any:
        if not _LOOPBACK.fullmatch(request.host):  # Flask's TRUSTED_HOSTS cannot hold [::1].
            flask.abort(400)
        origin = request.headers.get("Origin")
        is_ours = origin == f"http://{request.host}" or (not origin and request.method == "GET")
        given = request.path.split("/")[1]
        if not (is_ours and secrets.compare_digest(given.encode(), token.encode())):
            return {"problem": "Open the address that launch.label printed last."}, 403
        return None

    @app.after_request
    def protect(response: flask.Response) -> flask.Response:
        response.headers.update(_HEADERS)
        return response

    @app.errorhandler(UserError)
    @app.errorhandler(OSError)
    def refuse(error: Exception) -> Any:
        return {"problem": str(error)}, 409

    @page.get("/")
    def index() -> Any:
        return app.send_static_file("index.html")

    @page.post("/sync")
    def sync() -> Any:
        """Apply a tab's actions in order, and answer with the state that they leave."""
        asked = request.get_json()
        with models.store.lock:
            refusals = ledger.apply(asked.get("actions", []), asked["tab"])
            models.showing, now = int(asked.get("showing", -1)), models.snapshot()
            history = (
                views.history(models, now, asked["tab"]) if asked.get("wantsHistory") else None
            )
        name = asked.get("view", "next")
        rows = [row for row in asked.get("rows", []) if row in range(len(models.files))]
        tiles = (
            views.view(models, now, name, asked.get("ofClass")) if asked.get("wantsTiles") else None
        )
        return views.state(models, now) | {
            "refusals": refusals,
            "images": views.tiles(models, now, rows, name),
            "tiles": tiles,
            "history": history,
        }

    @page.get("/image/<any(tile, large, zoomed):size>/<int:row>")
    def image(size: str, row: int) -> Any:
        checked_row(models, row)
        picture, content = as_image(models.pool.picture(row, _SIDES[size])), io.BytesIO()
        kind = "png" if max(picture.size) < _SIDES["tile"] else "jpeg"
        picture.save(content, kind, quality=92)
        cached = {"Cache-Control": "private, max-age=86400"}
        return flask.Response(content.getvalue(), headers=cached, mimetype=f"image/{kind}")

    @page.get("/why/<int:row>")
    def why(row: int) -> Any:
        return views.why(models, models.snapshot(), checked_row(models, row))

    @page.get("/download")
    def download() -> Any:
        # Without a full fit, the quick model has a moment to learn the last labels.
        now, deadline = models.snapshot(), time.monotonic() + _GUESS_SECONDS
        while not (now.full or now.quick.marks is now.marks) and time.monotonic() < deadline:
            time.sleep(0.05)
            now = models.snapshot()
        write_table(content := io.BytesIO(), views.table(models, now))
        content.seek(0)
        return flask.send_file(content, "text/csv", True, "all_labels.csv")

    app.register_blueprint(page, url_prefix=f"/{token}")
    return app
