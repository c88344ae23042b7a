"""Label a folder of images on a local page, beside a model that learns from each label.

    python -m launch.label --data=photos/ --workdir=DIR [--classes=a,b] [--config.FIELD=VALUE ...]

Open the address that it prints. Labels go to DIR/labels.csv at once, and the same command resumes.
Ctrl-C fits the model to the last labels, and DIR is then a pretrained_tick run like any other.
"""

import contextlib
import importlib.util
import logging
import secrets
import signal
import sys
from collections.abc import Sequence

from absl import flags

from launch.configs import choice
from launch.data import extras
from launch.inference import pool, results, uncertainty
from launch.label_page import opening
from launch.label_page.models import Models
from launch.runtime import command, console
from launch.runtime.console import UserError
from launch.workdir import folder


def _serve(models: Models, port: int) -> None:
    from werkzeug.serving import make_server

    from launch.label_page.server import make_app

    token = secrets.token_urlsafe(16)
    logging.getLogger("werkzeug").setLevel(logging.WARNING)
    server = make_server("127.0.0.1", port, make_app(models, token), threaded=True)
    console.mute()  # Every refit would repeat its notices.
    models.start()
    for number in signal.SIGINT, signal.SIGTERM:  # A shell's background job ignores the first.
        signal.signal(number, signal.default_int_handler)
    print(f"Open http://127.0.0.1:{server.port}/{token}/ and stop with Ctrl-C.", flush=True)
    server.serve_forever()
    print("The labels are saved. Finishing the model; Ctrl-C again leaves that to launch.train.")
    models.close()
    if models.problem:
        raise UserError(models.problem)
    if models.result:
        print(results.summary(models.result), file=sys.stderr)


def main(arguments: Sequence[str]) -> None:
    values = flags.FlagValues()
    workdir = folder.define_flags(values)
    source = flags.DEFINE_string(
        "data", None, "The images to label, as a folder or a table.", values, required=True
    )
    classes = flags.DEFINE_list("classes", [], "The classes to start with, between commas.", values)
    existing = flags.DEFINE_bool("existing_labels", True, pool.EXISTING_LABELS_HELP, values)
    port = flags.DEFINE_integer(
        "port", 8765, "The page's port. 0 takes any that is free.", 0, 65535, values
    )
    max_error = flags.DEFINE_float(
        "max_error",
        0.05,
        "The error allowed among the guesses that the download marks as accepted. The page's aim "
        "also starts at this fraction of the images.",
        flag_values=values,
    )
    choice.define_flags(choice.choose("pretrained_tick").config, values)
    command.parse(values, arguments, __doc__)
    uncertainty.require_fraction("max_error", max_error.value)
    if not importlib.util.find_spec("flask"):
        raise UserError(f"The page cannot start. {extras.how_to_install('label', 'Serving')}")

    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(workdir().locked_for_labelling())
        except UserError:
            raise UserError(f"Another launch.label is serving {workdir().path}.") from None
        settings = choice.overrides(values), classes.value, existing.value, max_error.value
        _serve(opening.opened(source.value, workdir(), *settings), port.value)


if __name__ == "__main__":
    command.run(main)
