"""The `nnrepro` command: one file a subcommand. Each imports its heavy parts only when it runs."""

import io
import signal
import sys
from typing import NoReturn

import typer

from nnrepro.cli import add, bisect, bundle, check, compilers, diff, hunt, reduce, report, run
from nnrepro.errors import InputError, NothingToReduce
from nnrepro.text import one_line

app = typer.Typer(
    help="A regression corpus and a reducer for bugs in machine-learning compilers.",
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command()(compilers.compilers)
app.command()(check.check)
app.command()(reduce.reduce)
app.command()(add.add)
app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True})(run.run)
app.command()(report.report)
app.command()(diff.diff)
app.command()(bundle.bundle)
app.command()(bisect.bisect)
app.command()(hunt.hunt)

INTERRUPTED = 130


def _refuse(message: object) -> NoReturn:
    print(f"nnrepro: {one_line(message, 1000)}", file=sys.stderr)
    sys.exit(2)


def main() -> NoReturn:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a name that the locale cannot spell
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is signal.SIG_DFL:  # nohup's choice stands
            signal.signal(number, signal.default_int_handler)
    try:
        sys.exit(app(sys.argv[1:] or ["--help"], prog_name="nnrepro", standalone_mode=False))
    except NothingToReduce as error:
        print(one_line(error, 1000))
        sys.exit(1)
    except InputError as error:
        _refuse(error)
    except OSError as error:
        _refuse(f"{error.strerror or error}" + (f": {error.filename}" if error.filename else ""))
    except (KeyboardInterrupt, typer.Abort):
        sys.exit(INTERRUPTED)
    except Exception as error:
        if not hasattr(error, "format_message"):  # typer does not export its class of usage errors
            raise
        _refuse(f"{error.format_message()} See --help.")
