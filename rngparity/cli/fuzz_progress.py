"""What `rngparity fuzz` shows while a campaign runs."""

import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import rich.console
import rich.progress

from rngparity.core.wording import count
from rngparity.fuzzing.results import Results

_SECONDS_BETWEEN_LINES = 60


@contextmanager
def showing_progress(examples: int | None, seconds: float | None) -> Iterator[Callable[[Results], None]]:
    """A bar on a terminal, and a line a minute in a log. Each fault is announced once it is written up."""
    console = rich.console.Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
    columns = (
        rich.progress.BarColumn(20),
        rich.progress.TimeElapsedColumn(),
        rich.progress.TextColumn("{task.description}", markup=False),
    )
    bar = rich.progress.Progress(*columns, console=console, transient=True, disable=not console.is_terminal)
    task, announced, last_line = bar.add_task("starting", total=1), set(), time.monotonic()

    def show(results: Results) -> None:
        nonlocal last_line
        for fault in results.faults:
            if fault.script_fails is not None and fault.name not in announced:
                announced.add(fault.name)
                console.print(f"{fault.standing}: {fault.title}: {fault.name}.py")
        text = f"{count(results.programs, 'program')}, {count(len(results.faults), 'fault')}"
        done = max(
            results.programs / examples if examples else 0, results.seconds / seconds if seconds else 0
        )
        bar.update(task, completed=done, description=text)
        if not console.is_terminal and time.monotonic() - last_line > _SECONDS_BETWEEN_LINES:
            console.print(f"{results.seconds:,.0f} s: {text}")
            last_line = time.monotonic()

    with bar:
        yield show


@contextmanager
def interrupted_by_termination() -> Iterator[None]:
    """So that a CI job's time limit ends a campaign as Ctrl-C does."""
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)
