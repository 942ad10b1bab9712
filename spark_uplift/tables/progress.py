"""One long piece of work: its progress bar, and whatever must be released when it ends."""

import sys
from collections.abc import Callable
from contextlib import ExitStack

_QUIET_SECONDS = 3


class Progress(ExitStack):
    """Leaving it, for any reason, releases every snapshot that was made within it."""

    def __init__(self, name: str, on_step: Callable[[str], None] | None = None) -> None:
        super().__init__()
        self._on_step, self._steps_begun, self._bar = on_step, 0, None
        if "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty()):
            from tqdm import tqdm  # Executors import this module too, and need not have it.

            layout = "{desc} {percentage:3.0f}%|{bar}| {elapsed}{postfix}"
            self._bar = self.enter_context(
                tqdm(total=4, desc=name, delay=_QUIET_SECONDS, leave=False, bar_format=layout)
            )

    def expect(self, n_steps: int) -> None:
        if self._bar is not None:
            self._bar.total = self._steps_begun + n_steps

    def report(self, step: str, done: int = 0, total: int = 1) -> None:
        """Begin a step, if `done` is 0, or say how far it has come."""
        self._steps_begun += done == 0
        if done == 0 and self._on_step:
            self._on_step(step)
        if self._bar is not None:
            self._bar.total = max(self._bar.total, self._steps_begun)
            self._bar.set_postfix_str(step, refresh=False)
            self._bar.update(self._steps_begun - 1 + done / total - self._bar.n)
