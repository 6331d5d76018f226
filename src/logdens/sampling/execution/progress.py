"""A progress bar that by default appears only for long runs."""

import math
import time
from typing import TYPE_CHECKING, Self

if TYPE_CHECKING:
    from tqdm import tqdm

_DEFAULT_DELAY_SECONDS = 1.5


class ProgressBar:
    """A context manager that counts in `unit`. `show` is True for always, False for never, and None for long runs."""

    def __init__(self, show: bool | None, unit: str) -> None:
        self._unit, self._delay = unit, _DEFAULT_DELAY_SECONDS if show is None else 0.0 if show else math.inf
        self._bar: tqdm | None = None
        self.restart_delay()

    def restart_delay(self) -> None:
        """Count the delay from now, so that compilation time does not trigger the bar."""
        self._display_time = time.perf_counter() + self._delay

    def report_progress(self, label: str, completed: int, total: int) -> None:
        """Show that `completed` of `total` units are done. `total` may change between calls."""
        if self._bar is None:
            if time.perf_counter() < self._display_time:
                return
            from tqdm.auto import tqdm

            self._bar = tqdm(desc=label, initial=completed, total=total, unit=self._unit)
        self._bar.total = total
        self._bar.set_description_str(label, refresh=False)
        self._bar.update(completed - self._bar.n)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._bar is not None:
            self._bar.close()
