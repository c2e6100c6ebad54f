"""LUNA16's official scoring: the FROC curve, and its mean sensitivity at seven rates of false positives, the CPM."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

import perdure
from perdure.recipes.nodules import tables
from perdure.recipes.nodules.tables import DIAMETER, NO_POINTS, Points

FOLDS = 10
MAX_MARKS = 100
RESAMPLES = 1000
#: What a negative diameter stands for, in millimetres.
_UNKNOWN_DIAMETER = 10
#: False positives per scan. Every eighth is one of the CPM's: 1/8, 1/4, 1/2, 1, 2, 4 and 8.
_FINE_RATES = 2 ** np.linspace(-3, 3, 49)

Floats = NDArray[np.float64]


class Reference(NamedTuple):
    scans: Sequence[str]
    nodules: Mapping[str, Points]
    #: Findings that count neither as nodules nor as false positives.
    irrelevant: Mapping[str, Points]

    @classmethod
    def read(cls, scans: Path, nodules: Path, irrelevant: Path) -> "Reference":
        return cls(
            tables.read_scans(scans), tables.read_points(nodules, DIAMETER), tables.read_points(irrelevant, DIAMETER)
        )

    @classmethod
    def in_folder(cls, folder: Path) -> "Reference":
        return cls.read(*(folder / name for name in FILES))

    @property
    def unmeasured(self) -> int:
        """How many nodules have no diameter."""
        return sum(int((points[:, 3] < 0).sum()) for points in self.nodules.values())

    def mix_up(self, scans: object, nodules: object, irrelevant: object) -> str | None:
        """Why the three files, given by name, cannot be what they were given as. It would change the score."""
        total = sum(map(len, self.nodules.values()))
        # Each of LUNA16's nodules has a diameter, and 87% of its irrelevant findings have none.
        if 2 * self.unmeasured > total:
            return (
                f"{nodules} looks like the list of excluded findings: {self.unmeasured:,} of its {total:,} rows have a "
                f"negative {DIAMETER}. Is it swapped with {irrelevant}? If these are the nodules, give their "
                f"diameters, or {_UNKNOWN_DIAMETER} where one is unknown."
            )
        if total and _rows(self.nodules) == _rows(self.irrelevant):
            return f"{nodules} and {irrelevant} have the same rows. If nothing is excluded, give only a header."
        if self.irrelevant and self.irrelevant.keys().isdisjoint(self.scans):
            return f"No id in {irrelevant} is in {scans}. If that is right, give a file with only its header."
        return None

    def save(self, folder: Path) -> None:
        """Only what concerns its scans."""
        tables.write_scans(folder / FILES[0], self.scans)
        for name, findings in zip(FILES[1:], self[1:], strict=True):
            tables.write_points(folder / name, {scan: findings.get(scan, NO_POINTS) for scan in self.scans}, DIAMETER)


#: As LUNA16 names a reference's.
FILES = "seriesuids.csv", "annotations.csv", "annotations_excluded.csv"


def _rows(findings: Mapping[str, Points]) -> dict[str, list[list[float]]]:
    return {scan: sorted(points.tolist()) for scan, points in findings.items()}


def radii(findings: Points) -> Floats:
    return np.where(findings[:, 3] < 0, _UNKNOWN_DIAMETER, findings[:, 3]) / 2


def _inside(marks: Points, findings: Points) -> NDArray[np.bool_]:
    """[mark, finding]"""
    return np.square(marks[:, None, :3] - findings[:, :3]).sum(-1) < radii(findings) ** 2  # type: ignore[no-any-return]


class Froc:
    """Resamples depend on the scans' ids alone, so those of two detectors on the same scans are paired."""

    def __init__(self, marks: Mapping[str, Points], reference: Reference) -> None:
        self.scans = sorted(reference.scans)
        if unlisted := sorted(marks.keys() - self.scans):
            raise perdure.BadInput(
                f"There are marks for {len(unlisted):,} scans that are not listed, such as {unlisted[0]}."
            )
        self._nodules = np.array([len(reference.nodules.get(scan, NO_POINTS)) for scan in self.scans])
        if not self._nodules.any():
            raise perdure.BadInput(
                "None of the listed scans has a nodule, so there is no sensitivity. Do their ids match?"
            )
        events = [
            (score, number, true)
            for number, scan in enumerate(self.scans)
            for true, scores in enumerate(_judged(marks.get(scan, NO_POINTS), reference, scan))
            for score in scores.tolist()
        ]
        scores, scans, true = np.array(sorted(events, reverse=True)).reshape(-1, 3).T
        self._scan, self._true = scans.astype(int), true
        # Marks of one score pass every threshold together.
        self._thresholds = np.flatnonzero(np.diff(scores, append=-np.inf))

        self.nodules, self.found, self.false_positives = (
            int(self._nodules.sum()),
            int(true.sum()),
            int((1 - true).sum()),
        )
        self._curve = self._sensitivities(np.ones(len(self.scans)))
        draws = np.random.default_rng(0).multinomial(
            len(self.scans), np.full(len(self.scans), 1 / len(self.scans)), RESAMPLES
        )
        self._curves = np.array([self._sensitivities(weights) for weights in draws if weights @ self._nodules])
        self.sensitivities: list[float] = self._curve[::8].tolist()
        self.cpm = float(np.mean(self.sensitivities))
        self._cpms = self._curves[:, ::8].mean(1)
        self.low, self.high = _interval(self._cpms).tolist()

    def _sensitivities(self, weights: NDArray[np.generic]) -> Floats:
        """With each scan counted as often as its weight."""
        counted = weights[self._scan].astype(float)
        found, passed = (np.append(0, part.cumsum()[self._thresholds]) for part in (counted * self._true, counted))
        nodules = float(np.dot(weights, self._nodules))
        return np.asarray(np.interp(_FINE_RATES, (passed - found) / len(self.scans), found / nodules))

    def pairs_with(self, other: Self) -> bool:
        return self.scans == other.scans and np.array_equal(self._nodules, other._nodules)

    def difference(self, other: Self) -> tuple[float, float, float]:
        """Its CPM minus the other's, with the 95% interval."""
        if not self.pairs_with(other):
            raise perdure.BadInput("A paired difference needs the same scans and nodules on both sides.")
        low, high = _interval(self._cpms - other._cpms).tolist()
        return self.cpm - other.cpm, low, high

    def figures(self) -> dict[str, object]:
        names = "cpm", "low", "high", "sensitivities", "nodules", "found", "false_positives"
        return {name: getattr(self, name) for name in names} | {"scans": len(self.scans)}

    def line(self) -> dict[str, Floats]:
        low, high = _interval(self._curves)
        return {"x": _FINE_RATES, "y": self._curve, "low": low, "high": high}


def save_curves(folder: Path, title: str, curves: Mapping[str, Froc], synthetic: bool) -> None:
    title += ", on synthetic scans" if synthetic else ""
    lines = {name: froc.line() for name, froc in curves.items()}
    perdure.save_figure(folder, title, lines=lines, x="false positives per scan", y="sensitivity", log_x=True)


def _interval(resampled: Floats) -> Floats:
    return np.asarray(np.percentile(resampled, (2.5, 97.5), axis=0))


def _judged(marks: Points, reference: Reference, scan: str) -> tuple[Floats, Floats]:
    """The scores of a scan's false positives, and the best score on each nodule that was hit."""
    if len(marks) > MAX_MARKS:
        marks = marks[marks[:, 3] > np.sort(marks[:, 3])[-1 - MAX_MARKS]]
    hits = _inside(marks, reference.nodules.get(scan, NO_POINTS))
    false = ~hits.any(1) & ~_inside(marks, reference.irrelevant.get(scan, NO_POINTS)).any(1)
    return marks[false, 3], np.where(hits, marks[:, 3:], -np.inf).max(0, initial=-np.inf)[hits.any(0)]
