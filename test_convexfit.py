"""Tests of convexfit, against known optima, Clarabel and mathematical properties.

Tests on real data read the directory CONVEXFIT_DATA (default ../shared/data) and skip if it is missing.
"""

import base64
import contextlib
import csv
import doctest
import itertools
import json
import os
import pickle
import re
import shutil
import signal
import subprocess
import sys
import threading
import time
import tracemalloc
import warnings
import zlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import clarabel
import matplotlib
import numba
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse, special, stats
from scipy.optimize import linprog, minimize

import bench
import convexfit as cf
from bench import make_bowl

matplotlib.use("Agg")
settings.register_profile("quick", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("quick")

PROJECT_DIRECTORY = Path(__file__).parent
DATA_DIRECTORY = Path(os.environ.get("CONVEXFIT_DATA", PROJECT_DIRECTORY.parent / "shared" / "data"))
FIVE_POINTS = np.arange(-2.0, 3.0)
seeds = st.integers(0, 10_000)
floats = st.floats(-100, 100)


# ==================================================================================================
# Helpers
# ==================================================================================================


WEIGHTS = np.random.default_rng(0).uniform(0.1, 3, 20)
SHAPES = [
    {},
    {"standardize": False},
    {"monotone": [1, -1]},
    {"max_slope": [0.5, np.inf], "sample_weight": WEIGHTS},
    {"concave": True, "monotone": [1, 0], "max_slope": 2.0, "sample_weight": WEIGHTS},
]
LOSSES = [{}, {"loss": "quantile", "tau": 0.8}, {"loss": "expectile", "tau": 0.2}]


def load_dataset(name):
    if not DATA_DIRECTORY.is_dir():
        pytest.skip(f"the data directory {DATA_DIRECTORY} does not exist: set CONVEXFIT_DATA")
    return [part.to_numpy(float) for part in bench.read_csv(DATA_DIRECTORY / f"{name}.csv")]


def make_sample(seed, n=20, d=2):
    """Return features with random offsets and scales, and y = a convex function + a sinusoid + noise."""
    rng = np.random.default_rng(seed)
    Z = rng.standard_normal((n, d))
    y = np.abs(Z).sum(axis=1) + Z[:, 0] + np.sin(3 * Z[:, -1]) + 0.3 * rng.standard_normal(n)
    return Z * rng.uniform(0.5, 3, d) + rng.uniform(-3, 3, d), 2 * y + 5


def make_blobs(seed, n=24, d=2, classes=3):
    rng = np.random.default_rng(seed)
    labels = np.arange(n) % classes
    return rng.standard_normal((n, d)) + 1.5 * rng.standard_normal((classes, d))[labels], labels


def make_skewed_features():
    """Return 300 rows of correlated log-normal features, 100 uniform values and 100 normal values."""
    rng = np.random.default_rng(0)
    X = np.exp(rng.standard_normal((300, 1)) + 0.3 * rng.standard_normal((300, 3)))
    return X, rng.uniform(0, 1, 100), rng.standard_normal(100)


def make_skewed_firms(n, log_std, seed=0):
    """Return two log-normal inputs, their Cobb-Douglas output, and standard normal noise."""
    rng = np.random.default_rng(seed)
    X = np.exp(log_std * rng.standard_normal((n, 1)) + 0.3 * rng.standard_normal((n, 2)))
    return X, X[:, 0] ** 0.3 * X[:, 1] ** 0.5, rng.standard_normal(n)


def make_skewed_error_data():
    rng = np.random.default_rng(0)
    x = rng.uniform(1, 5, 300)
    return x, x * np.exp(rng.exponential(0.2, 300))


def make_gpfit_examples():
    """Return (log X, log y, piece count) for the two examples of Hoburg, Kirschen and Abbeel (2016)."""
    u, rng = np.geomspace(1, 3, 101), np.random.default_rng(2)
    V, T = rng.uniform(1, 2, 1000), rng.uniform(0.2, 0.4, 1000)
    power = V**2 + 30 * V * np.exp(-(T - 0.06 * V) / 0.039)
    return (np.log(u), np.log((u**2 + 3) / (u + 1) ** 2), 3), (np.log(np.c_[V, T]), np.log(power), 4)


def make_outlier_row_data(d, outlier):
    """Return 200 noise-free rows of a convex quadratic on [1, 2]^d, with X[0] replaced by `outlier`."""
    X = np.random.default_rng(0).uniform(1, 2, (200, d))
    y = ((X - 2) ** 2).sum(axis=1)
    X[0] = outlier
    return X, y


def make_grid(*axes):
    return np.array(list(itertools.product(*axes)))


def list_labelled_pairs(labels):
    return [(q, p, labels[q] == labels[p]) for q, p in itertools.permutations(range(len(labels)), 2)]


@pytest.fixture(scope="module")
def degenerate_classification():
    """Return X with a duplicate row, string labels with a singleton class, and a fitted classifier."""
    X, codes = make_blobs(1, 20, classes=2)
    X[1], labels = X[0], np.array(["no", "yes"], object)[codes]
    labels[5] = "extra"
    return X, labels, cf.BregmanClassifier().fit(X, labels)


def make_read_only(array):
    array = np.array(array, float)
    array.flags.writeable = False
    return array


def fit_exactly(X, y, lam=0, **options):
    return cf.fit_convex(X, y, lam, **{"standardize": False, "tol": 1e-7, **options})


def fit_and_verify_stall_report(X, y, warning_pattern):
    """Return the `FitInfo` at lam=0. The fit must converge, or warn once matching `warning_pattern`."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", cf.ConvergenceWarning)
        f = cf.fit_convex(X, y, 0)
    objective = compute_objective(f, X, y, 0)
    assert f.info.objective == pytest.approx(objective, rel=1e-6)
    assert f.info.converged == (f.info.gap <= 1e-4)
    assert f.info.gap == pytest.approx(1 - f.info.lower_bound / objective, abs=1e-6)
    assert [warning.category for warning in caught] == ([] if f.info.converged else [cf.ConvergenceWarning])
    assert f.info.converged or re.search(warning_pattern, str(caught[0].message))
    return f.info


def compute_rms(errors):
    return np.sqrt(np.mean(errors**2))


def compute_curvature_and_mode_count(s, low, high):
    """Return the second differences of `s` on [low, high], and the number of their local maxima."""
    curvature = np.diff(s(np.linspace(low, high, 401)), 2)
    return curvature, np.sum((curvature[1:-1] > curvature[2:]) & (curvature[1:-1] > curvature[:-2]))


def measure_peak_megabytes(function):
    tracemalloc.start()
    function()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 1e6


def convert_options(options):
    """Return the reference solver's `options` as keywords of `_RegressionOptions`."""
    return {"part_count" if name == "parts" else name: value for name, value in options.items()}


def assert_same_function(f, g):
    assert_array_equal(f.slopes, g.slopes)
    assert_array_equal(f.intercepts, g.intercepts)


def is_bracketed(info, optimum, slack=2e-7):
    return info.lower_bound - slack * (1 + optimum) <= optimum <= info.objective + slack * (1 + optimum)


def is_certified(info, optimum, tol, constant=0):
    """Return whether the bounds in `info` contain `optimum`, and the objective is within `tol` of it."""
    return (
        is_bracketed(info, optimum)
        and info.objective - optimum <= 1.01 * tol * max(optimum, 1e-4 * constant) + 2e-7
    )


def decode_base85_zlib(text):
    return zlib.decompress(base64.b85decode("".join(text.split())))


def run_readme_recipe(index, **scope):
    """Execute the README's Python block number `index` with the variables `scope`, and return them."""
    readme = (PROJECT_DIRECTORY / "README.md").read_text("utf-8")
    exec(re.findall(r"```python\n(.*?)```", readme, re.S)[index], scope)
    return scope


def collect_public_values(value):
    """Return the public attributes of `value`, recursively, as JSON-compatible values."""
    if type(value).__module__ != "convexfit":
        return json.loads(json.dumps(value, default=lambda array: array.tolist()))
    values = {}
    for name in dir(value):
        with contextlib.suppress(ValueError):  # `knots` requires one feature.
            item = None if name[0] == "_" else getattr(value, name)
            if name[0] != "_" and (not callable(item) or type(item).__module__ == "convexfit"):
                values[name] = collect_public_values(item)
    return values


def assert_contains_values(values, expected):
    if isinstance(expected, dict):
        for name in expected:
            assert_contains_values(values[name], expected[name])
    elif np.asarray(expected).dtype == float:
        assert_allclose(values, expected, rtol=1e-12)
    else:
        assert values == expected


def run_python(script, working_directory, **env):
    """Run a script in which importing any optional package fails."""
    preamble = "import sys; sys.modules.update(scipy=None, sklearn=None, pandas=None, matplotlib=None)\n"
    command = [sys.executable, "-c", preamble + "import numpy as np\n" + script]
    result = subprocess.run(
        command, cwd=working_directory, env=os.environ | env, capture_output=True, text=True, timeout=300
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


def run_bench_main(monkeypatch, *arguments):
    """Run `bench.main` with `arguments`, without precompilation and with a published run time of 100 s."""
    monkeypatch.setattr(bench, "compile_kernels", lambda large: None)
    monkeypatch.setattr(bench, "estimate_published_run_seconds", lambda n, d: 100.0)
    monkeypatch.setattr(sys, "argv", ["bench.py", *map(str, arguments)])
    bench.main()


# ==================================================================================================
# Independent references
# ==================================================================================================


def compute_penalty_factors(X, y, lam, standardize=True, sample_weight=None, loss="squared", linear=(), **_):
    def compute_std(v):
        return np.sqrt(np.cov(v, aweights=sample_weight, ddof=0))

    factors = lam * ~np.isin(np.arange(X.shape[1]), linear)
    if not standardize:
        return factors
    return factors * np.array([compute_std(x) for x in X.T]) * (1 if loss == "quantile" else compute_std(y))


def compute_objective(f, X, y, lam, **options):
    r, tau = y - f(X), options.get("tau", 0.5)
    side_weight = np.where(r > 0, tau, 1 - tau)
    losses = side_weight * np.abs(r) if options.get("loss") == "quantile" else 2 * side_weight * r**2
    parts = [f.plus, f.minus] if isinstance(f, cf.DCFunction) else [f]
    max_slopes = sum(np.abs(part.slopes).max(axis=0) for part in parts)
    mean = np.average(losses, weights=options.get("sample_weight"))
    return mean + compute_penalty_factors(X, y, lam, **options) @ max_slopes


def build_convexity_constraints(X):
    """Build, over values f, slopes a and slope bounds L, the rows of the divergences D_ij and of |a| - L."""
    n, d = X.shape
    basis = np.eye(n + n * d + d)
    f, a, L = basis[:n], basis[n:-d].reshape(n, d, -1), basis[-d:]
    pairs = list(itertools.permutations(range(n), 2))
    D = np.array([f[j] - f[i] - (X[j] - X[i]) @ a[i] for i, j in pairs])
    return f, a, L, pairs, D, np.concatenate([*(a - L), *(-a - L)])


def solve_reference_regression(X, y, lam, parts=1, **options):
    """Return the optimum with all n² constraints, by Clarabel or, for the quantile loss, by HiGHS.

    Each residual is split into its positive and negative parts.
    """
    linear = np.isin(np.arange(X.shape[1]), options.get("linear", ()))
    penalty_factors, Z, X = (
        compute_penalty_factors(X, y, lam, **options)[~linear],
        X[:, linear],
        X[:, ~linear],
    )
    n, d = X.shape
    f, a, L, _, D, slope_rows = build_convexity_constraints(X)
    sign = -1 if options.get("concave") else 1
    monotone = np.broadcast_to(options.get("monotone", 0), d)
    max_slope = np.broadcast_to(options.get("max_slope", np.inf), d) / parts
    intercepts = (f - np.einsum("il,ilv->iv", X, a))[: n * options.get("homogeneous", False)]
    blocks, limits = [], []
    for part_sign in (1, -1)[:parts]:
        signs = np.concatenate(-part_sign * monotone[:, None] * a)
        blocks.append(np.vstack([-sign * D, slope_rows, signs[signs.any(axis=1)], L[max_slope < np.inf]]))
        limits += [0] * (len(blocks[-1]) - sum(max_slope < np.inf)) + list(max_slope[max_slope < np.inf])
    inequalities = sparse.block_diag([*blocks, np.zeros((0, Z.shape[1])), -np.eye(2 * n)])
    equalities = np.hstack([*(f, -f)[:parts], Z, np.eye(n), -np.eye(n)])
    fixed_at_zero = np.repeat([options.get("side") == side for side in ("above", "below")], n)
    zeros = [np.pad(intercepts, [(0, 0), (0, equalities.shape[1] - f.shape[1])])]
    zeros.append(np.eye(equalities.shape[1])[-2 * n :][fixed_at_zero])
    equalities, y = np.vstack([equalities, *zeros]), np.r_[y, np.zeros(sum(map(len, zeros)))]
    weight, tau = options.get("sample_weight", np.ones(n)), options.get("tau", 0.5)
    side = np.r_[tau * weight, (1 - tau) * weight] / weight.sum()
    quantile = options.get("loss") == "quantile"
    penalty = np.r_[np.tile(penalty_factors @ L, parts), np.zeros(Z.shape[1])]
    if quantile:  # HiGHS is more robust to redundant constraints.
        bounds = np.r_[limits, np.zeros(2 * n)]
        return linprog(np.r_[penalty, side], inequalities, bounds, equalities, y, (None, None)).fun
    config = clarabel.DefaultSettings()
    config.verbose = False
    config.tol_gap_abs = config.tol_gap_rel = config.tol_feas = 1e-10
    solution = clarabel.DefaultSolver(
        sparse.diags(np.r_[0 * penalty, 4 * side], format="csc"),
        np.r_[penalty, 0 * side],
        sparse.vstack([equalities, inequalities], format="csc"),
        np.r_[y, limits, np.zeros(2 * n)],
        [clarabel.ZeroConeT(len(y)), clarabel.NonnegativeConeT(inequalities.shape[0])],
        config,
    ).solve()
    assert "Solved" in str(solution.status)
    return solution.obj_val


def solve_reference_bregman(X, lam, supervised):
    """Return the optimum by HiGHS. `supervised` lists (q, p, similar), with one hinge variable each."""
    _, _, L, pairs, D, slope_rows = build_convexity_constraints(X)
    first_index = (X[:, None] == X).all(axis=2).argmax(axis=1)  # equal rows must share one gradient
    rows = np.array(
        [D[pairs.index((first_index[q], p))] if first_index[q] != p else 0 * D[0] for q, p, _ in supervised]
    )
    is_similar, m = np.array([s for _, _, s in supervised]), len(supervised)
    cost = np.r_[rows[is_similar].sum(axis=0) / m + lam * X.std(axis=0) @ L, ~is_similar / m]
    A = sparse.bmat([[-D, None], [slope_rows, None], [-rows, -sparse.eye(m)]])
    b = np.r_[np.zeros(len(D) + len(slope_rows)), np.full(m, -2)]
    return linprog(cost, A, b, bounds=[(None, None)] * D.shape[1] + [(0, None)] * m).fun


def compute_bregman_objective(D, X, lam, supervised):
    divergences = D(X, X)
    losses = [
        divergences[p, q] if is_similar else max(2 - divergences[p, q], 0) for q, p, is_similar in supervised
    ]
    return np.mean(losses) + lam * X.std(axis=0) @ np.abs(D.generator.slopes).max(axis=0)


def compute_plane_error(X, y):
    """Return the RMS residual of the least-squares plane."""
    A = np.c_[X, np.ones(len(X))]
    return compute_rms(A @ np.linalg.lstsq(A, y, rcond=None)[0] - y)


def compute_dea_scores(X, y, sign, constant):
    """Return DEA efficiencies by one HiGHS LP per row: of production if `sign` is 1, of cost if it is -1."""
    A = X if constant else np.c_[X, np.ones(len(X))]
    bounds = [(0, None)] * X.shape[1] + [(None, None)] * (not constant)
    rows, ones = sign * A / y[:, None], np.ones(len(y))
    return np.array([sign * linprog(row, -rows, -sign * ones, bounds=bounds).fun for row in rows]) ** -sign


def solve_reference_envelope(X, y, sign, constant):
    """Return each row's value on the increasing envelope above (`sign` 1) or below (-1) y, by HiGHS.

    Each program is in units of its own row, and each constraint is normalised, so sizes don't affect it.
    """
    A = X if constant else np.c_[X, np.ones(len(X))]
    bounds = [(0, None)] * X.shape[1] + [(None, None)] * (not constant)
    tolerances = {"primal_feasibility_tolerance": 1e-10, "dual_feasibility_tolerance": 1e-10}
    values = []
    for row, target in zip(A, y, strict=True):
        unit = target / np.where(row, row, X[:, 0].min())
        rows = sign * A * unit / np.sqrt(y * target)[:, None]
        limits = sign * np.sqrt(y / target)
        values.append(
            sign
            * linprog(sign * row * unit / target, -rows, -limits, bounds=bounds, options=tolerances).fun
            * target
        )
    return np.array(values)


def compute_call_price(strike):
    """Return the Black-Scholes call price for a forward of 100 and a volatility of 0.15."""
    z = np.log(100 / strike) / 0.15
    return 100 * stats.norm.cdf(z + 0.075) - strike * stats.norm.cdf(z - 0.075)


def find_best_fixed_weights(name, total):
    if "box" in name:
        return linprog(total, bounds=[(-1, 0), (-1, 1), (-1, 3)]).x
    if "simplex" in name or name == "hedge":
        return np.eye(3)[total.argmin()]
    return -2 * total / (np.linalg.norm(total) or 1)


# ==================================================================================================
# The certificate
# ==================================================================================================


@pytest.mark.parametrize(
    "options",
    [*LOSSES, {"parts": 2}, {"max_slope": 0.5}, {"monotone": 1}, {"linear": [1]}, {"homogeneous": True}],
)
@pytest.mark.parametrize("lam", [0, 0.02])
def test_lower_bound_is_valid_for_perturbed_multipliers(options, lam):
    """The solver's multipliers, raw, scaled, perturbed or negated, never yield a bound above the optimum."""
    (X, y), rng = make_sample(3), np.random.default_rng(0)
    data = cf._RegressionData(cf._check_table(X, y), cf._RegressionOptions(**convert_options(options)))
    solver = cf._AdmmSolver(data.scaled_problem)
    solver.solve(lam, 1e-6, 20_000)
    optimum = solve_reference_regression(X, y, lam, **options) / (2 * data.scaler.loss_scale / 20)
    plane, point, mu = solver.state.working_set.get_multipliers()
    noise = rng.standard_normal(len(mu))
    candidates = [
        (plane, point, perturbed)
        for perturbed in (mu, 3 * mu, -mu, mu + 0.1 * noise, mu * np.exp(noise / 20))
    ]
    candidates += [(point, plane, -mu), (plane, point + 500, mu), (plane, point, mu * np.nan)]
    # One pair from a high to a low residual has a large dual value, but violates the dual norm constraint.
    candidates += [([i], [j], [1.0]) for i, j in itertools.permutations(range(20), 2)]
    for multipliers in candidates:
        bound = cf._compute_lower_bound(
            data.scaled_problem, lam, cf._Multipliers(*map(np.array, multipliers))
        )
        assert bound <= optimum * (1 + 1e-7) + 1e-8


def test_negative_or_unbalanced_multipliers_yield_a_zero_bound():
    """The data are convex, so the optimum is 0. Unchecked, these multipliers yield a positive bound."""
    problem = cf._RegressionData(
        cf._check_table([-1, 0, 1], [1, 0, 1]), cf._RegressionOptions()
    ).scaled_problem
    for plane, point, mu in (([1, 1], [0, 2], [-1.0, -1.0]), ([0, 2], [1, 1], [1.0, 1.0])):
        assert cf._compute_lower_bound(problem, 0, cf._Multipliers(*map(np.array, (plane, point, mu)))) == 0


def test_a_bound_above_the_objective_is_an_error(monkeypatch):
    original = cf._compute_lower_bound
    monkeypatch.setattr(cf, "_compute_lower_bound", lambda *arguments: 1.01 * original(*arguments))
    with pytest.raises(RuntimeError, match="lower bound .* exceeds the objective"):
        cf.fit_convex(*make_sample(0, d=1), 0.01)


def test_lower_bound_is_valid_for_nearly_equal_rows():
    f = cf.fit_convex([0, 1e-7, 1, 2], [1, 0, 0, 0], 0)
    assert f.info.lower_bound == 0
    assert f.info.objective < 1e-12
    assert_allclose(cf.fit_convex([0, 1e-13, 1], [1, 0, 0], 0)([0, 1e-13, 1]), [1, 0, 0], atol=1e-9)


@pytest.mark.filterwarnings("ignore::convexfit.ConvergenceWarning")
@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize(
    "X",
    [
        [[0, 0], [1e-13, 0], [1, 0], [1, 1]],
        [[0, 0], [1e-30, 0], [1, 0], [1, 1]],
        [[1e15, 0], [1e15 + 1, 0], [1e15 + 2, 0], [1e15, 1]],
        [[0.5, 0.5 + 1e-13], [0, 0], [1, 1], [1, 0]],
    ],
)
def test_nearly_equal_rows_are_not_merged(X, loss):
    """The first row is a vertex of the convex hull, so a sufficiently steep piece fits it exactly."""
    assert cf.fit_convex(X, [1, 0, 0, 0], 0, max_iter=3000, **loss).info.lower_bound < 1e-12


def test_nearly_collinear_linear_columns_warn_and_keep_a_valid_bound():
    x, z, y = np.random.default_rng(0).standard_normal((3, 30))
    with pytest.warns(cf.ConvergenceWarning, match="linear columns are nearly collinear"):
        info = cf.fit_convex(np.c_[x, z, z + 1e-12 * y], y, 0.01, linear=[1, 2]).info
    assert info.lower_bound == 0  # Their difference is y itself.
    assert cf.fit_convex(np.c_[x, z, 0.1 * z + 7], y, 0.01, linear=[1, 2]).info.converged


@pytest.mark.parametrize(
    "options", [*LOSSES, {"parts": 2}, {"max_slope": 50}, {"linear": [1]}, {"homogeneous": True}]
)
@settings(max_examples=60)
@given(
    seeds, st.sampled_from([1, 1e8, 1e14, 1e17, 1e200]), st.integers(1, 3), st.sampled_from([1e-9, 1, 1e9])
)
def test_lower_bound_is_valid_for_extreme_multipliers(options, seed, cycle_multiplier, cycle_length, scale):
    """The optimum is 0. A large cycle among duplicate rows, or a self-pair, cancels in exact arithmetic."""
    rng = np.random.default_rng(seed)
    X = rng.uniform(-1, 1, (6, 2))
    problem = cf._RegressionData(
        cf._check_table(X, abs(X[:, 0]) + X[:, 1]), cf._RegressionOptions(**convert_options(options))
    ).scaled_problem
    row_indices = np.r_[0, 0, np.arange(len(problem.X))]
    loss = {name: getattr(problem.loss, name)[row_indices] for name in ("y", "cost_above", "cost_below")}
    problem = replace(
        problem, X=problem.X[row_indices], Z=problem.Z[row_indices], loss=replace(problem.loss, **loss)
    )
    cycle, (plane, point) = np.arange(cycle_length), rng.integers(0, 8, (2, 2))
    mu = np.r_[scale * rng.random(2), np.full(cycle_length, cycle_multiplier)]
    multipliers = cf._Multipliers(np.r_[plane, cycle], np.r_[point, np.roll(cycle, 1)], mu)
    assert cf._compute_lower_bound(problem, 0, multipliers) < 1e-9


def test_multipliers_must_be_orthogonal_to_linear_columns():
    """y is the linear column, so the optimum is 0. Without that column the multipliers are dual feasible."""
    table = cf._check_table([[-1, 0], [0, 1], [1, 0]], [0, 1, 0])
    problem = cf._RegressionData(table, cf._RegressionOptions(linear=[1])).scaled_problem
    left, middle, right = np.argsort(problem.X[:, 0])
    multipliers = cf._Multipliers(np.array([middle, middle]), np.array([left, right]), np.ones(2))
    assert cf._compute_lower_bound(problem, 0, multipliers) == 0
    assert cf._compute_lower_bound(replace(problem, Z=problem.Z[:, :0]), 0, multipliers) > 1


@pytest.mark.parametrize(
    ("options", "slope", "intercept"),
    [({"monotone": 1}, -1.0, 0.0), ({"max_slope": 0.1}, 1.0, 0.0), ({"homogeneous": True}, 0.0, 1.0)],
)
def test_an_infeasible_function_has_an_infinite_upper_bound(options, slope, intercept):
    problem = cf._RegressionData(
        cf._check_table(FIVE_POINTS, FIVE_POINTS), cf._RegressionOptions(**convert_options(options))
    ).original_problem
    part = cf._evaluate_part(np.array([[slope]]), np.array([intercept]), problem.X)
    assert cf._score_primal(problem, 0, [part], np.zeros(0)).objective == np.inf


@pytest.mark.parametrize("loss", LOSSES)
def test_the_gap_is_as_documented(loss):
    """The optimum far exceeds the loss of the best constant, which violates the constraints."""
    X, y = np.array([[1, 0.0], [0, 1], [1, 1], [0.001, 0.001]]), np.ones(4)
    with pytest.warns(cf.ConvergenceWarning):
        info = cf.fit_convex(X, y, 0.1, side="above", homogeneous=True, max_iter=40, tol=1e-12, **loss).info
    assert info.gap == pytest.approx(1 - info.lower_bound / info.objective)


@pytest.mark.parametrize("loss", [{}, {"loss": "quantile", "tau": 0.95}, {"loss": "expectile", "tau": 0.9}])
@pytest.mark.parametrize("d", range(1, 7))
def test_unpenalised_frontiers_have_an_unconditional_bound(d, loss):
    rng = np.random.default_rng(d)
    X = rng.uniform(1, 10, (300, d))
    y = (X ** (0.8 / d)).prod(axis=1) * rng.uniform(0.7, 1, 300)
    f = cf.fit_convex(X, y, 0, concave=True, monotone=1, **loss)
    assert compute_objective(f, X, y, 0, **loss) <= 1.000101 * f.info.lower_bound
    X, y = X[:30], y[:30]  # few enough rows for the reference, which has no limit on the slopes
    options = loss | {"concave": True, "monotone": 1}
    optimum = solve_reference_regression(X, y, 0, **options)
    assert is_certified(cf.fit_convex(X, y, 0, **options).info, optimum, 1e-4, y.var())


def test_the_objective_includes_the_rounding_of_large_offsets():
    X, y = make_sample(0)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*centre them")
        f = cf.fit_convex(X + 1e12, y, 0.01)
    assert f.info.objective == pytest.approx(compute_objective(f, X + 1e12, y, 0.01), rel=1e-7)


@pytest.mark.filterwarnings("ignore::convexfit.ConvergenceWarning")
@settings(max_examples=60)
@given(
    seeds,
    st.sampled_from([0, 1e-3, 0.05]),
    st.sampled_from([1, 5, 40, 300]),
    st.sampled_from(SHAPES[:4]),
    st.sampled_from(LOSSES),
    st.sampled_from([1, 2]),
)
def test_certificate_is_valid_at_any_max_iter(seed, lam, max_iter, shape, loss, parts):
    (X, y), options = make_sample(seed), shape | loss
    X[:3] = X[3:6]
    f = (cf.fit_convex, cf.fit_dc)[parts - 1](X, y, lam, max_iter=max_iter, **options)
    assert is_bracketed(f.info, solve_reference_regression(X, y, lam, parts, **options))
    assert f.info.objective == pytest.approx(compute_objective(f, X, y, lam, **options), abs=1e-9)


def test_reaching_max_iter_warns_and_preserves_shape_constraints():
    X, y = make_bowl(200, 3)
    for max_iter in (1, 60):
        with pytest.warns(cf.ConvergenceWarning, match=r"gap of \d.*tol=0.0001"):
            f = cf.fit_convex(X, y - 2 * X[:, 0], 0.01, monotone=[1, -1, 0], max_slope=0.7, max_iter=max_iter)
        assert (f.info.converged, f.info.n_iter) == (False, max_iter)
        assert np.isfinite(f(X)).all()
        assert "not converged" in repr(f)
        assert f.slopes[:, 0].min() >= 0 >= f.slopes[:, 1].max()
        assert np.abs(f.slopes).max() <= 0.7


def test_nearly_duplicate_rows_converge_or_report_the_stall():
    """The optimum has a limit as the distance between duplicates tends to 0. The reference uses 1e-5."""
    X, y = make_sample(0, 12, 4)
    offsets, y = np.random.default_rng(0).standard_normal(X.shape), np.r_[y, y + 5]
    optimum = solve_reference_regression(np.r_[X, X + 1e-5 * offsets], y, 0)
    X = np.r_[X, X + 1e-10 * offsets]
    info = fit_and_verify_stall_report(X, y, "nearly duplicates.*round X")
    assert is_bracketed(info, optimum, slack=2e-5)
    rounded = cf.fit_convex(X.round(6), y, 0).info
    assert rounded.converged
    assert info.objective <= rounded.objective * (1 + 1e-4)


@pytest.fixture
def without_admm(monkeypatch):
    """Leave every solve to the interior-point method."""
    monkeypatch.setattr(cf._AdmmSolver, "refine_result", cf._AdmmSolver._start_solve)


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"parts": 2},
        {"monotone": [1, -1], "max_slope": [0.5, 1e300], "sample_weight": np.arange(1, 21)},
        {"linear": [1], "concave": True, "homogeneous": True},
        {"homogeneous": True, "side": "above"},
    ],
)
def test_interior_point_method_matches_clarabel(options, loss, without_admm):
    (X, y), options = make_sample(3), options | loss
    parts = options.pop("parts", 1)
    f = (cf.fit_convex, cf.fit_dc)[parts - 1](X, y, 0.01, tol=1e-5, **options)
    if "max_slope" in options:
        options["max_slope"] = [0.5, 1e4]  # Neither bound on the second slope is active.
    assert f.info.n_iter == 0
    assert is_certified(f.info, solve_reference_regression(X, y, 0.01, parts, **options), 1e-5)


@pytest.mark.parametrize("seed", range(3))
def test_small_fits_of_nearly_duplicate_rows_converge(seed):
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((12, 2))
    X, y = np.r_[X, X + 1e-4 * rng.standard_normal(X.shape)], rng.standard_normal(24)
    info, optimum = cf.fit_dc(X, y, 1e-5).info, solve_reference_regression(X, y, 1e-5, 2)
    assert info.converged
    assert info.objective == pytest.approx(optimum, rel=1e-3)
    info = cf.fit_bregman(X, y > 0, 1e-3).info
    assert is_certified(info, solve_reference_bregman(X, 1e-3, list_labelled_pairs(y > 0)), 1e-2)


def test_unpenalised_fit_of_a_real_table_with_steep_slopes_converges():
    X, y = load_dataset("aquatic")
    f = cf.fit_convex(X, y, 0)
    assert f.info.converged
    assert f.info.objective == pytest.approx(compute_rms(f(X) - y) ** 2)


def test_many_nearly_duplicate_rows_converge_or_terminate_early():
    """The fit with exact duplicates is feasible, so its objective is an upper bound on the optimum."""
    X, y = make_bowl(2000, 4)
    duplicated = np.r_[X[100:200], X[100:]]
    X[:100] = X[100:200] + 1e-11 * X[:100]
    upper_bound = compute_objective(cf.fit_convex(duplicated, y, 0, tol=1e-3), X, y, 0)
    info = fit_and_verify_stall_report(X, y, "collinear.*max_slope, or a small lam")
    assert info.lower_bound <= upper_bound
    assert info.objective <= 1.01 * upper_bound
    assert info.converged or info.n_iter < cf._MAX_ITER / 2


def test_a_stall_reports_its_likely_cause():
    """The optimum is 0, and rounding keeps the objective positive, so no solver can reach tol=1e-300."""
    X = make_bowl(30, 3)[0]
    with pytest.warns(cf.ConvergenceWarning, match="nearly duplicates.*round X") as caught:
        info = cf.fit_convex(X, np.exp(X).sum(axis=1), 0, tol=1e-300).info
    assert re.search("collinear.*max_slope, or a small lam", str(caught[0].message))
    assert not info.converged
    assert info.lower_bound <= info.objective < 1e-12


# ==================================================================================================
# Regression optima
# ==================================================================================================


@pytest.mark.parametrize(
    ("x", "y", "options", "expected"),
    [
        (FIVE_POINTS, FIVE_POINTS**2, {"monotone": 1}, [1.5, 1.5, 1.5, 1.5, 4]),
        (FIVE_POINTS, -(FIVE_POINTS**2), {"monotone": 1, "concave": True}, [-4, -1.5, -1.5, -1.5, -1.5]),
        (FIVE_POINTS, -(FIVE_POINTS**2), {}, [-2] * 5),
        ([0, 1, 3], [0, 2, 3], {}, [3 / 7, 19 / 14, 45 / 14]),
        (FIVE_POINTS, FIVE_POINTS**2 + 10, {}, FIVE_POINTS**2 + 10),
        ([-1, 0, 1], [1, 0, 1], {"lam": 0.2}, [0.85, 0.3, 0.85]),
        ([-1, 0, 1], [1, 0, 1], {"lam": 4 / 9}, [2 / 3] * 3),
        ([-1, 0, 1], [1, 0, 1], {"lam": 50}, [2 / 3] * 3),
        ([0, 1, 1, 2], [0, 1, 1, 0], {}, [0.5] * 4),
        ([0, 1, 2], [0, 1, 0], {"sample_weight": [1, 2, 1]}, [0.5] * 3),
        ([3], [7], {}, [7]),
        ([3, 5], [7, 1], {}, [7, 1]),
        ([1, 1, 1], [1, 2, 6], {}, [3] * 3),
        ([1, 1, 1], [1, 2, 6], {"loss": "quantile"}, [2] * 3),
        (FIVE_POINTS, [0.1] * 5, {}, [0.1] * 5),
        (FIVE_POINTS, FIVE_POINTS, {"max_slope": 0}, [0] * 5),
        (FIVE_POINTS, FIVE_POINTS, {"max_slope": 0.5}, FIVE_POINTS / 2),
    ],
)
def test_known_fits(x, y, options, expected):
    f = fit_exactly(x, y, **options)
    assert_allclose(f(x), expected, atol=2e-4)
    assert f.info.converged
    if np.ptp(expected) == 0:
        assert len(f.slopes) == 1


@pytest.mark.parametrize("lam", [0, 0.003, 0.1])
@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("parts", [1, 2])
def test_matches_clarabel(parts, shape, loss, lam):
    X, y = make_sample(1)
    options = {k: v for k, v in (shape | loss).items() if parts == 1 or k != "concave"}
    f = (cf.fit_convex, cf.fit_dc)[parts - 1](X, y, lam, tol=1e-5, **options)
    assert is_certified(f.info, solve_reference_regression(X, y, lam, parts, **options), 1e-5, y.var())
    assert f.info.gap <= 1e-5
    assert f.info.objective == pytest.approx(compute_objective(f, X, y, lam, **options), abs=1e-10)


@pytest.mark.parametrize("lam", [0, 0.02])
@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize(
    "options",
    [
        {"linear": [2, 3, 4], "sample_weight": WEIGHTS},
        {"linear": [2, 3], "side": "below", "max_slope": 4.0},
        {"homogeneous": True},
        {"homogeneous": True, "concave": True, "monotone": 1, "side": "above"},
        {"homogeneous": True, "linear": [2, 4], "monotone": 1, "sample_weight": WEIGHTS},
        {"side": "above", "concave": True},
    ],
)
def test_linear_homogeneous_and_one_sided_fits_match_clarabel(options, loss, lam):
    (X, y), options = make_sample(5), options | loss
    group = np.arange(20) % 2  # Its two dummies are collinear with the constant.
    X, y = np.c_[np.abs(X) + 0.5, group, 1 - group, np.cos(y)], y + 3 * group
    X = X[:, : max(options.get("linear", [1])) + 1]
    f = cf.fit_convex(X, y, lam, tol=1e-5, **options)
    assert is_certified(f.info, solve_reference_regression(X, y, lam, **options), 1e-5)
    assert f.info.objective == pytest.approx(compute_objective(f, X, y, lam, **options), abs=1e-10)
    assert not np.ptp(f.slopes[:, options.get("linear", [])], axis=0).any()
    assert list(f.coefficients) == options.get("linear", [])
    assert not (options.get("homogeneous") and f.intercepts.any())
    assert ({"above": 1, "below": -1}.get(options.get("side"), 0) * (f(X) - y)).min() >= 0


@pytest.mark.parametrize("lam", [0, 0.003, 0.3])
@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize(
    "shape",
    [
        {},
        {"monotone": 1},
        {"concave": True, "monotone": -1},
        {"max_slope": 0.9},
        {"side": "above"},
        {"side": "below", "max_slope": 0.9},
    ],
)
def test_univariate_fits_match_clarabel_and_interpolate_linearly(shape, loss, lam):
    (X, y), options = make_sample(7, d=1), shape | loss | {"sample_weight": WEIGHTS}
    X[:2] = X[2:4]
    f = cf.fit_convex(X, y, lam, tol=1e-6, **options)
    assert is_certified(f.info, solve_reference_regression(X, y, lam, **options), 1e-6)
    x, grid = np.sort(X[:, 0]), np.linspace(X.min(), X.max(), 200)
    assert_allclose(f(grid), np.interp(grid, x, f(x)), atol=1e-9)


@pytest.mark.parametrize(("levels", "d", "lam"), [(21, 3, 0.01), (10, 4, 0), (10, 4, 0.01), (3, 8, 0.01)])
def test_large_fits_match_an_independent_optimum(levels, d, lam):
    """On a full grid with additively separable y, the optimum is the sum of the univariate optima.

    These sizes exercise multiple chunks, partial scans and, for small d, bounding boxes.
    """
    rng = np.random.default_rng(levels)
    x = np.sort(rng.uniform(-1, 1, (d, levels)))
    curves = x**2 + 0.3 * rng.standard_normal(x.shape)
    optimum = sum(
        solve_reference_regression(u[:, None], v, lam, standardize=False)
        for u, v in zip(x, curves, strict=True)
    )
    X, y = np.array(list(itertools.product(*x))), np.sum(list(itertools.product(*curves)), axis=1)
    f = cf.fit_convex(X, y, lam, standardize=False, tol=1e-3)
    assert is_certified(f.info, optimum, 1e-3)
    values = np.concatenate(
        [(rows @ f.slopes.T + f.intercepts).max(axis=1) for rows in np.array_split(X, 20)]
    )
    assert f.info.objective == pytest.approx(
        np.mean((y - values) ** 2) + lam * np.abs(f.slopes).max(axis=0).sum()
    )


@pytest.mark.parametrize("seed", range(120))
def test_random_degenerate_problems_match_clarabel(seed):
    rng = np.random.default_rng(seed)
    X, y = make_sample(seed, rng.integers(3, 16), rng.integers(1, 5))
    X = [
        X,
        X.round(),
        np.exp(X / 2),
        np.c_[X, X.sum(axis=1)],
        np.maximum(X, 0),
        X[rng.integers(0, 3, len(X))],
    ][seed % 6]
    options = LOSSES[rng.integers(3)] | {"monotone": rng.integers(-1, 2, X.shape[1])}
    options |= {"sample_weight": 10 ** rng.uniform(-rng.integers(3), 0, len(X))}
    parts, lam = rng.integers(1, 3), rng.choice([0, 0, 1e-4, 0.01, 1])
    f = (cf.fit_convex, cf.fit_dc)[parts - 1](X, y, lam, tol=1e-3, **options)
    assert is_certified(f.info, solve_reference_regression(X, y, lam, parts, **options), 1e-3, y.var())
    assert f.info.objective == pytest.approx(compute_objective(f, X, y, lam, **options), abs=1e-9)


def test_values_that_differ_by_rounding_are_merged():
    assert_allclose(cf.fit_convex([0.3, 0.1 + 0.2, 0.4], [1, 0, 1], 0)([0.3, 0.4]), [0.5, 1])


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("min_x", [1e-14, 1e-15, 1e-60])
def test_data_spanning_many_orders_of_magnitude_are_interpolated(min_x, sign):
    x = np.geomspace(min_x, 1, 57)
    f = cf.fit_convex(sign * x, -np.log10(x), 0)
    assert_allclose(f(sign * x), -np.log10(x), atol=1e-9)
    assert f.info.lower_bound == 0


def test_nearly_collinear_columns_converge_with_no_penalty():
    X, y = make_sample(0, 30)
    info = cf.fit_convex(X @ [[1, 1], [0, 1e-6]], y, 0).info
    assert is_certified(info, solve_reference_regression(X, y, 0), 1e-4)


def test_an_inactive_feature_with_an_unpenalised_feature():
    """Constant column 1 is unpenalised, so dual feasibility must be restored. Column 0 is inactive."""
    X, y = make_sample(0, 30)
    X[:, 1] = 1
    options = {"loss": "quantile", "homogeneous": True}
    assert is_certified(
        cf.fit_convex(X, y, 1, **options).info, solve_reference_regression(X, y, 1, **options), 1e-4
    )


@pytest.mark.parametrize("name", ["yacht", "aquatic", "fish", "concrete", "airfoil"])
def test_real_data(name):
    X, y = load_dataset(name)
    with open(DATA_DIRECTORY / "optima.csv") as file:
        rows = [row for row in csv.DictReader(file) if row["data"] == name]
    assert len(rows) == 4
    for row in rows:
        info = getattr(cf, "fit_" + row["model"])(X, y / y.std(), float(row["lam"])).info
        assert info.objective >= float(row["lower"]) - 1e-8
        assert info.lower_bound <= float(row["upper"]) + 1e-8
    lams = (1e-4, 1) if name in ("aquatic", "concrete") else (0, 1e-4, 1)  # These two may warn at lam=0.
    assert all(cf.fit_convex(X, y, lam).info.converged for lam in lams)
    assert cf.fit_dc(X, y, 1e-4).info.converged


@pytest.mark.parametrize(("monotone", "expected_rss"), [(1, 2490681.66), (0, 2335237.48)])
def test_finnish_firms(monotone, expected_rss):
    X, y = load_dataset("finnish_firms")
    f = fit_exactly(X, y, concave=True, monotone=monotone)
    assert np.sum((f(X) - y) ** 2) == pytest.approx(expected_rss, rel=1.1e-7)
    assert len(y) * f.info.lower_bound <= expected_rss + 0.01  # `expected_rss` is rounded to 0.01.


@pytest.mark.filterwarnings("ignore:.*collinear:convexfit.ConvergenceWarning")
@pytest.mark.parametrize("name", ["aquatic", "concrete"])
def test_nearly_collinear_rows_reach_a_small_gap(name):
    X, y = load_dataset(name)
    info = cf.fit_convex(X, y, 0).info
    assert info.gap < 0.04
    capped = cf.fit_convex(X, y, 0, max_slope=10 * y.std() / X.std(axis=0)).info
    assert info.objective <= capped.objective


@pytest.mark.parametrize("shape", bench.SHAPES)
def test_converges_on_other_shapes(shape):
    for d, lam in itertools.product((1, 3, 12), (0, 1e-4, 0.01, 1)):
        assert cf.fit_convex(*bench.make_shaped_data(shape, 200, d), lam).info.gap <= 1e-4


@pytest.mark.parametrize("d", [1, 2, 8])
def test_tight_tolerance(d):
    assert fit_exactly(*make_bowl(300, d), 0.01).info.gap <= 1e-7
    X, y = make_bowl(40, d)
    assert is_certified(
        fit_exactly(X, y, 0.01).info, solve_reference_regression(X, y, 0.01, standardize=False), 1e-7
    )


@pytest.mark.parametrize(
    ("noise", "options"),
    [
        (1e-9, {}),
        (0.1, {"lam": 0, "loss": "quantile"}),
        (0.1, {"loss": "quantile", "tau": 0.9}),
        (0.1, {"loss": "expectile", "tau": 1e-6}),
        (0.1, {"side": "above"}),
    ],
)
def test_large_univariate_fits_do_not_use_admm(noise, options, monkeypatch):
    monkeypatch.setattr(cf._AdmmState, "run_round", None)
    assert cf.fit_convex(*make_bowl(10_000, 1, noise=noise), **options).info.converged


@pytest.mark.parametrize("lam", [1e-4, 0.01, 0.1])
@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("trend", [0, 20])
def test_univariate_dc_fits_match_clarabel_without_admm(trend, loss, lam, monkeypatch):
    if lam > 1e-4:  # With a smaller lam, a quantile fit interpolates the data and may require ADMM.
        monkeypatch.setattr(cf._AdmmState, "run_round", None)
    X, y = make_sample(2, d=1)
    X[:2], y = X[2:4], y + trend * X[:, 0]
    g = cf.fit_dc(X, y, lam, sample_weight=WEIGHTS, tol=1e-5, **loss)
    assert is_certified(
        g.info, solve_reference_regression(X, y, lam, 2, sample_weight=WEIGHTS, **loss), 1e-5, y.var()
    )


@pytest.mark.parametrize("options", [*LOSSES, {"monotone": 1}, {"parts": 2}])
def test_column_generation_matches_clarabel(options, monkeypatch):
    monkeypatch.setattr(cf, "_HybridSolver", None)  # Only column generation can then solve it.
    monkeypatch.setattr(cf._ColumnGenerationSolver, "MIN_FEATURES", 0)  # The reference is slow with 500.
    monkeypatch.setattr(cf._ColumnGenerationSolver, "INITIAL_FEATURES", 3)
    options = dict(options)
    parts, (X, y) = options.pop("parts", 1), make_bowl(8, 24)
    info = (cf.fit_convex, cf.fit_dc)[parts - 1](X, y, 0.03, tol=1e-4, **options).info
    assert is_certified(info, solve_reference_regression(X, y, 0.03, parts, **options), 1e-4, y.var())


@pytest.mark.parametrize("options", [*LOSSES, {"monotone": 1}, {"parts": 2}])
def test_column_generation_matches_the_full_solver(options, monkeypatch):
    options = dict(options)
    fit, (X, y) = (cf.fit_convex, cf.fit_dc)[options.pop("parts", 1) - 1], make_bowl(12, 700)
    restricted = fit(X, y, 0.03, **options).info
    monkeypatch.setattr(cf._ColumnGenerationSolver, "MIN_FEATURES", 700)
    full = fit(X, y, 0.03, **options).info
    assert restricted.lower_bound <= full.objective
    assert full.lower_bound <= restricted.objective


@pytest.mark.parametrize("lam", [0.003, "auto"])
def test_many_dummies(lam):
    """Some groups are so small that a fold has none of their rows."""
    X, y = bench.make_grouped_data(600, 150)
    f = cf.fit_convex(X, y, lam, linear=range(2, 152))
    assert compute_rms(f(X) - y) < 0.3


def test_an_unpenalised_univariate_dc_fit_interpolates_noise():
    _, x, y = make_skewed_features()
    assert_allclose(cf.fit_dc(x, y, 0)(x), y, atol=1e-6)


def test_a_quantile_fit_of_a_plane_is_that_plane():
    X = make_skewed_features()[0]
    assert_allclose(cf.fit_convex(X, X @ [1, 2, 3], loss="quantile").slopes, [[1, 2, 3]], atol=1e-6)


def test_an_outlier_in_x_does_not_stall_a_fit():
    _, x, y = make_skewed_features()
    assert cf.fit_convex(np.c_[np.append(x[1:], 3e5), y], x**2 + y**2).info.n_iter < 20_000


@pytest.mark.parametrize("tau", [0.1, 0.5, 0.9])
@pytest.mark.parametrize("fit", [cf.fit_convex, cf.fit_dc])
def test_fraction_below_a_quantile_fit_is_tau(fit, tau):
    X, y = make_bowl(400, 1)
    r = y - fit(X, y, 0.01, loss="quantile", tau=tau)(X)
    assert np.mean(r < -1e-9) <= tau <= np.mean(r <= 1e-9)
    assert np.mean(r < 0) == pytest.approx(tau, abs=0.02)


@pytest.mark.parametrize(("fit", "lam"), [(cf.fit_convex, "auto"), (cf.fit_convex, 0), (cf.fit_dc, 0.01)])
def test_a_median_fit_is_robust_to_an_outlier_in_y(fit, lam):
    X, y = make_bowl(200, 2)
    central_index = np.abs(X).sum(axis=1).argmin()
    f = fit(X, np.where(np.arange(200) == central_index, 999_999, y), lam, loss="quantile")
    assert np.sqrt(np.mean((f(X) - make_bowl(200, 2, noise=0)[1]) ** 2)) < 0.25


def test_an_outlier_in_x_does_not_degrade_the_fit_of_other_rows():
    X, y = make_bowl(200, 2)
    X[0, 0] = 999_999  # In the limit, this outlier only constrains the slopes of feature 0 to be <= 0.
    limit = fit_exactly(X[1:], y[1:], monotone=[-1, 0]).info.objective * 199 / 200
    assert cf.fit_convex(X, y, 0).info.objective <= limit * 1.001


@pytest.mark.parametrize("lam", [0, 0.01])
@pytest.mark.parametrize("bandwidth", [0.3, 0.03, 0.002])
def test_kernel_weights(bandwidth, lam):
    X, y = make_bowl(200, 2)
    weight = np.exp(-(X**2).sum(axis=1) / bandwidth)
    f = cf.fit_convex(X, y, lam, sample_weight=weight)
    assert f.info.objective == pytest.approx(compute_objective(f, X, y, lam, sample_weight=weight), abs=1e-9)


@pytest.mark.parametrize("lam", ["auto", 1e-12, 1e300])
def test_extreme_penalties(lam):
    X, y = make_bowl(200, 2)
    assert cf.fit_convex(X * [1e6, 1e-6], y, lam, standardize=False).info.converged


def test_quantile_fit_of_noise_free_data():
    X = np.random.default_rng(1).uniform(-1, 1, (1000, 2))
    y = np.abs(X).sum(axis=1)
    assert_allclose(cf.fit_convex(X, y, 1e-4, loss="quantile", max_iter=10_000)(X), y, atol=1e-3)


def test_dc_shape_options_hold_everywhere():
    X, y = make_sample(2, 80)
    g = cf.fit_dc(X, y, 1e-3, monotone={0: 1}, max_slope=1.5)
    probes = np.random.default_rng(0).normal(0, 5, (500, 2))
    assert g.gradient(probes)[:, 0].min() >= 0
    assert np.abs(g.gradient(probes)).max() <= 1.5
    assert_array_equal(g(probes), g.plus(probes) - g.minus(probes))
    assert compute_rms(g(X) - y) < 0.7 * y.std()  # A constant would also satisfy the constraints.


@pytest.mark.parametrize("lam", [0, "auto"])
@pytest.mark.parametrize("loss", LOSSES)
def test_a_noise_free_cost_curve_is_reproduced(loss, lam):
    f = cf.fit_convex([0, 100, 200, 300], [0, 2000, 4500, 7500], lam, **loss)
    assert_allclose(f([50, 300]), [1000, 7500])
    assert_allclose(np.sort(f.slopes.ravel()), [20, 25, 30])
    assert_allclose(f.knots, [[100, 2000], [200, 4500]])
    g = cf.fit_convex([10, 20, 30, 40, 50], [100, 200, 300, 450, 600], lam, **loss)
    assert_allclose(np.sort(g.slopes.ravel()), [10, 15])


@pytest.mark.parametrize(("x_offset", "y_offset"), [(1000, 0), (0, 1e6)])
def test_rounding_creates_no_spurious_knots(x_offset, y_offset):
    x = np.linspace(-2, 2, 41)
    assert_allclose(cf.fit_convex(x + x_offset, abs(x) + y_offset).knots, [[x_offset, y_offset]], atol=1e-6)


@pytest.mark.parametrize("loss", LOSSES)
def test_an_extreme_tau_reproduces_noise_free_data(loss):
    x = np.linspace(-1, 1, 200)
    assert_allclose(cf.fit_convex(x, x**2, **loss | ({"tau": 0.999} if loss else {}))(x), x**2, atol=1e-6)


def test_both_parts_of_a_univariate_dc_fit_interpolate_linearly():
    X, y = make_sample(0, 30, 1)
    g, x, grid = cf.fit_dc(X, y, 0.01), np.sort(X[:, 0]), np.linspace(X.min(), X.max(), 300)
    for part in (g.plus, g.minus):
        assert_allclose(part(grid), np.interp(grid, x, part(x)), atol=1e-9)


def test_nearly_constant_columns():
    x, y = np.r_[0, 1 + 1e-9 * np.arange(6), 2], np.array([0, 1, 1.1, 0.9, 1, 1.2, 0.8, 4])
    assert cf.fit_convex(x, y, 0.01).info.objective == pytest.approx(0.02886, abs=1e-5)


def test_columns_that_are_mostly_one_value():
    (X, y), rng = make_bowl(300, 1), np.random.default_rng(1)
    clean = np.where(rng.random(300) < 0.85, 0.1, rng.uniform(0, 5, 300))
    jittered = np.where(np.arange(300) % 2, clean, np.float32(clean))
    zero_inflated = np.where(rng.random(300) < 0.9, 1e-12 * rng.random(300), rng.uniform(0, 50, 300))
    for column, reference_column in ((jittered, clean), (zero_inflated, zero_inflated.round(9))):
        f, g = (cf.fit_convex(np.c_[X, z], y, 0.01) for z in (column, reference_column))
        assert f.info.objective == pytest.approx(g.info.objective, rel=1e-3)
        assert 0 not in f.unused_features


def test_rank_deficiency():
    X, y = make_sample(3)
    padded = np.c_[X, np.full(20, 0.1), X[:, 0]]
    f = fit_exactly(padded, y, 0.01)
    assert not f.slopes[:, 2].any()
    assert 2 in f.unused_features
    assert f.info.objective == pytest.approx(fit_exactly(X, y, 0.01).info.objective, rel=1e-6)


def test_more_features_than_rows():
    X, y = make_sample(4, 6, 10)
    assert is_bracketed(
        fit_exactly(X, y, 0.01).info, solve_reference_regression(X, y, 0.01, standardize=False)
    )
    assert_allclose(fit_exactly(X, y)(X), y, atol=1e-4)
    for n in (1, 2, 3):
        assert np.isfinite(cf.fit_convex(X[:n], y[:n])(X)).all()


def test_redundant_pieces_are_pruned():
    X, y = make_bowl(500, 2)
    f = cf.fit_convex(X, y, 0.01)
    assert len(np.unique((X @ f.slopes.T + f.intercepts).argmax(axis=1))) == len(f.slopes) < 150
    for lam in (0, "auto"):
        assert_allclose(cf.fit_convex(X, X @ [1, -2], lam).slopes, [[1, -2]], atol=1e-3)
    assert re.fullmatch(r"ConvexFunction\(pieces=\d+, features=2, lam=0.01, gap=\S+\)", repr(f))


def test_penalty_eliminates_irrelevant_features():
    X, y = bench.make_shaped_data("few features", 300, 4)
    f = cf.fit_convex(pd.DataFrame(X, columns=list("abcd")), y, 0.3)
    assert f.unused_features == ["b", "c"]
    assert "2 unused" in repr(f)


def test_memory_is_not_quadratic():
    X, y = make_bowl(20_000, 10)
    assert measure_peak_megabytes(lambda: cf.fit_convex(X, y, 0.01, tol=0.05)) < 200
    assert measure_peak_megabytes(lambda: cf.fit_convex(*make_bowl(500, 200), 0.01, tol=0.05)) < 60
    assert measure_peak_megabytes(lambda: cf.fit_convex(*make_bowl(20, 12_000))) < 100
    assert measure_peak_megabytes(lambda: cf.fit_convex(*make_bowl(300, 200), side="below")) < 60


def test_a_perfect_quantile_fit_over_many_decades_converges():
    x = np.array([0, 0.1, 0.5, 1.4, 3, 7, 14])
    y = np.logaddexp(0, 7 * (x - 12))
    f = cf.fit_convex(x, y, loss="quantile")
    assert_allclose(f(x), y, atol=1e-9)
    assert f.info.n_iter < 100


@pytest.mark.parametrize("lam", [0, 0.02])
def test_curves_with_linear_columns_match_clarabel_without_admm(lam, monkeypatch):
    monkeypatch.setattr(cf._AdmmState, "run_round", None)
    X, y = make_sample(4, 30, 4)
    info = cf.fit_convex(X, y, lam, linear=[1, 2, 3], tol=1e-6).info
    assert is_certified(info, solve_reference_regression(X, y, lam, linear=[1, 2, 3]), 1e-6)


def test_max_iter_does_not_limit_the_exact_curve_solver():
    X, y = make_bowl(200, 1)
    assert cf.fit_convex(X, y, 0.01, max_iter=1).info.objective == cf.fit_convex(X, y, 0.01).info.objective


# ==================================================================================================
# Choosing lam
# ==================================================================================================


def test_a_noise_free_grid_is_interpolated():
    X = np.array(list(itertools.product(range(3), repeat=2)))
    y = ((X - 1) ** 2).sum(axis=1)
    assert_allclose(cf.fit_convex(X, y)(X), y, atol=1e-3)


def test_noisy_high_dimensional_data_select_a_positive_lam():
    for n, d in ((40, 12), (200, 8)):
        assert cf.fit_convex(*make_bowl(n, d)).info.lam > 0


@pytest.mark.parametrize("noise", [0.05, 0.5])
@pytest.mark.parametrize("d", [1, 2])
def test_lam_search_matches_a_dense_grid(d, noise):
    X, y = make_bowl(100, d, noise=noise)
    info = cf.fit_convex(X, y).info
    dense = cf.fit_convex(X, y, np.geomspace(1e-7, 1, 22)).info
    assert min(info.scores) - min(dense.scores) <= 0.05 * (dense.scores[0] - min(dense.scores))


@pytest.mark.parametrize("loss", ["quantile", "expectile"])
@pytest.mark.parametrize("tau", [0.001, 0.05, 0.5, 0.99, 0.999])
@pytest.mark.parametrize("d", [1, 2])
def test_lam_search_does_not_overpenalise_at_extreme_tau(d, loss, tau):
    """Each quantile or expectile is the true function plus a constant. A constant fit has an error of 1."""
    X, y = make_bowl(300, d, noise=0.1)
    assert np.std(cf.fit_convex(X, y, loss=loss, tau=tau)(X) - make_bowl(300, d, noise=0)[1]) < 0.15


def test_one_extrapolated_row_does_not_decide_lam():
    """The largest firm is held out, and its error is nine tenths of the validation loss."""
    rng = np.random.default_rng(1)
    X = np.exp(0.6 * rng.standard_normal((1000, 4)) + 0.6 * rng.standard_normal((1000, 1)))
    truth = -((X**0.5).mean(axis=1) ** 1.6)
    f = cf.fit_convex(X, truth + 0.2 * truth.std() * rng.standard_normal(1000))
    assert compute_rms(f(X) - truth) < 0.15 * truth.std()


@pytest.mark.parametrize("tau", [0.1, 0.5, 0.9])
@pytest.mark.parametrize("outlier_offset", [10, 1e6])
def test_lam_search_is_robust_to_outliers_in_y(outlier_offset, tau):
    X, y = make_bowl(300, 4)
    y[np.argsort((X**2).sum(axis=1))[[0, -1, -9]]] += outlier_offset  # Two are hull vertices.
    f = cf.fit_convex(X, y, loss="quantile", tau=tau)
    assert np.std(f(X) - make_bowl(300, 4, noise=0)[1]) < 0.7


@given(seeds, st.integers(4, 10))
def test_nearly_convex_data_are_reproduced(seed, n):
    rng = np.random.default_rng(seed)
    steps, slopes = rng.integers(1, 5, n) * 10, np.sort(rng.uniform(5, 30, n))
    violation_index = rng.integers(2, n)
    slopes[violation_index] = slopes[violation_index - 1] - 0.1
    x, y = steps.cumsum(), (steps * slopes).cumsum()
    assert_allclose(cf.fit_convex(x, y)(x), y, atol=0.01 * np.ptp(y))


@pytest.mark.parametrize("fit", [cf.fit_convex, cf.fit_dc, cf.fit_smooth])
def test_a_nearly_convex_cost_curve_is_reproduced(fit):
    x, y = [40, 80, 90, 110], [400, 800, 1050, 1548]
    assert_allclose(fit(x, y)(x), y, rtol=2e-3 if fit is cf.fit_smooth else 1e-3)


def test_noisy_univariate_data_select_a_positive_lam():
    for n in (20, 200, 20_000):
        assert cf.fit_convex(*make_bowl(n, 1, noise=0.1)).info.lam > 0


def test_folds_partition_the_rows_and_subsample_large_data():
    training, held_out = np.transpose(cf._split_folds(103, 2000, 1), (1, 0, 2))
    assert (held_out.sum(axis=0) == 1).all()
    assert_array_equal(training, ~held_out)
    ((training, held_out),) = cf._split_folds(50_000, 2000, 0.02)
    assert (held_out.sum(), training.sum(), (held_out & training).sum()) == (10_000, 800, 0)


@pytest.mark.parametrize("seed", range(8))
def test_default_tuning_on_a_parabola(seed):
    X, y = make_bowl(100, 1, seed)
    f, y_true = cf.fit_convex(X, y), make_bowl(100, 1, seed, noise=0)[1]
    assert np.sqrt(np.mean((f(X) - y_true) ** 2)) < 0.2
    assert np.abs(f([-1.05, 1.05])).max() < 2 * y_true.max()
    assert min(f.info.lams) <= f.info.lam <= 30 * f.info.lams[np.argmin(f.info.scores)]


def test_default_tuning_on_replicates_of_few_levels():
    x = np.repeat([-1, 0, 1], 40)
    y = x**2 + 0.1 * np.random.default_rng(0).standard_normal(120)
    assert_allclose(cf.fit_convex(x, y)([-1, 0, 1]), [1, 0, 1], atol=0.1)


@pytest.mark.parametrize(("loss", "noise"), [("squared", 9.0), ("quantile", 1.2)])
def test_grid_scores_use_the_loss_in_user_units(loss, noise):
    X, y = make_bowl(500, 1)
    info = cf.fit_convex(X, 10 * y, [0.003, 10, 0.3], loss=loss).info
    assert info.lams == (10, 0.3, 0.003)
    assert info.lam == 0.003
    assert info.scores[-1] == pytest.approx(noise, rel=0.15)


def test_grid_search_scores_a_univariate_dc_fit_at_zero_lam():
    x = np.linspace(0, 6, 200)
    assert cf.fit_dc(x, np.sin(x), [0, 0.1]).info.scores[-1] < 1e-5


def test_verbose_writes_to_stderr(capsys):
    cf.fit_convex(*make_sample(0), 0.1)
    assert capsys.readouterr() == ("", "")
    cf.fit_convex(*make_sample(0), verbose=True)
    out, err = capsys.readouterr()
    assert out == ""
    assert "validation loss" in err
    assert "gap" in err


@pytest.mark.parametrize("seed", range(1, 7))
def test_default_quantile_follows_a_trend_in_the_spread(seed):
    rng = np.random.default_rng(seed)
    x = rng.uniform(0, 1, 1000)
    y = (1 + 3 * x) * rng.uniform(-1, 1, 1000)
    f = cf.fit_convex(x, y, loss="quantile", tau=0.9)
    for point, true_quantile in ((0.1, 1.04), (0.9, 2.96)):  # A sample's own quantile can be 0.3 from it.
        low, high = sorted([true_quantile, np.quantile(y[abs(x - point) < 0.05], 0.9)])
        assert low - 0.25 < f(point) < high + 0.25


@pytest.mark.parametrize("seed", range(1, 7))
def test_default_quantile_of_a_rounded_plane_is_the_plane(seed):
    X = np.random.default_rng(seed).uniform(0, 1, (150, 2))
    f = cf.fit_convex(X, (X @ [2, 3]).round(2), loss="quantile", tau=0.9)
    assert_allclose(f(X), X @ [2, 3], atol=0.015)


def test_default_fit_does_not_follow_the_rounding_error_of_a_small_plane():
    """Only slopes of over 100 interpolate it."""
    X = np.c_[[39, 2326, 41, 1875, 0, 10_000, 5551, 51], [577, 99, 225, 3691, 8915, 98, 0, 10_000]] / 1e4
    f = cf.fit_convex(X, [0.13, -0.29, 0.05, 0.57, 2, -1.35, -0.76, 2.24])
    assert abs(f.slopes).max() < 3  # The plane's are -1.38 and 2.24.


@pytest.mark.parametrize(("seed", "fold"), [(205, 2), (215, 2), (219, 4)])
def test_the_largest_firms_do_not_decide_the_lam_of_a_quantile(seed, fold):
    """Over many splits, 0.01 is about the best fixed lam."""
    X, y = load_dataset("finnish_firms")
    held_out = np.random.default_rng(seed).permutation(len(y))[fold::5]
    training = np.delete(X, held_out, axis=0), np.delete(y, held_out)
    fits = [cf.fit_convex(*training, lam, concave=True, loss="quantile", tau=0.9) for lam in ("auto", 0.01)]
    r = np.array([(y - f(X))[held_out] for f in fits])
    default_loss, fixed_loss = np.maximum(0.9 * r, -0.1 * r).mean(axis=1)
    assert default_loss < 1.2 * fixed_loss


@pytest.mark.parametrize("seed", [368, 585])
def test_solver_error_does_not_select_a_negligible_lam_for_a_noisy_surface(seed):
    """On these samples, inexact fits at lams near 1e-6 have the best validation loss."""
    rng = np.random.default_rng(seed)
    X = rng.uniform(-1, 1, (318, 3))[:18]
    assert cf.fit_convex(X, (X**2).sum(axis=1) + 0.15 * rng.standard_normal(18)).info.lam > 1e-4


def test_default_fit_follows_a_dose_response_curve():
    dose = np.geomspace(0.01, 1000, 6)
    f = cf.fit_convex(dose, [7, 49, 96, 101, 95, 100], concave=True, monotone=1)
    assert_allclose(f(dose), [7, 49, 96, 99, 99, 99], atol=1.5)


@pytest.mark.parametrize("seed", range(20))
def test_default_median_of_a_replicated_dose_response_curve_is_not_flat(seed):
    """Its validation loss falls in steps, with a plateau for each dose."""
    dose = np.geomspace(0.01, 1000, 6).repeat(4)
    expected = 100 * dose / (0.1 + dose)
    y = expected + 4 * np.random.default_rng(seed).standard_normal(24)
    f = cf.fit_convex(dose, y, concave=True, monotone=1, loss="quantile")
    assert compute_rms(f(dose) - expected) < 4


@pytest.mark.parametrize("seed", range(20))
def test_default_fit_of_a_noisy_dose_response_curve_is_not_flat(seed):
    dose = np.geomspace(0.01, 1000, 6)
    expected = 100 * dose / (0.1 + dose)
    y = expected + 4 * np.random.default_rng(seed).standard_normal(6)
    assert (
        compute_rms(cf.fit_convex(dose, y, concave=True, monotone=1)(dose) - expected) < 0.4 * expected.std()
    )


@pytest.mark.parametrize("options", [{}, {"monotone": 1}, {"max_slope": 1000}])
@pytest.mark.parametrize("constant_columns", [0, 1])
@pytest.mark.parametrize("fit", [cf.fit_convex, cf.fit_dc])
def test_options_do_not_hide_an_exact_table(fit, constant_columns, options):
    X, y = np.c_[[40, 80, 90, 110], np.ones((4, constant_columns))], [400, 800, 1050, 1548]
    assert_allclose(fit(X, y, **options)(X), y, rtol=1e-3)


@pytest.mark.parametrize("fit", [cf.fit_convex, cf.fit_smooth])
def test_a_close_pair_of_end_rows_does_not_set_the_slope(fit):
    x, y = [0, 0.001, 1, 2, 3, 4, 5, 6], [5.02, 5, 4, 3.2, 2.6, 2.2, 2, 1.9]
    assert_allclose(fit(x, y)([-0.2, *x]), [5.2, *y], atol=0.05)


@pytest.mark.parametrize(("levels", "d"), [(6, 3), (4, 2), (11, 2), (4, 4)])
def test_a_monotone_exact_grid_gives_a_monotone_fit(levels, d):
    X = make_grid(*[np.linspace(0, 1, levels)] * d)
    for y in (np.exp(-X.sum(axis=1)), 1 / (0.2 + X).prod(axis=1), -((0.1 + X) ** (0.8 / d)).prod(axis=1)):
        f = cf.fit_convex(X, y)
        assert_allclose(f(X), y, atol=2e-3 * np.ptp(y))
        assert f.slopes.max() < 1e-4
    assert cf.fit_convex(X, np.exp(-X.sum(axis=1))).subgradient([1, 0.8, 0.6, 0.4][:d])[0] < 0


@pytest.mark.parametrize("fit", [cf.fit_convex, cf.fit_dc])
def test_an_exact_plane_of_few_rows_is_recovered(fit):
    X, points = 10 ** np.random.default_rng(0).uniform(-2, 0, (2, 20, 5))
    assert_allclose(fit(X, X @ [1, -2, 3, 0, 1])(points), points @ [1, -2, 3, 0, 1], atol=1e-6)


def test_a_large_linear_effect_does_not_hide_the_noise():
    X, y = make_bowl(200, 1)
    dummy = np.arange(200) % 2
    f = cf.fit_convex(np.c_[dummy, X], y + 1e4 * dummy, linear=[0])
    assert f.info.lams
    assert compute_rms(f(np.c_[dummy, X]) - 1e4 * dummy - make_bowl(200, 1, noise=0)[1]) < 0.12


# ==================================================================================================
# Warm starts and invariance
# ==================================================================================================


def test_warm_start():
    X, y = make_bowl(400, 3)
    first, cold = cf.fit_convex(X, y, 0.01), cf.fit_convex(X, y, 0.009)
    warm = cf.fit_convex(X, y, 0.009, warm_start=first)
    assert warm.info.n_iter < 0.7 * cold.info.n_iter
    assert_same_function(warm, cf.fit_convex(X, y, 0.009, warm_start=first))
    for start in (first, pickle.loads(pickle.dumps(first)), cf.fit_convex(X[:99], y[:99], 0.01)):
        info = cf.fit_convex(X, y, 0.009, warm_start=start).info
        assert info.objective == pytest.approx(cold.info.objective, rel=2e-4)
    assert cf.fit_convex(X[:99], y[:99] * 1e-9, 0.01, warm_start=first).info.n_iter < 1000


def test_a_dc_fit_warm_starts_only_dc_fits():
    X, y = make_bowl(400, 3)
    g = cf.fit_dc(X, y, 0.01)
    assert cf.fit_dc(X, y, 0.01, warm_start=g).info.n_iter < g.info.n_iter
    with pytest.raises(ValueError, match="warm_start"):
        cf.fit_convex(X, y, 0.01, warm_start=g)


@given(seeds, st.sampled_from(LOSSES))
def test_fit_is_invariant_to_row_order(seed, loss):
    X, y = make_sample(seed, 30)
    X, order = X.round(), np.random.default_rng(seed).permutation(30)
    weight = np.random.default_rng(seed).uniform(0, 1, 30)
    f = cf.fit_convex(X, y, 0.01, sample_weight=weight, **loss)
    assert_same_function(f, cf.fit_convex(X[order], y[order], 0.01, sample_weight=weight[order], **loss))


@settings(max_examples=8)
@given(seeds, st.sampled_from([1e-6, 1e9]), st.sampled_from([1e-6, 1e9]))
def test_fit_is_invariant_to_units(seed, x_scale, y_scale):
    X, y = make_sample(seed, 60)
    scale = np.array([x_scale, 1 / x_scale])
    f, g = cf.fit_convex(X, y), cf.fit_convex((X + 1e4) * scale, (y - 1e4) * y_scale)
    assert g.info.lam == f.info.lam
    assert_allclose(g((X + 1e4) * scale) / y_scale + 1e4, f(X), atol=0.01 * y.std())
    assert g.info.objective / y_scale**2 == pytest.approx(f.info.objective, rel=1e-4)


def test_integer_weights_equal_repeated_rows_and_zero_weights_drop_rows():
    X, y = make_sample(0, 40)
    counts = np.arange(40) % 4
    y_with_outliers = np.where(counts == 0, 1e9, y)
    f = cf.fit_convex(np.where(counts[:, None] == 0, -1e9, X), y_with_outliers, sample_weight=counts)
    assert_same_function(f, cf.fit_convex(X.repeat(counts, axis=0), y.repeat(counts)))


# ==================================================================================================
# Input validation
# ==================================================================================================


@pytest.mark.parametrize(
    "convert",
    [
        np.ndarray.tolist,
        np.float32,
        np.asfortranarray,
        make_read_only,
        pd.DataFrame,
        np.ma.array,
        pl.DataFrame,
        lambda a: pa.table(dict(zip("abcd", a.T, strict=True))),
        lambda a: a.astype(int),
        lambda a: a.astype(bool),
        lambda a: a.astype(">f8"),
        lambda a: a.astype(object),
        lambda a: pd.DataFrame(a).astype("Int64"),
    ],
)
def test_input_types(convert):
    rng = np.random.default_rng(0)
    X, y = rng.integers(0, 2, (30, 4)) * 1.0, rng.standard_normal(30)
    f, converted = cf.fit_convex(X, y, 0.01), convert(X.copy())
    for target in (y[:, None].copy(), pd.Series(y), y.tolist()):
        assert_same_function(f, cf.fit_convex(converted, target, 0.01))
        assert_array_equal(np.ravel(target), y)
    assert_array_equal(f(converted), f(X))
    assert_array_equal(np.asarray(converted, float), X)


VALID_ARGUMENTS = {"X": np.arange(8.0).reshape(4, 2) ** 2, "y": [1, 0, 2, 5], "lam": 0.1}


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"X": VALID_ARGUMENTS["X"].T}, r"\(2, 4\).*\(4,\).*transposed"),
        ({"X": [[0, 1], [2, np.nan], [1, 1], [3, 3]]}, "X has a missing.*row 1, column 1"),
        ({"X": pd.DataFrame({"a": [1, 2, None, 4]}, dtype="Int64")}, "X has.*row 2, column 'a'"),
        ({"X": pd.DataFrame({"a": [1, 2, 3, 4], "b": list("wxyz")})}, "X has 'w'.*column 'b'"),
        ({"X": [[0, 1], [2], [1, 1], [3, 3]]}, "X must be a rectangular"),
        ({"X": np.zeros((0, 2)), "y": []}, "X has 0 sample"),
        ({"X": np.zeros((4, 2, 2))}, "X must have shape"),
        ({"X": np.arange(4).astype("datetime64[D]")}, "X holds dates"),
        (
            {"X": pd.DataFrame({"a": FIVE_POINTS[1:], "t": pd.date_range("2020", periods=4, tz="UTC")})},
            "dates.*'t'",
        ),
        (
            {"X": pl.DataFrame({"a": FIVE_POINTS[1:], "t": np.arange(4).astype("datetime64[ms]")})},
            "dates.*'t'",
        ),
        (
            {"X": pd.DataFrame(VALID_ARGUMENTS["X"]).iloc[::-1], "y": pd.Series(VALID_ARGUMENTS["y"])},
            "X and y.*different orders",
        ),
        (
            {"y": pd.Series(VALID_ARGUMENTS["y"]), "sample_weight": pd.Series(1, [3, 2, 1, 0])},
            "different orders",
        ),
        ({"concave": True, "loss": "expectile", "tau": 1e-20}, "tau"),
        ({"side": "up"}, "side must be one of"),
        ({"linear": ["a"]}, "linear names 'a'"),
        ({"X": sparse.eye(4)}, "X is sparse"),
        ({"y": [1, 2, np.inf, 4]}, "y has an infinite value at position 2"),
        ({"y": [1, None, 3, 4]}, "y has None at position 1"),
        ({"y": [1, 2, 3, "four"]}, "y has 'four' at position 3"),
        ({"y": np.ma.array([1, 2, 3, 4], mask=[0, 1, 0, 0])}, "y has a missing.*position 1"),
        ({"y": [1j, 2, 3, 4]}, "y must be real"),
        ({"sample_weight": [1, -1, 1, 1]}, "sample_weight is negative at position 1"),
        ({"sample_weight": [0, 0, 0, 0]}, "sample_weight is all zero"),
        ({"sample_weight": [1, 1, np.nan, 1]}, "sample_weight has a missing.*position 2"),
        ({"sample_weight": [1, 1]}, "sample_weight must have one value per row"),
        *[({"lam": lam}, "lam") for lam in (-1, np.nan, np.inf, "best", [], [1, -1], None)],
        *[({"monotone": m}, "monotone") for m in (2, [1, 1, 1], "up", {"a": 1})],
        *[({"max_slope": m}, "max_slope") for m in (-1, np.nan, [1])],
        *[({"tol": tol}, "tol") for tol in (0, 1, np.nan, "small")],
        *[({"max_iter": count}, "max_iter") for count in (0, 1.5, None)],
        ({"loss": "huber"}, "loss must be one of"),
        ({"loss": "quantile", "tau": 1}, "tau"),
        ({"tau": 0.9}, "tau=0.9 needs loss"),
        ({"concave": "no"}, "concave"),
        ({"warm_start": 3}, "warm_start"),
    ],
)
def test_invalid_input_is_rejected_before_solving(overrides, message, monkeypatch):
    monkeypatch.setattr(cf._AdmmState, "run_round", None)
    with pytest.raises(ValueError, match=message):
        cf.fit_convex(**VALID_ARGUMENTS | overrides)


def test_columns_are_matched_by_name():
    X, y = make_sample(0, 40)
    table = pd.DataFrame(X, columns=["labour", "capital"])
    f = cf.fit_convex(table, y, 0.01, monotone={"capital": 1})
    assert_same_function(f, cf.fit_convex(X, y, 0.01, monotone=[0, 1]))
    swapped = table[["capital", "labour"]]
    assert_array_equal(f(swapped), f(X))
    assert_array_equal(f(swapped.assign(note="text")), f(X))
    assert f(swapped.iloc[3]) == f(X[3])
    single = cf.fit_convex(table.labour, y, 0.01, monotone={"labour": 1})
    assert_array_equal(single(swapped), single(table.labour))
    assert_array_equal(single(swapped.iloc[3]), single(X[3:4, 0]))
    numbered = cf.fit_dc(pd.DataFrame(X), y, 0.01)
    assert_array_equal(numbered(pd.DataFrame(X)[[1, 0]]), numbered(X))
    with pytest.raises(ValueError, match="columns.*land.*capital"):
        f(table.rename(columns={"capital": "land"}))


def test_feature_names_are_read_only_from_columns():
    class Named(np.ndarray):  # Arrays of dask, xarray and h5py also have a `name`.
        name = "array-1"

    X, y = make_sample(0)
    f = cf.fit_convex(X.view(Named), pd.Series(y, index=np.arange(20) + 100), 0.01)
    assert f.feature_names is None
    table = pd.DataFrame(X, columns=["a", np.nan])
    assert_array_equal(cf.fit_convex(table, y, 0.01)(table), f(X))
    arrow = pa.table({"a": X[:, 0], "b": X[:, 1]})
    assert_array_equal(cf.fit_convex(arrow, y, 0.01)(arrow.select(["b", "a"])), f(X))


@pytest.mark.parametrize(
    "table",
    [
        pd.DataFrame({"a": FIVE_POINTS, "farm": pd.Categorical([1, 2, 1, 2, 3])}),
        pd.Series([1, 2, 1, 2, 3], name="farm", dtype="category"),
        pl.DataFrame({"farm": list("12123")}, schema={"farm": pl.Categorical}),
        pl.DataFrame({"farm": list("12123")}, schema={"farm": pl.Enum(list("123"))}),
        pa.table({"farm": pa.array([1, 2, 1, 2, 3]).dictionary_encode()}),
        pa.table({"farm": pa.array([1, 2, 1, 2, 3]).dictionary_encode()}).to_pandas(
            types_mapper=pd.ArrowDtype
        ),
    ],
)
def test_categorical_features_are_rejected_but_labels_are_accepted(table):
    labels = pd.Series([1.0, 2, 1, 2, 2], dtype="category")
    for call in (
        lambda: cf.fit_convex(table, FIVE_POINTS),
        lambda: cf.fit_smooth(table, FIVE_POINTS),
        lambda: cf.fit_bregman(table, labels),
        lambda: cf.fit_frontier(FIVE_POINTS, FIVE_POINTS + 3, "cost", context=table),
        lambda: cf.DCRegressor().fit(table, FIVE_POINTS),
        lambda: cf.ConvexFunction([1], [0])(table),
    ):
        with pytest.raises(ValueError, match="'farm' is categorical.*pd.get_dummies"):
            call()
    assert cf.fit_bregman(FIVE_POINTS, labels, 0.1).info.converged


NULL_DICTIONARY = pa.chunked_array([pa.array([1.0, 2, None, 1]).dictionary_encode()])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"X": pl.DataFrame({"a": FIVE_POINTS[1:]}).lazy()}, r"LazyFrame.*collect\(\)"),
        ({"X": pl.DataFrame({"a": np.ones((4, 2))})}, "several values per row in column 'a'"),
        ({"X": pl.DataFrame({"a": [{"u": 1.0, "v": 2.0}] * 4})}, "several values per row in column 'a'"),
        ({"y": NULL_DICTIONARY}, "y has a missing value.*position 2"),
        ({"y": pa.table({"y": NULL_DICTIONARY})}, "y has a missing value.*row 2"),
        (
            {
                "X": xr.DataArray([1, 2, 3, 4], {"i": range(4)}),
                "y": xr.DataArray([1, 2, 3, 4], {"i": [3, 2, 1, 0]}),
            },
            "different orders",
        ),
        (
            {"X": xr.DataArray([1, 2, 3, 4], {"i": range(4)}), "y": pd.Series(1, [3, 2, 1, 0])},
            "different orders",
        ),
        ({"max_slope": {0: (-3, -1)}}, r"max_slope\[0\] must be one number"),
    ],
)
def test_tables_are_not_misread(change, message):
    with pytest.raises(ValueError, match=message):
        cf.fit_convex(**VALID_ARGUMENTS | change)


@pytest.mark.parametrize(
    "labels",
    [
        NULL_DICTIONARY,
        pa.table({"y": pa.array(["a", "b", None, "a"]).dictionary_encode()}),
        np.array([1, 2, "NaT", 1], "datetime64[D]"),
        np.ma.array(list("abab"), mask=[0, 0, 1, 0]),
    ],
)
def test_missing_labels_are_refused(labels):
    model = cf.BregmanClassifier(0.1, n_neighbors=1).fit(np.eye(4), [0, 1, 0, 1])
    for call in (cf.fit_bregman, model.score):
        with pytest.raises(ValueError, match="missing value at position 2"):
            call(np.eye(4), labels)


def test_duplicate_arrow_column_names_are_read_by_position():
    X, y = make_sample(0)
    table = pa.table(list(X.T), names=["a", "a"])
    assert_array_equal(cf.fit_convex(table, y, 0.01)(table), cf.fit_convex(X, y, 0.01)(X))


# ==================================================================================================
# Fitted functions and kernels
# ==================================================================================================


@given(seeds, st.booleans(), arrays(float, (2, 9, 2), elements=floats), st.floats(0, 1))
def test_convexity_subgradient_and_lipschitz_inequalities(seed, concave, points, t):
    X, y = make_sample(seed)
    sign, (u, v) = (1, -1)[concave], points
    f = cf.fit_convex(X, sign * y, 0.01, concave=concave)
    assert (sign * (t * f(u) + (1 - t) * f(v) - f(t * u + (1 - t) * v)) >= -1e-9).all()
    assert (sign * (f(v) - f(u) - ((v - u) * f.subgradient(u)).sum(axis=1)) >= -1e-9).all()
    for norm in (1, 2, np.inf):
        assert (abs(f(u) - f(v)) <= f.lipschitz(norm) * np.linalg.norm(u - v, norm, 1) + 1e-9).all()


@pytest.mark.parametrize("fit", [cf.fit_convex, cf.fit_smooth])
def test_scipy_minimizes_a_univariate_fit(fit):
    x = np.linspace(-1, 1, 41)
    f = fit(x, (x - 0.2) ** 2)
    assert minimize(f, [0.5], jac=f.subgradient).x == pytest.approx([0.2], abs=0.03)


@pytest.mark.parametrize("d", [2, 3, 6])
def test_bounding_box_scans_match_numpy(d):
    rng = np.random.default_rng(d)
    centres, X = rng.standard_normal((5003, d)), rng.standard_normal((4100, d))
    centres = centres[cf._compute_scan_order(centres)]
    f = cf.ConvexFunction(2 * centres, 0.01 * rng.standard_normal(5003) - (centres**2).sum(axis=1))
    assert_allclose(f(X), [(f.slopes @ x + f.intercepts).max() for x in X], atol=1e-12)
    box = cf._build_bounding_boxes(cf._pack_pieces(f.slopes[:64], f.intercepts[:64]), 8)[0, :, 0]
    (centre, offset, half_width), queries = (
        box[:-1].reshape(3, d),
        np.vstack([X, 1e3 * np.eye(d), -1e3 * np.eye(d)]),
    )
    max_values = (queries @ f.slopes[:64].T + f.intercepts[:64]).max(axis=1)
    assert (box[-1] + queries @ centre + np.abs(queries + offset) @ half_width >= max_values).all()


def test_lipschitz_values():
    f = cf.ConvexFunction([[3, -4], [0, 4.5]], [0, 0])
    assert [f.lipschitz(norm) for norm in (1, 2, np.inf)] == pytest.approx([4.5, 5, 7])


@given(seeds, st.integers(1, 70), st.integers(0, 20), st.integers(1, 11), st.booleans())
def test_evaluation_matches_numpy(seed, piece_count, m, d, concave):
    rng = np.random.default_rng(seed)
    A, b, X = (
        rng.standard_normal((piece_count, d)),
        rng.standard_normal(piece_count),
        rng.standard_normal((m, d)),
    )
    f, piece_values = cf.ConvexFunction(A, b, concave), X @ A.T + b
    active_index = piece_values.argmin(axis=1) if concave else piece_values.argmax(axis=1)
    assert_allclose(f(X), piece_values[np.arange(m), active_index], atol=1e-12)
    assert_array_equal(f.subgradient(X), A[active_index])
    assert_allclose(np.ravel([f(x) for x in X]), f(X), atol=1e-12)


def test_invalid_queries_and_arrays_are_rejected():
    f = cf.ConvexFunction([[1, 2], [0, -1]], [0, 0])
    for query in (np.array([0, np.nan]), np.array([0, -np.inf]), [[1, "a"]], [1, 2, 3], 4.0):
        with pytest.raises(ValueError, match="X "):
            f(query)
    with pytest.raises(ValueError, match="intercepts"):
        cf.ConvexFunction([[1, 2]], [0, 0])
    assert "concave" in repr(cf.ConvexFunction(f.slopes, f.intercepts, np.array(True)))
    with pytest.raises(ValueError, match="read-only"):
        f.slopes[0] = 0


def test_knots_require_one_feature():
    with pytest.raises(ValueError, match="knots needs a function of one feature"):
        _ = cf.fit_convex(*make_sample(0), 0.1).knots


def test_query_memory_is_bounded():
    X, y = make_bowl(20_000, 10)
    f, rows = cf.ConvexFunction(X[:500, :2], y[:500]), np.zeros((1_000_000, 2))
    assert measure_peak_megabytes(lambda: f(rows)) < 50
    D = cf.BregmanDivergence(f)
    assert measure_peak_megabytes(lambda: D.neighbors(X[:5000, :2], X[:5000, :2])) < 50


@pytest.mark.parametrize("d", [1, 2, 5])
@pytest.mark.parametrize("fit", [cf.fit_convex, cf.fit_dc, lambda X, y, _: cf.fit_smooth(X, y)])
def test_plot(fit, d):
    X, y = make_sample(0, 40, d)
    table = pd.DataFrame(X, columns=list("abcde")[:d])
    f = fit(table, y, 0.01)
    axes = np.ravel(f.plot(table, pd.DataFrame({"name": y})))
    assert [ax.get_xlabel() for ax in axes] == (["a"] if d == 2 else list(table))
    if d != 2:
        x, plotted = axes[0].lines[0].get_data()
        assert_allclose(plotted, f(np.c_[x, np.tile(np.median(X[:, 1:], axis=0), (len(x), 1))]))
        f.plot(table, ax=axes, label="again")
        assert axes[0].get_ylabel() == "name"
        assert axes[0].lines[-1].get_label() == "again"
    matplotlib.pyplot.close("all")


@given(arrays(float, (2, 11, 3), elements=floats), st.floats(0, 500))
def test_prox_is_optimal_and_non_expansive(points, weight):
    V, U = points
    P = cf.prox_linf(V, weight)
    # V - P is a subgradient of the penalty at P: it is in the dual ball, and aligned with P.
    assert (np.abs(V - P).sum(axis=0) <= weight + 1e-9).all()
    assert_allclose(((V - P) * P).sum(axis=0), weight * np.abs(P).max(axis=0), atol=1e-8)
    assert np.linalg.norm(P - cf.prox_linf(U, weight)) <= np.linalg.norm(V - U) + 1e-9


@given(seeds, st.integers(1, 70), st.integers(1, 5), st.booleans(), st.sampled_from([1e-3, 0.3, 1e4]))
def test_single_point_queries_match_batches(seed, pieces, d, concave, softness):
    rng = np.random.default_rng(seed)
    slopes, intercepts, X = (
        rng.standard_normal((pieces, d)),
        rng.standard_normal(pieces),
        rng.standard_normal((4, d)),
    )
    for f in (
        cf.ConvexFunction(slopes, intercepts, concave),
        cf.SmoothFunction(slopes, intercepts, softness, concave),
    ):
        assert_allclose([f(x) for x in X], f(X)[:, None] if d == 1 else f(X), atol=1e-9)
        assert_allclose([f.subgradient(x) for x in X], f.subgradient(X), atol=1e-9)
        assert d > 1 or f(float(X[0, 0])) == pytest.approx(f(X)[0])
        with pytest.raises(ValueError, match="missing value"):
            f.subgradient(np.full(d, np.nan))


@pytest.mark.parametrize("concave", [False, True])
@pytest.mark.parametrize("d", [1, 3])
def test_hessian_matches_finite_differences_and_suits_scipy(d, concave):
    X, y = make_bowl(200, d, noise=0.05)
    sign = -1 if concave else 1
    s = cf.fit_smooth(X, sign * y, concave=concave)
    expected = [
        (s.subgradient(X[:5] + step) - s.subgradient(X[:5] - step)) / 2e-4 for step in 1e-4 * np.eye(d)
    ]
    assert_allclose(s.hessian(X[:5]), np.transpose(expected, (1, 0, 2)), atol=1e-4)
    assert_allclose(s.hessian(X[0]), s.hessian(X[:1])[0])
    if not concave:
        result = minimize(s, np.full(d, 0.5), jac=s.subgradient, hess=s.hessian, method="trust-exact")
        assert_allclose(result.x, 0, atol=0.1)


# ==================================================================================================
# Compression
# ==================================================================================================


def test_compress_absolute_value():
    x = np.linspace(-1, 1, 101)
    for f in (cf.fit_convex(x, abs(x)), cf.fit_convex(x, abs(x), 0)):
        compressed = f.compress(x, max_error=1e-3)
        assert_allclose(np.sort(compressed.slopes.ravel()), [-1, 1], atol=2e-3)


@pytest.mark.parametrize("concave", [False, True])
def test_compress_reports_its_error_and_preserves_shape_constraints(concave):
    X, y = bench.make_production_data(400)
    X = np.c_[X, np.full(400, 0.1)]
    sign = 1 if concave else -1
    f = cf.fit_convex(X, sign * y, 0.001, concave=concave, monotone=sign)
    errors = []
    for options in ({"n_pieces": 1}, {"n_pieces": 4}, {"max_error": 0.02}, {"max_error": 0}):
        g = f.compress(X, **options)
        assert g.error == pytest.approx(np.abs(g(X) - f(X)).max(), abs=1e-12)
        assert len(g.slopes) <= options.get("n_pieces", len(f.slopes))
        assert g.error <= options.get("max_error", np.inf) + 1e-12
        assert (sign * g.slopes >= 0).all()
        assert g.concave == concave
        errors.append(g.error)
    assert errors == sorted(errors, reverse=True)
    with pytest.raises(ValueError, match="n_pieces or max_error"):
        f.compress(X)


def test_compress_is_near_optimal_for_a_parabola():
    x = np.linspace(-1, 1, 401)
    f = cf.ConvexFunction(2 * x, -(x**2))
    assert f.compress(x, n_pieces=8).error < 1.5 / (2 * 8**2)


@pytest.mark.parametrize(
    ("example", "max_affine_error", "smooth_error"), [(0, 0.24, 0.0024), (1, 0.745, 0.0165)]
)
def test_few_pieces_reach_published_errors(example, max_affine_error, smooth_error):
    X, y, piece_count = make_gpfit_examples()[example]
    f, s = cf.fit_convex(X, y).compress(X, piece_count, y=y), cf.fit_smooth(X, y, piece_count)
    assert len(f.slopes) == len(s.slopes) == piece_count
    assert 100 * compute_rms(f(X) - y) < max_affine_error
    assert 100 * compute_rms(s(X) - y) < smooth_error


@pytest.mark.parametrize("concave", [False, True])
@pytest.mark.parametrize(("side", "sign"), [("above", 1), ("below", -1)])
def test_compress_satisfies_the_side_constraint(side, sign, concave):
    X, y = make_bowl(300, 2, noise=0.02)
    y *= -1 if concave else 1
    f = cf.fit_convex(X, y, 1e-4, concave=concave)
    for target, given_y in ((f(X), None), (y, y)):
        errors = sign * (f.compress(X, 12, y=given_y, side=side)(X) - target)
        assert 0 <= errors.min() < 1e-9
        assert errors.max() < 0.5


def test_compress_on_repeated_rows():
    rng = np.random.default_rng(9)
    X = rng.integers(1, 6, (40, 2))
    y = (X**2).sum(axis=1) + rng.normal(size=40)
    assert (cf.fit_convex(X, y, 0).compress(X, 3, y=y, side="above")(X) >= y).all()


def test_compress_warns_when_it_exceeds_max_error():
    X, y = make_bowl(100, 1)
    with pytest.warns(cf.ConvergenceWarning, match="above max_error=0.01"):
        cf.fit_convex(X, y).compress(X, max_error=0.01, y=y)


def test_compress_preserves_linear_columns_and_homogeneity():
    X, y = bench.make_firms(200)
    f = cf.fit_convex(X, y, 0, concave=True, homogeneous=True, linear=[3])
    compressed = f.compress(X, 5, y=y)
    assert not compressed.intercepts.any()
    assert compressed.coefficients == f.coefficients
    assert compute_rms(compressed(X) - y) < 1.2 * compute_rms(f(X) - y)


def test_an_lp_reproduces_a_compressed_function():
    X, y = make_bowl(300, 3)
    f = cf.fit_convex(X, y, 0.01).compress(X, n_pieces=10)
    for x in X[:5]:
        epigraph = np.c_[f.slopes, -np.ones(len(f.slopes))]
        result = linprog([0, 0, 0, 1], epigraph, -f.intercepts, bounds=[*np.c_[x, x], (None, None)])
        assert result.fun == pytest.approx(f(x))


@pytest.mark.parametrize("concave", [False, True])
def test_compress_a_smooth_function(concave):
    X, y = make_bowl(300, 2, noise=0.05)
    table, sign = pd.DataFrame(X, columns=["a", "b"]), -1 if concave else 1
    s = cf.fit_smooth(table, sign * y, concave=concave)
    f = s.compress(table, max_error=0.1, side="above")
    assert (f.concave, f.feature_names, len(f.slopes) < 60) == (concave, ("a", "b"), True)
    assert 0 <= (f(X) - s(X)).min() <= (f(X) - s(X)).max() == pytest.approx(f.error)
    assert f.error <= 0.1


# ==================================================================================================
# The paper's ADMM
# ==================================================================================================


@pytest.mark.parametrize(("n", "d"), [(30, 1), (37, 4)])
def test_paper_admm_matches_the_numpy_baseline(n, d):
    X, y = make_bowl(n, d)
    steps = list(itertools.islice(bench.iterate_dense_admm(X, y, 0.05, 0.01), 25))
    means = [np.mean(part, axis=0) for part in zip(*steps, strict=True)]
    for count, average, (values, slopes) in [(1, False, steps[0]), (25, False, steps[-1]), (25, True, means)]:
        f = cf.paper_admm(X + 3, y, 0.05, count, rho=0.01, average=average)
        assert_allclose(f.slopes, slopes, atol=1e-9)
        assert_allclose(f.intercepts + (f.slopes * (X + 3)).sum(axis=1), values, atol=1e-9)


def test_paper_admm_satisfies_the_bound_of_theorem_two():
    x = np.linspace(-1, 1, 30)
    y, lam, iteration_count = x / x.std(), 0.4, 4000
    bound, f = 6 * 30 / (iteration_count + 1), cf.paper_admm(x, y, lam, iteration_count)
    optimum = fit_exactly(x, y, lam).info.lower_bound
    assert lam >= 3 / np.sqrt(2 * 30)
    assert optimum + bound < y.var()
    assert optimum <= compute_objective(f, x[:, None], y, lam, standardize=False) <= optimum + bound


def test_paper_admm_rejects_large_n():
    with pytest.raises(ValueError, match=r"50000 rows.*74\.5 GiB.*limit of 2 GiB"):
        cf.paper_admm(np.zeros(50_000), np.zeros(50_000), 0.1, 1)


def test_paper_admm_reports_badly_scaled_features():
    X, y = make_sample(0)
    with pytest.raises(ValueError, match="standardise X"):
        cf.paper_admm(1e12 * X[:, [0, 0]], y, 0.1, 5)


# ==================================================================================================
# Smooth fits
# ==================================================================================================


@settings(max_examples=12)
@given(seeds, st.booleans(), arrays(float, (2, 9, 2), elements=floats), st.floats(0, 1))
def test_smooth_fits_satisfy_shape_constraints_everywhere(seed, concave, points, t):
    X, y = make_sample(seed, 40)
    sign, (u, v) = (1, -1)[concave], points
    s = cf.fit_smooth(X, sign * y, concave=concave, monotone=[1, 0], max_slope={1: 0.8})
    softness, slopes = sign * s.softness, s.subgradient(u)
    assert_allclose(
        s(u), softness * special.logsumexp((u @ s.slopes.T + s.intercepts) / softness, axis=1), atol=1e-9
    )
    assert_allclose(
        slopes, special.softmax((u @ s.slopes.T + s.intercepts) / softness, axis=1) @ s.slopes, atol=1e-7
    )
    assert (sign * (t * s(u) + (1 - t) * s(v) - s(t * u + (1 - t) * v)) >= -1e-9).all()
    assert (sign * (s(v) - s(u) - ((v - u) * slopes).sum(axis=1)) >= -1e-9).all()
    assert slopes[:, 0].min() >= 0
    assert np.abs(slopes[:, 1]).max() <= 0.8


@pytest.mark.parametrize(
    ("name", "max_ratio"), [("bowl 8", 0.4), ("two ridges", 0.5), ("max-affine", 1), ("plane", 0.8)]
)
def test_smooth_fits_have_lower_test_error_than_certified_fits(name, max_ratio):
    smooth, certified = (
        np.mean([bench.compute_errors(fit, name, 200, seed) for seed in (1, 2)], axis=0)
        for fit in (cf.fit_smooth, cf.fit_convex)
    )
    assert (smooth < max_ratio * certified).all()


def test_smooth_fit_error_on_the_l1_norm_is_bounded():
    """The l1 norm is the best case for the certified fit's penalty, so the smooth fit has a larger error."""
    smooth, certified = (
        np.mean([bench.compute_errors(fit, "l1 norm", 200, seed) for seed in (1, 2)], axis=0)
        for fit in (cf.fit_smooth, cf.fit_convex)
    )
    assert (smooth < [2.25, 1.6] * certified).all()


@pytest.mark.parametrize("n", [3000, 45_000])
def test_smooth_fits_of_many_rows(n):
    X, y = make_bowl(n, 2)
    assert compute_rms(cf.fit_smooth(X, y)(X) - make_bowl(n, 2, noise=0)[1]) < 1.5 / n**0.5


def test_smooth_fit_of_a_noise_free_quadratic():
    X, X_test = np.random.default_rng(0).uniform(-1, 1, (2, 1000, 5))
    assert compute_rms(cf.fit_smooth(X, (X**2).sum(axis=1))(X_test) - (X_test**2).sum(axis=1)) < 0.012


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(("levels", "centre"), [(4, [1.4]), (3, [1.4, 0.7])])
def test_replicates_equal_their_mean_weighted_by_count(levels, centre, seed):
    rng, design = np.random.default_rng(seed), np.array(list(np.ndindex(*[levels] * len(centre))), float)
    counts = rng.integers(2, 11, len(design))
    X = design.repeat(counts, axis=0)
    y = ((X - centre) ** 2).sum(axis=1) + 0.02 * rng.standard_normal(len(X))
    s, means = cf.fit_smooth(X, y), np.add.reduceat(y, counts.cumsum() - counts) / counts
    assert_allclose(minimize(s, design[0], jac=s.subgradient).x, centre, atol=0.03)
    assert_allclose(s(X + 0.3), cf.fit_smooth(design, means, sample_weight=counts)(X + 0.3), atol=1e-5)


@pytest.mark.parametrize("seed", range(5))
def test_call_prices_imply_a_density_with_one_mode(seed):
    strike = np.linspace(60, 140, 41)
    call_prices = compute_call_price(strike) + 0.02 * np.random.default_rng(seed).standard_normal(41)
    s = cf.fit_smooth(strike, call_prices, monotone=-1, max_slope=1)
    density, mode_count = compute_curvature_and_mode_count(s, 60, 140)
    true_density = compute_curvature_and_mode_count(compute_call_price, 60, 140)[0]
    assert mode_count == 1
    assert np.abs(density - true_density).sum() < 0.1 * true_density.sum()
    assert -1 <= s.slopes.min() <= s.slopes.max() <= 0


@pytest.mark.parametrize(
    ("true_function", "x", "options", "tolerance"),
    [
        (compute_call_price, np.linspace(60, 140, 17), {"monotone": -1, "max_slope": 1}, 0.02),
        (np.exp, np.arange(5.0), {}, 1e-4),
        (lambda x: np.exp(-5 * x), np.linspace(0, 2, 50), {}, 0.01),
        (lambda x: np.exp(5 * x), np.linspace(0, 2, 50), {}, 0.01),
        (lambda x: 1 / x, np.linspace(0.01, 1, 100), {}, 0.005),
        (np.sqrt, np.geomspace(1e-3, 1, 30), {"concave": True, "sample_weight": np.arange(30) + 1}, 0.005),
    ],
)
def test_smooth_fit_interpolates_noise_free_data_monotonically(true_function, x, options, tolerance):
    s = cf.fit_smooth(x, true_function(x), **options)
    assert_allclose(s(x), true_function(x), rtol=tolerance)
    assert (
        np.diff(s(np.linspace(x[0], x[-1], 999))) * (true_function(x[-1]) - true_function(x[0])) > 0
    ).all()


@given(seeds, st.integers(3, 30))
def test_smooth_fit_interpolates_any_convex_data(seed, n):
    rng = np.random.default_rng(seed)
    steps = rng.uniform(0.2, 2, n)
    y = np.cumsum(steps * (np.cumsum(rng.integers(0, 4, n)) - 5.5))
    s, last_slope = cf.fit_smooth(steps.cumsum(), y), (y[-1] - y[-2]) / steps[-1]
    assert_allclose(s(steps.cumsum()), y, atol=1e-3 * np.ptp(y))
    assert s.subgradient(steps.sum()) <= last_slope + 3 * 3.01


def test_smooth_fit_extrapolates_from_its_boundary_slope():
    x = np.linspace(0.01, 1, 100)
    s = cf.fit_smooth(x, 1 / x)
    assert s.subgradient(1) == pytest.approx(-1, abs=0.03)
    assert s(1.05) == pytest.approx(1 / 1.05, abs=0.005)


@pytest.mark.parametrize("n", [7, 57])
@pytest.mark.parametrize("true_function", [np.reciprocal, lambda x: -np.log(x)])
def test_smooth_fit_interpolates_data_spanning_many_orders_of_magnitude(true_function, n):
    x = np.geomspace(1e-12, 1, n)
    assert_allclose(
        cf.fit_smooth(x, true_function(x))(x), true_function(x), atol=1e-3 * np.ptp(true_function(x))
    )


def test_heteroscedastic_reweighting_still_fits_large_values():
    rng = np.random.default_rng(15)
    X = np.exp(2 * rng.normal(size=(30, 2)))
    y_true = X.prod(axis=1) ** 0.4
    s = cf.fit_smooth(X, y_true * np.exp(0.3 * rng.normal(size=30)), concave=True)
    assert np.mean((s(X) - y_true) ** 2) < 0.3 * y_true.var()


@pytest.mark.parametrize("noise", [0, 0.003])
@pytest.mark.parametrize("left_slope", [-1, 0])
def test_smooth_fit_preserves_slope_discontinuities(left_slope, noise):
    x = np.linspace(-1, 1, 60)
    y = np.maximum(left_slope * (x - 0.2), x - 0.2) + noise * np.random.default_rng(0).standard_normal(60)
    assert_allclose(cf.fit_smooth(x, y).subgradient([0.17, 0.23]), [left_slope, 1], atol=0.05)


def test_a_smooth_fit_of_a_constant_is_that_constant():
    s = cf.fit_smooth(np.arange(1000), np.zeros(1000))
    assert s([-5, 500, 2000]).tolist() == [0, 0, 0]


def test_heteroscedastic_reweighting_recovers_small_firm_elasticities():
    def estimate_elasticity(seed, **options):
        X, output, noise = make_skewed_firms(100, 1.5, seed)
        s = cf.fit_smooth(X, output * np.exp(0.2 * noise), concave=True, monotone=1, **options)
        small_firms = X[np.argsort(output)[:25]]
        return np.median((s.subgradient(small_firms) * small_firms).sum(axis=1) / s(small_firms))

    assert np.mean([estimate_elasticity(seed) for seed in range(6)]) == pytest.approx(0.8, abs=0.1)
    assert np.mean([estimate_elasticity(seed, sample_weight=np.ones(100)) for seed in range(6)]) < 0.6


@pytest.mark.parametrize(
    ("d", "outlier", "max_ratio"), [(1, 10, 0.01), (1, 999_999_999, 0.01), (3, 10, 0.05), (3, 1000, 1)]
)
def test_smooth_fit_is_robust_to_an_outlier_row(d, outlier, max_ratio):
    """The reference is the least-squares plane of the other rows. A convex function fits all rows exactly."""
    X, y = make_outlier_row_data(d, outlier)
    assert compute_rms(cf.fit_smooth(X, y)(X) - y) <= max_ratio * compute_plane_error(X[1:], y[1:])


def test_smooth_fit_with_an_extreme_outlier_row_is_no_worse_than_a_constant():
    """Known limitation: at d=3 the fit matches the outlier, but is nearly constant on the other rows."""
    X, y = make_outlier_row_data(3, 999_999_999)
    residuals = cf.fit_smooth(X, y)(X) - y
    assert compute_rms(residuals) <= y.std()
    assert abs(residuals[0]) <= 0.05 * y.std()


@pytest.mark.parametrize(("d", "n_pieces"), [(2, 100_000), (12_000, "auto")])
def test_oversized_smooth_fits_are_rejected(d, n_pieces):
    with pytest.raises(ValueError, match="at most 2000"):
        cf.fit_smooth(*make_bowl(20, d), n_pieces)


@pytest.mark.parametrize("d", [1, 2])
def test_smooth_fits_are_invariant_to_units_row_order_and_zero_weight_rows(d):
    X, y = make_sample(0, 80, d)
    s, scale = cf.fit_smooth(X, y), np.array([1e9, 1e-6])[:d]
    assert_same_function(s, cf.fit_smooth(X[::-1], y[::-1]))
    padded = cf.fit_smooth(np.r_[X[::-1], X], np.r_[y[::-1], -y], sample_weight=np.arange(160) < 80)
    assert_same_function(padded, cf.fit_smooth(X, y, sample_weight=np.ones(80)))
    rescaled = cf.fit_smooth((X + 100) * scale, 1e5 * (y - 50))
    assert_allclose(rescaled((X + 100) * scale) / 1e5 + 50, s(X), atol=1e-5)


def test_smooth_functions_never_overflow():
    sharp = cf.SmoothFunction([-1, 1], [0, 0], 1e-300)
    assert sharp([-1e300, 2]).tolist() == [1e300, 2]
    assert sharp.subgradient(-1e300).tolist() == [-1]


def test_softness_and_pieces_must_be_positive():
    with pytest.raises(ValueError, match="softness"):
        cf.SmoothFunction([1], [0], 0)
    with pytest.raises(ValueError, match="n_pieces"):
        cf.fit_smooth(*make_sample(0), 0)


@pytest.mark.parametrize("n", [1, 2, 3, 6])
def test_smooth_fits_of_degenerate_data(n):
    X, y = make_sample(0, n, 4)
    X = np.c_[X, X[:, 0], np.ones(n)]
    assert compute_rms(cf.fit_smooth(X, y)(X) - y) <= compute_plane_error(X, y) + 1e-6 * y.std() + 1e-9
    assert_allclose(cf.fit_smooth(X, np.full(n, 7))(X + 1), 7)


@pytest.mark.parametrize("seed", range(5))
def test_smooth_fit_recovers_a_parabola_from_a_short_exact_table(seed):
    x = np.random.default_rng(seed).lognormal(0, 0.8, 10)
    s = cf.fit_smooth(x, (x - x.mean()) ** 2)
    assert_allclose(s.subgradient(x), 2 * (x - x.mean()), atol=0.01 * np.ptp(x))


@pytest.mark.parametrize("noise", [0, 0.002])
@pytest.mark.parametrize("vertex", [0.58, 0.65])  # At 0.58 the last chord barely rises, and at 0.65 it falls.
def test_smooth_fit_recovers_a_parabola_that_turns_between_distant_rows(vertex, noise):
    x, grid = np.append(np.linspace(0, 0.2, 9), 1), np.linspace(0, 1, 50)
    y = (x - vertex) ** 2 + noise * np.random.default_rng(0).standard_normal(10)
    assert_allclose(cf.fit_smooth(x, y)(grid), (grid - vertex) ** 2, atol=0.01)
    assert cf.fit_smooth(x, y, monotone=-1).subgradient(grid).max() <= 0


@pytest.mark.parametrize("seed", [31, *range(8)])
def test_smooth_boundary_slope_of_a_parabola_is_bounded(seed):
    rng = np.random.default_rng(seed)
    x = rng.uniform(-1, 1, 20)
    outside = np.array([x.min() - 0.06, x.max() + 0.06])
    s = cf.fit_smooth(x, x**2 + 0.15 * rng.normal(size=20))
    assert_allclose(s(outside), outside**2, atol=0.5)


def test_smooth_boundary_slope_of_a_logarithm_is_bounded():
    rng = np.random.default_rng(99)
    x = rng.uniform(1, 10, 40)
    s = cf.fit_smooth(x, np.log(x) + 0.1 * rng.normal(size=40), concave=True)
    assert s(0.946) == pytest.approx(np.log(0.946), abs=0.3)


def test_smooth_fit_does_not_turn_sharply_to_reach_a_noisy_end_row():
    x, errors = np.linspace(0, 1, 30), []
    for seed in range(40):
        y_true = np.exp(2 * x)
        s = cf.fit_smooth(x, y_true * (1 + 0.15 * np.random.default_rng(seed).standard_normal(30)))
        errors.append(s.subgradient(1.0)[0] / (2 * np.exp(2)))
    assert max(errors) < 4


def test_smooth_fit_of_a_noisy_reciprocal_is_steeper_than_its_end_chord():
    """The end slope is -400, and the end chord's is -170."""
    x = np.linspace(0.05, 1, 15)
    samples = 1 / x + 0.1 * np.random.default_rng(0).standard_normal((20, 15))
    assert np.mean([cf.fit_smooth(x, y).subgradient(0.05) for y in samples]) == pytest.approx(-400, rel=0.15)


def test_smooth_fits_of_small_skewed_tables_extrapolate_like_the_certified_fit():
    ratios = []
    for seed in range(30):
        rng = np.random.default_rng(seed)
        X, points = 10 ** rng.uniform(-2, 0, (14, 2)), 10 ** rng.uniform(-2, 0, (500, 2))
        y = -np.sqrt(X).sum(axis=1) + 0.1 * rng.standard_normal(14)
        smooth, certified = (
            compute_rms(fit(X, y)(points) + np.sqrt(points).sum(axis=1))
            for fit in (cf.fit_smooth, cf.fit_convex)
        )
        ratios.append(smooth / certified)
    assert np.median(ratios) < 1
    assert max(ratios) < 2


@pytest.mark.parametrize("seed", range(6))
def test_smooth_fit_of_highly_correlated_features_beats_a_constant(seed):
    rng = np.random.default_rng(seed)
    X = 0.1 * rng.normal(size=(540, 10)) + 0.99**0.5 * rng.normal(size=(540, 1))
    expected = X[:, 0] + X[:, 1] + 0.3 * X[:, 2] ** 2
    expected /= expected.std()
    s = cf.fit_smooth(X[:40], expected[:40] + rng.normal(size=40))
    assert compute_rms(s(X[40:]) - expected[40:]) < 1


@pytest.mark.parametrize("seed", range(4))
def test_smooth_fit_reaches_a_dominant_row_that_cross_validation_cannot_predict(seed):
    rng = np.random.default_rng(seed)
    X = np.vstack([rng.uniform(0, 1, (95, 3)), [2, 2, 2]])
    expected = np.maximum(X.sum(axis=1) - 3, 0) ** 1.5
    s = cf.fit_smooth(X, expected + 0.005 * rng.standard_normal(96), monotone=1)
    assert_allclose(s(X), expected, atol=0.05 * expected.max())


def test_smooth_fit_has_no_deep_minimum_in_a_gap():
    assert cf.fit_smooth([0, 1, 2, 3, 10], [9, 6, 3, 0, 1])(np.linspace(3, 10, 50)).min() > -5


def test_smooth_fit_reaches_a_distant_row():
    s = cf.fit_smooth([1, 2, 3, 1000], [0, 0, 0, 10], concave=True)
    assert_allclose(s([1, 500, 1000]), [0, 5, 10], atol=0.05)


def test_smooth_fit_interpolates_a_long_exact_table():
    x = np.arange(1, 20_001)
    assert_allclose(cf.fit_smooth(x, 1 / x)(x), 1 / x, atol=1e-3)


@pytest.mark.parametrize("levels", [3, 21])
def test_smooth_fit_of_an_exact_grid_is_as_accurate_as_the_certified_fit(levels):
    def compute_losses(X):
        return X[:, 0] ** 2 / (0.2 + X[:, 1]) / 1000

    X = make_grid(np.linspace(-100, 100, levels), np.linspace(0, 1, levels))
    points = np.random.default_rng(0).uniform([-100, 0], [100, 1], (2000, 2))
    s, f = (fit(X, compute_losses(X)) for fit in (cf.fit_smooth, cf.fit_convex))
    assert_allclose(s(X), compute_losses(X), atol=0.5)  # 1% of the range
    assert compute_rms(s(points) - compute_losses(points)) <= compute_rms(f(points) - compute_losses(points))


@pytest.mark.parametrize("seed", range(6))
def test_rounding_error_does_not_distort_a_smooth_parabola(seed):
    """The rounded values are still convex, so they are interpolated."""
    x, centre = np.linspace(0, 1, 14), np.random.default_rng(seed).uniform(0.2, 0.8)
    y = (8 * (x - centre) ** 2).round(2)
    s = cf.fit_smooth(x, y)
    assert_allclose(s(x), y, atol=1e-3 * np.ptp(y))
    assert_allclose(s.subgradient(x), 16 * (x - centre), atol=0.25)


def test_an_undetermined_piece_of_an_exact_table_is_the_flattest():
    x = np.array([0, 0.1, 0.3, 0.9, 1.2, 1.3, 3])
    y = np.append(6 - 3 * x[:-1], 3)
    grid = np.linspace(0, 3, 61)
    assert_allclose(cf.fit_smooth(x, y)(grid), np.interp(grid, x, y), atol=0.01)


def test_smooth_fit_locates_a_kink_between_two_rows():
    x = np.append(np.linspace(-1, 0, 20), np.linspace(0.5, 1, 20))
    grid = np.linspace(-1, 1, 81)
    assert_allclose(cf.fit_smooth(x, abs(x - 0.2))(grid), abs(grid - 0.2), atol=1e-3)


def test_a_piece_at_its_slope_bound_does_not_stop_the_piece_search():
    X = make_grid(np.linspace(0, 1, 15), np.linspace(0, 1, 15))
    expected = np.maximum(X.sum(axis=1) - 0.5, 0) ** 1.5
    y = expected + 0.003 * np.random.default_rng(0).standard_normal(len(X))
    assert compute_rms(cf.fit_smooth(X, y, monotone=1)(X) - expected) < 0.003


@pytest.mark.parametrize(("row_count", "noise"), [(1500, 0), (2000, 0.03)])
def test_a_pilot_of_some_rows_does_not_limit_a_steep_smooth_surface(row_count, noise):
    """The pilot's own error is about 0.08, and a fit within its slope bounds has 0.015."""
    rng = np.random.default_rng(0)
    X, points = rng.uniform(0.05, 1, (2, row_count, 2))
    s = cf.fit_smooth(X, (1 / X).sum(axis=1) + noise * rng.standard_normal(row_count))
    assert compute_rms(s(points) - (1 / points).sum(axis=1)) < 0.012


@pytest.mark.parametrize("seed", [2, 5, 98, 103])
def test_smooth_fit_does_not_fit_the_noise_of_the_largest_firms(seed):
    """They have high leverage. A score or a test of the noise that ignores it doubles the held-out error."""
    X, y = load_dataset("finnish_costs")
    design, errors = np.c_[X, np.ones(len(y))], []
    order = np.random.default_rng(seed).permutation(len(y))
    for held_out in (order[fold::5] for fold in range(5)):
        training = np.setdiff1d(order, held_out)
        plane = design @ np.linalg.lstsq(design[training], y[training], rcond=None)[0]
        errors.append((np.array([cf.fit_smooth(X[training], y[training])(X), plane]) - y)[:, held_out])
    smooth_error, plane_error = map(compute_rms, np.hstack(errors))
    assert smooth_error < 1.5 * plane_error


def test_a_small_gain_in_validation_loss_does_not_allow_a_steep_end_slope():
    rng = np.random.default_rng(1301)
    x = rng.uniform(0, 1, 14)
    f = cf.fit_convex(x, 4 * (x - 0.5) ** 2 + 0.1 * rng.standard_normal(14))
    assert f([x.min() - 0.03, x.max() + 0.03]).max() < 1.5  # The truth is under 1.13.


def test_noise_in_a_close_pair_at_the_boundary_does_not_cause_a_steep_slope():
    for seed in range(20):
        rng = np.random.default_rng(seed)
        x = np.append(rng.uniform(0, 1, 120), [-1e-5, 0])
        y = 0.02 / (0.02 + x) + 0.03 * rng.standard_normal(len(x))
        y[-2] = y[-1] + 0.1
        assert cf.fit_convex(x, y)(-0.01) < 3  # The truth is 2, and the pair's chord gives 100.


@pytest.mark.parametrize("fit", [cf.fit_convex, cf.fit_dc])
def test_lam_search_accepts_a_fold_whose_y_is_constant(fit):
    for seed in range(40):
        x, weight = np.random.default_rng(seed).uniform(0.1, 1, (2, 8))
        y = -1.0 * (x == np.sort(x)[3])
        assert fit(x, y, loss="expectile", tau=0.95, sample_weight=weight).info.converged


def test_pieces_of_single_boundary_rows_extrapolate_like_their_neighbours():
    """A quantile fit interpolates the hull's vertices, each with a piece whose slope is not determined."""
    errors, slope = [], [1, -2, 3, 1]
    for seed in range(12):
        rng = np.random.default_rng(seed)
        X, points = rng.uniform(0, 1, (60, 4)), rng.uniform(0, 1, (2000, 4))
        f = cf.fit_convex(X, X @ slope + 0.005 * rng.standard_normal(60), 0.03, loss="quantile")
        errors.append(np.abs(f(points) - points @ slope).max())
    assert np.mean(errors) < 0.5  # Without the rotation it is 0.7.


@given(seeds, st.integers(1, 30), st.integers(2, 4))
def test_rotating_free_pieces_keeps_the_values_and_the_range_of_slopes(seed, n, d):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, d))
    slopes, intercepts = rng.normal(size=(40, d)), rng.normal(size=40) / 3
    heights = X @ slopes.T + intercepts
    part = cf._drop_inactive_pieces(cf._Part(slopes, intercepts, heights.max(axis=1), heights.argmax(axis=1)))
    low, high = part.slopes.min(axis=0), part.slopes.max(axis=0)
    cf._rotate_free_pieces(cf._Problem(X, X[:, :0], None, cf._RegressionOptions().make_row_loss()), part)
    assert_allclose((X @ part.slopes.T + part.intercepts).max(axis=1), heights.max(axis=1), atol=1e-9)
    assert ((low <= part.slopes) & (part.slopes <= high)).all()


def test_default_fit_of_a_rounded_plane_has_no_steep_slope():
    for seed in range(20):
        X = 10 ** np.random.default_rng(seed).uniform(-3, 0, (14, 2))
        f = cf.fit_convex(X, (X @ [2, 3]).round(2))
        assert np.abs(f.slopes).max() < 30


@pytest.mark.parametrize("seed", range(4))
def test_default_quantile_fit_of_a_rounded_table_converges(seed):
    """The search solves at lam=0, and then returns to a tiny lam."""
    rng = np.random.default_rng(seed)
    X = np.exp(0.8 * rng.normal(size=(200, 1)) + 0.4 * rng.normal(size=(200, 2)))
    y = (np.maximum(X.sum(axis=1) - 4, 0) ** 1.5 / 5).round(2)
    f = cf.fit_convex(X, y, monotone=1, loss="quantile", tau=0.95)
    assert f.info.converged
    assert compute_rms(f(X) - y) < 0.05 * y.std()


@pytest.mark.parametrize(("n", "d", "noise"), [(300, 5, 0.005), (200, 3, 0.004)])
def test_smooth_fit_does_not_interpolate_noise_that_is_convex_by_chance(n, d, noise):
    rng = np.random.default_rng(0)
    X, points = rng.uniform(-1, 1, (2, n, d))
    s = cf.fit_smooth(X, (X**2).sum(axis=1) + noise * rng.standard_normal(n))
    assert compute_rms(s(points) - (points**2).sum(axis=1)) < noise


def test_an_inactive_slope_bound_does_not_change_a_smooth_fit():
    errors = []
    for seed in range(4):
        X, y = make_bowl(300, 3, seed, noise=0.2)
        expected = make_bowl(300, 3, seed, noise=0)[1]
        errors.append(
            [compute_rms(cf.fit_smooth(X, y, max_slope=bound)(X) - expected) for bound in (None, 200)]
        )
    free, bounded = np.mean(errors, axis=0)
    assert bounded < 1.2 * free


@pytest.mark.parametrize("seed", range(3))
def test_noise_weights_are_rejected_where_they_predict_worse(seed):
    """The small firms' curve is concave, so a fit that favours them would miss the large ones."""
    rng = np.random.default_rng(seed)
    size, new_size = np.exp(rng.uniform(0, 5, (2, 300)))
    y, expected = (x**0.6 + 0.3 * np.maximum(x - 40, 0) for x in (size, new_size))
    y *= np.exp(0.05 * rng.standard_normal(300))
    default, unweighted = (
        cf.fit_smooth(size, y, concave=True, sample_weight=w) for w in (None, np.ones(300))
    )
    assert compute_rms(default(new_size) - expected) < 1.15 * compute_rms(unweighted(new_size) - expected)


# ==================================================================================================
# Frontiers and envelopes
# ==================================================================================================


@pytest.mark.filterwarnings("ignore::convexfit.SkewWarning")
@pytest.mark.parametrize(
    ("errors", "returns", "rss_without_context", "rss_with_context", "delta"),
    [
        ("additive", "variable", 45469575.9, 45465743.5, -36.83),
        ("additive", "constant", 89432617.7, 89055606.9, -203.33),
        ("log", "variable", 1.5589496, 1.3259854, 0.42166),
        ("log", "constant", 1.9111334, 1.7144606, 0.36092),
    ],
)
def test_finnish_cost_frontiers(errors, returns, rss_without_context, rss_with_context, delta):
    table, y = load_dataset("finnish_costs")
    for context, expected in ((None, rss_without_context), (table[:, 5], rss_with_context)):
        fr = cf.fit_frontier(table[:, 2:5], y, "cost", returns=returns, errors=errors, context=context)
        assert (fr.residuals**2).sum() == pytest.approx(expected, rel=1e-5)
    assert fr.coefficients[0] == pytest.approx(delta, rel=1e-3)
    if (errors, returns) == ("log", "constant"):
        assert_allclose([fr.sigma_u, fr.sigma_v, fr.efficiency.mean()], [0.143821, 0.108385, 0.89275], 1e-4)
        assert_allclose(1 / fr.efficiency[:3], [1.14019, 1.1202, 1.12853], 1e-4)


def test_published_quantile_frontiers():
    table, y = load_dataset("finnish_costs")
    for tau, total in ((0.5, 18311.2535), (0.9, 7749.43102)):
        f = cf.fit_convex(table[:, 2:], y, 0, monotone=1, linear=[3], loss="quantile", tau=tau, tol=1e-5)
        assert 89 * f.info.objective == pytest.approx(total, rel=1e-5)


def test_published_frontiers_with_dummies():
    table, y = load_dataset("rice")
    for column_count, expected_rss in ((1, 1132.7745), (2, 807.8926)):
        dummies = pd.get_dummies(pd.DataFrame(table[:, :column_count]).astype(str))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", cf.SkewWarning)
            fr = cf.fit_frontier(table[:, 2:], y, "production", errors="additive", context=dummies)
        assert (fr.residuals**2).sum() == pytest.approx(expected_rss, rel=1e-5)


def test_published_dea():
    X, y = load_dataset("finnish_firms")
    dea = cf.fit_convex(X, y, 0, concave=True, monotone=1, side="above")
    assert np.mean(y / dea(X)) == pytest.approx(0.580, abs=5e-4)


def test_an_extreme_quantile_frontier_approximates_dea():
    X, y = load_dataset("finnish_firms")
    extreme = cf.fit_convex(X, y, concave=True, monotone=1, loss="quantile", tau=0.999)
    assert np.mean(y / extreme(X)) == pytest.approx(0.58, abs=0.02)  # A constant gives 0.07.


@pytest.mark.parametrize("constant", [False, True])
@pytest.mark.parametrize("d", [1, 2])
def test_the_default_envelope_is_dea(d, constant):
    X, output, noise = make_skewed_firms(200, 2)
    X, y = X[:, :d], output**1.25 * np.exp(-0.3 * np.abs(noise))
    f = cf.fit_convex(X, y, concave=True, monotone=1, side="above", homogeneous=constant)
    assert f.info.lam == 0
    assert_allclose(y / f(X), compute_dea_scores(X, y, 1, constant), atol=1e-3)


def test_the_default_cost_envelope_is_dea():
    table, y = load_dataset("finnish_costs")
    scores = cf.fit_convex(table[:, 2:5], y, monotone=1, side="below")(table[:, 2:5]) / y
    assert_allclose(scores, compute_dea_scores(table[:, 2:5], y, -1, False), atol=1e-3)
    assert scores[31] == pytest.approx(1, abs=1e-3)


@pytest.mark.parametrize("loss", LOSSES)
def test_a_homogeneous_envelope_of_one_row(loss):
    assert cf.fit_convex([[3, 2]], [14], 0, side="above", homogeneous=True, **loss)([6, 4]) == pytest.approx(
        28, rel=1e-3
    )


@pytest.mark.parametrize("returns", ["variable", "constant"])
def test_log_errors_match_a_general_solver(returns):
    (X, y), z = bench.make_firms(12), np.arange(12.0) % 3
    X = X[:, :2]
    f, a, _, _, D, _ = build_convexity_constraints(X)
    rows = np.pad(np.vstack([-D, *a]), [(0, 0), (0, 1)])
    constraints = [{"type": "ineq", "fun": rows.__matmul__, "jac": lambda _: rows}]
    if returns == "constant":
        constraints.append({"type": "eq", "fun": lambda v: (f - np.einsum("il,ilv->iv", X, a)) @ v[:-1]})
    start, bounds = np.r_[X.sum(axis=1), np.ones(26), 0], [(1e-3, None)] * 12 + [(None, None)] * 27
    best = minimize(
        lambda v: (np.log(y / v[:12]) - v[-1] * z) @ (np.log(y / v[:12]) - v[-1] * z),
        start,
        bounds=bounds,
        constraints=constraints,
        tol=1e-12,
        options={"maxiter": 999},
    )
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", cf.SkewWarning)
        fr = cf.fit_frontier(X, y, "production", returns=returns, context=z)
    assert [fr.residuals @ fr.residuals, fr.coefficients[0]] == pytest.approx(
        [best.fun, best.x[-1]], rel=1e-5, abs=1e-4
    )


@pytest.mark.parametrize("errors", ["log", "additive"])
@pytest.mark.parametrize(("kind", "sign"), [("production", -1), ("cost", 1)])
def test_a_frontier_recovers_the_true_parameters(kind, sign, errors):
    rng = np.random.default_rng(0)
    x, z, u = (
        rng.uniform(2, 6, 1500),
        pd.Series(rng.random(1500), name="z"),
        0.3 * np.abs(rng.normal(size=1500)),
    )
    combine = (lambda f, e: f * np.exp(e)) if errors == "log" else np.add
    y_true = combine(3 * x ** (1 + 0.4 * sign), 0.5 * z)
    y = combine(y_true, sign * u + rng.normal(0, 0.1, 1500))
    fr = pickle.loads(pickle.dumps(cf.fit_frontier(x, y, kind, errors=errors, context=z)))
    assert_allclose([fr.sigma_u, fr.sigma_v, fr.coefficients["z"]], [0.3, 0.1, 0.5], atol=0.04)
    assert compute_rms(fr(x, z) / y_true - 1) < 0.03
    assert_allclose(
        fr.subgradient(x * 0.999, z), (fr(x * 0.999 + 1e-8, z) - fr(x * 0.999, z)) / 1e-8, atol=1e-4
    )
    assert fr.efficiency.min() > 0
    assert fr.efficiency.max() < 1
    assert np.corrcoef(fr.efficiency, u)[0, 1] < -0.6
    assert "sigma_u" in repr(fr)
    assert "context 'z'" in repr(fr)


@pytest.mark.filterwarnings("ignore::convexfit.SkewWarning")
@pytest.mark.parametrize("returns", ["variable", "constant"])
def test_a_frontier_is_robust_to_a_large_context_effect_or_an_outlier(returns):
    (X, y), year = bench.make_firms(150), np.arange(150) % 8
    baseline, with_trend = (
        cf.fit_frontier(X, y * np.exp(rate * year), "production", returns=returns, context=year)
        for rate in (0, 0.5)
    )
    assert with_trend.coefficients[0] - baseline.coefficients[0] == pytest.approx(0.5, abs=1e-3)
    assert_allclose(with_trend.residuals, baseline.residuals, atol=2e-3)
    with pytest.raises(ValueError, match="context is so far from 0"):
        cf.fit_frontier(X, y * np.exp(year), "production", returns=returns, context=year + 2000)
    assert (
        cf.fit_frontier(X, np.append(1000 * y[0], y[1:]), "production", returns=returns).residuals.argmax()
        == 0
    )


@pytest.mark.filterwarnings("ignore::convexfit.SkewWarning")
def test_a_frontier_requires_context_and_matches_finite_differences():
    table, y = load_dataset("rice")
    X, year = table[:, 2:], table[:, 0] + 1989
    fr = cf.fit_frontier(X, y, "production", context=year)
    for call in (fr, fr.subgradient):
        with pytest.raises(ValueError, match="depends on the context"):
            call(X)
    x = X.mean(axis=0)
    finite_differences = (fr(x + 1e-6 * np.eye(3), 1993) - fr(x, 1993)) / 1e-6
    assert_allclose(fr.subgradient(x, 1993), finite_differences, rtol=1e-5)
    assert_allclose(fr.subgradient([x, x], [1993, 1993]), [finite_differences, finite_differences], rtol=1e-5)
    for call in (fr, fr.subgradient):
        with pytest.warns(UserWarning, match="1 of 2 rows get NaN.*outside the data"):
            outside, inside = call([0.1 * X[330], X[330]], 1993)
        assert np.isnan(outside).all()
        assert np.isfinite(inside).all()


@pytest.mark.filterwarnings("ignore::convexfit.SkewWarning")
def test_efficiency_is_nan_where_an_additive_frontier_is_not_positive():
    X, _, noise = make_skewed_firms(100, 1.5)
    y = X.sum(axis=1) * np.exp(0.4 * np.abs(noise))
    with pytest.warns(UserWarning, match='get NaN.*errors="log"'):
        fr = cf.fit_frontier(X, y, "cost", errors="additive")
    assert_array_equal(np.isnan(fr.efficiency), fr(X) <= 0)
    assert np.nanmin(fr.efficiency) > 0
    assert "nan" not in repr(fr)


@pytest.mark.filterwarnings("ignore::convexfit.SkewWarning", "ignore::convexfit.ConvergenceWarning")
@pytest.mark.parametrize("seed", range(4))
def test_adding_context_never_increases_the_residual_sum_of_squares(seed):
    X, output, noise = make_skewed_firms(40, 1, seed)
    y = output**1.5 * np.exp(0.2 * noise)
    without_context, with_context = (
        cf.fit_frontier(X, y, "cost", context=z).residuals for z in (None, X[:, 0])
    )
    assert with_context @ with_context <= without_context @ without_context * (1 + 1e-9)


@pytest.mark.parametrize("noise", ["standard_normal", "laplace"])
@pytest.mark.parametrize(("n", "d"), [(50, 1), (50, 4), (100, 3), (200, 4), (500, 2)])
def test_skewness_test_has_its_stated_size_and_detects_inefficiency(n, d, noise):
    rng = np.random.default_rng(n + d)
    p_values = []
    for _ in range(300):
        X = rng.uniform(1, 10, (n, d))
        log_y = 0.8 * np.log(X).mean(axis=1) + 0.1 * getattr(rng, noise)(size=n)
        inefficiency = 0.4 * np.abs(rng.standard_normal(n))
        p_values.append(
            [cf._compute_skewness_test(X, X[:, :0], y, -1)[1] for y in (log_y, log_y - inefficiency)]
        )
    size, power = np.mean(np.array(p_values) < 0.05, axis=0)
    assert size <= 0.1
    assert power > (0.85 if n >= 200 else 0.15)


def test_a_frontier_reports_the_skewness_of_translog_residuals():
    X, y = bench.make_firms(300)
    fr = cf.fit_frontier(X, y, "production")
    logs = np.c_[np.ones(300), np.log(X)]
    design = (logs[:, :, None] * logs[:, None]).reshape(300, -1)
    expected = stats.skew(np.log(y) - design @ np.linalg.lstsq(design, np.log(y), None)[0])
    assert fr.skewness == pytest.approx(expected, abs=0.05)
    assert fr.skewness_p_value < 0.01
    assert f"{fr.skewness_p_value:.6g}" in repr(fr)


@pytest.mark.filterwarnings("ignore::convexfit.SkewWarning")
def test_a_frontier_marks_the_rows_that_it_interpolates():
    table, y = load_dataset("rice")
    fr = cf.fit_frontier(table[:, 2:], y, "production")
    assert fr.interpolated[330]
    assert fr.interpolated.sum() < 20
    y = np.where(np.arange(len(y)) == 330, y / 2, y)  # The fit follows such a row wherever it is.
    assert cf.fit_frontier(table[:, 2:], y, "production").interpolated[330]


@pytest.mark.filterwarnings("ignore::convexfit.SkewWarning")
@pytest.mark.parametrize("seed", range(6))
def test_a_context_improves_a_frontier_over_many_decades(seed):
    rng = np.random.default_rng(seed)
    x = np.geomspace(1, 1e6, 30)
    y = x**1.2 * rng.lognormal(0, 0.1, 30)
    plain, fuller = (
        cf.fit_frontier(x, y, "cost", context=z) for z in (None, rng.normal(size=(30, 1 + seed % 3)))
    )
    assert fuller.converged
    assert fuller.residuals @ fuller.residuals < plain.residuals @ plain.residuals


@pytest.mark.filterwarnings("ignore::convexfit.SkewWarning")
@pytest.mark.parametrize("returns", ["variable", "constant"])
def test_a_nearly_collinear_context_is_reported(returns):
    X, y = bench.make_firms(40)
    z, error = np.random.default_rng(0).standard_normal((2, 40))
    with pytest.warns(cf.ConvergenceWarning, match="nearly collinear"):
        fr = cf.fit_frontier(X, y, "production", returns=returns, context=np.c_[z, z + 1e-12 * error])
    assert not fr.converged


def test_rounded_shares_are_reported_as_collinear():
    shares = np.vstack([np.eye(3), np.full(3, 1 / 3), (np.eye(3) + 1) / 4])
    y = [0, 0, 0, 0.1, -0.3, -0.3, -0.3]
    assert cf.fit_convex(shares, y, side="below")(shares[3]) == pytest.approx(-0.3)
    with pytest.warns(UserWarning, match=r"columns \['a', 'b', 'c'\] are nearly collinear"):
        cf.fit_convex(pd.DataFrame(shares.round(8), columns=list("abc")), y, side="below")


def test_inefficiency_is_the_mean_of_a_truncated_normal():
    errors = np.array([-9, -3, -1, 0, 0.2, 5])
    mean, std = errors * 0.09 / 0.1, 0.03 / 0.1**0.5
    expected = mean + std * np.exp(stats.norm.logpdf(mean / std) - stats.norm.logcdf(mean / std))
    assert_allclose(cf._estimate_inefficiency(errors, 0.3, 0.1), expected, rtol=1e-6)


def test_skewness_of_the_wrong_sign_sets_sigma_u_to_zero():
    with pytest.warns(cf.SkewWarning, match="wrong way"):
        fr = cf.fit_frontier(*make_skewed_error_data(), "production")
    assert fr.sigma_u == 0
    assert (fr.efficiency == 1).all()


def test_excessive_skewness_sets_sigma_v_to_zero():
    with pytest.warns(cf.SkewWarning, match="sigma_v².*below zero"):
        assert cf.fit_frontier(*make_skewed_error_data(), "cost").sigma_v == 0


def test_log_errors_require_positive_y():
    with pytest.raises(ValueError, match="positive y.*position 0"):
        cf.fit_frontier([1, 2, 3], [0, 2, 3], "cost")


def test_a_frontier_warns_on_nonconvergence(monkeypatch):
    monkeypatch.setattr(cf._LogErrorSolver, "MAX_STEPS", 1)
    with pytest.warns(cf.ConvergenceWarning, match="did not converge: the predicted relative decrease"):
        assert not cf.fit_frontier(*bench.make_firms(300), "production").converged


@pytest.mark.parametrize("constant", [False, True])
@pytest.mark.parametrize(("side", "sign"), [("above", 1), ("below", -1)])
@settings(max_examples=15)
@given(
    seeds, st.integers(1, 5), st.sampled_from([1, 4, 8]), st.sampled_from([0, 0.3]), st.sampled_from([0.6, 1])
)
def test_envelopes_match_highs_in_every_row(side, sign, constant, seed, d, decades, zero_fraction, power):
    rng = np.random.default_rng(seed)
    X = np.geomspace(1, 10**decades, 30)[:, None] * rng.uniform(0.5, 2, (30, d))
    X[:, 1:] *= rng.random((30, d - 1)) >= zero_fraction
    y = X.sum(axis=1) ** power * rng.uniform(0.2, 1, 30)
    f = cf.fit_convex(X, y, concave=sign > 0, monotone=1, side=side, homogeneous=constant)
    assert_allclose(f(X), solve_reference_envelope(X, y, sign, constant), rtol=1e-6)
    assert (sign * (f(X) - y)).min() >= 0
    assert f.info.converged


@pytest.mark.parametrize(("seed", "n", "d"), [(15, 100, 5), (1, 30, 3)])
def test_dea_with_zero_inputs(seed, n, d):
    rng = np.random.default_rng(seed)
    X = rng.lognormal(6, 1.7, (n, d)) * (rng.random((n, d)) > 0.3)
    X[:, 0] += 1
    y = X.sum(axis=1) ** 0.8 * rng.uniform(0.2, 1, n)
    f = cf.fit_convex(X, y, concave=True, monotone=1, side="above", homogeneous=True)
    assert_allclose(f(X), solve_reference_envelope(X, y, 1, True), rtol=1e-6)


@pytest.mark.parametrize("options", [{}, {"max_slope": 1.5}, {"monotone": [1, 0, -1]}, {"loss": "quantile"}])
def test_envelope_of_a_degenerate_grid_needs_no_admm(options, monkeypatch):
    monkeypatch.setattr(cf._AdmmState, "run_round", None)
    X = make_grid(*[np.arange(3.0)] * 3)
    y = np.abs(X - 1).sum(axis=1) + np.random.default_rng(0).integers(0, 3, 27)
    info = cf.fit_convex(X, y, side="below", **options).info
    assert is_certified(info, solve_reference_regression(X, y, 0, side="below", **options), 1e-7)


def test_a_large_envelope_respects_its_slope_bounds_exactly():
    """With so many rows, pricing uses bounding boxes, and the slope bounds' columns straddle two."""
    X, y = make_bowl(20_094, 2)
    f = cf.fit_convex(X, y, monotone=1, side="below")
    assert f.info.n_iter == 0
    assert f.info.gap < 1e-7


@pytest.mark.filterwarnings("ignore::convexfit.SkewWarning")
def test_an_outlier_in_the_context_does_not_bias_a_frontier():
    x, z, noise = np.random.default_rng(0).uniform(0, 1, (3, 100))
    z[0] = 1000
    fr = cf.fit_frontier(x + 1, np.sqrt(x + 1) * np.exp(0.005 * z + 0.1 * noise), "production", context=z)
    assert fr.residuals.mean() == pytest.approx(0, abs=1e-4)


def test_a_frontier_of_exact_data_interpolates_every_row():
    x = np.arange(1.0, 20)
    assert cf.fit_frontier(x, np.sqrt(x), "production").interpolated.all()
    with pytest.raises(ValueError, match="distinct column names"):
        cf.fit_frontier(
            x, np.sqrt(x), "production", context=pd.DataFrame(np.c_[x, x % 2], columns=["a", "a"])
        )


# ==================================================================================================
# Bregman divergences
# ==================================================================================================


@pytest.mark.filterwarnings("ignore::convexfit.ConvergenceWarning")
@given(seeds, st.sampled_from([0, 1e-3, 0.03, 1]), st.sampled_from([1, 30, 300, 20_000]))
def test_bregman_certificate_brackets_the_lp(seed, lam, max_iter):
    X, labels = make_blobs(seed, 15)
    X[0] = X[1]
    D, pairs = cf.fit_bregman(X, labels, lam, max_iter=max_iter), list_labelled_pairs(labels)
    assert is_bracketed(D.info, solve_reference_bregman(X, lam, pairs))
    assert D.info.objective == pytest.approx(compute_bregman_objective(D, X, lam, pairs))
    assert D.info.converged or max_iter < 20_000


def test_bregman_from_pairs():
    X, labels = make_blobs(0, 18)
    pairs = [pair for pair in list_labelled_pairs(labels) if abs(pair[0] - pair[1]) < 5]
    pair_lists = {
        name: [(q, p) for q, p, s in pairs if s == is_similar and q < p]
        for name, is_similar in (("similar", True), ("dissimilar", False))
    }
    D = cf.fit_bregman(X, lam=0.01, tol=1e-3, **pair_lists)
    assert is_bracketed(D.info, solve_reference_bregman(X, 0.01, pairs))
    assert D.info.objective == pytest.approx(compute_bregman_objective(D, X, 0.01, pairs))
    assert cf.fit_bregman(X, **pair_lists).info.scores
    assert cf.fit_bregman(X, lam=0.012, warm_start=D, **pair_lists).info.converged


def test_bregman_multipliers_are_bounded_below():
    problem = cf._BregmanData([0, 1, 2], None, [(0, 1)], [(1, 2)], 99, True).scaled_problem
    loss = problem.loss
    is_similar, is_dissimilar = loss.similar > 0, loss.dissimilar > 0
    mu = np.where(is_similar, -50 * loss.similar, loss.dissimilar)
    multipliers = cf._Multipliers(loss.plane, loss.point, mu)
    assert_array_equal(loss.get_multiplier_floor(multipliers), -loss.similar)
    assert is_dissimilar.sum() == is_similar.sum() == 2
    assert cf._compute_lower_bound(problem, 1e3, multipliers) == pytest.approx(2 * loss.dissimilar.sum() / 50)


def test_bregman_objective_is_evaluated_on_the_original_labels(monkeypatch):
    original = cf._BregmanData.build_problem

    def build_reweighted_problem(data, rows):
        problem = original(data, rows)
        return replace(problem, loss=replace(problem.loss, dissimilar=9 * problem.loss.dissimilar))

    monkeypatch.setattr(cf._BregmanData, "build_problem", build_reweighted_problem)
    with pytest.raises(RuntimeError, match="lower bound .* exceeds the objective"):
        cf.fit_bregman(*make_blobs(0), 0.1)


def test_the_objective_is_that_of_the_function_returned():
    X = [[60.8, 48.6], [46.2, 40.8], [46.6, 42.7], [46.4, 48.5], [40.5, 41.3], [49.1, 72.6], [50.6, 77.3]]
    labels = [0, 1, 1, 1, 0, 1, 1]
    D = cf.fit_bregman(X, labels, 0)
    assert D.info.objective == pytest.approx(
        compute_bregman_objective(D, np.array(X), 0, list_labelled_pairs(labels))
    )


def test_bregman_converges_on_skewed_features():
    X = make_skewed_features()[0]
    assert cf.fit_bregman(X, X.sum(axis=1) > np.median(X.sum(axis=1))).info.n_iter < 20_000


@given(seeds, arrays(float, (3, 6, 2), elements=floats), st.floats(0, 1))
def test_divergence_properties(seed, points, t):
    D, (u, v, q) = cf.fit_bregman(*make_blobs(seed), 0.03), points
    phi = D.generator
    definition = phi(u)[:, None] - phi(q) - ((u[:, None] - q) * phi.subgradient(q)).sum(axis=2)
    assert_allclose(D(u, q), definition, atol=1e-9)
    assert D(u, q).min() >= 0
    assert not np.diag(D(u, u)).any()
    assert (D(t * u + (1 - t) * v, q) <= t * D(u, q) + (1 - t) * D(v, q) + 1e-9).all()


def test_neighbours_break_ties_by_distance_then_index():
    D, pool = cf.BregmanDivergence(cf.ConvexFunction([-1, 1], [0, 0])), [-1.0, 5.0, 3.0, 1.0, 2.5]
    assert D.rank(2.0, pool).tolist() == [4, 2, 3, 1, 0]
    index, divergence = D.neighbors([2.0, -3.0], pool, 2)
    assert index.tolist() == [[4, 2], [0, 3]]
    assert divergence.tolist() == [[0, 0], [0, 6]]


def test_degenerate_labels(degenerate_classification):
    X, labels, model = degenerate_classification
    divergences = model.divergence_(X, X)
    assert np.isfinite(divergences).all()
    assert divergences.min() >= 0
    assert not np.diag(divergences).any()
    assert set(model.predict(X)) <= set(labels)
    assert model.score(X, labels) >= 0.75  # A constant prediction scores 0.5.
    assert model.classes_.tolist() == ["extra", "no", "yes"]
    assert_allclose(model.predict_proba(X).sum(axis=1), 1)


def test_equal_rows_in_different_classes(degenerate_classification):
    X = degenerate_classification[0]
    assert cf.fit_bregman([0, 0, 0, 1], [0, 0, 1, 1]).info.converged
    assert not cf.fit_bregman(np.ones((4, 2)), [0, 1, 0, 1])(X, X).any()


def test_divergence_is_invariant_to_row_order(degenerate_classification):
    X, labels, model = degenerate_classification
    order = np.random.default_rng(0).permutation(20)
    assert_same_function(model.divergence_.generator, cf.fit_bregman(X[order], labels[order]).generator)


def test_invalid_labels_pairs_and_neighbour_counts_are_rejected(degenerate_classification):
    X, labels, model = degenerate_classification
    for call, message in [
        (lambda: cf.fit_bregman(X, ["a"] * 20), "only one class"),
        (lambda: cf.fit_bregman(X, [*labels[1:], None]), "labels has a missing value at position 19"),
        (lambda: cf.fit_bregman(X, [*labels[1:], np.nan]), "labels has a missing value"),
        (lambda: cf.fit_bregman(X, [*range(19), {}]), "labels must be values that can be sorted"),
        (lambda: model.score(X[:0], []), "0 sample"),
        (lambda: cf.fit_bregman(X), "either labels"),
        (lambda: cf.fit_bregman(X, dissimilar=[(0, 20)]), "dissimilar must hold row numbers"),
        (lambda: model.divergence_.neighbors(X, X, 21), "k is 21"),
        (lambda: cf.BregmanClassifier(n_neighbors=21).fit(X, labels), "n_neighbors is 21"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


def test_bregman_subsamples_large_data():
    X, labels = make_blobs(3, 10_000)
    fits = []
    assert measure_peak_megabytes(lambda: fits.append(cf.fit_bregman(X, labels, 0.03, max_pairs=8000))) < 50
    assert len(fits[0].generator.slopes) <= 500
    divergences, same_class = fits[0](X[:300], X[:300]), labels[:300, None] == labels[:300]
    assert divergences[same_class].mean() < divergences[~same_class].mean() / 4


def test_divergence_ignores_noise_features():
    rng = np.random.default_rng(0)
    X = rng.standard_normal((600, 8))
    labels = X[:, 0] > 0
    model = cf.BregmanClassifier(max_pairs=5000).fit(X[:300], labels[:300])
    assert model.score(X[300:], labels[300:]) > 0.95


@pytest.mark.parametrize("seed", range(3))
def test_classifier_matches_euclidean_neighbours_on_many_classes(seed):
    from sklearn.neighbors import KNeighborsClassifier

    rng = np.random.default_rng(seed)
    y = np.repeat(np.arange(40), 5)
    X, test = 2 * rng.normal(size=(40, 8))[y] + rng.normal(size=(2, 200, 8))
    euclidean = KNeighborsClassifier().fit(X / X.std(axis=0), y).score(test / X.std(axis=0), y)
    model = cf.BregmanClassifier().fit(X, y)
    assert model.score(test, y) >= euclidean - 0.02
    assert ("Euclidean" in repr(model.divergence_)) == (not model.divergence_(X, X).any())


def test_divergence_separates_a_rare_class():
    X = np.random.default_rng(0).normal(size=(1010, 4))
    X[1000:, 0] += 4
    D = cf.fit_bregman(X, np.arange(1010) >= 1000)
    assert D(X[1000:], X[:1000]).mean() > 5 * D(X[:1000], X[:1000]).mean() > 0


@pytest.mark.parametrize("seed", range(3))
def test_equal_rows_share_their_votes_in_any_order(seed):
    X = np.repeat([[0], [1]], 100, axis=0)
    y = np.repeat([0, 1, 0, 1], [95, 5, 5, 95])
    order = np.random.default_rng(seed).permutation(200) if seed else np.arange(200)
    model = cf.BregmanClassifier().fit(X[order], y[order])
    assert_allclose(model.predict_proba([[0], [1]]), [[0.95, 0.05], [0.05, 0.95]])


def test_row_order_changes_no_vote_on_a_grid():
    rng = np.random.default_rng(0)
    X = rng.integers(0, 5, (120, 2))
    y, order = X.sum(axis=1) + rng.normal(size=120) > 4, rng.permutation(120)
    first, second = (cf.BregmanClassifier().fit(X[rows], y[rows]) for rows in (slice(None), order))
    assert_array_equal(first.predict_proba(X + 0.5), second.predict_proba(X + 0.5))


def test_a_star_of_pairs_needs_linear_memory():
    X = np.random.default_rng(0).standard_normal((4001, 2))
    pairs = np.c_[np.zeros(4000, int), np.arange(1, 4001)]
    is_similar = X[1:, 0] > 0
    options = {"similar": pairs[is_similar], "dissimilar": pairs[~is_similar], "max_iter": 600, "tol": 0.9}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", cf.ConvergenceWarning)
        cf.fit_bregman(X[:3], lam=0, dissimilar=[(0, 1), (0, 2)])  # Compilation is not measured.
        # A dense basis would need 250.
        assert measure_peak_megabytes(lambda: cf.fit_bregman(X, lam=0, **options)) < 80


def test_a_smooth_generator_is_refused():
    with pytest.raises(ValueError, match="generator must be a ConvexFunction"):
        cf.BregmanDivergence(cf.SmoothFunction([1], [0], 1))


# ==================================================================================================
# Online learners
# ==================================================================================================


LEARNERS = {
    "free": lambda **k: cf.OnlineGradientDescent(3, radius=2, **k),
    "ball": lambda **k: cf.OnlineGradientDescent(3, "ball", radius=2, **k),
    "box": lambda **k: cf.OnlineGradientDescent(3, "box", bounds=(-1, [0, 1, 3]), **k),
    "simplex": lambda **k: cf.OnlineGradientDescent(3, "simplex", **k),
    "lazy ball": lambda **k: cf.FollowTheRegularizedLeader(3, domain="ball", radius=2, **k),
    "lazy box": lambda **k: cf.FollowTheRegularizedLeader(3, domain="box", bounds=(-1, [0, 1, 3]), **k),
    "lazy simplex": lambda **k: cf.FollowTheRegularizedLeader(3, domain="simplex", **k),
    "hedge": lambda **k: cf.Hedge(3, **k),
}
RATES = [{}, {"horizon": 40}, {"horizon": 10, "lipschitz": 1}, {"rate": 0.01}, {"rate": 30}]


@pytest.mark.parametrize("name", LEARNERS)
@given(
    st.sampled_from(RATES), arrays(float, (40, 3), elements=floats.map(lambda x: round(x, 6))), st.booleans()
)
def test_regret_is_within_its_bound(name, rates, rows, adaptive):
    learner, total, loss = LEARNERS[name](**rates), np.zeros(3), 0
    start = learner.weights
    for g in rows:
        if adaptive:  # adversarial: the gradient has the sign of the learner's displacement
            g = np.abs(g) * np.where(learner.weights >= start, 1, -1)
        total, loss = total + g, loss + g @ learner.weights
        learner.update(g)
        assert learner.regret <= learner.regret_bound + 1e-8
    assert learner.regret == pytest.approx(loss - total @ find_best_fixed_weights(name, total), abs=1e-4)


@pytest.mark.parametrize("name", LEARNERS)
@given(seeds)
def test_linearised_regret_bounds_convex_regret(name, seed):
    rng, learner = np.random.default_rng(seed), LEARNERS[name]()
    X, y, comparator = (
        rng.standard_normal((60, 3)),
        rng.standard_normal(60),
        find_best_fixed_weights(name, rng.standard_normal(3)),
    )
    regret = np.abs(learner.run_regression(X, y) - y).sum() - np.abs(X @ comparator - y).sum()
    assert regret <= learner.regret + 1e-9 <= learner.regret_bound + 2e-9


def test_default_rates_attain_the_standard_regret_bounds():
    signs = np.random.default_rng(0).choice([-1.0, 1.0], (900, 3))
    known = {"horizon": 900, "lipschitz": 3**0.5}
    for name, rates, bound in [
        ("ball", known, 2 * 3**0.5 * 30),
        ("free", known, 2 * 3**0.5 * 30),
        ("ball", {}, 2.83 * 2 * 3**0.5 * 30),
        ("hedge", {"horizon": 900, "lipschitz": 1}, np.sqrt(2 * 900 * np.log(3))),
    ]:
        learner = LEARNERS[name](**rates)
        learner.run(signs)
        assert 0.8 * bound < learner.regret_bound <= bound + 1e-9


@given(arrays(float, (2, 3), elements=st.floats(-5, 5)))
def test_regularisers_are_strongly_convex(totals):
    """Checked at the learners' own weights, which must also minimise the regularised losses."""
    for name, norm, value, gradient in [
        ("lazy simplex", 2, lambda w: w @ w / 2, lambda w: w),
        ("hedge", 1, lambda w: w @ np.log(w), lambda w: 1 + np.log(w)),
    ]:
        u, v = (LEARNERS[name](rate=1).run([total, total])[1] for total in totals)
        quadratic_term = np.linalg.norm(u - v, norm) ** 2 / 2
        assert value(v) >= value(u) + gradient(u) @ (v - u) + quadratic_term - 1e-12
        assert totals[0] @ v + value(v) >= totals[0] @ u + value(u) + quadratic_term - 1e-12
        assert u.min() >= 0
        assert u.sum() == pytest.approx(1)


@given(
    arrays(float, (2, 4), elements=floats.map(lambda x: round(x, 6))), st.sampled_from([1, 1.5, 2, np.inf])
)
def test_holder_inequality_is_tight(vectors, p):
    z, w = vectors
    assert z @ w <= cf.dual_norm(z, p) * np.linalg.norm(w, p) + 1e-9
    best = np.sign(z) * (np.arange(4) == abs(z).argmax() if p == 1 else abs(z) ** (1 / (p - 1)))
    assert z @ best == pytest.approx(cf.dual_norm(z, p) * np.linalg.norm(best, p))


@pytest.mark.parametrize("name", LEARNERS)
def test_learners_resume_from_pickles_and_reject_invalid_updates(name):
    rows = np.random.default_rng(0).standard_normal((100, 3))
    batch, incremental = LEARNERS[name](), LEARNERS[name]()
    for t, (g, batch_weights) in enumerate(zip(rows, batch.run(rows), strict=True)):
        assert_array_equal(incremental.weights, batch_weights)
        incremental.update(g if t % 2 else g.tolist())
        incremental = pickle.loads(pickle.dumps(incremental)) if t == 49 else incremental
    for invalid in (np.array([0, np.nan, 0]), np.array([0, 1e200, 0]), [1, 2]):
        with pytest.raises(ValueError, match="subgradient"):
            incremental.update(invalid)
    with pytest.raises(ValueError, match="row 1"):
        incremental.run([[1, 2, 3], [0, np.inf, 0]])
    assert pickle.dumps(incremental) == pickle.dumps(batch)


def test_online_regression_recovers_the_coefficients():
    X = np.random.default_rng(0).standard_normal((5000, 3))
    learner = cf.OnlineGradientDescent(3, radius=3)
    learner.run_regression(X, X @ [1, -2, 0.5])
    assert_allclose(learner.weights, [1, -2, 0.5], atol=0.1)


@pytest.mark.parametrize("scale", [1e-6, 1, 100, 1e9])
@pytest.mark.parametrize("learner_class", [cf.OnlineGradientDescent, cf.FollowTheRegularizedLeader])
def test_default_radius_learns_weights_of_any_scale(learner_class, scale):
    X = np.c_[np.random.default_rng(0).standard_normal((10_000, 2)), np.ones(10_000)]
    expected = scale * np.array([1, 2, 30])  # The last is the mean of y.
    learner = learner_class(3)
    learner.run_regression(X, X @ expected)
    assert_allclose(learner.weights, expected, atol=0.5 * scale)
    assert learner.regret <= learner.regret_bound < 10_000 * scale * 3


@given(seeds, st.sampled_from(RATES), st.sampled_from([0.5, 1, 3]))
def test_regret_is_within_its_bound_while_the_radius_changes(seed, rates, growth):
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((40, 3)) * (rng.random((40, 1)) > 0.2)
    y = rng.standard_normal(40) * growth ** np.arange(40)
    learner, batch = (cf.OnlineGradientDescent(3, **rates) for _ in range(2))
    loss, gradient_sum = 0, np.zeros(3)
    for t in range(40):
        weights = learner.weights
        gradient = X[t] * np.sign(learner.run_regression(X[t : t + 1], y[t : t + 1]) - y[t])
        loss, gradient_sum = loss + gradient @ weights, gradient_sum + gradient
        radius = np.sqrt(3 * np.sum(y[: t + 1] ** 2) / (np.sum(X[: t + 1] ** 2) or np.inf))
        assert learner.regret == pytest.approx(loss + radius * np.linalg.norm(gradient_sum))
        assert learner.regret <= learner.regret_bound * (1 + 1e-12)
    batch.run_regression(X, y)
    assert_array_equal(batch.weights, learner.weights)


def test_learners_match_columns_by_name():
    table = pd.DataFrame(np.random.default_rng(0).standard_normal((30, 2)), columns=["a", "b"])
    learner, expected = cf.OnlineGradientDescent(2), cf.OnlineGradientDescent(2)
    for each, later in ((learner, table[["b", "a"]]), (expected, table.to_numpy())):
        each.run(table)
        each.run(later)
        each.run_regression(later, table.a)
    learner = pickle.loads(pickle.dumps(learner))
    learner.update(table[["b", "a"]].iloc[0])
    expected.update(table.to_numpy()[0])
    assert_array_equal(learner.weights, expected.weights)
    with pytest.raises(ValueError, match="has columns.*'c'"):
        learner.run(table.rename(columns={"b": "c"}))


def test_learners_at_extreme_scales():
    hedge = cf.Hedge(2)
    hedge.update([0, 1e-310])
    assert_allclose(hedge.weights, [0.5, 0.5])
    gradients = np.random.default_rng(0).standard_normal((1000, 1))
    near, far = (cf.OnlineGradientDescent(1, "box", bounds=(low, low + 1)) for low in (0, 1e12))
    near.run(gradients)
    far.run(gradients)
    assert far.regret == pytest.approx(near.regret, abs=0.05)
    for options in ({"radius": 1e200}, {"rate": 1e200}, {"domain": "box", "bounds": (0, 1e200)}):
        with pytest.raises(ValueError, match=r"1e\+100"):
            cf.OnlineGradientDescent(2, **options)


# ==================================================================================================
# Estimators
# ==================================================================================================


@pytest.mark.filterwarnings("ignore:.*BaseEstimator", "ignore::sklearn.exceptions.SkipTestWarning")
@pytest.mark.parametrize(
    "estimator",
    [
        cf.ConvexRegressor(),
        cf.ConvexRegressor(smooth=True),
        cf.DCRegressor(lam=0.01),
        cf.BregmanClassifier(lam=0.03, max_pairs=2000),
    ],
    ids=repr,
)
def test_check_estimator(estimator):
    from sklearn.utils.estimator_checks import check_estimator

    results = check_estimator(estimator)
    assert sum(result["status"] == "passed" for result in results) > 45


@pytest.mark.parametrize("routing", [False, True])
def test_estimators_inside_scikit_learn(routing):
    from sklearn import config_context
    from sklearn.ensemble import BaggingRegressor
    from sklearn.model_selection import GridSearchCV
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    X, y = make_bowl(150, 2)
    with config_context(enable_metadata_routing=routing):
        pipeline = make_pipeline(StandardScaler(), cf.DCRegressor())
        search = GridSearchCV(pipeline, {"dcregressor__lam": [5, 0.01]}, cv=3, n_jobs=2).fit(X, y)
        assert search.best_params_ == {"dcregressor__lam": 0.01}
        assert search.score(X, y) > 0.85
        ensemble = BaggingRegressor(cf.ConvexRegressor(lam=0.01), 5, random_state=0)
        assert ensemble.fit(X, y).score(X, y) > 0.85


def test_a_metadata_request_can_alias_sample_weight():
    model = cf.ConvexRegressor().set_fit_request(sample_weight="w").set_score_request(sample_weight=False)
    assert model.get_metadata_routing().fit.requests == {"sample_weight": "w"}


@pytest.mark.parametrize("estimator_class", [cf.ConvexRegressor, cf.DCRegressor, cf.BregmanClassifier])
def test_metadata_requests_are_preserved_by_clone(estimator_class):
    from sklearn import clone, config_context
    from sklearn.model_selection import GridSearchCV

    X, y = make_bowl(60, 2)
    y = (y > 0) * 1
    model = estimator_class(lam=0.1).set_score_request(sample_weight="w")
    if hasattr(model, "set_fit_request"):
        model.set_fit_request(sample_weight="w")
    assert clone(model).get_metadata_routing().score.requests == {"sample_weight": "w"}
    with config_context(enable_metadata_routing=True):
        search = GridSearchCV(model, {"lam": [1e3, 0.01]}, cv=2).fit(X, y, w=np.arange(60.0) + 1)
    assert search.best_score_ > 0.2


def test_estimators_store_feature_names():
    X, y = make_sample(0, 40)
    table = pd.DataFrame(X, columns=["a", "b"])
    model = cf.ConvexRegressor(lam=0.01, monotone={"b": -1}).fit(table, y)
    assert model.feature_names_in_.tolist() == ["a", "b"]
    assert model.function_.slopes[:, 1].max() <= 0
    assert_array_equal(model.predict(table[["b", "a"]]), model.predict(X))
    with pytest.raises(ValueError, match="columns"):
        model.predict(table.set_axis(["a", "c"], axis=1))
    assert not hasattr(model.set_params(monotone=None).fit(X, y), "feature_names_in_")


def test_the_smooth_estimator():
    X, y = make_sample(0, 40)
    model = cf.ConvexRegressor(smooth=True, monotone=1).fit(X, y)
    assert_array_equal(model.predict(X), cf.fit_smooth(X, y, monotone=1)(X))
    assert model.info_ is None
    assert cf.ConvexRegressor(smooth=True, tau=np.float64(0.5)).fit(X, y).info_ is None
    with pytest.raises(ValueError, match="smooth=True can't be used with lam, loss"):
        cf.ConvexRegressor(0.1, smooth=True, loss="quantile").fit(X, y)


def test_requests_work_in_a_subclass_of_base_estimator():
    from sklearn.base import BaseEstimator, clone

    class Model(BaseEstimator, cf.ConvexRegressor):
        pass

    model = clone(Model(lam=0.1).set_fit_request(sample_weight="w").set_fit_request())
    assert model.get_metadata_routing().fit.requests == {"sample_weight": "w"}


def test_score_of_one_row_is_undefined():
    X, y = make_sample(0)
    with pytest.warns(UserWarning, match="fewer than two rows"):
        assert np.isnan(cf.ConvexRegressor(0.1).fit(X, y).score(X[:1], y[:1]))


# ==================================================================================================
# Storage
# ==================================================================================================


# One object of each serializable class, pickled in format 1. Every later version must load this.
FORMAT_1 = """
c-rlke{2(F7{_~SyLKCl!59$nk3|e_P6jIS%jwm1S%;UEji7>2%eB4jJ<{IQyX)96W(*m!<Tb|dN{AUm4G|HBf{`ehwET22A>x!sA_<#j
h#1`Xwcr@c=dO2U8|{W@;2$r!zIWI6o_pTs`@HY-c~@KBt;sTJ$IB!Sr};#ohO4dO6@oLJ+I4AI@F~0~kPRfifiTqT&@ELCh#^iUc#;qf
hUyAEK2hQdgW-U}vy#Nt5j@5tabQbUq_9tcSFu&=Nw7`u$GU7FjH!`0DKB}GEGBsj#aJ0?9YN{X>R0MQocdBq)jZO)KK8#EQ$@t>c0W4+
hxWsm6yj}i=C$NkwoUsoRCG;xCMEC6glK>Is_V68Q`Fb8Vd=4L*^aLcj%`?QwvQ&z9jEhx!bv_Zq{sxNp)slxC^PN?+)M(KCjGeFwZ>9$
F2~WAbGh$AY7c$%#fNskw`j6MX`Gr8KHe2GX@i0K*cy(k$78EFRtZa-M__|$e5hK|NU(($szib)Y%ArJh3fU7SegTDkhqKw;xy5_f`fpA
IoJF*nWNjfH-C;Z0^&+e@_5Ct;2+f2T+N1vYe7kcdPnKvN!6SmJV_NiJPedDZ8$?y%M;*(AgimsM}OM_AC_-g13yz`RY!P6pMQJn6Ps3-
G?MT-7@(DtBvB%6^#(?fUgAuY6qZmR3^6qu4^Zl@@lDYrh6rb6J>F%Sa;=-z+lU%TG&R8+F-5XErB;9U!<`Y_O#O5YTCM*BO=y}MO?RWY
?wF%NUKrH}i{V4=gF@MfpCj%2mwD%YJiUK_*4s$Sw2yi-XP->!lO^U;Zg-hj8kx}<IlS{!<r@nv(L;4KUIXpSQ)LxjxXvf^5lu&VaqkLT
^nG)F`Qv`)4D^VLE+|?ash^OEX29jV@6L4Xc?lJ|Xve|Hb$@LRpqcB@ta7^zJsMXKJ(iDV=c`6_Va69rTy>BYN_Z^|1Rpn8pEP*FNvr}&
-mXaRJiX-CD+2?x-i|6#_VSC%yvutd4afFfIxsUMnph;+#|F3rlaGp7u^)S~zG}<+z1rj&9<H^kI$gUazNUt&xj(yo?WVJ8xS9`o_m3-W
SHo3*^3c^emA}Wrm1`a;T-GwqUp*v5W<MV!ObWJpYG4kEQlcfo#@My!6h|qO>FW<qT=~)e8@+Ddl8MjH`JOi2(a{mn+dF-q{&(-+>!XJr
+TOkRY3sM$qh=(VQ0=j?oJ6tiS&rcjchB#;QCxV&_^>1KKzfD=lx)CJE$8+0%vmG^c!6_Cte@uurG%4x&<sjfw3bOhjiY4fFh?T)jZ*&~
cPoC{B8W#z%w#huo^bUeCuYwmiP<qYF~`Nga4}a6upmP@8I+O*j0xL=q97`wz!5i23$nEyjX&VV5)fs8BAfhbn3aH1uvuZlKpP!8kz~jU
tKy-bU!}s7SrG#yULnCOn9`W0yy6hHL5cH<GDn)Az~Hnh9Y{Q*)HbV8+YD-K)v3{;Q=>zt#;8t>No!sbRE+AV7|~HNs-xl%7#LF13<FTp
4B&&B7Jph82RyB&F>MJ;no(Rc1&@xPvWJIgFcePJVbqPSDu+UZ4giH~k%a%-bWt-(oQVa!i74CM=o2^Efp(&nxMpbAdi1G_uJD$(U)bJ{
J_Bjc?k2PcEr?rqYGg&sh9Xl;t$R=IJzf;4eQWi`eK%|ly^SVQz#LOx%F>IcdoO)(nC|F%;dmyx9_icqgO!3dA%2yQ><wjjV;?dBrzWSB
S4^i(KKS}SggsYrYv9|Qh)ORmde+s#EtM+0I2$(ZI8x9MqnBE1a(X$!Q0S-|eS`i)ZP0NT06GJ#Eb~=7H(W{`pKylY5jegYc~!=N9MPs}
h~?p~+|jIyYOt0rD$el7xe}7d8@J2dOPoaEdkm7;?o*=;^Nl1PNj6S-ZuZS>ESe0PSSAa$A$D#1nyW71Je<|4X*dILig2zR%qUh*NQBjJ
qy^1jh{TmXzM?xcd#SKx_jAd%z~C}JZ<x!s?z;`Tpl+vx840^$JamVg%{8mR;|l)<Qp~TJ
"""


# The output of `collect_public_values` for those objects in version 0.1.0.
VALUES_1 = """
c-rk(?QY{n41ATqzaxWO?q}bi&kzKLVsCOP6e%akch?^J?wwu9j^oIQbGQ`Ep+SCRne~!G&XDxg_r<zx*5#MD`0Zlow(;^}5xcJKaBQ}9jpJ
=Bhiw;EO?e-Cn6DP!7T2&>&25Wge&9>&?&9Y0iM#Rv2eV}5OfcR{5Nn)|h4T1sUEbrrw50Lx{3uT8(YpN_yVXs*Z8rNW&8iw=3P@2pwl{yo^
-$%Ad8x%XWxaNWl+x^CA&g7?y6xiha8Tkr?itUlRFLGSuiJ;Xs;m2Iz@^`t+p4LCKmX3K;A|ZqhFw^fz@eS@ioEqihMm2HV<NV}Sk^4sX_Ib
w<(zn<$-40tEv?5btJ!-eq$TWq=hv?gzrj1sS<%WHydDd7xO7$MrIVl;AJRn1_>isY$gj4^te1hs+n^kYIOIDS`PjL;PTsf8wvU_DRMi~DHE
@4Fqn=1c!VlLT2~|d1@anLhi0z=Hv-JcPa@JetjaVOousJL-`)4)YeaHnNqpc=!;?$EGzg*G#3XpfmCaT|-b$<reC-an={ppY)1uYX2L4KKy
2Fdj01?pr3HA6+kYeE^_qfrb%69p02K+kj#t%EWeg|bH!0THw#1(JC2aN$4^vSWcm2xLi+5r<D^W?vO2%(R3G7z71*0vtgtFY#gVP``W9bYS
q?YX(4@bCHZ584{#K8$Ol`C1{$MAdCPM%1qFnnO{P7QUQ0diCsBlZ104dmlD8yR>81ELkWN_$tDaQs9*)?^|LM!(hrHTpoz#R`eMfX672Kz?
HoF(7jhI>TN4iD{i?W?CvOz`v9`)MQSMOMv&vR*Wkd(00)30gzd_gix~$VPsf)5!j69&z3n8^*JvUVfT;(9T6lHoef#~907l#~y*&h#pc!r7
{dXX_8mVr(eUt@LmX*Uy`Fd2`5W(B=Tht%mYgu)nxMN!TVf%A+z3Sl%p@d*PePUExBxp}*7kk+<Y{S5B@q?!Ic1O3h8yO^2Z#moRNW+r&?>I
g4R&+yq1K0m>W*%4m6ZHDLatv+`BrZ}?aKHXpRpSNWPAZe19-*&E%=j=S0@@tPIzHgg$Xqy8|vrpBk$_n8<iq#%QKa|a;>^9Y32fOf4Zuf0s
XzRl@2l>5e`@P1pE}yFK+>I(2<rQn4)(B?%=8X!y8q5IqR0wEH;mJa!=NBq`#vA-9216Bv|I9u`OSWmtVNnWe5d`U;Z2@#j1@!)_%NSn(wH5
X|>?oYOiN`WbAic^{EbMGPV9a9&L{)-6?i{%g=qOl+wSWL=7jkB75||-)QIxSxv$fOme{B7MHRqfr@gZq>9NfRwJ|--0=pU!r$GR^29$xad>
`xf}i!rnL`}U^F#cI}Ztlt0I>aVn|o-4}_g!oBZC$#raR$Y2ZPqtU2=BG<d+Kg}7ZnsU(Yj3BwIk{c`1NP!Wi2
"""


# The same for the classes that format 2 added or changed.
FORMAT_2 = """
c-nnbYitx%6z=S9_tBQpND2uQX=(+Ul!_W!NGh{tO*gu_G_@K{iqqNI*}YR|=hk`jK}skQ+pf6@F})~QMKlVH;fE%~n1F0+Nm_jT&<H{drCK
9uA8v@6QWNpa%r3UFc$@CIb7$^(eBXCYuj^2$C(l~D>1N^+u+kxR#U!1Q;()bpFcd+TutEoE)qWas?1j(VnvB~;jgr-hk!bI(;RLLTH3>u3C
0<qeZc2(cRRmv}t{Q?4S4qD0B_$puYJW0FLwPUJ02878w25vGG4SW;qo{!7NA>P@(Y)k{ZKufr`@NGe^)ws~KXwzA^%Kg|X(Sma89&$OKYrv
Ad$R526P5iFEQMoIASt@23SzsiQRG8KW-wHID-=AeP6oVrnPpw^K*9pwA<_Y|A|~>>p^BWsC(JsTF8JR=`zUcqN(@uP5Kn`oKWgrm;Nq0|1P
x}L5+9DVi2xqB46-BX?>|~smPZO@+$pMD1RF}!K7RbS<Ws~M=i6y;=iv(lr+40{%MhW)#VBOsRyYZYp`k`nXd%zZQUWLn?n`GPxgfActAH4j
3D_BZP*A?8s#v9A;+7>v<iP>dO$rfC;JB!W*wE;J`5{!}ZBVhIOAus9Io?>7d*sX>BKPfRx<X8!g=cx`;<ky|fv;J9vc|FqEsmSEdDF($w`V
RrWa5n0<?vwhQQmrb$BpUqFYI04`YrqS_DRbozH8ayJ>~XW_bUd_Jz=ydjB3NEt_tl)TE!L#Sd7IaK@t_9d@n`!22-CteQc(>_Fawm02C=|@
NzCOc<tc+*5aSfo>GR{p~jZaJ{*6A?S1zA_~dirsge`x*BrTakiFcyQhRak411>Mpw<>XnmW1o$<|)sRrc-=#)5<B`IIdpO^PRY&H!ph-`KE
!>d$@IqmCuYD9ENNbpKC66^AFTl&_j+d+x)}%vR5_Kh^gy?4G{HzH{vJqpxq6V{K<?_WiQ!G<0!>-8l5+nm5C9Y(;JJR~H9o?M850A^;6LWg
MqyEAp5s;bq>W8m%IZ$o)%utS3j01sDdT-$XN7S!oZ3CNU1EYIvz+P&IM!hK?!mCa{8atcV~#UxM%AEaAd~OU4>x<I!F)copPLoH}o!HI;#;
P}6yHMnt7OW+yszEW_KiwLi?11-5`&aAh^a6OCiU11%E4nn;tVB1v38F+@OhVbBB=nZQ^_;KG-cF=zH|@srkhj<J?Y+K#NWOWwQEwD$P610%
BIo3gRC1O7Wn*<q7ca?p7wT6vZkjn+R<Ng2neMTS?yF<k-FXz*d*c~x3ie-$zZIa?AgR=CXE(KrdR4Kc)>nLuHZZw?*~HXeH#n6ER0l<rc@1
`n!y)Kvc?q9%Y@HkhJP0=C4<b-+L}<#2oA9&7wU>h0%#d~5jQ`Cn5RwfeI<%RG<RW{O>I)2Zb)d+(P0&-&M&4Gm|jGFNIVY)nyZhiUevwHW_
p`RW%P3nh09IQ;u-L!Hx%KXQFnb4%wRY}RH9N&Pi1NDp2pu(&m`6>I(hwyCpc
"""


VALUES_2 = """
c-oy+TaMc}5WGsD@7U;WzV`-u2E#BkHtkW?7H9RCBooZtQ=}x@<81P=GGIu}W<RQm&CQQ$pW^Y@?3>sQef8I;AJrTFY0ZJHX#7m@hDE)9{sh
-{U%y7I58W7Hh+UUDe758HjL&1Nhp~&hw!Xw1Yg2uzV1BE%_<v59bc$_EV}A?Kw8vDEBJ^wQPVsPCJJm1vP-{md-e}T}4Qm}&<gj|KFQrbJ-
b=ci=A6F9ZugYN_AvFKL>VS$@vtx{__Vubh`DZ`cc-T>aX&Pruf?CmSQR{L@8Qw!Qx~rp`g3}TyK{4C2AKYCk4@VQ-``6&2)mCj1;`C*D+M)
etaGvrUw4;vI4G}`^TbwrqnH_u{fhiHZyVdOkB8li@Kg&@{)WC4qG%=7+mKNUq_xZhKBBzr-hZEJ4rp5$BIgxZV?wSdpfaUg5YkM=;<Pm&#0
JNTgPEKNFbDF=2jz1soXMdziU<U|qo4!&ot%x=Kv-BCYn&9nph#P1eSja6-7W&leSz0g*3xlo!BuK!(R}Rv|7dhJe^lqOKKFO>oP8eY^_&qh
9%4}z&6Oq=n<Asc%e_rBFjE!)$l3!=vLftq$F4N{Pn)LD8(xR}ux6!|hV~_+31Gc-5T?l@6>QnqHI)Ymoj~3?$2QsvHUrq8bBOHdG8ebBf{=
=w*?v^$F9H=GEICnH2V-=wCdaxr+h7CngH@b|3S72^HCdZ0R8Fi=h%4ql3A)02a~OgDe1x=f9I%r#G-Onf8bOX$DP@5SKxX^7DBcS&hRTrJL
#(r_G0sC|J{adn#Fit*lHs);$ORaE2|yAII>4+zbY?S05cW_i0AoV|^ts8I6qtdlR}!@LDirXV)1}^x^CWRt511lA&O4Fo`s*~g=JUJgbrIb
n@!c{QAJ_j|!5`JR!ogD7Lkl>(pv3A75^HD3u1!`QS`y_S7+=8;1J^QXpTQ7cRA$r~&58{W7K4StV4sdd8~eObkOLbPhynS|iu(h@zdvfbTQ
}2quj+9~)xAWQ<y7)k{l8<~VVuEqslP2_-DJVdrqbMP<0avcrS{I!UMt)+1#`aM5X%=7dAFgzq%=I=224NH?V;`t&D-778R|&{CcmfiL^x57
h6((X`YWSF1&1cLD<yN6@2-AM-NjQE^F5<WsOj^1y_q!?p<-YvmkEN)*Vvq%XAxlbXk0EB=2k<9I5l|)(Dr@%6PS4-CI
"""


# The same for the classes that format 3 changed.
FORMAT_3 = """
c-pO1e{2&~9B<dPyU}e7*~Z97grH+ZoI_)TWpWLh>-3~fkVpi)T(7Uahu6DuKQ;yu{JE{kV^euxAjDt*69p8bm=M%03?tDXim1#O#e@VCv0I`
DIthO7t{ofe{L9z0@80*m{eD01^ZoTq{`PXlWv{igh7^jb(uOv~ut5patf`8Dkw&-Cz_XO|Yz74;W-6kARfS4!QqpK^H)lm-^nALkCXr4_g<>
X>9ksluYN$40$_5rRP3WMch}RH!(+$lO4freZ+M1LUC{agc8|7Rt(nfcLcG2auhI4Zs&fQ6+sl*#KI+DoxQ(kNlO?5l(J;dEW!{P8l*J0T|oX
en*RAc35?Q=?IK7WptE;XI~uJ#-|l)m!QnrmOO6kd}lSTT?$qNJfysYIG)IhCf5x`aa&n0O`sz4n>a7uY|0d*6Lx;{|qpk!SX{rXj~f0bE2B+
7Rs~#W5rpriOS$NWlHWBp)j=6?QMuG*yEKpNthGXf#0llA2KCNI|Np)0Ei>mWo6b#bQ{*NC7yTDJj&Dj-#d^=K{w#;DT;Dfc+o3GHaFh>|L7<
?PCwT{_%ls|8sq_st3;-@{zt%dl!z}UEkfev%YG<lPlg~rQJiG%df^Vm(X!MA@C**u?L&*Kc641%8J@RwBz=zPY=JfkW9(K6FdF`P+XELg2&V
By3AhPy#BF+`Vjlqw1MRhkTmQ1XvSBI_g`X<;r-l<jx_thEvJ6mwP%QZzxw6VkDp09fP6M%kV76>jnhnSYH<_=ni>5m)UF_1r=h+RJxe+-mF*
y<Ss9<?+XUG}0Q>CPLvw%I7qPg7ge`wWvB(c;LewI-3F#tiWAoM%#R<ygkz!t7ZweZU^17J-C&BHNHnX8%okMXa6bRpjM8iTjk%$5=uhXU?nT
^RvTEzE!GbQL6zxrMO%VIKihx=^m7+x0zS;z^k*ol!e-oP+>{?jvyr;h|2LzOGD2DeP+aK-BH>sLKon9;i}=v?q`_N9TIFIpOI4Ytgid-%xVP
|yM-)eyHp36ydt&BS8bQVl_JDUGtA>o|5(pYg~-f|7i}G*n9b3a=m>mm(I|oR<_PgbjRBz;Id?+)eztAy_>liZ@yn=rL3oBLBk1pF?k#Z6b`N
jG@Bmvep4o02vffbwpFdAH{Y$DI((O7(h*<;<11Vtvb~N2sf3OtW@&nXc%^nvRcO8hBtnnGjg3>eYNaP9d@Os;?dTT>vn{s*^{@L)>Qi9wW;O
(-+pqUWl3pye<{;?UrFSmT@=#1lvERz0%2)>Sh^!1EpXa~*9tev5p1_(lexFqJpISu6~{&ZZd=fdjR&pHbmNYa7-Em^wAL<Cs7BU7asw4W<=5
rE^!l#ePyDjljx;`^no86XmkkWge{Fzx;zAORwFl!v$41_imUa`L;xNvggy2|%fR}LsW=d$wu#+t$AL473Rc7{#Iu5aW>V63Csn@$G%n)m6fE
N4fnwrbUdsk0<=(4lPrhpNxL_#{BgM~aeRFb@v3vbK{X%<WhE+0OOJtG(aU_{_+*N>M^s*pt!E%~z1t;<~&!))duIKD1RgHB6>IT%H`s?z5`#
EWi%IANI8P1XY3lkB$R5{1tUCY{F$PdPVW$&M(mHKKsG6wF>baPa=5MJlTO7iv1+X8
"""


VALUES_3 = """
c-rk&TW%vq47`e=@3qh`Hk-LY&L9|rvDDH|cGM%x!_LO=-BawbwBBU1&QJa#1G1*XW|Ku0sol$FKjh=F+jqIl)8?1Em)B2sz{*n|Px$~~9+wR
0YPA0fY-hF-t;3&)urWzK-Te*n6-zF$aU{-?NhVZ`LUb;PL^d{<q*xNNQ7jt{(XgY{4puf=k|-v+^^TN0kr9T&h(qhW-g1ndO|rrH@Sx$2<1l
JIn|?TL034UHpSz)GivN`JzJ1E?GFBIOEKA?3gWS%`n48j`^Yjh=Je-G9E_qlKJhuI$XS;G7zS(qT&f`8`>Sf>#xkRvGiNP2Jt4TyJ;wib{jF
seFO^n$(16aI(7^jJSDZ}b!=eFkkD}Zmi^+J)nu$Pcr6r6yaeD_MMhRmL<Hz6fwec}i8-FGFon(|Jcrhd5O^(wRV$s2=!1>pn{4MkDrL>gLRZ
+&1|VHZ*1U_3|10XEh7QkE$nnl~D&--p*LIhUbt=h|+&mHqYojm{7MsekzF4hx>t$$i)cbe4d<L<Y^n`QAq5)YLZwm!bhxh+Rm~TK7OrO4gc)
mO~dwaCU{0j|m{L5sP!YqShuSOwmM8&&k$y$6<vb0}-QbUP0rSlEHP+5%?ylEjo3lbK5Kk7bZjqH4u}rj>Y?MGk97J(C$w8w4UJ3kynE+`MKm
tGe$%f386ee68a{fk=|J}m*%PMmt1{$glL(NA&7~VQH7Vyp*!PC_k%{?ZCVx3<3@un%{VOOpt!H3pT<1vgWqz35Yej=6NNyxZ<|Lw0UP0ML`6
7Q#4o0rJm>E8`Kk-l#&10Y0SSPs08ha`)bRFwJ570N{u<ArtAncSb5oVAQXJd43il(OU&Z=g3H_c_2_P7~g4u{ZLRD8Vp%a8CGE*IE><w$q;_
(SR_Px^W7LpUR4kjp3J#z2h2D-D!dmXw)kL>&wmw9pQ9mWY1P^Avn!59cX7((5DE_I7(p)!aJu{+EMR>v!v#3H_k2~G97`xPdF(9m=y(g#YfT
)q5gy`0+1+UF3952!z;o=rMeqDI@E>$i6OTwVHA%5``e4|O=k5-`{bD}DX&oX1=5VJJ!64%j8SpfIayH+LwQ_Pv3#&G7hJ#*%o-*8|FI3fMm;
t%BPRZwX;zQTT4G)-Cogup8e^-<><v&adUzm2Up}T5o83y}s5Qg~Kk;<CwDP#$oe6i9aWC&2-Z)^PrRB-2Q$Ik#tkOL6^3xzYxM3R&E{JbVWI
~x8#~zcBLsgu^!hS7n=Swx8=}|hwhJeza8eGUn`+LP^QOWx=ozdhd%*nqI&i
"""


@pytest.mark.parametrize(
    ("stored", "values"),
    [(FORMAT_1, VALUES_1), (FORMAT_2, VALUES_2), (FORMAT_3, VALUES_3)],
    ids=["1", "2", "3"],
)
def test_every_format_loads_all_public_values(stored, values):
    for item, expected in zip(
        pickle.loads(decode_base85_zlib(stored)), json.loads(decode_base85_zlib(values)), strict=True
    ):
        assert_contains_values(collect_public_values(item), expected)
        assert_contains_values(collect_public_values(pickle.loads(pickle.dumps(item))), expected)


def test_format_one_objects_are_usable():
    f, g, D, hedge, descent, convex, dc, classifier = pickle.loads(decode_base85_zlib(FORMAT_1))
    assert_allclose(f(FIVE_POINTS), -(FIVE_POINTS**2), atol=1e-3)
    assert (f.concave, f.feature_names, f.info.lams, f.info.converged) == (True, ("x",), (0,), True)
    assert_allclose(g(FIVE_POINTS), [0, 1, 0, 1, 0], atol=0.05)
    assert D(-2, 2) > 1 > D(-2, -1)
    for learner in (hedge, descent):
        learner.update([0, 1])
    assert_allclose([hedge.weights[0], descent.weights[1]], [1 / (1 + np.exp(-2)), -2])
    for model in (convex, dc):
        assert_allclose(model.predict(FIVE_POINTS[:, None]), FIVE_POINTS**2, atol=0.05)
    assert classifier.predict([[-2], [2]]).tolist() == ["low", "high"]
    assert convex.fit(FIVE_POINTS[:, None], FIVE_POINTS).predict([[1]]) == pytest.approx(1)


def test_pickles_are_small():
    X, y = make_bowl(500, 2)
    f = cf.fit_convex(X, y, 0.01)
    f(X)
    stored = pickle.dumps(f)
    assert len(stored) < 2 * f.slopes.nbytes + 1000
    assert pickle.loads(stored).info == f.info


def test_newer_formats_are_rejected(monkeypatch):
    stored = pickle.dumps(cf.ConvexFunction([1], [0]))
    monkeypatch.setattr(cf._VersionedPickle, "_format", 0)
    with pytest.raises(ValueError, match="newer convexfit"):
        pickle.loads(stored)


def test_smooth_functions_round_trip():
    X, y = make_sample(0, 40)
    s = cf.fit_smooth(pd.DataFrame(X, columns=["a", "b"]), -y, 3, concave=True)
    for restored in (
        pickle.loads(pickle.dumps(s)),
        cf.SmoothFunction(s.slopes, s.intercepts, s.softness, True),
    ):
        assert_array_equal(restored(X), s(X))
    assert not hasattr(s, "info")
    assert "gap" not in repr(s)


@pytest.mark.parametrize("columns", [["a", "b"], [7, 3], pd.MultiIndex.from_tuples([("a", 1), ("a", 2)])])
@pytest.mark.parametrize(
    "fit",
    [cf.fit_convex, cf.fit_smooth, cf.fit_dc, lambda X, y: cf.fit_convex(X, -y, concave=True, linear=[-1])],
)
def test_json_round_trip_is_exact(fit, columns):
    X, y = make_sample(0, 40)
    table = pd.DataFrame(X, columns=columns)
    f = fit(table, y)
    restored = type(f).from_dict(json.loads(json.dumps(f.to_dict(), allow_nan=False)))
    assert_array_equal(restored(table.iloc[:, ::-1]), f(X))
    assert getattr(restored, "info", None) == getattr(f, "info", None)
    assert repr(restored) == repr(f)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": 2}, r"format and type are \(2,"),
        ({"type": "SmoothFunction"}, "format and type"),
        ({"slopes": [[1, 2], [3]]}, "rectangular"),
        ({"intercepts": [None]}, "intercepts has None"),
        ({"concave": ...}, "missing"),
        ({"format": ...}, "format"),
        ({"softness": 1}, "softness"),
        ({"info": 5}, "items"),
        ({"error": "x"}, "error has"),
        ({"info": {"lam": "a", "slope_limit": None}}, "lam has"),
    ],
)
def test_malformed_dicts_are_refused(change, message):
    data = cf.ConvexFunction([[1, 2]], [0]).to_dict() | change
    with pytest.raises(ValueError, match=message):
        cf.ConvexFunction.from_dict({name: value for name, value in data.items() if value is not ...})


# ==================================================================================================
# Docs
# ==================================================================================================


def test_docstrings_and_exports():
    results = doctest.testmod(cf)
    assert results.attempted > 10
    assert not results.failed
    public = {k for k, v in vars(cf).items() if getattr(v, "__module__", "") == "convexfit" and k[0] != "_"}
    assert public == set(cf.__all__)


def test_readme_examples():
    examples = re.findall(r"```pycon\n(.*?)```", (PROJECT_DIRECTORY / "README.md").read_text("utf-8"), re.S)
    test = doctest.DocTestParser().get_doctest("\n".join(examples), {}, "README", None, 0)
    results = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(test)
    assert results.attempted > 20
    assert not results.failed


@pytest.mark.parametrize("x_scale", [1e-6, 1, 1e9])
@pytest.mark.parametrize("d", [1, 2])
@pytest.mark.parametrize("fit", [cf.fit_convex, cf.fit_smooth])
def test_the_readme_recipe_for_linprog(fit, d, x_scale):
    X, y = make_bowl(300, d, noise=0.1)
    X *= x_scale
    lower, upper = np.full(d, 0.3 * x_scale), np.full(d, x_scale)
    scope = run_readme_recipe(0, f=fit(X, y), X=X, y=y, lower=lower, upper=upper, np=np, linprog=linprog)
    grid = np.stack(np.meshgrid(*np.linspace(lower, upper, 100).T), axis=-1).reshape(-1, d)
    assert scope["small"]([scope["x"]])[0] <= scope["small"](grid).min() + 1e-6
    assert_allclose(scope["x"], lower, atol=0.15 * x_scale)


@pytest.mark.parametrize(("x_scale", "y_scale"), [(1, 1e-4), (1e-6, 1), (1e9, 1e3), (1, 1e4)])
@pytest.mark.parametrize("concave", [False, True])
@pytest.mark.parametrize("d", [1, 2])
@pytest.mark.parametrize("fit", [cf.fit_convex, cf.fit_smooth])
def test_the_readme_recipe_for_cvxpy(fit, d, concave, x_scale, y_scale):
    import cvxpy as cp

    X, y = make_bowl(300, d, noise=0.1)
    X, y = x_scale * X, (-y_scale if concave else y_scale) * y
    f, unit = fit(X, y, concave=concave), x_scale / X.std(axis=0)
    scope = run_readme_recipe(1, cp=cp, f=f, X=X, y=y)
    z = scope["z"]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Solution may be inaccurate")
        objective = (cp.Maximize if concave else cp.Minimize)(scope["scaled"])
        value = cp.Problem(objective, [z >= 0.3 * unit, z <= unit]).solve(cp.CLARABEL)
    ignored_softness, x = scope["T"] if scope["T"] <= 0.01 else 0, z.value * X.std(axis=0)
    assert value == pytest.approx(f([x])[0] / y.std(), abs=1e-4 + 2 * ignored_softness)
    assert f([x]) == pytest.approx(f([[0.3 * x_scale] * d]), abs=0.02 * y_scale)


# ==================================================================================================
# Threads, processes and vendoring
# ==================================================================================================


def test_fit_is_invariant_to_thread_count():
    X, y = make_bowl(5000, 8)
    initial_random_state, thread_count = np.random.get_state()[1].copy(), numba.get_num_threads()
    f = cf.fit_convex(X, y, 0.01, tol=0.01)
    numba.set_num_threads(1)
    try:
        assert_same_function(f, cf.fit_convex(X, y, 0.01, tol=0.01))
    finally:
        numba.set_num_threads(thread_count)
    with ThreadPoolExecutor(3) as pool:
        for g in pool.map(lambda _: cf.fit_convex(X, y, 0.01, tol=0.01), range(3)):
            assert_same_function(f, g)
    assert_array_equal(np.random.get_state()[1], initial_random_state)


def test_lam_search_respects_the_numba_thread_limit(monkeypatch):
    thread_ids, solve, thread_count = set(), cf._AdmmState.run_round, numba.get_num_threads()
    monkeypatch.setattr(
        cf._AdmmState, "run_round", lambda *a, **k: thread_ids.add(threading.get_ident()) or solve(*a, **k)
    )
    numba.set_num_threads(1)
    try:
        cf.fit_convex(*make_sample(0, 50))
    finally:
        numba.set_num_threads(thread_count)
    assert thread_ids == {threading.get_ident()}


def test_thread_pool_backs_off_to_one_thread_under_cpu_contention(monkeypatch):
    def compile_mock_kernel(_, parallel=False, **options):
        # uses wall time but no CPU time, like a kernel under CPU contention
        def run_mock_kernel(chunk_count):
            was_parallel.append(parallel)
            time.sleep(0.05)

        run_mock_kernel.signatures = [()]
        return run_mock_kernel

    was_parallel = []
    monkeypatch.setattr(cf, "_compile_cached", compile_mock_kernel)
    monkeypatch.setattr(cf, "_throttle", cf._ThreadThrottle())
    monkeypatch.setattr(numba, "get_num_threads", lambda: 2)
    kernel = cf._compile_parallel(None)
    kernel(2)
    kernel(2)
    assert was_parallel == [True, False]


EVALUATION_SCRIPT = """
def check_evaluation(module):  # large enough to use threads
    X = np.random.default_rng(0).uniform(-1, 1, (4000, 2))
    assert np.allclose(module.ConvexFunction(2 * X, -(X * X).sum(1))(X), (X * X).sum(1))
"""


def test_two_renamed_vendored_copies(tmp_path):
    (tmp_path / "app").mkdir()
    shutil.copy(cf.__file__, tmp_path / "app" / "shapes.py")
    shutil.copy(cf.__file__, tmp_path / "other.py")
    script = """
from concurrent.futures import ThreadPoolExecutor
import other, app.shapes as shapes
for module in shapes, other:
    print(module.ConvexRegressor(lam=0).fit([[0], [1], [3]], [0, 2, 3]).predict([[0]]).round(2))
list(ThreadPoolExecutor(4).map(check_evaluation, [shapes, other] * 8))
"""
    assert (
        run_python(EVALUATION_SCRIPT + script, tmp_path, NUMBA_THREADING_LAYER="workqueue") == "[0.43]\n" * 2
    )
    run_python(EVALUATION_SCRIPT + "import shapes; check_evaluation(shapes)", tmp_path / "app")
    (tmp_path / "app").rename(tmp_path / "moved")
    run_python(EVALUATION_SCRIPT + "import moved.shapes; check_evaluation(moved.shapes)", tmp_path)


def test_vendored_copy_without_a_writable_cache(tmp_path):
    shutil.copy(cf.__file__, tmp_path)
    cache_path = tmp_path / "__pycache__"  # A regular file at this path blocks writes even by root.
    cache_path.touch()
    unwritable_env = dict.fromkeys(["HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"], str(cache_path))
    tmp_path.chmod(0o555)
    run_python(
        EVALUATION_SCRIPT + "import convexfit; check_evaluation(convexfit)", tmp_path, **unwritable_env
    )
    assert sorted(path.name for path in tmp_path.iterdir()) == ["__pycache__", "convexfit.py"]


@pytest.mark.skipif(os.name != "posix", reason="requires fork")
def test_forked_pool_after_a_fit():
    script = """
import multiprocessing, bench, convexfit
def compute_objective(_):
    return convexfit.fit_convex(*bench.make_bowl(5000, 8), 0.01, tol=0.05).info.objective
expected = compute_objective(0)
with multiprocessing.get_context("fork").Pool(2) as pool:
    print(pool.map(compute_objective, range(2)) == [expected] * 2)
"""
    assert run_python(script, PROJECT_DIRECTORY) == "True\n"


@pytest.mark.skipif(os.name != "posix", reason="requires fork")
def test_import_in_a_child_of_a_process_that_used_numba():
    script = """
import multiprocessing, numba
numba.njit(parallel=True)(lambda x: x.sum())(np.ones(9999))
def import_and_evaluate():
    import convexfit
    check_evaluation(convexfit)
child = multiprocessing.get_context("fork").Process(target=import_and_evaluate)
child.start()
child.join()
print(child.exitcode)
"""
    assert run_python(EVALUATION_SCRIPT + script, PROJECT_DIRECTORY) == "0\n"


@pytest.mark.skipif(os.name != "posix", reason="needs fork")
@pytest.mark.parametrize(
    "target", ["convexfit._RegressionData.build_problem", "numba.core.caching.Cache.load_overload"]
)
def test_fork_while_another_thread_is_fitting(target):
    """The other thread pauses in a cached property, or while it holds Numba's compiler lock."""
    script = f"""
import os, signal, threading, time, numba, bench, convexfit
entered, original = threading.Event(), {target}
def pause_once(*arguments):
    if not entered.is_set():
        entered.set()
        time.sleep(0.5)
    return original(*arguments)
{target} = pause_once
X, y = bench.make_bowl(50, 1)
threading.Thread(target=convexfit.fit_convex, args=(X, y, 0.1)).start()
entered.wait()
if os.fork() == 0:
    signal.alarm(60)
    os._exit(not convexfit.fit_convex(X, y, 0.1).info.converged)
print(os.wait()[1])
"""
    assert run_python(script, PROJECT_DIRECTORY) == "0\n"


def test_an_exception_in_the_calling_thread_cancels_the_queued_jobs():
    """A signal handler raises in the calling thread, whichever job that is running."""
    caller, started = threading.get_ident(), []

    def run_job():
        started.append(1)
        if threading.get_ident() == caller:
            raise TimeoutError
        time.sleep(0.2)

    with pytest.raises(TimeoutError):
        cf._run_jobs_in_threads([run_job] * 200)
    count = len(started)
    time.sleep(0.5)
    assert len(started) <= count + numba.get_num_threads() < 200


def test_default_fit_when_no_thread_can_start(monkeypatch):
    def refuse_start(_):
        raise RuntimeError("can't start new thread")

    X, y = make_sample(0, 50)
    expected = cf.fit_convex(X, y)
    monkeypatch.setattr(threading.Thread, "start", refuse_start)
    assert_same_function(cf.fit_convex(X, y, verbose=True), expected)


def test_disabled_jit_is_reported():
    script = """
import convexfit
try:
    convexfit.fit_convex([[0, 1], [1, 3], [3, 0], [1, 1]], [0, 2, 3, 9], 0.01)
except RuntimeError as error:
    print(error)
"""
    assert "NUMBA_DISABLE_JIT" in run_python(script, PROJECT_DIRECTORY, NUMBA_DISABLE_JIT="1")


def test_fits_after_the_main_thread_has_ended():
    script = """
import atexit, threading, bench, convexfit
def run_fit():
    threading.main_thread().join() if threading.current_thread().name == "late" else None
    print(convexfit.fit_convex(*bench.make_bowl(50, 2)).info.converged)
atexit.register(run_fit)
threading.Thread(target=run_fit, name="late").start()
"""
    assert run_python(script, PROJECT_DIRECTORY) == "True\n" * 2


@pytest.mark.skipif(os.name != "posix", reason="requires SIGINT")
@pytest.mark.parametrize(
    ("call", "progress_marker"),
    [
        ("fit_convex(*bench.make_bowl(100_000, 10), 0.01", "gap"),
        ("fit_dc(*bench.make_bowl(3000, 300)", "choosing"),
    ],
)
def test_sigint_interrupts_a_fit(call, progress_marker):
    script = f"""
import signal, bench, convexfit
signal.signal(signal.SIGINT, signal.default_int_handler)
bench.compile_kernels()
convexfit.{call}, verbose=True)
"""
    with subprocess.Popen(
        [sys.executable, "-c", script], cwd=PROJECT_DIRECTORY, stderr=subprocess.PIPE, text=True
    ) as child:
        next(line for line in child.stderr if progress_marker in line)
        time.sleep(0.3)
        child.send_signal(signal.SIGINT)
        assert child.communicate(timeout=10)[1].rstrip().endswith("KeyboardInterrupt")


# ==================================================================================================
# bench.py
# ==================================================================================================


def test_bench_reads_common_csv_dialects(tmp_path):
    path = tmp_path / "data.csv"
    for text in (
        '\ufeffa,b,y\r\n1,"2",3\r\n\r\n4, 5,6\r\n,,\r\n',
        "a;b;y;\n1;2;3;\n4;5;6;",
        "a\tb\ty\n1\t2\t3\n4\t5\t6",
    ):
        path.write_bytes(text.encode())
        assert [part.to_numpy().tolist() for part in bench.read_csv(path)] == [[[1, 2], [4, 5]], [3, 6]]
    assert bench.read_csv(path, "a")[1].tolist() == [1, 4]


def test_bench_drops_and_reports_text_columns(tmp_path, capsys):
    (path := tmp_path / "data.csv").write_text("firm,a,y,remarks\nu,1,2,\nv,3,4,late\n")
    assert [part.to_numpy().tolist() for part in bench.read_csv(path)] == [[[1], [3]], [2, 4]]
    assert re.findall("dropping column '(\\w+)'", capsys.readouterr().err) == ["firm", "remarks"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("\ufeff\r\n", "is empty"),
        ("a,y\n", "no rows"),
        ("a,y\n1,2\n?,4\n", "column 'a' contains '\\?'"),
        ("a;y\n1,5;2\n2,5;4\n", "column 'a' contains '1,5'"),
    ],
)
def test_bench_rejects_invalid_csv_files(text, message, tmp_path):
    (path := tmp_path / "data.csv").write_text(text, "utf-8")
    with pytest.raises(ValueError, match=message):
        bench.read_csv(path)


@pytest.mark.parametrize(("options", "target"), [([], "y"), (["--target", "square"], "square")])
def test_bench_main_fits_a_csv_file(options, target, tmp_path, monkeypatch, capsys):
    x, path = np.linspace(-1, 1, 30), tmp_path / "data.csv"
    pd.DataFrame({"x": x, "square": x**2, "y": np.abs(x)}).to_csv(path, index=False)
    monkeypatch.setattr(bench, "measure_seconds", lambda function: (0.5, function()))
    run_bench_main(monkeypatch, "--csv", path, *options)
    output = capsys.readouterr().out
    assert output.startswith(f"data.csv: 30 rows, 2 features, target {target!r}\n")
    assert re.findall(r"lam=(\S+) +0.500 s, 200 times faster", output) == ["0.003", "auto"] * 2
    scores, classes = zip(*re.findall(r"training R² (\S+) +(\w+)", output), strict=True)
    assert classes == ("ConvexFunction",) * 2 + ("DCFunction",) * 2
    assert min(map(float, scores)) > 0.99


def test_bench_main_exits_with_a_message_for_a_missing_file(tmp_path, monkeypatch):
    with pytest.raises(SystemExit, match="bench.py: .*missing.csv"):
        run_bench_main(monkeypatch, "--csv", tmp_path / "missing.csv")


@pytest.mark.parametrize(
    ("text", "dropped_columns"),
    [
        ("a,b,y\n1,2,3,\n4,5,6,\n", []),
        ("a, b, y\n1, 2, 3\n4, 5, 6\n", []),
        ('a , "b",y \n1 , "2",3 \n4 ,5,6 \n', []),
        ("\n\na,b,y\r1,2,3\r4,5,6\r", []),
        (",a,b,y\n0,1,2,3\n1,4,5,6\n", ["Unnamed: 0"]),
        ("\ta\tb\ty\n0\t1\t2\t3\n1\t4\t5\t6\n", ["Unnamed: 0"]),
        (",Unnamed: 0,a,b,y\n0,0,1,2,3\n1,1,4,5,6\n", ["Unnamed: 0.1", "Unnamed: 0"]),
        ("firm,a,b,y\nfirm1,1,2,3\nfirm2,4,5,6\n", ["firm"]),
    ],
)
@pytest.mark.parametrize("target", [None, "y"])
def test_bench_reads_csv_variants_as_the_clean_file(text, dropped_columns, target, tmp_path, capsys):
    (path := tmp_path / "data.csv").write_bytes(text.encode())
    X, y = bench.read_csv(path, target)
    assert X.to_dict("list") == {"a": [1, 4], "b": [2, 5]}
    assert (y.name, y.tolist()) == ("y", [3, 6])
    assert re.findall("dropping column '(.+?)'", capsys.readouterr().err) == dropped_columns


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"a,b,y\n1,2,$1026.24\n4,5,$7\n", r"column 'y' contains '\$1026.24' in data row 1: write a finite"),
        (b"a,b,y,remarks\n1,2,3 kg,late\n4,5,6 kg,\n", "column 'y' contains '3 kg'.*--target"),
        (b"a,b,y\n1,2%,3\n4,5%,6\n", "column 'b' contains '2%'"),
        (b"a,b,y\n1,2,3\n4,,6\n", "column 'b' has a missing value in data row 2"),
        (b"a,b,y\n1,2,3\n4,6\n", "column 'y' has a missing value in data row 2"),
        (b"a,b,y\n1,2,3\nNA,NA,NA\n", "column 'a' contains 'NA' in data row 2"),
        (b"a,b,y\n1,2,3\n4,inf,6\n", "column 'b' contains 'inf' in data row 2"),
        (b"a,y\n0,1,2\n1,3,4\n", "more fields than the first row: remove the excess"),
        (b"a,y\n1,2\n3,4\n5,1,026\n", "Expected 2 fields in line 4, saw 3: check the quotes and field"),
        (b"a,y\n1,2,\n3,1,026\n", "more fields than the first row: remove the excess"),
        (b"a,y,\n1,2,\n3,1,026\n", "column 'Unnamed: 2' has values but no header"),
        (b"1,2,3\n4,5,6\n", "number '1': add a header row"),
        (b"u,1.5,1.5\nv,5,6\n", "number '1.5': add a header row"),
        (b"Results\na,b,y\n1,2,3\n", "remove any title rows"),
        (b"Firm costs 2024\n\nx1,x2,y\n1,2,3\n", "remove any title rows"),
        (b"Costs, by firm\na,b,y\n1,2,3\n", "remove any title rows"),
        (b"Costs,,\n,,\na,b,y\n1,2,3\n", "remove any title rows"),
        (b"a,a ,y\n1,2,3\n", "duplicate names"),
        (b'a,y\n1,2\n"3,4\n5,6\n', "check the quotes"),
        ("a,y\n1,2\n".encode("utf-16"), "save it as UTF-8"),
    ],
)
def test_bench_reports_the_cause_of_a_csv_error(content, message, tmp_path):
    (path := tmp_path / "data.csv").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        bench.read_csv(path)


def test_bench_drops_a_last_text_column_with_digits_if_target_is_given(tmp_path, capsys):
    (path := tmp_path / "data.csv").write_text("a,y,firm\n1,2,firm1\n3,4,firm2\n")
    assert [part.to_numpy().tolist() for part in bench.read_csv(path, "y")] == [[[1], [3]], [2, 4]]
    assert "dropping column 'firm'" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "target", "features"), [([], "y", "'a', 'b'"), (["--target", "b"], "b", "'a', 'y'")]
)
def test_bench_main_prints_feature_and_target_names(options, target, features, tmp_path, monkeypatch, capsys):
    (path := tmp_path / "data.csv").write_text(", a, b, y\n0, 1, 2, 3\n1, 4, 5, 6\n")
    monkeypatch.setattr(bench, "measure_seconds", lambda function: (0.5, lambda X: 0))
    run_bench_main(monkeypatch, "--csv", path, *options)
    expected = f"data.csv: 2 rows, 2 features, target {target!r}\nfeatures: {features}\n"
    assert capsys.readouterr().out.startswith(expected)


@pytest.mark.parametrize(("last_row", "is_reported"), [("Total,4,6", True), ("w,4,7", False)])
def test_bench_reports_a_total_row(last_row, is_reported, tmp_path, capsys):
    (path := tmp_path / "data.csv").write_text(f"firm,a,y\nu,1,2\nv,3,4\n{last_row}\n")
    assert len(bench.read_csv(path)[1]) == 3
    assert ("the last row is the sum of the others" in capsys.readouterr().err) == is_reported


def test_bench_reads_a_boolean_target(tmp_path):
    (path := tmp_path / "data.csv").write_text("a,firm,y\n1,firm1,True\n2,firm2,False\n")
    assert [part.to_numpy().tolist() for part in bench.read_csv(path)] == [[[1], [2]], [True, False]]
