"""Spectra, matrices and tables in text files, as instruments, spreadsheets and libraries write them."""

import re
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sinbasis import InputError
from sinbasis.data import readers, tables
from sinbasis.data.readers import delimited
from sinbasis.data.sample import ReadOptions

from .conftest import make_gaussian_peak

IMAGE = np.random.default_rng(0).integers(0, 250, (6, 9))
AXIS = np.arange(400.5, 480, 2)
COUNTS = np.random.default_rng(1).integers(10, 99, len(AXIS))
LINES = [f"{coordinate};{count}" for coordinate, count in zip(AXIS, COUNTS, strict=True)]
ENERGIES, DELAYS = np.linspace(55, 175, 16), np.linspace(-11, 11, 12)
SMOOTH = np.exp(-(((ENERGIES[:, None] - 115 - 3 * DELAYS) / 30) ** 2))
NOISY = SMOOTH + np.random.default_rng(2).random(SMOOTH.shape)


def format_rows(rows, separator=","):
    return [separator.join(map(str, row)) for row in rows]


@pytest.fixture
def read_lines(tmp_path):
    """A function that writes `lines` to a file, without a final line break, and reads it as a sample."""

    def write_and_read(lines, **options):
        (tmp_path / "a.csv").write_text("\n".join(lines))
        return readers.read_sample(tmp_path / "a.csv", ReadOptions(**options))

    return write_and_read


@pytest.fixture
def read_table(tmp_path):
    """A function that writes `lines` to a file, and reads it as a manifest or a table of spectra."""

    def write_and_read(lines, **options):
        (tmp_path / "t.csv").write_text("\n".join(lines))
        return tables.read_table_rows(tmp_path / "t.csv", ReadOptions(**options))

    return write_and_read


def assert_sample_equal(sample, values, row_axis=None, column_axis=None):
    np.testing.assert_array_equal(sample.values[0], np.array(values, "f4", ndmin=2), strict=True)
    for actual, expected in zip(sample.axes, (row_axis, column_axis), strict=True):
        np.testing.assert_array_equal(actual, expected)


TEXT_DIALECTS = {
    "separator": st.sampled_from([",", ";", "\t", "  ", ", ", "|"]),
    "newline": st.sampled_from(["\n", "\r\n", "\r", "\n\n"]),
    "preamble": st.sampled_from([[], ["Scan at 20 °C, 532 nm", ""], ["##TITLE=1,2", "3 accumulations"]]),
    "footer": st.sampled_from([[], ["", ">>>>>End Spectral Data<<<<<"]]),
    "has_decimal_comma": st.booleans(),
    "has_trailing_separator": st.booleans(),
    "encoding": st.sampled_from(["utf-8-sig", "cp1252"]),
}


def write_and_read_text(
    path, rows, separator, newline, preamble, footer, has_decimal_comma, has_trailing_separator, encoding
):
    decimal_mark = "," if has_decimal_comma and "," not in separator else "."
    line_suffix = separator if has_trailing_separator else ""
    lines = [
        separator.join(str(cell).replace(".", decimal_mark) for cell in row) + line_suffix for row in rows
    ]
    path.write_bytes(newline.join(preamble + lines + footer).encode(encoding))
    return readers.read_sample(path)


@settings(max_examples=80)
@given(
    has_header=st.booleans(), is_descending=st.booleans(), has_swapped_columns=st.booleans(), **TEXT_DIALECTS
)
def test_read_sample_with_any_text_dialect_returns_same_spectrum(
    tmp_path, has_header, is_descending, has_swapped_columns, **dialect
):
    axis = np.geomspace(400, 900, 30).round(3)
    values = (make_gaussian_peak(axis, 600) - 0.25).round(4)
    rows = np.stack([axis, values], 1)[
        :: -1 if is_descending else 1, :: -1 if has_swapped_columns else 1
    ].tolist()
    sample = write_and_read_text(
        tmp_path / "a.txt", [["shift (cm-1)", "counts"]] * has_header + rows, **dialect
    )
    assert np.array_equal(sample.axes[1], axis)
    assert np.array_equal(sample.values.ravel(), values.astype("f4"))


@settings(max_examples=80)
@given(corner=st.sampled_from([None, "", "eV/fs", "0", "NaN"]), is_descending=st.booleans(), **TEXT_DIALECTS)
def test_read_sample_with_or_without_axes_returns_same_matrix(tmp_path, corner, is_descending, **dialect):
    rows = (IMAGE / 2).tolist()
    if corner is not None:
        rows = [[100.5 + i, *row] for i, row in enumerate(rows)][:: -1 if is_descending else 1]
        rows.insert(0, [corner, *np.linspace(-2, 2, 9).tolist()])
    assert np.array_equal(write_and_read_text(tmp_path / "a.csv", rows, **dialect).values[0], IMAGE / 2)


@pytest.mark.parametrize(
    "lines",
    [
        ["0;1", *LINES],
        [";0;1", *(f"{index};{line}" for index, line in enumerate(LINES))],
        ['"";"x";"y"', *(f'"{index}";{line}' for index, line in enumerate(LINES, 1))],
        ["Acquisition", "40;1", "Shift;Counts", *LINES],
        ["40", *LINES],
        ["#GR", "400.5", "2.0", "40", "######", "#DATA", *LINES],
        ["Shift;Counts", "-;-", *LINES],
        [*LINES, "Total;2100", "Mean;52.5"],
        ["##TITLE=a", "##NPOINTS=40", "##XYPOINTS=(XY..XY)", *LINES, "##END="],
        ["FIRSTX;400.5", "NPOINTS;40", "XYDATA", *LINES, "", "[Comments]", "Sample;n/a", "Gain;4"],
        ["Pixels: 40", ">>>>>Begin Spectral Data<<<<<", *LINES, ">>>>>End Spectral Data<<<<<"],
        ["#Wave;;#Intensity", *LINES[::-1]],
        [f";{line};;" for line in LINES],
        format_rows([AXIS, COUNTS], ";"),
    ],
    ids=lambda lines: lines[0][:20],
)
@pytest.mark.parametrize("separator", ";,\t")
def test_read_sample_with_header_or_footer_returns_every_point(read_lines, lines, separator):
    assert_sample_equal(read_lines([line.replace(";", separator) for line in lines]), COUNTS, None, AXIS)


@pytest.mark.parametrize("index", [0, 1, 20, 38, 39])
@pytest.mark.parametrize(
    "template",
    ["{x};#VALUE!", "{x};n/a", "{x};", "{x}", "{x};OVER", "n/a;{y}", ";{y}", "NaN;NaN", "{x}x;{y}"],
)
def test_read_sample_with_invalid_row_at_any_index_reports_line(read_lines, index, template):
    lines = [*LINES[:index], template.format(x=AXIS[index], y=COUNTS[index]), *LINES[index + 1 :]]
    with pytest.raises(InputError, match=f"a.csv, line {index + 1}: "):
        read_lines(lines)


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (["1,2", "2,3", "3,inf"], "line 3: 'inf' is not a finite number"),
        (["1,2", "2,3", "3,"], "line 3: expected 2 values; got 1"),
        (["1;1.5", "2;2,25", "3;4"], "line 2: '2,25' has a comma, but other numbers have a point"),
        (["1;980", "2;1,200", "3;17"], "line 2: '1,200' is ambiguous.*--decimal"),
        (["1;980", "2;1.200", "3;17"], "line 2: '1.200' is ambiguous.*--decimal"),
        (["1,5,", "2,,6", "3,4,"], "line 2: the empty cells differ"),
        (["1,5", "3,2", "2,7", "4,1"], "no monotonic axis: in the first column, value 3 is 2, after 3"),
        (["40;1", *LINES], "ambiguous line 1: the axis jumps from 40 to 400.5.*--skip-lines 1"),
        (["0,1", "1,5", "2,3", "3,4"], "ambiguous line 1: .* pandas.*--skip-lines 0"),
        ([*LINES, "17580;2100"], "ends in a jump"),
        ([*LINES, *LINES[::-1]], "no monotonic axis"),
        ([f"{index % 20},{index**2}" for index in range(40)], "no monotonic axis"),
        ([*LINES, "x;y", *LINES], "line 41: 'x' is not a valid number, but line 42 below it has numbers"),
        ([*LINES[:9], "x;y", *LINES], "line 10: 'x' is not a valid number.*--skip-lines 10"),
        (sorted(LINES * 2), "repeats its coordinates"),
        ([f"{2.0**-index},{index}" for index in range(9)], "two monotonic columns.*--axes column"),
        ([*(f"{index},{index % 7:.3f}" for index in range(9)), "9,2.0"], "line 10: the file is truncated"),
        (["1,2,3", "4,5,6,7", "9,2,3,1", "1,4,2,6", "7,7,1,2"], "neither a complete row nor a monotonic"),
        (["#N/A,2,9,1", "4,5,6,2", "9,2,3,1", "1,4,2,6", "7,7,1,2"], "neither a complete row nor"),
        ([*format_rows(IMAGE), "5,6"], "line 7: expected 9 values; got 2"),
        (format_rows(zip(AXIS, COUNTS, COUNTS, strict=True)), "has 40 rows of 3 numbers"),
        (["5", "3", '""', "4"], "line 3: .* is not a valid number"),
        (["0", "0.5", "0.25", "0.75"], "ambiguous line 1: .* pandas"),
        (["OVER,1", "7,2", "3,3", "8,4"], "line 1: 'OVER' is not a valid number"),
        (["ca. 398.5;7", *LINES], "line 1: 'ca. 398.5' is not a valid number"),
        (["eV,1,2,3", "n/a,5,9,2", *(f"{i},{i % 3},1,7" for i in range(5))], "line 2: 'n/a' is not"),
        ([*LINES, "####;5"], "line 41: '####' is not a valid number"),
        (format_rows([*NOISY, DELAYS]), "may have coordinates in its second or last row"),
        (format_rows([range(1, 13), DELAYS + 300, *NOISY]), "may have coordinates"),
        (["a,b"], "contains no numeric rows"),
        (["1\0,\0002\0"], "is not UTF-8"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_read_sample_with_invalid_or_ambiguous_text_reports_cause(read_lines, lines, message):
    with pytest.raises(InputError, match=f"a.csv.*{message}"):
        read_lines(lines)


@pytest.mark.parametrize(
    ("cell", "decimal", "expected"),
    [
        ("1 000,5", None, 1000.5),
        ("1\N{NARROW NO-BREAK SPACE}000,5", None, 1000.5),
        ("1'000.5", None, 1000.5),
        ("1.000,5", None, 1000.5),
        ("−1,000.5", None, -1000.5),
        ("1,200", "point", 1200),
        ("1,200", "comma", 1.2),
        ("1.200", "comma", 1200),
        ("1.200", "point", 1.2),
    ],
)
@pytest.mark.parametrize("separator", ";\t")
def test_read_sample_with_grouped_digits_returns_value(read_lines, separator, cell, decimal, expected):
    lines = format_rows([(1, 7), (2, cell), (3, 8)], separator)
    assert_sample_equal(read_lines(lines, decimal=decimal), [7, expected, 8], None, [1, 2, 3])


def test_read_sample_with_options_reads_ambiguous_spectrum(read_lines):
    assert_sample_equal(read_lines(["40;1", *LINES], skip_lines=1), COUNTS, None, AXIS)
    assert_sample_equal(read_lines(["0,1", "1,5", "2,3", "3,4"], skip_lines=0), [1, 5, 3, 4], None, range(4))
    assert_sample_equal(read_lines(["1,0", "2,1", "9,2"], axes="column"), [0, 1, 2], None, [1, 2, 9])
    assert_sample_equal(read_lines(["1,5", "2,25", "0,5"], decimal="comma"), [1.5, 2.25, 0.5])


def test_read_sample_with_monotonic_values_uses_evenly_spaced_first_column(read_lines):
    assert_sample_equal(read_lines(format_rows(zip(AXIS, AXIS**3, strict=True))), AXIS**3, None, AXIS)


@pytest.mark.parametrize("corner", ["", "--", r"E\tau", "nan", "0"])
@pytest.mark.parametrize("unit_rows", [[], ["nm" + "," * 12, "Blank corrected" + "," * 12]])
@pytest.mark.parametrize("values", [SMOOTH, NOISY], ids=["smooth", "noisy"])
def test_read_sample_with_descending_axes_returns_ascending_axes(read_lines, corner, unit_rows, values):
    header, *rows = format_rows([[corner, *DELAYS[::-1]], *np.c_[ENERGIES, values[:, ::-1]][::-1]])
    assert_sample_equal(read_lines([header, *unit_rows, *rows]), values, ENERGIES, DELAYS)


@pytest.mark.parametrize(
    ("rows", "row_axis"),
    [
        (SMOOTH, None),
        ([range(12), *SMOOTH], None),
        ([["", *range(12)], *np.c_[range(16), SMOOTH]], None),
        ([["", *"abcdefghijkl"], *np.c_[range(16), SMOOTH]], None),
        ([["eV", *"abcdefghijkl"], *np.c_[ENERGIES, SMOOTH], ["Total", *SMOOTH.sum(0)]], ENERGIES),
    ],
    ids=["bare", "pandas header", "pandas index", "named index", "named axis"],
)
def test_read_sample_with_column_names_returns_only_measurements(read_lines, rows, row_axis):
    assert_sample_equal(read_lines(format_rows(rows)), SMOOTH, row_axis)


@pytest.mark.parametrize(
    ("axes", "rows", "expected_axes"),
    [
        ("row", [DELAYS, *NOISY], (None, DELAYS)),
        ("column", np.c_[ENERGIES, NOISY], (ENERGIES, None)),
        ("both", [["", *DELAYS], *np.roll(np.c_[ENERGIES, NOISY], 5, 0)], (ENERGIES, DELAYS)),
    ],
)
def test_read_sample_with_ambiguous_axes_requires_option(read_lines, axes, rows, expected_axes):
    with pytest.raises(InputError, match="--axes"):
        read_lines(format_rows(rows))
    assert_sample_equal(read_lines(format_rows(rows), axes=axes), NOISY, *expected_axes)


def test_read_sample_with_axes_none_keeps_every_number(read_lines):
    values = np.c_[ENERGIES, NOISY]
    assert_sample_equal(read_lines(format_rows(values), axes="none"), values)


@pytest.mark.parametrize("has_names", [False, True])
@pytest.mark.parametrize(
    "values",
    [
        np.stack([np.tile(ENERGIES[:, None], 12), NOISY], 2).reshape(16, 24),
        np.c_[np.full(40, 120), np.full(40, -80), AXIS, COUNTS],
        np.c_[np.repeat([0, 5], 40), np.zeros(80), np.tile(AXIS, 2), np.tile(COUNTS, 2)],
        np.c_[np.tile(range(4), 4) * 50, np.repeat(range(4), 4) * 50, NOISY],
        np.c_[range(16), ENERGIES, NOISY],
    ],
    ids=["interleaved", "stage position", "long map", "wide map", "pixel and axis"],
)
def test_read_sample_with_extra_coordinate_columns_is_rejected(read_lines, values, has_names):
    with pytest.raises(InputError, match=r"coordinates|repeats its axis"):
        read_lines(format_rows([["name"] * values.shape[1]] * has_names + values.tolist()))


TABLE_LINES = format_rows([["label", *DELAYS], *(["ab"[i % 2], *row] for i, row in enumerate(NOISY))])


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["Total", *NOISY.sum(0)], "'Total' marks a summary"),
        (["Mean", *NOISY.mean(0)], "'Mean' marks a summary"),
        (["Yhteensä", *NOISY.sum(0)], "the row is the sum of the others"),
        (["a", *NOISY[0, :5]], "column 7: '' is not a valid number"),
    ],
)
def test_read_table_rows_with_summary_or_partial_row_reports_line(read_table, cells, message):
    with pytest.raises(InputError, match=f"line 18.*{message}"):
        read_table([*TABLE_LINES, *format_rows([cells])])


@pytest.mark.parametrize("name", ["n/a", "#VALUE!", "13.0*"])
def test_read_table_rows_with_invalid_axis_cell_reports_column(read_table, name):
    with pytest.raises(InputError, match="line 1: column 14 has no name or axis coordinate"):
        read_table([f"{TABLE_LINES[0]},{name}", *(f"{line},1" for line in TABLE_LINES[1:])])


def test_read_table_rows_with_truncated_number_reports_line(read_table):
    lines = [TABLE_LINES[0], *("a" + f",{index / 4:.3f}" * 12 for index in range(9))]
    with pytest.raises(InputError, match="line 10: the file is truncated"):
        read_table([*lines[:-1], lines[-1][:-2]])


def test_read_table_rows_with_numeric_title_and_skip_lines_lists_spectra(read_table):
    lines = ["3,1,4,1,5,9,2,6,5,3,5,8,9", *(line.replace("b,", "average,") for line in TABLE_LINES)]
    entries, columns = read_table(lines, skip_lines=1)
    assert columns.get_column("label") == ["a", "average"] * 8
    assert_sample_equal(entries[3].read(), NOISY[3], None, DELAYS)


def test_read_table_rows_with_total_in_manifest_reports_line(read_table):
    with pytest.raises(InputError, match="line 3: 'Total' marks a summary"):
        read_table(["path,mass", "t.csv,1.5", "Total,1.5"])


def test_read_text_above_each_limit_is_rejected(tmp_path, monkeypatch, read_lines, read_table):
    with (tmp_path / "b.csv").open("wb") as file:
        file.truncate(delimited.MAX_FILE_BYTES + 1)
    with pytest.raises(InputError, match="exceeds the size limit for text files"):
        readers.read_sample(tmp_path / "b.csv")
    with pytest.raises(InputError, match="line 2: the line exceeds the limit"):
        read_lines(["title", "1" * (delimited.MAX_LINE_LENGTH + 1)])
    monkeypatch.setattr(tables, "MAX_ROW_COUNT", 15)
    with pytest.raises(InputError, match="exceeds the limit for tables, 15 rows"):
        read_table(TABLE_LINES)


def test_read_sample_with_one_digit_cells_allocates_under_8_times_file_size(tmp_path):
    values = np.random.default_rng(0).integers(0, 10, (1000, 1000))
    np.savetxt(tmp_path / "a.csv", values, "%d", ",")
    tracemalloc.start()
    try:
        sample = readers.read_sample(tmp_path / "a.csv")
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < 8 * (tmp_path / "a.csv").stat().st_size
    assert_sample_equal(sample, values)


@pytest.mark.parametrize("cell", ["(1.5)", "1.5-", "n/a"])
def test_read_sample_with_malformed_axis_cells_names_one(tmp_path, cell):
    rows = [["energy", *[cell] * 4, 1, 2, 3, 4]]
    rows += [[50 + index, *row] for index, row in enumerate(np.random.default_rng(0).random((8, 8)))]
    (tmp_path / "a.csv").write_text("".join(",".join(map(str, row)) + "\n" for row in rows))
    with pytest.raises(InputError, match=re.escape(f"line 1: {cell!r} is not a valid number")):
        readers.read_sample(tmp_path / "a.csv")


@pytest.mark.parametrize(("first", "last"), [("ca. 790", "900"), ("790", "900 nm")])
def test_spectra_table_with_text_in_edge_coordinate_names_column(tmp_path, first, last):
    rows = [["label", first, *range(800, 900, 10), last], ["a", *range(12)]]
    (tmp_path / "a.csv").write_text("".join(",".join(map(str, row)) + "\n" for row in rows))
    with pytest.raises(InputError, match=r"the column '(ca. 790|900 nm)' continues the axis"):
        tables.read_table_rows(tmp_path / "a.csv", ReadOptions())
