from pathlib import Path

import duckdb
import numpy as np
import oracle
import pytest
from typer.testing import CliRunner

from jaxgd.cli.app import app

CONFIGS = [path for path in sorted((Path(__file__).parents[1] / "configs").glob("*.toml")) if path.stem != "benchmark"]
X, Y = oracle.problem("squared")
LINES = ["a,b,c,d,y", *(",".join(map(repr, row)) for row in np.column_stack([X, Y]).tolist())]
CLEAN = "\n".join(LINES) + "\n"


def run(folder, text, settings="", name="data[1].csv"):
    if text is not None:
        (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    (folder / "fit.toml").write_text(f'data = "{name}"\ntarget = "y"\n{settings}')
    return CliRunner().invoke(app, ["fit", str(folder / "fit.toml")])


def printed(result):
    assert result.exit_code == 0, result.output
    return [float(line.split()[1]) for line in result.stdout.splitlines()[2:7]]


EXPECTED = pytest.approx(np.linalg.lstsq(np.column_stack([np.ones(len(Y)), X]), Y)[0], rel=1e-7)


def test_demo():
    result = CliRunner().invoke(app, ["demo"])
    assert result.exit_code == 0
    for text in ("-3.000000", "6.4e-06", "(TAX)", "0.740643", "Harrison"):
        assert text in result.output
    assert [result.output.count(value) for value in ("-0.929065", "2.676877", "-3.747332")] == [4, 4, 4]


@pytest.mark.parametrize("config", CONFIGS, ids=lambda path: path.stem)
def test_example_configs(config):
    result = CliRunner().invoke(app, ["fit", str(config)])
    assert result.exit_code == 0
    assert "Converged" in result.output


@pytest.mark.parametrize(
    ("text", "settings"),
    [
        (CLEAN, ""),
        ("\ufeff" + CLEAN.replace("\n", "\r\n", 100), ""),
        (CLEAN.replace(",", "\t"), ""),
        (CLEAN.replace("\n", ",\n") + ",,,,,\n  \n\n", ""),
        (CLEAN.replace(",", ";").replace(".", ","), 'decimal = ","'),
    ],
)
def test_files_as_people_save_them(tmp_path, text, settings):
    assert printed(run(tmp_path, text, settings)) == EXPECTED


def test_parquet(tmp_path):
    (tmp_path / "a.csv").write_text(CLEAN)
    duckdb.read_csv(str(tmp_path / "a.csv")).write_parquet(str(tmp_path / "a.parquet"))
    assert printed(run(tmp_path, None, name="a.parquet")) == EXPECTED


def test_text_classes_and_names_that_look_like_markup(tmp_path):
    rows = [line.rsplit(",", 1)[0] + f",{'yes' if y > 0 else 'no'}" for line, y in zip(LINES[1:], Y, strict=True)]
    result = run(tmp_path, "\n".join(["[red]a,b,c,d,y", *rows]), 'loss = "logistic"')
    assert printed(result)[1:] == pytest.approx(oracle.newton("logistic", X, 1.0 * (Y > 0))[0], rel=1e-7)
    assert "[red]a" in result.output and "favour 'yes'" in result.output


@pytest.mark.parametrize(
    ("text", "settings", "message"),
    [
        (CLEAN, "learning_rte = 1", "unknown key 'learning_rte'"),
        (CLEAN, '[solver]\nname = "gradient_descent"\nrate = 1', "unknown key 'rate'"),
        (CLEAN, 'l2 = "big"', "l2 in"),
        (CLEAN, "l2 = ", "not a TOML file"),
        (CLEAN, 'loss = "quantile"', "quantile(NUMBER)"),
        (CLEAN, 'features = ["A"]', "did you mean 'a'"),
        (CLEAN, 'features = ["y"]', "also listed"),
        (CLEAN + "1,NA,1,1,1\n", "", "data row 241, has no value"),
        (CLEAN + "1,1,oops,1,1\n", "", "holds 'oops'"),
        (CLEAN + "1,1,1,inf,1\n", "", "column 3 (d)"),
        (CLEAN.replace(",", ";").replace(".", ","), "", 'decimal = ","'),
        ("a;y\n950;1\n1.200;2\n12.500;4\n", "", "may mark thousands"),
        ("Sales report\n" + CLEAN, "", "first line"),
        (CLEAN.encode("utf-16"), "", "UTF-8"),
        ("", "", "is empty"),
        (None, "", "no data file"),
    ],
    ids=lambda value: str(value)[-20:],
)
def test_errors_are_one_line(tmp_path, text, settings, message):
    result = run(tmp_path, text, settings)
    assert result.exit_code == 1
    assert message in result.stderr
    assert len(result.stderr.splitlines()) == 1
