import io
import json
import os
import subprocess
import sys
from pathlib import Path

import duckdb
import numpy as np
import oracle
import pandas as pd
import pytest
from typer.testing import CliRunner

import jaxgd
from jaxgd._io.streams import reservoir
from jaxgd.cli import files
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
        ("Sales report, 2026\n\n" + CLEAN, ""),
        (CLEAN + "1,NA,1,1,1\n2,2,n/a,2,2\n3,3,3,3,\n", ""),
        (CLEAN + "1,1,oops,1,1\n1,-999.0,1,1,1\n", 'na = ["oops", -999]'),
        ("\n".join(f"{index or ''},{line}" for index, line in enumerate(LINES)), ""),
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
        (CLEAN, 'features = ["aa"]', "did you mean 'a'"),
        (CLEAN, 'features = ["y"]', "also listed"),
        (CLEAN + "1,NA,1,1,1\n", 'missing = "raise"', "'b' has a missing value at row 240"),
        (CLEAN + "1,1,oops,1,1\n", "", "holds 'oops'"),
        (CLEAN + "1,1,1,inf,1\n", "", "column 3 (d)"),
        (CLEAN.replace(",", ";").replace(".", ","), "", 'decimal = ","'),
        ("a;y\n950;1\n1.200;2\n12.500;4\n", "", "may mark thousands"),
        ('a,y\n950,1\n"1,200",2\n"12,500",4\n', "", "--thousands"),
        (CLEAN + "1,200,1,1,1,1\n", "", "needs quotes"),
        ("a,y,y\n1,2,2\n", "", "two columns named 'y'"),
        ("a,y\nx,1\nx,2\nz,3\nTotal,6\n", "", "says 'Total'"),
        ("id,y\n" + "".join(f"k{i},{i}\n" for i in range(20)), "", "'id' has 20 different values"),
        ("day,y\n" + "2026-01-05,1\n2026-01-06,2\n" * 5, "", "'day' holds dates"),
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


FRAME = oracle.frame()[["x", "region", "small", "exposure", "count"]]
OPTIONS = ["--target", "count", "--loss", "poisson", "--offset", "log(exposure)", "--categorical", "small"]


def command(*words):
    return CliRunner().invoke(app, list(map(str, words)))


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
@pytest.mark.parametrize("large", [False, True])
def test_fit_then_predict_on_a_glob(tmp_path, monkeypatch, suffix, large):
    monkeypatch.setattr(files, "LARGE_BYTES", 0 if large else 1e9)
    monkeypatch.setattr(reservoir, "SAMPLE_BYTES", 8000)
    frame = FRAME.sort_values("region", ignore_index=True)
    frame.loc[4, "x"] = None
    for index, part in enumerate([frame[:100], frame[100:][frame.columns[::-1]]]):
        getattr(part, f"to_{suffix}")(tmp_path / f"part{index}.{suffix}", index=False)
    data, model = tmp_path / f"part*.{suffix}", tmp_path / "model.json"
    result = command("fit", data, *OPTIONS, "--json", "--out", model)
    expected = jaxgd.fit_formula("count ~ x + region + C(small)", frame.dropna(), "poisson", offset="log(exposure)")
    found = json.loads(result.stdout)
    assert "1 row with a missing value" in result.stderr
    assert found["converged"] and found["names"][-3:] == ["small[T.9]", "small[T.10]", "small[T.11]"]
    assert [*found["estimate"], found["value"]] == pytest.approx([*expected.params, expected.value], abs=1e-6)
    assert found["stderr"] == pytest.approx(expected.summary().stderr, rel=1e-5)

    predicted = pd.read_csv(io.StringIO(command("predict", model, data, "--keep", "region").stdout))
    assert predicted.region.tolist() == frame.region.tolist()
    assert predicted.prediction.tolist() == pytest.approx(
        expected.predict(frame, missing="drop"), nan_ok=True, rel=1e-5
    )
    assert jaxgd.load(model).predict(frame[5:]) == pytest.approx(predicted.prediction[5:].tolist())
    frame.assign(prediction=1).to_csv(tmp_path / "scored.csv", index=False)
    again = command("predict", model, tmp_path / "scored.csv", "--keep", "prediction").stdout
    assert again.startswith("kept_prediction,prediction\n1,")


def test_a_formula_clusters_and_a_loss_from_a_file(tmp_path):
    FRAME.to_csv(tmp_path / "a.csv", index=False)
    (tmp_path / "mine.py").write_text("import jax.numpy as jnp\nprint(1)\ndef f(eta, y): return jnp.exp(eta) - y * eta")
    words = ["--formula", "count ~ x * region", "--loss", f"{tmp_path / 'mine.py'}:f", "--clusters", "small", "--json"]
    expected = jaxgd.fit_formula("count ~ x * region", FRAME, "poisson").summary(clusters="small")
    assert json.loads(command("fit", tmp_path / "a.csv", *words).stdout)["stderr"] == pytest.approx(expected.stderr)


def test_thousands_marks_once_named(tmp_path):
    (tmp_path / "a.csv").write_text("a;y\n950;1,9\n1.200;2,4\n12.500,5;25,001\n")
    found = json.loads(command("fit", tmp_path / "a.csv", "--target", "y", "--thousands", ".", "--json").stdout)
    assert found["estimate"] == pytest.approx([0, 0.002], abs=1e-9)


def test_labels_stay_text_and_a_failure_leaves_the_output(tmp_path):
    FRAME.assign(y=np.where(FRAME["count"] > 1, "=1+1", "no"))[["x", "region", "y"]].to_csv(tmp_path / "a.csv")
    model, out = tmp_path / "model.json", tmp_path / "out.csv"
    assert command("fit", tmp_path / "a.csv", "--target", "y", "--loss", "logistic", "--out", model).exit_code == 0
    assert command("predict", model, tmp_path / "a.csv", "--out", out).exit_code == 0
    assert set(pd.read_csv(out).label) == {"'=1+1", "no"}
    before = model.read_bytes(), out.read_bytes()
    (tmp_path / "b.csv").write_text("x,region,y\n1,mars,no\n")
    assert "'mars'" in command("predict", model, tmp_path / "b.csv", "--out", out).stderr
    assert command("fit", tmp_path / "b.csv", "--target", "y", "--loss", "logistic", "--out", model).exit_code == 1
    assert "itself" in command("predict", model, tmp_path / "a.csv", "--out", tmp_path / "a.csv").stderr
    assert (model.read_bytes(), out.read_bytes()) == before


def test_the_command_keeps_compiled_code_in_a_private_folder(tmp_path):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("JAX_")}
    words = [sys.executable, "-m", "jaxgd", "fit", "boston", "--target", "MEDV", "--cov", "bootstrap"]
    subprocess.run(words, env=environment | {"XDG_CACHE_HOME": str(tmp_path)}, check=True, capture_output=True)
    assert (tmp_path / "jaxgd").stat().st_mode & 0o777 == 0o700 and any((tmp_path / "jaxgd").iterdir())


def test_codes_inside_c_stay_as_written(tmp_path):
    (tmp_path / "a.csv").write_text("code,y\n" + "1.1,1\n1.10,3\n2,8\n" * 2 + "2.0,8\n")
    words = ["--formula", "y ~ C(code, contr.treatment(2))", "--out", tmp_path / "m.json"]
    assert "code, contr.treatment(2))[T.2" not in command("fit", tmp_path / "a.csv", *words).stdout
    lines = command("predict", tmp_path / "m.json", tmp_path / "a.csv").stdout.split()
    assert list(map(float, lines[1:4])) == pytest.approx([1, 3, 8])
