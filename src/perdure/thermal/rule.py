"""When to pause and when to continue, from the readings alone."""

from dataclasses import dataclass

from perdure.config.settings import Thermal


@dataclass(frozen=True)
class Heat:
    paused: bool = False
    #: The last reading. None if it failed.
    temperature: float | None = None
    #: Readings in a row that failed, and that were safe during a pause.
    failures: int = 0
    safe: int = 0
    #: Why the last reading failed.
    trouble: str = ""

    def after(self, reading: float | str, limits: Thermal) -> "Heat":
        """The state after one reading. A failed reading is given as a string with the reason."""
        if isinstance(reading, str):
            return Heat(self.paused or self.failures + 1 >= limits.query_failures, None, self.failures + 1, 0, reading)
        if not self.paused:
            return Heat(reading >= limits.pause_at, reading)
        safe = self.safe + 1 if reading <= limits.resume_at else 0
        return Heat(True, reading, safe=safe) if safe < limits.safe_readings else Heat(False, reading)

    def __str__(self) -> str:
        if self.temperature is None:
            return f"its temperature cannot be read: {self.trouble}"
        return f"it is at {self.temperature:g} °C"
