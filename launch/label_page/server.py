"""The page's routes. All lie below a secret path, and an image is asked for by its row alone."""

import io
import re
import secrets
import threading
import time
from typing import Any

import flask
from flask import request

from launch.data.table_writing import write_table
from launch.label_page import views
from launch.label_page.models import Models
from launch.label_page.store import Mark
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
    page, store, writing = flask.Blueprint("page", __name__), models.store, threading.Lock()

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

    def file_of(row: Any) -> str:
        if type(row) is not int or not 0 <= row < len(models.files) or row in models.pool.faults:
            raise UserError("That image cannot be read.")
        return models.files[row]

    @page.get("/")
    def index() -> Any:
        return app.send_static_file("index.html")

    @page.get("/state")
    def state() -> Any:
        return views.state(models)

    @page.get("/view/<name>")
    def view(name: str) -> Any:
        return views.view(models, name, request.args.get("class"))

    @page.get("/image/<any(tile, large, zoomed):size>/<int:row>")
    def image(size: str, row: int) -> Any:
        file_of(row)
        picture, content = as_image(models.pool.picture(row, _SIDES[size])), io.BytesIO()
        kind = "png" if max(picture.size) < _SIDES["tile"] else "jpeg"
        picture.save(content, kind, quality=92)
        cached = {"Cache-Control": "private, max-age=86400"}
        return flask.Response(content.getvalue(), headers=cached, mimetype=f"image/{kind}")

    @page.get("/why/<int:row>")
    def why(row: int) -> Any:
        file_of(row)
        return views.why(models, row)

    @page.get("/download")
    def download() -> Any:
        marks, deadline = store.marks, time.monotonic() + _GUESS_SECONDS
        while models.guesses.marks is not marks is store.marks and time.monotonic() < deadline:
            time.sleep(0.05)
        write_table(content := io.BytesIO(), views.table(models))
        content.seek(0)
        return flask.send_file(content, "text/csv", True, "all_labels.csv")

    @page.post("/mark")
    def mark() -> Any:
        given = request.get_json()
        if given["how"] not in ("random", "chosen", "grid"):
            flask.abort(400)
        marks = {file_of(row): Mark(str(label), given["how"]) for row, label in given["labels"]}
        with writing:
            models.showing = int(given.get("showing", -1))
            store.mark(views.draws(models)[0] | marks if given["how"] == "random" else marks)
        return views.state(models)

    @page.post("/rename")
    def rename() -> Any:
        with writing:
            store.rename(request.get_json().get("old"), str(request.get_json()["new"]))
        return views.state(models)

    @page.post("/undo")
    def undo() -> Any:
        with writing:
            undone = store.undo()
        rows = [row for row, file in enumerate(models.files) if file in undone]
        rows = [row for row in rows if models.files[row] not in store.marks]
        is_random = bool(rows) and undone[models.files[rows[0]]].how == "random"
        return views.state(models) | {"again": views.tiles(models, rows[:1], is_random)}

    app.register_blueprint(page, url_prefix=f"/{token}")
    return app
