"""The one rule for writing an output: a file, a folder, a model, a catalog table or a database table.

1. Only what is recognisably ours is replaced, and only where its store can do that safely. `Output.check`
   refuses all else, and a command calls it before the work starts.
2. The old output stays until the new one is whole: `replace` writes a draft, and then swaps names.
3. Several outputs change together. A kill may leave some of them missing, but never new beside old.
4. Whether an output is also an input is decided on resolved locations: see `places`.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from typing import Any, Protocol

from spark_uplift.errors import InputError

ADD_OVERWRITE = "To replace it, use write().overwrite().save(path)."


class Store(Protocol):
    """Things with names: the paths of a file system, or the tables of a catalog."""

    def exists(self, name: str) -> bool: ...

    def rename(self, name: str, to: str) -> None:
        """`to` is free. Some stores copy, and so may fail with a part under each name."""

    def delete(self, name: str) -> None:
        """It need not exist."""


class Output(ABC):
    """One place to write. `replace` calls the methods in the order in which they stand."""

    name: str  # As the user spelled it.
    can_step_aside = False
    keeps_text = False  # Whether it is CSV, to which a column that was CSV is copied as it was written.
    is_one_file = False
    n_rows = 0  # Of a table, once it is written.

    @abstractmethod
    def exists(self) -> bool: ...

    def obstacle(self) -> str | None:
        """Why what exists must not be replaced, and the mend, as words that follow its name."""
        return None

    def check(self, overwrite: bool) -> None:
        if self.exists():
            if obstacle := self.obstacle():
                raise InputError(f"{self.name} {obstacle}")
            if not overwrite:
                raise InputError(f"{self.name} already exists. {ADD_OVERWRITE}")

    @abstractmethod
    def stage(self, content: Any) -> None:
        """Write the draft, and leave the old output as it is."""

    def locked(self) -> AbstractContextManager[Any]:
        """Keeps other writers from swapping meanwhile, where the store has locks."""
        return nullcontext()

    def step_aside(self) -> None:
        """Take the old output from its place, but keep it."""
        raise NotImplementedError

    @abstractmethod
    def commit(self) -> None:
        """Put the draft in the output's place."""

    @abstractmethod
    def withdraw(self) -> None:
        """Undo whatever part of `commit` happened, or raise."""

    def put_back(self) -> None:  # noqa: B027
        """Undo whatever part of `step_aside` happened."""

    def kept(self) -> str | None:
        """Where the old output is, if it has stepped aside."""
        return None

    def clean(self) -> None:  # noqa: B027
        """Delete the draft and the old output."""


class Swapped(Output):
    """In a store that can rename. `place` is the output's own name there, and `new` and `old` are free ones."""

    can_step_aside = True

    def __init__(self, name: str, store: Store, place: str, new: str, old: str) -> None:
        self.name, self.store, self.place, self.new, self.old = name, store, place, new, old
        self._committing = False

    def exists(self) -> bool:
        return self.store.exists(self.place)

    def step_aside(self) -> None:
        self.store.rename(self.place, self.old)

    def commit(self) -> None:
        if self.exists():
            self.step_aside()
        self._committing = True
        try:
            self.store.rename(self.new, self.place)
        except FileExistsError:  # Another writer's whole output came first, and is not ours to withdraw.
            self._committing = False
            self.store.delete(self.old)
            raise

    def withdraw(self) -> None:
        if self._committing:
            self.store.delete(self.place)

    def put_back(self) -> None:
        if self.kept():
            self.store.rename(self.old, self.place)

    def kept(self) -> str | None:
        return self.old if self.store.exists(self.old) else None

    def clean(self) -> None:
        self.store.delete(self.new)
        self.store.delete(self.old)


class Committed(Output):
    """In a store whose own commit is atomic, and final."""

    _may_be_committed = False

    @abstractmethod
    def transact(self) -> None:
        """Commit whole, or raise and change nothing."""

    def commit(self) -> None:
        self._may_be_committed = True  # After an interrupt, nobody knows.
        try:
            self.transact()
        except Exception:
            self._may_be_committed = False
            raise

    def withdraw(self) -> None:
        if self._may_be_committed:
            raise OSError(f"{self.name} may already be replaced")


def check_together(outputs: list[Output], overwrite: bool) -> None:
    for output in outputs:
        with output.locked():
            output.check(overwrite)
    if len(fixed := [output.name for output in outputs if not output.can_step_aside and output.exists()]) > 1:
        raise InputError(f"{' and '.join(fixed)} cannot be replaced together safely. Drop one of them first.")


def replace(contents: Mapping[Output, Any], overwrite: bool) -> None:
    """Write every output, or leave them all as they were."""
    # The first commit is the only one that may find its old output still in place, so that is the place for
    # one that cannot be undone.
    outputs = sorted(contents, key=lambda o: (isinstance(o, Swapped), not o.exists(), o.can_step_aside))
    check_together(outputs, overwrite)
    with ExitStack() as drafts:
        for output in outputs:
            drafts.callback(_clean, output)
            output.stage(contents[output])
        with outputs[0].locked():
            for output in outputs:  # The work may have taken hours.
                output.check(overwrite)
            try:
                if len(outputs) > 1:
                    for output in outputs if isinstance(outputs[0], Swapped) else outputs[1:]:
                        if output.exists():
                            output.step_aside()
                for output in outputs:
                    output.commit()
            except BaseException as error:
                _undo(outputs, drafts, error)
                raise


def _undo(outputs: list[Output], drafts: ExitStack, error: BaseException) -> None:
    cleaning = drafts.pop_all()  # Until the old outputs are back, the drafts hold their only copies.
    try:
        for output in outputs:
            output.withdraw()
        for output in outputs:
            output.put_back()
    except Exception:
        if kept := [f"the old {one.name} is kept as {one.kept()}" for one in outputs if one.kept()]:
            raise OSError(f"The swap failed and could not be undone: {', and '.join(kept)}") from error
    cleaning.close()


def _clean(output: Output) -> None:
    with suppress(Exception):  # A draft that stays is no reason to hide how the write itself ended.
        output.clean()
