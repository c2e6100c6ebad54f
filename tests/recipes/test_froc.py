"""LUNA16's scoring rules, and its CSV files as people save them."""

import json

import numpy as np
import pytest

import perdure
from perdure.recipes.nodules.froc import Froc, Reference
from perdure.recipes.nodules.tables import DIAMETER, PROBABILITY, read_points, read_scans
from scans import DATA, HEADER, needs
from surface.recorded import assert_keys

DEEPLUNG = DATA / "luna16" / "deeplung"


@needs(DEEPLUNG)
def test_a_published_detector_gets_its_published_score(project):
    flags = {"annotations": "newannotations", "excluded": "newannotations_excluded", "scans": "newseriesuids"}
    flags = [f"--{flag}={DEEPLUNG / name}.csv" for flag, name in flags.items()]
    scored = json.loads(project.cli("nodules", "froc", DEEPLUNG / "dpn26bs32.csv", *flags, "--json").stdout)
    assert scored["sensitivities"] == pytest.approx([0.692, 0.769, 0.824, 0.865, 0.893, 0.917, 0.933], abs=5e-4)
    assert (scored["cpm"], scored["nodules"], scored["scans"]) == (pytest.approx(0.84197, abs=5e-6), 1186, 888)
    assert 0.8 < scored["low"] < scored["cpm"] < scored["high"] < 0.88
    other_ids = f"--excluded={DEEPLUNG.parent / 'annotations_excluded.csv'}"
    assert "No id in" in project.cli("nodules", "froc", DEEPLUNG / "dpn26bs32.csv", *flags, other_ids, status=2).stderr


def score_files(project, annotations, excluded, status, marks=1):
    """Each list has the diameters of findings in one scan."""
    for name, diameters in [("a.csv", annotations), ("e.csv", excluded)]:
        project.write(name, HEADER + "".join(f"1,{50 * n},0,0,{size}\n" for n, size in enumerate(diameters)))
    project.write("m.csv", HEADER.replace(DIAMETER, PROBABILITY) + "".join(f"1,0,0,0,{n}\n" for n in range(marks)))
    project.write("s.csv", "1\n")
    flags = "--annotations=a.csv", "--excluded=e.csv", "--scans=s.csv"
    return project.cli("nodules", "froc", "m.csv", *flags, status=status)


@pytest.mark.parametrize(
    ("annotations", "excluded", "message"),
    [
        ([-1, -1, 3.4], [5, 8], "2 of its 3 rows have a negative diameter_mm. Is it swapped with e.csv?"),
        ([-1, -1, 3.4], [], "a.csv looks like the list of excluded findings"),
        ([5, 8], [5, 8], "a.csv and e.csv have the same rows"),
    ],
)
def test_reference_files_that_are_mixed_up_are_refused(project, annotations, excluded, message):
    refused = score_files(project, annotations, excluded, status=2)
    assert (message in refused.stderr, refused.stdout) == (True, "")


def test_nodules_without_a_diameter_and_marks_past_the_limit_are_counted(project):
    assert score_files(project, [5, 8], [-1, -1, 3.4], status=0, marks=100).stderr == ""
    notes = score_files(project, [5, 8, -1], [], status=0, marks=101).stderr
    assert "count as 10 mm: 1." in notes
    assert "only the top 100 marks count: 1" in notes


def froc(marks, nodules=((0, 8),), irrelevant=(), scans="a"):
    """All in the first scan and on one line: each is its x, and its probability or diameter."""
    marks, nodules, irrelevant = (
        {"a": np.reshape([(x, 0, 0, last) for x, last in some], (-1, 4))} for some in (marks, nodules, irrelevant)
    )
    return Froc(marks, Reference(list(scans), nodules, irrelevant))


def test_the_figures_have_all_their_keys():
    assert_keys("nodules froc", froc([(0, 0.9)]).figures())


def counts(*arguments, **options):
    scored = froc(*arguments, **options)
    return scored.found, scored.false_positives


def test_a_hit_is_strictly_closer_than_the_radius():
    assert [counts([(x, 1)]) for x in (3.999, 4)] == [(1, 0), (0, 1)]


def test_a_negative_diameter_is_ten_millimetres():
    assert [counts([(x, 1)], [(0, -1)]) for x in (4.9, 5)] == [(1, 0), (0, 1)]
    assert [counts([(x, 1)], irrelevant=[(50, -1)]) for x in (54.9, 55)] == [(0, 0), (0, 1)]


def test_several_hits_are_one_at_their_best_score():
    scored = froc([(1, 0.2), (-1, 0.9), (50, 0.5)])
    assert (scored.found, scored.false_positives, scored.cpm) == (1, 1, 1)


def test_one_mark_may_hit_two_nodules():
    assert counts([(3, 1)], [(0, 8), (6, 8)]) == (2, 0)


def test_an_irrelevant_finding_hides_false_positives_but_not_hits():
    assert counts([(0, 1), (9, 1), (11, 1)], irrelevant=[(0, 20)]) == (1, 1)


def test_past_100_marks_only_those_strictly_above_the_101st_stay():
    assert counts([(50, 0.5)] * 99 + [(0, 0.5)]) == (1, 99)
    assert counts([(50, 0.9)] * 98 + [(0, 0.5)] * 3) == (0, 98)
    assert counts([(50, 0.9)] * 99 + [(0, 0.5), (50, 0.4)]) == (1, 99)


def test_false_positives_are_averaged_over_all_listed_scans():
    marks = [(50, 0.9), (60, 0.8), (70, 0.7), (0, 0.5)]
    assert froc(marks).sensitivities == [0, 0, 0, 0, 0, 1, 1]
    assert froc(marks, scans="abcdefgh").sensitivities == [0, 0, 1, 1, 1, 1, 1]


def test_sensitivity_is_interpolated_linearly_through_a_tie():
    scored = froc([(0, 0.5), (50, 0.5), (60, 0.5)], [(0, 8), (20, 8)])
    assert scored.sensitivities == [1 / 32, 1 / 16, 1 / 8, 1 / 4, 1 / 2, 1 / 2, 1 / 2]
    assert scored.cpm == pytest.approx(np.mean(scored.sensitivities))


def test_no_marks_score_nothing():
    assert (froc([]).cpm, froc([]).high) == (0, 0)


def test_intervals_resample_scans_and_differences_are_paired():
    scans, hit = [str(n) for n in range(100)], np.array([[0, 0, 0, 1.0]] * 3)
    reference = Reference(scans, dict.fromkeys(scans, hit), {})
    half, more = (Froc(dict.fromkeys(scans[:n], hit), reference) for n in (50, 56))
    assert (half.low, half.cpm, half.high) == pytest.approx((0.4, 0.5, 0.6), abs=0.015)  # Over nodules: 0.44 to 0.56.
    assert more.difference(half) == pytest.approx((0.06, 0.02, 0.11), abs=0.011)
    assert Froc(dict.fromkeys(scans[:50], hit), reference._replace(scans=scans[::-1])).difference(half) == (0, 0, 0)
    with pytest.raises(perdure.BadInput, match="same scans"):
        half.difference(froc([]))


def test_marks_for_an_unlisted_scan_and_a_reference_without_nodules_are_named():
    with pytest.raises(perdure.BadInput, match="not listed, such as a"):
        froc([(0, 1)], scans="b")
    with pytest.raises(perdure.BadInput, match="has a nodule"):
        froc([], nodules=[])


MARKS = "seriesuid,coordX,coordY,coordZ,probability\n007,-1.5,2,3.25,0.5\n12,0,0,0,1e-05\n"


@pytest.mark.parametrize(
    "content",
    [
        MARKS.replace(",", "\t").encode(),
        MARKS.replace(",", "   ").encode(),
        MARKS.replace(",", ";").replace(".", ",").encode(),
        MARKS.encode("utf-8-sig"),
        MARKS.replace(",", "\t").encode("utf-16"),
        MARKS.upper().encode(),
        MARKS.replace("\n", "\r\n,,,,\r\n\r\n").encode(),
        MARKS.replace("\n", ",\r").replace(",", " , ").encode(),
        ("Marks by seriesuid, März\n\n" + MARKS).encode("cp1252"),
        ("sep=;\n" + MARKS.replace(",", ";")).encode(),
        MARKS.replace("007", "7.0").replace("12,", "00012,").encode(),
        b',"probability","seriesuid",coordZ,coordY,coordX\n0,"0,5","7",3.25,2,-1.5\n1,0.00001,12,0,0,0',
    ],
)
def test_marks_read_the_same_however_they_were_saved(tmp_path, content):
    (tmp_path / "m.csv").write_bytes(content)
    read = {scan: rows.tolist() for scan, rows in read_points(tmp_path / "m.csv", PROBABILITY).items()}
    assert read == {"7": [[-1.5, 2, 3.25, 0.5]], "12": [[0, 0, 0, 1e-5]]}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no header row"),
        (MARKS.partition("\n")[2], "no header row"),
        (MARKS.replace("probability", "diameter_mm"), "one column probability"),
        (MARKS.replace(".", ","), "line 2, has 8 values.*decimal commas"),
        (MARKS[:-9], "line 3, has 3 values"),
        (MARKS.replace("0.5", "nan"), "line 2, has 'nan' for probability"),
        (MARKS.replace("0.5", "50%"), "not a number"),
        (MARKS.replace("007", "#N/A"), "not a scan's id"),
        (MARKS.replace("007", "=1+1"), "not a scan's id"),
        (MARKS.replace("007", '"007'), "is not CSV"),
        ("PK\3\4\0\0", "not text"),
    ],
)
def test_marks_that_cannot_be_read_are_refused_with_the_cause(tmp_path, text, message):
    (tmp_path / "m.csv").write_text(text)
    with pytest.raises(perdure.BadInput, match=message):
        read_points(tmp_path / "m.csv", PROBABILITY)


@pytest.mark.parametrize(
    "text",
    [
        "007\n12",
        "\ufeff7\r\n\r\n12\r\n",
        "SeriesUID\n7\n12\n",
        "LUNA16\n7\n12",
        "All scans;\n7;\n12;",
        "subset;seriesuid\n0;7\n1;12",
    ],
)
def test_a_list_of_scans_reads_the_same_however_it_was_saved(tmp_path, text):
    (tmp_path / "s.csv").write_text(text)
    assert read_scans(tmp_path / "s.csv") == ["7", "12"]


@pytest.mark.parametrize(
    ("text", "message"), [("7\n007", "line 2, lists the scan 007 again"), ("\n", "no scans"), ("7,8,9", "one id")]
)
def test_a_list_that_would_miscount_the_scans_is_refused(tmp_path, text, message):
    (tmp_path / "s.csv").write_text(text)
    with pytest.raises(perdure.BadInput, match=message):
        read_scans(tmp_path / "s.csv")
