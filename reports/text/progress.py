"""Shows how far a reduction is, on standard error."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator

from nnrepro.core.text import counted

QUIET_SECONDS = 30


@contextlib.contextmanager
def progress() -> Iterator[Callable[[int, int, str], None]]:
    """Yield a function that shows progress: live on a terminal, else when the model shrinks or after a long silence."""
    began = time.monotonic()
    last = (0, began)

    def line(ops: int, checks: int, step: str) -> str:
        return f"{counted(ops, 'op')}, {counted(checks, 'check')}: {step}" if ops else step

    def log(ops: int, checks: int, step: str) -> None:
        nonlocal last
        now = time.monotonic()
        if checks and (ops != last[0] or now - last[1] > QUIET_SECONDS):
            print(f"{now - began:6.1f} s  {line(ops, checks, step)}", file=sys.stderr, flush=True)
            last = ops, now

    if not sys.stderr.isatty():
        yield log
        return
    from rich.console import Console
    from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

    columns = SpinnerColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
    with Progress(*columns, console=Console(stderr=True), transient=True, refresh_per_second=4) as live:
        task = live.add_task("starting", total=None)
        yield lambda ops, checks, step: live.update(task, description=line(ops, checks, step))
