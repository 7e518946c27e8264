"""Counting what reading leaves out when it goes on past damage."""

from collections.abc import Callable

from rwrl_data.support.errors import DataError, counted


class Skipped:
    """An `on_fault` that counts. `report` gets a line for each fault, with the count so far."""

    def __init__(self) -> None:
        self.report: Callable[[str], object] = str
        self.faults: dict[str, None] = {}  # By message, since a job may read a dataset twice.
        self.records = 0
        self._is_exact = True

    def __call__(self, error: DataError) -> None:
        if str(error) in self.faults:
            return
        self.faults[str(error)] = None
        self.records += 1 if error.records_lost is None else error.records_lost
        self._is_exact &= error.records_lost is not None
        self.report(f"{error} Skipped so far: {self}.")

    def __str__(self) -> str:
        return f"{'' if self._is_exact else 'at least '}{counted(self.records, 'damaged record')}"
