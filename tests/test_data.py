"""`--data` files as people save them."""

from itertools import product

import numpy as np
import pandas as pd
import pytest

from nnft.cli._data import load
from nnft.errors import InputError

VALUES = [[0.5, -1.25, 3.0], [2.0, 0.125, -4.5], [1.5, 6.0, 0.75]]
BODY = "0.5,-1.25,3\n2,0.125,-4.5\n1.5,6,0.75\n"


def read(path, *, drop=(), header=None, key=None, standardize=False):
    return load(path, drop=list(drop), header=header, key=key, standardize=standardize)


@pytest.fixture
def saved(tmp_path):
    def save(content, name="x.csv"):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return save


FORMS = {
    "no header": BODY,
    "header": "a,b,c\n" + BODY,
    "byte-order mark, no header": "\ufeff" + BODY,
    "CRLF": ("a,b,c\n" + BODY).replace("\n", "\r\n"),
    "no final newline": BODY.strip(),
    "empty rows": "\na,b,c\n\n" + BODY.replace("\n", "\n,,\n", 1) + "\n\n",
    "title": "My measurements,,\n,,\na,b,c\n" + BODY,
    "short title": "My measurements\na,b,c\n" + BODY,
    "savetxt header": "# a,b,c\n" + BODY,
    "semicolons": "a;b;c\n" + BODY.replace(",", ";"),
    "decimal commas": BODY.replace(",", ";").replace(".", ","),
    "tabs": BODY.replace(",", "\t"),
    "spaces": BODY.replace(",", " "),
    "spaces after commas": BODY.replace(",", ", "),
    "trailing commas": ("a,b,c\n" + BODY).replace("\n", ",\n"),
    "quoted": '"a, first","b","c"\n' + "".join(f'"{a}","{b}","{c}"\n' for a, b, c in VALUES),
    "Excel's hint": "sep=,\n" + BODY,
    "title, no header": "My measurements\n" + BODY,
    "title with a comma": "Run 3, March\n\na,b,c\n" + BODY,
    "quoted decimal commas": "".join(f'"{a}","{b}","{c}"\n' for a, b, c in VALUES).replace(
        ".", ","
    ),
    "pandas index": pd.DataFrame(VALUES, columns=list("abc")).to_csv(),
    "pandas index and numbers": pd.DataFrame(VALUES).to_csv(),
}


@pytest.mark.parametrize("form", FORMS)
def test_ordinary_forms_give_the_same_numbers(form, saved):
    np.testing.assert_array_equal(read(saved(FORMS[form])).x, VALUES)


@pytest.mark.parametrize("columns", [1, 3])
def test_every_combination_of_spreadsheet_habits_is_read_or_explained(columns, saved):
    values = np.array(VALUES)[:, :columns]
    for marks, bom, end, title, gaps, header in product([",.", ";.", ";,", "\t,"], *[(0, 1)] * 5):
        rows = [[f"{v:g}".replace(".", marks[1]) for v in row] for row in values]
        blank = [[""] * columns] * gaps
        rows = [
            *[["Run 3", *[""] * (columns - 1)]] * title,
            *blank,
            *[["x"] * columns] * header,
            *rows,
        ]
        lines = [marks[0].join(row) + "\r\n"[end:] for row in rows + blank]
        path = saved("\ufeff" * bom + "".join(lines))
        if columns == 1 and (marks[1] == "," or (title and gaps and not header)):
            with pytest.raises(InputError, match=r"may be (decimal marks|a missing value)"):
                read(path)
        else:
            np.testing.assert_array_equal(read(path).x, values, err_msg=repr(lines))


def test_a_first_row_of_truth_values_is_data(saved):
    assert read(saved("TRUE,FALSE\n,\nFALSE,FALSE\n")).x.tolist() == [[1, 0], [0, 0]]


def test_one_column_and_one_row(saved):
    assert read(saved("1.5\n2.5\n")).x.tolist() == [[1.5], [2.5]]
    assert read(saved("height\n1.5\n2.5\n\n")).x.tolist() == [[1.5], [2.5]]
    assert read(saved("1.5\t2.5", "x.tsv")).x.tolist() == [[1.5, 2.5]]


def test_a_header_of_column_numbers(saved):
    wide = np.random.default_rng(0).integers(17, size=(5, 64))
    np.testing.assert_array_equal(read(saved(pd.DataFrame(wide).to_csv(index=False))).x, wide)
    narrow = saved("0,1,2\n" + BODY)
    with pytest.raises(InputError, match=r"--header.*--no-header"):
        read(narrow)
    assert len(read(narrow, header=True).x) == 3
    assert len(read(narrow, header=False).x) == 4


def test_dropping_columns(saved):
    rows = [f"{line},{label}" for line, label in zip(BODY.split(), ["cat", "", "dog"], strict=True)]
    named, unnamed = saved("\n".join(["a,b,c,kind", *rows])), saved("\n".join(rows), "y.csv")
    for path, drop in (named, "kind"), (named, "4"), (unnamed, "-1"):
        np.testing.assert_array_equal(read(path, drop=[drop]).x, VALUES)
    assert read(named, drop=["a,kind", "2"]).x.shape == (3, 1)
    with pytest.raises(InputError, match=r"names no column.*a, b, c, kind"):
        read(named, drop=["label"])
    with pytest.raises(InputError, match="no column is left"):
        read(named, drop=["1,2,3,4"])


def test_a_second_file_is_matched_to_the_first_by_its_header(saved):
    columns = read(saved("a,b\n1.5,2\n")).columns
    assert load(saved("b,a\n2,1.5\n"), columns=columns).x.tolist() == [[1.5, 2]]
    with pytest.raises(InputError, match="only one of the two files has a column 'b'"):
        load(saved("c,a\n2,1.5\n"), columns=columns)


def test_a_label_column_that_is_kept_gets_a_note(saved):
    assert "--drop 3" in read(saved("a,b,target\n" + BODY)).notes[0]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a,b\n1,2\n3,\n", r"row 3, column 2 \('b'\) is empty"),
        ("1,2\n\n3,x\n", "row 3, column 2 holds 'x'.*--drop 2"),
        ("1,2\n3,NaN\n", "row 2, column 2 .*NaN"),
        ("1,2\n-inf,4\n", "row 2, column 1 is infinite"),
        ("1,2\n1e200,4\n", "row 2, column 1 .*too large"),
        ("1,,3\n4,5,6\n", "row 1, column 2 is empty"),
        ("nan,nan\n4,5\n", "row 1, column 1"),
        ("1.5,oops\n3,4\n", "row 1, column 2 holds the text 'oops'"),
        ("1,2,cat\n3,4,dog\n", "row 1, column 3 holds 'cat'"),
        ("1,2,3\n4,5\n", "row 2, column 3 is empty"),
        ("1,2\n3,4,5\n", "line 2"),
        ("h\n#DIV/0!\n2.5\n", "row 2, column 1 .*#DIV"),
        ("h\n\n2.5\n", "row 2 is empty"),
        ("1,5\n2,25\n", "decimal marks or separate two columns"),
        ("a;b\n1.234;2\n", "decimals or thousands"),
        ("2019,2020,2021\n" + BODY, "counts up.*--header"),
        pytest.param("0," * 200_001, "over 200,000 columns", id="wide"),
        ("1.5\n\n2.5\n", "row 2, column 1 is empty"),
        ("height\n1,5\n2,5\n", "decimal marks"),
        ("a;b\n1,5;2\n1.234;3\n", "row 3, column 1 .*'1.234'"),
        ("a\tb\n1,234\t2\n", "decimals or thousands"),
        ("", "no data"),
        ("a,b\n", "no data"),
        (b"\xff\xfe1\x00", "UTF-8"),
    ],
)
def test_bad_cells_are_named(content, message, saved):
    with pytest.raises(InputError, match=message):
        read(saved(content))


def test_numpy_files(tmp_path):
    np.save(tmp_path / "x.npy", VALUES)
    np.save(tmp_path / "images.npy", np.ones((5, 2, 3), np.uint8))
    np.savez(tmp_path / "one.npz", VALUES)
    np.savez_compressed(tmp_path / "two.npz", x=VALUES, y=[1, 2, 3])
    for name, key in ("x.npy", None), ("one.npz", None), ("two.npz", "x"):
        np.testing.assert_array_equal(read(tmp_path / name, key=key).x, VALUES)
    assert read(tmp_path / "images.npy").x.shape == (5, 6)
    with pytest.raises(InputError, match="--key: x, y"):
        read(tmp_path / "two.npz")


@pytest.mark.parametrize(
    ("array", "message"),
    [
        ([[1, 2], [3, np.nan]], "row 2, column 2 is empty or NaN"),
        (np.array([{"a": 1}]), "never loaded"),
        ([["a"]], "real numbers"),
        ([[1j]], "real numbers"),
        (np.empty((0, 3)), "no data"),
    ],
)
def test_bad_numpy_files(array, message, tmp_path):
    np.save(tmp_path / "x.npy", array)
    with pytest.raises(InputError, match=message):
        read(tmp_path / "x.npy")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("x.npy", b"", "damaged"),
        ("x.npy", BODY, "damaged"),
        ("x.npz", b"PK\x03\x04cut", "damaged"),
        ("x.xlsx", b"PK", "reads .csv"),
    ],
)
def test_files_of_the_wrong_kind(name, content, message, saved):
    with pytest.raises(InputError, match=message):
        read(saved(content, name))


def test_a_huge_file_is_refused_unread(saved):
    path = saved(BODY)
    with path.open("r+b") as file:
        file.truncate(3 * 10**9)
    with pytest.raises(InputError, match="3 GB, and the limit"):
        read(path)
    path.unlink()


def test_standardising_leaves_constant_columns_at_zero(saved):
    x = read(saved("0.1,1\n0.1,2\n0.1,6\n"), standardize=True).x
    assert not x[:, 0].any()
    assert (x[:, 1].mean(), x[:, 1].std()) == pytest.approx((0, 1))
