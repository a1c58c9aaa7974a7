"""What `rngparity fuzz` shows while a campaign runs."""

import math
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rngparity.core.wording import count
from rngparity.fuzzing.results import Results
from rngparity.report.progress import terminal_bar

_SECONDS_BETWEEN_LINES = 60


@contextmanager
def showing_progress(examples: int | None, seconds: float | None) -> Iterator[Callable[[Results], None]]:
    """A bar on a terminal, and a line a minute in a log. Each fault is announced once it is written up."""
    bar = terminal_bar()
    task, announced, last_line = bar.add_task("starting", total=1), set(), time.monotonic()

    def show(results: Results) -> None:
        nonlocal last_line
        for fault in results.faults:
            if fault.script_fails is not None and fault.name not in announced:
                announced.add(fault.name)
                bar.console.print(f"{fault.standing}: {fault.title}: {fault.name}.py")
        text = f"{count(results.programs, 'program')}, {count(len(results.faults), 'fault')}"
        shares = results.programs / (examples or math.inf), results.seconds / (seconds or math.inf)
        bar.update(task, completed=max(shares), description=text)
        if not bar.console.is_terminal and time.monotonic() - last_line > _SECONDS_BETWEEN_LINES:
            bar.console.print(f"{results.seconds:,.0f} s: {text}")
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
