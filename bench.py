"""Timings and accuracy of convexfit, each compared with a baseline measured in the same run.

With no options it benchmarks the sizes of the paper's Table 1, in about a minute. Compilation is not timed.
"""

from __future__ import annotations

import argparse
import csv
import io
import itertools
import os
import re
import subprocess
import sys
import tempfile
import time
import timeit
import warnings
from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numba
import numpy as np

import convexfit as cf
from convexfit import Array

BENCHMARK_OPTIONS: dict[str, Any] = {"lam": 0.01, "standardize": False, "tol": 1e-3}


# ==================================================================================================
# Data
# ==================================================================================================


def make_bowl(n: int, d: int, seed: int = 0, noise: float = 0.3) -> tuple[Array, Array]:
    """Return centred (X, y): |x|² on [-1, 1]^d at unit variance, plus Gaussian noise of std `noise`."""
    rng = np.random.default_rng(seed)
    X = rng.uniform(-1, 1, (n, d))
    bowl = (X**2).sum(axis=1)
    y = (bowl - bowl.mean()) / bowl.std() + noise * rng.standard_normal(n)
    return X - X.mean(axis=0), y - y.mean()


def make_shaped_data(shape: str, n: int, d: int, seed: int = 11) -> tuple[Array, Array]:
    """Return (X, y) for `shape`, one of `SHAPES`. The variance of y is about 1."""
    rng = np.random.default_rng(seed)
    X = {
        "skewed": rng.lognormal(0, 1, (n, d)),
        "correlated": rng.standard_normal((n, 1)) + 0.1 * rng.standard_normal((n, d)),
        "grid": rng.integers(-5, 6, (n, d)) / 5,
    }.get(shape, rng.uniform(-1, 1, (n, d)))
    y = {
        "log-sum-exp": np.logaddexp.reduce(3 * X @ rng.standard_normal((d, 5)), axis=1),
        "few features": np.abs(X[:, 0]) + X[:, -1] ** 2,
        "pure noise": rng.standard_normal(n),
    }.get(shape, np.linalg.norm(X, axis=1))
    return X, y / y.std() + (shape != "no noise") * 0.3 * rng.standard_normal(n)


SHAPES = ("norm", "log-sum-exp", "few features", "skewed", "correlated", "grid", "no noise", "pure noise")


def make_production_data(n: int) -> tuple[Array, Array]:
    """Return two inputs and their Cobb-Douglas output, with additive Gaussian noise."""
    rng = np.random.default_rng(0)
    X = rng.uniform(1, 10, (n, 2))
    return X, X[:, 0] ** 0.3 * X[:, 1] ** 0.5 + 0.4 * rng.standard_normal(n)


def make_firms(n: int) -> tuple[Array, Array]:
    """Return four log-normal inputs and their Cobb-Douglas output, with noise and inefficiency."""
    rng = np.random.default_rng(0)
    X = np.exp(0.6 * rng.standard_normal((n, 4)) + 0.6 * rng.standard_normal((n, 1)))
    log_errors = 0.1 * rng.standard_normal(n) - 0.2 * np.abs(rng.standard_normal(n))
    return X, (X ** [0.3, 0.2, 0.2, 0.2]).prod(axis=1) * np.exp(log_errors)


def make_one_hot_data(n: int, seed: int = 0) -> tuple[Array, Array]:
    """Return 4 numeric and 12 one-hot features of 8 levels, and a binary label that depends on 3 of them."""
    rng = np.random.default_rng(seed)
    numeric, categories = rng.standard_normal((n, 4)), rng.integers(0, 8, (n, 12))
    score = numeric[:, 0] + (categories[:, 0] < 4) - (categories[:, 1] < 3) + 0.5 * rng.standard_normal(n)
    return np.c_[numeric, np.eye(8)[categories].reshape(n, -1)], score > 0


def make_grouped_data(n: int, groups: int) -> tuple[Array, Array]:
    """Return `make_bowl(n, 2)` with a dummy column and a random offset of y for each of `groups` groups."""
    X, y = make_bowl(n, 2)
    rng = np.random.default_rng(1)
    group = rng.integers(0, groups, n)
    return np.c_[X, np.eye(groups)[group]], y + rng.standard_normal(groups)[group]


PLANES = np.random.default_rng(7).standard_normal((5, 6))


# Convex functions, as (feature count, whether X is normal or else uniform, function, relative noise).
TEST_FUNCTIONS: dict[str, tuple[int, bool, Callable[[Array], Any], float]] = {
    "curve": (1, False, lambda X: np.exp(2 * X[:, 0]), 0.3),
    "bowl 2": (2, False, lambda X: (X**2).sum(axis=1), 0.3),
    "bowl 8": (8, False, lambda X: (X**2).sum(axis=1), 0.3),
    "plane": (5, True, lambda X: X.sum(axis=1), 0.5),
    "two ridges": (5, True, lambda X: X[:, :3].sum(axis=1) ** 2 + np.abs(X[:, 3] - X[:, 4]), 0.3),
    "l1 norm": (4, True, lambda X: np.abs(X).sum(axis=1), 0.3),
    "max-affine": (4, False, lambda X: (X @ PLANES[1:] + PLANES[0] / 2).max(axis=1), 0.3),
    "half bowl": (6, True, lambda X: (np.maximum(X, 0) ** 2).sum(axis=1), 0.2),
    "Cobb-Douglas": (3, False, lambda X: -((X + 1.2) ** 0.3).prod(axis=1), 0.4),
}


# ==================================================================================================
# Baselines: the paper's ADMM in plain NumPy, and general-purpose solvers
# ==================================================================================================


def find_prox_threshold(V: Array, weight: float) -> Any:
    """Return, per column of `V`, the threshold L >= 0 at which sum(max(|V| - L, 0)) equals `weight`."""
    descending = -np.sort(-np.abs(V), axis=0)
    count = np.arange(1, len(V) + 1)[:, None]
    return np.maximum(((descending.cumsum(axis=0) - weight) / count).max(axis=0), 0)


def iterate_dense_admm(X: Array, y: Array, lam: float, rho: float) -> Iterator[tuple[Array, Array]]:
    """Yield (fitted values, slopes) of the all-pairs ADMM. X must be centred."""
    n, d = X.shape
    inverse = np.linalg.inv(X.T @ X + np.eye(d) + n * X[:, :, None] * X[:, None, :])

    def solve_slopes(rhs: Array) -> Any:
        return np.einsum("ikl,il->ik", inverse, rhs)

    U, Z = np.c_[X, np.ones(n)], solve_slopes(X)
    P = np.concatenate([inverse, -Z[:, :, None]], axis=2)
    cross = n * np.einsum("ik,ikl->il", X, P) @ U.T
    core = np.vstack([P.sum(axis=0), -np.einsum("ik,ikl->l", X, P)])
    diagonal = 2 / (n * rho) + 2 * n - n**2 * (X * Z).sum(axis=1)
    schur = np.linalg.inv(np.diag(diagonal) - 2 - cross - cross.T - U @ core @ U.T)

    s, alpha = np.zeros((2, n, n))
    p, eta = np.zeros((2, n, d))
    while True:
        m = s + alpha
        row_sums = m.sum(axis=1)
        theta = p - eta + row_sums[:, None] * X - m @ X
        t = solve_slopes(theta)
        xt = (X * t).sum(axis=1)
        constraint_rhs = n * xt + X @ t.sum(axis=0) - xt.sum() + m.sum(axis=0) - row_sums
        f = schur @ (2 * y / (n * rho) + constraint_rhs)
        A = solve_slopes(theta + (n * f - f.sum())[:, None] * X + f @ X)
        violation = A @ X.T + (f - (A * X).sum(axis=1))[:, None] - f
        s = np.maximum(-violation - alpha, 0)
        threshold = find_prox_threshold(A + eta, lam / rho)
        p = np.clip(A + eta, -threshold, threshold)
        alpha += s + violation
        eta += A - p
        yield f, A


@cache
def estimate_published_run_seconds(n: int, d: int, sample_count: int = 60) -> float:
    """Estimate the time of the paper's default run (n iterations) from `sample_count` iterations."""
    iterates = iterate_dense_admm(*make_bowl(n, d), lam=0.01, rho=0.01 / n)
    next(iterates)
    times = []
    for _ in range(sample_count):
        start = time.perf_counter()
        next(iterates)
        times.append(time.perf_counter() - start)
    return n * float(np.median(times))


def estimate_numpy_evaluation_seconds(n: int, d: int, sample_count: int = 2048) -> float:
    """Estimate NumPy's time to evaluate n planes at n points, with the fastest of three block sizes."""
    rng = np.random.default_rng(0)
    planes, points = rng.standard_normal((d + 1, n)), rng.standard_normal((sample_count, d + 1))
    times = []
    for block_size in (8, 32, 128) * 2:
        start = time.perf_counter()
        for offset in range(0, sample_count, block_size):
            (points[offset : offset + block_size] @ planes).max(axis=1)
        times.append(time.perf_counter() - start)
    return min(times) * n / sample_count


def solve_with_peer(peer: str, X: Array, y: Array, lam: float) -> tuple[float, float]:
    """Return the seconds and objective of Clarabel or OSQP on the full QP over values, slopes and L."""
    from scipy import sparse

    n, d = X.shape
    i, j = np.nonzero(~np.eye(n, dtype=bool))
    entries = np.c_[np.ones(len(i)), -np.ones(len(i)), X[j] - X[i]].ravel()
    columns = np.c_[i, j, n + d * i[:, None] + np.arange(d)].ravel()
    rows = np.repeat(np.arange(len(i)), d + 2)
    convexity_rows = sparse.coo_matrix((entries, (rows, columns)), (len(i), n + n * d + d))
    slopes = sparse.eye(n * d, convexity_rows.shape[1], n)
    slope_bounds = sparse.vstack([sparse.eye(d, convexity_rows.shape[1], n + n * d)] * n)
    A = sparse.vstack([convexity_rows, slopes - slope_bounds, -slopes - slope_bounds], format="csc")
    P = sparse.diags(np.r_[np.full(n, 2 / n), np.zeros(n * d + d)], format="csc")
    q, zero = np.r_[-2 * y / n, np.zeros(n * d), np.full(d, lam)], np.zeros(A.shape[0])
    if peer == "clarabel":
        seconds, value = solve_with_clarabel(P, q, A)
    else:
        import osqp

        start, solver = time.perf_counter(), osqp.OSQP()
        solver.setup(P, q, A, zero - np.inf, zero, verbose=False, eps_abs=1e-6, eps_rel=1e-6, time_limit=60)
        value, seconds = solver.solve(raise_error=False).info.obj_val, time.perf_counter() - start
    return seconds, float(value + np.mean(y**2))


def solve_with_clarabel(P: Any, q: Array, A: Any) -> tuple[float, float]:
    """Return the seconds elapsed and the minimum of x·Px / 2 + q·x subject to Ax <= 0."""
    import clarabel

    start, settings = time.perf_counter(), clarabel.DefaultSettings()
    settings.verbose, settings.tol_gap_abs, settings.tol_gap_rel = False, 1e-7, 1e-6
    cones = [clarabel.NonnegativeConeT(A.shape[0])]
    value = clarabel.DefaultSolver(P, q, A, np.zeros(A.shape[0]), cones, settings).solve().obj_val
    return time.perf_counter() - start, value


def solve_curve_with_clarabel(x: Array, y: Array) -> float:
    """Return the seconds for a univariate convex fit at lam=0, constraining only adjacent points."""
    from scipy import sparse

    order, n = np.argsort(x), len(x)
    spacing = np.diff(x[order])
    left_weight = spacing[1:] / (spacing[:-1] + spacing[1:])
    A = sparse.diags([-left_weight, np.ones(n - 2), left_weight - 1], [0, 1, 2], (n - 2, n), format="csc")
    return solve_with_clarabel(sparse.eye(n, format="csc"), -y[order], A)[0]


# ==================================================================================================
# Timing, reporting and CSV input
# ==================================================================================================


def measure_seconds(function: Callable[[], Any]) -> tuple[float, Any]:
    """Return the minimum time and the result of `function`, called 5 times or until 3 s have elapsed."""
    times: list[float] = []
    while len(times) < 5 and sum(times) < 3:
        start = time.perf_counter()
        result = function()
        times.append(time.perf_counter() - start)
    return min(times), result


def compile_kernels(large: bool = False) -> None:
    print("Compiling, or loading from the cache ...", file=sys.stderr)
    for n, d in ((50, 1), (50, 10), (6000, 10)):
        cf.fit_convex(*make_bowl(n, d), lam=0.01, tol=0.1)
    if large:
        cf.fit_convex(*make_bowl(200_000, 2), lam=0.01, tol=0.1)
    cf.fit_convex(*make_bowl(50, 3), lam=0, linear=[2])


def print_heading(title: str) -> None:
    print(f"\n{title:52}{'seconds':>9}{'times faster':>14}  than the published run at n=1,000")


def report_timing(label: str, seconds: float, d: int = 8, note: object = "") -> None:
    """Print `seconds`, and the speedup over the published run with `d` features."""
    print(
        f"{label:52}{seconds:9.3f}{estimate_published_run_seconds(1000, d) / seconds:14.3g}  {note}",
        flush=True,
    )


def report_fit(label: str, fit: Callable[[], Any], d: int = 8) -> None:
    seconds, fitted = measure_seconds(fit)
    report_timing(label, seconds, d, f"gap {fitted.info.gap:.1e}" if getattr(fitted, "info", None) else "")


def print_rows(rows: Iterable[tuple[str, Any]], width: int, format_spec: str) -> None:
    """Print each (label, values) of `rows` as it is generated, then each column's geometric mean."""

    def print_row(label: str, row: Any) -> Any:
        print(f"{label:{width}}" + "".join(f"{value:{format_spec}}" for value in row), flush=True)
        return row

    print_row("geometric mean", np.exp(np.log([print_row(*row) for row in rows]).mean(axis=0)))


# A number with optional sign, separators or symbols, such as "-1.5", "1,5", "$1026.24" or "12%".
FORMATTED_NUMBER = r"\W*\d[-+\d.,'\seE]*\W*"


def read_table(path: Path) -> Any:
    """Return the non-empty rows of the delimited UTF-8 file `path`, whose first row must be the header."""
    pandas = import_module("pandas")
    header_fix = "remove any title rows, and start the file with one header row that names every column"
    try:
        with warnings.catch_warnings():
            # With index_col=False, pandas accepts a trailing delimiter, but truncates excess fields.
            warnings.simplefilter("error", pandas.errors.ParserWarning)
            if not (text := path.read_text("utf-8-sig")).strip():
                raise ValueError(f"{path} is empty: expected a header, and then rows of numbers")
            options = {"index_col": False, "skipinitialspace": True, "keep_default_na": False}
            source = io.StringIO(text.lstrip("\n"))
            table = pandas.read_csv(source, sep=None, engine="python", na_values=[""], **options)
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text: save it as UTF-8 CSV ({error})") from error
    except pandas.errors.ParserWarning as error:
        raise ValueError(
            f"{path}: a row has more fields than the first row: remove the excess fields, or {header_fix}"
        ) from error
    except (pandas.errors.ParserError, csv.Error) as error:
        raise ValueError(f"{path}: {error}: check the quotes and field counts, or {header_fix}") from error
    table = table.dropna(how="all").rename(columns=str.strip)
    if table.empty:
        raise ValueError(f"{path} has a header, but no rows")
    if not any(re.fullmatch(FORMATTED_NUMBER, str(value)) for value in table.iloc[0]):
        raise ValueError(
            f"{path}: the row after {list(table)} has no numbers: remove units rows, {header_fix}"
        )
    if numeric_names := [name for name in table if re.fullmatch(FORMATTED_NUMBER, name)]:
        raise ValueError(
            f"{path}: the first row contains the number {numeric_names[0]!r}: "
            "add a header row with non-numeric column names"
        )
    if table.columns.has_duplicates:
        raise ValueError(f"{path}: the header {list(table)} has duplicate names: rename the columns")
    return table


def read_csv(path: Path, target: str | None = None) -> tuple[Any, Any]:
    """Return the features and `target` (default: the last numeric column) of a delimited file.

    An unnamed first column (a row index) and text columns are dropped, with a message on stderr.
    Any other column that is unnamed, or has a missing or non-numeric value, raises ValueError.
    """
    pandas, table = import_module("pandas"), read_table(path)
    target_candidates = [
        name for name in table if table[name].astype(str).str.contains(r"\d|^True$|^False$").any()
    ]
    for name in list(table):
        column, is_unnamed = table[name], name.startswith("Unnamed: ")
        values, numbers = column.dropna().astype(str), pandas.to_numeric(column, errors="coerce")
        is_text = numbers.isna().all() and not values.str.fullmatch(FORMATTED_NUMBER).any()
        # Dropping a last column such as "12 kg" would make another column the default target.
        is_target = name == (target or target_candidates[-1])
        if not is_target and (is_text or name.startswith("Unnamed: 0")):
            del table[name]
            reason = "has no numeric values" if is_text else "is a row index: name it to keep it"
            if not is_unnamed or len(values):  # A trailing delimiter needs no message.
                print(f"{path.name}: dropping column {name!r}, which {reason}", file=sys.stderr)
        elif is_unnamed and name != target:
            raise ValueError(f"{path}: column {name!r} has values but no header: name it or remove it")
        elif len(invalid := column[~np.isfinite(numbers.astype(float))]):
            value = invalid.iloc[0]
            problem = "has a missing value" if pandas.isna(value) else f"contains {str(value)!r}"
            raise ValueError(
                f"{path}: column {name!r} {problem} in data row {invalid.index[0] + 1}: "
                "write a finite number such as 1026.24, or remove the row or column"
                + (", or select another target with --target" if is_target else "")
            )
        else:
            table[name] = numbers
    if table.shape[1] < 2 or target not in (None, *table):
        raise ValueError(f"{path}: expected features and {target or 'a target'}, but found {list(table)}")
    if len(table) > 2 and np.allclose(table.iloc[:-1].sum(), table.iloc[-1].astype(float), atol=0):
        print(
            f"{path.name}: the last row is the sum of the others: remove it if it is a total", file=sys.stderr
        )
    y = table.pop(target or table.columns[-1])
    return table, y


# ==================================================================================================
# Benchmarks
# ==================================================================================================


def benchmark_table_one() -> None:
    """Time the paper's sizes. Its runs take n iterations; excess is over the lower bound at tol=1e-6."""
    print(f"n=1000, lam=0.01, tol=1e-3, {numba.get_num_threads()} threads")
    print(f"{'':4}{'fit_convex':>27}{'published run':>22}{'paper_admm':>22}")
    print(f"{'d':>4}{'seconds':>9}{'gap':>9}{'× faster':>9}" + f"{'seconds':>13}{'excess':>9}" * 2)
    cf.paper_admm(*make_bowl(1000, 2), 0.01, 1)
    for d in (2, 4, 8, 16, 32):
        X, y = make_bowl(1000, d)
        seconds, f = measure_seconds(partial(cf.fit_convex, X, y, **BENCHMARK_OPTIONS))
        reference: Any = cf.fit_convex(X, y, 0.01, standardize=False, tol=1e-6)
        optimum = reference.info.lower_bound
        values, slopes = next(itertools.islice(iterate_dense_admm(X, y, 0.01, 1e-5), 999, None))
        dense = cf.ConvexFunction(slopes, values - (slopes * X).sum(axis=1))
        objective = np.mean((dense(X) - y) ** 2) + 0.01 * np.abs(slopes).max(axis=0).sum()
        start = time.perf_counter()
        paper: Any = cf.paper_admm(X, y, 0.01, 1000, rho=1e-5, average=False)
        paper_seconds, published_seconds = (
            time.perf_counter() - start,
            estimate_published_run_seconds(1000, d),
        )
        print(
            f"{d:4}{seconds:9.4f}{f.info.gap:9.1e}{published_seconds / seconds:9.0f}"
            f"{published_seconds:13.2f}{objective / optimum - 1:9.1%}"
            f"{paper_seconds:13.2f}{paper.info.objective / optimum - 1:9.1%}",
            flush=True,
        )


def benchmark_sizes(n: int) -> None:
    """Time convex and DC fits of `make_bowl` data with `n` rows."""
    print_heading(f"n={n:,}")
    feature_counts = {1000: (2, 4, 8, 16, 32), 10_000: (1, 2, 4, 10), 100_000: (2, 4, 10)}  # by maximum n
    for d in next((counts for max_rows, counts in feature_counts.items() if n <= max_rows), (1, 2)):
        report_fit(f"convex, d={d}", partial(cf.fit_convex, *make_bowl(n, d), **BENCHMARK_OPTIONS), d)
        if n <= 10_000:
            report_fit(f"DC, d={d}", partial(cf.fit_dc, *make_bowl(n, d), **BENCHMARK_OPTIONS), d)


def benchmark_features() -> None:
    """Time the other entry points: defaults, options, estimators, evaluation and online learners."""
    print_heading("n=1000 and d=8, unless stated")
    X, y = make_bowl(1000, 8)
    report_fit("fit_convex, all defaults", partial(cf.fit_convex, X, y))
    report_fit("ConvexRegressor, all defaults", partial(cf.ConvexRegressor().fit, X, y))
    frontier = partial(cf.fit_convex, *make_production_data(500), 0, concave=True, monotone=1, tol=1e-6)
    report_fit("lam=0, concave, increasing, n=500, d=2", frontier, 2)
    options: list[dict[str, Any]] = [{"monotone": 1}, {"max_slope": 0.5}, {"concave": True}]
    for option in options:
        report_fit(str(option), partial(cf.fit_convex, X, y, **BENCHMARK_OPTIONS, **option))
    report_fit("fit_smooth, all defaults", partial(cf.fit_smooth, X, y))
    wide_data = make_bowl(1000, 200)
    report_fit(
        "compress to 20 pieces, d=200", partial(cf.fit_convex(*wide_data, 0.01).compress, wide_data[0], 20)
    )

    rng = np.random.default_rng(0)
    A, points = rng.standard_normal((2, 10_000, 10))
    b, x, w = rng.standard_normal(10_000), points[0], np.zeros(10)
    large_function, small_function, learner = (
        cf.ConvexFunction(A, b),
        cf.ConvexFunction(A[:100], b[:100]),
        cf.OnlineGradientDescent(10),
    )
    print(f"\n{'microseconds':46}{'convexfit':>9}{'NumPy':>9}")
    seconds = measure_seconds(partial(large_function, points))[0]
    print(f"{'f(X), 10,000 pieces and points, d=10':46}{seconds * 1e6:9.0f}", end="")
    print(f"{estimate_numpy_evaluation_seconds(10_000, 10) * 1e6:9.0f}")
    calls: dict[str, list[Callable[[], Any]]] = {
        "f(x), 100 pieces, d=10": [
            lambda: small_function(x),
            lambda: (small_function.slopes @ x + small_function.intercepts).max(),
        ],
        "OnlineGradientDescent.update, d=10": [lambda: learner.update(x), lambda: w - 0.1 * x],
    }
    for label, pair in calls.items():
        print(f"{label:46}" + "".join(f"{min(timeit.repeat(call, number=1000)) * 1e3:9.2f}" for call in pair))


def benchmark_latency() -> None:
    """Time default calls on large or ill-conditioned data, and start-up with a cold and a warm cache."""
    print_heading("All defaults, unless stated")
    X, y = make_bowl(100_000, 1)
    seconds = measure_seconds(partial(cf.fit_convex, X, y, 0))[0]
    comparison = ""
    if find_spec("clarabel"):
        comparison = f"{solve_curve_with_clarabel(X[:, 0], y) / seconds:.0f} times faster than Clarabel"
    report_timing("d=1, n=100,000, lam=0", seconds, note=comparison)
    curves = [make_bowl(4 + seed % 7, 1, seed) for seed in range(500)]
    x = np.linspace(-1, 1, 100_000)
    jobs: dict[str, Callable[[], Any]] = {
        "500 curves of 4 to 10 points": lambda: [cf.fit_convex(*curve) for curve in curves],
        "x³ with no noise, n=100,000": partial(cf.fit_convex, x, x**3),
        "quantile, d=1, n=20,000": partial(cf.fit_convex, *make_bowl(20_000, 1), loss="quantile", tau=0.9),
        "d=4, n=100,000": partial(cf.fit_convex, *make_bowl(100_000, 4)),
        "500 linear dummies, n=5,000": partial(
            cf.fit_convex, *make_grouped_data(5000, 500), linear=range(2, 502)
        ),
        "d=12,000, n=20": partial(cf.fit_convex, *make_bowl(20, 12_000)),
        "fit_frontier, d=4, n=20,000": partial(cf.fit_frontier, *make_firms(20_000), "production"),
        "fit_bregman, 100 one-hot columns, n=2,250": partial(cf.fit_bregman, *make_one_hot_data(2250)),
        "fit_smooth, d=10, n=1,000,000": partial(cf.fit_smooth, *make_shaped_data("norm", 1_000_000, 10)),
    }
    for label, job in jobs.items():
        report_fit(label, job)
    for n, d in ((1000, 1), (1000, 8), (8000, 8)):
        script = f"import bench; bench.cf.fit_convex(*bench.make_bowl({n}, {d}), **{BENCHMARK_OPTIONS})"
        with tempfile.TemporaryDirectory() as cache_directory:
            env = os.environ | {"NUMBA_CACHE_DIR": cache_directory}
            for state in ("cold cache", "warm cache"):
                start = time.perf_counter()
                subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parent, env=env, check=True)
                report_timing(f"import and fit, n={n}, d={d}, {state}", time.perf_counter() - start)


def benchmark_sweep(n: int) -> None:
    """Time each model on `n` rows over a grid of noise and lam. A 10x jump between cells is a defect."""
    noises = (0, 1e-6, 0.01, 0.3, 1000)
    lams = (0, 1e-5, 1e-3, 0.1, "auto")
    fits: dict[str, tuple[Callable[..., Any], Iterable[Any]]] = {
        "convex": (cf.fit_convex, lams),
        "quantile": (partial(cf.fit_convex, loss="quantile", tau=0.9), lams),
        "expectile": (partial(cf.fit_convex, loss="expectile", tau=0.9), lams),
        "DC": (cf.fit_dc, lams),
        "Bregman": (lambda X, y, lam: cf.fit_bregman(X, y > np.median(y), lam), lams[2:]),
        "envelope": (partial(cf.fit_convex, side="below"), ["auto"]),
        "smooth": (cf.fit_smooth, ["auto"]),
        "frontier": (
            lambda X, y, _: cf.fit_frontier((X + 2) ** 2, np.exp(y / y.std() / 5 + X.sum(axis=1)), "cost"),
            [0],
        ),
    }
    print(
        f"\n{f'n={n:,}: seconds, at noise std':34}" + "".join(f"{noise:9g} " for noise in noises), " * warned"
    )
    for (name, (fit, settings)), d in itertools.product(fits.items(), (1, 3)):
        for lam in settings:
            print(f"{name:10} d={d}  lam={lam!s:14}", end="")
            for noise in noises:
                with warnings.catch_warnings(record=True) as caught:
                    warnings.simplefilter("ignore")
                    warnings.simplefilter("always", cf.ConvergenceWarning)
                    start = time.perf_counter()
                    fit(*make_bowl(n, d, noise=noise), lam)
                print(f"{time.perf_counter() - start:9.3f}{'*' if caught else ' '}", end="", flush=True)
            print()


def benchmark_iterations() -> None:
    """Print mean iteration counts over five seeds. They are deterministic, so they suit step-size tuning."""
    models: dict[str, Callable[..., Any]] = {
        "convex": partial(cf.fit_convex, lam=0.003),
        "lam=0": partial(cf.fit_convex, lam=0, monotone=1),
        "capped": partial(cf.fit_convex, lam=0, max_slope=2),
        "quantile": partial(cf.fit_convex, lam=0.003, loss="quantile", tau=0.9),
        "DC": partial(cf.fit_dc, lam=0.003),
        "Bregman": lambda X, y: cf.fit_bregman(X[:100], y[:100] > np.median(y), 0.03),
    }
    print(f"\n{'mean iterations, n=400':24}" + "".join(f"{name:>10}" for name in models))

    def compute_row(shape: str, d: int) -> tuple[str, Any]:
        datasets = [make_shaped_data(shape, 400, d, seed) for seed in range(5)]
        return f"{shape}, d={d}", [
            np.mean([fit(*data).info.n_iter for data in datasets]) for fit in models.values()
        ]

    print_rows(
        (compute_row(shape, d) for shape in ("norm", "skewed", "correlated", "no noise") for d in (2, 6)),
        24,
        "10.0f",
    )


def benchmark_test_functions(n: int) -> None:
    """Print the test error of each default fit of `n` rows on `TEST_FUNCTIONS`, averaged over five seeds."""
    print(
        f"\n{f'n={n}: error of':18}{'fit_convex':>20}{'fit_smooth':>20}\n{'':18}"
        + f"{'values':>10}{'slopes':>10}" * 2
    )

    def compute_row(name: str) -> tuple[str, Any]:
        runs = [
            [compute_errors(fit, name, n, seed) for fit in (cf.fit_convex, cf.fit_smooth)]
            for seed in range(5)
        ]
        return name, np.mean(runs, axis=0).ravel()

    print_rows(map(compute_row, TEST_FUNCTIONS), 18, "10.3f")


def benchmark_shapes(n: int) -> None:
    """For each of `SHAPES`, report the slowest fit over lam = 1e-4 to 0.1 and d = 2, 4 and 8."""
    models: dict[str, Callable[..., Any]] = {
        "convex": cf.fit_convex,
        "quantile": partial(cf.fit_convex, loss="quantile", tau=0.9),
        "DC": cf.fit_dc,
    }
    for model, fit in models.items():
        print_heading(f"{model}, n={n:,}, tol=1e-3: slowest case")
        for shape in SHAPES:
            runs = []
            for d, lam in itertools.product((2, 4, 8), (1e-4, 1e-3, 1e-2, 1e-1)):
                start = time.perf_counter()
                gap = fit(*make_shaped_data(shape, n, d), lam, tol=1e-3).info.gap
                runs.append((time.perf_counter() - start, d, lam, gap))
            seconds, d, lam, gap = max(runs)
            median = np.median([run[0] for run in runs])
            report_timing(f"{shape}, d={d}, lam={lam:g}", seconds, d, f"gap {gap:.1e}, median {median:.3f} s")


def compute_errors(fit: Callable[..., Any], name: str, n: int, seed: int) -> tuple[float, float]:
    """Return the test RMS error of `fit` over the true function's std, and its relative gradient error."""
    (d, is_normal, true_function, noise), rng = TEST_FUNCTIONS[name], np.random.default_rng(seed)
    points = rng.standard_normal((n + 3000, d)) if is_normal else rng.uniform(-1, 1, (n + 3000, d))
    X, X_test = points[:n], points[n:]
    f = fit(X, true_function(X) + noise * true_function(X_test).std() * rng.standard_normal(n))
    slopes = (
        np.transpose(
            [true_function(X_test + step) - true_function(X_test - step) for step in 1e-5 * np.eye(d)]
        )
        / 2e-5
    )
    error = np.sqrt(np.mean((f(X_test) - true_function(X_test)) ** 2)) / true_function(X_test).std()
    return float(error), float(np.linalg.norm(f.subgradient(X_test) - slopes) / np.linalg.norm(slopes))


def benchmark_csv(path: Path, target: str | None) -> None:
    X, y = read_csv(path, target)
    published_seconds = estimate_published_run_seconds(1000, 8)
    print(f"{path.name}: {len(X)} rows, {X.shape[1]} features, target {y.name!r}")
    print(f"features: {', '.join(map(repr, X))}", flush=True)
    fits: list[Callable[..., Any]] = [cf.fit_convex, cf.fit_dc]
    for fit, lam in itertools.product(fits, (0.003, "auto")):
        seconds, f = measure_seconds(partial(fit, X, y, lam))
        r2 = 1 - np.var(y - f(X)) / np.var(y)
        speedup = published_seconds / seconds
        print(f"lam={lam!s:6}{seconds:8.3f} s, {speedup:.3g} times faster than the published run")
        print(f"    training R² {r2:.3f}  {f}", flush=True)


def benchmark_peers() -> None:
    installed = [peer for peer in ("clarabel", "osqp") if find_spec(peer)]
    if not installed:
        raise ValueError("neither Clarabel nor OSQP is installed: pip install '.[peers]'")
    print("n=300, lam=0.01, tol=1e-6. A negative excess means violated constraints; OSQP stops at 60 s.")
    for d, peer in itertools.product((2, 8), installed):
        X, y = make_bowl(300, d)
        convexfit_seconds, f = measure_seconds(
            partial(cf.fit_convex, X, y, 0.01, standardize=False, tol=1e-6)
        )
        peer_seconds, objective = solve_with_peer(peer, X, y, 0.01)
        excess = objective / f.info.lower_bound - 1
        print(f"d={d}: convexfit {convexfit_seconds:.4f} s, {peer} {peer_seconds:.2f} s", end=", ")
        print(f"{peer_seconds / convexfit_seconds:.0f} times faster; peer's excess {excess:.1e}", flush=True)


def cross_validate(estimator: Any, X: Array, y: Array, fold_count: int) -> float:
    """Return the mean test score. After a permutation with seed 0, row i is in fold `i % fold_count`."""
    order = np.random.default_rng(0).permutation(len(y))
    X, y, fold = np.asarray(X)[order], np.asarray(y)[order], np.arange(len(y)) % fold_count
    fits = ((estimator.fit(X[fold != k], y[fold != k]), fold == k) for k in range(fold_count))
    return float(np.mean([fitted.score(X[test], y[test]) for fitted, test in fits]))


def benchmark_accuracy(data_directory: Path) -> None:
    """Print test scores with default settings, on the README's UCI datasets in `data_directory`."""
    regression, classification = (
        "yacht aquatic fish concrete airfoil",
        "iris wine ionosphere balance wdbc transfusion",
    )
    tables = [
        ("DC regression, R², 5 folds", cf.DCRegressor(), 5, regression),
        ("Convex regression, R², 5 folds", cf.ConvexRegressor(), 5, regression),
        ("Smooth convex regression, R², 5 folds", cf.ConvexRegressor(smooth=True), 5, regression),
        ("Bregman 5-NN, accuracy, 3 folds", cf.BregmanClassifier(), 3, classification),
    ]
    for title, estimator, fold_count, names in tables:
        print(f"\n{title}")
        scores = []
        for name in names.split():
            start = time.perf_counter()
            scores.append(cross_validate(estimator, *read_csv(data_directory / f"{name}.csv"), fold_count))
            print(
                f"{name:14}{scores[-1]:7.3f}{(time.perf_counter() - start) / fold_count:8.1f} s per fit",
                flush=True,
            )
        print(f"{'mean':14}{np.mean(scores):7.3f}")
    print_heading("Default calls on real tables")
    quantile = partial(cf.fit_convex, loss="quantile", tau=0.9)
    fits: dict[str, Any] = {"convex": cf.fit_convex, "DC": cf.fit_dc, "quantile": quantile}
    for name in [*regression.split(), "power_plant"]:
        X, y = read_csv(data_directory / f"{name}.csv")
        for kind, fit in fits.items():
            report_timing(f"{name}, {len(X)} rows, {kind}", measure_seconds(partial(fit, X, y))[0])
    report_fit("Bregman, wdbc", partial(cf.fit_bregman, *read_csv(data_directory / "wdbc.csv")))


def benchmark_dask() -> None:
    """Bag fits of subsamples, on a cluster on this machine's loopback interface."""
    import joblib
    from sklearn.ensemble import BaggingRegressor
    from sklearn.model_selection import GridSearchCV

    X, y = make_bowl(1_000_000, 4)
    y_true, start = make_bowl(1_000_000, 4, noise=0)[1], time.perf_counter()
    distributed = import_module("distributed")
    cluster = distributed.LocalCluster(
        n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None
    )
    with cluster, distributed.Client(cluster), joblib.parallel_config(backend="dask"):
        search = GridSearchCV(cf.ConvexRegressor(tol=1e-3), {"lam": [1e-3, 3e-3, 1e-2]}, n_jobs=-1)
        best = search.fit(X[:5000], y[:5000]).best_estimator_
        ensemble = BaggingRegressor(
            best, n_estimators=200, max_samples=5000, bootstrap=False, n_jobs=-1, random_state=0
        )
        ensemble.fit(X, y)
    print(f"A grid search and 200 fits of 5,000 out of 1,000,000 rows: {time.perf_counter() - start:.0f} s")
    for name, model in ((f"one fit, lam={best.lam}", best), ("bagged ensemble", ensemble)):
        error = np.sqrt(np.mean((model.predict(X[-10_000:]) - y_true[-10_000:]) ** 2))
        print(f"RMS error against the noise-free function, {name}: {error:.4f}")


def plot_readme_figure(path: Path) -> None:
    import matplotlib.pyplot as plt

    figure, axes = plt.subplots(1, 3, figsize=(12, 3.4), layout="constrained")
    rng = np.random.default_rng(0)
    x, noise = rng.uniform(0, 10, 300), rng.standard_normal(300)
    y = np.sqrt(x) + 0.25 * noise
    cf.fit_convex(x, y, 0, concave=True, monotone=1, loss="quantile", tau=0.9).plot(x, y, axes[0])
    X, y = make_bowl(400, 2)
    cf.fit_convex(X, y).plot(X, y, axes[1])
    y = np.sin(x) + 0.2 * noise
    cf.fit_dc(x, y).plot(x, y, axes[2])
    titles = "Concave, increasing 90% quantile", "Convex, two features", "Difference of convex"
    for panel, title in zip(axes, titles, strict=True):
        panel.set_title(title)
    figure.savefig(path, dpi=80)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    jobs: list[tuple[str, Callable[..., None], Any, str]] = [
        ("sizes", benchmark_sizes, int, "convex and DC fits of N rows, such as 1000, 10000 or 100000"),
        (
            "sweep",
            benchmark_sweep,
            int,
            "time each model on N rows over a grid of noise and lam: try 100 1000 10000",
        ),
        ("shapes", benchmark_shapes, int, "the slowest fit of N rows for each data distribution"),
        ("features", benchmark_features, None, "defaults, options, smooth fits, evaluation and learners"),
        (
            "waits",
            benchmark_latency,
            None,
            "default calls on large or ill-conditioned data, and start-up time",
        ),
        ("iterations", benchmark_iterations, None, "iteration counts over five seeds, for step-size tuning"),
        ("truths", benchmark_test_functions, int, "test errors of fits of N rows against known functions"),
        (
            "csv",
            lambda path: benchmark_csv(path, arguments["target"]),
            Path,
            "fit the CSV file at PATH; requires pandas",
        ),
        ("peers", benchmark_peers, None, "compare with Clarabel and OSQP, if installed"),
        ("accuracy", benchmark_accuracy, Path, "the README's accuracy tables, from a directory of CSV files"),
        ("dask", benchmark_dask, None, "bag a million rows on a local Dask cluster"),
        ("picture", plot_readme_figure, Path, "regenerate the README's figure, .github/fits.png"),
    ]
    for name, _, value_type, help_text in jobs:
        values: dict[str, Any] = {
            "type": value_type,
            "nargs": "+",
            "metavar": "N" if value_type is int else "PATH",
        }
        parser.add_argument(
            f"--{name}", help=help_text, **(values if value_type else {"action": "store_true"})
        )
    parser.add_argument("--target", help="with --csv, the column to fit; by default the last")
    arguments = vars(parser.parse_args())
    compile_kernels(large=bool(arguments["sizes"] or arguments["waits"]))
    if not any(arguments.values()):
        benchmark_table_one()
    try:
        for name, job, _, _ in jobs:
            if arguments[name] is True:
                job()
            else:
                for value in arguments[name] or ():
                    job(value)
    except (OSError, ValueError, ImportError, csv.Error) as error:
        sys.exit(f"bench.py: {error}")


if __name__ == "__main__":
    main()
