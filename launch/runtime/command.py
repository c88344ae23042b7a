"""What all commands share: flags, help, and how they end."""

import difflib
import signal
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import NoReturn

import jax
from absl import flags, logging

from launch.runtime import devices
from launch.runtime.console import LESS_MEMORY, UserError

HELP = frozenset({"-h", "-help", "--help", "--helpfull"})


def suggestion(word: str, known: Iterable[str]) -> str:
    """' Did you mean X?' for the nearest known word, or nothing. A dotted prefix is ignored."""
    by_stem = {name.rpartition(".")[2]: name for name in known}
    matches = difflib.get_close_matches(word.rpartition(".")[2], by_stem, n=1)
    return f" Did you mean {by_stem[matches[0]]}?" if matches else ""


def parse(values: flags.FlagValues, arguments: Sequence[str], usage: str) -> None:
    """Fill `values` from the command line, or print help and exit."""
    if HELP & set(arguments):
        print(usage.strip(), "\n\nFlags:")
        for name in values:
            flag = values[name]
            default = "" if flag.default is None else f"={flag.default_as_str}".replace("'", "")
            print(f"  --{name}{default}\n      {flag.help}")
        raise SystemExit(0)
    try:
        leftover = values(["", *arguments])[1:]
    except flags.UnrecognizedFlagError as error:
        hint = suggestion(error.flagname, values).replace("mean ", "mean --")
        known = "this config's fields" if error.flagname.startswith("config.") else "the flags"
        raise UserError(f"Unknown flag --{error.flagname}.{hint} --help lists {known}.") from None
    except flags.Error as error:
        raise UserError(str(error)) from None
    if leftover:
        raise UserError(f"Unexpected argument {leftover[0]!r}. Write settings as --NAME=VALUE.")


def _report_unraisable(fault: "sys.UnraisableHookArgs") -> None:
    # When one of Orbax's reads or writes fails, the rest finish after their loop has closed.
    if str(fault.exc_value) != "Event loop is closed":
        sys.__unraisablehook__(fault)


def run(
    main: Callable[[Sequence[str]], None], *, every_device: bool = False, preallocate: bool = False
) -> NoReturn:
    """Run a command, turning a user's mistake into a short message and a non-zero status.

    By default it has one device, and takes memory there as it needs it.

    Args:
        every_device: Give it all the devices.
        preallocate: That, and let JAX take most of each GPU's memory at once, which keeps a long
            training run from fragmenting it.
    """
    # Orbax logs dozens of lines for each save, and a traceback for each error that it raises.
    logging.set_verbosity(logging.FATAL)
    sys.unraisablehook = _report_unraisable
    try:
        if not preallocate:
            devices.allocate_on_demand()
        if not (preallocate or every_device):
            devices.use_only_the_first()
        devices.set_up()
        main(sys.argv[1:])
    except (UserError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        raise SystemExit(1) from None
    except (MemoryError, jax.errors.JaxRuntimeError) as error:
        if not isinstance(error, MemoryError) and "RESOURCE_EXHAUSTED" not in str(error):
            raise
        cause = str(error).partition("\n")[0]
        print(f"Error: out of memory ({cause}). {LESS_MEMORY}", file=sys.stderr)
        raise SystemExit(1) from None
    except KeyboardInterrupt:
        raise SystemExit(128 + signal.SIGINT) from None
    raise SystemExit(0)
