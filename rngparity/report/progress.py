"""A progress bar on a terminal, and nothing elsewhere."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import rich.console
import rich.progress

from rngparity.report.results import Outcome


@dataclass(frozen=True)
class Progress:
    """Told of each step of one executor's examination as it happens."""

    compiling: Callable[[object], None]
    finished: Callable[[str, Outcome], None]


def terminal_bar() -> rich.progress.Progress:
    """On standard error. It is drawn only on a terminal, and leaves nothing behind."""
    console = rich.console.Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
    text = rich.progress.TextColumn("{task.description}", markup=False)
    columns = rich.progress.BarColumn(20), rich.progress.TimeElapsedColumn(), text
    return rich.progress.Progress(*columns, console=console, transient=True, disable=not console.is_terminal)


@contextmanager
def progress_bar(steps: int) -> Iterator[Callable[[str], Progress]]:
    """Yields a function from an executor's name to its `Progress`."""
    bar = terminal_bar()
    task = bar.add_task("eager: recording the draws", total=steps)

    def progress_of(executor: str) -> Progress:
        bar.update(task, description=executor)
        return Progress(
            lambda variant: bar.update(task, description=f"{executor}: compiling {variant}"),
            lambda *_: bar.advance(task),
        )

    with bar:
        yield progress_of
