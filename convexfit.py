"""Learn convex functions from data, with a proof of how close to optimal each fit is.

This file is the whole library: copy it into a project that has numba and numpy.

- `fit_convex`: convex or concave regression, certified. It gives a `ConvexFunction`.
- `fit_smooth`: a `SmoothFunction`, which is the better fit between the data points. No certificate.
- `fit_frontier`: a production or cost `Frontier`, with efficiency scores (CNLS and StoNED).
- `fit_dc`: difference-of-convex regression, for any shape. It gives a `DCFunction`.
- `fit_bregman`: a `BregmanDivergence` that separates classes.
- `FitInfo`: the certificate, as ``.info``.
- `ConvexRegressor`, `DCRegressor`, `BregmanClassifier`: the same fits, as scikit-learn estimators.
- `OnlineGradientDescent`, `FollowTheRegularizedLeader`, `Hedge`: online convex optimisation.
- `prox_linf`, `dual_norm`, `paper_admm`: building blocks, and the paper's own algorithm.

>>> f = fit_convex([-1, 0, 1], [1, 0, 1], lam=0.2, standardize=False, tol=1e-7)
>>> f([-1, 0, 1]).round(3)
array([0.85, 0.3 , 0.85])
>>> f.info.lower_bound <= f.info.objective
True

Threads and the cache:

- ``NUMBA_NUM_THREADS`` or ``numba.set_num_threads`` sets the threads. Certified fits don't depend on their
  number. Python threads and forked children are safe, unless Numba uses its workqueue layer and another
  library runs a parallel kernel at the same moment. Set multiprocessing's start method before a large fit.
- If your loop alternates fits with large NumPy products, set ``OPENBLAS_NUM_THREADS=1`` or
  ``OMP_WAIT_POLICY=passive``, so that two thread pools don't spin against each other.
- Compiled code is cached in ``__pycache__`` beside this file, or else in your home directory or
  ``NUMBA_CACHE_DIR``. If a first call raises EOFError, the cache is damaged: delete its ``.nbi`` and ``.nbc``
  files. If it raises OSError, the disk may be full: point ``NUMBA_CACHE_DIR`` at another.

The sections, each of which uses only those above it:

    Reports and storage, Validation    results and pickles; checks of arguments
    Compilation                        caching, threads and SIMD intrinsics
    Primitives                         products, max-affine evaluation and the l-infinity prox
    Problems, The certificate          what is solved, and the proof. No solver is trusted.
    ADMM kernels                       the iterations
    Feasibility restoration            from an iterate to feasible functions and multipliers
    The solver interface               the protocol `_Solver`, which the next sections implement
    The ADMM solver                    constraint generation, for every model
    The interior-point method          for curves, and for small problems on which ADMM stalls
    Curves, Envelopes                  exact solvers: an active-set method, and the simplex method
    Nonlinear least squares            for smooth fits and for compression
    Fitted functions                   the objects that fits return
    Preprocessing, Model selection     from the user's rows to a scaled problem; choosing lam
    Certified fits, Smooth fits, Frontiers
    The paper's ADMM, Online convex optimisation, Estimators

The design rests on three parallel kernels: `_run_admm_iterations` for the ADMM block updates,
`_find_prox_thresholds` for the l-infinity prox of each coordinate, whose search the first shares, and
`_scan_max_affine` for max-affine evaluation.

To follow one fit, read `fit_convex`, `_fit_certified`, and then the solver that `_make_solver` picks:
usually `_HybridSolver`, which is `_AdmmSolver` with a fallback. To audit the proof, read "Problems" and "The
certificate", then `_build_fit_info`.

References: Siahkamari, Acar, Liao, Geyer, Saligrama and Kulis, "Faster Algorithms for Learning
Convex Functions", ICML 2022; Mansour, lecture notes on online convex optimisation.
"""

from __future__ import annotations

import copy
import datetime
import json
import math
import multiprocessing
import numbers
import operator
import os
import sys
import threading
from abc import abstractmethod
from bisect import bisect
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence, Sized
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from enum import Enum
from functools import cached_property, partial, partialmethod
from inspect import Signature, signature
from itertools import chain, combinations, combinations_with_replacement, compress, islice, starmap
from math import copysign, hypot, inf, isfinite, nan, sqrt
from time import perf_counter, process_time
from types import FunctionType
from typing import Any, NamedTuple, TypeVar, cast
from warnings import warn

import numba
import numpy as np
from llvmlite import ir  # type: ignore[import-untyped]
from numba import extending, njit, prange, types
from numba.core import compiler_lock
from numpy import linalg
from numpy.typing import ArrayLike, NDArray

__version__ = "0.4.0"
__all__ = [
    "BregmanClassifier",
    "BregmanDivergence",
    "ConvergenceWarning",
    "ConvexFunction",
    "ConvexRegressor",
    "DCFunction",
    "DCRegressor",
    "FitInfo",
    "FollowTheRegularizedLeader",
    "Frontier",
    "Hedge",
    "NotNumericError",
    "OnlineGradientDescent",
    "SkewWarning",
    "SmoothFunction",
    "dual_norm",
    "fit_bregman",
    "fit_convex",
    "fit_dc",
    "fit_frontier",
    "fit_smooth",
    "paper_admm",
    "prox_linf",
]

Array = NDArray[Any]
Names = tuple[Hashable, ...]
_OptionalNames = Names | None
_ByName = dict[str, Any]
_ArrayPair = tuple[Array, Array]
_FloatPair = tuple[float, float]
_ArrayFunction = Callable[..., Array]
_T = TypeVar("_T")
_F = TypeVar("_F", bound=Callable[..., Any])

_EMPTY = np.zeros(0)


# Shared tolerances and guards. The solvers' data have unit standard deviation.
_TIE_RTOL = 2.0**-50  # values within this relative distance, 4 ulp, differ only by rounding

_ROUNDING_RTOL = 1e-13  # the rounding error of a long sum, relative to its terms
_FLOAT32_RTOL = 1e-6  # a relative error that is of no practical importance, near float32's precision
_ZERO_ATOL = 1e-9  # well above rounding error, and well below any solver tolerance
_TINY = 1e-150  # added to a divisor to keep it nonzero; its square does not underflow
_HUGE = 1e100  # replaces infinity where that would produce a NaN
_MIN_VALUE = -1e308  # below any function value, but above the minus infinity that pads arrays


# ==================================================================================================
# Reports and storage
# ==================================================================================================


class ConvergenceWarning(UserWarning):
    """A fit stopped before it reached its tolerance. The message names the cause."""


class SkewWarning(UserWarning):
    """A frontier's residuals are not skewed as noise plus inefficiency would be."""


class NotNumericError(ValueError, TypeError):
    """An entry is not a number. It is a TypeError too, because scikit-learn expects one."""


_PickleState = tuple[int, _ByName]  # the format, and the attributes


class _VersionedPickle:
    """Pickles `vars(self)` with a format number, without the attributes that `_transient` names.

    Fields that an older format lacks take their defaults.
    """

    _format = 3
    _transient: tuple[str, ...] = ()

    def __getstate__(self) -> _PickleState:
        return self._format, {k: v for k, v in vars(self).items() if k not in self._transient}

    def __setstate__(self, state: _PickleState) -> None:
        version, values = state
        if version > self._format:
            raise ValueError(f"this pickle has format {version}: open it with a newer convexfit")
        vars(self).update(values)


@dataclass(frozen=True)
class FitInfo(_VersionedPickle):
    """The certificate of a fit, in the user's units. The optimum lies in ``[lower_bound, objective]``.

    Attributes:
        lam: The penalty used.
        objective: Mean loss plus penalty of the function returned.
        lower_bound: No function of the requested shape has a smaller objective. This is the value
            of a feasible point of the dual problem, so it holds wherever the solver stopped, up to
            rounding: values that differ only in their last three or four bits, as 0.3 and 0.1 + 0.2
            do, count as equal, and rows or columns that are collinear but for those bits as collinear.
        gap: ``(objective - lower_bound) / max(objective, 1e-4 * baseline)``, where the baseline is the
            objective of the best constant function, with `side` not enforced. The second term lets a
            perfect fit converge; where it applies, `objective` may be many times the optimum.
            With the quantile loss, one extreme y could make any fit's gap small. So the baseline is
            also computed with residuals clipped to 30 standard deviations of y (without its outliers),
            but kept above 1e-6 of the first.
            If that is under half as large, it becomes the baseline, and an upper limit on the divisor.
        converged: Whether ``gap <= tol``.
        n_iter: Iterations of the final fit.
        slope_limit: Infinite. Only a fit stored by version 0.1.0 may have 1000 here, which means that
            its `lower_bound` covers just the functions with slopes up to ``1000 * sd(y) / sd(x_l)``.
        lams: The penalties tried by cross-validation, largest first; empty if none was needed.
        scores: Their validation losses.
    """

    lam: float
    objective: float
    lower_bound: float
    gap: float
    converged: bool
    n_iter: int
    slope_limit: float = inf
    lams: tuple[float, ...] = field(default=(), repr=False)
    scores: tuple[float, ...] = field(default=(), repr=False)


def _format_fit_summary(info: FitInfo | None) -> str:
    """Return the text that `info` adds to a fitted function's repr."""
    if info is None:
        return ""
    summary = f", lam={info.lam:.3g}, gap={info.gap:.1e}"
    if not info.converged:
        return f"{summary}, not converged"
    return f"{summary}, slope_limit={info.slope_limit:g}" if info.slope_limit < inf else summary


# ==================================================================================================
# Validation
# ==================================================================================================


def _normalize_labels(labels: Iterable[Hashable]) -> Names:
    """Return `labels` as a tuple in which every NaN is the same object, so that copies compare equal."""
    return tuple(nan if isinstance(label, float) and label != label else label for label in labels)


def _get_column_names(X: Any) -> _OptionalNames:
    """Return the column labels of a pandas, polars or Arrow table; None for any other X."""
    if hasattr(type(X), "collect"):
        raise ValueError(f"a {type(X).__name__} holds no data until it is evaluated: pass its .collect()")
    labels = getattr(X, "column_names" if hasattr(type(X), "column_names") else "columns", None)
    return None if labels is None else _normalize_labels(labels)


def _get_columns(X: Any) -> list[tuple[Hashable, Any]]:
    """Return (label, column) for each column of a table; an empty list for any other X."""
    names = _get_column_names(X) or ()
    if names and hasattr(X, "items"):
        return list(X.items())
    return [(label, X[k if hasattr(X, "column_names") else label]) for k, label in enumerate(names)]


def _get_feature_names(X: Any) -> _OptionalNames:
    """Return the names that a fit stores: a table's column labels, or the name of a Series."""
    if hasattr(type(X), "to_frame"):
        return (X.name,) if isinstance(X.name, str) and X.name else None
    return _get_column_names(X)


def _format_location(index: Sequence[int], names: _OptionalNames) -> str:
    """Describe the array position `index` for an error message, using the column `names` if given."""
    if len(index) != 2:
        return f" at position {', '.join(map(str, index))}" if len(index) else ""
    return f" at row {index[0]}, column {repr(names[index[1]]) if names else index[1]}"


def _convert_to_array(value: Any) -> Array:
    """Return `np.asarray(value)`. An Arrow dictionary is decoded first, or its nulls would get values."""
    if hasattr(getattr(value, "type", None), "index_type"):
        value = value.cast(value.type.value_type)
    return np.asarray(value)


def _check_real_array(value: Any, name: str, column: Names = ()) -> Array:
    """Return `value` as an array of real numbers. If it is a table's column, `column` is (label,)."""
    try:
        array = _convert_to_array(value)
    except ValueError as error:
        raise ValueError(f"{name} must be a rectangular array of numbers: {error}") from None
    column_text = f" in column {column[0]!r}" if column else ""
    date_error = NotNumericError(f"{name} holds dates or durations{column_text}: convert them to numbers")
    if column and array.ndim != 1:
        raise ValueError(f"{name} has several values per row{column_text}: give each its own column")
    if array.dtype.kind == "c":
        raise ValueError(f"Complex data not supported: {name} must be real")
    if array.dtype.kind in "mM":
        raise date_error
    if array.dtype.kind not in "biuf":
        for index, entry in np.ndenumerate(
            array if array.dtype == object else np.asarray(value, dtype=object)
        ):
            if isinstance(entry, (datetime.date, datetime.timedelta, np.datetime64, np.timedelta64)):
                raise date_error
            try:
                if isinstance(entry, (str, bytes)):
                    raise TypeError("text is not converted")
                float(entry)
            except (TypeError, ValueError) as error:
                location = _format_location((*index, 0) if column else index, column)
                raise NotNumericError(f"{name} has {entry!r}{location}, not a number ({error})") from None
    return array


def _check_float_array(value: Any, name: str, *, allow_infinite: bool = False) -> Array:
    """Return `value` as a C-contiguous float64 array. It may share memory: never write to it."""
    if hasattr(value, "toarray"):
        raise NotNumericError(f"{name} is sparse, which is not supported: pass {name}.toarray()")
    columns = _get_columns(value)
    if columns:  # Converting a table in one call would turn dates into numbers, or numbers into objects.
        array = np.column_stack([_check_real_array(column, name, (label,)) for label, column in columns])
    else:
        array = _check_real_array(value, name)
    array = np.require(array, float, ["C", "A", "W"])
    if isinstance(value, np.ma.MaskedArray):
        array = np.where(np.ma.getmaskarray(value), nan, array)
    is_valid = ~np.isnan(array) if allow_infinite else np.isfinite(array)
    if not is_valid.all():
        index = tuple(np.argwhere(~is_valid)[0])
        cause = "a missing value (NaN or masked)" if np.isnan(array[index]) else "an infinite value"
        raise ValueError(f"{name} has {cause}{_format_location(index, _get_column_names(value))}")
    return array


def _check_row_order(**arguments: Any) -> None:
    """Raise ValueError if two pandas or xarray `arguments` have the same row labels in different orders."""
    indexes = {}
    for name, value in arguments.items():
        if hasattr(value, "iloc"):
            indexes[name] = value.index
        elif hasattr(value, "indexes") and value.dims:
            indexes[name] = value.get_index(value.dims[0])
    for (first, a), (second, b) in combinations(indexes.items(), 2):
        if len(a) == len(b) and not a.equals(b) and set(a) == set(b):
            raise ValueError(
                f"{first} and {second} have the same index labels in different orders: pass "
                f"{second}.loc[{first}'s index] to match rows by label, or {second}.to_numpy() by position"
            )


def _is_kernel_vector(x: Any, length: int) -> bool:
    """Return whether kernels accept x, as a vector of this `length`, without conversion."""
    return type(x) is np.ndarray and x.shape == (length,) and x.dtype == float and x.flags.carray


def _check_positive_float(value: Any, name: str, high: float = inf, *, allow_zero: bool = False) -> float:
    """Return `value` as a float in (0, high), or in [0, high) if `allow_zero`."""
    if not isinstance(value, numbers.Real) or not (0 < float(value) < high or allow_zero and value == 0):
        interval = f"in {'[' if allow_zero else '('}0, {high:g})"
        raise ValueError(f"{name} must be a number {interval}, got {value!r}")
    return float(value)


def _check_positive_int(value: Any, name: str) -> int:
    if not isinstance(value, numbers.Real) or not float(value).is_integer() or value < 1:
        raise ValueError(f"{name} must be an integer, at least 1, got {value!r}")
    return int(float(value))


def _check_choice(value: Any, name: str, choices: Sequence[Any]) -> int:
    """Return the index of `value` in `choices`."""
    if not isinstance(value, Hashable) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")
    return choices.index(value)


def _check_bool(value: Any, name: str) -> bool:
    return bool(_check_choice(value, name, (False, True)))


def _check_features(X: Any, name: str) -> Array:
    """Return X as a float array. Categorical columns are refused, as their codes would get a slope."""
    for label, column in _get_columns(X) or [(getattr(X, "name", None) or name, X)]:
        kind = getattr(column, "dtype", getattr(column, "type", None))
        kind = type(getattr(kind, "pyarrow_dtype", kind)).__name__
        if kind.startswith(("Categorical", "Enum", "Dictionary")):  # of pandas, polars and Arrow
            raise ValueError(f"column {label!r} is categorical: one-hot encode it, as with pd.get_dummies")
    return _check_float_array(X, name)


def _check_matrix(X: Any, name: str = "X") -> Array:
    """Return X as a non-empty (n, d) array. A one-dimensional X is one feature."""
    array = _check_features(X, name)
    if array.ndim not in (1, 2):
        raise ValueError(f"{name} must have shape (n,) or (n, d), got {array.shape}")
    if array.size == 0:
        empty_axis = "feature(s)" if len(array) else "sample(s)"
        raise ValueError(f"{name} has 0 {empty_axis} (shape={array.shape}) while a minimum of 1 is required.")
    return array.reshape(len(array), -1)


def _check_per_row(array: Array, name: str, X: Array) -> Array:
    """Return `array` as a vector with one value per row of X."""
    if array.shape not in ((len(X),), (len(X), 1)):
        hint = ": is X transposed?" if array.size == X.shape[1] else ""
        raise ValueError(
            f"{name} must have one value per row of X, but X has shape {X.shape} and {name} has "
            f"shape {array.shape}{hint}"
        )
    return array.reshape(-1)


def _check_row_values(value: Any, name: str, X: Array) -> Array:
    return _check_per_row(_check_float_array(value, name), name, X)


def _check_per_feature(value: Any, name: str, d: int, names: _OptionalNames, default: float) -> Array:
    """Return d numbers from `value`: None for `default`, a number, a sequence, or a mapping by column."""
    if hasattr(value, "keys"):
        columns = names or tuple(range(d))
        for key in value.keys():  # noqa: SIM118 (a Series iterates over its values)
            if key not in columns:
                raise ValueError(f"{name} names {key!r}, but the columns of X are {list(columns)}")
            if np.ndim(value[key]):
                raise ValueError(f"{name}[{key!r}] must be one number, got {value[key]!r}")
        value = [value.get(column) for column in columns]
    if isinstance(value, (list, tuple)):
        value = [default if entry is None else entry for entry in value]
    array = _check_float_array(default if value is None else value, name, allow_infinite=True)
    if array.shape not in ((), (d,)):
        raise ValueError(f"{name} must be one value or {d}, one per feature, got {value!r}")
    return np.full(d, array)


def _check_weights(sample_weight: Any, X: Array) -> Array:
    """Return a weight for each row of X, scaled so that the largest is in [0.5, 1]."""
    if sample_weight is None:
        return np.ones(len(X))
    weight = _check_row_values(sample_weight, "sample_weight", X)
    if weight.min() < 0:
        raise ValueError(f"sample_weight is negative at position {weight.argmin()}")
    if not weight.any():
        raise ValueError("sample_weight is all zero: at least one weight must be positive")
    scaled = np.ldexp(weight, -np.frexp(weight.max())[1])  # A power of two scales without rounding.
    return np.where(scaled > 1e-16, scaled, 0)  # A smaller weight would vanish in any sum.


class _Table(NamedTuple):
    """The validated rows of a regression."""

    X: Array
    y: Array
    weight: Array
    names: _OptionalNames = None


def _check_table(X: Any, y: Any, sample_weight: Any = None) -> _Table:
    _check_row_order(X=X, y=y, sample_weight=sample_weight)
    rows = _check_matrix(X)
    return _Table(
        rows, _check_row_values(y, "y", rows), _check_weights(sample_weight, rows), _get_feature_names(X)
    )


def _reorder_columns(X: Any, names: Names, name: str) -> Any:
    """Select the fit's column `names`, in order, from a table or from one of its rows."""
    given = _get_column_names(X)
    if given is None and hasattr(X, "iloc"):  # A Series is one row of a DataFrame, or else a single feature.
        is_row = len(names) > 1 or isinstance(names[0], str) and names[0] in X
        given = _normalize_labels(X.index) if is_row else None
    if given is None or given == names:
        return X
    if len(set(names)) < len(names) or any(given.count(column) != 1 for column in names):
        raise ValueError(f"{name} has columns {list(given)}, but the fit had {list(names)}")
    return X.select(names) if hasattr(type(X), "column_names") else X[list(names)]


def _check_queries(X: Any, d: int, names: _OptionalNames, name: str = "X") -> tuple[Array, bool]:
    """Return query rows as an (m, d) array in the fit's column order, and whether X was one point."""
    array = _check_features(_reorder_columns(X, _normalize_labels(names), name) if names else X, name)
    if array.ndim == 2 and array.shape[1] == d:
        return array, False
    if array.shape == (d,) or d == 1 and array.ndim < 2:
        return array.reshape(-1, d), d > 1 or array.ndim == 0
    raise ValueError(f"{name} must have shape (m, {d}), or ({d},) for one point, got {array.shape}")


# ==================================================================================================
# Compilation: caching, threads and SIMD lanes
# ==================================================================================================


def _compile_cached(function: _F, **options: Any) -> _F:
    """Compile `function` lazily, with a disk cache that survives renaming and copying this file."""
    clone = FunctionType(function.__code__, function.__globals__, function.__name__)
    clone.__qualname__ = ".".join([__name__, function.__name__, *options])  # names the cache file
    flags: _ByName = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}
    cache = __name__ in sys.modules and os.path.isfile(function.__code__.co_filename)
    try:
        return njit(cache=cache, **flags, **options)(clone)
    except RuntimeError:  # No cache directory is writable.
        return njit(**flags, **options)(clone)


def _compile_without_refcounts(function: _F) -> _F:
    """Compile a `function` that allocates nothing. Without reference counts it compiles much faster."""
    return _compile_cached(function, _nrt=False)


def _compile_inline(function: _F) -> _F:
    """Compile a kernel's helper that allocates nothing, and inline it."""
    return _compile_cached(function, forceinline=True, _nrt=False, no_cpython_wrapper=True)


def _make_name_unique(record: _T) -> _T:
    """Give the NamedTuple class `record` a unique name, for use as a kernel's argument.

    Numba's dispatcher is slow if classes from two copies of this file share a name.
    """
    cast(type, record).__name__ += f"_{id(record)}"
    return record


def _has_pool_started() -> bool:
    try:
        numba.threading_layer()  # type: ignore[attr-defined]
    except ValueError:
        return False
    return True


# Numba's thread pool aborts if two callers share it, and kills a forked child that uses it. There is one pool
# per process, so all copies of this file share one lock. `_pool_pid` is None in a child that may have
# inherited a running pool.
_pool_lock, _pool_pid = vars(numba).setdefault(
    "_convexfit_pool",
    (threading.Lock(), None if _has_pool_started() and multiprocessing.parent_process() else os.getpid()),
)


if hasattr(os, "register_at_fork"):  # A child must not inherit the lock of a thread that is compiling.
    _compiler_lock: Any = compiler_lock.global_compiler_lock
    os.register_at_fork(
        before=_compiler_lock.acquire,
        after_in_parent=_compiler_lock.release,
        after_in_child=_compiler_lock.release,
    )


class _cached_property(cached_property[_T]):
    """`functools.cached_property` without the lock of Python 3.11, which a forked child could inherit."""

    def __get__(self: Any, instance: Any, owner: Any = None) -> _T:  # type: ignore[override]
        return self if instance is None else vars(instance).setdefault(self.attrname, self.func(instance))


class _ThreadThrottle:
    """Backs off to one thread while other processes occupy the cores.

    Threads spin at barriers, so a pool that is starved of CPU is many times slower than one thread.
    Starvation is detected when calls get little more CPU time than wall time.
    """

    SAMPLE_SECONDS = 0.04  # the wall time of calls that is measured before each decision
    MIN_CPU_PER_WALL_TIME = 1.4  # a lower ratio means starvation
    BACKOFF_PER_SAMPLE = 20  # the backoff's duration, as a multiple of the wall time measured
    MAX_BACKOFF_SECONDS = 30

    wall_seconds = cpu_seconds = resume_time = 0.0

    def run_kernel(self, kernel: Any, *args: Any) -> None:
        wall_start = perf_counter()
        cpu_start = process_time()
        signatures = kernel.signatures
        kernel(*args)
        if not signatures:  # Compilation uses one thread.
            return
        now = perf_counter()
        self.wall_seconds += now - wall_start
        self.cpu_seconds += process_time() - cpu_start
        if self.wall_seconds > self.SAMPLE_SECONDS:
            if self.cpu_seconds < self.MIN_CPU_PER_WALL_TIME * self.wall_seconds:
                self.resume_time = now + min(
                    self.BACKOFF_PER_SAMPLE * self.wall_seconds, self.MAX_BACKOFF_SECONDS
                )
            self.wall_seconds = self.cpu_seconds = 0.0


_throttle = _ThreadThrottle()


def _compile_parallel(function: _F, min_chunk_count: int = 2) -> _F:
    """Compile a parallel kernel whose first argument is the number of chunks to split its work into.

    It runs serially with fewer than `min_chunk_count` chunks, with one thread, or if the pool is busy or
    starved. The number of chunks depends only on the problem's size, so results never depend on the number of
    threads.
    """
    parallel = _compile_cached(function, parallel=True)
    serial = _compile_without_refcounts(function)

    def call(chunk_count: int, *args: Any) -> None:
        if (
            chunk_count < min_chunk_count
            or os.getpid() != _pool_pid
            or not _pool_lock.acquire(blocking=False)
        ):
            serial(chunk_count, *args)
            return
        try:
            if numba.get_num_threads() == 1 or perf_counter() < _throttle.resume_time:
                serial(chunk_count, *args)
            else:
                _throttle.run_kernel(parallel, chunk_count, *args)
        finally:
            _pool_lock.release()

    return cast(_F, call)


# For kernels whose parallel version amortises its compilation only in long fits.
_compile_parallel_if_large = partial(_compile_parallel, min_chunk_count=8)


def _allocate_scratch(chunk_count: int, *shape: int) -> Array:
    """Return zeroed rows of lanes for each chunk. Two padding rows prevent false sharing."""
    return np.zeros((chunk_count, *shape[:-1], shape[-1] + 2, _LANES))


def _run_jobs_in_threads(jobs: Sequence[Callable[[], _T]]) -> list[_T]:
    """Return the results of `jobs`, run on as many threads as Numba may use.

    It holds the pool's lock, so the jobs' kernels run serially. The caller is one of the threads, so an
    exception from a signal handler reaches it at once. It then cancels the queue, and joins no thread.
    """
    results: list[Future[_T]] = [Future() for _ in jobs]
    pending = list(zip(jobs, results, strict=True))
    queue = iter(pending)

    def run_queued_jobs() -> None:
        for job, result in queue:
            try:
                result.set_result(job())
            except Exception as error:
                result.set_exception(error)

    # `get_num_threads` would start Numba's pool, and only a started pool can have a user's limit.
    thread_limit = numba.get_num_threads() if _has_pool_started() else vars(numba.config)["NUMBA_NUM_THREADS"]
    if len(jobs) == 1 or not _pool_lock.acquire(blocking=False):
        return [job() for job in jobs]
    try:
        with suppress(RuntimeError):  # The process may be unable to start threads, as at shutdown.
            for _ in range(min(thread_limit, len(jobs)) - 1):
                threading.Thread(target=run_queued_jobs, daemon=True).start()
        for job, result in queue:
            result.set_result(job())
        return [result.result() for result in results]
    finally:
        pending.clear()
        _pool_lock.release()


# the amounts of work at which the number of chunks doubles
_CHUNK_DOUBLING_NS = 1.5e6, 1e7, 4e7, 1e8, 2e8, 4e8
_INTERRUPT_INTERVAL_NS = 3e8  # Kernels return to Python, which handles signals, about this often.


def _choose_chunk_count(work_ns: float) -> int:
    """Return the number of chunks for about `work_ns` nanoseconds. Waking threads for less is a loss."""
    return 1 << bisect(_CHUNK_DOUBLING_NS, work_ns)


@_compile_inline
def _get_chunk_range(count: int, chunk: int, chunk_count: int) -> range:
    """Return the indices, out of `count`, that belong to `chunk`."""
    return range(count * chunk // chunk_count, count * (chunk + 1) // chunk_count)


def _allocate_aligned(*shape: int) -> Array:
    """Return an uninitialised float array that starts on a cache line."""
    buffer = np.empty(math.prod(shape) + 7)
    return np.ndarray(shape, float, buffer, -buffer.ctypes.data % 64)


# LLVM does not vectorise this solver's short, ragged loops, so kernels use an explicit SIMD type, "lanes": a
# vector of _LANES floats, with the usual arithmetic operators. `_load(a, r)` reads row r of `a.reshape(-1,
# _LANES)`.
_LANES = 8
_Lanes = Any
_INT32 = ir.IntType(32)
_VECTOR = ir.VectorType(ir.DoubleType(), _LANES)


class _LanesType(types.Type):
    """The Numba type of a vector of `_LANES` floats."""


_lanes_type = _LanesType("lanes")
extending.register_model(_LanesType)(partial(extending.models.PrimitiveModel, be_type=_VECTOR))


def _emit_broadcast(builder: Any, x: Any) -> Any:
    """Emit code that copies a float x to every lane. Any other x is returned as it is."""
    if x.type != _VECTOR.element:
        return x
    first = builder.insert_element(_VECTOR(None), x, _INT32(0))
    return builder.shuffle_vector(first, first, ir.VectorType(_INT32, _LANES)(None))


def _define_intrinsic(result: Any, emit: Callable[..., Any], *operators: Any) -> Any:
    """Define a function for kernels, or overload `operators`, as the LLVM IR `emit(builder, *args)`.

    `result` is its Numba type. Float arguments arrive broadcast to lanes, and arrays as data pointers.
    """

    def function(*args: Any) -> None:
        """A placeholder that Numba replaces in compiled code."""
        raise RuntimeError("convexfit's kernels only run compiled: unset NUMBA_DISABLE_JIT")

    def typer(*args: Any) -> Any:
        return result if not operators or _lanes_type in args else None

    def lower(context: Any, builder: Any, call: Any, values: Any) -> Any:
        args = [
            context.make_array(kind)(context, builder, x).data
            if isinstance(kind, types.Array)
            else _emit_broadcast(builder, x)
            for kind, x in zip(call.args, values, strict=True)
        ]
        value = emit(builder, *args)
        return context.get_dummy_value() if result == types.void else value

    parameters = list(signature(emit).parameters.values())[1:]
    vars(typer)["pysig"] = Signature(parameters)
    operand_types = [(_LanesType, _LanesType), (_LanesType, types.Float), (types.Float, _LanesType)]
    for key in operators or [function]:
        extending.type_callable(key)(lambda _: typer)
        for kinds in operand_types if operators else [[types.Any] * len(parameters)]:
            extending.lower_builtin(key, *kinds)(lower)  # type: ignore[no-untyped-call]
    return function


def _get_pointee_keywords(**kind: Any) -> _ByName:
    """Return the keywords that give an opaque pointer's element type. Numba 0.60's llvmlite has none."""
    return {} if numba.__version__.startswith("0.60.") else kind


def _emit_element_pointer(builder: Any, data: Any, kind: Any, position: Any) -> Any:
    """Emit a pointer to `data[position]`, where `data` is read as an array of `kind`.

    `PointerType(kind)` is typed or opaque, as llvmlite's version has it. `kind.as_pointer()` is deprecated.
    """
    return builder.gep(
        builder.bitcast(data, ir.PointerType(kind)), [position], **_get_pointee_keywords(source_etype=kind)
    )


def _emit_load(builder: Any, data: Any, kind: Any, position: Any) -> Any:
    return builder.load(
        _emit_element_pointer(builder, data, kind, position), align=4, **_get_pointee_keywords(typ=kind)
    )


def _emit_maximum(builder: Any, x: Any, y: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", x, y), x, y)


def _emit_reduction(builder: Any, x: Any, combine: Callable[[Any, Any], Any]) -> Any:
    """Emit a tree reduction of x's lanes to one float."""
    for stride in (4, 2, 1):
        shuffle_mask = ir.VectorType(_INT32, _LANES)([k ^ stride for k in range(_LANES)])
        x = combine(x, builder.shuffle_vector(x, x, shuffle_mask))
    return builder.extract_element(x, _INT32(0))


def _emit_bitcast(builder: Any, x: Any) -> Any:
    return builder.bitcast(x, ir.VectorType(ir.IntType(64), _LANES))


def _emit_sign_test(builder: Any, x: Any) -> Any:
    bits = _emit_bitcast(builder, x)
    mask = builder.bitcast(builder.icmp_signed("<", bits, bits.type(None)), ir.IntType(_LANES))
    return builder.icmp_unsigned("!=", mask, mask.type(0))


def _emit_sqrt(builder: Any, x: Any) -> Any:
    kind = ir.FunctionType(_VECTOR, [_VECTOR])

    return builder.call(builder.module.declare_intrinsic(f"llvm.sqrt.v{_LANES}f64", fnty=kind), [x])


def _emit_gather_indices(builder: Any, index: Any, r: Any, width: Any, column: Any) -> Iterator[Any]:
    """Emit `i * width + column` for each i in row r of `index`, which holds 32-bit integers."""
    for k in range(_LANES):
        i = _emit_load(builder, index, _INT32, builder.add(builder.mul(r, r.type(_LANES)), r.type(k)))
        yield builder.add(builder.mul(builder.sext(i, r.type), width), column)


def _emit_gather(builder: Any, data: Any, index: Any, r: Any, width: Any, column: Any) -> Any:
    x = _VECTOR(None)
    for k, flat_index in enumerate(_emit_gather_indices(builder, index, r, width, column)):
        x = builder.insert_element(x, _emit_load(builder, data, _VECTOR.element, flat_index), r.type(k))
    return x


def _emit_scatter_add(builder: Any, data: Any, index: Any, r: Any, width: Any, column: Any, x: Any) -> None:
    for k, flat_index in enumerate(_emit_gather_indices(builder, index, r, width, column)):
        total = builder.fadd(
            _emit_load(builder, data, _VECTOR.element, flat_index), builder.extract_element(x, r.type(k))
        )
        builder.store(total, _emit_element_pointer(builder, data, _VECTOR.element, flat_index))


_FMA_FLAGS = ("contract",)
_define_intrinsic(_lanes_type, lambda b, x, y: b.fadd(x, y, flags=_FMA_FLAGS), operator.add, operator.iadd)
_define_intrinsic(_lanes_type, lambda b, x, y: b.fsub(x, y, flags=_FMA_FLAGS), operator.sub, operator.isub)
_define_intrinsic(_lanes_type, lambda b, x, y: b.fmul(x, y, flags=_FMA_FLAGS), operator.mul)
_define_intrinsic(_lanes_type, lambda b, x, y: b.fdiv(x, y), operator.truediv)
_define_intrinsic(
    _lanes_type,
    lambda b, x, y: b.bitcast(b.or_(_emit_bitcast(b, x), _emit_bitcast(b, y)), _VECTOR),
    operator.or_,
)
# of x | y: whether x or y has a negative lane
_any_negative = _define_intrinsic(types.boolean, _emit_sign_test)
_max = _define_intrinsic(_lanes_type, _emit_maximum)
_min = _define_intrinsic(_lanes_type, lambda b, x, y: b.select(b.fcmp_ordered("<", x, y), x, y))
_select_greater = _define_intrinsic(
    _lanes_type, lambda b, x, y, u, v: b.select(b.fcmp_ordered(">", x, y), u, v)
)
_sqrt = _define_intrinsic(_lanes_type, _emit_sqrt)
_broadcast = _define_intrinsic(_lanes_type, lambda b, x: x)  # the float x in all lanes
_reduce_sum = _define_intrinsic(types.float64, lambda b, x: _emit_reduction(b, x, b.fadd))
_reduce_max = _define_intrinsic(types.float64, lambda b, x: _emit_reduction(b, x, partial(_emit_maximum, b)))
_load = _define_intrinsic(_lanes_type, lambda b, a, r: _emit_load(b, a, _VECTOR, r))
_store = _define_intrinsic(
    types.void, lambda b, a, r, x: b.store(x, _emit_element_pointer(b, a, _VECTOR, r), align=8)
)
# (a, index, r, width, column): a.reshape(-1, width)[index[r], column]
_gather = _define_intrinsic(_lanes_type, _emit_gather)
_scatter_add = _define_intrinsic(types.void, _emit_scatter_add)  # adds its sixth argument to those elements


# ==================================================================================================
# Primitives: products, max-affine evaluation, divergences and the l-infinity prox
# ==================================================================================================


@_compile_inline
def _compute_dot(u: Array, v: Array) -> float:
    """Return the inner product of v and the first len(v) entries of u."""
    total = 0.0
    for s in range(len(v)):
        total += u[s] * v[s]
    return total


_compute_row_dots = partial(np.einsum, "ij,ij->i")  # the inner products of two matrices' corresponding rows


def _compute_squared_norms(X: Array) -> Array:
    """Return the squared Euclidean norm of each row of X."""
    return _compute_row_dots(X, X)


def _compute_gram(A: Array) -> Array:
    """Return A·Aᵀ. Only large products use BLAS, whose threads go on spinning against Numba's."""
    return A @ A.T if A.size * len(A) > 2e7 else np.einsum("ik,jk->ij", A, A)


def _multiply_vector(A: Array, x: Array) -> Array:
    """Return A·x, without BLAS for the same reason."""
    return np.einsum("ik,k->i", A, x)


def _invert_gram(gram: Array) -> Array:
    """Return a pseudo-inverse of `gram`, equilibrated so that its rank ignores the rows' norms."""
    norm = np.sqrt(gram.diagonal() + _ZERO_ATOL)  # A row of rounding error is not scaled up.
    scale = np.outer(norm, norm)
    return linalg.pinv(gram / scale, _ROUNDING_RTOL, hermitian=True) / scale


def _make_least_squares_solver(A: Array) -> _ArrayFunction:
    """Return a function from y to a small x that minimises |x·A - y|, by the smaller normal equations."""
    if len(A) > A.shape[1]:
        inverse = _invert_gram(_compute_gram(A.T))
        return lambda y: _multiply_vector(A, _multiply_vector(inverse, y))
    inverse = _invert_gram(_compute_gram(A))
    return lambda y: _multiply_vector(inverse, _multiply_vector(A, y))


def _find_distinct_rows(rows: Array) -> _ArrayPair:
    """Return the first index of each distinct row, in sorted order, and each row's index in that order."""
    order = rows[:, 0].argsort(kind="stable")
    if not np.diff(rows[order, 0]).all():
        order = np.lexsort(rows.T[::-1])
    ordered = rows[order]
    is_first = np.append(True, (ordered[1:] != ordered[:-1]).any(axis=1))
    group = np.empty_like(order)
    group[order] = is_first.cumsum() - 1
    return order[is_first], group


def _pad_to_lanes(n: int) -> int:
    """Return n rounded up to a multiple of _LANES."""
    return -(-n // _LANES) * _LANES


def _pack_pieces(slopes: Array, intercepts: Array) -> Array:
    """Return affine pieces as blocks for scans: shape (blocks, d + 1, _LANES), with intercepts last."""
    n, d = slopes.shape
    rows = np.zeros((_pad_to_lanes(n), d + 1))
    rows[:n, :d], rows[:n, d], rows[n:, d] = slopes, intercepts, -inf
    pieces = _allocate_aligned(len(rows) // _LANES, d + 1, _LANES)
    pieces[:] = rows.reshape(-1, _LANES, d + 1).swapaxes(1, 2)
    return pieces


@_compile_inline
def _scan_query_tile(
    pieces: Array, x: Array, block: int, block_count: int, maxima: Array, top_only: bool
) -> None:
    """Update `maxima` with `block_count` blocks of `pieces` from `block`, at the six columns of x.

    Six accumulators fit in the registers. For query q, row q of `maxima` is the threshold that a piece must
    exceed, row q + 6 each lane's maximum, and row q + 12 the block that attained it. If `top_only`, the
    threshold is the maximum over all lanes.
    """
    d = len(x)
    for _ in range(block_count):
        h0 = h1 = h2 = h3 = h4 = h5 = _load(pieces, block * (d + 1) + d)
        for k in range(d):
            a = _load(pieces, block * (d + 1) + k)
            h0 += a * x[k, 0]
            h1 += a * x[k, 1]
            h2 += a * x[k, 2]
            h3 += a * x[k, 3]
            h4 += a * x[k, 4]
            h5 += a * x[k, 5]
        signs = (_load(maxima, 0) - h0) | (_load(maxima, 1) - h1) | (_load(maxima, 2) - h2)
        if _any_negative(signs | (_load(maxima, 3) - h3) | (_load(maxima, 4) - h4) | (_load(maxima, 5) - h5)):
            for q, height in enumerate((h0, h1, h2, h3, h4, h5)):
                lane_maximum = _load(maxima, q + 6)
                _store(
                    maxima, q + 12, _select_greater(height, lane_maximum, float(block), _load(maxima, q + 12))
                )
                lane_maximum = _max(height, lane_maximum)
                _store(maxima, q + 6, lane_maximum)
                _store(maxima, q, _broadcast(_reduce_max(lane_maximum)) if top_only else lane_maximum)
        block = block + 1 if block + 1 < len(pieces) else 0


@_compile_inline
def _bound_box_group(boxes: Array, group: int, x: Array, maxima: Array) -> _Lanes:
    """Bound how far each box of `group` can exceed the thresholds in `maxima`, at any column of x."""
    d = len(x)
    row = group * (3 * d + 1)  # A box is (center, tilt, half_width, offset): see `_build_bounding_boxes`.
    bound = _broadcast(-inf)
    for q in range(6):
        height = _load(boxes, row + 3 * d) + _reduce_max(0.0 - _load(maxima, q))
        for k in range(d):
            shifted = _load(boxes, row + d + k) + x[k, q]
            height += _load(boxes, row + k) * x[k, q] + _max(shifted, 0.0 - shifted) * _load(
                boxes, row + 2 * d + k
            )
        bound = _max(height, bound)
    return bound


@_compile_inline
def _rank_lane_maxima(maxima: Array, q: int, top_pieces: Array) -> float:
    """Write the pieces with query q's lane maxima to `top_pieces`, highest first. Return the maximum."""
    overall_maximum = _reduce_max(_load(maxima, q + 6))
    for rank in range(len(top_pieces)):
        maximum, lane = _reduce_max(_load(maxima, q + 6)), 0
        for other in range(_LANES):
            lane = other if maxima[q + 6, other] == maximum else lane
        top_pieces[rank] = max(int(maxima[q + 12, lane]) * _LANES + lane, -1)
        maxima[q + 6, lane] = -inf
    return overall_maximum


@_compile_parallel
def _scan_max_affine(
    chunk_count: int,
    pieces: Array,
    boxes: Array,
    Q: Array,
    block_count: int,
    seed: int,
    value: Array,
    top_pieces: Array,
    scratch: Array,
) -> None:
    """Raise `value[q]` to the maximum of `pieces` at the query `Q[q]`, in tiles of six queries.

    `top_pieces[q]` gets the highest pieces, at most one per lane, in descending order; -1 where no more
    exceed the initial `value[q]`. Without `boxes`, a query visits `block_count` blocks from a position that
    `seed` randomises. With them it is a branch-and-bound search: it visits each box of `block_count` blocks
    that could hold a higher piece, starting near the previous query's maximum.
    """
    m, d = Q.shape
    box_count = len(boxes) * _LANES
    for chunk in prange(chunk_count):
        maxima, box_bounds, x = scratch[chunk, :18], scratch[chunk, 18], scratch[chunk, 19 : 19 + d]
        first_box = 0
        for tile in _get_chunk_range(-(-m // 6), chunk, chunk_count):
            first = 6 * tile
            for q in range(6):
                row = min(first + q, m - 1)
                _store(maxima, q, value[row])
                _store(maxima, q + 6, value[row])
                _store(maxima, q + 12, -1.0)
                for k in range(d):
                    x[k, q] = Q[row, k]
            for visit in range(max(box_count, 1)):
                block, count = seed * (tile + 1) % len(pieces), block_count
                if box_count:
                    box = first_box + visit
                    if box >= box_count:
                        box -= box_count
                    block = box * block_count
                    count = min(block_count, len(pieces) - block)
                    if box % _LANES == 0:
                        _store(box_bounds, 0, _bound_box_group(boxes, box // _LANES, x, maxima))
                if box_count == 0 or box_bounds[visit % _LANES] > 0:
                    _scan_query_tile(pieces, x, block, count, maxima, top_pieces.shape[1] == 1)
            for q in range(min(6, m - first)):
                value[first + q] = max(value[first + q], _rank_lane_maxima(maxima, q, top_pieces[first + q]))
            if top_pieces[first, 0] >= 0:
                first_box = top_pieces[first, 0] // (block_count * _LANES * _LANES) * _LANES


def _should_use_boxes(n: int, d: int) -> bool:
    """Return whether bounding boxes let scans skip most of n points in d features."""
    return n >= 4096 and d <= 7


def _get_fixed_permutation(n: int) -> Array:
    """Return a pseudo-random permutation of range(n) that is the same in every call."""
    return np.random.default_rng(0).permutation(n)


def _compute_scan_order(X: Array) -> Array:
    """Return the order of X's rows in which scans are fastest: k-d tree order with boxes, else random."""
    n = len(X)
    order = _get_fixed_permutation(n)
    size = 1 << (n - 1).bit_length()
    # Split each run of `size` rows at the median of its widest column.
    while size > 32 and _should_use_boxes(*X.shape):
        rows, starts = X[order], np.arange(0, n, size)
        widths = np.maximum.reduceat(rows, starts) - np.minimum.reduceat(rows, starts)
        key = np.full(n + -n % size, inf)
        key[:n] = rows[np.arange(n), widths.argmax(axis=1).repeat(size)[:n]]
        halved = key.reshape(-1, size).argpartition(size // 2) + starts[:, None]
        order = order[halved[halved < n]]
        size //= 2
    return order


def _build_bounding_boxes(pieces: Array, block_count: int) -> Array:
    """Return a packed upper bound for each run of `block_count` blocks of `pieces`.

    Let the run's slopes a lie within `half_width` of `center`, and its intercepts below `offset + tilt·(a -
    center)`. Then at x none of its pieces exceeds `offset + center·x + |x + tilt|·half_width`. That holds for
    any tilt, and the least-squares one makes it tight.
    """
    d = pieces.shape[1] - 1
    columns = pieces.swapaxes(0, 1).reshape(d + 1, -1)
    columns = columns[:, columns[d] > -inf]
    columns = np.pad(columns, [(0, 0), (0, -columns.shape[1] % (block_count * _LANES))], "edge")
    runs = columns.reshape(d + 1, -1, block_count * _LANES)
    slopes, intercepts = runs[:d], runs[d]
    low = slopes.min(axis=2)
    high = slopes.max(axis=2)
    center = (high + low) / 2
    half_width = (high - low) / 2 + 10 * _TIE_RTOL * (abs(high) + abs(low)) + 1 / _HUGE
    scaled_slopes = (slopes - slopes.mean(axis=2, keepdims=True)) / half_width[..., None]
    gram = np.einsum("kbi,lbi->bkl", scaled_slopes, scaled_slopes) + 1e-3 * np.eye(d)
    moment = np.einsum("kbi,bi->bk", scaled_slopes, intercepts - intercepts[:, :1])
    tilt = linalg.solve(gram, moment[..., None])[..., 0].T / half_width
    offset = (intercepts - np.einsum("kbi,kb->bi", slopes - center[..., None], tilt)).max(axis=1)
    return _pack_pieces(
        np.concatenate([center, tilt, half_width]).T, offset + 10 * _TIE_RTOL * abs(intercepts).max(axis=1)
    )


def _evaluate_max_affine(
    pieces: Array,
    Q: Array,
    lower_bound: Any = _MIN_VALUE,
    top_count: int = 1,
    window_blocks: int = 0,
    seed: int = 0,
) -> _ArrayPair:
    """Return the maximum of packed `pieces` at each row of Q, and the `top_count` highest pieces.

    Pieces at or below `lower_bound` are ignored. A nonzero `window_blocks` limits each query to so many
    blocks, chosen by `seed`. It is fastest when pieces and queries are in scan order. See `_scan_max_affine`.
    """
    m, d = Q.shape
    value = np.full(m, lower_bound)
    top_pieces = np.empty((m, top_count), np.int32)
    boxes = pieces[:0]
    window = min(window_blocks or len(pieces), len(pieces))
    query_ns = window * (d + 3) * 0.4 + 30 * top_count
    if not window_blocks and _should_use_boxes(min(m, 4 * _LANES * len(pieces)), d):
        window = 1 << max(len(pieces).bit_length() // 2 - 2, 3)  # Box size grows as sqrt(n).
        boxes = _build_bounding_boxes(pieces, window)
    chunk_count = _choose_chunk_count(query_ns * m)
    scratch = _allocate_scratch(chunk_count, 19 + d)
    batch_size = int(_INTERRUPT_INTERVAL_NS / query_ns) + 1
    for first in range(0, m, batch_size):
        rows = slice(first, first + batch_size)
        _scan_max_affine(
            chunk_count, pieces, boxes, Q[rows], window, seed, value[rows], top_pieces[rows], scratch
        )
    return value, top_pieces


@_compile_without_refcounts
def _run_monotone_chain(x: Array, y: Array, tolerance: float, vertices: Array) -> int:
    """Write the lower hull of points sorted by x to `vertices`, and return their number (Andrew, 1979)."""
    count = 0
    for k in range(len(x)):
        if count and x[k] == x[vertices[count - 1]]:
            if y[k] >= y[vertices[count - 1]]:
                continue
            count -= 1
        while count > 1:
            a, b = vertices[count - 2], vertices[count - 1]
            if (y[b] + tolerance - y[a]) * (x[k] - x[b]) < (y[k] - y[b] - tolerance) * (x[b] - x[a]):
                break
            count -= 1
        vertices[count] = k
        count += 1
    return count


def _find_lower_hull(x: Array, y: Array, tolerance: float = 0.0) -> Array:
    """Return the lower convex hull's vertices, by x: each is over `tolerance` below its neighbours' chord."""
    order = x.argsort(kind="stable")
    vertices = np.empty_like(order)
    return order[vertices[: _run_monotone_chain(x[order], y[order], tolerance, vertices)]]


@dataclass
class _MaxAffine:
    """Evaluates the maximum of affine pieces: by a scan or, in one feature, by binary search."""

    slopes: Array
    intercepts: Array

    @_cached_property
    def packed(self) -> Array:
        return _pack_pieces(self.slopes, self.intercepts)

    @_cached_property
    def upper_envelope(self) -> _ArrayPair:
        """In one feature: the pieces that are maximal somewhere, by slope, and the kinks between them."""
        pieces = _find_lower_hull(self.slopes[:, 0], -self.intercepts)
        a, b = self.slopes[pieces, 0], self.intercepts[pieces]
        return pieces, (b[:-1] - b[1:]) / (a[1:] - a[:-1])

    def __call__(self, X: Array, is_ordered: bool = False) -> _ArrayPair:
        """Return the values at rows X, and each row's active piece. `is_ordered` skips reordering X."""
        if X.shape[1] == 1:
            pieces, kinks = self.upper_envelope
            active_piece = pieces[kinks.searchsorted(X[:, 0])]
            return self.slopes[active_piece, 0] * X[:, 0] + self.intercepts[active_piece], active_piece
        order: Any = slice(None)
        inverse_order = order
        if not is_ordered and _should_use_boxes(min(len(X), len(self.slopes)), X.shape[1]):
            order = _compute_scan_order(X)
            inverse_order = order.argsort()
        values, top_pieces = _evaluate_max_affine(self.packed, X[order])
        return values[inverse_order], top_pieces[inverse_order, 0]


@_compile_cached
def _evaluate_at_point(pieces: Array, x: Array, softness: float, sign: float, gradient: Array) -> float:
    """Return `sign` times the log-sum-exp of packed `pieces` at the point x: their maximum at `softness` 0.

    A zeroed `gradient` gets its gradient, unless it is empty. The result is not finite if x is not.
    """
    d = len(x)
    heights = np.empty(len(pieces) * _LANES)
    best = _broadcast(-inf)
    for block in range(len(pieces)):
        height = _load(pieces, block * (d + 1) + d)
        for k in range(d):
            height += _load(pieces, block * (d + 1) + k) * x[k]
        _store(heights, block, height)
        best = _max(height, best)
    maximum = _reduce_max(best) + 0.0 * _compute_dot(x, x)
    if not (softness or len(gradient)):
        return sign * maximum
    total = 0.0
    for piece in range(len(heights)):
        if heights[piece] >= maximum - 40 * softness and (softness or not total):  # Others are negligible.
            weight = math.exp((heights[piece] - maximum) / softness) if softness else 1.0
            total += weight
            for k in range(len(gradient)):  # A running mean stays within the slopes' range.
                gradient[k] += (sign * pieces[piece // _LANES, k, piece % _LANES] - gradient[k]) * (
                    weight / total
                )
    return sign * (maximum + softness * np.log(total))


@_compile_cached
def _compute_divergences(X: Array, values: Array, G: Array, p: Array, q: Array) -> Array:
    """Return the divergence of each `X[p[e]]` from `X[q[e]]`, given the generator's `values` and slopes G."""
    out = np.empty(len(p))
    for e, i in enumerate(q):
        linear_term = 0.0
        for k in range(X.shape[1]):
            linear_term += G[i, k] * (X[p[e], k] - X[i, k])
        out[e] = max(values[p[e]] - values[i] - linear_term, 0.0)
    return out


@_compile_inline
def _compute_threshold_terms(v: _Lanes, s: _Lanes, signs: Any, L: float) -> tuple[_Lanes, _Lanes]:
    """Return (intercept, slope): near L, `_find_prox_threshold`'s terms are intercept - L * slope."""
    magnitude = _max(v * signs[0], v * -signs[1])
    clipped = _select_greater(magnitude, s * L, s, 0.0)
    return clipped * magnitude, clipped * s


@_compile_inline
def _find_prox_threshold(V: Array, scale: Array, signs: Any, kappa: float, L: float) -> float:
    """Return the L >= 0 at which sum(scale * max(magnitude - scale * L, 0)) is kappa.

    The magnitude is |V|, or 0 for a sign whose flag in `signs`, (positive, negative), is 0 and not 1. It
    runs Newton's method from L. The sum is convex and piecewise linear in L, so after the first step L
    increases until it is exact.
    """
    if kappa == 0:
        return _HUGE
    is_first_step = True
    while True:
        intercept = slope = _broadcast(0.0)
        for r in range(V.size // _LANES):
            row_intercept, row_slope = _compute_threshold_terms(_load(V, r), _load(scale, r), signs, L)
            intercept += row_intercept
            slope += row_slope
        next_L = max((_reduce_sum(intercept) - kappa) / _reduce_sum(slope), 0.0)
        if next_L == L or not (is_first_step or next_L > L):
            return L
        L, is_first_step = next_L, False


@_compile_parallel
def _find_prox_thresholds(chunk_count: int, V: Array, ones: Array, weight: Array, L: Array) -> None:
    """Set `L[k]` to the threshold at which the prox of `weight[k] * max |.|` clips the row `V[k]`."""
    for k in prange(len(V)):
        L[k] = _find_prox_threshold(V[k], ones, (1.0, 1.0), weight[k], L[k])


def prox_linf(V: ArrayLike, weight: ArrayLike) -> Array:
    """The P that minimises ``||P - V||² / 2 + weight * sum over columns of max |P[:, l]|``.

    `weight` is one number or one per column. A flat V is one column.

    >>> prox_linf([3.0, -1.0, 2.0], 2.0)
    array([ 1.5, -1. ,  1.5])
    """
    matrix = _check_matrix(V, "V")
    n, d = matrix.shape
    weights = _check_per_feature(weight, "weight", d, _get_feature_names(V), nan)
    if weights.min() < 0:
        raise ValueError(f"weight must not be negative, got {weight!r}")
    columns = np.zeros((d, _pad_to_lanes(n)))
    columns[:, :n] = matrix.T
    threshold = np.zeros(d)
    _find_prox_thresholds(_choose_chunk_count(n * d), columns, np.ones(_pad_to_lanes(n)), weights, threshold)
    threshold[weights == 0] = inf
    return matrix.clip(-threshold, threshold).reshape(np.shape(V))


def dual_norm(z: ArrayLike, norm: float = 2) -> Any:
    """The largest ``w @ z`` over ``||w|| <= 1`` in the given p-norm, along the last axis of z.

    >>> float(dual_norm([3, -4], 1)), float(dual_norm([3, -4], np.inf))
    (4.0, 7.0)
    """
    if not isinstance(norm, numbers.Real) or not float(norm) >= 1:
        raise ValueError(f"norm must be a number from 1 to inf, got {norm!r}")
    magnitude = abs(np.atleast_1d(_check_float_array(z, "z")))
    largest = magnitude.max(axis=-1, initial=sys.float_info.min, keepdims=True)  # keeps the powers in range
    order = inf if norm == 1 else 1 / (1 - 1 / norm)
    return largest[..., 0] * linalg.norm(magnitude / largest, order, axis=-1)


# ==================================================================================================
# Problems: a loss, a shape, and the points that they apply to
#
# A function has one convex "part", or two in DC regression, where it is their difference. A part is a maximum
# of affine pieces. A concave fit is the convex fit of -y. Every certified model solves
#
#     minimise    loss(f + Z·delta) + sum over parts and features l of kappa_l L_l
#
# where f holds the function's values at the points X, L_l is the largest absolute slope of a part in feature
# l, kappa is lam times the shape's `penalty_factor`, and Z holds the columns that enter linearly.
# ==================================================================================================


class _Part(NamedTuple):
    """A maximum of affine pieces, with its value and its active (maximal) piece at each point."""

    slopes: Array
    intercepts: Array
    values: Array
    active_piece: Array


_Parts = list[_Part]  # a function: one part, or the two of a difference


def _evaluate_part(slopes: Array, intercepts: Array, X: Array) -> _Part:
    """Evaluate the maximum of these pieces at the points X, which is fastest if they are in scan order."""
    return _Part(slopes, intercepts, *_MaxAffine(slopes, intercepts)(X, is_ordered=True))


def _subtract_parts(values: Sequence[Array] | Array) -> Array:
    """Return the first part's `values`, minus the second part's if there is one."""
    return values[0] - values[1] if len(values) == 2 else values[0]


@dataclass
class _Shape:
    """The constraints on a function's slopes and intercepts, and the penalty on its slopes."""

    penalty_factor: Array  # by feature: kappa at lam = 1
    max_slope: Array  # by feature: the upper bound on L
    # (parts, d, 2): 1 where slopes may be positive, and where they may be negative; else 0
    allowed_signs: Array
    homogeneous: bool = False  # whether all intercepts are 0

    @property
    def part_count(self) -> int:
        return len(self.allowed_signs)

    def clip_slopes(self, slopes: Array, part: int) -> Array:
        """Project `slopes` on the bounds of this `part`."""
        max_increase, max_decrease = np.where(self.allowed_signs[part].T, self.max_slope, 0)
        return slopes.clip(-max_decrease, max_increase)

    @property
    def is_unconstrained(self) -> bool:
        return bool(self.allowed_signs.all() and self.max_slope.min() == inf)

    @property
    def slope_bounds(self) -> Array:
        """The first part's lower and upper bounds on each slope: shape (2, d)."""
        return self.clip_slopes(np.array([[-inf], [inf]]), 0)

    def select_features(self, columns: Array) -> _Shape:
        return _Shape(
            self.penalty_factor[columns],
            self.max_slope[columns],
            self.allowed_signs.take(columns, axis=1),
            self.homogeneous,
        )

    def compute_kappa(self, lam: float) -> Array:
        return np.minimum(min(lam, 1 / _TINY) * self.penalty_factor, _HUGE)


class _Multipliers(NamedTuple):
    """A multiplier mu for each listed constraint, "the plane of node i is at most the value at node j".

    A node is one point in one part: with n points, point i of part p is node p * n + i. `plane` holds each
    constraint's i, and `point` its j.
    """

    plane: Array
    point: Array
    mu: Array


class _DualTerm(NamedTuple):
    """The loss's term in the dual objective, when all the multipliers are scaled by s."""

    value: Callable[[float], float]  # valid for s from 0 to `max_scale`
    max_scale: float  # beyond this s, the value decreases or is minus infinity


class _GapNormalizer(NamedTuple):
    """The denominator of the relative gap. See `FitInfo.gap`."""

    baseline: float  # the best constant function's objective
    upper_limit: float = inf

    def get_denominator(self, objective: float) -> float:
        """Return `objective`, clipped to a range in which a perfect fit can converge."""
        return max(min(objective, self.upper_limit), 1e-4 * (self.baseline or 1.0))

    def compute_gap(self, objective: float, lower: float) -> float:
        return max(objective - lower, 0) / self.get_denominator(objective) if objective < inf else inf


@dataclass
class _Loss:
    """The interface of a loss, for the certificate and the solvers."""

    floor: float  # a constant term that no function can avoid, from rows with equal x and different y

    is_piecewise_linear = True
    is_pairwise = False  # whether it is a sum over pairs of points, and not over points

    @property
    def side(self) -> int:
        """1 if the fit must stay above y, -1 if it must stay below, else 0."""
        return 0

    @abstractmethod
    def evaluate(self, fitted: Array, first_part: _Part) -> float:
        """Return the loss of a function with the values `fitted` at the points, and this `first_part`."""

    @abstractmethod
    def compute_dual_term(self, c: Array, multipliers: _Multipliers) -> _DualTerm:
        """Minimise the loss plus the multipliers' terms: the first bracket in "The certificate"."""

    def compute_dual_variable(self, fitted: Array) -> Array:
        """Return c, minus the loss's derivative at `fitted`. The best-fitted points make its sum 0."""
        return np.zeros(len(fitted))

    def get_multiplier_floor(self, multipliers: _Multipliers) -> Array:
        """Return the value, at most 0, below which each multiplier makes that minimum minus infinity."""
        return np.zeros(len(multipliers.mu))

    def find_best_shift(self, fitted: Array) -> float:
        """Return the constant whose addition to `fitted` minimises the loss."""
        return 0.0

    def make_normalizer(self, constant: _Part) -> _GapNormalizer:
        """Return the gap's normalizer, given the best `constant` function."""
        return _GapNormalizer(self.evaluate(constant.values, constant))

    @_cached_property
    @abstractmethod
    def prox_terms(self) -> Array:
        """The parameters of each point's prox, as the rows of `_KernelObjective.loss`."""


@dataclass
class _ResidualLoss(_Loss):
    """A sum over points of cost * |r|^power, for residuals r = y - fitted.

    An infinite cost forbids that sign of r. That gives one-sided fits, and fixes a homogeneous fit at 0 at
    the origin.
    """

    y: Array
    cost_above: Array  # the cost where r > 0
    cost_below: Array  # the cost where r < 0

    power = 1
    OUTLIER_DEVIATIONS = 30  # One extreme y can inflate a quantile loss until any fit is within `tol`.

    def get_costs(self, r: Array, at_zero: float = 0) -> Array:
        """Return the cost of each residual's side, or `at_zero` where r is 0.

        A cost may be infinite, so a product with r needs 0 there. A quotient needs a nonzero value.
        """
        cost = np.where(r > 0, self.cost_above, self.cost_below)
        cost[r == 0] = at_zero
        return cost

    def sum_losses(self, r: Array) -> float:
        return float((self.get_costs(r) * abs(r) ** self.power).sum()) + self.floor

    def evaluate(self, fitted: Array, first_part: _Part) -> float:
        return self.sum_losses(self.y - fitted)

    @_cached_property
    def side(self) -> int:
        return int(self.cost_above[0] == inf) - int(self.cost_below[0] == inf)

    @property
    def is_least_squares(self) -> bool:
        return self.power == 2 and self.cost_above[0] == self.cost_below[0]

    def make_two_sided(self) -> _ResidualLoss:
        """Return the loss in which a forbidden sign of r costs the same as the other sign."""
        if not self.side:
            return self
        cost = np.minimum(self.cost_above, self.cost_below)
        return replace(self, cost_above=cost, cost_below=cost)

    def make_normalizer(self, constant: _Part) -> _GapNormalizer:
        loss = self.make_two_sided()
        r = self.y - constant.values
        baseline = loss.sum_losses(r)
        clipped = loss.sum_losses(r.clip(-self.OUTLIER_DEVIATIONS, self.OUTLIER_DEVIATIONS))
        clipped = max(clipped, _FLOAT32_RTOL * baseline)  # The outliers' rounding error must not exceed tol.
        if self.is_piecewise_linear and clipped < baseline / 2:
            return _GapNormalizer(clipped, clipped)
        return _GapNormalizer(baseline)

    def find_best_shift(self, fitted: Array) -> float:
        r = self.y - fitted
        if self.side:  # The margin keeps rounding from putting a point on the wrong side.
            return self.side * (self.side * r + _TIE_RTOL * (abs(self.y) + abs(fitted))).max()
        return self.find_optimal_constant(r)

    @abstractmethod
    def find_optimal_constant(self, r: Array) -> float:
        """Return the constant that minimises the loss as a fit of r."""

    def compute_dual_variable(self, fitted: Array) -> Array:
        r = self.y - fitted
        c = self.make_two_sided().get_costs(r) * (2 * r if self.power == 2 else np.sign(r))
        is_closest = abs(r) == abs(r).min()
        weight = np.where(is_closest, np.minimum(self.cost_above, self.cost_below).clip(max=_HUGE), 0)
        return c - c.sum() * weight / weight.sum()


class _ExpectileLoss(_ResidualLoss):
    """The expectile loss, which is the squared loss if both sides cost the same."""

    power = 2
    is_piecewise_linear = False

    def compute_dual_term(self, c: Array, multipliers: _Multipliers) -> _DualTerm:
        # The minimum of cost * r² - c * r is -c² / (4 * cost), where r has the sign of c.
        linear_term = (c * self.y).sum()
        quadratic_term = (c * c / self.get_costs(c, 1)).sum() / 4
        return _DualTerm(
            lambda s: self.floor + s * linear_term - s * s * quadratic_term,
            max(linear_term, 0) / max(2 * quadratic_term, _TINY**2),
        )

    def find_optimal_constant(self, r: Array) -> float:
        location = 0.0
        for _ in range(50):  # Newton's method is exact after a few steps.
            cost = np.where(r > location, self.cost_above, self.cost_below)
            previous, location = location, float((cost * r).sum() / cost.sum())
            if location == previous or self.is_least_squares:
                break
        return location

    @_cached_property
    def prox_terms(self) -> Array:
        return np.array(np.broadcast_arrays(self.y, 0.5 / self.cost_above, 0.5 / self.cost_below, -inf, inf))


class _QuantileLoss(_ResidualLoss):
    """The quantile loss."""

    def compute_dual_term(self, c: Array, multipliers: _Multipliers) -> _DualTerm:
        # The minimum of cost * |r| - c * r is 0 while |c| <= cost, and minus infinity beyond.
        linear_term = (c * self.y).sum()
        max_ratio = (abs(c) / self.get_costs(c, 1)).max()
        return _DualTerm(lambda s: self.floor + s * linear_term, 1 / max(max_ratio, 1 / _HUGE))

    def find_optimal_constant(self, r: Array) -> float:
        order = r.argsort()
        cumulative_cost = (self.cost_above + self.cost_below)[order].cumsum()
        return float(r[order[min(cumulative_cost.searchsorted(self.cost_above.sum()), len(r) - 1)]])

    @_cached_property
    def prox_terms(self) -> Array:
        return np.array(np.broadcast_arrays(self.y, 0, 0, -self.cost_below, self.cost_above))


@dataclass
class _ContrastiveLoss(_Loss):
    """The loss of Bregman learning: the sum of `similar * D + dissimilar * max(2 - D, 0)` over pairs.

    D is the divergence of the pair's `point` from its `plane`. `compute_dual_term` requires the pairs to be
    distinct, and sorted by plane and point.
    """

    X: Array
    plane: Array
    point: Array
    similar: Array
    dissimilar: Array

    is_pairwise = True

    def evaluate(self, fitted: Array, first_part: _Part) -> float:
        D = _compute_divergences(
            self.X, fitted, first_part.slopes[first_part.active_piece], self.point, self.plane
        )
        return float((self.similar * D + self.dissimilar * np.maximum(2 - D, 0)).sum()) + self.floor

    def _find_pairs(self, multipliers: _Multipliers) -> Array:
        """Return each multiplier's index in the list of pairs, or the list's length if it is absent."""
        n = len(self.X)
        keys = np.append(self.plane * n + self.point, n * n)
        query = multipliers.plane * n + multipliers.point
        index = keys.searchsorted(query)
        return np.where(keys[index] == query, index, len(self.plane))

    def get_multiplier_floor(self, multipliers: _Multipliers) -> Array:
        index = self._find_pairs(multipliers)
        # A pair may be listed more than once.
        duplicate_count = np.bincount(index, multipliers.mu < 0)[index]
        return -np.append(self.similar, 0)[index] / np.maximum(duplicate_count, 1)

    def compute_dual_term(self, c: Array, multipliers: _Multipliers) -> _DualTerm:
        # If mu >= -similar, the minimum of a pair's cost + mu * D is at D = 0 or at D = 2.
        mu = np.bincount(self._find_pairs(multipliers), multipliers.mu, len(self.plane) + 1)[:-1]
        return _DualTerm(
            lambda s: self.floor + 2 * np.minimum(self.similar + s * mu, self.dissimilar).sum(), 1
        )

    @_cached_property
    def prox_terms(self) -> Array:
        return np.zeros((5, len(self.X)))


@dataclass
class _Problem:
    """Points, a shape and a loss. A homogeneous problem also has the origin as a point, with value 0."""

    X: Array  # (n, d)
    Z: Array  # (n, linear columns)
    shape: _Shape
    loss: _Loss
    rounding_error: float = 0.0  # the approximate error in x and y, from rounding in the user's units
    is_curve: bool = False  # whether X is one sorted feature, and the shape suits `_CurveSolver`

    @property
    def n(self) -> int:
        """The number of points."""
        return len(self.X)

    @property
    def d(self) -> int:
        """The number of features."""
        return self.X.shape[1]

    @property
    def origin_index(self) -> int:
        """The index of a homogeneous problem's origin, which follows all the data points."""
        return self.n - self.shape.homogeneous

    @property
    def residual_loss(self) -> _ResidualLoss:
        """The loss, if this is a regression."""
        return cast(_ResidualLoss, self.loss)

    @property
    def design(self) -> Array:
        """The transposed design matrix of a plane: X, Z and a constant, which is 0 if homogeneous."""
        return np.vstack([self.X.T, self.Z.T, np.full(self.n, not self.shape.homogeneous)])

    @_cached_property
    def project_on_linear_columns(self) -> _ArrayFunction:
        """A function from values at the points to their least-squares fit by Z and the constant."""
        design = self.design[self.d :]
        coefficients = _make_least_squares_solver(design)
        return lambda values: _multiply_vector(design.T, coefficients(values))


# ==================================================================================================
# The certificate: solvers propose, and these functions check
#
# Upper bound. The objective of any function of the right shape is at least the optimum.
#
# Lower bound. Take any such function. In each part, let f_i be its value at point x_i and a_i its
# slope there. By convexity, D_ij = f_j - f_i - a_i·(x_j - x_i) is never negative. For any numbers
# mu_ij, adding the sum of mu_ij * (D_ij + f_i + a_i·(x_j - x_i) - f_j), which is 0, to the objective
# and collecting terms gives
#
#     [loss + sum of mu_ij D_ij + sum of c_i f_i]  +  [sum of kappa_l L_l + sum of a_i·B_i],
#
#     where c_i = sum_j (mu_ij - mu_ji)   and   B_i = sum_j mu_ij (x_j - x_i).
#
# Now let D >= 0, f, delta and a vary freely, within the shape. The least value of each bracket is
# at most its value for our function, so their sum is at most the optimum.
#
# - The first bracket is minus infinity unless mu is at least 0 (or `_Loss.get_multiplier_floor`), and c is
#   orthogonal to each change of f that leaves the loss unchanged. `_satisfies_dual_equalities` checks that a
#   second part's c is minus the first's, and that Zᵀc = 0. The sum of c_i f_i is then the first part's c
#   times the fitted values, and the minimum is `_Loss.compute_dual_term`. A homogeneous function has one
#   part, and its D_ij is 0 if j is the origin, so there mu may have either sign.
# - B is the gradient of the second bracket in the slopes. Slopes of size up to L_l can lower it by L_l times
#   gradient_norm_l, the dual norm of the l-infinity penalty: the sum of |B_il| over the planes whose slope
#   may have the opposite sign. So its minimum is -max_slope_l * max(gradient_norm_l - kappa_l, 0), summed
#   over parts and features. With no max_slope, gradient_norm must be at most kappa.
#
# Every inequality can be met by scaling all of mu by some s >= 0, so `_compute_lower_bound` does that. One
# infeasibly negative mu forces s = 0, which leaves `_Loss.floor`, and so does a violated equality.
#
# Rounding. Floating point can meet no equality exactly, so there are two tolerances.
# - B_il counts as 0 if a relative change of `_COORDINATE_RTOL` in its x could make it so.
# - A sum of c counts as 0 within `_ROUNDING_RTOL` * sum |mu|. That can raise the bound by as much times s and
#   the optimum's values, which are about 1. So that is subtracted, and s * sum |mu| is limited too.
#
# What this section assumes of the rest of the file:
# - `_MaxAffine` gives exact maxima, so a `_Part` holds true values.
# - `_Data.scaled_problem` is the user's problem in other units, up to the rounding that `FitInfo` describes.
#   Where it is not, `_Data.is_exact` is False, and the bound is 0. As a check, `_build_fit_info` scores the
#   function again on `_Data.original_problem`, the user's own rows, and compares that with the bound.
# - `_SolveResult.lower_bound` is only ever raised by `_compute_lower_bound`.
# ==================================================================================================

_COORDINATE_RTOL = 2 * _TIE_RTOL
_MAX_MULTIPLIER_SUM = 1e4  # the limit on s * sum |mu|, as a multiple of the number of points plus the bound


class _PrimalSolution(NamedTuple):
    """A function, and its objective. `delta` holds the coefficients of the linear columns."""

    objective: float
    parts: _Parts
    delta: Array

    @property
    def piece_count(self) -> int:
        return sum(len(part.slopes) for part in self.parts)

    @property
    def max_abs_slope(self) -> float:
        return max(abs(part.slopes).max() for part in self.parts)


def _compute_fitted_values(problem: _Problem, parts: _Parts, delta: Array) -> Array:
    return _subtract_parts([part.values for part in parts]) + _multiply_vector(problem.Z, delta)


def _score_primal(problem: _Problem, lam: float, parts: _Parts, delta: Array) -> _PrimalSolution:
    """Score `parts`, evaluated at the problem's points: an upper bound. The wrong shape scores infinity."""
    shape = problem.shape
    kappa = shape.compute_kappa(lam)
    objective = problem.loss.evaluate(_compute_fitted_values(problem, parts, delta), parts[0])
    for k, part in enumerate(parts):
        by_feature = part.slopes.T.copy()
        extremes = np.array([by_feature.min(axis=1), by_feature.max(axis=1)])
        objective += float((kappa * abs(extremes).max(axis=0)).sum())
        if (shape.clip_slopes(extremes, k) != extremes).any() or shape.homogeneous and part.intercepts.any():
            objective = inf
    return _PrimalSolution(objective, parts, delta)


@_compile_without_refcounts
def _accumulate_multipliers(
    X: Array, plane: Array, point: Array, mu: Array, c: Array, B: Array, error_bound: Array
) -> bool:
    """Add each multiplier's terms to c and B, and B's rounding error to `error_bound`, all by node.

    Return whether every multiplier is finite and joins two nodes of one part.
    """
    n, d = X.shape
    for e in range(len(mu)):
        i, j = plane[e], point[e]
        part_start = n if i >= n else 0
        if not (0 <= i < len(c) and part_start <= j < part_start + n and abs(mu[e]) < _HUGE):
            return False
        for k in range(d):
            x_i, x_j = X[i - part_start, k], X[j - part_start, k]
            B[i, k] += mu[e] * (x_j - x_i)
            error_bound[i, k] += abs(mu[e]) * (abs(x_j) + abs(x_i)) * _COORDINATE_RTOL
        c[i] += mu[e]
        c[j] -= mu[e]
    return True


def _aggregate_multipliers(problem: _Problem, multipliers: _Multipliers) -> _ArrayPair:
    """Return c by part and point, and `gradient_norm` by part and feature. c is NaN if mu is malformed."""
    c = np.zeros((problem.shape.part_count, problem.n))
    B, error_bound = np.zeros((2, *c.shape, problem.d))
    if not _accumulate_multipliers(
        problem.X, *multipliers, c.ravel(), B.reshape(c.size, -1), error_bound.reshape(c.size, -1)
    ):
        c[:] = nan
    allow_positive, allow_negative = problem.shape.allowed_signs.transpose(2, 0, 1)[:, :, None]
    gain = np.maximum(-B * allow_positive, B * allow_negative)  # by slopes whose sign is opposite to B's
    return c, np.einsum("pil->pl", np.maximum(gain - error_bound, 0))


def _satisfies_dual_equalities(problem: _Problem, c: Array, mu: Array) -> bool:
    """Return whether c is orthogonal, up to rounding, to each change of f that leaves the loss unchanged."""
    tolerance = _ROUNDING_RTOL * abs(mu).sum()
    if problem.loss.is_pairwise:  # Given D, the loss does not depend on f at all.
        return abs(c).sum() <= tolerance
    # Both parts may increase together.
    part_residual = abs(c.sum(axis=0)).sum() if problem.shape.part_count == 2 else 0
    linear_residual = abs(_multiply_vector(problem.Z.T, c[0]))  # f may increase as Z·delta decreases.
    return part_residual <= tolerance and (linear_residual <= tolerance).all()


def _compute_lower_bound(problem: _Problem, lam: float, multipliers: _Multipliers) -> float:
    """Return a lower bound on every function's objective. It holds for any `multipliers`, up to rounding."""
    shape, loss = problem.shape, problem.loss
    _, point, mu = multipliers
    c, gradient_norm = _aggregate_multipliers(problem, multipliers)
    if np.isnan(c[0, 0]) or not _satisfies_dual_equalities(problem, c, mu):
        return loss.floor

    dual_term = loss.compute_dual_term(c[0], multipliers)
    kappa = shape.compute_kappa(lam)
    is_bounded = shape.max_slope < inf
    feasible_scale = np.where(gradient_norm > 0, kappa / (gradient_norm + _TINY), inf)
    scale = min(dual_term.max_scale, feasible_scale[:, ~is_bounded].min(initial=_HUGE))
    negative = mu < 0
    if shape.homogeneous:
        negative &= point != problem.origin_index
    scale = (loss.get_multiplier_floor(multipliers)[negative] / mu[negative]).min(initial=scale)

    def evaluate_dual(s: float) -> float:
        excess = np.maximum(s * gradient_norm - kappa, 0)[:, is_bounded]
        value = dual_term.value(s) - (excess * shape.max_slope[is_bounded]).sum()
        total = s * abs(mu).sum()
        return (
            value - _ROUNDING_RTOL * total
            if total <= _MAX_MULTIPLIER_SUM * (problem.n + value)
            else loss.floor
        )

    # With slope bounds a smaller scale may be better: 1, or one at which a bound's term becomes nonzero.
    scales = {scale, *np.minimum([1, *feasible_scale[:, is_bounded].flat], scale)}
    return max(loss.floor, *map(evaluate_dual, scales))


# ==================================================================================================
# ADMM kernels
#
# Each node i has a value f_i and a plane h_i(x) = t_i + a_i·(x - x_i). The problem becomes
#
#     minimise    sum_j loss_j(f_j) + sum_ij cost_ij(f_j - h_i(x_j)) + sum_l kappa_l L_l
#     subject to  h_i(x_j) <= f_j,   t_i = f_i,   |a_il| <= L_l.
#
# Bregman learning has pair costs and no point loss. A homogeneous fit has a prohibitive cost on the
# slack between each plane and the origin. Here each part is padded to a multiple of _LANES nodes.
#
# The paper puts a penalty on all n² pairs (i, j). Few of these constraints are active, so here ADMM runs in
# rounds on a working set of pairs, and a scan after each round finds violated pairs to add (constraint
# generation). Block one is the planes. Block two is f, L and a splitting variable, or copy, of each h_i(x_j)
# and of each (t_i, a_i). The Douglas-Rachford state is v, one number per pair with step size w, and V, d + 1
# per node with step sizes sigma: each is the copy plus its multiplier (mu, nu) over its step size. Both are
# stored times the square roots of their step sizes, rw and rs, which keeps divisions out of the loop.
#
# So that an iteration is a single pass over the pairs, f takes one majorisation-minimisation step in place of
# an exact solve. The certificate does not depend on how the iterate was computed.
# ==================================================================================================

_OVER_RELAXATION = 1.85  # the factor of ADMM's relaxation step
_EMPTY_SLOT_AGE = 1e30  # the `age` that marks a slot with no pair
# The rows of `_KernelObjective.loss`.
_TARGET, _INVERSE_CURVATURE_ABOVE, _INVERSE_CURVATURE_BELOW, _MIN_DUAL, _MAX_DUAL = range(5)


@_make_name_unique
class _PairBlocks(NamedTuple):
    """The working set, in sliced ELLPACK format: nodes of similar degree form blocks, one per lane.

    The pairs of block b are rows `start[b]` to `start[b + 1]` of the arrays that have a slot per pair.
    """

    order: Array  # (blocks, _LANES): the node in each lane
    start: Array
    point: Array  # the node j whose value the lane's plane must not exceed
    mu: Array
    slack: Array  # f_j - h_i(x_j)
    age: Array  # rounds since the pair was last active; -inf if it has a cost, and so is never removed
    low: Array  # the cost's derivative is -high up to a slack of 2, then -low; empty if no pair has a cost
    high: Array


@_make_name_unique
class _NodeIterate(NamedTuple):
    """The iterate between rounds, by node."""

    f: Array
    slopes: Array  # (nodes, d), clipped to their bounds
    nu: Array  # (nodes, d + 1)
    L: Array  # (parts, d)


@_make_name_unique
class _KernelObjective(NamedTuple):
    """The objective, as kernels read it."""

    loss: Array  # a column per point: y, the loss's 1/curvature on each side, and the range of c
    kappa: Array
    max_slope: Array  # the upper bound on L
    allowed_signs: Array  # (parts, d, 2): 1 where slopes may be positive, and negative; else 0


@_make_name_unique
class _StepParameters(NamedTuple):
    """The parameters of one round's step sizes."""

    rho: float  # the scale for pairs
    sigma: float  # for clipped slopes
    typical_mu: float  # the mean absolute value of the nonzero multipliers
    halving_slack: float  # the slack that halves a pair's step
    proximal_weight: Array  # by node: a factor, at most 1, on the step size of unclipped slopes


@_make_name_unique
class _AdmmWorkspace(NamedTuple):
    """The state and cached factorisations of one round, in the layout of `_PairBlocks`."""

    v: Array
    rw: Array
    V: Array  # (d + 1, nodes)
    rs: Array
    A: Array  # d + 1 rows per row of pairs: (1, x_j - x_i) * rw / rs
    factor_start: Array  # where each block's factor starts in `factors`
    factors: Array
    point_sums: Array  # (chunks, nodes): each chunk's partial sum over the pairs at each point
    scratch: Array  # for each chunk, six arrays of lanes, as long as any block's pairs plus unknowns
    newton_sums: Array  # each chunk's partial sums for a Newton step on each L


@_compile_inline
def _add_to_row(A: Array, r: int, x: _Lanes) -> None:
    _store(A, r, _load(A, r) + x)


@_compile_inline
def _compute_lane_dot(A: Array, a: int, a_step: int, B: Array, b: int, count: int) -> _Lanes:
    """Return each lane's inner product of `count` rows of A (from a, by `a_step`) and of B (from b)."""
    total = _broadcast(0.0)
    for k in range(count):
        total += _load(A, a + k * a_step) * _load(B, b + k)
    return total


@_compile_inline
def _write_pair_offsets(X: Array, order: Array, point: Array, b: int, first: int, k: int, A: Array) -> None:
    """Write (1, x_j - x_i) to A for the k rows of pairs in block b."""
    d = X.shape[1]
    for s in range(k):
        _store(A, s * (d + 1), 1.0)
    for column in range(d):
        x_i = _gather(X, order, b, d, column)
        for s in range(k):
            _store(A, s * (d + 1) + 1 + column, _gather(X, point, first + s, d, column) - x_i)


@_compile_without_refcounts
def _factorize_block(A: Array, k: int, D: int, rw: Array, rs: Array, C: Array, scratch: Array) -> None:
    """Scale a block's k by D offsets A, then factorise the smaller of I + AAᵀ and I + AᵀA as LDLᵀ.

    C gets the rows of L, each followed by the reciprocal of its pivot.
    """
    for column in range(D):
        inverse = 1.0 / _load(rs, column)
        for s in range(k):
            _store(A, s * D + column, _load(A, s * D + column) * _load(rw, s) * inverse)
    size, length, outer_stride, inner_stride = (k, D, D, 1) if k < D else (D, k, 1, D)
    for i in range(size):
        for s in range(length):
            _store(scratch, size + s, _load(A, i * outer_stride + s * inner_stride))
        for j in range(i + 1):
            row = j * (j + 1) // 2
            entry = _compute_lane_dot(
                A, j * outer_stride, inner_stride, scratch, size, length
            ) - _compute_lane_dot(C, row, 1, scratch, 0, j)
            _store(scratch, j, entry)
            scaled = entry * _load(C, row + j) if j < i else 1.0 / (1.0 + _max(entry, 0.0))
            _store(C, i * (i + 1) // 2 + j, scaled)


@_compile_inline
def _solve_block(A: Array, k: int, D: int, C: Array, theta: Array, target: Array, x: Array) -> None:
    """Minimise |A u - target|² + |u - theta|² by the factors C. Leave u in `theta`, and A u in `target`."""
    size = min(k, D)
    for i in range(size):
        if k < D:
            rhs = _load(target, i) - _compute_lane_dot(A, i * D, 1, theta, 0, D)
        else:
            rhs = _load(theta, i) + _compute_lane_dot(A, i, D, target, 0, k)
        _store(x, i, rhs - _compute_lane_dot(C, i * (i + 1) // 2, 1, x, 0, i))
    for i in range(size):
        _store(x, i, _load(x, i) * _load(C, i * (i + 3) // 2))
    for i in range(size - 1, 0, -1):
        x_i = _load(x, i)
        for j in range(i):
            _store(x, j, _load(x, j) - _load(C, i * (i + 1) // 2 + j) * x_i)
    for i in range(D):
        _store(theta, i, _load(theta, i) + _compute_lane_dot(A, i, D, x, 0, k) if k < D else _load(x, i))
    for s in range(k):
        _store(
            target, s, _load(target, s) - _load(x, s) if k < D else _compute_lane_dot(A, s * D, 1, x, 0, D)
        )


@_compile_inline
def _compute_pair_multiplier(excess: _Lanes, rw: _Lanes, low: Array, high: Array, r: int) -> _Lanes:
    """Return mu / rw for row r of pairs, whose state exceeds rw * f_j by `excess`: the pairs' prox."""
    if len(low) == 0:
        return _max(excess, 0.0)
    inverse = 1.0 / _max(rw, _TINY)
    return _max(excess, _min(_max(excess + rw * 2.0, _load(low, r) * inverse), _load(high, r) * inverse))


@_compile_inline
def _accumulate_two_rows(sums: Array, r: int, first: _Lanes, second: _Lanes) -> None:
    _add_to_row(sums, r, first)
    _add_to_row(sums, r + 1, second)


@_compile_inline
def _clip_lanes(V: _Lanes, limit: _Lanes, signs: Array) -> _Lanes:
    return _min(_max(V, limit * -signs[1]), limit * signs[0])


@_compile_inline
def _compute_pair_step(squared_length: _Lanes, r: int, pairs: _PairBlocks, steps: _StepParameters) -> _Lanes:
    """Return the step size w for row r of pairs; 0 in an empty slot.

    It grows with the square root of the multiplier, within limits. It decreases with the pair's length, and
    with its `distance` from being active or from its cost's hinge.
    """
    multiplier = _load(pairs.mu, r)
    distance = _load(pairs.slack, r)
    if len(pairs.low):
        multiplier -= _load(pairs.low, r)
        hinge_distance = _min(distance, _max(distance - 2.0, 2.0 - distance))
        distance = _select_greater(_load(pairs.high, r), _load(pairs.low, r), hinge_distance, distance)
    w = steps.rho * _sqrt(_min(_max(multiplier / steps.typical_mu, 0.005), 30.0) / squared_length)
    return _select_greater(
        _EMPTY_SLOT_AGE, _load(pairs.age, r), w / (1.0 + distance / steps.halving_slack), 0.0
    )


@_compile_parallel_if_large
def _initialize_round(
    chunk_count: int,
    X: Array,
    pairs: _PairBlocks,
    nodes: _NodeIterate,
    steps: _StepParameters,
    workspace: _AdmmWorkspace,
) -> None:
    """Choose step sizes, rebuild the state from the multipliers, and factorise each plane's system.

    Inactive pairs and unclipped slopes act only as proximal terms. `workspace.point_sums` gets each point's
    total step size.
    """
    order, start, point, pair_mu, pair_slack, _, _, _ = pairs
    v, pair_rw, V, node_rs, offsets, factor_start, factors, point_sums, chunk_scratch, _ = workspace
    block_count, d = len(order), X.shape[1]
    for chunk in prange(chunk_count):
        rs, scratch, chunk_sums = chunk_scratch[chunk, 0], chunk_scratch[chunk, 1], point_sums[chunk]
        for b in _get_chunk_range(block_count, chunk, chunk_count):
            first, k = start[b], start[b + 1] - start[b]
            A = offsets[first * (d + 1) :]
            _write_pair_offsets(X, order, point, b, first, k, A)
            value_step = _broadcast(steps.rho)  # the step size of t_i = f_i
            for r in range(first, first + k):
                row = (r - first) * (d + 1) + 1
                # The constant bounds the step of a short pair.
                squared_length = _compute_lane_dot(A, row, 1, A, row, d) * (1.0 / d) + 0.02
                w = _compute_pair_step(squared_length, r, pairs, steps)
                rw = _sqrt(w)
                height = _gather(nodes.f, point, r, 1, 0) - _load(pair_slack, r)
                _store(pair_rw, r, rw)
                _store(v, r, rw * height + _load(pair_mu, r) / _max(rw, _TINY))
                _scatter_add(chunk_sums, point, r, 1, 0, w)
                value_step += w * 0.5
            _scatter_add(chunk_sums, order, b, 1, 0, value_step)
            unclipped_step = _gather(steps.proximal_weight, order, b, 1, 0) * (0.06 * steps.sigma)
            for i in range(d + 1):
                nu = _gather(nodes.nu, order, b, d + 1, i)
                if i == 0:
                    sqrt_step = _sqrt(value_step)
                    split = _gather(nodes.f, order, b, 1, 0)
                else:
                    sqrt_step = _sqrt(_select_greater(nu * nu, 0.0, steps.sigma, unclipped_step))
                    split = _gather(nodes.slopes, order, b, d, i - 1)
                _store(rs, i, sqrt_step)
                _store(node_rs, i * block_count + b, sqrt_step)
                _store(V, i * block_count + b, sqrt_step * split + nu / sqrt_step)
            _factorize_block(A, k, d + 1, pair_rw[first:], rs, factors[factor_start[b] :], scratch)


@_compile_inline
def _update_planes(
    b: int,
    chunk: int,
    pairs: _PairBlocks,
    nodes: _NodeIterate,
    workspace: _AdmmWorkspace,
    allowed_signs: Array,
) -> None:
    """Minimise over block b of planes (ADMM's block one), then take the over-relaxed step of their state.

    Each plane is the weighted least-squares fit to its state reflected through its splitting variables. The
    new multipliers, which are the gradient in each point's value, are added to the `chunk`'s `point_sums`,
    and the sums for a Newton step on each L to its `newton_sums`.
    """
    order, start, point, _, _, _, low, high = pairs
    v, pair_rw, V, rs, A, factor_start, factors, point_sums, scratch, newton_sums = workspace
    first, k = start[b], start[b + 1] - start[b]
    block_count = len(order)
    D = len(V)
    part = int(b * len(allowed_signs) >= block_count)
    theta, node_state, target, pair_state, scaled_values, x = scratch[chunk]
    node_value = _gather(nodes.f, order, b, 1, 0) * _load(rs, b)

    for i in range(D):  # Reflect the state through each splitting variable.
        state, split = _load(V, i * block_count + b), node_value
        if i:
            limit = _load(rs, i * block_count + b) * nodes.L[part, i - 1]
            split = _clip_lanes(state, limit, allowed_signs[part, i - 1])
        _store(node_state, i, state - split * _OVER_RELAXATION)
        _store(theta, i, split * 2.0 - state)
    for s in range(k):
        state = _load(v, first + s)
        rw = _load(pair_rw, first + s)
        scaled_value = _gather(nodes.f, point, first + s, 1, 0) * rw
        split = state - _compute_pair_multiplier(state - scaled_value, rw, low, high, first + s)
        _store(scaled_values, s, scaled_value)
        _store(pair_state, s, state - split * _OVER_RELAXATION)
        _store(target, s, split * 2.0 - state)

    _solve_block(A[first * D :], k, D, factors[factor_start[b] :], theta, target, x)

    for i in range(D):  # Update the state, and compute the new multipliers from it.
        state = _load(node_state, i) + _load(theta, i) * _OVER_RELAXATION
        _store(V, i * block_count + b, state)
        if i:
            intercept, slope = _compute_threshold_terms(
                state, _load(rs, i * block_count + b), allowed_signs[part, i - 1], nodes.L[part, i - 1]
            )
            _accumulate_two_rows(newton_sums[chunk], 2 * (part * (D - 1) + i - 1), intercept, slope)
    _scatter_add(point_sums[chunk], order, b, 1, 0, (_load(V, b) - node_value) * _load(rs, b))
    for s in range(k):
        state = _load(pair_state, s) + _load(target, s) * _OVER_RELAXATION
        rw = _load(pair_rw, first + s)
        _store(v, first + s, state)
        mu = _compute_pair_multiplier(state - _load(scaled_values, s), rw, low, high, first + s) * rw
        _scatter_add(point_sums[chunk], point, first + s, 1, 0, mu)


@_compile_inline
def _update_points(b: int, f: Array, point_sums: Array, inverse_step: Array, loss: Array, c: Array) -> None:
    """ADMM's block two for the points in row b: a gradient step on the pairs' penalty, then the loss's prox.

    `inverse_step` is one over each node's total step size, so the step minimises a quadratic majoriser of the
    pairs' penalty. c gets minus the loss's derivative. `point_sums` is reset to 0.
    """
    rows_per_part = len(c) // _LANES
    rows = len(f) // _LANES
    residual = _load(loss[_TARGET], b)
    inverse_curvature = _broadcast(0.0)
    for r in range(b, rows, rows_per_part):  # The second part counts negatively.
        multiplier_sum = _broadcast(0.0)
        for row in range(r, len(point_sums) * rows, rows):
            multiplier_sum += _load(point_sums, row)
            _store(point_sums, row, 0.0)
        _add_to_row(f, r, multiplier_sum * _load(inverse_step, r))
        residual -= _load(f, r) * (1.0 if r == b else -1.0)
        inverse_curvature += _load(inverse_step, r)
    inverse_curvature += _select_greater(
        residual, 0.0, _load(loss[_INVERSE_CURVATURE_ABOVE], b), _load(loss[_INVERSE_CURVATURE_BELOW], b)
    )
    dual_variable = _min(
        _max(residual / inverse_curvature, _load(loss[_MIN_DUAL], b)), _load(loss[_MAX_DUAL], b)
    )
    _store(c, b, dual_variable)
    for r in range(b, rows, rows_per_part):
        _add_to_row(f, r, dual_variable * _load(inverse_step, r) * (1.0 if r == b else -1.0))


@_compile_inline
def _update_threshold(
    job: int, n: int, L: Array, workspace: _AdmmWorkspace, objective: _KernelObjective
) -> None:
    """ADMM's block two for L in one part and feature: the l-infinity prox. `newton_sums` is reset to 0.

    When L is nearly exact already, one Newton step suffices, and saves passes over V.
    """
    part, k = divmod(job, L.shape[1])
    newton_sums = workspace.newton_sums
    intercept, slope, kappa = 0.0, 0.0, objective.kappa[k]
    for r in range(2 * job, newton_sums.size // _LANES, newton_sums.shape[1]):
        intercept += _reduce_sum(_load(newton_sums, r))
        slope += _reduce_sum(_load(newton_sums, r + 1))
        _store(newton_sums, r, 0.0)
        _store(newton_sums, r + 1, 0.0)
    threshold = max((intercept - kappa) / slope, 0.0)
    if not abs(threshold - L[part, k]) * slope < 0.2 * kappa or slope == 0:
        nodes = slice(part * n, (part + 1) * n)
        threshold = _find_prox_threshold(
            workspace.V[k + 1, nodes],
            workspace.rs[k + 1, nodes],
            objective.allowed_signs[part, k],
            kappa,
            L[part, k],
        )
    L[part, k] = min(threshold, objective.max_slope[k])


@_compile_parallel
def _run_admm_iterations(
    chunk_count: int,
    count: int,
    pairs: _PairBlocks,
    nodes: _NodeIterate,
    workspace: _AdmmWorkspace,
    objective: _KernelObjective,
    inverse_step: Array,
    c: Array,
) -> None:
    """Run `count` ADMM iterations in place: planes, then point values and the l-infinity prox."""
    part_count, d = nodes.L.shape
    n = len(c)
    for _ in range(count):
        for chunk in prange(chunk_count):
            for b in _get_chunk_range(len(pairs.order), chunk, chunk_count):
                _update_planes(b, chunk, pairs, nodes, workspace, objective.allowed_signs)
        for chunk in prange(chunk_count):
            for b in _get_chunk_range(n // _LANES, chunk, chunk_count):
                _update_points(b, nodes.f, workspace.point_sums, inverse_step, objective.loss, c)
            for job in _get_chunk_range(part_count * d, chunk, chunk_count):
                _update_threshold(job, n, nodes.L, workspace, objective)


@_compile_parallel_if_large
def _finalize_round(
    chunk_count: int,
    pairs: _PairBlocks,
    old: _NodeIterate,
    new: _NodeIterate,
    workspace: _AdmmWorkspace,
    allowed_signs: Array,
    movement: Array,
) -> None:
    """Compute multipliers, slacks and slopes from the state, into `pairs` and the zeroed `new`.

    `movement[chunk]` gets the squared distances that the multipliers (dual) and the splitting variables
    (primal) moved in this round: first for the pairs and values, then for the slopes.
    """
    order, start, point, pair_mu, pair_slack, pair_age, low, high = pairs
    block_count, d = len(order), allowed_signs.shape[1]
    for chunk in prange(chunk_count):
        chunk_movement = movement[chunk]
        for b in _get_chunk_range(block_count, chunk, chunk_count):
            part = int(b * len(allowed_signs) >= block_count)
            for r in range(start[b], start[b + 1]):
                rw = _load(workspace.rw, r)
                inverse = 1.0 / _max(rw, _TINY)
                f = _gather(new.f, point, r, 1, 0)
                excess = _load(workspace.v, r) - rw * f
                mu = _compute_pair_multiplier(excess, rw, low, high, r)
                slack = (mu - excess) * inverse
                dual = mu - _load(pair_mu, r) * inverse
                primal = (f - slack - _gather(old.f, point, r, 1, 0) + _load(pair_slack, r)) * rw
                _accumulate_two_rows(chunk_movement, 0, dual * dual, primal * primal)
                _store(pair_mu, r, mu * rw)
                _store(pair_slack, r, slack)
                age = _load(pair_age, r) + 1.0
                _store(pair_age, r, _select_greater(mu, 0.0, _min(age, 0.0), age))
            for i in range(d + 1):
                rs = _load(workspace.rs, i * block_count + b)
                state = _load(workspace.V, i * block_count + b)
                if i == 0:
                    split = _gather(new.f, order, b, 1, 0) * rs
                    previous = _gather(old.f, order, b, 1, 0)
                else:
                    split = _clip_lanes(state, rs * new.L[part, i - 1], allowed_signs[part, i - 1])
                    previous = _gather(old.slopes, order, b, d, i - 1)
                    _scatter_add(new.slopes, order, b, d, i - 1, split / rs)
                _scatter_add(new.nu, order, b, d + 1, i, (state - split) * rs)
                dual = state - split - _gather(old.nu, order, b, d + 1, i) / rs
                primal = split - previous * rs
                _accumulate_two_rows(chunk_movement, 2 * min(i, 1), dual * dual, primal * primal)


@_compile_cached
def _update_linear(
    Z: Array,
    inverse: Array,
    delta: Array,
    f: Array,
    point_sums: Array,
    inverse_step: Array,
    loss: Array,
    c: Array,
) -> None:
    """Complete block two if Z's rows enter linearly: add inverse·Z·c to delta, and update f again.

    `loss[_TARGET]` is kept at y minus the linear term.
    """
    block_count = len(f) // _LANES
    gradient = np.empty(len(delta))
    for k in range(len(delta)):
        gradient[k] = _reduce_sum(_compute_lane_dot(Z[k], 0, 1, c, 0, block_count))
    for k in range(len(delta)):
        step = _compute_dot(inverse[k], gradient)
        delta[k] += step
        for b in range(block_count):
            _add_to_row(loss[_TARGET], b, _load(Z[k], b) * -step)
    for b in range(block_count):
        _add_to_row(f, b, 0.0 - _load(c, b) * _load(inverse_step, b))
        _update_points(b, f, point_sums, inverse_step, loss, c)


@_compile_parallel_if_large
def _prune_working_set(
    chunk_count: int,
    pairs: _PairBlocks,
    max_age: float,
    max_slack: float,
    is_plane_needed: Array,
    is_point_needed: Array,
    candidates: Array,
    degree: Array,
) -> None:
    """Remove pairs that reach both `max_age` and `max_slack`, and `candidates` that are already present.

    Unless its plane and its point are both needed, a pair is kept only while it is active. `degree` gets each
    node's number of pairs and candidates.
    """
    order, start, point, _, slack, age, _, _ = pairs
    for b in prange(len(order)):
        for lane in range(_LANES):
            i, count = order[b, lane], 0
            for r in range(start[b], start[b + 1]):
                keep = (age[r, lane] < max_age) | (slack[r, lane] < max_slack)
                for k in range(candidates.shape[1]):
                    if candidates[i, k] == point[r, lane]:
                        candidates[i, k], keep = -1, True
                is_needed = is_plane_needed[i] & is_point_needed[point[r, lane]]
                keep &= age[r, lane] < (_EMPTY_SLOT_AGE if is_needed else 1)
                age[r, lane] = age[r, lane] if keep else _EMPTY_SLOT_AGE
                count += keep
            for k in range(candidates.shape[1]):
                candidates[i, k] = -1 if candidates[i, k] == i else candidates[i, k]
                count += candidates[i, k] >= 0
            degree[i] = count


@_compile_parallel_if_large
def _rebuild_blocks(
    chunk_count: int, old: _PairBlocks, candidates: Array, first_slot: Array, new: _PairBlocks
) -> None:
    """Copy the remaining pairs, then the `candidates`, to `new`, where node i starts at `first_slot[i]`."""
    order, start, point, mu, slack, age, low, high = old
    _, _, new_point, new_mu, new_slack, new_age, new_low, new_high = new
    for b in prange(len(order)):
        for lane in range(_LANES):
            i = order[b, lane]
            row, column = divmod(first_slot[i], _LANES)
            for r in range(start[b], start[b + 1]):
                if age[r, lane] < _EMPTY_SLOT_AGE:
                    new_point[row, column], new_age[row, column] = point[r, lane], age[r, lane]
                    new_mu[row, column], new_slack[row, column] = mu[r, lane], slack[r, lane]
                    if len(low):
                        new_low[row, column], new_high[row, column] = low[r, lane], high[r, lane]
                    row += 1
            for k in range(candidates.shape[1]):
                if candidates[i, k] >= 0:
                    new_point[row, column], new_age[row, column] = candidates[i, k], -1.0
                    row += 1


# ==================================================================================================
# Feasibility restoration: from a solver's iterate to feasible functions and multipliers
#
# The certificate checks every result of this section, so an error here can only weaken a bound.
# ==================================================================================================


def _drop_inactive_pieces(part: _Part) -> _Part:
    """Return `part` without the pieces that are active at no point."""
    slopes, intercepts, values, active_piece = part
    is_active = np.bincount(active_piece, minlength=len(slopes)) > 0
    return _Part(slopes[is_active], intercepts[is_active], values, (is_active.cumsum() - 1)[active_piece])


def _shift_and_score(problem: _Problem, lam: float, parts: _Parts, delta: Array) -> _PrimalSolution:
    """Score the function of `parts` and `delta`, after adding the best constant unless it is homogeneous."""
    first, *rest = parts
    if not problem.shape.homogeneous:
        shift = problem.loss.find_best_shift(_compute_fitted_values(problem, parts, delta))
        first = first._replace(intercepts=first.intercepts + shift, values=first.values + shift)
    return _score_primal(problem, lam, [first, *rest], delta)


def _interpolate_lower_hull(problem: _Problem, values: Array, clip: _ArrayFunction) -> _Part:
    """In one feature, return the greatest convex minorant of `values` whose slopes `clip` leaves unchanged.

    Chords that are collinear up to rounding are merged.
    """
    x = problem.X[:, 0]
    vertices = _find_lower_hull(
        x, values, (10 * _TIE_RTOL + problem.rounding_error) * (1 + abs(values).max())
    )
    u, v = x[vertices], values[vertices]
    chords = np.diff(v) / np.diff(u) if len(u) > 1 else np.zeros(1)
    chords[abs(chords) * np.ptp(u) <= _ROUNDING_RTOL] = 0
    slopes = clip(chords[:, None])[:, 0]
    contact = np.arange(len(slopes)).clip((slopes > chords).sum(), len(slopes) - (slopes < chords).sum())
    intercepts = 0 * slopes if problem.shape.homogeneous else (v[contact] - slopes * u[contact])
    return _evaluate_part(slopes[:, None], intercepts, problem.X)


def _interpolate_curve(problem: _Problem, values: Array) -> _Parts:
    """In one feature, return the parts that interpolate `values`, within the shape.

    A second part takes every decrease of slope, with the smallest possible penalty.
    """
    by_part = [values]
    if problem.shape.part_count == 2:
        x, first, index = np.unique(problem.X[:, 0], return_index=True, return_inverse=True)
        slopes = np.append(0, np.maximum(-np.diff(np.diff(values[first]) / np.diff(x)), 0)).cumsum()
        if problem.shape.allowed_signs.all():
            slopes -= slopes[-1] / 2
        minus = np.append(0, slopes * np.diff(x)).cumsum()[index]
        by_part = [values + minus, minus]
    return [
        _interpolate_lower_hull(problem, v, partial(problem.shape.clip_slopes, part=k))
        for k, v in enumerate(by_part)
    ]


def _prune_similar_pieces(part: _Part, X: Array, offset: float) -> _Part:
    """Drop the pieces that are active nowhere once each is raised by up to `offset`, in proportion to its
    rank by active points.
    """
    slopes, intercepts, values, active_piece = part
    rank = np.bincount(active_piece).argsort(kind="stable").argsort() / len(slopes)
    preferred = _evaluate_part(slopes, intercepts + offset * rank, X).active_piece
    keep = np.bincount(preferred, minlength=len(slopes)) > 0
    reassigned = ~keep[active_piece]
    pruned = _Part(slopes[keep], intercepts[keep], values.copy(), (keep.cumsum() - 1)[active_piece])
    pruned.values[reassigned], pruned.active_piece[reassigned] = _MaxAffine(*pruned[:2])(X[reassigned])
    return _drop_inactive_pieces(pruned)


def _simplify_solution(problem: _Problem, lam: float, fit: _PrimalSolution, budget: float) -> _PrimalSolution:
    """Drop nearly unused features and near-duplicate pieces, adding at most `budget` to the objective."""
    X, n = problem.X, problem.n
    limit = fit.objective + budget
    min_slope = 3e-3  # A feature whose slopes are all smaller is tried at 0.
    max_slopes = np.array([abs(part.slopes).max(axis=0) for part in fit.parts])
    is_used = max_slopes > min_slope
    if max_slopes[~is_used].any():
        parts = [
            _drop_inactive_pieces(_evaluate_part(part.slopes * mask, part.intercepts, X))
            for mask, part in zip(is_used, fit.parts, strict=True)
        ]
        sparser = _shift_and_score(problem, lam, parts, fit.delta)
        if sparser.objective <= limit:
            fit = sparser

    offset = min(10 * budget / n if problem.loss.is_piecewise_linear else sqrt(budget / n) / 2, 1e-3)
    for _ in range(6):
        simpler = _shift_and_score(
            problem, lam, [_prune_similar_pieces(part, X, offset) for part in fit.parts], fit.delta
        )
        # Repeat only while a pass removes many pieces, and is cheap.
        should_repeat = simpler.piece_count <= min(0.85 * fit.piece_count, 1e7 / n)
        if simpler.objective <= limit:
            fit = simpler
        else:
            offset /= 10
        if not should_repeat:
            break
    return fit


def _balance_multipliers(
    problem: _Problem, multipliers: _Multipliers, project_c: _ArrayFunction
) -> _Multipliers:
    """Add pairs to and from a central point, the hub, so that c becomes `project_c(c)`, made feasible.

    This meets the equalities exactly, but adds to `gradient_norm`, so it needs a penalty or a max_slope.
    """
    X, n = problem.X, problem.n
    by_part = _aggregate_multipliers(problem, multipliers)[0]
    c = project_c(_subtract_parts(by_part) / len(by_part))  # Two parts should have opposite c.
    outflow = c[c > 0].sum() + _TINY
    inflow = _TINY - c[c < 0].sum()
    c = c * (min(inflow, outflow) / np.where(c > 0, outflow, inflow))  # c must sum to 0.
    hub_index = problem.origin_index
    if not problem.shape.homogeneous:
        hub_index = int(_compute_squared_norms(X - X.mean(axis=0)).argmin())
    if problem.Z.size:  # c must also be orthogonal to Z. A homogeneous fit's hub can take any remainder.
        c -= problem.project_on_linear_columns(c)

    nodes = np.arange(by_part.size)
    deficit = np.append(c, -c)[nodes] - by_part.ravel()
    hub = nodes // n * n + hub_index
    extra = *np.where(deficit > 0, [nodes, hub], [hub, nodes]), abs(deficit)
    return _Multipliers(*map(np.concatenate, zip(multipliers, extra, strict=True)))


# With little or no penalty, the `gradient_norm` that `_balance_multipliers` adds would reduce the bound to 0,
# so the existing multipliers are projected on the dual constraints. The distance is sum(change² / |mu|), so
# small multipliers stay small. In the variables m = mu / sqrt|mu| it is Euclidean. There are two steps.
#
# 1. Each plane separately. B_i must stay within its `gradient_bounds`, and mu may not become negative.
#    Those are linear inequalities in m: `_move_into_polyhedron`.
# 2. All planes together. c must meet the `_DualEqualities`. If each mu_ij decreases by |mu_ij| * (v_i - v_j),
#    and is projected again, c decreases by a linear function of v: `_apply_flow_jacobian`. Newton's method
#    solves for v.


_MAX_PROJECTION_PASSES = 10


@_compile_without_refcounts
def _orthogonalize_vector(Q: Array, v: Array) -> None:
    """Subtract from v its components along the orthonormal rows of Q."""
    for _ in range(2):  # The second pass of Gram-Schmidt removes the rounding error of the first.
        for row in range(len(Q)):
            component = _compute_dot(Q[row], v)
            for s in range(len(v)):
                v[s] -= component * Q[row, s]


@_compile_inline
def _move_into_polyhedron(N: Array, offset: Array, m: Array, Q: Array) -> int:
    """Move m to a nearby point at which N·m + offset >= -1, by a greedy active-set method.

    Each step makes the most violated row 0, and keeps earlier rows at 0. No row is ever released, so the
    result need not be the nearest point. Q gets an orthonormal basis of the rows; their number is returned.
    """
    for rank in range(len(Q)):
        worst, worst_row = -1.0, -1
        for row in range(len(N)):
            value = _compute_dot(N[row], m) + offset[row]
            if value < worst:
                worst, worst_row = value, row
        if worst_row < 0:
            return rank
        v = Q[rank]
        for s in range(len(m)):
            v[s] = N[worst_row, s]
        _orthogonalize_vector(Q[:rank], v)
        norm = sqrt(_compute_dot(v, v))
        if norm <= _TIE_RTOL * sqrt(_compute_dot(N[worst_row], N[worst_row])):
            return rank
        for s in range(len(m)):
            v[s] /= norm
            m[s] -= worst / norm * v[s]
    return len(Q)


@_compile_cached
def _restore_planes(
    X: Array,
    point: Array,
    mu: Array,
    may_be_negative: Array,
    gradient_bounds: Array,
    start: Array,
    sqrt_mu: Array,
    Q: Array,
    rank: Array,
) -> None:
    """Step 1: update `mu` in place, keeping each at least 0 unless it `may_be_negative`.

    The pairs of plane i are `start[i]` to `start[i + 1]`. Its B_l must lie between `-gradient_bounds[i, l,
    0]` and `gradient_bounds[i, l, 1]`. Each inequality is scaled so that rounding error is 1. A multiplier
    that becomes negative is fixed at 0, and the others are projected again. It fills `sqrt_mu`, and Q and
    `rank` as `_move_into_polyhedron` does. If B is still infeasible after the last pass, the plane's mu
    become 0.
    """
    offset = np.empty(2 * X.shape[1])  # There are two inequalities for each feature.
    for i, x in enumerate(X):
        first, end = start[i], start[i + 1]
        N = np.empty((len(offset), end - first))
        m = np.empty(end - first)
        for attempt in range(_MAX_PROJECTION_PASSES + 1):
            for e in range(first, end):
                sqrt_mu[e] = sqrt(abs(mu[e]))
                m[e - first] = copysign(sqrt_mu[e], mu[e])
            mu_sum = _compute_dot(m, m)
            is_feasible = True
            for row in range(len(N)):
                k, side = divmod(row, 2)
                error_bound = _TINY  # a quarter of the certificate's
                for e in range(first, end):
                    error_bound += abs(mu[e]) * (abs(X[point[e], k]) + abs(x[k])) * _COORDINATE_RTOL / 4
                for e in range(first, end):
                    N[row, e - first] = (X[point[e], k] - x[k]) * sqrt_mu[e] / error_bound * (1 - 2 * side)
                offset[row] = gradient_bounds[i, k, side] / error_bound
                is_feasible &= _compute_dot(N[row], m) + offset[row] > -3  # The certificate allows -4.
            if attempt and is_feasible:
                break
            rank[i] = _move_into_polyhedron(N, offset, m, Q[:, first:end])
            for e in range(first, end):
                new_mu = m[e - first] * sqrt_mu[e]
                magnitude = abs(new_mu) if may_be_negative[e] else new_mu
                # A smaller value is rounding error, and a larger one is divergence.
                is_valid = 10 * _TIE_RTOL * mu_sum < magnitude < 1000 * mu_sum
                mu[e] = new_mu if is_valid and attempt < _MAX_PROJECTION_PASSES else 0.0


@_compile_cached
def _apply_flow_jacobian(
    v: Array, point: Array, start: Array, sqrt_mu: Array, Q: Array, rank: Array
) -> Array:
    """Return the decrease of c in step 2, given v at each node and the results of `_restore_planes`."""
    decrease = np.zeros(len(v))
    m = np.empty(len(point))
    for i in range(len(v)):
        first, end = start[i], start[i + 1]
        for e in range(first, end):
            m[e] = sqrt_mu[e] * (v[i] - v[point[e]])
        _orthogonalize_vector(Q[: rank[i], first:end], m[first:end])
        for e in range(first, end):
            flow = m[e] * sqrt_mu[e]
            decrease[i] += flow
            decrease[point[e]] -= flow
    return decrease


class _DualEqualities:
    """The linear operator of the equality constraints on c.

    Its rows are c at each point, or 0 unless the point `is_fixed`; then Zᵀc; then, for DC, the parts' sum.
    """

    MAX_CG_STEPS = 200
    CG_SQUARED_RTOL = 1e-8  # on the squared, preconditioned residual
    RIDGE_PER_DIAGONAL = 1e-7  # The system is often singular.

    def __init__(self, problem: _Problem):
        self.Z, self.n = problem.Z, problem.n
        self.is_fixed = np.full(self.n, problem.loss.is_pairwise)
        self.cg_step_count = 0

    def apply(self, c: Array) -> Array:
        first, second = c[: self.n], c[self.n :]
        part_sum = first[: len(second)] + second
        return np.concatenate([first * self.is_fixed, _multiply_vector(self.Z.T, first), part_sum])

    def apply_transpose(self, u: Array) -> Array:
        end = self.n + self.Z.shape[1]
        first = u[: self.n] * self.is_fixed + _multiply_vector(self.Z, u[self.n : end])
        return np.append(first + u[end:], u[end:]) if len(u) > end else first

    def solve(self, jacobian: _ArrayFunction, residual: Array, mu_sums: Array) -> Array:
        """Return the v for which `jacobian(v)` cancels `residual`, by conjugate gradients.

        `mu_sums`, the sum of |mu| at each node, gives the diagonal preconditioner.
        """
        first, second = np.split(mu_sums, [self.n])
        linear = np.full(self.Z.shape[1], mu_sums.mean())
        diagonal = np.concatenate([first, linear, first[: len(second)] + second])
        diagonal += _TIE_RTOL * mu_sums.max() + _TINY
        u, direction = np.zeros((2, len(residual)))
        initial_error = error = (residual * residual / diagonal).sum()
        previous_error = inf
        for _ in range(self.MAX_CG_STEPS):
            if error <= self.CG_SQUARED_RTOL * initial_error:
                break
            direction = residual / diagonal + error / previous_error * direction
            product = self.apply(jacobian(self.apply_transpose(direction)))
            product += self.RIDGE_PER_DIAGONAL * diagonal * direction
            step = error / (direction * product).sum()
            self.cg_step_count += 1
            u += step * direction
            residual = residual - step * product
            previous_error, error = error, (residual * residual / diagonal).sum()
        return self.apply_transpose(u)


def _sum_by_node(node: Array, mu: Array, node_count: int) -> Array:
    return np.bincount(node, mu, node_count).astype(float)  # With no pairs, bincount returns integers.


def _restore_dual_feasibility(
    problem: _Problem, multipliers: _Multipliers, gradient_bounds: Array, project_c: _ArrayFunction
) -> tuple[_Multipliers, int]:
    """Return nearby `multipliers` whose B is within `gradient_bounds`, and whose c is dual feasible.

    `project_c` maps the first part's c to its target. The second result is the number of conjugate-gradient
    steps, each of which costs a few ADMM iterations.
    """
    n = problem.n
    node_count = len(gradient_bounds)
    order = multipliers.plane.argsort(kind="stable")
    plane, point, mu = (array[order] for array in multipliers)
    X = np.tile(problem.X, (problem.shape.part_count, 1))
    may_be_negative = (mu < 0) | (problem.shape.homogeneous & (point == problem.origin_index))
    start = plane.searchsorted(np.arange(node_count + 1))
    Q = np.empty((min(np.diff(start).max(), X.shape[1]), len(mu)))
    projections = start, np.empty(len(mu)), Q, np.empty(node_count, np.int64)
    equalities = _DualEqualities(problem)
    fixed_c = np.zeros(n)
    for remaining in range(7, -1, -1):  # Newton steps
        _restore_planes(X, point, mu, may_be_negative, gradient_bounds, *projections)
        c = _sum_by_node(plane, mu, node_count) - _sum_by_node(point, mu, node_count)
        target = project_c(c[:n])
        is_violated = target != c[:n]
        # The tolerance is a tenth of the certificate's.
        is_balanced = _satisfies_dual_equalities(problem, c.reshape(-1, n), mu / 10)
        if remaining == 0 or is_balanced and not is_violated.any():
            break
        if remaining > 2:  # The last steps add no constraints, so that the others converge.
            np.copyto(fixed_c, target, where=is_violated & ~equalities.is_fixed)
            equalities.is_fixed |= is_violated
        residual = equalities.apply(c)
        residual[:n] -= fixed_c
        mu_sums = _sum_by_node(plane, abs(mu), node_count) + _sum_by_node(point, abs(mu), node_count)
        v = equalities.solve(lambda v: _apply_flow_jacobian(v, point, *projections), residual, mu_sums)
        mu = mu - abs(mu) * (v[plane] - v[point])
    return _Multipliers(plane, point, mu), equalities.cg_step_count


# ==================================================================================================
# The solver interface
# ==================================================================================================


class _ProgressLog:
    """Prints progress on stderr if `verbose`."""

    def __init__(self, verbose: bool = False):
        self.verbose, self.stage, self.start_time = verbose, "", perf_counter()
        self.report("preparing, and compiling if nothing is cached")

    def report(self, status: str) -> None:
        if self.verbose:
            print(f"{perf_counter() - self.start_time:5.1f} s  {self.stage}  {status}", file=sys.stderr)


_MAX_ITER = 50_000
_MAX_REGULAR_SLOPE = 1000.0  # in sd(y) / sd(x): only nearly collinear rows need more
_SILENT_LOG = _ProgressLog()
_NO_MULTIPLIERS = _Multipliers(_EMPTY.astype(np.int64), _EMPTY.astype(np.int64), _EMPTY)


def _compute_max_lams(problem: _Problem, multipliers: _Multipliers) -> Array:
    """Return, by feature, the lam at which kappa equals the `gradient_norm` of `multipliers`."""
    penalty_factor = problem.shape.penalty_factor
    return _aggregate_multipliers(problem, multipliers)[1].max(axis=0) / np.where(
        penalty_factor, penalty_factor, inf
    )


class _Presolve:
    """The trivial solutions of a problem, which need no iteration and may be optimal."""

    def __init__(self, problem: _Problem):
        self.problem = problem
        self.constant = _shift_and_score(
            problem, 0, self._build_plane(np.zeros(problem.d)), np.zeros(problem.Z.shape[1])
        )
        self.normalizer = problem.loss.make_normalizer(self.constant.parts[0])

    def _build_plane(self, slopes: Array) -> _Parts:
        part_slopes = [slopes, 0 * slopes][: self.problem.shape.part_count]
        return [_evaluate_part(a[None], np.zeros(1), self.problem.X) for a in part_slopes]

    @_cached_property
    def multipliers(self) -> _Multipliers:
        """The multipliers that prove the constant optimal if lam is at least `max_lams.max()`."""
        c = self.problem.loss.compute_dual_variable(self.constant.parts[0].values)
        return _balance_multipliers(self.problem, _NO_MULTIPLIERS, lambda _: c)

    @_cached_property
    def max_lams(self) -> Array:
        """By feature, a lam from which a slope in that feature can't improve the constant."""
        return _compute_max_lams(self.problem, self.multipliers)

    @_cached_property
    def plane(self) -> tuple[Array, Array, float]:
        """The least-squares plane's slopes, clipped to the shape, its delta, and its mean squared error."""
        problem = self.problem
        y, design, d = problem.loss.prox_terms[_TARGET], problem.design, problem.d
        # The margin keeps rounding error on the required side of y.
        plane = _make_least_squares_solver(design)(y + problem.loss.side * _ZERO_ATOL)
        error = ((_multiply_vector(design.T, plane) - y) ** 2).mean()
        return problem.shape.clip_slopes(plane[:d], 0), plane[d:-1], error

    @_cached_property
    def interpolants(self) -> list[tuple[_Parts, Array]]:
        """The parts and delta of functions that may interpolate y, which iterations would only approach."""
        problem = self.problem
        slopes, delta, error = self.plane
        interpolants = [(self._build_plane(slopes), delta)] if error < 0.01 else []
        if problem.d == 1 and not problem.loss.is_pairwise:
            loss = problem.residual_loss
            y = loss.y + loss.side * 10 * _ROUNDING_RTOL * abs(loss.y)  # A side gets a margin in each row.
            interpolants.append((_interpolate_curve(problem, y), self.constant.delta))
        return interpolants


class _Status(Enum):
    """Why a solve stopped. The value explains a gap that exceeds tol in the user's units."""

    OPTIMAL = "rounding error dominates, as X or y is far from 0 for its spread (centre them)"
    MAX_ITER = "stopped at max_iter={}"
    ILL_CONDITIONED = (
        "rows or columns that are nearly duplicates or nearly collinear need extremely steep slopes at the "
        "optimum (round X, set max_slope, or a small lam)"
    )
    STALLED = "stalled until max_iter={}, most likely because " + ILL_CONDITIONED


@dataclass
class _SolveResult:
    """The settings of one solve, and the best function and lower bound that it has found."""

    presolve: _Presolve
    lam: float
    tol: float
    max_iter: int
    log: _ProgressLog

    multipliers = _NO_MULTIPLIERS  # the last that were scored
    n_iter = 0
    status = _Status.MAX_ITER

    def __post_init__(self) -> None:
        self.problem, self.normalizer = self.presolve.problem, self.presolve.normalizer
        self.best = self.trivial = self.presolve.constant  # `trivial` is the best before ADMM iterates.
        self.lower_bound = self.problem.loss.floor

    def update_primal(self, parts: _Parts, delta: Array) -> None:
        """Score the function of `parts` and `delta`, and keep it if it is the best."""
        solution = _shift_and_score(self.problem, self.lam, parts, delta)
        if solution.objective <= self.best.objective:
            self.best = solution

    def update_dual(self, multipliers: _Multipliers) -> float:
        """Return the lower bound of `multipliers`, and keep it if it is the best."""
        lower_bound = _compute_lower_bound(self.problem, self.lam, multipliers)
        self.lower_bound, self.multipliers = max(self.lower_bound, lower_bound), multipliers
        return lower_bound

    def compute_absolute_tol(self, objective: float) -> float:
        """Return `tol` in the units of the objective, when that is about `objective`."""
        return self.tol * self.normalizer.get_denominator(objective)

    @property
    def converged(self) -> bool:
        return self.gap <= self.tol

    @property
    def gap(self) -> float:
        return self.normalizer.compute_gap(self.best.objective, self.lower_bound)


_MAX_ROTATION_PAIRS = 40_000  # of a piece and a point, which keeps the cost to a few milliseconds
_ROTATION_FRACTION = 0.75  # of the largest feasible step


def _rotate_free_pieces(problem: _Problem, part: _Part) -> None:
    """Rotate each piece that is active at only one point about that point, towards the next highest piece.

    The objective doesn't determine such a piece's slope, and on the boundary an arbitrary one extrapolates
    badly. A ratio test limits the step, so that no value at X changes. The outermost points have priority.
    It modifies `part` in place.
    """
    X, loss = problem.X, problem.residual_loss
    slopes, intercepts, values, active_piece = part
    points = np.flatnonzero(np.bincount(active_piece)[active_piece] == 1)
    points = points[(-_compute_squared_norms(X[points])).argsort()[: _MAX_ROTATION_PAIRS // len(X)]]
    pieces = active_piece[points]
    next_highest = (X[points] @ slopes.T + intercepts).argsort().take(-2, axis=1, mode="wrap")
    direction = slopes[next_highest] - slopes[pieces]
    offset = (direction * X[points]).sum(axis=1)
    slack = abs(values[:, None] - X @ slopes[pieces].T - intercepts[pieces]) + _ROUNDING_RTOL
    # A rotation mostly lowers the function beyond the points, which costs an upper quantile more.
    step = _ROTATION_FRACTION * min(1, loss.cost_below[0] / loss.cost_above[0])
    step /= ((X @ direction.T - offset) / slack).max(axis=0, initial=1)
    slopes[pieces] += step[:, None] * direction
    intercepts[pieces] -= step * offset


def _interpolate_solution(result: _SolveResult, solution: _PrimalSolution) -> _PrimalSolution:
    """Choose the function between the points, which the objective leaves free: in one feature, the chords."""
    problem, parts = result.problem, []
    for part in solution.parts:
        if problem.d == 1:
            clip = partial(np.clip, a_min=part.slopes.min(), a_max=part.slopes.max())
            part = _interpolate_lower_hull(problem, part.values, clip)
        # A rotation would add an intercept to a homogeneous piece, and rounding error to a steep one.
        elif not problem.shape.homogeneous and solution.max_abs_slope < _MAX_REGULAR_SLOPE:
            _rotate_free_pieces(problem, part)
        parts.append(part)
    return _shift_and_score(problem, result.lam, parts, solution.delta)


class _Solver:
    """The protocol of every solver. A subclass implements `refine_result`, and callers use only these
    members.
    """

    VALIDATION_TOL = 0.03  # More accurate fits choose lam no better.

    state: _AdmmState | None = None  # what another solver's `resume_from` takes

    def __init__(self, problem: _Problem):
        self.set_problem(problem)

    def set_problem(self, problem: _Problem) -> None:
        """Continue with a `problem` that differs only in its point losses, shape or orthonormal Z."""
        self.problem, self.presolve = problem, _Presolve(problem)

    def resume_from(self, state: _AdmmState | None, values: Any, slopes: Any) -> None:
        """Start from an earlier `state` or, if it doesn't apply, from these planes with no multipliers."""

    @abstractmethod
    def refine_result(self, result: _SolveResult) -> None:
        """Tighten the bounds of `result` until its gap is at most its tol, or its n_iter is its max_iter."""

    def solve(self, lam: float, tol: float, max_iter: int, log: _ProgressLog = _SILENT_LOG) -> _SolveResult:
        """Return a certified solution for `lam`. Each call may start where the last one ended."""
        result = _SolveResult(self.presolve, lam, tol, max_iter, log)
        self.refine_result(result)
        if result.converged:
            result.status = _Status.OPTIMAL
        elif result.n_iter >= _MAX_ITER:
            result.status = _Status.STALLED
        return result

    def solve_approximately(self, lam: float) -> _PrimalSolution:
        """Return a solution for `lam` that is accurate enough for cross-validation."""
        return self.solve(lam, self.VALIDATION_TOL, _MAX_ITER // 100).best

    def postprocess(self, result: _SolveResult) -> _PrimalSolution:
        """Return a solution with fewer pieces and features, within part of the tol that `result` has left."""
        best = result.best
        if self.problem.loss.is_pairwise or best is result.trivial or best.objective == inf:
            return best
        budget = min(0.9 * (1 - result.gap / result.tol), 0.25) * result.compute_absolute_tol(best.objective)
        if result.trivial.objective <= best.objective + budget:
            return result.trivial
        if budget > 0:
            best = _simplify_solution(self.problem, result.lam, best, budget)
        return _interpolate_solution(result, best)


# ==================================================================================================
# The ADMM solver: constraint generation on a working set, for every model
# ==================================================================================================


def _clip_ratio(numerator: float, denominator: float) -> float:
    """Return numerator / denominator, clipped to [0.1, 10]."""
    return min(max((numerator + _TINY) / (denominator + _TINY), 0.1), 10.0)


class _StepSizeController:
    """Adapts the ADMM's step sizes. Its rules affect the speed, and never the validity of the bounds.

    `rho` scales all steps, and `sigma` those of slopes. Fits are slower or fail without any one of the
    rules: `bench.py --iterations` shows the effect of a change.
    """

    INITIAL_RHO = 0.3
    RHO_RANGE = 1e-8, 1e6
    SIGMA_RANGE = 1e-8, 100.0
    RHO_TARGET_RATIO = 0.85  # of primal to dual movement
    RHO_EXPONENT = 0.4  # on the error in that ratio, in each update
    SIGMA_TARGET_RATIO = 2.2  # the same ratio for slopes, relative to that for pairs
    SIGMA_EXPONENT = 0.5
    HALVING_SLACK_PER_VIOLATION = 4.0  # the slack that halves a pair's step, in typical violations
    BOUND_ERROR_EXPONENT = 0.1  # rho is multiplied by this power of the ratio of the bounds' errors
    RHO_FACTOR_GROWTH_PER_ROUND = 1.8
    MAX_RHO_FACTOR = 1e4
    # the lower bound's error, in absolute tolerances, under which `rho_factor` grows
    RHO_FACTOR_MAX_ERROR = 0.7
    KAPPA_REDUCTION_PER_TOL = 0.35  # the fraction of the absolute tolerance that `kappa_reduction` may cost
    MIN_PROXIMAL_PER_KAPPA = 2e4  # the lower limit on `proximal_weight`, in kappas per point
    MIN_PROXIMAL_WEIGHT = 1e-9
    PROXIMAL_DECAY_PER_ROUND = 0.6
    PROXIMAL_GROWTH_PER_ROUND = 2.0

    def __init__(self, node_count: int):
        self.rho, self.sigma, self.proximal_weight = self.INITIAL_RHO, 1.0, np.ones(node_count)
        self.reset_final_phase()

    def reset_final_phase(self) -> None:
        """Reset the settings that apply only near the end of a solve."""
        self.rho_factor = 1.0  # a factor on rho, which forces primal feasibility
        self.kappa_reduction = 0.0  # the fraction of kappa that the iterations leave out

    def choose_steps(self, mu: Array, typical_violation: float) -> _StepParameters:
        """Return the next round's steps, given the working set's multipliers `mu`."""
        typical_mu = abs(mu).sum() / max(np.count_nonzero(mu != 0), 1)
        rho = self.rho * self.rho_factor
        halving_slack = self.HALVING_SLACK_PER_VIOLATION * typical_violation
        return _StepParameters(rho, rho * self.sigma, typical_mu + _TINY, halving_slack, self.proximal_weight)

    def balance_residuals(
        self, pair_dual: float, pair_primal: float, slope_dual: float, slope_primal: float
    ) -> None:
        """Adapt rho and sigma so that multipliers and splitting variables move about equally far."""
        if self.rho_factor > 1:
            return
        ratio = _clip_ratio(
            self.RHO_TARGET_RATIO * hypot(pair_dual, slope_dual), hypot(pair_primal, slope_primal)
        )
        self.rho = np.clip(self.rho * ratio**self.RHO_EXPONENT, *self.RHO_RANGE)
        if slope_dual and slope_primal:
            ratio = _clip_ratio(self.SIGMA_TARGET_RATIO * slope_dual * pair_primal, slope_primal * pair_dual)
            self.sigma = np.clip(self.sigma * ratio**self.SIGMA_EXPONENT, *self.SIGMA_RANGE)

    def balance_bound_errors(self, upper_error: float, lower_error: float) -> None:
        """Adapt rho to the worse bound: larger steps reach primal feasibility sooner, smaller ones dual."""
        if self.rho_factor == 1:
            self.rho *= _clip_ratio(upper_error, lower_error) ** self.BOUND_ERROR_EXPONENT

    def update_final_phase(self, lower_error: float, penalty: float, absolute_tol: float) -> None:
        """Update `rho_factor` and `kappa_reduction`. With a piecewise linear loss, both bounds have
        first-order errors.

        Once `lower_error` is small, growing steps force the iterate to be feasible. And the iterations use
        a reduced kappa, so that the certificate need not scale the multipliers down to meet the true one.
        """
        self.rho_factor = min(self.RHO_FACTOR_GROWTH_PER_ROUND * self.rho_factor, self.MAX_RHO_FACTOR)
        if lower_error >= self.RHO_FACTOR_MAX_ERROR * absolute_tol:
            self.rho_factor = 1.0
        self.kappa_reduction = self.KAPPA_REDUCTION_PER_TOL * absolute_tol / (penalty + absolute_tol)

    def update_proximal_weights(self, is_violated: Array, kappa: float) -> None:
        """Let planes become very steep, as some must when `kappa`, the penalty per point, is small.

        The proximal term slows that, so its weight decays at each node unless that `is_violated` more than
        is typical.
        """
        min_weight = max(self.MIN_PROXIMAL_PER_KAPPA * kappa, self.MIN_PROXIMAL_WEIGHT)
        weight = self.proximal_weight.reshape(len(is_violated), -1)[:, : is_violated.shape[1]]
        factor = np.where(is_violated, self.PROXIMAL_GROWTH_PER_ROUND, self.PROXIMAL_DECAY_PER_ROUND)
        weight[:] = (weight * factor).clip(min_weight, 1)  # It is 1 if `min_weight` is larger.


def _allocate_blocks(degree: Array, has_costs: bool, chunk_count: int) -> tuple[_PairBlocks, Array]:
    """Return empty blocks with `degree[part, i]` slots for each node, and each node's first slot."""
    part_count, n = degree.shape
    # Each chunk is sorted separately, so that they get equal work. NumPy sorts 16-bit keys by radix sort.
    key = (np.minimum(degree, 511) + np.arange(n) * chunk_count // n * 512).astype(np.int16)
    order = key.argsort(axis=1, kind="stable")
    order = (order + n * np.arange(part_count)[:, None]).astype(np.int32).reshape(-1, _LANES)
    depth = degree.take(order.T).max(axis=0)
    start = np.append(0, depth.cumsum())
    first_slot = np.empty(degree.size, np.int64)
    first_slot[order] = start[:-1, None] * _LANES + np.arange(_LANES)
    mu, slack = np.zeros((2, start[-1], _LANES))
    low, high = np.zeros((2, start[-1] if has_costs else 0, _LANES))
    point = order.repeat(depth, axis=0)
    age = np.full(mu.shape, _EMPTY_SLOT_AGE)
    return _PairBlocks(order, start, point, mu, slack, age, low, high), first_slot


def _list_permanent_pairs(problem: _Problem) -> tuple[Array, ...]:
    """Return the plane, point, low and high, as in `_PairBlocks`, of each pair that has a cost."""
    if problem.loss.is_pairwise:
        loss: Any = problem.loss
        return loss.plane, loss.point, -loss.similar, loss.dissimilar - loss.similar
    plane = np.arange(problem.origin_index if problem.shape.homogeneous else 0)
    prohibitive = -_HUGE
    return np.broadcast_arrays(plane, problem.origin_index, prohibitive, prohibitive)


class _WorkingSet:
    """The pairs that the iterations enforce, and the scans that find more."""

    CANDIDATE_COUNT = 4  # for each plane, in each scan
    INITIAL_WINDOW_BLOCKS = 31.0  # of points, in a scan
    WINDOW_GROWTH_PER_ROUND = 1.6
    # If more than this, plus a twentieth of all, choose the same point, half of the candidates become random.
    MAX_PLANES_PER_CANDIDATE = 200
    # In dense data, noise cancels between neighbours. Scans don't pair those, so this many first rounds do.
    NEIGHBOR_ROUNDS = 12
    MAX_SLACK_PER_VIOLATION = 0.35  # A pair with less slack, in typical violations, is kept.
    INITIAL_MAX_AGE = 0.3  # the rounds that any other inactive pair is kept
    MAX_AGE_PER_ROUND = 0.13  # That limit grows, to prevent cycling.
    MIN_DUAL_PER_VIOLATION = 0.02  # A smaller |c|, in typical violations, has no reliable sign.

    def __init__(self, problem: _Problem):
        self.X = problem.X
        n, d = self.X.shape
        part_count = problem.shape.part_count
        self.node_shape = part_count, _pad_to_lanes(n)
        plane, point, low, high = permanent_pairs = _list_permanent_pairs(problem)
        self.key = self.X, *permanent_pairs  # Problems with equal keys can share a working set.
        node_count = math.prod(self.node_shape)
        # Each chunk has a partial sum for every node, so more than eight pay only if planes are expensive.
        work_ns = (12 * node_count + len(plane)) * (15 + 2.5 * d)
        self.chunk_count = min(_choose_chunk_count(work_ns), 8 << (d // 8).bit_length())
        degree = np.bincount(plane, minlength=node_count).reshape(self.node_shape)
        self.pairs, first_slot = _allocate_blocks(degree, len(plane) > 0, 1)
        slots = first_slot[plane] + _LANES * (np.arange(len(plane)) - plane.searchsorted(plane))
        self.pairs.point.flat[slots], self.pairs.age.flat[slots] = point, -inf
        self.pairs.low.flat[slots], self.pairs.high.flat[slots] = low, high

        # Windows need the points in random order, and so do the first candidates.
        self.random_order = order = _get_fixed_permutation(n)
        self.candidates = np.full((*self.node_shape, self.CANDIDATE_COUNT), -1, np.int32)
        part_start = _pad_to_lanes(n) * np.arange(part_count)[:, None]
        for k, shift in enumerate({n // 7, n // 3, n // 2 + 1} - {0, n}):
            self.candidates[:, order, k] = part_start + np.roll(order, -shift)
        self.window_blocks, self.typical_violation = self.INITIAL_WINDOW_BLOCKS, 1.0
        # Row p marks the planes that part p needs, and the points that the other part needs: see
        # `scan_violations`.
        self.is_needed = np.ones((2, _pad_to_lanes(n)), bool)

    @property
    def is_window_complete(self) -> bool:
        """Whether the window has grown so far that scans cover every point."""
        n, d = self.X.shape
        return self.window_blocks * _LANES >= (20 * sqrt(n) if _should_use_boxes(n, d + 3) else n)

    def update_pairs(self, round_index: int) -> None:
        """Drop pairs that have been inactive for some rounds, and add the last scan's candidates."""
        candidates = self.candidates.reshape(-1, self.CANDIDATE_COUNT)
        max_age = self.INITIAL_MAX_AGE + self.MAX_AGE_PER_ROUND * round_index
        max_slack = self.MAX_SLACK_PER_VIOLATION * self.typical_violation
        degree = np.empty(self.node_shape, np.int64)
        _prune_working_set(
            self.chunk_count,
            self.pairs,
            max_age,
            max_slack,
            self.is_needed.ravel(),
            self.is_needed[::-1].ravel(),
            candidates,
            degree.ravel(),
        )
        pairs, first_slot = _allocate_blocks(degree, len(self.pairs.low) > 0, self.chunk_count)
        _rebuild_blocks(self.chunk_count, self.pairs, candidates, first_slot, pairs)
        self.pairs = pairs

    def scan_violations(
        self, values: Array, slopes: Array, c: Array, is_complete: bool, round_index: int
    ) -> Array:
        """Return each plane's largest excess over `values`, and store its worst points as `candidates`.

        That excess is a max-affine function of the plane's slope, with a piece per point. Unless
        `is_complete`, it covers a random window of points: that is cheaper, and gives more varied pairs.

        Only pairs from c >= 0 to c <= 0 are needed. A point with c < 0 pulls its value down until another
        plane supports it, so its own plane is redundant. A point with c > 0 pushes its plane up as far as any
        can go, so no other plane exceeds its value. Leaving out both removes most of the scan, and the
        degenerate multipliers that only relay flow from one pair to the next.
        """
        n, d = self.X.shape
        violation = np.zeros(values.shape)
        self.candidates[:] = -1
        min_outflow = -self.MIN_DUAL_PER_VIOLATION * self.typical_violation
        self.is_needed[:, :n] = [outflow >= min(min_outflow, outflow.max()) for outflow in (c, -c)]
        uses_boxes = _should_use_boxes(n, d)
        order = np.arange(n) if is_complete and uses_boxes else self.random_order
        window = 0 if is_complete else int(self.window_blocks)
        seed = 7919 * round_index + 104729
        for part, f in enumerate(values):
            planes = np.flatnonzero(self.is_needed[part, :n])
            points = order[self.is_needed[1 - part, order]]
            threshold = (_compute_row_dots(slopes[part], self.X) - f)[planes] + _ROUNDING_RTOL
            scan = partial(
                _evaluate_max_affine,
                _pack_pieces(self.X.take(points, axis=0), -f[points]),
                slopes[part].take(planes, axis=0),
                threshold,
            )
            maximum, worst = scan(self.CANDIDATE_COUNT, window, seed)
            # Similar planes, as in a flat part of a DC fit, choose the same points. Tiny windows vary that.
            if np.bincount(worst[worst >= 0], minlength=1).max() > self.MAX_PLANES_PER_CANDIDATE + n / 20:
                worst[:, 2:] = scan(2, 4, seed)[1]
            worst = np.append(points, -1)[worst]
            if uses_boxes and n ** (1 / d) > 40 and round_index < self.NEIGHBOR_ROUNDS:
                # In scan order, each run of 32 points is one leaf of the k-d tree.
                neighbor_bits = (2 * round_index + np.arange(2)) * 11 % 31 + 1
                worst[:, 2:] = np.minimum(planes[:, None] ^ neighbor_bits, n - 1)
            self.candidates[part, planes] = np.where(worst < 0, worst, worst + part * self.node_shape[1])
            violation[part, planes] = maximum - threshold
        self.window_blocks = min(self.window_blocks * self.WINDOW_GROWTH_PER_ROUND, n)
        self.typical_violation = violation.sum() / max((violation > 10 * _ROUNDING_RTOL).sum(), 1) + _TIE_RTOL
        return violation

    def get_multipliers(self) -> _Multipliers:
        """Return the nonzero multipliers, with nodes numbered as the certificate expects: without padding."""
        pairs = self.pairs
        padded_count = self.node_shape[1]
        slots = np.flatnonzero(pairs.mu != 0)
        planes = pairs.order.repeat(np.diff(pairs.start), axis=0)
        nodes = np.array([planes.take(slots), pairs.point.take(slots)], np.int64)
        nodes[nodes >= padded_count] -= padded_count - len(self.X)
        return _Multipliers._make([*nodes, pairs.mu.take(slots)])


def _find_narrow_axes(X: Array, min_std: float, max_std: float) -> _ArrayPair:
    """Return the principal axes of X whose std is within the limits, and each one's std."""
    _, std, axes = linalg.svd((X - X.mean(axis=0)) / sqrt(len(X)), full_matrices=False)
    is_narrow = (min_std < std) & (std < max_std)
    return axes[is_narrow], std[is_narrow]


class _WhiteningTransform:
    """A change of coordinates for the iterations, which gives unit variance to X's low-variance directions.

    Nearly collinear columns then need no steep slopes. It mixes the features, so it is the identity if any
    slope has a penalty, a bound or a sign constraint.
    """

    STD_RANGE = 1e-11, 0.1  # of the directions that are rescaled; less is rounding error

    def __init__(self, problem: _Problem, lam: float):
        self.axes, self.std = problem.X[:0], _EMPTY
        if lam == 0 and problem.shape.is_unconstrained:
            self.axes, self.std = _find_narrow_axes(problem.X, *self.STD_RANGE)

    def scale_rows(self, rows: Array, power: int) -> Array:
        """Scale `rows` along each axis by std ** `power`: -1 to whiten points, and 1 to whiten slopes."""
        if len(self.std) == 0:
            return rows
        return rows + (rows @ self.axes.T * (self.std**power - 1)) @ self.axes


class _AdmmState:
    """The ADMM's iterate, working set and step sizes. It runs one round of iterations at a time."""

    INITIAL_ROUND_ITERATIONS = 10
    ROUND_GROWTH = 1.07  # Rounds lengthen by this factor each, as the working set converges.
    MAX_GROWTH_ROUNDS = 68  # after which they stay at about 1,000 iterations
    ROUND_OVERHEAD_PAIRS = 4e4  # Python's cost per round, in pair updates: small problems get longer rounds
    MIN_AVERAGED_ITERATIONS = 64  # of a round that restarts from an average
    AVERAGED_SAMPLES = 11
    WARM_START_ROUND = 6  # A new solve resumes the schedules at this round.
    LINEAR_COLUMNS_PER_ITERATION = 32  # With more linear columns, delta is updated less often than the rest.

    def __init__(self, problem: _Problem):
        n, d = problem.X.shape
        part_count = problem.shape.part_count
        self.X = np.vstack([problem.X, np.zeros((-n % _LANES, d))] * part_count)
        node_count = len(self.X)
        self.nodes = _NodeIterate(
            np.zeros(node_count), 0 * self.X, np.zeros((node_count, d + 1)), np.zeros((part_count, d))
        )
        self.Z, self.delta = problem.Z[:, :0], _EMPTY  # `start_solve` sets them.

        self.c = np.zeros(_pad_to_lanes(n))  # minus the derivative of each point's loss
        self.working_set = _WorkingSet(problem)
        self.steps = _StepSizeController(node_count)
        self.round_index = 0

    def split_parts(self, array: Array) -> Array:
        """Return a view of `array`, which is by node, with shape (parts, n, ...) and no padding."""
        return array.reshape(*self.working_set.node_shape, *array.shape[1:])[:, : len(self.Z)]

    @property
    def planes(self) -> _ArrayPair:
        """Views of the values and the slopes, by part and point."""
        return self.split_parts(self.nodes.f), self.split_parts(self.nodes.slopes)

    def start_solve(self, Z: Array) -> None:
        """Rewind the schedules, and express delta in the linear columns Z, which are about orthonormal."""
        self.round_index = min(self.round_index, self.WARM_START_ROUND)
        self.steps.reset_final_phase()
        if Z is not self.Z:
            self.Z, self.delta = Z, Z.T @ (self.Z @ self.delta)

    def choose_round_length(self) -> int:
        pair_count = self.working_set.pairs.mu.size + 4 * len(self.X)
        minimum = min(self.ROUND_OVERHEAD_PAIRS / pair_count, 4 * self.INITIAL_ROUND_ITERATIONS)
        growth = self.ROUND_GROWTH ** min(self.round_index, self.MAX_GROWTH_ROUNDS)
        return int(max(self.INITIAL_ROUND_ITERATIONS * growth, minimum))

    @np.errstate(over="ignore", invalid="ignore")
    def run_round(self, objective: _KernelObjective, whitening: _WhiteningTransform, count: int) -> bool:
        """Update the working set, run `count` iterations, and return whether the iterate stayed finite."""
        self.working_set.update_pairs(self.round_index)
        pairs, chunk_count = self.working_set.pairs, self.working_set.chunk_count
        workspace = self._allocate_workspace()
        old = self.nodes._replace(slopes=whitening.scale_rows(self.nodes.slopes, 1))
        steps = self.steps.choose_steps(pairs.mu, self.working_set.typical_violation)
        _initialize_round(chunk_count, whitening.scale_rows(self.X, -1), pairs, old, steps, workspace)
        new = _NodeIterate(old.f.copy(), np.zeros_like(old.slopes), np.zeros_like(old.nu), old.L.copy())
        self._run_segments(count, new, workspace, objective)
        movement = _allocate_scratch(chunk_count, 4)
        _finalize_round(chunk_count, pairs, old, new, workspace, objective.allowed_signs, movement)
        # The dual and primal distances of the pairs, then of the slopes.
        distances = np.sqrt(movement.sum(axis=(0, 2))[:4])
        if not (distances < _HUGE).all():
            return False

        self.nodes = new._replace(slopes=whitening.scale_rows(new.slopes, -1))
        self.round_index += 1
        if self.round_index > 1:
            self.steps.balance_residuals(*distances)
        return True

    def _allocate_workspace(self) -> _AdmmWorkspace:
        pairs, chunk_count = self.working_set.pairs, self.working_set.chunk_count
        node_count, D = self.nodes.nu.shape
        depth = np.diff(pairs.start)
        width = np.minimum(depth, D)
        factor_start = np.append(0, (width * (width + 1) // 2).cumsum())
        v, rw = _allocate_aligned(2, len(pairs.mu), _LANES)
        V, rs = _allocate_aligned(2, D, node_count)
        A = _allocate_aligned(len(v) * D, _LANES)
        factors = _allocate_aligned(factor_start[-1], _LANES)
        point_sums = np.zeros((chunk_count, node_count))
        scratch = _allocate_scratch(chunk_count, 6, depth.max() + D)
        newton_sums = _allocate_scratch(chunk_count, 2 * self.nodes.L.size)
        return _AdmmWorkspace(v, rw, V, rs, A, factor_start, factors, point_sums, scratch, newton_sums)

    def _run_segments(
        self, count: int, nodes: _NodeIterate, workspace: _AdmmWorkspace, objective: _KernelObjective
    ) -> None:
        """Run `count` iterations.

        ADMM tends to spiral around the optimum, above all with a piecewise linear loss. So a long round
        samples its state after each segment, and its last segment restarts from their mean, as in PDLP
        (Applegate et al., 2021).
        """
        pairs, chunk_count = self.working_set.pairs, self.working_set.chunk_count
        point_sums = workspace.point_sums
        delta, loss, target = self.delta, objective.loss, objective.loss[_TARGET]
        inverse_step = 1 / point_sums.sum(axis=0)
        point_sums[:] = 0
        batch_size = int(_INTERRUPT_INTERVAL_NS / 4 / (workspace.A.size + workspace.V.size)) + 1
        if len(delta):
            batch_size = min(batch_size, len(delta) // self.LINEAR_COLUMNS_PER_ITERATION + 1)
            inverse_curvature = np.minimum(loss[_INVERSE_CURVATURE_ABOVE], loss[_INVERSE_CURVATURE_BELOW])
            Z = np.pad(self.Z, [(0, -len(self.Z) % _LANES), (0, 0)]).T.copy()
            gram = _compute_gram(Z / np.sqrt(inverse_step + inverse_curvature))  # the curvature in delta
            inverse = linalg.inv(gram + np.diag(_ZERO_ATOL * (gram.diagonal() + _FLOAT32_RTOL)))
            target -= _multiply_vector(Z.T, delta)

        state = [workspace.v, workspace.V, nodes.f, nodes.L, delta, target]
        sample_count = self.AVERAGED_SAMPLES if count >= self.MIN_AVERAGED_ITERATIONS else 0
        sums = [0 * array for array in state if sample_count]
        for segment in range(sample_count + 1):
            for remaining in range((count + segment) // (sample_count + 1), 0, -batch_size):
                batch = min(remaining, batch_size)
                _run_admm_iterations(
                    chunk_count, batch, pairs, nodes, workspace, objective, inverse_step, self.c
                )
                if len(delta):
                    _update_linear(Z, inverse, delta, nodes.f, point_sums, inverse_step, loss, self.c)
            for total, array in zip(sums, state, strict=False):
                total += array
                if segment == sample_count - 1:
                    array[:] = total / sample_count


class _ObjectiveEstimate(NamedTuple):
    """Estimates from the iterate, in the objective's units. It may be infeasible, so they prove nothing."""

    objective: float  # near the optimum
    penalty: float  # the penalty term in that
    infeasibility_cost: float  # about what making the iterate feasible would add
    absolute_tol: float


class _AdmmSolver(_Solver):
    """ADMM on a working set, for any problem.

    A solve is a series of rounds. Each updates the working set, iterates on it, and scans for violated
    pairs. Near the optimum, the iterate is then turned into a feasible function and feasible multipliers,
    which the certificate scores. The solve ends when their bounds meet.
    """

    MAX_INFEASIBILITY_PER_TOL = 10  # With a larger `infeasibility_cost`, bounds aren't worth computing,
    BOUND_INTERVAL_ROUNDS = 25  # except this often.
    MIN_KAPPA_PER_POINT = 1e-6  # With less, flow balancing would reduce the lower bound to 0.
    MIN_KAPPA_PER_POINT_UNCONSTRAINED_C = 2e-3  # With less, and no equalities on c, projection is faster.
    COOLDOWN_PER_CG_STEP = 2  # in iterations, so that restoration can't take most of the time
    # Steep slopes may never converge, so a solve that has them stops after these iterations, plus this work.
    STEEP_ITERATIONS = 10_000
    STEEP_POINT_UPDATES = 2e7

    VALIDATION_ROUND_ITERATIONS = 20
    VALIDATION_ROUND_RANGE = 5, 16  # The limit on an approximate solve's rounds is within this range,
    POINTS_PER_VALIDATION_ROUND = 200  # and otherwise one for so many points,
    MIN_VALIDATION_POINT_ROUNDS = 500  # or this over the number of points, as a small problem's are cheap.

    state: _AdmmState

    def __init__(self, problem: _Problem):
        super().__init__(problem)
        self.state = _AdmmState(problem)
        # The rows seldom determine a boundary slope, so it stays near this start: the linear trend.
        slopes = self.presolve.plane[0].clip(-1, 1)
        self.resume_from(None, [_multiply_vector(problem.X, slopes)], slopes)

    def resume_from(self, state: _AdmmState | None, values: Any, slopes: Any) -> None:
        own = self.state
        if state and all(map(np.array_equal, state.working_set.key, own.working_set.key)):
            self.state = copy.deepcopy(state)
            return
        own.working_set.pairs.mu[:] = own.nodes.nu[:] = 0
        own.steps = _StepSizeController(len(own.X))  # They were adapted to those multipliers.
        if np.abs(values).mean() < 10:  # Otherwise 0 is the nearer start.
            f, own_slopes = own.planes
            f[: len(values)], own_slopes[: len(values)] = values, slopes  # A missing second part stays 0.
            own.nodes.L[:] = np.minimum(abs(own_slopes).max(axis=1), self.problem.shape.max_slope)

    def refine_result(self, result: _SolveResult) -> None:
        self._start_solve(result)
        while not result.converged and result.n_iter < result.max_iter:
            if not self._run_certified_round(result):
                result.status = _Status.ILL_CONDITIONED
                break
            result.log.report(f"iteration {result.n_iter}: gap {result.gap:.1e}, tol {result.tol:g}")

    def solve_approximately(self, lam: float) -> _PrimalSolution:
        """Run short rounds, with no lower bound, until the objective is stable and nearly feasible."""
        result = _SolveResult(self.presolve, lam, self.VALIDATION_TOL, 0, _SILENT_LOG)
        self._start_solve(result)
        if result.converged:
            return result.best
        previous_objective = inf
        n = self.problem.n
        max_rounds = n // self.POINTS_PER_VALIDATION_ROUND + self.MIN_VALIDATION_POINT_ROUNDS // n
        for remaining in range(np.clip(max_rounds, *self.VALIDATION_ROUND_RANGE), 0, -1):
            is_complete = remaining == 1 or self.state.working_set.is_window_complete
            violation = self._run_round(self.VALIDATION_ROUND_ITERATIONS, is_complete)
            if violation is None:
                break
            estimate = self._estimate_objective(result, violation)
            error = max(estimate.infeasibility_cost, abs(estimate.objective - previous_objective))
            if remaining == 1 or is_complete and error < estimate.absolute_tol:
                self._update_upper_bound(result, violation)
                break
            previous_objective = estimate.objective
        return result.best

    def _start_solve(self, result: _SolveResult) -> None:
        """Score the trivial solutions, and reset what applied only to the previous solve."""
        lam = result.lam
        if lam >= self.presolve.max_lams.max():
            result.update_dual(self.presolve.multipliers)
        for parts, delta in self.presolve.interpolants:
            result.update_primal(parts, delta)
        result.trivial = result.best

        self.state.start_solve(self.problem.Z)
        self.kappa = self.problem.shape.compute_kappa(lam)
        self.whitening = _WhiteningTransform(self.problem, lam)
        self.side_margin = 0.0  # how far beyond y the iterations aim
        self.cooldown = 0  # the iterations to run before the next dual restoration

    def _run_round(self, count: int, is_complete: bool) -> Array | None:
        """Run `count` iterations, and return the violations that a scan finds.

        If the slopes diverge, discard the state and return None.
        """
        problem, shape, state = self.problem, self.problem.shape, self.state
        loss = np.zeros((5, len(state.c)))
        loss[:, : problem.n] = problem.loss.prox_terms
        loss[_TARGET, : problem.origin_index] += self.side_margin
        kappa = self.kappa * (1 - state.steps.kappa_reduction)
        if state.run_round(
            _KernelObjective(loss, kappa, shape.max_slope, shape.allowed_signs), self.whitening, count
        ):
            return state.working_set.scan_violations(
                *state.planes, state.c[: problem.n], is_complete, state.round_index
            )
        self.state = _AdmmState(problem)
        return None

    def _run_certified_round(self, result: _SolveResult) -> bool:
        """Run a round, within `result.max_iter`. Return False if the problem is ill-conditioned."""
        state = self.state
        max_count = result.max_iter - result.n_iter
        count = min(state.choose_round_length(), max_count)
        is_last = count == max_count
        is_complete = is_last or state.working_set.is_window_complete
        violation = self._run_round(count, is_complete)
        if violation is None:
            if result.n_iter == 0:
                raise ValueError("X, y or sample_weight spans too many orders of magnitude to fit")
            return False
        result.n_iter += count
        self.cooldown = 0 if is_last else self.cooldown - count
        if not is_complete:
            return True
        estimate = self._estimate_objective(result, violation)
        are_bounds_cheap = count * state.working_set.pairs.mu.size > self.problem.n**2  # beside the round
        is_forced = is_last or are_bounds_cheap or state.round_index % self.BOUND_INTERVAL_ROUNDS == 0
        is_near = estimate.infeasibility_cost <= self.MAX_INFEASIBILITY_PER_TOL * estimate.absolute_tol
        lower_error = inf
        if is_forced or is_near:
            self._update_lower_bound(result, estimate)
            lower_error = abs(estimate.objective - result.lower_bound)
            if is_forced or lower_error < estimate.absolute_tol:
                self._update_upper_bound(result, violation)
            is_steep = abs(state.nodes.slopes).max() > _MAX_REGULAR_SLOPE
            if is_steep and result.n_iter > self.STEEP_ITERATIONS + self.STEEP_POINT_UPDATES / self.problem.n:
                return False
        self._adapt_steps(estimate, violation, lower_error)
        return True

    def _estimate_objective(self, result: _SolveResult, violation: Array) -> _ObjectiveEstimate:
        problem, state = self.problem, self.state
        if problem.loss.is_pairwise:
            pairs = state.working_set.pairs
            hinge = np.maximum(2 - pairs.slack, 0)
            loss = ((pairs.high - pairs.low) * hinge - pairs.low * pairs.slack).sum() + problem.loss.floor
        else:
            r = (
                problem.residual_loss.y
                - _subtract_parts(state.planes[0])
                - _multiply_vector(problem.Z, state.delta)
            )
            r[problem.origin_index :] = 0  # The origin has no loss.
            loss = problem.residual_loss.make_two_sided().sum_losses(r)
        penalty = (state.nodes.L * self.kappa).sum()
        cost = (violation * (abs(state.c[: problem.n]) + violation / 2)).sum()
        return _ObjectiveEstimate(loss + penalty, penalty, cost, result.compute_absolute_tol(loss + penalty))

    def _update_lower_bound(self, result: _SolveResult, estimate: _ObjectiveEstimate) -> None:
        """Score ever more expensive multipliers, until one's bound is within half a tol of `estimate`."""
        error = 0.0
        for multipliers in self._generate_multipliers(self.state.working_set.get_multipliers()):
            error = estimate.objective - result.update_dual(multipliers)
            if error <= estimate.absolute_tol / 2:
                break
        if error and not self.problem.loss.is_pairwise:
            self.state.steps.balance_bound_errors(estimate.infeasibility_cost, abs(error))

    def _adapt_steps(self, estimate: _ObjectiveEstimate, violation: Array, lower_error: float) -> None:
        """Apply the step-size rules that suit the problem's loss and shape."""
        loss, n = self.problem.loss, self.problem.n
        steps, absolute_tol = self.state.steps, estimate.absolute_tol
        if loss.is_piecewise_linear:
            steps.update_final_phase(lower_error, estimate.penalty, absolute_tol)
        c_norm = 4 * abs(self.state.c[:n]).sum() + _TINY  # small if the fit interpolates
        kappa_per_point = self.kappa.min() / (n if loss.is_pairwise else min(n, c_norm))
        is_violated = violation > self.state.working_set.typical_violation
        steps.update_proximal_weights(is_violated, kappa_per_point)
        # No constant can shift it to its side of y, so the iterations overshoot.
        if self.problem.shape.homogeneous:
            margin = (absolute_tol / 4 / n) ** (1 / self.problem.residual_loss.power)
            self.side_margin = loss.side * min(absolute_tol / c_norm, margin)

    def _update_upper_bound(self, result: _SolveResult, violation: Array) -> None:
        """Score feasible functions near the iterate, in which each plane is lowered by its `violation`."""
        problem, state = self.problem, self.state
        f, slopes = state.planes

        def score_planes(values: Array, slopes: Array) -> None:
            parts = []
            for k, value in enumerate(values):
                a = problem.shape.clip_slopes(slopes[k], k)
                b = 0 * value if problem.shape.homogeneous else value - _compute_row_dots(a, problem.X)
                mask = state.working_set.is_needed[k, : problem.n]
                parts.append(_drop_inactive_pieces(_evaluate_part(a[mask], b[mask], problem.X)))
            result.update_primal(parts, state.delta.copy())

        if not problem.loss.is_pairwise:
            score_planes(f - violation, slopes)
            return
        # A divergence depends on which plane is active at each point, and the optimum puts points on kinks.
        # A small strictly convex term makes each plane the active one at its own point, beyond rounding.
        X = problem.X - problem.X.mean(axis=0)
        hyperbola = np.sqrt(4 + X**2)
        for factor in (1, 20, 60, 200, 600, 2000):
            scale = factor * (violation.mean() / X.shape[1] + 100 * _ROUNDING_RTOL)
            score_planes(f + scale * hyperbola.sum(axis=1), slopes + scale * X / hyperbola)

    def _generate_multipliers(self, multipliers: _Multipliers) -> Iterator[_Multipliers]:
        """Yield the iterate's `multipliers` made feasible: by flow balancing, then by projection."""
        problem, shape = self.problem, self.problem.shape

        def clip_c(c: Array) -> Array:
            """Project c on the domain of the loss's conjugate."""
            return c.clip(*problem.loss.prox_terms[_MIN_DUAL:])

        kappa = self.kappa[shape.max_slope == inf].min(initial=inf)  # It limits `gradient_norm`.
        min_kappa = self.MIN_KAPPA_PER_POINT
        if shape.part_count == 1 and not (problem.Z.size or problem.loss.is_piecewise_linear):
            min_kappa = self.MIN_KAPPA_PER_POINT_UNCONSTRAINED_C
            if kappa:
                yield multipliers
        elif kappa:
            yield _balance_multipliers(problem, multipliers, clip_c)

        if kappa < min_kappa * problem.n and self.cooldown <= 0:
            multipliers, step_count = _restore_dual_feasibility(
                problem, multipliers, self._compute_gradient_bounds(), clip_c
            )
            self.cooldown = self.COOLDOWN_PER_CG_STEP * step_count
            yield multipliers

    def _compute_gradient_bounds(self) -> Array:
        """Return, by node and feature, how far B may be below 0, and above it, at no cost to the bound.

        At the optimum B is -nu, whose absolute values sum to kappa, or to more under a max_slope.
        """
        shape = self.problem.shape
        allowed_signs = shape.allowed_signs[:, None]
        nu = self.state.split_parts(self.state.nodes.nu)[..., 1:]
        magnitude = np.maximum(nu[..., None] * [1, -1], 0) * allowed_signs
        scale = self.kappa / (magnitude.sum(axis=(1, 3)) + _TINY)
        scale = np.where(shape.max_slope < inf, np.maximum(scale, 1), scale)
        return np.where(allowed_signs, magnitude * scale[:, None, :, None], inf).reshape(
            -1, self.problem.d, 2
        )


class _ColumnGenerationSolver(_Solver):
    """For far more features than points. The penalty zeroes most slopes, so it solves for a few features.

    The certificate then checks all. Until it succeeds, those with the largest `gradient_norm` are added.
    """

    MIN_FEATURES = 500  # It is used with more than this, plus twice the points.
    INITIAL_FEATURES = 50  # Each step adds this many to twice the number so far.

    def refine_result(self, result: _SolveResult) -> None:
        problem = self.problem
        multipliers, columns = self.presolve.multipliers, np.zeros(0, int)
        while not result.converged and result.n_iter < result.max_iter and len(columns) < problem.d:
            priority = _compute_max_lams(problem, multipliers)
            priority[columns] = inf
            columns = priority.argsort()[-2 * len(columns) - self.INITIAL_FEATURES :]
            restricted = replace(
                problem, X=problem.X.take(columns, axis=1), shape=problem.shape.select_features(columns)
            )
            solved = _AdmmSolver(restricted).solve(
                result.lam, result.tol, result.max_iter - result.n_iter, result.log
            )
            result.n_iter += solved.n_iter
            parts = []
            for part in solved.best.parts:
                slopes = np.zeros((len(part.slopes), problem.d))
                slopes[:, columns] = part.slopes
                parts.append(part._replace(slopes=slopes))
            result.update_primal(parts, solved.best.delta)
            result.update_dual(multipliers := solved.multipliers)


# ==================================================================================================
# The interior-point method
#
# It minimises a sum of one-sided costs of residuals, by a series of weighted least-squares fits. A constraint
# is a residual that costs infinity on one side, and 0 on the other. Its steps are expensive, but their number
# depends far less on the problem's conditioning than ADMM's does.
# ==================================================================================================

_MAX_INTERIOR_STEPS = 100
_MAX_COST = 1e9  # It replaces an infinite cost, in multiples of `unit`.


def _run_interior_point(
    fit: _ArrayFunction,
    y: Array,
    cost: Any,
    power: Any,
    unit: Array,
    min_inverse_weight: Any,
    result: _SolveResult,
) -> Iterator[_ArrayPair]:
    """Yield fitted values near the optimum, each with its dual variable c, until `result` has converged.

    A residual r = y - fitted costs `cost[0] * r**power` if it is positive, and else `cost[1] * |r|**power`.
    `unit` is a typical cost for each. `fit(target, weight)` returns a weighted least-squares fit's residuals.
    Weights magnify its rounding error in c, so `min_inverse_weight` limits them.

    r is split into its positive and negative parts, `r_parts`. Each has a dual `slack`: its cost's
    derivative, minus c or plus c. At the optimum every part times its slack is 0, and each step aims those
    products at a small `barrier` value instead. Newton's method for that makes r linear in c, with slope
    `inverse_weight`.
    """
    cost = np.minimum(cost, _MAX_COST * unit)
    curvature = 2 * (power - 1) * cost
    sign = np.array([[1], [-1]])
    c = np.where(cost[1], 0, np.minimum(cost[0] / 2, unit))  # Every slack starts positive.
    r_parts = np.minimum(unit / (cost - sign * c), 1) ** (1 / power) * (30 + abs(y))
    slack = power * cost * r_parts ** (power - 1) - sign * c
    step = 0.0
    for _ in range(_MAX_INTERIOR_STEPS):
        complementarity = (r_parts * slack).sum()
        centering = max((1 - step) ** 3 / 2, 0.03)  # After a short step, aim nearer the central path.
        barrier = centering * complementarity * unit / (2 * unit.sum())
        pivot = slack + r_parts * curvature
        centering_step = (barrier - r_parts * slack) / pivot
        inverse_weight = (r_parts / pivot).sum(axis=0) + min_inverse_weight
        target = y - _subtract_parts(r_parts + centering_step) + inverse_weight * c
        residual = fit(target, 1 / inverse_weight)

        c_change = residual / inverse_weight - c
        r_change = centering_step + sign * c_change * r_parts / pivot
        slack_change = curvature * r_change - sign * c_change
        step = 0.99 / max(0.99, -(r_change / r_parts).min(), -(slack_change / slack).min())
        c = c + step * c_change
        r_parts += step * r_change
        slack += step * slack_change
        absolute_tol = result.compute_absolute_tol((cost * r_parts**power).sum())
        if complementarity < absolute_tol / 10:
            yield target - residual, c
        # In the second case, what gap remains is rounding error.
        if result.converged or complementarity < absolute_tol * _FLOAT32_RTOL:
            return


class _HybridSolver(_AdmmSolver):
    """ADMM and, if a small problem has not converged, then the interior-point method on all its pairs.

    ADMM stalls where the optimum needs steep slopes or large multipliers, as with nearly duplicate rows.
    """

    # In unknowns times nodes and features: 100 points in 2 features. A step's time grows with its square.
    MAX_DENSE_SIZE = 4e4
    MIN_INVERSE_WEIGHT = 1e-10

    def refine_result(self, result: _SolveResult) -> None:
        super().refine_result(result)
        problem, state = self.problem, self.state
        n, part_count = problem.n, problem.shape.part_count
        z = np.zeros(part_count * (n + (n + 1) * problem.d) + problem.Z.shape[1])  # the unknowns
        if (
            result.converged
            or result.max_iter < _MAX_ITER
            or len(z) * (part_count * n + problem.d) > self.MAX_DENSE_SIZE
        ):
            return
        state.start_solve(problem.Z)
        A = np.transpose([self._evaluate_terms(column)[0].copy() for column in np.eye(len(z))])
        table = self._evaluate_terms(z)
        # Leave out constant terms, slope bounds that are out of reach, and terms that cost nothing.
        keep = np.flatnonzero(A.any(axis=1) & (table[1] > -1 / _ZERO_ATOL) & (table[2] > 0))
        A = A[keep]
        _, y, *cost, power = table[:, keep]

        def fit_terms(target: Array, weight: Array) -> Array:
            """Solve for a step in z, as the residuals of a new solve would lose the digits that give c."""
            r, scale = target - A @ z, np.sqrt(weight)
            step = linalg.lstsq(A * scale[:, None], r * scale, _ROUNDING_RTOL)[0]
            z[:] += step
            return r - A @ step

        for _, c in _run_interior_point(
            fit_terms, y, cost, power, np.ones(len(A)), self.MIN_INVERSE_WEIGHT, result
        ):
            self._evaluate_terms(z)
            self._update_upper_bound(
                result, state.working_set.scan_violations(*state.planes, np.zeros(n), True, 0)
            )
            size = 2 * part_count * n * n  # The first two kinds of term are the pairs'.
            mu = np.bincount(keep, c, size)[:size].reshape(2, -1, n, n).sum(axis=0)
            part, plane, point = np.nonzero(mu)
            self.cooldown = 0
            for multipliers in self._generate_multipliers(
                _Multipliers(plane + part * n, point + part * n, mu[mu != 0])
            ):
                result.update_dual(multipliers)

    def _evaluate_terms(self, z: Array) -> Array:
        """Store z as the state's unknowns. Return the objective's terms, whose values are linear in z.

        The rows hold each term's value, target, two costs and power, as `_run_interior_point` defines them.
        """
        problem, shape, state = self.problem, self.problem.shape, self.state
        f, slopes, L, delta = unknowns = *state.planes, state.nodes.L, state.delta
        for array in unknowns:
            array.flat[:], z = np.split(z, [array.size])
        plane, point, *pair_costs = _list_permanent_pairs(problem)
        low, high = costs = np.zeros((2, problem.n, problem.n))
        costs[:, plane, point] = pair_costs
        D = f[:, None] - f[..., None] - np.einsum("pil,ijl->pij", slopes, problem.X - problem.X[:, None])
        slope_slack = (shape.allowed_signs * L[..., None])[:, None] - slopes[..., None] * [1, -1]
        terms: list[Any] = [
            (D, 0, inf, -low, 1),  # convexity, and the cost of similar pairs
            (D, 2, high - low, 0, 1),  # the cost of dissimilar pairs
            (slope_slack, 0, inf, 0, 1),
            (-L, -shape.max_slope, inf, 0, 1),
            (L, 0, self.kappa, self.kappa, 1),
        ]
        if not problem.loss.is_pairwise:
            loss = problem.residual_loss  # A side gets a margin for rounding, except at the origin.
            terms.append(
                (
                    _subtract_parts(f) + problem.Z @ delta,
                    loss.y + loss.side * _FLOAT32_RTOL * problem.design.any(axis=0),
                    loss.cost_above,
                    loss.cost_below,
                    loss.power,
                )
            )
        return np.hstack([np.reshape(np.broadcast_arrays(*term), (5, -1)) for term in terms])


# ==================================================================================================
# Curves: an exact solver for one feature
#
# For weighted least squares the optimum is a linear spline with knots at data points. It is found by support
# reduction (Groeneboom, Jongbloed and Wellner, 2008), an active-set method. A "jump" is the change of slope
# at a knot. It repeats three steps:
#
# 1. Fit the best spline for the present knots, which is a tridiagonal system. Only the two end slopes can be
#    the largest, so the penalty and the slope bounds act through multipliers p and q on those:
#    `_apply_end_multipliers`.
# 2. `_drop_knots`: if some jumps have the wrong sign, drop their knots, and go back to step 1.
# 3. `_add_knots`: the objective's derivative in a new jump at x is the weighted residuals, summed twice up to
#    x. Add the best point of each segment. If there is none, the spline is optimal.
#
# A DC curve may have jumps of either sign, so each knot stores one. Its parts' smallest penalty is kappa / 2
# * (sum of |jumps| + |first slope + last slope|).
#
# Any other loss takes a short series of such fits: see `_run_interior_point`.
# ==================================================================================================

# The rows of a curve's `workspace`.
_VALUES, _FIRST_SLOPE_RESPONSE, _LAST_SLOPE_RESPONSE, _DIAGONAL, _OFF_DIAGONAL, _NEW_JUMPS, _JUMPS, _SIGNS = (
    range(8)
)


@_make_name_unique
class _CurveObjective(NamedTuple):
    """A curve's penalty and shape. Its slopes lie from -allow_negative * L to allow_positive * L."""

    kappa: float
    max_slope: float  # the upper bound on L
    allow_positive: float
    allow_negative: float
    is_dc: bool
    jump_cost: float  # the penalty per unit of jump: kappa / 2 for a DC curve, and otherwise 0


@_compile_inline
def _solve_end_multipliers(H: tuple[float, ...], deficit: float, excess: float) -> _FloatPair:
    """Return the smallest p, q >= 0 that raise the first slope by `deficit`, and lower the last by `excess`.

    H is (first, cross, last). p raises the first slope by `first` and the last by `cross`. q lowers the first
    by `cross` and the last by `last`.
    """
    first, cross, last = H
    p = max(deficit / first, 0.0)
    q = max(excess / last, 0.0)
    determinant = first * last - cross * cross
    if excess + cross * p <= 0:
        return p, 0.0
    if deficit + cross * q <= 0 or determinant < 10 * _ROUNDING_RTOL * first * last:  # as with one segment
        return (0.0, q) if q else (p, 0.0)
    return (last * deficit + cross * excess) / determinant, (first * excess + cross * deficit) / determinant


@_compile_inline
def _compute_segment_slope(x: Array, knots: Array, v: Array, s: int) -> float:
    """Return the slope of segment s of the spline that has the values v at `knots`."""
    return (v[s + 1] - v[s]) / (x[knots[s + 1]] - x[knots[s]])


@_compile_inline
def _assemble_tridiagonal(
    x: Array, y: Array, w: Array, knots: Array, jump_cost: float, workspace: Array
) -> None:
    """Write the normal equations for the values at `knots` to `workspace`, with three right-hand sides.

    Those are the data minus `jump_cost` on the signed jumps, and a unit multiplier on each end's slope.
    """
    m = len(knots)
    v, first_response, last_response, diagonal, off_diagonal = workspace[: _OFF_DIAGONAL + 1]
    for s in range(m):
        v[s] = first_response[s] = last_response[s] = diagonal[s] = off_diagonal[s] = 0.0
    for s in range(m - 1):
        origin = x[knots[s]]
        inverse_width = 1 / (x[knots[s + 1]] - origin)
        first = cross = second = first_y = second_y = 0.0  # sums over the two knots' basis functions
        for i in range(knots[s], knots[s + 1] if s < m - 2 else len(x)):
            t = (x[i] - origin) * inverse_width
            first += w[i] * (1 - t) ** 2
            cross += w[i] * t * (1 - t)
            second += w[i] * t * t
            first_y += w[i] * y[i] * (1 - t)
            second_y += w[i] * y[i] * t
        jump_term = (
            jump_cost * (workspace[_SIGNS, knots[s]] - workspace[_SIGNS, knots[s + 1]]) * inverse_width
        )
        diagonal[s] += first
        v[s] += first_y + jump_term
        diagonal[s + 1], off_diagonal[s], v[s + 1] = second, cross, second_y - jump_term
        if s == 0:
            first_response[0], first_response[1] = -inverse_width, inverse_width
    last_response[m - 2], last_response[m - 1] = -inverse_width, inverse_width


@_compile_inline
def _solve_tridiagonal(m: int, workspace: Array) -> None:
    """Solve the system of m unknowns in `workspace` in place, by the Thomas algorithm."""
    diagonal, off_diagonal = workspace[_DIAGONAL], workspace[_OFF_DIAGONAL]
    for s in range(1, m):
        diagonal[s] = max(diagonal[s] - off_diagonal[s - 1] ** 2 / diagonal[s - 1], _TIE_RTOL * diagonal[s])
    for k in range(_VALUES, _LAST_SLOPE_RESPONSE + 1):
        for s in range(1, m):
            workspace[k, s] -= off_diagonal[s - 1] / diagonal[s - 1] * workspace[k, s - 1]
        workspace[k, m - 1] /= diagonal[m - 1]
        for s in range(m - 2, -1, -1):
            workspace[k, s] = (workspace[k, s] - off_diagonal[s] * workspace[k, s + 1]) / diagonal[s]


@_compile_inline
def _apply_end_multipliers(x: Array, knots: Array, objective: _CurveObjective, workspace: Array) -> float:
    """Add the response to the multipliers of the penalty and the slope bounds to `workspace[_VALUES]`.

    Return the multiplier of the first slope.
    """
    m = len(knots)
    v, first_response, last_response = workspace[: _LAST_SLOPE_RESPONSE + 1]
    kappa, max_slope, allow_positive, allow_negative, is_dc, jump_cost = objective
    H = (
        _compute_segment_slope(x, knots, first_response, 0),
        _compute_segment_slope(x, knots, last_response, 0),
        _compute_segment_slope(x, knots, last_response, m - 2),
    )
    first_slope = _compute_segment_slope(x, knots, v, 0)
    last_slope = _compute_segment_slope(x, knots, v, m - 2)
    if is_dc:  # One multiplier shrinks the sum of the end slopes towards 0.
        p = min(max(-(first_slope + last_slope) / (H[0] + 2 * H[1] + H[2]), -jump_cost), jump_cost)
        q, unused_kappa = -p, 0.0
    else:  # The multipliers decrease as L increases. Bisect until they sum to kappa.
        low = 1 / _HUGE
        high = min(max_slope, _HUGE)
        for remaining in range(64 if kappa else 0, -1, -1):
            L = sqrt(low * high) if remaining else high
            p, q = _solve_end_multipliers(
                H, -allow_negative * L - first_slope, last_slope - allow_positive * L
            )
            low, high = (L, high) if allow_negative * p + allow_positive * q > kappa else (low, L)
        # A constant spline does not use all of kappa. Its two ends share the remainder.
        unused_kappa = max(kappa - allow_negative * p - allow_positive * q, 0.0) / (
            allow_negative + allow_positive
        )
    for s in range(m):
        v[s] += p * first_response[s] - q * last_response[s]
    return p + unused_kappa


@_compile_inline
def _drop_knots(x: Array, knots: Array, workspace: Array, use_line_search: bool) -> int:
    """Remove the `knots` whose new jump has the wrong sign, and return how many remain.

    Dropping all of them at once is fast, but may cycle. With `use_line_search`, the last feasible jumps move
    towards the new ones only until one reaches 0. Jumps are stored by point, times their signs.
    """
    v, new, old = workspace[_VALUES], workspace[_NEW_JUMPS], workspace[_JUMPS]
    m, step_length = len(knots), 1.0
    for s in range(1, m - 1):
        i = knots[s]
        rounding_error = 10 * _TIE_RTOL * (1 / (x[i] - x[knots[s - 1]]) + 1 / (x[knots[s + 1]] - x[i]))
        new[i] = (
            workspace[_SIGNS, i]
            * (_compute_segment_slope(x, knots, v, s) - _compute_segment_slope(x, knots, v, s - 1))
            + rounding_error
        )
        if use_line_search and new[i] < 0:
            step_length = min(step_length, old[i] / (old[i] - new[i]))
    count = 1
    for s in range(1, m):
        i = knots[s]
        jump = old[i] + step_length * (new[i] - old[i])
        if s == m - 1 or new[i] >= 0 or jump > 10 * _ROUNDING_RTOL * old[i]:
            knots[count], old[i] = i, jump
            count += 1
        else:
            old[i] = 0.0
    return count


@_compile_inline
def _add_knots(
    x: Array,
    y: Array,
    w: Array,
    knots: Array,
    p: float,
    objective: _CurveObjective,
    workspace: Array,
    fitted: Array,
    new_knots: Array,
) -> int:
    """Write the spline's values to `fitted`, and old and new knots to `new_knots`. Return their number."""
    v, signs = workspace[_VALUES], workspace[_SIGNS]
    m, count = len(knots), 1
    new_knots[0] = knots[0]
    residual_sum = rounding_error = 0.0
    for s in range(m - 1):
        a, b = x[knots[s]], x[knots[s + 1]]
        slope = _compute_segment_slope(x, knots, v, s)
        double_sum = objective.jump_cost * signs[knots[s]] if s else -p
        best_gain, best, sign = 0.0, -1, 1.0
        for i in range(knots[s] if s else 0, knots[s + 1] if s < m - 2 else len(x)):
            double_sum += residual_sum * (x[i] - x[max(i - 1, knots[s])])
            gain = abs(double_sum) - objective.jump_cost * (1 + _ZERO_ATOL) if objective.is_dc else double_sum
            if w[i] > 0 and a < x[i] < b and gain > max(best_gain, rounding_error * (x[i] - a)):
                best_gain, best, sign = gain, i, copysign(1.0, double_sum)
            fitted[i] = v[s] + slope * (x[i] - a)
            residual_sum += w[i] * (y[i] - fitted[i])
            rounding_error += 10 * _TIE_RTOL * w[i]
        if best >= 0:
            new_knots[count], signs[best] = best, sign
            count += 1
        new_knots[count] = knots[s + 1]
        count += 1
    return count


@_compile_without_refcounts
def _refine_curve(
    x: Array,
    y: Array,
    w: Array,
    objective: _CurveObjective,
    m: int,
    max_steps: int,
    use_line_search: bool,
    knot_buffers: Array,
    workspace: Array,
    fitted: Array,
) -> tuple[int, int]:
    """Take up to `max_steps` steps from the knots `knot_buffers[0, :m]`. Return the new m, and the steps
    left.
    """
    knots, new_knots = knot_buffers
    for remaining in range(max_steps, 0, -1):
        _assemble_tridiagonal(x, y, w, knots[:m], objective.jump_cost, workspace)
        _solve_tridiagonal(m, workspace)
        p = _apply_end_multipliers(x, knots[:m], objective, workspace)
        count = _drop_knots(x, knots[:m], workspace, use_line_search)
        if count == m:
            count = _add_knots(x, y, w, knots[:m], p, objective, workspace, fitted, new_knots)
            if count == m:
                return m, remaining
            for s in range(count):
                knots[s] = new_knots[s]
        m = count
    return m, 0


class _SupportReduction:
    """Fits weighted least squares on a problem's sorted points, each time from the previous fit's knots."""

    STEPS_PER_CALL = 30  # few enough for a prompt KeyboardInterrupt
    MAX_CALLS = 300  # all but the first with line search

    def __init__(self, problem: _Problem, has_weight: Array):
        """Only the points in the mask `has_weight` may have a nonzero weight in `fit`."""
        self.x, self.shape = problem.X.ravel(), problem.shape
        self.workspace = np.zeros((8, len(self.x) + 1))
        self.knot_buffers = np.zeros((2, len(self.x) + 1), np.int64)
        self.end_knots = np.flatnonzero(has_weight)[[0, -1]]
        self.knot_count = self.step_count = 0

    def fit(self, y: Array, w: Array, kappa: float) -> Array:
        """Return the values f of the curve that minimises sum(w * (y - f)²) / 2 + the penalty `kappa`."""
        if self.x[self.end_knots[0]] == self.x[self.end_knots[1]]:
            return np.full(len(y), np.average(y, weights=w))
        is_dc = self.shape.part_count == 2
        allow_positive, allow_negative = self.shape.allowed_signs[0, 0]
        objective = _CurveObjective(
            kappa, self.shape.max_slope[0], allow_positive, allow_negative, is_dc, kappa / 2 if is_dc else 0.0
        )
        fitted = np.zeros(len(y))

        def refine_knots(use_line_search: bool) -> bool:
            """Take up to `STEPS_PER_CALL` steps, and return whether they reached the optimum."""
            self.knot_count, remaining = _refine_curve(
                self.x,
                y,
                w,
                objective,
                self.knot_count,
                self.STEPS_PER_CALL,
                use_line_search,
                self.knot_buffers,
                self.workspace,
                fitted,
            )
            self.step_count += self.STEPS_PER_CALL - max(remaining - 1, 0)
            return remaining > 0

        if self.knot_count > 2 and refine_knots(use_line_search=False):
            return fitted
        # Restart, as line search would drop old knots one at a time.
        self.knot_buffers[0, :2], self.knot_count = self.end_knots, 2
        self.workspace[_JUMPS] = 0
        for call in range(self.MAX_CALLS):
            knot_count, previous = self.knot_count, fitted.copy()
            if refine_knots(use_line_search=call > 0):
                break
            if call and self.knot_count >= knot_count and abs(fitted - previous).max() < _ZERO_ATOL:
                break  # Rounding error makes the steps cycle.
        return fitted


@_compile_without_refcounts
def _compute_transport_plan(
    x: Array, c: Array, has_end_multiplier: Array, plane: Array, point: Array, mu: Array, stack: Array
) -> int:
    """Write multipliers with net outflow c, for sorted x, and return their number. c is overwritten.

    Each source (c > 0) sends to the nearest unfilled sinks (c < 0) on both sides, in the fractions that make
    B = 0. With no sink left on one side it sends to the other, if `has_end_multiplier` says that a penalty or
    a bound acts on that end's slope. `stack` holds the sinks on the left.
    """
    n, count, right, stack_size = len(x), 0, 0, 0
    for i in range(n):
        if c[i] < 0:
            stack[stack_size] = i
            stack_size += 1
        while c[i] > 0:
            while stack_size and c[stack[stack_size - 1]] >= 0:
                stack_size -= 1
            while right < n and (right <= i or c[right] >= 0):
                right += 1
            a = stack[stack_size - 1] if stack_size else i
            b = right if right < n else i
            if a < i and (x[a] == x[i] or b == i and has_end_multiplier[1]):
                to_a, to_b = 1.0, 0.0
            elif b > i and (x[b] == x[i] or a == i and has_end_multiplier[0]):
                to_a, to_b = 0.0, 1.0
            elif a < i < b:
                to_a = (x[b] - x[i]) / (x[b] - x[a])
                to_b = (x[i] - x[a]) / (x[b] - x[a])
            else:
                break
            amount = min(c[i], -c[a] / to_a if to_a else inf, -c[b] / to_b if to_b else inf)
            for j, fraction in ((a, to_a), (b, to_b)):
                if fraction:
                    plane[count], point[count], mu[count] = i, j, amount * fraction
                    c[j] = 0.0 if amount == -c[j] / fraction else min(c[j] + amount * fraction, 0.0)
                    count += 1
            c[i] -= amount
    return count


_CurveIterates = Iterator[tuple[Array, Array, Array]]  # fitted values, the dual variable c, and delta


class _CurveSolver(_Solver):
    """The solver for a problem that `is_curve`. If rounding error keeps the gap above tol, ADMM continues."""

    MAX_STEPS = 100  # of backfitting

    def refine_result(self, result: _SolveResult) -> None:
        problem = self.problem
        if result.lam == 0:
            result.update_primal(*self.presolve.interpolants[-1])
        if result.best.objective > _ROUNDING_RTOL**2 * result.normalizer.baseline:
            active_set = _SupportReduction(problem, np.ones(problem.n, bool))
            method = self._run_backfitting if problem.residual_loss.is_least_squares else self._run_reweighted
            fit_curve = partial(active_set.fit, kappa=problem.shape.compute_kappa(result.lam)[0])
            for fitted, c, delta in method(fit_curve, result):
                result.update_primal(_interpolate_curve(problem, fitted), delta)
                result.update_dual(self._build_multipliers(c, result.lam))
                if result.converged:
                    break
            result.n_iter = min(active_set.step_count, result.max_iter)
        result.log.report(f"gap {result.gap:.1e}")
        if not result.converged:
            fallback = _HybridSolver(problem)
            fallback.refine_result(result)
            result.best = fallback.postprocess(result)

    def postprocess(self, result: _SolveResult) -> _PrimalSolution:
        return result.best  # It has no redundant pieces.

    def _run_backfitting(self, fit_curve: _ArrayFunction, result: _SolveResult) -> _CurveIterates:
        """For least squares, yield the curve's values, the dual variable c and delta.

        It fits the curve and the linear columns in turn, with Anderson acceleration. That is exact after a
        step per column, once the knots are fixed. With no linear columns the first fit is optimal.
        """
        loss, Z, delta = self.problem.residual_loss, self.problem.Z, 0 * result.best.delta

        sqrt_weight = np.sqrt(loss.cost_above)
        history: list[Any] = []
        for _ in range(self.MAX_STEPS):
            linear_term = _multiply_vector(Z, delta)
            fitted = fit_curve(loss.y - linear_term, 2 * loss.cost_above)
            yield fitted, loss.compute_dual_variable(fitted + linear_term), delta
            if not Z.size:
                return
            step = linalg.lstsq(
                Z * sqrt_weight[:, None], sqrt_weight * (loss.y - linear_term - fitted), None
            )[0]
            history = [*history[-len(delta) :], (delta + step, step)]
            differences = np.transpose(history[-1] - np.array(history), (1, 2, 0))
            delta = delta + step - differences[0] @ linalg.lstsq(differences[1], step, None)[0]

    def _run_reweighted(self, fit_curve: _ArrayFunction, result: _SolveResult) -> _CurveIterates:
        """For any other loss, yield the curve's values, c and an empty delta.

        The interior-point method handles only the loss, so the shape and the penalty stay exact.
        """
        loss = self.problem.residual_loss
        cost = loss.cost_above, loss.cost_below
        unit = np.minimum(*cost)
        for iterate in _run_interior_point(
            lambda y, w: y - fit_curve(y, w), loss.y, cost, loss.power, unit, _FLOAT32_RTOL / unit, result
        ):
            yield *iterate, result.best.delta

    def _build_multipliers(self, c: Array, lam: float) -> _Multipliers:
        """Return multipliers whose net outflow is c, and minus c in a second part."""
        shape, n = self.problem.shape, len(c)
        has_end_multiplier = (shape.allowed_signs[0, 0, ::-1] == 0) | (lam > 0 or shape.max_slope[0] < inf)
        by_part = []
        for part, outflow in enumerate([c, -c][: shape.part_count]):
            plane, point, stack = np.empty((3, 2 * n), np.int64)
            mu = np.empty(2 * n)
            count = _compute_transport_plan(
                self.problem.X.ravel(), outflow, has_end_multiplier, plane, point, mu, stack
            )
            by_part.append((plane[:count] + part * n, point[:count] + part * n, mu[:count]))
        multipliers = _Multipliers(*map(np.concatenate, zip(*by_part, strict=True)))
        if shape.part_count == 2:  # Rounding may have left the two parts' c unequal.
            return _balance_multipliers(self.problem, multipliers, np.copy)
        return multipliers


# ==================================================================================================
# Envelopes: the simplex method, for the greatest convex function below the points
#
# That function is the greatest at every point, so it is optimal for any loss and weights. Its value at x_i is
# a linear program with d + 1 rows: the cheapest nonnegative combination of columns that equals (x_i, 1).
#
# - Point j is the column (x_j, 1), at cost y_j.
# - A bound on slope l is the column (±e_l, 0), and costs that bound. Homogeneity is (0, ±1), at cost 0.
#
# The dual solution is the plane at x_i. Pricing finds that plane's most violated column, which is a
# max-affine query, so all the points' programs pivot together. Each starts from its own point and d
# artificial columns at level 0, which leave the basis at the first opportunity.
#
# These programs are very degenerate. A lexicographic perturbation prevents cycling. Its first direction is
# towards the centroid, which gives a vertex the plane of an inner facet of the hull, not a steep outer one.
# ==================================================================================================

_MAX_SIMPLEX_FEATURES = 24  # A row's program takes time cubic in d. Beyond this, ADMM is far faster.


def _solve_row_programs(X: Array, y: Array, shape: _Shape, rows: Array) -> tuple[Array, ...]:
    """Solve the programs of the points `rows`. Return their slopes, and their basic columns and values.

    Columns from `len(X)` on are not points. If a homogeneous program is unbounded, its plane is infeasible.
    """
    n, d = X.shape
    identity = np.eye(d + 1)
    points = np.column_stack([X, np.ones(n)])
    columns = np.vstack([points, identity, -identity, points.mean(axis=0)])
    bounds = np.column_stack([abs(shape.slope_bounds[::-1]), np.full(2, 0 if shape.homogeneous else inf)])
    costs = np.concatenate([y, *bounds, [y.mean() + 1]])  # The centroid costs too much to stay in a basis.
    columns, costs = columns[costs < inf], costs[costs < inf]
    pieces = _pack_pieces(columns[:-1], -costs[:-1])

    planes = y[rows, None] * identity[d]
    basis = np.where(identity[d], rows[:, None], -1)  # -1 is an artificial column.
    basic_values = np.tile(identity[d], (len(rows), 1))
    inverse = np.tile(identity, (len(rows), 1, 1))  # of each `pending` basis, with x measured from its point
    pending = np.arange(len(rows))
    entering = np.full(len(rows), len(costs) - 1)
    perturbation = _TIE_RTOL**2
    for pivot_count in range(50 * (d + 1)):
        column, cost, origin = columns[entering], costs[entering], X[rows[pending]]
        magnitude = abs(column) + 1
        violation = _compute_row_dots(planes[pending], column) - cost
        tolerance = _TIE_RTOL * (_compute_row_dots(abs(planes[pending]), magnitude) + abs(cost))

        column[:, :d] -= column[:, d:] * origin
        direction = np.einsum("ikl,il->ik", inverse, column)
        direction *= abs(direction) > _ROUNDING_RTOL * np.einsum("ikl,il->ik", abs(inverse), magnitude)
        ratio = np.divide(
            basic_values[pending], direction, out=np.full(magnitude.shape, inf), where=direction > 0
        )
        ratio = np.where((direction != 0) & (basis[pending] < 0), -abs(direction), ratio)
        step = np.maximum(ratio.min(axis=1), 0)
        keep = np.flatnonzero((step < inf) & ((violation > tolerance) | (pivot_count == 0)))
        if len(keep) == 0:
            break

        pending, direction, inverse = pending[keep], direction[keep], inverse[keep]
        leaving = ratio[keep].argmin(axis=1)
        pivot = np.arange(len(keep)), leaving
        pivot_row = inverse[pivot] / direction[pivot][:, None]
        update = direction[:, :, None] * pivot_row[:, None]
        inverse -= update
        inverse *= abs(inverse) > _ROUNDING_RTOL * abs(update)  # Exact zeros must stay exact.
        inverse[pivot] = pivot_row
        pivot_row[:, d] -= _compute_row_dots(pivot_row[:, :d], origin[keep])
        planes[pending] -= violation[keep, None] * pivot_row
        basic_values[pending] = np.maximum(basic_values[pending] - step[keep, None] * direction, 0)
        basic_values[pending, leaving] = step[keep] + perturbation
        basis[pending, leaving] = entering[keep]
        perturbation /= 10
        entering = _evaluate_max_affine(pieces, planes[pending])[1][:, 0]
    return planes[:, :d], basis, basic_values


def _compute_envelope(X: Array, y: Array, shape: _Shape) -> tuple[_Part, _Multipliers]:
    """Return the greatest function of `shape` below y, and each point's weights on those that support it."""
    n, d = X.shape
    batches = np.array_split(np.arange(n), n * (d + 1) ** 2 // 10**7 + 1)  # They limit the memory.
    solutions = [_solve_row_programs(X, y, shape, rows) for rows in batches]
    slopes, basis, basic_values = map(np.concatenate, zip(*solutions, strict=True))
    slopes = shape.clip_slopes(slopes[_find_distinct_rows(np.sort(basis))[0]], 0)
    intercepts = 0 * slopes[:, 0] if shape.homogeneous else -_MaxAffine(X, -y)(slopes)[0]
    plane, slot = np.nonzero((basis >= 0) & (basis < n))
    weights = _Multipliers(plane, basis[plane, slot], basic_values[plane, slot])
    return _drop_inactive_pieces(_evaluate_part(slopes, intercepts, X)), weights


class _EnvelopeSolver(_HybridSolver):
    """For a fit below y with no linear columns. It is exact at lam = 0, and otherwise ADMM takes over."""

    def refine_result(self, result: _SolveResult) -> None:
        problem, shape, loss = self.problem, self.problem.shape, self.problem.residual_loss
        if result.lam == 0:
            # A margin in each row keeps rounding error on the feasible side. A shift would dominate a small
            # y.
            margin = _ZERO_ATOL * abs(loss.y) + _ROUNDING_RTOL * np.sqrt(_compute_squared_norms(problem.X))
            part, (plane, point, weight) = _compute_envelope(problem.X, loss.y - margin, shape)
            result.update_primal([part], result.best.delta)

            r = np.maximum(loss.y - part.values, 0)
            c = loss.power * loss.get_costs(r) * r ** (loss.power - 1)
            mu = weight * c[plane]
            if shape.homogeneous:  # Each plane also has a pair with the origin, so that its outflow is c.
                mu = np.append(mu, c - _sum_by_node(plane, mu, len(c)))
                plane = np.append(plane, np.arange(len(c)))
                point = np.append(point, np.full(len(c), problem.origin_index))
            has_slope_bound = (shape.allowed_signs[0] == 0) | (shape.max_slope[:, None] < inf)
            gradient_bounds = np.tile(np.where(has_slope_bound, inf, 0), (len(c), 1, 1))
            result.update_dual(
                _restore_dual_feasibility(problem, _Multipliers(plane, point, mu), gradient_bounds, np.copy)[
                    0
                ]
            )
        super().refine_result(result)


def _make_solver(problem: _Problem) -> _Solver:
    """Return the fastest solver that applies to `problem`."""
    if problem.d > _ColumnGenerationSolver.MIN_FEATURES + 2 * problem.n and not problem.loss.is_pairwise:
        return _ColumnGenerationSolver(problem)
    if problem.is_curve:
        return _CurveSolver(problem)
    is_envelope = problem.loss.side < 0 and not problem.Z.size and problem.d <= _MAX_SIMPLEX_FEATURES
    return _EnvelopeSolver(problem) if is_envelope else _HybridSolver(problem)


# ==================================================================================================
# Nonlinear least squares, for smooth fits and for compression
#
# A `_LeastSquaresModel` is a family of convex functions with parameters theta, and the rows to fit.
# `_run_levenberg_marquardt` finds theta. The loss is not convex in theta, so these fits are local optima, and
# none is certified.
# ==================================================================================================


_JACOBIAN_ROWS = 8192  # Gauss-Newton matrices are estimated from this many rows.


_SoftPieces = tuple[Array, float]  # W, whose rows are pieces, and the softness T


class _FitRows(NamedTuple):
    """Weighted rows, and the bounds `low` and `high` on a piece: on each slope, then on its intercept.

    Jacobians use the first `_JACOBIAN_ROWS` rows, so if there are more they must be shuffled.
    """

    X: Array
    design: Array  # the transposed design matrix, with a column (x, 1) per row
    y: Array
    weight: Array
    low: Array
    high: Array


def _make_fit_rows(X: Array, *fields: Array) -> _FitRows:
    """Return the rows X, with their design matrix and the remaining `fields`."""
    return _FitRows(X, np.vstack([X.T, np.ones(len(X))]), *fields)


class _ModelState(NamedTuple):
    """A model's parameters, and what `evaluate` computed from them."""

    theta: Array  # (blocks, parameters): the blocks are independent
    r: Array  # the residuals
    cache: Array  # for the derivatives: the active pieces, the softmax weights, or the Jacobian
    negative_gradient: Array = _EMPTY  # minus half the loss's gradient


@dataclass
class _LeastSquaresModel:
    rows: _FitRows

    @abstractmethod
    def evaluate(self, theta: Array) -> _ModelState: ...

    def get_bounds(self, theta: Array) -> Any:
        """Return the lower and upper bounds on `theta`, as a pair of arrays or numbers."""
        return self.rows.low, self.rows.high

    def compute_loss(self, state: _ModelState) -> float:
        return self.rows.weight @ state.r**2

    compute_objective = compute_loss  # Subclasses add penalties.

    @abstractmethod
    def build_normal_equations(self, state: _ModelState) -> _ArrayPair:
        """Return, by block, half the objective's Gauss-Newton matrix, and minus half its gradient."""


def _add_damping(H: Array, is_at_bound: Array, damping: float) -> Array:
    """Return H plus `damping` on its diagonal, and a huge value that fixes parameters at a bound."""
    H = H.copy()
    diagonal = np.einsum("bii->bi", H)
    diagonal += np.where(is_at_bound, _HUGE, damping + _ROUNDING_RTOL * diagonal)
    return H


def _run_levenberg_marquardt(
    model: _LeastSquaresModel,
    state: _ModelState,
    damping: float,
    max_steps: int,
    min_decrease: float,
    max_ratio: float = 1.0,
) -> tuple[_ModelState, float, bool]:
    """Take up to `max_steps` projected Levenberg-Marquardt steps from `state`, within the model's bounds.

    A step may multiply the objective by at most `max_ratio`. Return the last state, the damping to continue
    with, and whether it converged: no step was accepted, or one's relative decrease was at most
    `min_decrease`.
    """
    low, high = model.get_bounds(state.theta)
    objective = model.compute_objective(state)
    for _ in range(max_steps):
        H, negative_gradient = model.build_normal_equations(state)
        is_at_bound = np.where(negative_gradient > 0, high - state.theta, state.theta - low) <= _ZERO_ATOL
        for _ in range(12):
            step = linalg.solve(_add_damping(H, is_at_bound, damping), negative_gradient[..., None])[..., 0]
            proposal = model.evaluate((state.theta + step).clip(low, high))
            new_objective = model.compute_objective(proposal)
            if new_objective <= max_ratio * objective:
                break
            damping = min(4 * damping, 1 / _ROUNDING_RTOL)
        else:
            return state, damping, True
        decrease = objective - new_objective
        state, objective = proposal, new_objective
        damping = max(damping / 3, _TIE_RTOL * len(state.r))
        if decrease <= min_decrease * objective:
            return state, damping, True
    return state, damping, False


class _MaxAffineModel(_LeastSquaresModel):
    """The maximum of theta·z. Each row of theta is a piece, and a block of its own."""

    def evaluate(self, theta: Array) -> _ModelState:
        values, active_piece = _MaxAffine(theta[:, :-1], theta[:, -1])(self.rows.X)
        return _ModelState(theta, self.rows.y - values, active_piece)

    def build_normal_equations(self, state: _ModelState) -> _ArrayPair:
        order = state.cache.argsort(kind="stable")
        ends = state.cache[order].searchsorted(np.arange(1, len(state.theta)))
        table = np.vstack([self.rows.design, state.r]) * np.sqrt(self.rows.weight)
        products = np.array([run @ run.T for run in np.split(table.take(order, axis=1), ends, axis=1)])
        return products[:, :-1, :-1], products[:, -1, :-1]


@dataclass
class _PenalizedModel(_LeastSquaresModel):
    """A model of one block, whose objective is the loss plus `alpha` times its roughness."""

    alpha: float = 0.0
    noise_variance: float = 0.0  # of a row's error, as last estimated

    MAX_ALPHA_PER_ROW = 1.0

    def compute_jacobian(self, state: _ModelState) -> Array:
        """Return a new array of the fitted values' derivatives: shape (parameters, rows sampled)."""
        return state.cache.copy()

    @abstractmethod
    def compute_roughness(self, theta: Array) -> float: ...

    @abstractmethod
    def build_penalty_equations(self, theta: Array) -> _ArrayPair:
        """Return the penalty's terms in `build_normal_equations`."""

    @abstractmethod
    def get_pieces(self, state: _ModelState) -> _SoftPieces:
        """Return W and T, for which the function is T * log(sum(exp(W·z / T)))."""

    def compute_objective(self, state: _ModelState) -> float:
        return self.compute_loss(state) + self.alpha * self.compute_roughness(state.theta)

    def _compute_weighted_jacobian(self, state: _ModelState) -> Array:
        """Return the Jacobian J, scaled so that J·Jᵀ estimates the Gauss-Newton matrix of all the rows."""
        J = self.compute_jacobian(state)
        J *= np.sqrt(self.rows.weight[:_JACOBIAN_ROWS] * len(state.r) / J.shape[1])
        return J

    def build_normal_equations(self, state: _ModelState) -> _ArrayPair:
        J = self._compute_weighted_jacobian(state)
        H, negative_gradient = self.build_penalty_equations(state.theta)
        return (J @ J.T + H)[None], (state.negative_gradient + negative_gradient)[None]

    def estimate_hyperparameters(self, state: _ModelState, damping: float) -> tuple[float, float, float]:
        """Return the linearised fit's score, and new estimates of alpha and the noise variance.

        The score is the geometric mean of two estimates of a new row's loss: leave-one-out, which detects a
        fit to a few noisy rows of high leverage, and generalised cross-validation, which has less variance.
        Dividing that by `residual_fraction`² penalises a parameter about as BIC does. Alpha follows the
        evidence rule of MacKay (1992): the penalty equals one noise variance for each effective parameter.
        """
        theta, n = state.theta, len(state.r)
        low, high = self.get_bounds(theta)
        is_at_bound = np.minimum(high - theta, theta - low) <= _ZERO_ATOL
        J = self._compute_weighted_jacobian(state)
        H = J @ J.T + self.build_penalty_equations(theta)[0]
        inverse = linalg.inv(_add_damping(H[None], is_at_bound, damping + _TIE_RTOL))[0]
        leverage = np.einsum("ki,ki->i", inverse @ J, J) * J.shape[1] / n
        residual_fraction = max(1 - leverage.mean(), 0.1)  # of the rows' degrees of freedom
        noise_variance = self.compute_loss(state) / n / residual_fraction

        squares = (self.rows.weight * state.r**2)[:_JACOBIAN_ROWS] + _TINY
        leave_one_out_ratio = np.average(np.maximum(1 - leverage, 0.1) ** -2, weights=squares)
        score = max(sqrt(leave_one_out_ratio) * noise_variance / residual_fraction**2, _ROUNDING_RTOL)

        # About so many are unpenalised: a plane's, and the size, position and width of a peak of curvature.
        penalized_count = max(n * leverage.mean() - len(self.rows.design) - 3, 0.5)
        alpha = noise_variance * penalized_count / (self.compute_roughness(theta) + _TINY)
        return score, alpha, noise_variance


def _compute_log_sum_exp(heights: Array, T: float) -> _ArrayPair:
    """Return T * log(sum(exp(heights / T))) for each column, and the softmax, which overwrites `heights`."""
    maximum = heights.max(axis=0)
    heights -= maximum
    np.maximum(heights, -100 * T, out=heights)  # Lower terms are negligible, and dividing them may overflow.
    heights /= T
    total = np.exp(heights, out=heights).sum(axis=0)
    heights /= total
    return maximum + T * np.log(total), heights


@dataclass
class _LogSumExpModel(_PenalizedModel):
    """T * log(mean(exp(W·z / T))). The parameters are W, whose rows are pieces, and then log T.

    The roughness is the sum of squares of the slopes about their mean, over T, which approximates the
    curvature. The mean slope has a small ridge penalty too.
    """

    softness_range: _FloatPair = (1e-4, 3.0)  # the range of T

    @staticmethod
    def pack_parameters(W: Array, T: float) -> Array:
        return np.append(W, math.log(T))[None]

    def unpack_parameters(self, theta: Array) -> _SoftPieces:
        return theta[0, :-1].reshape(-1, len(self.rows.design)), math.exp(theta[0, -1])

    def get_pieces(self, state: _ModelState) -> _SoftPieces:
        W, T = self.unpack_parameters(state.theta.copy())
        W[:, -1] -= T * math.log(len(W))
        return W, T

    def get_bounds(self, theta: Array) -> Any:
        bounds = np.tile([self.rows.low, self.rows.high], theta.size // len(self.rows.design))
        return np.column_stack([bounds, np.log(self.softness_range)])

    def evaluate(self, theta: Array) -> _ModelState:
        W, T = self.unpack_parameters(theta)
        r = self.rows.y.copy()
        negative_gradient = np.zeros(theta.size)
        # In reverse, so that the softmax of the Jacobian's rows remains.
        for first in reversed(range(0, len(r), _JACOBIAN_ROWS)):
            batch = slice(first, first + _JACOBIAN_ROWS)
            design = self.rows.design[:, batch]
            heights = W @ design
            values, softmax = _compute_log_sum_exp(heights.copy(), T)
            values -= T * math.log(len(W))
            r[batch] -= values
            softness_derivative = values - np.einsum("ki,ki->i", softmax, heights)
            weighted_residual = self.rows.weight[batch] * r[batch]
            negative_gradient += np.append(
                softmax @ (design * weighted_residual).T, softness_derivative @ weighted_residual
            )
        return _ModelState(theta, r, np.vstack([softmax, softness_derivative]), negative_gradient)

    def compute_jacobian(self, state: _ModelState) -> Array:
        softmax, softness_derivative = state.cache[:-1], state.cache[-1]
        J = np.empty((state.theta.size, len(softness_derivative)))
        np.multiply(
            softmax[:, None],
            self.rows.design[:, :_JACOBIAN_ROWS],
            out=J[:-1].reshape(len(softmax), -1, J.shape[1]),
        )
        J[-1] = softness_derivative
        return J

    def _center_slopes(self, theta: Array) -> tuple[Array, Array, float]:
        """Return the mean slope, each piece's slope minus that, and T. Intercepts are replaced by 0."""
        slopes, T = self.unpack_parameters(theta.copy())
        slopes[:, -1] = 0
        mean = slopes.mean(axis=0)
        return mean, slopes - mean, T

    def compute_roughness(self, theta: Array) -> float:
        _, deviations, T = self._center_slopes(theta)
        return (deviations**2).sum() / T

    def compute_objective(self, state: _ModelState) -> float:
        mean = self._center_slopes(state.theta)[0]
        return super().compute_objective(state) + self.noise_variance * (mean @ mean)

    def build_penalty_equations(self, theta: Array) -> _ArrayPair:
        mean, deviations, T = self._center_slopes(theta)
        K, D = deviations.shape
        penalty_weight = self.alpha / T
        sum_of_squares = (deviations**2).sum()
        H = np.zeros((theta.size, theta.size))
        feature = np.arange(D - 1)
        by_piece = H[:-1, :-1].reshape(K, D, K, D)
        by_piece[:, feature, :, feature] = penalty_weight * (np.eye(K) - 1 / K) + self.noise_variance / K**2
        H[-1] = H[:, -1] = penalty_weight * np.append(-deviations / 2, sum_of_squares / 4)
        return H, np.append(
            -penalty_weight * deviations - self.noise_variance / K * mean, penalty_weight * sum_of_squares / 2
        )

    def split_pieces(self, state: _ModelState, piece_count: int) -> Array:
        """Return theta for `piece_count` pieces, by splitting those whose split most reduces the loss.

        Splitting a piece into W ± v adds about activation * (v·z)² / 2T, where the activation is its softmax
        weight. The v that best correlates with the residuals is an eigenvector, and least squares gives its
        length.
        """
        W, T = self.unpack_parameters(state.theta)
        _, design, _, weight, low, high = self.rows
        design, weight, r = design[:, :_JACOBIAN_ROWS], weight[:_JACOBIAN_ROWS], state.r[:_JACOBIAN_ROWS]
        gains = np.empty(len(W))
        perturbations = np.empty_like(W)
        for k, activation in enumerate(state.cache[:-1]):
            weighted = design * (activation * weight)
            gram = weighted @ design.T
            # A slope near its bound can't be split, so the ridge keeps v out of that direction.
            margin = np.minimum(W[k] - low, high - W[k]) + _ZERO_ATOL
            whiten = linalg.inv(
                linalg.cholesky(gram + np.diag(1 + (_ZERO_ATOL + 0.1 / margin) * gram.diagonal()))
            )
            v = linalg.eigh(whiten @ (weighted * r) @ design.T @ whiten.T)[1][:, -1] @ whiten
            basis = activation * (v @ design) ** 2
            correlation = max((weight * r) @ basis, _ROUNDING_RTOL)
            squared_norm = weight @ basis**2 + _ROUNDING_RTOL
            gains[k] = correlation**2 / squared_norm
            perturbations[k] = v * copysign(sqrt(2 * T * correlation / squared_norm), v.sum())
        chosen = gains.argsort(kind="stable")[-(piece_count - len(W)) :]
        new_W = np.vstack([W, W[chosen] + perturbations[chosen]])
        new_W[chosen] -= perturbations[chosen]
        new_W[np.r_[chosen, len(W) : piece_count], -1] -= T * math.log(2)
        new_W[:, -1] += T * math.log(piece_count / len(W))
        return self.pack_parameters(new_W.clip(low, high), T)


def _integrate_curvature(u: Array, knots: Array, curvature: Array) -> _ArrayPair:
    """Return the slopes and values at u of curves whose value and slope are 0 at u = 0, the first knot.

    Each row of `curvature` has a curve's second derivative at the `knots`. That is linear between them, and
    constant beyond.
    """
    grid, index = np.unique(np.append(u, knots), return_inverse=True)
    second_derivative = np.array([np.interp(grid, knots, row) for row in curvature])
    step, left, right = np.diff(grid), second_derivative[:, :-1], second_derivative[:, 1:]
    origin = index[len(u), None]
    slope, value = np.zeros((2, *second_derivative.shape))
    slope[:, 1:] = (step * (left + right) / 2).cumsum(axis=1)
    slope -= slope[:, origin]
    value[:, 1:] = (step * slope[:, :-1] + step**2 * (2 * left + right) / 6).cumsum(axis=1)
    value -= value[:, origin]
    return slope[:, index[: len(u)]], value[:, index[: len(u)]]


@dataclass(kw_only=True)
class _SplineModel(_PenalizedModel):
    """A convex cubic spline of one feature, whose curvature at its knots is proportional to exp(g).

    The roughness is made of differences of g, so it does not depend on the curvature's scale. It is 0 for a
    parabola, and fits 1 / x as well at its flat end as at its steep one. The parameters are the first value,
    the first slope and then g, but `evaluate` solves for the first two: variable projection (Golub and
    Pereyra, 1973).

    The objective includes a log barrier on the unused fraction of the allowed range of slopes. Without it, a
    sharp turn at one end fits a single noisy row at almost no cost.
    """

    knots: Array  # measured from the first row
    basis: Array  # (knots, rows): curves whose slopes increase from 0 to 1, each around one knot
    widths: Array  # by knot: the increase in slope per unit of curvature there
    difference_matrix: Array  # the roughness is |difference_matrix·g|²

    MAX_ALPHA_PER_ROW = 1e4
    BARRIER_WEIGHT = 2  # in noise variances

    @staticmethod
    def create(rows: _FitRows, knots: Array, alpha: float) -> _SplineModel:
        K = len(knots)
        slopes, values = _integrate_curvature(rows.X[:, 0] - rows.X.min(), knots, np.eye(K))
        widths = slopes.max(axis=1)
        # First, second and third differences of g. The third is 0 for a Gaussian-shaped curvature.
        differences = [0.004 * K ** (k - 0.5) * np.diff(np.eye(K), k, axis=0) for k in (1, 2, 3)]
        return _SplineModel(
            rows,
            alpha,
            knots=knots,
            basis=values / widths[:, None],
            widths=widths,
            difference_matrix=np.vstack(differences),
        )

    @property
    def slope_range(self) -> float:
        return self.rows.high[0] - self.rows.low[0] + _TINY

    def _compute_slope_increments(self, theta: Array) -> Array:
        """Return each knot's increase in slope, scaled so that their sum is under `slope_range`."""
        increments = np.exp(theta[0, 2:]) * self.widths
        return increments / (1 + increments.sum() / self.slope_range)

    def get_bounds(self, theta: Array) -> Any:
        return -100, 100  # exp(g) must not overflow. `evaluate` replaces the other two parameters.

    def evaluate(self, theta: Array) -> _ModelState:
        X, _, y, weight, low, high = self.rows
        u = X[:, 0] - X.min()
        fraction = weight / weight.sum()
        centered = u - fraction @ u
        # The inner product of any values with this is their least-squares slope.
        trend_weights = fraction * centered / (fraction @ centered**2)

        increments = self._compute_slope_increments(theta)
        curved = increments @ self.basis
        J = increments[:, None] * (self.basis - curved / self.slope_range)
        free_slope = (y - curved) @ trend_weights
        first_slope = max(min(free_slope, high[0] - increments.sum()), low[0])
        if first_slope == free_slope:
            J -= np.outer(J @ trend_weights, u)
        elif first_slope < free_slope:  # The last slope is at its bound, so any increment lowers the first.
            J -= np.outer(increments * (1 - increments.sum() / self.slope_range), u)
        J = np.vstack(
            [np.ones(len(u)), centered if first_slope == free_slope else 0 * u, J - (J @ fraction)[:, None]]
        )
        r = y - curved - first_slope * u
        first_value = fraction @ r
        return _ModelState(
            np.append([first_value, first_slope], theta[0, 2:])[None],
            r - first_value,
            J,
            J @ (weight * (r - first_value)),
        )

    def compute_roughness(self, theta: Array) -> float:
        return ((self.difference_matrix @ theta[0, 2:]) ** 2).sum()

    def compute_objective(self, state: _ModelState) -> float:
        barrier = np.log1p(np.exp(state.theta[0, 2:]) @ self.widths / self.slope_range)
        return super().compute_objective(state) + 2 * self.BARRIER_WEIGHT * self.noise_variance * barrier

    def build_penalty_equations(self, theta: Array) -> _ArrayPair:
        H = np.zeros((theta.size, theta.size))
        H[2:, 2:] = self.alpha * self.difference_matrix.T @ self.difference_matrix
        fractions = np.append([0, 0], self._compute_slope_increments(theta) / self.slope_range)
        # It also bounds the Hessian.
        barrier_gradient = self.BARRIER_WEIGHT * self.noise_variance * fractions
        return H + np.diag(barrier_gradient), -H @ theta[0] - barrier_gradient

    def compute_curvature(self, theta: Array) -> Array:
        """Return the second derivative at the knots."""
        return self._compute_slope_increments(theta) / self.widths

    def evaluate_curve(self, u: Array, theta: Array) -> _ArrayPair:
        """Return the slopes and values at distances u from the first row."""
        (slopes,), (values,) = _integrate_curvature(u, self.knots, self.compute_curvature(theta)[None])
        first_value, first_slope = theta[0, :2]
        return first_slope + slopes, first_value + first_slope * u + values

    def get_pieces(self, state: _ModelState) -> _SoftPieces:
        """Return enough tangents that the error of their log-sum-exp is far below the noise, and its T."""
        for count in (100, 200, 400, 800, 1600):
            W, T = self._compute_tangents(state.theta, count)
            error = _compute_log_sum_exp(W @ self.rows.design, T)[0] + state.r - self.rows.y
            if abs(error).max() < sqrt(self.noise_variance / len(error)) / 10 + _FLOAT32_RTOL:
                break
        return W, T

    def _compute_tangents(self, theta: Array, count: int) -> _SoftPieces:
        """Return T and tangents that are evenly spaced in `arc_length`, the integral of sqrt(curvature).

        Then slope step times x step is the same everywhere. With that as T, their log-sum-exp has no ripple,
        and by Laplace's method it is the curve plus T * log(2 pi) / 2. Near a kink its error is about T.
        There are `count` tangents within the data, and more beyond, as far as the slope is within its bounds.
        """
        knots, curvature = self.knots, self.compute_curvature(theta)
        edges = np.concatenate([[-knots[-1] / 4], knots, [1.25 * knots[-1]]])
        u = np.linspace(edges[:-1], edges[1:], 64, endpoint=False, axis=1).ravel()
        density = np.sqrt(np.interp((u[1:] + u[:-1]) / 2, knots, curvature))
        arc_length = np.append(0, (density * np.diff(u)).cumsum())
        start, end = np.interp([0, knots[-1]], u, arc_length)
        step = (end - start) / count + _ZERO_ATOL
        contact = np.unique(
            np.interp(start + step * np.arange(-count // 4, count + count // 4), arc_length, u)
        )

        slopes, values = self.evaluate_curve(contact, theta)
        T = step**2
        intercepts = values - slopes * (contact + self.rows.X.min()) - T * math.log(2 * math.pi) / 2
        W = np.column_stack([slopes, intercepts])
        clipped = W.clip(self.rows.low, self.rows.high)
        return clipped[abs(W - clipped)[:, 0] <= _ZERO_ATOL], T


# ==================================================================================================
# Fitted functions
# ==================================================================================================


class _JsonSerializable(_VersionedPickle):
    """Converts a fitted function's dataclass to and from a dict of JSON values."""

    def to_dict(self: Any) -> _ByName:
        """The function as strict JSON values, for `json.dumps`. `from_dict` restores it bit for bit.

        The keys are "format" (1), "type" (the class's name) and the attributes. An infinite ``slope_limit``
        is null. To evaluate it in another language, let ``h[k] = slopes[k]·x + intercepts[k]``, with x in the
        order of "feature_names", and let ``sign`` be -1 if "concave" is true, else 1. Then:

        - a ConvexFunction is ``sign * max(sign * h)``;
        - a SmoothFunction is ``sign * softness * log(sum(exp(sign * h / softness)))``, in which the largest
          exponent must be factored out;
        - a DCFunction is "plus" less "minus", each a ConvexFunction with no "format" or "type".
        """
        values = {"format": 1, "type": type(self).__name__} | asdict(self)
        try:
            text = json.dumps(values, default=lambda array: array.tolist())
            return json.loads(text, parse_constant={"Infinity": None}.__getitem__)
        except (AttributeError, KeyError) as error:
            raise ValueError(f"JSON needs feature_names that are text or finite numbers: {error}") from None

    @classmethod
    def from_dict(cls: type[_T], data: Mapping[str, Any]) -> _T:
        """Invert `to_dict`. An unknown format or a malformed dict raises a ValueError."""
        try:
            values = dict(data)
            header = values.pop("format"), values.pop("type")
            if header != (1, cls.__name__):
                raise ValueError(
                    f"its format and type are {header}, but this version reads {1, cls.__name__}"
                )
            function = _decode_json(cls, values)
            if function.to_dict() != data:
                raise ValueError("an entry is missing, or has the wrong type or shape")
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise ValueError(f"data is not a result of {cls.__name__}.to_dict: {error!r}") from None
        return function


def _decode_json(kind: Any, values: _ByName) -> Any:
    """Return the dataclass `kind` with the JSON `values` as its fields."""
    fields = {}
    for name, value in values.items():
        if value is None:
            value = inf if name == "slope_limit" else None
        elif name in ("plus", "minus", "info"):
            value = _decode_json(FitInfo if name == "info" else ConvexFunction, value)
        elif name == "feature_names":
            value = [tuple(label) if isinstance(label, list) else label for label in value]
        else:
            _check_float_array(value, name)
        fields[name] = tuple(value) if isinstance(value, list) else value
    return kind(**fields)


def _create_axes(panel_count: int) -> Array:
    """Return `panel_count` axes in a new figure, in rows of up to four."""
    import matplotlib.pyplot as plt

    row_count = -(-panel_count // 4)
    column_count = -(-panel_count // row_count)
    size = (3 * column_count, 2.6 * row_count) if panel_count > 1 else None
    figure, grid = plt.subplots(
        row_count, column_count, squeeze=False, sharey=True, figsize=size, layout="constrained"
    )
    for unused_axes in grid.ravel()[panel_count:]:
        figure.delaxes(unused_axes)
    return grid.ravel()[:panel_count]


class _Plottable:
    """Gives a fitted function its `plot` method."""

    __call__: Callable[..., Any]

    def plot(self, X: ArrayLike, y: ArrayLike | None = None, ax: Any = None, label: str | None = None) -> Any:
        """Draw the function over the range of X, with the data, and return the matplotlib axes.

        One feature gives a curve and two give contours. More give an array of axes: a slice along
        each feature, with the others at their medians, and with the residuals drawn around it.
        Those points are partial residuals, although the axis has y's name.
        `label` names the curve in a legend, or the colour bar. Axes keep names that they already have.
        """
        _check_row_order(X=X, y=y)
        reference: Any = getattr(self, "plus", self)  # It has the features.
        rows = _check_matrix(reference._check_rows(X)[0])
        n, d = rows.shape
        fitted = self(rows)
        target = fitted if y is None else _check_row_values(y, "y", rows)
        names = [str(name) for name in reference.feature_names or [f"x{k}" for k in range(d)]]
        y_label = str((_get_feature_names(y) or ["f(x)"])[0])
        panel_count = 1 if d == 2 else d
        axes = _create_axes(panel_count) if ax is None else np.ravel(ax)
        if len(axes) != panel_count:
            raise ValueError(f"ax must hold {panel_count} axes for {d} features, got {len(axes)}")
        grid = np.linspace(rows.min(axis=0), rows.max(axis=0), 150 if d == 2 else 600)
        marker_style = {"s": np.clip(2000 / n, 8, 36), "zorder": 3 if n < 100 else 1}

        if d == 2:
            (panel,) = axes
            u, v = np.meshgrid(*grid.T)
            contours = panel.contourf(u, v, self(np.c_[u.ravel(), v.ravel()]).reshape(u.shape), levels=12)
            panel.scatter(
                *rows.T, c=target, norm=contours.norm, edgecolors="w", clip_on=False, **marker_style
            )
            panel.figure.colorbar(contours, ax=panel, label=label or y_label)
            panel.set(xlabel=panel.get_xlabel() or names[0], ylabel=panel.get_ylabel() or names[1])
            return panel

        median = np.median(rows, axis=0)
        for k, panel in enumerate(axes):
            is_varied = np.arange(d) == k
            if y is not None:
                partial_residuals = self(np.where(is_varied, rows, median)) + target - fitted
                panel.scatter(
                    rows[:, k],
                    partial_residuals,
                    color="0.25" if n < 100 else "0.65",
                    linewidths=0,
                    **marker_style,
                )
            panel.plot(grid[:, k], self(np.where(is_varied, grid, median)), linewidth=2, label=label)
            panel.set_xlabel(panel.get_xlabel() or names[k])
        axes[0].set_ylabel(axes[0].get_ylabel() or y_label)
        return axes if d > 1 else axes[0]


class _AffinePieces(_JsonSerializable, _Plottable):
    """The base class of `ConvexFunction` and `SmoothFunction`."""

    slopes: Array
    intercepts: Array
    concave: bool
    feature_names: _OptionalNames

    _transient = ("_maximum", "_solver_state")

    def __post_init__(self) -> None:
        slopes = _check_matrix(self.slopes, "slopes").copy()
        intercepts = np.atleast_1d(_check_float_array(self.intercepts, "intercepts")).copy()
        if intercepts.shape != slopes.shape[:1]:
            raise ValueError(f"slopes has shape {slopes.shape}, but intercepts {intercepts.shape}")
        names = None if self.feature_names is None else tuple(self.feature_names)
        if names is not None and len(names) != slopes.shape[1]:
            raise ValueError(f"slopes has shape {slopes.shape}, but feature_names is {names}")
        slopes.flags.writeable = intercepts.flags.writeable = False
        concave = _check_bool(np.asarray(self.concave).tolist(), "concave")
        vars(self).update(slopes=slopes, intercepts=intercepts, concave=concave, feature_names=names)

    @property
    def _sign(self) -> float:
        return -1.0 if self.concave else 1.0

    @property
    def _names(self) -> Sequence[Hashable]:
        return self.feature_names or range(self.slopes.shape[1])

    def _check_rows(self, X: ArrayLike, name: str = "X") -> tuple[Array, bool]:
        return _check_queries(X, self.slopes.shape[1], self.feature_names, name)

    @abstractmethod
    def _compute_values(self, rows: Array) -> Array: ...

    @abstractmethod
    def _compute_slopes(self, rows: Array) -> Array: ...

    @_cached_property
    def _maximum(self) -> _MaxAffine:
        self.slopes.flags.writeable = self.intercepts.flags.writeable = False  # also once unpickled
        return _MaxAffine(self._sign * self.slopes, self._sign * self.intercepts)

    def _evaluate_point(self, X: Any, gradient: Array) -> float:
        """The fast path for an optimiser's queries: the value at one float vector or float, or else NaN."""
        x = np.array([X]) if isinstance(X, float) else X
        if not _is_kernel_vector(x, self.slopes.shape[1]):
            return nan
        return _evaluate_at_point(
            self._maximum.packed, x, vars(self).get("softness", 0.0), self._sign, gradient
        )

    def __call__(self, X: ArrayLike) -> Any:
        """The function's values: shape (m,), or a float for one point."""
        value = self._evaluate_point(X, _EMPTY)
        if isfinite(value):  # With one feature, a vector of one float is a batch.
            return np.array([value]) if getattr(X, "shape", ()) == (1,) else value
        rows, is_single = self._check_rows(X)
        values = self._compute_values(rows)
        return float(values[0]) if is_single else values

    def subgradient(self, X: ArrayLike) -> Array:
        """The slope at each point: shape (m, d), or (d,). With one feature, a flat X gives flat slopes.

        For a concave function it is a supergradient: the marginal products of a production function.
        At a kink it is the slope of one adjoining piece. A smooth function has none, and gives its gradient.
        """
        gradient = np.zeros(self.slopes.shape[1])
        if isfinite(self._evaluate_point(X, gradient)):
            return gradient
        slopes = self._compute_slopes(self._check_rows(X)[0])
        return slopes.reshape(-1) if np.ndim(X) < 2 else slopes

    def lipschitz(self, norm: float = 2) -> float:
        """The largest dual norm of a slope, so that ``|f(u) - f(v)| <= L * ||u - v||`` in `norm`."""
        return float(dual_norm(self.slopes, norm).max())

    @property
    def unused_features(self) -> list[Hashable]:
        """The features with slope 0 in every piece, by name if they have one, else by position."""
        return list(compress(self._names, abs(self.slopes).max(axis=0) == 0))

    def _linearize_at(self: Any, rows: Array) -> ConvexFunction:
        """Return a max-affine function with this one's values and slopes at `rows`."""
        return self

    def compress(
        self,
        X: ArrayLike,
        n_pieces: int | None = None,
        max_error: float | None = None,
        *,
        y: ArrayLike | None = None,
        side: str | None = None,
    ) -> ConvexFunction:
        """A function with few pieces that stays close to this one on the rows of X, or that fits y.

        Without `y` it reduces the largest distance from this function, and with `y` the squared error.
        `side`, "above" or "below", keeps the result on that side of its target at every row, exactly.

        It stops at `n_pieces` pieces, at this function's own number (if it is smooth, at a tangent for each
        row), or when no row is off by more than `max_error`, and gives a `ConvergenceWarning` if it missed
        that, as it must if y is noisy. The result's `error` is its largest distance from the target on X.
        Neither that nor `side` says anything of other points, so let X cover the region that matters. Slopes
        stay within each feature's present range, so monotonicity and slope bounds still hold. So does
        homogeneity, unless `side` is given. The search is greedy: fewer pieces might have done.
        """
        if n_pieces is None and max_error is None:
            raise ValueError("compress needs n_pieces or max_error")
        _check_row_order(X=X, y=y)
        rows, sign = _check_matrix(self._check_rows(X)[0]), self._sign
        f = self._linearize_at(rows)
        max_pieces = len(f.slopes)
        if n_pieces is not None:
            max_pieces = min(max_pieces, _check_positive_int(n_pieces, "n_pieces"))
        side_sign = _check_choice(side, "side", ("below", None, "above")) - 1
        target = self._compute_values(rows) if y is None else _check_row_values(y, "y", rows)
        target_error = tolerance = _ZERO_ATOL * np.ptp(target)
        if max_error is not None:
            target_error = _check_positive_float(max_error, "max_error", allow_zero=True)
        homogeneous = f.homogeneous and not side_sign
        compressor = _PieceCompressor(
            f._maximum, rows, sign * target, y is not None, int(sign * side_sign), homogeneous
        )
        slopes, intercepts = compressor.compress(max_pieces, target_error)
        f = replace(f, slopes=sign * slopes, intercepts=sign * intercepts, homogeneous=homogeneous)
        if side_sign:
            f = _enforce_side(f, rows, target, side_sign)
        error = float(abs(f._compute_values(rows) - target).max())
        if max_error is not None and error > target_error + tolerance:
            warn(
                f"{len(f.slopes)} pieces leave an error of {error:.3g}, above max_error={target_error:g}",
                ConvergenceWarning,
                2,
            )
        return replace(f, info=None, error=error)

    def _format_repr(self, details: str) -> str:
        pieces, d = self.slopes.shape
        unused = len(self.unused_features)
        features = f"{d} ({unused} unused)" if unused else d
        kind = "concave, " if self.concave else ""
        return f"{type(self).__name__}({kind}pieces={pieces}, features={features}{details})"


@dataclass(frozen=True, eq=False)
class ConvexFunction(_AffinePieces):
    """The maximum of ``slopes @ x + intercepts``, or the minimum if `concave`.

    Queries are an (m, d) array, or one point of shape (d,), which gives an unbatched answer. With
    one feature, a flat array is m points. A DataFrame's columns are matched by name, if the fit had
    names. It has `subgradient`, `lipschitz`, `unused_features`, `plot`, `knots`, `compress` and `to_dict`.

    Attributes:
        slopes: Shape (pieces, d), read-only.
        intercepts: Shape (pieces,), read-only.
        concave: Whether the function is the minimum of its pieces.
        feature_names: The columns of the DataFrame that it was fitted to, or None.
        info: The fit's `FitInfo`; None if it was built from arrays or compressed.
        error: After `compress`, the largest distance from its target on the points given.
        linear: The positions of the columns that the fit made linear. See `coefficients`.
        homogeneous: Whether the fit was allowed no intercepts.

    >>> f = ConvexFunction([[-1.0], [1.0]], [0.0, 0.0])
    >>> f([-2, 3]), f.subgradient(3)
    (array([2., 3.]), array([1.]))
    """

    slopes: Array
    intercepts: Array
    concave: bool = False
    feature_names: Names | None = None
    info: FitInfo | None = None
    error: float | None = None
    linear: tuple[int, ...] = ()
    homogeneous: bool = False

    def _compute_values(self, rows: Array) -> Array:
        return self._sign * self._maximum(rows)[0]

    def _compute_slopes(self, rows: Array) -> Array:
        return self.slopes[self._maximum(rows)[1]]

    @property
    def knots(self) -> Array:
        """With one feature, the (x, y) of each kink, from left to right: shape (kinks, 2)."""
        if self.slopes.shape[1] != 1:
            raise ValueError(f"knots needs a function of one feature, but this has {self.slopes.shape[1]}")
        x = self._maximum.upper_envelope[1]
        return np.column_stack([x, self(x)])

    @property
    def coefficients(self) -> dict[Hashable, float]:
        """The slope of each `linear` column, by name if it has one, else by position."""
        return {self._names[k]: float(self.slopes[0, k]) for k in self.linear}

    def __repr__(self) -> str:
        return self._format_repr(
            _format_fit_summary(self.info) if self.error is None else f", error={self.error:.3g}"
        )


def _bound_rounding_error(function: ConvexFunction, X: Array) -> Array:
    """Return a bound on the rounding error in `function`'s value at each row of X."""
    active_piece = function._maximum(X)[1]
    terms = abs(function.slopes[active_piece] * X).sum(axis=1) + abs(function.intercepts[active_piece])
    return terms * (X.shape[1] + 2) * _TIE_RTOL / 4


def _enforce_side(f: ConvexFunction, X: Array, y: Array, side: int) -> ConvexFunction:
    """Shift f, or scale it if homogeneous, until it is above y (`side` 1) or below (-1), beyond rounding."""
    values = f._compute_values(X)
    signed_residual = side * (y - values)
    violation = signed_residual + 2 * _bound_rounding_error(f, X)
    if not f.homogeneous:
        return replace(f, intercepts=f.intercepts + side * max(violation.max(), 0))
    is_violated = (signed_residual > 0) & (values * y > 0)
    relative_change = max(side * violation[is_violated] / values[is_violated], key=abs, default=0)
    return replace(f, slopes=f.slopes * (1 + relative_change))


@dataclass(order=True)
class _CompressionResult:
    """Pieces W and their errors. Results are ordered by `cost`."""

    cost: float  # the sum of squares, or the largest error
    error: float
    W: Array = field(compare=False)


class _PieceCompressor:
    """Approximates a max-affine function by few pieces, which it adds in stages and refits.

    Each stage starts from the best function so far, and also from a subset of the original pieces, which
    guarantees that the error reaches 0.
    """

    # With more, only the best start is refitted, and briefly until the last stage.
    MAX_MULTISTART_FEATURES = 40

    def __init__(
        self, original: _MaxAffine, X: Array, y: Array, is_least_squares: bool, side: int, homogeneous: bool
    ):
        order = _get_fixed_permutation(len(X))
        X, y = X[order], y[order]
        self.is_least_squares, self.side = is_least_squares, side
        self.slope_range = original.slopes.min(axis=0), original.slopes.max(axis=0)

        # The search uses x and y of about unit range. W holds the original pieces in those units.
        span = np.ptp(X, axis=0)
        self.center = 0 * span if homogeneous else X.mean(axis=0)
        self.y_scale = float(np.ptp(y)) or 1.0
        self.scale = np.append(np.where(span, span / 3, 1), 1) / self.y_scale
        self.W = (
            np.column_stack([original.slopes, original.intercepts + original.slopes @ self.center])
            * self.scale
        )
        values, self.active_piece = original(X)
        self.values = values / self.y_scale

        # Only intercepts may leave the original range.
        margin = np.append(0 * span, 0 if homogeneous else inf)
        scaled_X = (X - self.center) / self.scale[:-1] / self.y_scale
        self.rows = _make_fit_rows(
            scaled_X,
            y / self.y_scale,
            np.ones(len(X)),
            self.W.min(axis=0) - margin,
            self.W.max(axis=0) + margin,
        )

    def compress(self, max_pieces: int, target_error: float) -> _ArrayPair:
        """Return the slopes and intercepts of `max_pieces` pieces, or of fewer that reach `target_error`."""
        target_error /= self.y_scale
        subset, piece_count = self.W[:0], 0
        best = _CompressionResult(inf, inf, subset)
        while best.error > target_error + 10 * _TIE_RTOL and piece_count < max_pieces:
            is_near_target = best.error < 3 * target_error
            piece_count = min(piece_count + 1 + piece_count // (10 if is_near_target else 3), max_pieces)
            subset = self._add_pieces(subset, piece_count)
            starts = [subset, self._add_pieces(best.W, piece_count)] if piece_count > 1 else [subset]
            step_count = 30
            if subset.shape[1] > self.MAX_MULTISTART_FEATURES:
                starts = [min(starts, key=lambda W: self._refit_pieces(W, 0).cost)]
                step_count = 20 if is_near_target or piece_count == max_pieces else 2
            best = min(best, *(self._refit_pieces(W, step_count) for W in starts))
        slopes = (best.W[:, :-1] / self.scale[:-1]).clip(*self.slope_range)
        return slopes, best.W[:, -1] * self.y_scale - slopes @ self.center

    def _add_pieces(self, W: Array, piece_count: int) -> Array:
        """Extend W to `piece_count` pieces, each the original's piece at the row where W is furthest below
        it.
        """
        current = _MaxAffine(W[:, :-1], W[:, -1])(self.rows.X)[0] if len(W) else self.values - 1 / _ZERO_ATOL
        while len(W) < piece_count:
            W = np.vstack([W, self.W[self.active_piece[(self.values - current).argmax()]]])
            current = np.maximum(current, W[-1] @ self.rows.design)
        return W

    def _refit_pieces(self, W: Array, step_count: int) -> _CompressionResult:
        """Return the best pieces among `step_count` iteratively reweighted least-squares steps from W."""
        state = _MaxAffineModel(self.rows).evaluate(W)
        best = self._score_state(state)
        weight, damping = self.rows.weight, 1e-3
        for step in range(step_count):
            if best.error < _ROUNDING_RTOL:
                break
            weight = self._update_weights(weight, state.r, step)
            model = _MaxAffineModel(self.rows._replace(weight=weight))
            if self.is_least_squares:
                state, damping, converged = _run_levenberg_marquardt(model, state, damping, 1, _FLOAT32_RTOL)
            else:  # The weights keep changing, so steps need not descend.
                state, _, converged = _run_levenberg_marquardt(
                    model, state, 0.02 * len(weight) / len(W), 1, 0, max_ratio=10
                )
            best = min(best, self._score_state(state))
            if converged and self.is_least_squares and not self.side:
                break
        return best

    def _update_weights(self, weight: Array, r: Array, step: int) -> Array:
        if self.is_least_squares:  # Weights increase at rows that violate the side, and decay elsewhere.
            return np.where(self.side * r > 0, 1.5 * weight, np.maximum(weight / 1.5, 1))
        if step < 5:
            return weight
        weight = weight * (abs(r) / abs(r).max(initial=_TINY) + 0.2)  # Lawson's rule for minimax fits
        return weight / weight.mean()

    def _score_state(self, state: _ModelState) -> _CompressionResult:
        """Score the active pieces of `state`, after shifting them to the required side."""
        shift = self.side * (self.side * state.r).max()
        errors = abs(state.r - shift)
        W = state.theta[np.unique(state.cache)]
        W[:, -1] += shift
        return _CompressionResult(
            float((errors**2).sum() if self.is_least_squares else errors.max()), float(errors.max()), W
        )


@dataclass(frozen=True, eq=False)
class SmoothFunction(_AffinePieces):
    """``softness * logsumexp((slopes @ x + intercepts) / softness)``; if `concave`, with -softness.

    It is convex, or concave, and infinitely differentiable. Its gradient is a weighted mean of the rows
    of `slopes`, so any bound on those holds everywhere. It has no certificate. Queries, attributes,
    `subgradient`, `lipschitz`, `unused_features`, `plot`, `compress` and `to_dict` are as for
    `ConvexFunction`. It also has `hessian`.

    >>> s = SmoothFunction([[-1.0], [1.0]], [0.0, 0.0], softness=0.1)
    >>> s([0, 3]).round(3), s.subgradient([0, 3])
    (array([0.069, 3.   ]), array([0., 1.]))
    """

    slopes: Array
    intercepts: Array
    softness: float
    concave: bool = False
    feature_names: Names | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        vars(self)["softness"] = _check_positive_float(np.asarray(self.softness).tolist(), "softness")

    def _iterate_batches(self, rows: Array) -> Iterator[_ArrayPair]:
        """Yield the values, times the sign, and the softmax weights, for one batch of `rows` at a time."""
        batch_size = 2**17 // len(self.slopes) + 1
        for first in range(0, len(rows) or 1, batch_size):
            heights = self.slopes @ rows[first : first + batch_size].T + self.intercepts[:, None]
            yield _compute_log_sum_exp(-heights if self.concave else heights, self.softness)

    def _compute_values(self, rows: Array) -> Array:
        return np.concatenate([self._sign * values for values, _ in self._iterate_batches(rows)])

    def _compute_slopes(self, rows: Array) -> Array:
        gradients = np.concatenate([softmax.T @ self.slopes for _, softmax in self._iterate_batches(rows)])
        return gradients.clip(self.slopes.min(axis=0), self.slopes.max(axis=0))

    def _linearize_at(self, rows: Array) -> ConvexFunction:
        slopes = self._compute_slopes(rows)
        intercepts = self._compute_values(rows) - (slopes * rows).sum(axis=1)
        return ConvexFunction(slopes, intercepts, self.concave, self.feature_names)

    def hessian(self, X: ArrayLike) -> Array:
        """The second derivatives: shape (m, d, d), or (d, d) for one point, as SciPy's ``hess=`` expects.

        With one feature, a flat X gives shape (m, 1).
        """
        hessians = []
        for _, softmax in self._iterate_batches(self._check_rows(X)[0]):
            deviations = self.slopes - (softmax.T @ self.slopes)[:, None]  # by row, piece and feature
            hessians.append((deviations * softmax.T[..., None]).swapaxes(1, 2) @ deviations)
        result = np.concatenate(hessians) * (self._sign / self.softness)
        return result.reshape(-1, result.shape[2]) if np.ndim(X) < 2 else result

    def __repr__(self) -> str:
        return self._format_repr(f", softness={self.softness:.3g}")


@dataclass(frozen=True, eq=False)
class DCFunction(_JsonSerializable, _Plottable):
    """``plus(x) - minus(x)``, for two `ConvexFunction`s. `info` is the fit's `FitInfo`."""

    plus: ConvexFunction
    minus: ConvexFunction
    info: FitInfo | None = None

    _transient = ("_solver_state",)

    def __post_init__(self) -> None:
        if self.plus.slopes.shape[1] != self.minus.slopes.shape[1]:
            raise ValueError(
                f"plus and minus must have the same features, got {self.plus!r} and {self.minus!r}"
            )

    def __call__(self, X: ArrayLike) -> Any:
        """The function's values, for queries as in `ConvexFunction`."""
        return self.plus(X) - self.minus(X)

    def gradient(self, X: ArrayLike) -> Array:
        """The difference of the parts' subgradients: the gradient, wherever there is one."""
        return self.plus.subgradient(X) - self.minus.subgradient(X)

    @property
    def unused_features(self) -> list[Hashable]:
        """The features that neither part uses."""
        return [name for name in self.plus.unused_features if name in self.minus.unused_features]

    def __repr__(self) -> str:
        pieces, d = self.plus.slopes.shape
        summary = _format_fit_summary(self.info)
        return f"DCFunction(pieces={pieces}+{len(self.minus.slopes)}, features={d}{summary})"


@dataclass(frozen=True, eq=False)
class BregmanDivergence(_VersionedPickle):
    """``D(p, q) = φ(p) - φ(q) - ∇φ(q)·(p - q)``, for a convex `generator` φ.

    Attributes:
        generator: φ, a `ConvexFunction`.
        scale: Each feature's unit in the distance that breaks ties between neighbours; None for 1.
        info: The fit's `FitInfo`.
    """

    generator: ConvexFunction
    scale: Array | None = None
    info: FitInfo | None = None

    _transient = ("_solver_state",)

    def __post_init__(self) -> None:
        if not isinstance(self.generator, ConvexFunction) or self.generator.concave:
            raise ValueError(
                f"generator must be a ConvexFunction that is not concave, got {self.generator!r}"
            )

    def _iterate_batches(self, P: Array, Q: Array) -> Iterator[tuple[slice, Array]]:
        """Yield a slice of P's rows and their divergences from Q, one batch at a time."""
        X = np.vstack([Q, P])
        m = len(Q)
        generator = self.generator._compute_values(X), self.generator._compute_slopes(Q)
        batch_size = 2**18 // (m + 1) + 1
        for first in range(0, len(P), batch_size):
            rows = slice(first, min(first + batch_size, len(P)))
            p, q = np.mgrid[rows, :m]
            yield rows, _compute_divergences(X, *generator, m + p.ravel(), q.ravel()).reshape(p.shape)

    def __call__(self, P: ArrayLike, Q: ArrayLike) -> Any:
        """The matrix of D(p, q), with a row per p and a column per q. A single point has no axis."""
        P, is_single_p = self.generator._check_rows(P, "P")
        Q, is_single_q = self.generator._check_rows(Q, "Q")
        matrix = np.empty((len(P), len(Q)))
        for rows, table in self._iterate_batches(P, Q):
            matrix[rows] = table
        return matrix[0 if is_single_p else slice(None), 0 if is_single_q else slice(None)]

    def neighbors(self, queries: ArrayLike, pool: ArrayLike, k: int = 5) -> _ArrayPair:
        """For each query, the k rows x of `pool` with the least D(query, x): (indices, divergences).

        Points on one piece of φ have divergence 0. Ties, to 9 decimals, go to the row that is
        nearer in Euclidean distance, with features in units of `scale`, and then to the first.
        Memory does not grow with queries times pool.
        """
        P, is_single = self.generator._check_rows(queries, "queries")
        Q, _ = self.generator._check_rows(pool, "pool")
        k = _check_positive_int(k, "k")
        if k > len(Q):
            raise ValueError(f"k is {k}, but pool has only {len(Q)} rows")
        index = np.empty((len(P), k), int)
        divergence = np.empty((len(P), k))
        scale = np.ones(P.shape[1]) if self.scale is None else _check_float_array(self.scale, "scale")
        for rows, table in self._iterate_batches(P, Q):
            # Complex numbers are ordered by their real parts, and then by their imaginary parts.
            columns = zip(P[rows].T, Q.T, scale, strict=True)
            key = table.round(9) + 1j * sum(((p[:, None] - q) / unit) ** 2 for p, q, unit in columns)
            query_index, pool_index = np.nonzero(key <= np.partition(key, k - 1, axis=1)[:, k - 1, None])
            ranked = pool_index[np.lexsort((key[query_index, pool_index], query_index))]
            index[rows] = ranked[query_index.searchsorted(np.arange(len(table)))[:, None] + np.arange(k)]
            divergence[rows] = np.take_along_axis(table, index[rows], axis=1)
        return (index[0], divergence[0]) if is_single else (index, divergence)

    def rank(self, query: ArrayLike, pool: ArrayLike) -> Array:
        """The indices of all rows of `pool`, nearest to `query` first, in the order of `neighbors`."""
        return self.neighbors(query, pool, len(self.generator._check_rows(pool, "pool")[0]))[0]

    def _count_votes(self, queries: Array, pool: Array, codes: Array, k: int) -> Array:
        """Return each class's fraction of each query's k nearest rows in `pool`, whose classes are `codes`.

        Equal rows share their votes, so the result does not depend on the order of `pool`.
        """
        first, group = _find_distinct_rows(pool)
        class_counts = np.zeros((len(first), codes.max() + 1))
        np.add.at(class_counts, (group, codes), 1)
        counts = class_counts[self.neighbors(queries, pool[first], min(k, len(first)))[0]]
        sizes = counts.sum(axis=2)
        votes = np.diff(np.minimum(sizes.cumsum(axis=1), k), prepend=0)
        return np.einsum("ij,ijc->ic", votes / sizes, counts) / k

    def __repr__(self) -> str:
        pieces, d = self.generator.slopes.shape
        note = "zero everywhere, so neighbours are Euclidean, " if pieces == 1 else ""
        return f"BregmanDivergence({note}pieces={pieces}, features={d}{_format_fit_summary(self.info)})"


# ==================================================================================================
# Preprocessing: from the user's rows to a scaled problem, and from its solution to the user's units
# ==================================================================================================


def _round_to_digits(value: float, digit_count: int) -> float:
    """Round `value` to significant digits, so that rounding error in the data's units can't change it."""
    return float(f"{value:.{digit_count}g}")


def _average_groups(values: Array, weight: Array, first: Array, group: Array) -> _ArrayPair:
    """Return the weighted mean of `values` and the total weight in each group of `_find_distinct_rows`."""
    total = np.bincount(group, weight)
    # Offsets from the group's first value keep a group of equal values exact.
    return values[first] + np.bincount(group, weight * (values - values[first[group]])) / total, total


def _compute_mean_and_std(columns: Array, weight: Array) -> _ArrayPair:
    """Return each column's weighted mean and std. No square overflows, and a constant's std is exactly 0."""
    span = np.ptp(columns, axis=0)
    scaled = (columns - columns[0]) / np.where(span, span, 1)
    fraction = weight / weight.sum()
    mean = _multiply_vector(scaled.T, fraction)
    std = np.sqrt(_multiply_vector((scaled - mean).T ** 2, fraction))
    return columns[0] + mean * span, std * span


class _SortedColumns:
    """A table's columns, each sorted once. In `values`, entries within `_TIE_RTOL` are made equal."""

    MIN_GAP_PER_SHIFT = 1e-10  # Centring must keep six digits of each gap between a column's values.

    def __init__(self, table: Array):
        self.values = np.array(table, order="F")  # Operations on columns are then much faster.
        self.sorted = np.sort(self.values, axis=0)
        self.gaps = np.diff(self.sorted, axis=0)
        is_tied = self.gaps <= _TIE_RTOL * abs(self.sorted[1:])
        for k in np.flatnonzero((is_tied & (self.gaps > 0)).any(axis=0)):
            run_starts = self.sorted[np.append(True, ~is_tied[:, k]), k]
            column = self.values[:, k]
            start = run_starts[run_starts.searchsorted(column, "right") - 1]
            np.copyto(column, start, where=column - start <= _TIE_RTOL * abs(start))
        self.gaps[is_tied] = inf

    def clip_outliers(self) -> Array:
        """Return `values` clipped to `[low - margin, high + margin]`, as a robust basis for scaling.

        `low` and `high` are a column's 2% and 98% quantiles, and the margin is 100 times their distance.
        A column in which they are equal to single precision is not clipped.
        """
        rank = min(len(self.values) // 50 + 1, len(self.gaps))
        low, high = self.sorted[rank], self.sorted[-1 - rank]
        margin = np.where(high - low > _FLOAT32_RTOL * abs(high), 100 * (high - low), inf)
        return self.values.clip(low - margin, high + margin)

    def choose_center(self, mean: Array) -> Array:
        """Return `mean`, or 0 where subtracting it would lose a small gap, such as that from 0 to 1e-13."""
        shift = abs(self.sorted[1:] - mean) - abs(self.sorted[1:])
        return np.where((self.gaps < self.MIN_GAP_PER_SHIFT * shift).any(axis=0), 0, mean)


@dataclass
class _DataScaler:
    """The affine maps between the user's units and the solver's."""

    names: _OptionalNames
    shape: _Shape  # in the user's units, for -f if f is concave
    center: Array
    scale: Array  # 0 for features that are linear or unused
    linear_basis: Array  # the solver's linear columns are (x - center) @ linear_basis
    y_center: float = 0.0  # the user's y is y_center + y_scale * (the solver's y)
    y_scale: float = 1.0  # negative for a concave fit
    loss_scale: float = 1.0  # the user's loss over the solver's

    @_cached_property
    def columns(self) -> Array:
        """The indices of the solver's features. If no feature has a scale, it gets a column of zeros."""
        return np.flatnonzero(self.scale) if self.scale.any() else np.zeros(1, int)

    @_cached_property
    def inverse_scale(self) -> Array:
        return 1 / self.scale[self.columns] if self.scale.any() else np.zeros(1)

    def scale_features(self, X: Array) -> Array:
        return np.ascontiguousarray((X - self.center)[:, self.columns] * self.inverse_scale)

    def scale_shape(self, n: int) -> _Shape:
        """Return the shape for a problem of n points, whose objective is n / 2 times the mean one."""
        shape = self.shape.select_features(self.columns)
        slope_scale = abs(self.y_scale) * np.where(self.inverse_scale, self.inverse_scale, 1)
        shape.penalty_factor *= slope_scale / self.loss_scale * n / 2
        shape.max_slope /= slope_scale
        return shape

    def unscale_part(
        self, slopes: Array, intercepts: Array, part: int = 0, delta: Any = ()
    ) -> ConvexFunction:
        """Return a `part` of a function in the user's units. `delta` holds its linear coefficients."""
        sign = copysign(1, self.y_scale)
        all_slopes = np.tile(self.linear_basis[:, : len(delta)] @ delta, (len(slopes), 1))
        all_slopes[:, self.columns] += slopes * self.inverse_scale
        all_slopes = sign * self.shape.clip_slopes(all_slopes * abs(self.y_scale), part) + 0.0
        center_values = self.y_scale * intercepts + (self.y_center if part == 0 else 0)
        intercepts = center_values - _multiply_vector(all_slopes, self.center)
        return ConvexFunction(
            all_slopes, intercepts, sign < 0, self.names, homogeneous=self.shape.homogeneous
        )


class _Data:
    """A preprocessed data set. Its rows are distinct and sorted, so results don't depend on their order."""

    row_count: int
    scaler: _DataScaler
    original_problem: _Problem  # in the user's units, for -y if the fit is concave
    is_exact = True  # False if nearly collinear linear columns were treated as exactly collinear

    @_cached_property
    def scaled_problem(self) -> _Problem:
        """The same problem in the solver's units."""
        return self.build_problem(np.ones(self.row_count, bool))

    @abstractmethod
    def build_problem(self, mask: Array) -> _Problem:
        """Return the scaled problem of the rows that `mask` selects."""

    @abstractmethod
    def compute_errors(self, solution: _PrimalSolution, training: Array, held_out: Array) -> Array:
        """Return the errors on the `held_out` rows of a fit of the `training` rows, along the first axis."""

    def score_errors(self, errors: Array) -> _FloatPair:
        """Return the mean loss of `errors` in the user's units, and a criterion for "auto"."""
        return float(errors.sum() / max(len(errors), 1)), 0.0

    def unscale_solution(self, solution: _PrimalSolution) -> list[ConvexFunction]:
        """Return the parts of `solution` in the user's units."""
        return [
            self.scaler.unscale_part(*part[:2], k, solution.delta) for k, part in enumerate(solution.parts)
        ]


@dataclass
class _RegressionOptions:
    """The options that define a regression problem, as the user gave them. See `fit_convex`."""

    part_count: int = 1
    concave: Any = False
    monotone: Any = None
    max_slope: Any = None
    loss: Any = "squared"
    tau: Any = 0.5
    standardize: Any = True
    side: Any = None
    linear: Any = None
    homogeneous: Any = False

    @property
    def sign(self) -> int:
        return -1 if _check_bool(self.concave, "concave") else 1

    @property
    def tail_fraction(self) -> float:
        return min(self.tau, 1 - self.tau)

    def make_row_loss(self) -> _ResidualLoss:
        """Return the solver's loss for one row of weight 1."""
        _check_choice(self.loss, "loss", ("squared", "expectile", "quantile"))
        loss_class = _QuantileLoss if self.loss == "quantile" else _ExpectileLoss
        tau = _check_positive_float(self.tau, "tau", 1)
        if self.loss == "squared" and tau != 0.5:
            raise ValueError(f"tau={tau} needs loss='quantile' or loss='expectile'")
        if tau < _TIE_RTOL:
            raise ValueError(f"tau must be at least {_TIE_RTOL:.0e}, got {tau}: use side='below' for tau=0")
        is_forbidden = np.arange(2) == _check_choice(self.side, "side", ("above", "below", None))
        costs = np.where(is_forbidden, inf, [tau, 1 - tau])[:: self.sign] * loss_class.power / 2
        return loss_class(0.0, np.zeros(1), costs[:1], costs[1:])

    def find_linear_columns(self, d: int, names: _OptionalNames) -> list[int]:
        """Return the sorted indices of the `linear` columns, among d with these `names`."""
        given: Any = [] if self.linear is None else [self.linear] if np.isscalar(self.linear) else self.linear
        indices = set()
        for column in given:
            if names and column in names:
                indices.add(names.index(column))
            elif np.issubdtype(type(column), np.integer) and -d <= int(column) < d:
                indices.add(int(column) % d)
            else:
                raise ValueError(f"linear names {column!r}, but X has columns {list(names or range(d))}")
        return sorted(indices)

    def make_shape(self, penalty_factor: Array, names: _OptionalNames, linear: list[int]) -> _Shape:
        """Return the shape in the user's units. The `linear` columns are unconstrained and unpenalised."""
        constraints = []
        for name, value, default in (("monotone", self.monotone, 0), ("max_slope", self.max_slope, inf)):
            by_feature = _check_per_feature(value, name, len(penalty_factor), names, default)
            for k in linear:
                if by_feature[k] != default and (np.ndim(value) or hasattr(value, "keys")):
                    raise ValueError(
                        f"{name}={value!r} constrains column {names[k] if names else k!r}, "
                        "but columns in linear must be unconstrained"
                    )
            by_feature[linear] = default
            constraints.append(by_feature)
        monotone, max_slope = constraints
        if not set(monotone.tolist()) <= {-1, 0, 1}:
            raise ValueError(f"monotone must be +1, -1 or 0, got {self.monotone!r}")
        if max_slope.min() < 0:
            raise ValueError(
                f"max_slope bounds absolute slopes, so must be at least 0, got {self.max_slope!r}"
            )
        signs = np.multiply.outer([self.sign, -self.sign][: self.part_count], monotone)
        allowed_signs = np.dstack([signs >= 0, signs <= 0]).astype(float)
        penalty_factor[linear] = 0
        homogeneous = _check_bool(self.homogeneous, "homogeneous")
        return _Shape(penalty_factor, max_slope / self.part_count, allowed_signs, homogeneous)


_MIN_SINGULAR_VALUE = 1e-11  # of normalised linear columns: a weaker direction has under five valid digits


def _orthogonalize_linear_columns(X: Array, center: Array, linear: list[int]) -> tuple[Array, bool]:
    """Return a matrix that maps X - center to an orthonormal basis of its `linear` columns.

    The second result is False if it omits a direction that is more than rounding error.
    """
    columns = (X - center)[:, linear]
    norm = np.hypot.reduce(columns, axis=0)
    norm[norm == 0] = inf
    _, singular_values, directions = linalg.svd(columns / norm, full_matrices=False)
    rounding_error = 4 * _TIE_RTOL * abs(directions) @ (np.hypot.reduce(X[:, linear], axis=0) / norm + 1)
    keep = singular_values > np.maximum(rounding_error, _MIN_SINGULAR_VALUE)
    basis = np.zeros((X.shape[1], keep.sum()))
    basis[linear, :] = directions[keep].T / singular_values[keep] / norm[:, None]
    return basis, not (singular_values > rounding_error)[~keep].any()


def _compute_row_norms(X: Array) -> Array:
    """Return each row's norm, with each column divided by its mean absolute value; 1 for a row of zeros."""
    norm = np.hypot.reduce(X / (abs(X).mean(axis=0) + _TINY), axis=1, initial=0)
    return np.where(norm, np.maximum(norm, _FLOAT32_RTOL), 1)  # The solver can't resolve a smaller weight.


class _RegressionData(_Data):
    """The preprocessed rows that every regression fit starts from. X, Z and y are in the solver's units.

    Rows of weight 0 are dropped, and equal rows are merged. With `average_replicates`, so are all rows with
    equal x. With `normalize_rows`, a homogeneous fit divides each row by its norm, as f(x) / s = f(x / s).
    """

    CLIP_MARGIN_PER_RANGE = 0.25  # of y, for held-out predictions
    VALIDATION_DIGITS = 6  # Approximate fits amplify rounding error, which would make lam depend on units.

    def __init__(
        self,
        table: _Table,
        options: _RegressionOptions,
        average_replicates: bool = False,
        normalize_rows: bool = True,
    ):
        X, y, weight, names = table
        self.options = options
        self.row_loss = options.make_row_loss()
        self.linear = options.find_linear_columns(X.shape[1], names)

        order = np.lexsort([y, weight])[np.count_nonzero(weight == 0) :]  # Sums then round in a fixed order.
        keys = [np.delete(X, self.linear, axis=1), X[:, self.linear]]  # A curve's feature must sort first.
        first, group = _find_distinct_rows(np.column_stack(keys if average_replicates else [*keys, y])[order])
        y, weight = _average_groups(y[order], weight[order], first, group)
        X = X[order[first]]
        weight /= weight.mean()
        self.row_count = len(y)
        self.table = _Table(X, y, weight, names)

        rows = np.column_stack([X, y])
        penalty_factor = np.ones(X.shape[1])
        if _check_bool(options.standardize, "standardize"):
            std = _compute_mean_and_std(np.asfortranarray(rows), weight)[1]
            penalty_factor = std[:-1] * (std[-1] or 1.0) ** (self.row_loss.power - 1)
        shape = options.make_shape(penalty_factor, names, self.linear)
        loss = self.make_loss(options.sign * y, weight * 2 / self.row_count)
        self.original_problem = _Problem(X, X[:, :0], shape, loss)

        if shape.homogeneous and normalize_rows:
            norm = _compute_row_norms(np.delete(X, self.linear, axis=1))
            rows /= norm[:, None]
            weight = weight * norm**loss.power
        self._scale_rows(_SortedColumns(rows), weight, shape)

        is_sorted_feature = np.count_nonzero(self.scaler.scale) == 1 and (np.diff(self.X[:, 0]) >= 0).all()
        has_curve_shape = not (shape.homogeneous or self.Z.size and not self.row_loss.is_least_squares) and (
            shape.is_unconstrained or options.part_count == 1
        )
        self.is_curve = bool(is_sorted_feature and has_curve_shape)

    def _scale_rows(self, columns: _SortedColumns, weight: Array, shape: _Shape) -> None:
        """Set the `scaler` that gives each of `columns`, apart from outliers, unit std. Then apply it."""
        X, y, power = columns.values[:, :-1], columns.values[:, -1], self.row_loss.power
        clipped = columns.clip_outliers()
        if power == 2:  # A squared loss scales with y's std, including its outliers.
            clipped[:, -1] = y
        mean, std = _compute_mean_and_std(clipped, weight)
        if shape.homogeneous:  # Nothing may be centred, and a constant column is a feature.
            std = np.hypot(mean, std)
            mean[:] = 0
        elif self.row_loss.side:  # An envelope is read row by row, so its smallest row must keep its digits.
            mean = mean if self.linear else columns.values[abs(y).argmin()]
        self.rounding_error = min(_TIE_RTOL / 2 * abs(mean / np.where(std, std, inf)).max(), 10 * _ZERO_ATOL)
        y_scale = float(std[-1]) or 1.0
        if not _TINY < y_scale < 1 / _TINY:
            raise ValueError(
                f"y has a standard deviation of {y_scale:.1e}, whose square is out of range: rescale y"
            )
        basis, self.is_exact = _orthogonalize_linear_columns(X, mean[:-1], self.linear)
        scale = np.where(shape.max_slope > 0, std[:-1], 0)
        scale[self.linear] = 0
        center = np.where(scale > 0, columns.choose_center(mean)[:-1], mean[:-1])
        loss_scale = y_scale**power * weight.mean()
        y_scale *= self.options.sign
        self.scaler = _DataScaler(
            self.table.names, shape, center, scale, basis, mean[-1], y_scale, loss_scale
        )
        self.X = self.scaler.scale_features(X)
        self.Z = (X - center) @ basis
        self.y = (y - mean[-1]) / y_scale
        self.weight = weight / weight.mean()

    def make_loss(self, y: Array, weight: Array, floor: float = 0.0) -> _ResidualLoss:
        """Return the loss of rows with these y and `weight`."""
        loss = self.row_loss
        return type(loss)(floor, y, loss.cost_above * weight, loss.cost_below * weight)

    def _center_linear_columns(self, mask: Array, training: Array) -> Array:
        """Return `Z[mask]`, centred on `training`. Otherwise a dummy that is 0 there acts as a constant."""
        is_centered = self.options.homogeneous or training.all()
        return self.Z[mask] - (0 if is_centered else self.Z[training].mean(axis=0))

    def build_problem(self, mask: Array) -> _Problem:
        X, y, weight = self.X[mask], self.y[mask], self.weight[mask]
        Z = self._center_linear_columns(mask, mask)
        floor = 0.0
        if not self.is_curve:
            if not mask.all():  # Adding 0 turns -0 into 0.
                X, y = (array.round(self.VALIDATION_DIGITS) + 0.0 for array in (X, y))
            points = np.arange(len(y))
            if self.row_loss.is_least_squares:  # Replicates act as their mean, plus a constant loss.
                points, group = _find_distinct_rows(np.column_stack([X, Z]))
                means, totals = _average_groups(y, weight, points, group)
                floor = self.make_loss(y, weight / totals.mean()).sum_losses(y - means[group])
                y, weight = means, totals
            order = _compute_scan_order(X[points])
            X, Z, y, weight = X[points[order]], Z[points[order]], y[order], weight[order]
        shape = self.scaler.scale_shape(len(y))
        if not mask.all():
            shape.penalty_factor[:] = [
                _round_to_digits(each, self.VALIDATION_DIGITS) for each in shape.penalty_factor
            ]
        weight = weight / weight.mean()
        if shape.homogeneous:  # The origin's infinite weight fixes its value.
            X, Z = (np.pad(array, [(0, 1), (0, 0)]) for array in (X, Z))
            y = np.append(y, 0)
            weight = np.append(weight, inf)
        return _Problem(X, Z, shape, self.make_loss(y, weight, floor), self.rounding_error, self.is_curve)

    def unscale_solution(self, solution: _PrimalSolution) -> list[ConvexFunction]:
        f, *others = super().unscale_solution(solution)
        f = replace(f, linear=tuple(self.linear))
        if self.row_loss.side:
            f = _enforce_side(f, self.table.X, self.table.y, self.options.sign * self.row_loss.side)
        return [f, *others]

    def compute_errors(self, solution: _PrimalSolution, training: Array, held_out: Array) -> Array:
        values = [_MaxAffine(*part[:2])(self.X[held_out])[0] for part in solution.parts]
        linear_term = _multiply_vector(self._center_linear_columns(held_out, training), solution.delta)
        return self.compute_residuals(_subtract_parts(values) + linear_term, held_out)

    def compute_residuals(self, predictions: Array, held_out: Array) -> Array:
        """Return (residual, weight, leverage) for each `held_out` row. The leverage is 1 + |x|².

        Predictions are clipped to y's range plus a margin, so that one extrapolated row can't decide the
        score.
        """
        low, high = self.y.min(), self.y.max()
        margin = self.CLIP_MARGIN_PER_RANGE * (high - low)
        r = self.y[held_out] - predictions.clip(low - margin, high + margin)
        return np.column_stack([r, self.weight[held_out], 1 + _compute_squared_norms(self.X[held_out])])

    def score_errors(self, errors: Array) -> _FloatPair:
        """The criterion is the loss, as a distance, times the residuals' mean absolute deviation.

        The loss alone is mostly noise if few rows lie in its tail. One far row can be most of a quantile's
        tail, so its criterion divides each error by the square root of the row's leverage. A quadratic loss
        does not: far rows are much of its risk, and a lam that discounts them extrapolates badly.
        """
        r, weight, leverage = errors.T
        power = self.row_loss.power
        criterion_weight = weight / leverage ** (1 - power / 2)
        loss, criterion_loss = (
            2 * self.make_loss(r, each).make_two_sided().sum_losses(r) / len(r)
            for each in (weight, criterion_weight)
        )
        deviation = criterion_weight @ abs(r - np.median(r))
        return self.scaler.loss_scale * loss, criterion_loss ** (1 / power) * deviation + _TINY


def _check_labels(labels: Any, X: Array, name: str) -> Array:
    """Return one label for each row of X. None may be missing, nor text mixed with other values."""
    columns = _get_columns(labels)
    labels = columns[0][1] if len(columns) == 1 else labels
    array = _check_per_row(_convert_to_array(labels), name, X)
    is_missing = np.ravel(np.ma.getmask(labels))
    if array.dtype.kind in "OU":
        given = array if array.dtype == object else np.asarray(labels, dtype=object).ravel()
        is_text = np.array([isinstance(label, str) for label in given])
        is_missing = is_missing | ~is_text & [str(label) in ("None", "nan", "<NA>", "NaT") for label in given]
        if np.ptp(1 * is_text) and not is_missing.any():
            raise ValueError(
                f"{name} mixes text and other values: {given[is_text][0]!r} and {given[~is_text][0]!r}"
            )
    else:
        is_missing = is_missing | (array != array)  # NaN and NaT
    if is_missing.any():
        raise ValueError(f"{name} has a missing value at position {is_missing.argmax()}")
    if array.dtype.kind in "fc":
        _check_float_array(array, name)
    return array


def _encode_labels(labels: Any, X: Array, name: str = "labels") -> _ArrayPair:
    """Return the distinct `labels`, sorted, and each row's index among them."""
    try:
        classes, codes = np.unique(_check_labels(labels, X, name), return_inverse=True)
    except TypeError as error:
        raise ValueError(f"{name} must be values that can be sorted, but {error}") from None
    if len(classes) < 2:
        raise ValueError(f"{name} has only one class, {classes.tolist()[0]!r}: at least two are needed")
    return classes, codes


def _check_pairs(pairs: Any, name: str, n: int) -> Array:
    """Return `pairs` of row numbers below n as an (m, 2) array, with each in both directions."""
    array = _check_float_array([] if pairs is None else pairs, name)
    if array.size and (array.ndim != 2 or array.shape[1] != 2):
        raise ValueError(f"{name} must have shape (pairs, 2), got {array.shape}")
    invalid = array[(array < 0) | (array >= n) | (array % 1 != 0)]
    if invalid.size:
        raise ValueError(f"{name} must hold row numbers from 0 to {n - 1}, got {invalid[0]:g}")
    array = array.astype(int).reshape(-1, 2)
    return np.vstack([array, array[:, ::-1]])


def _combine_pairs(similar: Any, dissimilar: Any, n: int) -> tuple[Array, ...]:
    """Return the user's pairs as row numbers q and p, and whether each is similar."""
    similar = _check_pairs(similar, "similar", n)
    q, p = np.vstack([similar, _check_pairs(dissimilar, "dissimilar", n)]).T
    if len(q) == len(similar):
        raise ValueError("dissimilar must hold a pair: without one, D = 0 is best")
    return q, p, np.arange(len(q)) < len(similar)


def _sample_pairs(n: int, max_pairs: int) -> _ArrayPair:
    """Return all ordered pairs of n rows or, if that exceeds `max_pairs`, a seeded sample for each row."""
    pairs_per_row = min(n - 1, max_pairs // n)
    edges = 1 + (n - 1) * np.arange(pairs_per_row + 1) // max(pairs_per_row, 1)
    offsets = np.random.default_rng(0).integers(edges[:-1], edges[1:], (n, pairs_per_row))
    first = np.arange(n).repeat(pairs_per_row)
    return first, (first + offsets.ravel()) % n


class _BregmanData(_Data):
    """The preprocessed rows of a Bregman fit. Rows in no pair don't constrain it, so they are dropped."""

    def __init__(self, X: Any, labels: Any, similar: Any, dissimilar: Any, max_pairs: int, standardize: bool):
        _check_row_order(X=X, labels=labels)
        names = _get_feature_names(X)
        X = _check_matrix(X)
        n, d = X.shape
        self.max_pairs = max(_check_positive_int(max_pairs, "max_pairs"), 4)
        if (labels is None) == (similar is None and dissimilar is None):
            raise ValueError("pass either labels, or similar and dissimilar pairs")
        self.codes = np.zeros(n, int) if labels is None else _encode_labels(labels, X)[1]
        self.listed_pairs = _combine_pairs(similar, dissimilar, n) if labels is None else None

        order = np.lexsort([self.codes, *X.T[::-1]])
        columns = _SortedColumns(X[order])
        penalty_factor = np.ones(d)
        if _check_bool(standardize, "standardize"):
            penalty_factor = _compute_mean_and_std(columns.values, np.ones(n))[1]
        shape = _RegressionOptions().make_shape(penalty_factor, None, [])  # unconstrained
        mean, std = _compute_mean_and_std(columns.clip_outliers(), np.ones(n))
        self.scaler = _DataScaler(names, shape, columns.choose_center(mean), std, np.zeros((d, 0)))
        self.make_divergence = partial(BregmanDivergence, scale=np.where(std > 0, penalty_factor, 1.0))

        is_paired = np.ones(n, bool)
        if self.listed_pairs:
            is_paired = np.isin(order, self.listed_pairs[:2])
        elif n * (n - 1) > self.max_pairs:
            is_paired = _get_fixed_permutation(n) < max(self.max_pairs // 16, math.isqrt(self.max_pairs))
        self.paired_rows = order[is_paired]  # as indices of the user's rows
        self.point_index = np.zeros(n, int)  # maps those to the distinct rows, `self.X`
        first, self.point_index[self.paired_rows] = _find_distinct_rows(columns.values[is_paired])
        self.X, self.row_count = columns.values[is_paired][first], len(first)

        q, p, is_similar = self._select_pairs(np.ones(self.row_count, bool))
        rows, nodes = np.unique(np.append(q, p), return_inverse=True)
        q, p = np.split(nodes, 2)
        loss = _ContrastiveLoss(0.0, X[rows], q, p, is_similar / len(q), ~is_similar / len(q))
        self.original_problem = _Problem(loss.X, loss.X[:, :0], shape, loss)

    def _select_pairs(self, mask: Array) -> tuple[Array, ...]:
        """Return pairs (q, p) of the user's rows whose points are in `mask`, and whether each is similar."""
        is_selected = mask[self.point_index]
        if self.listed_pairs:
            q, p, is_similar = self.listed_pairs
            keep = is_selected[q] & is_selected[p]
            return q[keep], p[keep], is_similar[keep]
        rows = self.paired_rows[is_selected[self.paired_rows]]
        # A fold samples fewer pairs.
        max_pairs = self.max_pairs if mask.all() else max(self.max_pairs // 4, 4 * len(rows))
        q, p = rows[np.array(_sample_pairs(len(rows), max_pairs))]
        return q, p, self.codes[q] == self.codes[p]

    def build_problem(self, mask: Array) -> _Problem:
        n = int(mask.sum())
        points = np.flatnonzero(mask)[_get_fixed_permutation(n)]
        node = np.zeros(self.row_count, np.int64)
        node[points] = np.arange(n)
        *pairs, is_similar = self._select_pairs(mask)
        plane, point = node[self.point_index[np.array(pairs)]]
        is_distinct = plane != point
        keys, pair_index = np.unique((plane * n + point)[is_distinct], return_inverse=True)
        pair_weight = n / 2 / max(len(is_similar), 1)
        costs = [
            pair_weight * np.bincount(pair_index, kind[is_distinct], len(keys))
            for kind in (is_similar, ~is_similar)
        ]
        X = self.scaler.scale_features(self.X[points])
        if not mask.all():
            X = X.round(_RegressionData.VALIDATION_DIGITS)
        floor = 2 * pair_weight * (~is_similar & ~is_distinct).sum()
        loss = _ContrastiveLoss(floor, X, keys // n, keys % n, *costs)
        return _Problem(X, X[:, :0], self.scaler.scale_shape(n), loss)

    def compute_errors(self, solution: _PrimalSolution, training: Array, held_out: Array) -> Array:
        """Return the Brier scores of the 5 nearest neighbours' votes, or the losses of the listed pairs."""
        D = self.make_divergence(self.unscale_solution(solution)[0])
        if self.listed_pairs:
            q, p, is_similar = self.listed_pairs
            q, p = self.point_index[[q, p]]
            keep = held_out[p]
            divergence = D(self.X[held_out], self.X)[held_out.cumsum()[p[keep]] - 1, q[keep]]
            return np.where(is_similar[keep], divergence, np.maximum(2 - divergence, 0))
        points, codes = self.point_index[self.paired_rows], self.codes[self.paired_rows]
        queries, pool = held_out[points], training[points]
        votes = D._count_votes(self.X[points[queries]], self.X[points[pool]], codes[pool], min(5, pool.sum()))
        is_true_class = codes[queries, None] == np.arange(votes.shape[1])
        return (votes * (votes - 2 * is_true_class)).sum(axis=1) + 1


# ==================================================================================================
# Model selection: choosing lam
# ==================================================================================================

_Scores = dict[float, float]  # validation losses, by lam
_Selection = tuple[float, _Scores]  # the lam chosen, and the scores of those tried


def _split_folds(row_count: int, scored_rows: int, sample_fraction: float) -> list[_ArrayPair]:
    """Return (training, held_out) masks for five folds, or for as many of them as hold `scored_rows`.

    The training rows come from a fixed sample, which is `sample_fraction` of all rows.
    """
    fold_count = min(5, row_count)
    rank = _get_fixed_permutation(row_count)
    scored_count = min(fold_count * scored_rows // row_count or 1, fold_count)
    masks = [rank % fold_count == k for k in range(scored_count)]
    return [
        ((~held_out | (fold_count == 1)) & (rank < sample_fraction * row_count), held_out)
        for held_out in masks
    ]


def _make_fold_evaluator(data: _Data, training: Array, held_out: Array) -> _ArrayFunction:
    """Return a function from lam to the `held_out` errors. Each fit starts from the previous one."""
    problem = data.scaled_problem
    if problem.Z.size or not (problem.is_curve and problem.residual_loss.is_least_squares):
        solver = _make_solver(data.build_problem(training))
        return lambda lam: data.compute_errors(solver.solve_approximately(lam), training, held_out)

    # A curve's held-out rows can stay in the problem with weight 0, which saves building any function.
    active_set = _SupportReduction(problem, training)
    weight = 2 * problem.residual_loss.cost_above * training
    penalty_factor = problem.shape.penalty_factor[0] * weight.mean()

    def evaluate_curve(lam: float) -> Array:
        fitted = active_set.fit(problem.residual_loss.y, weight, min(lam * penalty_factor, _HUGE))
        return cast(_RegressionData, data).compute_residuals(fitted[held_out], held_out)

    return evaluate_curve


def _compute_pseudo_likelihood(losses: Array, row_count: int) -> Array:
    """Return a weight for each of several validation `losses` on so many rows. The smallest gets 1.

    With few rows the best loss is largely chance, so the weights are nearly equal. A Gaussian likelihood
    would have an exponent of 0.5 per row. The cap keeps some weight on near ties.
    """
    return (losses.min() / losses) ** min(0.12 * row_count, 300)


class _CrossValidator:
    """Cross-validates one lam at a time, and stores its validation loss in `scores`."""

    PRIOR_EXPONENT = 0.2  # A lam's weight includes this power of it, so that ties go to the simpler fit.
    INITIAL_THRESHOLD = 0.03  # on a lam's weight: see `average_path`
    PLATEAU_RTOL = 0.03  # on the change of the criterion over two steps, as one step may be flat by chance
    MAX_LAM_RATIO = 30  # A lam above this multiple of the best gets weight 0, as skewed X gives a long path.

    def __init__(self, data: _Data, log: _ProgressLog, scored_rows: int = 2000, sample_fraction: float = 1):
        self.data, self.log = data, log
        folds = _split_folds(data.row_count, scored_rows, sample_fraction)
        self.held_out_count = sum(held_out.sum() for _, held_out in folds)
        self.evaluators = [_make_fold_evaluator(data, *masks) for masks in folds]
        self.scores: _Scores = {}
        self.criteria: _Scores = {}

    def score_lam(self, lam: float) -> float:
        if lam not in self.scores:
            self.log.stage = f"choosing lam, step {len(self.scores) + 1}:"
            jobs = [partial(evaluate, lam) for evaluate in self.evaluators]
            # A curve's fits are too short for threads to pay.
            errors = (
                [job() for job in jobs] if self.data.scaled_problem.is_curve else _run_jobs_in_threads(jobs)
            )
            self.scores[lam], self.criteria[lam] = self.data.score_errors(np.concatenate(errors))
            self.log.report(f"lam {lam:.3g} has validation loss {self.scores[lam]:.5g}")
        return self.scores[lam]

    def average_path(self, lams: Iterable[float], early_stopping_lam: float) -> float:
        """Return a geometric mean of the decreasing `lams`, weighted by a pseudo-likelihood.

        With few rows the best score is largely chance, and the mean is safer. With many it is near the best.
        Scoring stops at a lam whose weight is negligible. Under `early_stopping_lam`, it also stops at a
        weight under `threshold`, or at a plateau, whose tolerance is in proportion to that. The threshold
        starts low, as the criterion for skewed X may stall or increase before it decreases. It grows to 1, as
        the scores of tiny lams are largely the solver's error, and one could win by chance.
        """
        for lam in lams:
            self.score_lam(lam)
            scored_lams, criteria = np.transpose(list(self.criteria.items()))
            weights = _compute_pseudo_likelihood(criteria, self.held_out_count)
            threshold = min(self.INITIAL_THRESHOLD * sqrt(early_stopping_lam / lam), 1)
            if weights[-1] < _ZERO_ATOL or (
                lam < early_stopping_lam
                and (
                    weights[-1] < threshold
                    or abs(criteria[-1] / criteria[-3] - 1) < self.PLATEAU_RTOL * threshold
                )
            ):
                break
        weights *= scored_lams**self.PRIOR_EXPONENT
        weights[scored_lams > self.MAX_LAM_RATIO * scored_lams[criteria.argmin()]] = 0
        return _round_to_digits(np.exp(np.average(np.log(scored_lams), weights=weights)), 2)


def _find_noiseless_slopes(
    data: _RegressionData, presolve: _Presolve, max_mean_squared_error: float
) -> Array | None:
    """If y has no noise, return the slopes of its plane, its lower hull or, for DC, that of -y; else None.

    The hull's mean squared distance from y must be under `max_mean_squared_error`. Linear columns count as
    features, and slope constraints are ignored. Any y would pass at vertices of the points' own convex hull,
    so in several features at least four points, and a fifth of them, must be inside that, unless y is a
    plane.
    """
    X = np.hstack([data.X, data.Z])
    n, d = X.shape
    slopes, _, plane_error = presolve.plane
    if n > d + 4 and plane_error + presolve.problem.loss.floor / n < max_mean_squared_error / 10:
        return slopes[None]
    if d > _MAX_SIMPLEX_FEATURES:
        return None
    shape = _RegressionOptions(homogeneous=data.options.homogeneous).make_shape(np.zeros(d), None, [])
    sample = _get_fixed_permutation(n) < 100  # Most data fail on so many rows, which is fast.

    def fit_hull(y: Array, rows: Array | slice) -> tuple[_Part, Array]:
        """Return the hull, and its squared errors."""
        if d == 1 and not shape.homogeneous:
            hull = _interpolate_lower_hull(replace(presolve.problem, X=X[rows]), y[rows], np.copy)
        else:
            hull = _compute_envelope(X[rows], y[rows], shape)[0]
        return hull, (y[rows] - hull.values) ** 2

    for y in [data.y, -data.y][: data.options.part_count]:
        if fit_hull(y, sample)[1].mean() > max_mean_squared_error:
            continue
        # The hull of a strictly concave function touches only the vertices.
        is_inside = fit_hull(-np.sqrt(1 + _compute_squared_norms(X)), sample)[1] > _ZERO_ATOL**2
        if d == 1 or is_inside.sum() >= max(4, len(is_inside) / 5):
            hull, squared_errors = fit_hull(y, slice(n))
            return hull.slopes if squared_errors.mean() <= max_mean_squared_error else None
    return None


# Held-out rows for "auto" in several features. More would cost time, and choose no better.
_SCORED_ROWS = 400
# In sd(y) / sd(x). The loss of one typical row must not pay for a steeper slope. Validation can't see such a
# slope, as it affects only points beyond the rows.
_MAX_NOISE_SLOPE = 20


def _search_lam(data: _RegressionData, presolve: _Presolve, log: _ProgressLog) -> _Selection:
    """Cross-validate a decreasing path of lams.

    It starts where the fit is constant or, if that is lower, at twice the lam that offsets the gradient of
    pure noise, which is ``sqrt(tau * (1 - tau) / n)`` for a quantile; at 4 times for a quadratic loss.
    Large tables score fewer folds, and search a sample.
    The result is raised to exclude `_MAX_NOISE_SLOPE`, as far as that adds under 5%, plus `quartile_width`,
    to the validation loss. If a quarter of the rows are crowded together, such slopes may well be real.
    """
    sample_fraction = min(50 / sqrt(data.row_count), 1)  # This keeps the time linear in rows.
    # The best lam falls as about the cube root of the row count, and of the tail fraction.
    factor = (sample_fraction * 2 * data.options.tail_fraction) ** (1 / 3)
    problem = data.scaled_problem
    penalty_factor = problem.shape.penalty_factor
    gradient_norm = presolve.max_lams * penalty_factor
    is_nonzero = gradient_norm > _FLOAT32_RTOL * gradient_norm.max()
    c = problem.loss.compute_dual_variable(presolve.constant.parts[0].values)[: problem.origin_index]
    noise_norm = 2 * data.row_loss.power * sqrt(c @ c / sample_fraction)
    max_lams = np.minimum(gradient_norm, noise_norm)[is_nonzero] / penalty_factor[is_nonzero]
    max_lams = max_lams if max_lams.any() else np.ones(1)  # Otherwise every lam gives the constant.
    exponents = np.arange(math.log10(1.2 * max_lams.max()), math.log10(max_lams.min()) - 7, -2 / 3)
    lams = [_round_to_digits(lam, 2) for lam in 10**exponents]
    validator = _CrossValidator(data, log, 2000 if problem.is_curve else _SCORED_ROWS, sample_fraction)
    lam = validator.average_path(lams, min(lams[0] / 60, max_lams.min() / 10)) * factor
    scores = validator.scores
    best_score = min(scores.values())
    noise_lam = best_score / data.scaler.loss_scale / 2 / _MAX_NOISE_SLOPE / (penalty_factor.max() or inf)
    quartile_width = np.diff(np.percentile(data.X, range(0, 101, 25), 0).T).min()  # the narrowest, in sd(x)
    adequate_lam = max(each for each in scores if scores[each] <= (1.05 + quartile_width) * best_score)
    return float(max(lam, min(noise_lam, adequate_lam / 3))), scores


def _select_interpolation_lam(solver: _Solver, table_slopes: Array, max_loss: float) -> float:
    """Return 0 if the rows can be interpolated, else a tiny lam; or a small one that adds under `max_loss`,
    and makes the slopes three times smaller.

    A tiny error in y at two close rows can cause a steep slope. Many functions interpolate, so this also
    leads `solver` to one with small slopes, by lowering the penalty to 0. Meanwhile it keeps the signs that
    all of `table_slopes` share, so that a monotone table gives a monotone fit.
    """
    problem, shape = solver.problem, solver.problem.shape
    lams = solver.presolve.max_lams.max() * np.array([3e-3, 2e-4, 1e-5, 0])
    if shape.part_count == 1 and not (problem.Z.size or problem.is_curve):
        has_sign = (np.dstack([table_slopes, -table_slopes]) > _ZERO_ATOL).any(axis=0)
        solver.set_problem(
            replace(problem, shape=replace(shape, allowed_signs=shape.allowed_signs * has_sign))
        )
    solutions: Any = []

    def restart_solver(index: int) -> None:
        """Keep only the planes of `solutions[index]`: a state at lam=0 and one with a penalty don't mix."""
        parts = solutions[index].parts
        solver.resume_from(
            None, [part.values for part in parts], [part.slopes[part.active_piece] for part in parts]
        )

    for lam in lams:
        if lam == 0 and solutions:
            restart_solver(-1)
        # With a looser tol than the final solve's, steep slopes could appear after they were ruled out.
        result = solver.solve(lam, 1e-4, 500)
        solutions.append(result.best)
    losses = [_score_primal(problem, 0, *solution[1:]).objective for solution in solutions]
    # If no function interpolates, a fit with no penalty can go on to follow the rounding error at any slope.
    # The lower bound proves that, but is loose after so few iterations.
    best = 2 if losses[2] < 10 * result.lower_bound else 3
    for k in (2, 1, 0):
        if (
            losses[k] < losses[3] + max_loss
            and 3 * solutions[k].max_abs_slope < solutions[best].max_abs_slope
        ):
            best = k
    if lams[best]:  # The final solve must start from this lam's solution, to keep its signs.
        restart_solver(best)
        solver.solve(lams[best], 1e-4, 500)
    solver.set_problem(problem)
    return float(lams[best])


def _select_regression_lam(data: _RegressionData, solver: _Solver, log: _ProgressLog) -> _Selection:
    """Return the lam for "auto", and the validation loss of each that was tried. It may move `solver`."""
    # With a side, or under half a row in a quantile's tail, the fit is an envelope, and needs no penalty.
    if data.row_loss.side or (
        data.options.loss == "quantile" and data.row_count * data.options.tail_fraction < 0.5
    ):
        return 0.0, {}
    presolve = solver.presolve
    # As a fraction of y's variance: above the rounding of a short table, and below the hull's error on noise.
    max_mean_squared_error = max(0.03 / data.row_count**2, _FLOAT32_RTOL)
    if data.Z.size:
        max_mean_squared_error *= (data.y - data.Z @ (data.y @ data.Z)).var()
    slopes = _find_noiseless_slopes(data, presolve, max_mean_squared_error)
    if slopes is None:
        return _search_lam(data, presolve, log)
    # With more features, noise is more often convex by chance.
    max_mean_squared_error *= data.X.shape[1] ** 2
    max_loss = presolve.normalizer.baseline * max_mean_squared_error ** (data.row_loss.power / 2)
    return _select_interpolation_lam(solver, slopes, max_loss), {}


def _select_bregman_lam(
    data: _BregmanData, solver: _Solver, log: _ProgressLog, allow_zero_divergence: bool = False
) -> _Selection:
    """Return a lam that suits most data, unless smaller ones are better by over a standard error.

    With `allow_zero_divergence`, a lam that makes the divergence 0 is returned if that scores better still.
    """
    loss: Any = data.original_problem.loss
    penalty_factor = data.scaled_problem.shape.penalty_factor * 2 / data.row_count
    unit = 1 / _round_to_digits(np.exp(np.log(np.where(penalty_factor, penalty_factor, 1)).mean()), 6)
    # Only dissimilar pairs make D nonzero, so lam must be in proportion when they are rare.
    initial_lam = unit * min(0.1, loss.dissimilar.sum() / 3)
    best, *smaller_lams = (initial_lam * np.geomspace(1, 10**-1.5, 4)).tolist()
    validator = _CrossValidator(data, log, scored_rows=500)
    for lam in smaller_lams:
        best_score = validator.score_lam(best)
        target = best_score - sqrt(best_score / validator.held_out_count)
        if target <= 0 or validator.score_lam(lam) >= target:
            break
        best = lam
    if allow_zero_divergence and validator.score_lam(3 * unit) < validator.score_lam(best):
        best = 3 * unit
    return best, validator.scores


# ==================================================================================================
# Certified fits: preprocess, select lam, solve, and report
# ==================================================================================================

_Lam = float | str | Sequence[float] | Array
_PerFeature = ArrayLike | Mapping[Any, float] | None

_INEXACT_CAUSE = "the linear columns are nearly collinear, and were fitted as if exactly so (drop one)"


def _check_lam(lam: Any) -> Array | None:
    """Return `lam` as an array of zero dimensions or one; None for "auto"."""
    if lam is None or isinstance(lam, str):
        if lam != "auto":
            raise ValueError(f"lam must be 'auto', a number or a sequence of numbers, got {lam!r}")
        return None
    grid = _check_float_array(lam, "lam")
    if grid.ndim > 1 or grid.size == 0 or grid.min() < 0:
        raise ValueError(f"lam must be one or more numbers, none negative, got {lam!r}")
    return grid


def _apply_warm_start(solver: _Solver, data: _Data, start: Any) -> None:
    """Give `solver` the state of the earlier fit `start`, and its planes at the points of `data`."""
    problem, scaler, d = data.scaled_problem, data.scaler, len(data.scaler.scale)
    parts = [getattr(start, key) for key in ("plus", "minus", "generator") if hasattr(start, key)] or [start]
    is_compatible = all(isinstance(part, ConvexFunction) and part.slopes.shape[1] == d for part in parts)
    if not is_compatible or len(parts) != problem.shape.part_count:
        raise ValueError(f"warm_start must be a fit of the same kind, with {d} features, got {start!r}")
    X = np.tile(scaler.center, (problem.n, 1))
    X[:, scaler.columns] += problem.X * scaler.scale[scaler.columns]
    values = np.array([part(X) for part in parts])
    values[0] -= scaler.y_center
    slopes = np.array([(part.subgradient(X) * scaler.scale)[:, scaler.columns] for part in parts])
    solver.resume_from(
        getattr(start, "_solver_state", None), values / scaler.y_scale, slopes / scaler.y_scale
    )


def _build_fit_info(data: _Data, functions: list[ConvexFunction], result: _SolveResult) -> FitInfo:
    """Score the returned `functions` on the user's own rows, and warn if the gap exceeds tol."""
    original, scaler, tol = data.original_problem, data.scaler, result.tol
    parts = [_Part(f._maximum.slopes, f._maximum.intercepts, *f._maximum(original.X)) for f in functions]
    objective = _score_primal(original, result.lam, parts, _EMPTY).objective
    if objective == inf:
        raise ValueError(
            f"{result.n_iter} iterations found no homogeneous function on that side of y: either the shape "
            "allows none, or it needs very steep slopes"
        )
    point_count = result.problem.origin_index
    objective_scale = 2 * scaler.loss_scale / point_count  # the user's objective over the solver's
    lower_bound = result.lower_bound if data.is_exact else 0.0
    scaled_objective = objective / objective_scale
    if lower_bound > scaled_objective:  # Only rounding error may explain that.
        error = 2 * point_count * sum(_bound_rounding_error(f, original.X).max() for f in functions)
        limit = scaled_objective + error / abs(scaler.y_scale)
        if result.normalizer.compute_gap(lower_bound * (1 - _FLOAT32_RTOL), limit) > _FLOAT32_RTOL:
            raise RuntimeError(
                f"convexfit has a bug: its lower bound {lower_bound} exceeds the objective {scaled_objective}"
            )
    gap = float(result.normalizer.compute_gap(scaled_objective, lower_bound))
    if gap > tol:
        cause = result.status.value.format(result.max_iter) if data.is_exact else _INEXACT_CAUSE
        warn(f"{cause}: the certified gap of {gap:.2e} is above tol={tol:g}", ConvergenceWarning, 4)
    lower_bound = float(min(objective_scale * lower_bound, objective))
    return FitInfo(result.lam, objective, lower_bound, gap, gap <= tol, result.n_iter)


def _warn_if_collinear(data: _Data, solution: _PrimalSolution) -> None:
    """Warn if `solution` has steep slopes, and features that are collinear but for a small error."""
    if solution.max_abs_slope < _MAX_REGULAR_SLOPE:
        return
    axes, _ = _find_narrow_axes(data.scaled_problem.X, _ROUNDING_RTOL, 100 * _FLOAT32_RTOL)
    columns = data.scaler.columns[(abs(axes) > 0.01).any(axis=0)].tolist()
    if columns:
        names = [data.scaler.names[k] for k in columns] if data.scaler.names else columns
        warn(
            f"columns {names} are nearly collinear, and the fit has very steep slopes along their "
            "difference. If that is rounding error, drop one of them",
            stacklevel=4,
        )


def _fit_certified(
    data: _Data,
    make_fit: Callable[..., _T],
    select_lam: Callable[..., _Selection],
    lam: Any,
    tol: float,
    max_iter: int,
    warm_start: Any = None,
    verbose: bool = False,
) -> _T:
    """Solve `data`'s problem, and return `make_fit(*parts, info=info)`. `select_lam` implements "auto"."""
    tol = _check_positive_float(tol, "tol", 1)
    max_iter = _check_positive_int(max_iter, "max_iter")
    grid = _check_lam(lam)
    log = _ProgressLog(verbose)
    solver = _make_solver(data.scaled_problem)
    if warm_start is not None:
        _apply_warm_start(solver, data, warm_start)
    if grid is None:
        lam, scores = select_lam(data, solver, log)
    elif grid.ndim:
        validator = _CrossValidator(data, log)
        lam = min(sorted(grid.tolist(), reverse=True), key=validator.score_lam)  # Ties go to the largest.
        scores = validator.scores
    else:
        lam, scores = float(grid), {}
    log.stage = f"fitting with lam={lam:.3g}:"
    result = solver.solve(lam, tol, max_iter, log)
    solution = solver.postprocess(result)
    _warn_if_collinear(data, solution)
    functions = data.unscale_solution(solution)
    info = _build_fit_info(data, functions, result)
    lams = tuple(sorted(scores, reverse=True))
    fit = make_fit(*functions, info=replace(info, lams=lams, scores=tuple(map(scores.__getitem__, lams))))
    vars(fit)["_solver_state"] = solver.state  # for `warm_start`
    return fit


def fit_convex(
    X: ArrayLike,
    y: ArrayLike,
    lam: _Lam = "auto",
    *,
    concave: bool = False,
    monotone: _PerFeature = None,
    max_slope: _PerFeature = None,
    sample_weight: ArrayLike | None = None,
    loss: str = "squared",
    tau: float = 0.5,
    side: str | None = None,
    linear: Sequence[Hashable] | None = None,
    homogeneous: bool = False,
    standardize: bool = True,
    tol: float = 1e-4,
    max_iter: int = _MAX_ITER,
    warm_start: ConvexFunction | None = None,
    verbose: bool = False,
) -> ConvexFunction:
    """The convex f that minimises ``mean(loss(y - f(X))) + lam * sum_l max |∂f/∂x_l|``.

    The objective, and so the certificate in ``info``, concerns only the rows of X. Between them a
    function of one feature follows the chords. With more features it is one of many that are equally
    good on those rows. A piece that is active at only one outer row is rotated towards the next piece, so
    that it extrapolates like that. To predict, or to read slopes, `fit_smooth` is usually nearer the truth.

    Args:
        X: Features, of shape (n, d) or (n,). Column names, or a Series' name, are remembered. Categorical
            columns are refused: one-hot encode them.
        y: Targets, of shape (n,) or (n, 1). Rows of X, y and weights are matched by position, but
            pandas indexes that hold the same labels in different orders are an error.
        lam: The penalty; 0 is ordinary convex regression (CNLS), and a sequence is a grid to choose from.
            A penalty can move slope between correlated features, but at 0 slopes are noisy.
            "auto" cross-validates a path of lams, which ``info.lams`` and ``info.scores`` keep, and takes
            their geometric mean, weighted towards the best and lowered for large tables and tail quantiles.
            It gives 0 with a `side` or under half a row in a quantile's tail, and 0 or a tiny lam if there
            are enough rows, for the number of features, to show that a table is convex but for rounding.
            Cross-validation uses up to five folds, and clips its predictions near the range of y.
        concave: Fit a concave function.
        monotone: +1 (increasing), -1 (decreasing) or 0 (free): one for all features, one per
            feature, or a dict by column name (by position, if X has no names).
        max_slope: A bound on the size of slopes, in the user's units, given like `monotone`.
        sample_weight: Relative weights in the mean. A row of weight 0, or of under about
            1e-16 of the largest, is ignored.
        loss: With r = y - f(x), "squared" is ``r²``, "quantile" is ``max(tau * r, (tau - 1) * r)``
            and "expectile" is ``2 * |tau - [r < 0]| * r²``.
        tau: The level of a quantile or expectile, between 0 and 1.
        side: "above" or "below" keeps f on that side of every y, exactly. By default that is the tightest
            envelope. Concave, increasing and "above" is DEA: ``y / f(X)`` are the output-oriented scores
            of the observed rows. Each is exact to 1e-6 at lam=0, with up to 24 features and no `linear`
            columns. Away from the rows, f is one of many functions that agree on them.
        linear: Columns, by name or position, that enter linearly and unpenalised, such as dummies.
            All pieces share their slopes, which `ConvexFunction.coefficients` gives. If they are
            collinear, those are the smallest that fit, in standardised units. If they are only within
            1e-11 of that, the fit warns, and its lower bound is 0. Their slopes are free:
            one `monotone` or `max_slope` for all features skips them, and one for them is an error.
        homogeneous: Allow no intercepts, so that ``f(t * x) = t * f(x)`` for t >= 0: constant returns to
            scale. The best constant, which `FitInfo.gap` refers to, is then 0.
        standardize: Multiply feature l's penalty by ``sd(x_l) * sd(y)``, or by ``sd(x_l)`` for the
            quantile loss, so that `lam` has no units. These are weighted population deviations.
        tol: Stop when the certified relative gap, ``info.gap``, is at most this.
        max_iter: Stop here otherwise, with a `ConvergenceWarning`. The result still has the shape
            requested, and a valid bound. It limits ADMM's iterations. The exact methods, for one feature
            and for envelopes, take few steps and always finish; ``info.n_iter`` then counts a curve's steps.
            Unless it is under the default, an interior-point method then finishes a table of up to about 100
            rows in two features, or fewer in more. A fit whose slopes exceed 1,000 sd(y) / sd(x) may stop
            after 10,000 iterations.
        warm_start: An earlier fit to start from. It saves most when X is the same and the fit has
            not been pickled, as it then brings the solver's whole state. The objective is the same, but
            the function between the rows may differ by several percent.
        verbose: Print progress on stderr.

    Raises:
        ValueError: For bad input, naming the argument and the cause.

    >>> x = np.arange(-2, 3)
    >>> fit_convex(x, x**2, lam=0, monotone=1, tol=1e-7)(x).round(2)
    array([1.5, 1.5, 1.5, 1.5, 4. ])
    """
    options = _RegressionOptions(
        1, concave, monotone, max_slope, loss, tau, standardize, side, linear, homogeneous
    )
    data = _RegressionData(_check_table(X, y, sample_weight), options)
    return _fit_certified(data, replace, _select_regression_lam, lam, tol, max_iter, warm_start, verbose)


def fit_dc(
    X: ArrayLike,
    y: ArrayLike,
    lam: _Lam = "auto",
    *,
    monotone: _PerFeature = None,
    max_slope: _PerFeature = None,
    sample_weight: ArrayLike | None = None,
    loss: str = "squared",
    tau: float = 0.5,
    standardize: bool = True,
    tol: float = 1e-3,
    max_iter: int = _MAX_ITER,
    warm_start: DCFunction | None = None,
    verbose: bool = False,
) -> DCFunction:
    """Fit any continuous shape as ``plus - minus``, two convex functions that each pay the penalty.

    The arguments are those of `fit_convex`. With ``lam=0`` it passes through every point that it can, and
    "auto" gives that for a table with enough rows to show that it is convex or concave.

    Shape options are imposed on the parts, so that they hold everywhere, and that is stricter than
    constraining the difference. With `monotone`, `plus` gets the signs and `minus` the opposite ones,
    so in one feature it can fit a rising curve whose slope dips, but not an S-curve such as tanh. Each
    part gets half of `max_slope`, so a convex shape such as |x| may reach only half of that slope.

    >>> x = np.linspace(0, 6, 50)
    >>> bool(abs(fit_dc(x, np.sin(x), lam=1e-4)(x) - np.sin(x)).max() < 0.05)
    True
    """
    options = _RegressionOptions(2, False, monotone, max_slope, loss, tau, standardize)
    data = _RegressionData(_check_table(X, y, sample_weight), options)
    return _fit_certified(data, DCFunction, _select_regression_lam, lam, tol, max_iter, warm_start, verbose)


def fit_bregman(
    X: ArrayLike,
    labels: ArrayLike | None = None,
    lam: _Lam = "auto",
    *,
    similar: ArrayLike | None = None,
    dissimilar: ArrayLike | None = None,
    max_pairs: int = 40_000,
    standardize: bool = True,
    tol: float = 1e-2,
    max_iter: int = _MAX_ITER,
    warm_start: BregmanDivergence | None = None,
    verbose: bool = False,
) -> BregmanDivergence:
    """Learn a divergence D that is small within a class and large between classes.

    The generator φ minimises a mean over ordered pairs of distinct rows, of D for a similar pair
    and ``max(2 - D, 0)`` for a dissimilar one, plus ``lam * sum_l max |∂φ/∂x_l|``.

    Args:
        X: Features, of shape (n, d) or (n,).
        labels: A class for each row, of any type that sorts. Rows of one class are similar.
        similar, dissimilar: In place of labels, pairs of row numbers, of shape (pairs, 2). Each
            counts in both directions.
        max_pairs: With labels, all pairs count if there are at most this many: by default, up to
            200 rows. Beyond that, a seeded sample of this many pairs counts, among at most
            ``max_pairs // 16`` rows. The objective and its certificate then refer to the sample.

    The other arguments are those of `fit_convex`, but ``lam="auto"`` minimises the Brier score of five
    nearest neighbours, or the loss of listed pairs. It keeps 0.1, or a third of the fraction of pairs that
    are dissimilar if that is smaller, unless less is clearly better.
    """
    data = _BregmanData(X, labels, similar, dissimilar, max_pairs, standardize)
    return _fit_certified(
        data, data.make_divergence, _select_bregman_lam, lam, tol, max_iter, warm_start, verbose
    )


# ==================================================================================================
# Smooth fits
#
# The result is a log-sum-exp, T * log(sum(exp(W·z / T))) with z = (x, 1). A few candidates are fitted, each
# with the penalty that maximises its evidence, and scored by an estimate of its loss on new rows. On few rows
# the lowest score is largely chance, so they are averaged. A sum of log-sum-exps is not one, so a candidate
# is refitted to that average.
#
# - Log-sum-exp pieces start as one plane, and are split while that lowers the loss. They suit kinks.
# - In several features, pieces with a very large T act as a convex quadratic.
# - In one feature, a `_SplineModel` suits any smooth curve, and its tangents then become the pieces.
#
# If the residuals grow with the fitted value, the rows are weighted for that and the search is repeated.
# ==================================================================================================


class _Candidate(NamedTuple):
    score: float  # a pessimistic estimate of the loss of a new row
    model: _PenalizedModel
    state: _ModelState


def _compute_max_error(candidate: _Candidate) -> float:
    return abs(candidate.state.r).max()


def _fit_with_evidence(
    model: _PenalizedModel,
    theta: Array,
    max_rounds: int,
    min_decrease: float,
    max_error: float = inf,
    damping: float = 0.01,
) -> _Candidate:
    """Alternate between fitting `theta` and re-estimating the penalty alpha, for up to `max_rounds`.

    A fit has converged when a step lowers the objective by under `min_decrease` times the noise variance.

    A finite `max_error` means an exact table. Residuals under `max_noise` may still be rounding error, which
    a small alpha would extrapolate into the gaps and the ends. So the evidence chooses alpha, and damped
    steps with no penalty then find the nearest fit within `max_error`. Larger residuals are bias, and alpha
    decreases until they are within `max_error`.
    """
    n = len(model.rows.y)
    state = model.evaluate(theta)
    max_noise = 100 * max_error  # 5% of a curve's range
    ridge = _FLOAT32_RTOL / 10 * n * damping  # It only keeps a matrix invertible.
    for _ in range(max_rounds):
        state, damping, converged = _run_levenberg_marquardt(
            model, state, damping, 4, min_decrease / max(n, 200)
        )
        score, alpha, noise_variance = model.estimate_hyperparameters(
            state, min(ridge, _FLOAT32_RTOL * model.alpha)
        )
        if abs(state.r).max() > max_noise:
            alpha, max_noise = 0, max_error
        alpha = min(max(alpha, model.alpha / 4, _TINY), 4 * model.alpha, n * model.MAX_ALPHA_PER_ROW)
        if model.compute_roughness(state.theta) == 0:  # A plane gives no evidence about alpha.
            alpha = model.alpha
        is_stationary = noise_variance > model.noise_variance / 2 and 0.7 < alpha / model.alpha < 1.4
        model = replace(model, alpha=alpha, noise_variance=noise_variance)
        if converged and is_stationary or noise_variance < _TIE_RTOL:
            break
    converged = False
    while not converged and abs(state.r).max() > max_error:
        state, damping, converged = _run_levenberg_marquardt(
            replace(model, alpha=0, noise_variance=0), state, damping, 1, 3e-4
        )
    return _Candidate(score, model, state)


def _select_best_candidate(candidates: Iterable[_Candidate], max_error: float = inf) -> _Candidate:
    """Return the best of the `candidates` that are within `max_error`, or else the nearest to it."""
    return min(candidates, key=lambda each: (max(_compute_max_error(each), max_error), each.score))


class _PieceSearch:
    """Finds a log-sum-exp model for rows whose y has unit std."""

    MAX_PIECES = 64  # unless the user asks for more
    MAX_PARAMETERS = 600  # likewise
    MAX_SEARCH_ROWS = 40_000  # Only the final steps use more.
    MAX_AVERAGED_ROWS = 4000  # With more, the best candidate would have all the weight.
    QUADRATIC_SOFTNESS = 1e4  # at which pieces act as a quadratic
    MAX_STAGES_WITHOUT_IMPROVEMENT = 3  # Growth stops after so many stages without improvement.

    def __init__(self, rows: _FitRows, log: _ProgressLog, max_error: float = inf):
        """A finite `max_error` means that `rows` are an exact table, to be interpolated within it."""
        self.all_rows, self.log, self.max_error = rows, log, max_error
        sample = slice(self.MAX_SEARCH_ROWS)
        self.rows = _make_fit_rows(rows.X[sample], rows.y[sample], rows.weight[sample], rows.low, rows.high)
        self.D = len(rows.design)  # the number of parameters of one piece
        model = _LogSumExpModel(self.rows, 0.1, 0.1, softness_range=(1.0, 1.0))
        self.plane = self._fit_model(model, np.zeros((1, self.D + 1)))

    def fit_candidates(self, max_pieces: int = MAX_PIECES) -> list[_Candidate]:
        """Return the best candidate, refined, and the others: a quadratic, up to `max_pieces`, and kinks.

        A large table gets only the best. More pieces are added while that exceeds `max_error`.
        """
        n, D = len(self.all_rows.y), self.D
        # With nearly n parameters a fit interpolates, and its score is far too low.
        max_pieces = min(max_pieces, min(self.MAX_PARAMETERS, 3 * n // 4) // D)
        quadratic_pieces = 2 * (D - 1)
        if quadratic_pieces * D > self.MAX_PARAMETERS:
            quadratic_pieces = min(D, self.MAX_PARAMETERS // D)
        quadratic = self.fit_quadratic(quadratic_pieces) if quadratic_pieces > 1 and D > 2 else self.plane

        stages, stages_without_improvement, piece_count = [self.plane], 0, 1
        while piece_count < max_pieces and stages_without_improvement < self.MAX_STAGES_WITHOUT_IMPROVEMENT:
            # The quadratic competes only with stages that have enough pieces to curve in every direction.
            competitors = [quadratic] if piece_count >= D else []
            piece_count = self._add_stage(stages, piece_count, max_pieces)
            is_better = _select_best_candidate(competitors + stages) is stages[-1]
            stages_without_improvement = 0 if is_better else stages_without_improvement + 1
        best = _select_best_candidate([*stages, quadratic])
        while _compute_max_error(best) > self.max_error and piece_count < min(
            self.MAX_PARAMETERS // D, self.MAX_PIECES, n
        ):
            piece_count = self._add_stage(stages, piece_count, self.MAX_PIECES)
            best = min(best, *stages, key=_compute_max_error)
        best = self._refine_candidate(best)
        if n > self.MAX_AVERAGED_ROWS:
            return [best]
        if D == 2 or best.score < 1e-4:  # On a noisy surface, kinks would fit the rows of high leverage.
            stages.append(_select_best_candidate(map(self._refit_with_kinks, stages[:4]), self.max_error))
        return [best, quadratic, *stages]

    def fit_piece_count(self, target: int) -> _Candidate:
        """Return the best candidate with exactly `target` pieces."""
        stages, piece_count = [self.plane], 1
        while piece_count < target:
            piece_count = self._add_stage(stages, piece_count, target)
        candidates = stages[-1:]
        if 1 < target <= self.D or target == 2 * (self.D - 1):
            candidates.append(self.fit_quadratic(target))
        if target > 1 and target * self.D <= 40:  # Seeded random restarts find optima that splitting misses.
            for perturbations in np.random.default_rng(0).normal(0, 0.3, (10, target, self.D)):
                candidates.append(
                    self._fit_perturbed_plane(perturbations, 0.3, _LogSumExpModel.softness_range)
                )
        return self._refine_candidate(_select_best_candidate(candidates))

    def _refine_candidate(self, best: _Candidate) -> _Candidate:
        """Continue fitting `best` to its optimum, on all the rows."""
        model = replace(best.model, rows=self.all_rows)
        max_rounds = 3 if len(model.rows.y) > self.MAX_SEARCH_ROWS else 25
        return self._fit_model(model, best.state.theta, max_rounds, 0.1)

    def _refit_with_kinks(self, candidate: _Candidate) -> _Candidate:
        """Refit `candidate` at the minimum softness, which the roughness penalty would never let it reach.

        The initial alpha is a ridge that gives a piece the flattest slope that its rows allow.
        """
        T = _LogSumExpModel.softness_range[0]
        model = _LogSumExpModel(self.rows, 0.01 * T, softness_range=(T, T))
        return self._fit_model(model, model.pack_parameters(candidate.state.theta[0, :-1], T), 25)

    def _fit_model(
        self, model: Any, theta: Array, max_rounds: int = 8, min_decrease: float = 0.5
    ) -> _Candidate:
        damping = 0.01 / max(model.softness_range[0], 1)
        candidate = _fit_with_evidence(model, theta, max_rounds, min_decrease, self.max_error, damping)
        self.log.report(f"{theta.size // self.D} pieces leave {candidate.score:.4g} of the variance")
        return candidate

    def _add_stage(self, stages: list[_Candidate], piece_count: int, max_pieces: int) -> int:
        """Append a candidate with more pieces than the last one's `piece_count`, and return their number."""
        _, last_model, state = stages[-1]
        model = _LogSumExpModel(self.rows, last_model.alpha, last_model.noise_variance)
        piece_count = min(max(piece_count + 1, int(1.4 * piece_count)), max_pieces)
        stages.append(self._fit_model(model, model.split_pieces(state, piece_count)))
        return piece_count

    def _fit_perturbed_plane(self, perturbations: Array, T: float, softness_range: _FloatPair) -> _Candidate:
        """Fit pieces that start as the plane plus each row of `perturbations`, at softness T."""
        _, plane, state = self.plane
        W = (state.theta[:, :-1] + perturbations).clip(self.rows.low, self.rows.high)
        model = _LogSumExpModel(self.rows, plane.alpha, plane.noise_variance, softness_range)
        return self._fit_model(model, model.pack_parameters(W, T), 12, 0.1)

    def fit_quadratic(self, piece_count: int) -> _Candidate:
        """Fit very soft pieces, starting along the principal Hessian directions of the plane's residuals.

        An opposite pair for each feature cancels the cubic terms. Fewer pieces start at a simplex's vertices.
        """
        X, _, _, weight, low, high = self.rows
        r = self.plane.state.r
        center = np.average(X, 0, weight)
        X = X - center
        curvature, axes = linalg.eigh(X.T @ (X * (weight * r)[:, None]) / len(r))
        curvature = np.maximum(curvature, 0.1 * r.std()) / np.maximum(1, X.var(axis=0) @ axes**2)
        axes *= np.copysign(np.sqrt(curvature), axes.sum(axis=0))
        if piece_count == 2 * len(axes):
            vertices = np.kron([[1], [-1]], np.eye(len(axes))) / sqrt(2)
        else:
            vertices = linalg.qr(np.eye(piece_count) - 1 / piece_count)[0][:, :-1]
        slopes = sqrt(piece_count / 2) * vertices @ axes[:, -vertices.shape[1] :].T
        # The slopes grow as sqrt(T). They start within a third of their bounds, as the fit may enlarge
        # them.
        bound_ratio = (3 * abs(slopes) / (np.maximum(high, -low)[:-1] + _TINY)).max()
        T = max(1 / max(bound_ratio**2, 1 / self.QUADRATIC_SOFTNESS), 1)
        slopes *= sqrt(T)
        return self._fit_perturbed_plane(np.column_stack([slopes, -slopes @ center]), T, (T, T))


def _compute_knot_coordinate(x: Array) -> Array:
    """For sorted x, return the mean of its distance and its rank, each scaled to [0, 1]."""
    return ((x - x[0]) / np.ptp(x) + x.searchsorted(x) / (len(x) - 1)) / 2


class _CurveSearch:
    """Finds a smooth curve for rows of one feature: splines, and a few log-sum-exp pieces."""

    # Rows are averaged in so many bins. That is under `_JACOBIAN_ROWS`, so they can be sorted.
    BIN_COUNT = 4000
    INITIAL_KNOTS = 32
    KNOTS_PER_REFINEMENT = 24  # added for an exact table
    # The evidence has local maxima. The first start finds a parabola, and the second keeps peaks of
    # curvature.
    INITIAL_ALPHAS = 1e3, 0.1
    MAX_PIECES = 4

    def __init__(self, rows: _FitRows, log: _ProgressLog, max_error: float):
        """A finite `max_error` means that `rows` are an exact table, to be interpolated within it."""
        x, y, weight = np.array([rows.X[:, 0], rows.y, rows.weight])[:, rows.X[:, 0].argsort()]
        variation = np.append(0, abs(np.diff(y)).cumsum())  # It keeps the bins narrow where y is steep.
        coordinate = (2 * _compute_knot_coordinate(x) + variation / (variation[-1] + _TINY)) / 3
        bins = _find_distinct_rows(np.round(coordinate[x.searchsorted(x), None] * self.BIN_COUNT))
        y = _average_groups(y, weight, *bins)[0]
        x, weight = _average_groups(x, weight, *bins)
        self.u = x - x[0]
        self.chords = np.diff(y) / np.diff(x)
        self.log, self.max_error = log, max_error
        self.is_noiseless = max_error < inf

        low = 0 if self.chords.min() >= 0 else -inf  # A monotone table gives a monotone fit.
        high = 0 if self.chords.max() <= 0 else inf
        low, high = np.clip([[low, -inf], [high, inf]], rows.low, rows.high)
        self.rows = _make_fit_rows(x[:, None], y, weight / weight.mean(), low, high)

    def fit_candidates(self) -> list[_Candidate]:
        """Return the best pieces and the splines or, for noisy rows, a line whose score is nearly as low."""
        search = _PieceSearch(self.rows, self.log)
        pieces = _select_best_candidate(search.fit_candidates(min(self.MAX_PIECES, len(self.u) // 3)))
        candidates = [pieces, *self._fit_splines()]
        is_line = search.plane.score < (1 + 2 / len(self.u)) * _select_best_candidate(candidates).score
        return [search.plane] if is_line and not self.is_noiseless else candidates

    def _fit_splines(self) -> list[_Candidate]:
        """Start from an exact table's chords, or else a parabola. Then move knots to where the fit curves."""
        u, knot_count = self.u, self.INITIAL_KNOTS
        grid, slope = u, 2 * u / u[-1] ** 2
        if self.is_noiseless:
            grid = np.quantile(u, np.linspace(0, 1, len(u) - 1))
            slope = np.maximum.accumulate(self.chords)
        splines = [self._fit_spline(grid, slope, knot_count, alpha) for alpha in self.INITIAL_ALPHAS]
        for _ in range(2 if self.is_noiseless else 1):
            best: Any = _select_best_candidate(splines, self.max_error)
            grid = np.union1d(u, np.linspace(best.model.knots[:-1], best.model.knots[1:], 8))
            slope = best.model.evaluate_curve(grid, best.state.theta)[0]
            if len(u) < knot_count and _compute_max_error(best) <= self.max_error < inf:
                break  # A short table is interpolated, and has no more information.
            knot_count += self.KNOTS_PER_REFINEMENT if self.is_noiseless else 0
            splines.append(self._fit_spline(grid, slope, knot_count, best.model.alpha))
        return splines

    def _fit_spline(self, grid: Array, slope: Array, knot_count: int, alpha: float) -> _Candidate:
        """Fit a spline of `knot_count` knots, starting from about this `slope` at the points of `grid`.

        The knots are evenly spaced in the mean of three coordinates: distance, rank and slope.
        """
        by_slope = (slope - slope[0]) / (np.ptp(slope) + _ZERO_ATOL)
        coordinate = 2 * np.interp(grid, self.u, _compute_knot_coordinate(self.u)) + by_slope
        knots = np.interp(np.linspace(0, coordinate[-1], knot_count), coordinate, grid)
        edges = np.concatenate([[0], (knots[1:] + knots[:-1]) / 2, knots[-1:]])
        curvature = np.diff(np.interp(edges, grid, slope)) / np.diff(edges)
        theta = np.append([0, 0], np.log(np.maximum(curvature, 0.01 / knots[-1] ** 2)))[None]
        spline = _SplineModel.create(self.rows, knots, alpha)
        return _fit_with_evidence(spline, theta, 20, 0.1, self.max_error)


def _estimate_noise_scale(values: Array, residuals: Array, current: Array) -> Array:
    """Return each row's noise scale: `current`, unless it is significantly linear in the fitted `values`.

    The scale is the distance from a level below all the values or above them. A Laplace likelihood chooses
    that level, as it is robust to outliers. Its deviance must decrease by 0.02 per row and, to replace equal
    scales, by 5, which has a p-value of about 0.05. It omits values beyond 2 sd(y): a fit can interpolate
    such an isolated row, whose small residual would hide the trend.
    """
    ordered = residuals[values.argsort()]
    if ordered[1:] @ ordered[:-1] > ordered @ ordered / 2:  # Autocorrelated residuals are bias, not noise.
        return current
    errors = abs(residuals) + 1e-3  # Less may be the fit's own error.

    def compute_deviance(scale: Array) -> float:
        """Return the deviance per row, up to a constant."""
        ratios = (errors / scale)[abs(values) < 2]
        return 2 * (np.log(ratios.mean()) - np.log(ratios).mean())

    scales = (
        distance + offset
        for distance in (values - values.min(), values.max() - values)
        for offset in (np.quantile(distance, 0.1) + 1e-3) * 2.0 ** np.arange(-3, 8)
    )
    best = min(scales, key=compute_deviance)
    min_decrease = max(0 if np.ptp(current) else 5 / len(errors), 0.02)
    return best if compute_deviance(current) - compute_deviance(best) > min_decrease else current


def _build_smooth_function(candidate: _Candidate) -> SmoothFunction:
    W, T = candidate.model.get_pieces(candidate.state)
    return SmoothFunction(W[:, :-1], W[:, -1], T)


class _SmoothFitter:
    """Fits smooth functions within the limits that a pilot, the default certified fit, suggests.

    The data alone limit neither an end slope nor how far the fit falls between distant rows, and the
    candidates' scores can't tell that a table is exact.
    """

    PILOT_ROWS = 1000  # in several features
    # A slope may exceed the pilot's by this fraction, plus sd(y) / sd(x). A curve also has a log barrier.
    SURFACE_SLOPE_RTOL = 0.5
    # A curve gets the larger fraction if it has noise, but too little to cause a sharp turn at an end: the
    # pilot's errors are all under `LOW_NOISE_ERROR` times sd(y).
    CURVE_SLOPE_RTOLS, LOW_NOISE_ERROR = (2, 6), 0.08
    # If those bounds multiply the score by more than this over the number of rows, the pilot is wrong.
    MAX_BOUNDED_SCORE_RATIO_TIMES_ROWS = 2000
    MIN_PARABOLA_ROWS = 5  # Fewer often fit one by chance.
    MIN_PARABOLA_SLOPE_EXCESS = 0.3  # in sd(y) / sd(x)
    CONVEXITY_RTOL = 0.05  # A curve is exact if the pilot's error is under this, times y's range / rows².
    INTERPOLATION_RTOL = 5e-4  # It is then interpolated within this fraction of that range.
    MAX_SURFACE_RTOL = 0.01  # The same for a surface of few rows, which may be convex by chance.
    SURFACE_RTOL_FACTOR = 100  # With more rows, the fraction is this / rows^(4 / features).
    # Weights may add to the unweighted loss at most this fraction of y's variance, and this multiple of the
    # score.
    MAX_WEIGHTING_ERROR, MAX_WEIGHTING_RATIO = 0.15, 4
    # The pilot's weight in a surface's average is this over sqrt(rows), relative to the best candidate's, if
    # their losses are equal.
    PILOT_WEIGHT = 8
    PROBE_COUNT = 600

    def __init__(self, rows: _FitRows, piece_count: int, log: _ProgressLog):
        """A `piece_count` of 0 means any number of pieces."""
        self.rows, self.piece_count, self.log = rows, piece_count, log
        d = rows.X.shape[1]
        self.is_curve = d == 1 and len(np.unique(rows.X)) > 2
        sample = slice(None if self.is_curve else self.PILOT_ROWS)
        low, high = rows.low[:-1], rows.high[:-1]
        options = _RegressionOptions(monotone=np.sign(high) + np.sign(low), max_slope=np.maximum(high, -low))
        data = _RegressionData(_Table(rows.X[sample], rows.y[sample], rows.weight[sample]), options)
        solver = _make_solver(data.scaled_problem)
        lam, scores = _select_regression_lam(data, solver, log)
        # The pilot of an exact table may become the result, so it is solved in full.
        solution = (
            solver.solve_approximately(lam) if scores else solver.postprocess(solver.solve(lam, 1e-4, 2000))
        )
        self.pilot = data.unscale_solution(solution)[0]
        log.stage = "fitting smooth candidates:"

        # Random points in and around the rows. Features are drawn independently, so that these also test the
        # directions in which correlated features seldom vary.
        self.probes = np.random.default_rng(0).permuted(
            np.resize(1.1 * rows.X, (self.PROBE_COUNT, d)), axis=0
        )

        self.pilot_loss = min(scores.values(), default=inf) + _TINY
        pilot_error = abs(self.pilot(rows.X) - rows.y).max()  # including the rows outside its sample
        curve_rtol = self.CURVE_SLOPE_RTOLS[bool(scores and pilot_error < self.LOW_NOISE_ERROR)]
        slopes = np.sort(self.pilot.slopes, axis=0)[[0, -1]]
        margin = (curve_rtol if self.is_curve else self.SURFACE_SLOPE_RTOL) * abs(slopes) + 1
        self.low, self.high = np.c_[slopes + margin * [[-1], [1]], [-inf, inf]].clip(rows.low, rows.high)

        y_range = np.ptp(rows.y)
        # With more features, rows are further apart, and larger noise is convex by chance.
        unit = y_range / len(rows.y) ** min(4 / d, 2)
        self.tolerance = self.INTERPOLATION_RTOL * y_range * max(d - 1, 1) ** 2
        surface_tolerance = min(self.SURFACE_RTOL_FACTOR * unit, self.MAX_SURFACE_RTOL * y_range)
        self.max_error = (
            pilot_error + max(0 if self.is_curve else surface_tolerance, self.tolerance) + _FLOAT32_RTOL
        )
        if scores or self.is_curve and pilot_error > self.CONVEXITY_RTOL * unit + _FLOAT32_RTOL:
            self.max_error = inf  # The rows are noisy.

    def fit_weighted(self, weight: Array) -> SmoothFunction:
        """Return the best fit with this `weight` on each row, and set `best_score`."""
        rows = self.rows._replace(weight=weight / weight.mean())
        self.best_score = inf  # the score of that fit's best candidate
        if self.piece_count:
            return _build_smooth_function(_PieceSearch(rows, self.log).fit_piece_count(self.piece_count))
        search: Any = _CurveSearch if self.is_curve else _PieceSearch
        # A surface's soft pieces fit best if their slopes may exceed the function's, so that is tried first.
        for each in (rows, rows._replace(low=self.low, high=self.high))[self.is_curve :]:
            candidates = search(each, self.log, self.max_error).fit_candidates()
            best = _select_best_candidate(candidates, self.max_error)
            if best.score > self.MAX_BOUNDED_SCORE_RATIO_TIMES_ROWS / len(weight) * self.best_score:
                break
            self.best_score = best.score
            if self.is_curve and (parabola := self._fit_excluded_parabola(best)):
                return parabola
            if len(candidates) > 1 and self.max_error == inf:
                best = self._fit_average(candidates)
            s = _build_smooth_function(best)
            slopes, low, high = s.subgradient(self.probes), self.low[:-1], self.high[:-1]
            # A pilot of only some rows underestimates the steepest slopes.
            if (
                len(weight) > self.PILOT_ROWS
                or ((slopes >= low - abs(low)) & (slopes <= high + abs(high))).all()
            ):
                break
        if self.max_error == inf or abs(s(rows.X) - rows.y).max() < self.max_error + self.tolerance:
            return s
        # No smooth fit interpolates. The pilot's pieces are chords, which are too high between the rows.
        return SmoothFunction(self.pilot.slopes, self.pilot.intercepts - self.tolerance / 20, _FLOAT32_RTOL)

    def _fit_excluded_parabola(self, best: _Candidate) -> SmoothFunction | None:
        """Return a parabola whose slopes are far outside the limits of `best`, if its score is as low.

        It can turn between two distant rows, which neither the pilot nor the table's monotonicity reveals.
        """
        rows = best.model.rows
        search = _PieceSearch(rows._replace(low=self.rows.low, high=self.rows.high), self.log)
        candidate = search.fit_quadratic(2)
        parabola = _build_smooth_function(candidate)
        slopes = parabola.subgradient(rows.X)
        is_accepted = (
            len(slopes) >= self.MIN_PARABOLA_ROWS
            and abs(slopes - slopes.clip(rows.low[0], rows.high[0])).max() > self.MIN_PARABOLA_SLOPE_EXCESS
            and candidate.score < best.score + _FLOAT32_RTOL
            and _compute_max_error(candidate) < self.max_error
        )
        return parabola if is_accepted else None

    def _fit_average(self, candidates: list[_Candidate]) -> _Candidate:
        """Fit one model to the mean of `candidates`, weighted by the pseudo-likelihood of their scores.

        Each candidate that has much weight is refitted, and the closest is returned. A surface's mean
        includes the pilot, which extrapolates more safely. It is matched at `probes` too, where the
        candidates differ most, and at a few points twice as far out.
        """
        rows = candidates[0].model.rows
        row_count = len(rows.y)
        scores = np.array([candidate.score for candidate in candidates])
        weights = _compute_pseudo_likelihood(scores, 3 * row_count if self.is_curve else row_count)
        total = weights.sum()
        if not self.is_curve:  # The remaining weight goes to `rows.y`, which becomes the pilot.
            total += self.PILOT_WEIGHT / sqrt(row_count) * (scores.min() / self.pilot_loss) ** 2
            X = np.vstack([rows.X, self.probes, 2 * self.probes[:30]])
            weight = np.append(rows.weight, np.full(len(X) - row_count, row_count / self.PROBE_COUNT))
            rows = _make_fit_rows(X, self.pilot(X), weight, rows.low, rows.high)
        r = weights @ [replace(model, rows=rows).evaluate(state.theta).r for _, model, state in candidates]
        r /= total
        # Probes far from correlated rows can have huge values, which must not decide the fit.
        target = rows._replace(y=rows.y - r, weight=rows.weight / (1 + r**4))
        return _select_best_candidate(
            _fit_with_evidence(replace(model, rows=target), state.theta, 2, 0.5)
            for _, model, state in compress(candidates, weights > 0.1)
        )

    def fit_reweighted(self) -> SmoothFunction:
        """Fit by iteratively reweighted least squares, while the noise grows with the fitted value.

        A weighted fit is rejected if it adds more than `allowance` to the unweighted loss.
        """
        X, _, y, weight, _, _ = self.rows
        best = self.fit_weighted(weight)
        if self.max_error < inf:  # An exact table's residuals are bias, not noise.
            return best
        allowance = min(self.MAX_WEIGHTING_ERROR, self.MAX_WEIGHTING_RATIO * self.best_score)
        values = best(X)
        max_loss = (weight * (y - values) ** 2).mean() + allowance
        scale = np.ones(len(y))
        for _ in range(3):
            previous, scale = scale, _estimate_noise_scale(values, (y - values) * np.sqrt(weight), scale)
            if scale is previous:
                break
            weighted = self.fit_weighted(weight / scale**2)
            values = weighted(X)
            if (weight * (y - values) ** 2).mean() > max_loss:
                break
            best = weighted
        return best


def _make_smooth_rows(data: _RegressionData) -> _FitRows:
    """Return the rows of `data` in random order, with its slope bounds."""
    table = np.column_stack([data.X, data.y, data.weight])[_get_fixed_permutation(data.row_count)]
    if data.X.shape[1] > 1:  # The search amplifies rounding error, which would make it depend on the units.
        table = table.round(9) + 0.0
    bounds = np.column_stack([data.scaler.scale_shape(1).slope_bounds, [-inf, inf]])
    with np.errstate(over="ignore"):  # Rounding the bounds makes them independent of the units too.
        low, high = bounds.astype(np.float32).astype(float)
    return _make_fit_rows(table[:, :-2], *table[:, -2:].T.copy(), low, high)


_MAX_SMOOTH_PARAMETERS = 2000


def fit_smooth(
    X: ArrayLike,
    y: ArrayLike,
    n_pieces: int | str = "auto",
    *,
    concave: bool = False,
    monotone: _PerFeature = None,
    max_slope: _PerFeature = None,
    sample_weight: ArrayLike | None = None,
    verbose: bool = False,
) -> SmoothFunction:
    """A smooth convex function that fits y by least squares: the best fit for predictions and slopes.

    It is a soft maximum of affine pieces, with a penalty on its curvature that leaves a linear trend
    free. The data choose the number of pieces, their softness and the penalty. The shape holds
    exactly, everywhere, but the fit is a local optimum, and has no certificate.

    - Rows that share an x act as their mean, weighted by their number.
    - Candidate fits of noisy rows (up to 4,000, for a surface) are averaged, with weights from their
      estimated errors on new rows. If a line is about as good as any curve, it is returned as it is.
    - The default `fit_convex` is a pilot, and has a share in a surface's average if it predicts well. A
      curve's slopes may exceed the pilot's by twice their size (six times, with low noise), plus
      ``sd(y) / sd(x)``, and a log barrier keeps them from that bound. A surface of up to 1,000 rows whose
      slopes are far beyond the pilot's is refitted within bounds, unless that multiplies its estimated
      squared error by 2,000 / rows.
    - If the pilot finds no noise, the table is interpolated: a curve to 0.1% of its range, and a surface to
      0.1% times (features - 1)², plus up to 1% if its rows are far apart. A surface's pilot fits at most
      1,000 rows, and its largest error on the rest is allowed too. If no smooth fit is that close, the
      pilot's pieces are returned.
    - With no `sample_weight`, if the noise clearly grows with the fitted value, as for firms of very
      different sizes, rows are weighted for that, unless the unweighted squared error then rises by 15% of
      y's variance or by 4 times its estimated error. Pass ``sample_weight=np.ones(n)`` to prevent it.
    - In one feature, the curvature is as smooth as the data allow, and the end curvature continues for up to
      a quarter of x's range. There may be thousands of pieces.
    - In one feature, a monotone table stays monotone. But a parabola that is far outside this limit or the
      pilot's is returned if it fits five or more rows as well, so set `monotone` to guarantee a direction.

    A number for `n_pieces` replaces the pilot's limits and the rules for one feature by a plain fit of so
    many pieces. Time grows with the cube of pieces times features, so ``n_pieces * (features + 1)`` may be at
    most 2,000, and so may ``features + 1`` with "auto". The other arguments are those of `fit_convex`.

    A near-quadratic fit has a very large `softness` and large `slopes`, which nearly cancel: read slopes
    from `subgradient`. Beyond the data such a fit keeps curving, as a quadratic does, and a conic
    solver may warn that it minimised it less accurately.

    >>> x = np.linspace(0, 2, 50)
    >>> s = fit_smooth(x, np.exp(x))
    >>> round(s(1), 3), s.subgradient(1).round(2)
    (2.718, array([2.72]))
    """
    is_auto = isinstance(n_pieces, str) and n_pieces == "auto"
    piece_count = 0 if is_auto else _check_positive_int(n_pieces, "n_pieces, unless 'auto',")
    table = _check_table(X, y, sample_weight)
    d = table.X.shape[1]
    if (piece_count or 1) * (d + 1) > _MAX_SMOOTH_PARAMETERS:
        raise ValueError(
            f"n_pieces * (features + 1) may be at most {_MAX_SMOOTH_PARAMETERS}, "
            f"but n_pieces is {n_pieces!r} and X has {d} features: fit_convex has no such limit"
        )
    data = _RegressionData(
        table, _RegressionOptions(1, concave, monotone, max_slope), average_replicates=True
    )
    log = _ProgressLog(verbose)
    fitter = _SmoothFitter(_make_smooth_rows(data), piece_count, log)
    s = fitter.fit_reweighted() if sample_weight is None else fitter.fit_weighted(fitter.rows.weight)
    f = data.scaler.unscale_part(s.slopes, s.intercepts)
    return SmoothFunction(
        f.slopes, f.intercepts, s.softness * abs(data.scaler.y_scale), f.concave, table.names
    )


# ==================================================================================================
# Production and cost frontiers
#
# CNLS (Kuosmanen, 2008) fits the mean, with contextual variables as in Johnson and Kuosmanen (2011).
# StoNED (Kuosmanen and Kortelainen, 2012) then splits its errors into normal noise and half-normal
# inefficiency by their moments. Scores follow Jondrow, Lovell, Materov and Schmidt (1982).
# ==================================================================================================


_HALF_NORMAL_MEAN = sqrt(2 / math.pi)  # of a half-normal variable with scale 1
_FRONTIER_TOL = 1e-6  # the relative gap of a frontier's mean fit


def _mask_undefined(undefined: Array, values: Any, cause: str) -> Any:
    """Return `values`, with NaN and a warning that gives the `cause` where they are `undefined`."""
    if not np.any(undefined):
        return values
    warn(f"{np.count_nonzero(undefined)} of {np.size(undefined)} rows get NaN: {cause}", stacklevel=3)
    return np.where(undefined, nan, values)[()]


@dataclass(frozen=True, eq=False)
class Frontier(_VersionedPickle):
    """A production or cost frontier, from `fit_frontier`. Call it for values, and `subgradient` for slopes.

    Any skew towards inefficiency makes `sigma_u` positive, and noise alone does that in most small samples.
    Unless `skewness_p_value` is small, the scores are not statistically meaningful.

    Attributes:
        function: The mean fit f at a context of 0, a `ConvexFunction` of X. Under log errors its ``info`` is
            None, as nothing is proven of it.
        coefficients: δ, the effect of each column z of the context, by name or else by position.
        residuals: ``log(y / f(x)) - δ·z``, or ``y - f(x) - δ·z`` if errors are additive, for each row.
        sigma_u, sigma_v: The scales of inefficiency u and of noise, in the residuals' units.
        efficiency: A score for each row, at most 1, which is efficient. With u at its mean given the row's
            residual, it is ``exp(-u)`` under log errors. Under additive errors it is ``1 - u / frontier``
            for production, but never below 0, and ``frontier / (frontier + u)`` for cost. It is NaN where
            that frontier is not positive. pyStoNED's cost scores are the reciprocal, and its additive
            scores use another formula.
        errors: "log" or "additive".
        converged: Whether the fit met its tolerance.
        skewness: Of the residuals of a translog least-squares fit. A convex fit's own residuals are skewed
            even without inefficiency, as it can follow only one side of the noise at the data's boundary.
        skewness_p_value: The one-sided probability that symmetric noise is as skewed towards inefficiency,
            by a studentised normal approximation. Both are NaN in a frontier stored before version 0.4.0.
    """

    function: ConvexFunction
    coefficients: dict[Hashable, float]
    residuals: Array
    sigma_u: float
    sigma_v: float
    efficiency: Array
    errors: str
    converged: bool
    skewness: float = nan
    skewness_p_value: float = nan

    _NOT_POSITIVE_MESSAGE = "they lie so far outside the data that the frontier is not positive there"

    @property
    def interpolated(self) -> Array:
        """Whether the fit passes through each row, as it can at the boundary of the data.

        Such a row's residual is 0 whatever its inefficiency, so its score and slopes mean nothing.
        """
        noise_std = hypot(self.sigma_u, self.sigma_v) or inf  # Both are 0 if every residual is.
        return abs(self.residuals) <= sqrt(_FRONTIER_TOL) * noise_std

    def __call__(self, X: ArrayLike, context: ArrayLike | None = None) -> Any:
        """The frontier: the mean fit, moved by the mean inefficiency and by `context`.

        A frontier that was fitted with a context needs one: a row for each of X, or one row for all.
        Under log errors, where the fit is not positive, it gives NaN and a warning.
        """
        mean, shift = self._compute_mean_and_shift(X, context)
        if self.errors == "additive":
            return mean + shift
        return _mask_undefined(mean <= 0, mean * np.exp(shift), self._NOT_POSITIVE_MESSAGE)

    def subgradient(self, X: ArrayLike, context: ArrayLike | None = None) -> Array:
        """The slopes in X of ``self(X, context)``, which are shadow prices: marginal products or costs.

        They aren't unique at kinks, where most rows lie. See `ConvexFunction.subgradient`.
        """
        mean, shift = self._compute_mean_and_shift(X, context)
        slopes = self.function.subgradient(X)
        if self.errors == "additive":
            return slopes
        return (slopes.T * _mask_undefined(mean <= 0, np.exp(shift), self._NOT_POSITIVE_MESSAGE)).T

    def _compute_mean_and_shift(self, X: Any, context: Any) -> tuple[Any, Any]:
        """Return f at X, and the shift from f, or from log f, to the frontier."""
        _check_row_order(X=X, context=context)
        mean = self.function(X)
        shift = -self.function._sign * self.sigma_u * _HALF_NORMAL_MEAN
        names = tuple(self.coefficients)
        if context is None:
            if names:
                raise ValueError(f"the frontier depends on the context {list(names)}: pass it, or its mean")
            return mean, shift
        if not names:
            raise ValueError("context was given, but the frontier was fitted without one")
        named = names != tuple(range(len(names)))
        Z = _check_queries(context, len(names), names if named else None, "context")[0]
        if len(Z) not in (1, np.size(mean)):
            raise ValueError(f"context has {len(Z)} rows, but X has {np.size(mean)}")
        return mean, shift + (Z @ list(self.coefficients.values())).squeeze()

    def __repr__(self) -> str:
        f = self.function
        rows = {
            "sum of squares": self.residuals @ self.residuals,
            **{f"context {name!r}": delta for name, delta in self.coefficients.items()},
            "skewness of residuals": self.skewness,
            "p-value of skewness": self.skewness_p_value,
            "interpolated rows": self.interpolated.sum(),
            "sigma_u (inefficiency)": self.sigma_u,
            "sigma_v (noise)": self.sigma_v,
            "mean efficiency": np.ma.filled(np.ma.masked_invalid(self.efficiency).mean(), nan),
            "minimum efficiency": np.fmin.reduce(self.efficiency),
        }
        kind = "production" if f.concave else "cost"
        returns = "constant" if f.homogeneous else "variable"
        title = f"Frontier: {kind}, {returns} returns, {self.errors} errors, {len(self.residuals)} rows"
        lines = [f"  {label:24} {value:12.6g}" for label, value in rows.items()]
        return "\n".join([title if self.converged else f"{title}, not converged", *lines])


class _LogErrorSolver:
    """Least squares in ``r = log y - log f(x) - δ·z``, by the Gauss-Newton method with a line search.

    Near values g of f at the points, log f is about ``log g + (f - g) / g``. The residual is then
    ``(g * (1 + log(y / g)) - f - g * δ·z) / g``: that of an ordinary fit, with weights 1 / g² and linear
    columns g * z. Each step solves that certified problem, and moves g and δ towards its solution. They
    have converged when its lower bound shows that no small change gains `_FRONTIER_TOL`.
    """

    MAX_STEPS = 40
    INITIAL_TOL = 0.1  # Early steps need only inexact solves,
    INEXACT_MAX_ITER = 400  # of at most so many iterations.
    STEP_LENGTHS = 0.5 ** np.arange(6)

    def __init__(self, table: _Table, Z: Array, options: _RegressionOptions):
        X, y, weight, _ = table
        if options.homogeneous:  # The rows must be normalised before the log is taken.
            norm = _compute_row_norms(X)
            X = X / norm[:, None]
            y = y / norm
        self.y_scale = np.median(y)
        self.context_mean = _compute_mean_and_std(Z, weight)[0]
        log_table = _Table(np.column_stack([X, Z - self.context_mean]), np.log(y / self.y_scale), weight)
        self.data = _RegressionData(log_table, options, normalize_rows=False)
        self.problem, self.sign = self.data.scaled_problem, options.sign
        self.solver = _make_solver(replace(self.problem, Z=self.problem.Z[:, :0]))
        loss, scaler = self.problem.residual_loss, self.data.scaler
        self.log_y = scaler.y_center + scaler.y_scale * loss.y
        self.floor = loss.floor * scaler.y_scale**2
        self.is_data_point = np.arange(len(loss.y)) < self.problem.origin_index
        self.weight = np.where(self.is_data_point, loss.cost_above, 0)

    def fit(self) -> tuple[ConvexFunction, Array, bool]:
        """Return the best f and δ that were found, and whether they converged."""
        data, Z = self.data, self.problem.Z
        g = np.ones(len(Z)) if self.problem.shape.homogeneous else np.exp(self.log_y)
        best, decrease = self._run_gauss_newton(g, Z[:, :0], _PrimalSolution(inf, [], _EMPTY))
        if not best.parts:
            raise ValueError("fit_frontier(errors='log') found no positive function: look for outliers in y")
        if Z.size:  # Starting from the fit without the context, the objective can only decrease.
            best = best._replace(delta=np.zeros(Z.shape[1]))
            best, decrease = self._run_gauss_newton(self._get_values(best), Z, best)

        cause = "" if data.is_exact else _INEXACT_CAUSE
        if not decrease <= 2 * _FRONTIER_TOL:
            cause = f"the predicted relative decrease {decrease:.1e} exceeds {2 * _FRONTIER_TOL:g}"
        if cause:
            warn(f"fit_frontier(errors='log') did not converge: {cause}", ConvergenceWarning, 3)
        delta = (data.scaler.linear_basis @ best.delta)[data.linear]
        shift = delta @ (self.context_mean + data.scaler.center[data.linear])
        if abs(shift) > 300:
            raise ValueError(
                f"context is so far from 0 that f would be scaled by exp({-shift:.0f}): centre it"
            )
        scaler = replace(data.scaler, y_center=0.0, y_scale=self.sign * self.y_scale * math.exp(-shift))
        return scaler.unscale_part(*best.parts[0][:2]), delta, not cause

    def _get_values(self, solution: _PrimalSolution) -> Array:
        return np.where(self.is_data_point, self.sign * solution.parts[0].values, 1)

    def _compute_objective(self, g: Array, effect: Array) -> float:
        """Return the sum of squares, given the values g of f and the `effect` δ·z at the points."""
        if g.min() <= 0:
            return inf
        return self.floor + (self.weight * (self.log_y - np.log(g) - effect) ** 2).sum()

    def _run_gauss_newton(self, g: Array, Z: Array, best: _PrimalSolution) -> tuple[_PrimalSolution, float]:
        """Iterate from the values g. Return the `best` function, and the last predicted relative decrease."""
        effect = np.zeros(len(g))
        objective, tol = best.objective, self.INITIAL_TOL  # The objective is infinite until g has the shape.
        for _ in range(self.MAX_STEPS):
            solution, lower_bound, has_stalled = self._solve_linearization(g, effect, Z, tol)
            values = self._get_values(solution)
            new_effect = Z @ solution.delta
            solution = solution._replace(objective=self._compute_objective(values, new_effect))
            if solution.objective < best.objective:
                best = solution
            denominator = max(min(objective, solution.objective, _HUGE), 1e-4 * self.weight.sum())
            decrease = (max(objective, best.objective) - lower_bound) / denominator
            if tol == _FRONTIER_TOL and has_stalled or decrease <= 2 * _FRONTIER_TOL:
                break
            if objective < inf:
                steps = [
                    (g + t * (values - g), effect + t * (new_effect - effect)) for t in self.STEP_LENGTHS
                ]
                g, effect = min(steps, key=lambda step: self._compute_objective(*step))
                objective = self._compute_objective(g, effect)
            else:
                g, effect = values.clip(g / 3, 3 * g), new_effect
                objective = solution.objective if (g == values).all() else inf
            if objective < inf:
                tol = max(min(tol, decrease) / 100, _FRONTIER_TOL)
        return best, decrease

    def _solve_linearization(
        self, g: Array, effect: Array, Z: Array, tol: float
    ) -> tuple[_PrimalSolution, float, bool]:
        """Return the solution, the lower bound and whether ADMM stalled, for the problem linearised at g and
        `effect`.
        """
        r = self.log_y - np.log(g) - effect
        damping = np.maximum(r, 1)  # Far below y, the loss has more curvature than its linearisation.
        mean_weight = np.average(damping / g**2, weights=self.weight)
        cost = self.problem.residual_loss.cost_above * damping / g**2 / mean_weight
        target = np.where(self.is_data_point, self.sign * g * (1 + effect + r / damping), 0)
        floor = (self.floor + (self.weight * r**2 * (1 - 1 / damping)).sum()) / mean_weight
        Q, R = linalg.qr(g[:, None] * Z)
        self.solver.set_problem(replace(self.problem, Z=Q, loss=_ExpectileLoss(floor, target, cost, cost)))
        result = self.solver.solve(0, tol, _MAX_ITER if tol == _FRONTIER_TOL else self.INEXACT_MAX_ITER)
        solution = _interpolate_solution(result, result.best)
        solution = solution._replace(delta=self.sign * linalg.solve(R, solution.delta))
        return solution, mean_weight * result.lower_bound, result.gap > tol or result.n_iter == _MAX_ITER


def _compute_skewness_test(X: Array, Z: Array, y: Array, sign: float) -> _FloatPair:
    """Return the skewness of y's residuals from a translog fit, and its p-value in the direction `sign`.

    The fit has the context Z, and up to a third as many other terms as rows. The standard error comes from
    the third moment's influence function, so it holds for any symmetric noise.
    """
    X, Z = (array / (abs(array).mean(axis=0) + _TINY) for array in (X, Z))
    logs = np.arcsinh(100 * X).T  # like a logarithm, but defined at 0
    terms = chain([np.ones(len(y))], logs, X.T, starmap(np.multiply, combinations_with_replacement(logs, 2)))
    design = np.column_stack([Z, *islice(terms, min(len(y) // 3 + 1, 200))])
    r = y - design @ linalg.lstsq(design, y, None)[0]
    r /= r.std() + _ZERO_ATOL * abs(y).max() + _TINY
    skewness = float((r**3).mean())
    z = sign * skewness * sqrt(len(y)) / ((r**3 - 3 * r).std() + _TINY)
    return skewness, math.erfc(z / sqrt(2)) / 2


def _estimate_error_scales(errors: Array) -> _FloatPair:
    """Return sigma_u and sigma_v by the method of moments, for `errors` in which inefficiency is positive."""
    third = float(((errors - errors.mean()) ** 3).mean())
    if third < 0:
        warn(
            "the residuals are skewed the wrong way, so sigma_u is 0 and all efficiency scores are 1",
            SkewWarning,
            stacklevel=3,
        )
    sigma_u = (max(third, 0) / (_HALF_NORMAL_MEAN * (4 / math.pi - 1))) ** (1 / 3)
    variance = errors.var() - (1 - 2 / math.pi) * sigma_u**2
    if variance < 0:
        message = f"the residuals are so skewed that sigma_v² is {variance:.3g}, below zero, so sigma_v is 0"
        warn(f"{message}, and all error counts as inefficiency: look for outliers", SkewWarning, 3)
    return sigma_u, sqrt(max(variance, 0))


def _estimate_inefficiency(errors: Array, sigma_u: float, sigma_v: float) -> Array:
    """Return the conditional mean of half-normal u, given that u plus normal noise equals `errors`."""
    if sigma_v == 0:
        return errors.clip(0, inf if sigma_u else 0)
    total = hypot(sigma_u, sigma_v)
    # Given the error, u is a normal truncated z standard deviations below its mean.
    z = errors * (sigma_u / sigma_v / total)
    central_z = np.maximum(z, -30)
    tail_z = np.minimum(z, -30)  # The normal tail underflows there, so an asymptotic series replaces it.
    tail = np.vectorize(math.erfc)(-central_z / sqrt(2)) / _HALF_NORMAL_MEAN
    return (sigma_u * sigma_v / total) * np.where(
        z > -30, z + np.exp(-(central_z**2) / 2) / tail, (2 / tail_z**2 - 10 / tail_z**4 - 1) / tail_z
    )


def _check_log_domain(X: Array, y: Array, constant_returns: bool) -> None:
    if y.min() <= 0:
        raise ValueError(f"log errors need a positive y, but it is {y.min():g} at position {y.argmin()}")
    is_invalid = (X.min(axis=1) < 0) | ~X.any(axis=1)
    if constant_returns and is_invalid.any():
        raise ValueError(
            f"log errors and constant returns need X >= 0, not all 0: see row {is_invalid.argmax()}"
        )


def fit_frontier(
    X: ArrayLike,
    y: ArrayLike,
    kind: str,
    *,
    returns: str = "variable",
    errors: str = "log",
    context: ArrayLike | None = None,
) -> Frontier:
    """A stochastic frontier by CNLS and StoNED: increasing in every column of X, with no penalty.

    With additive errors the mean fit is `fit_convex`'s, and is certified. With log errors the problem
    is not convex. It is solved by a series of certified weighted fits, until one proves that no small
    change of f and δ gains over about 1e-6 of the sum of squares. That a distant function does no better
    is not proven. The result is the best that was seen, and is never worse with a context than without.

    Args:
        X: Inputs for a production frontier, or outputs for a cost frontier: shape (n, d) or (n,).
        y: Output, or cost.
        kind: "production" (concave) or "cost" (convex).
        returns: Returns to scale: "variable", or "constant", for which f has no intercepts.
        errors: "log", for ``y = f(x) * exp(δ·z + e)``, or "additive", for ``y = f(x) + δ·z + e``.
        context: Contextual variables z, of shape (n, k) or (n,). They may be collinear dummies.

    Warns:
        SkewWarning: If the residuals are skewed the wrong way, which makes `sigma_u` 0, or so far that
            the variance of the noise comes out below zero, which makes `sigma_v` 0.
        ConvergenceWarning: If the fit does not reach its tolerance.
        UserWarning: If an additive frontier is not positive at some rows, whose scores are then NaN.
    """
    concave = bool(_check_choice(kind, "kind", ("cost", "production")))
    constant = bool(_check_choice(returns, "returns", ("variable", "constant")))
    log = _check_choice(errors, "errors", ("additive", "log"))
    _check_row_order(X=X, y=y, context=context)
    X, y, weight, names = table = _check_table(X, y)
    n, d = X.shape
    Z = X[:, :0] if context is None else _check_matrix(context, "context")
    if len(Z) != n:
        raise ValueError(f"context must have a row for each row of X, but has {len(Z)} for {n}")

    context_names = _get_feature_names(context) or range(Z.shape[1])
    if len(set(context_names)) < len(context_names):
        raise ValueError(f"context must have distinct column names, got {list(context_names)}")

    options = _RegressionOptions(1, concave, 1, linear=range(d, d + Z.shape[1]), homogeneous=constant)
    if log:
        _check_log_domain(X, y, constant)
        joint, delta, converged = _LogErrorSolver(table, Z, options).fit()
    else:
        data = _RegressionData(_Table(np.column_stack([X, Z]), y, weight), options)
        joint = _fit_certified(data, replace, _select_regression_lam, 0, _FRONTIER_TOL, _MAX_ITER)
        delta, converged = joint.slopes[0, d:], cast(FitInfo, joint.info).converged
    f = replace(joint, slopes=joint.slopes[:, :d], feature_names=names, linear=())
    residuals = (np.log(y / f(X)) if log else y - f(X)) - Z @ delta

    # Smaller residuals are the solver's error.
    has_zero_residuals = abs(residuals).max() < 1e-4 * (1 if log else np.ptp(y))
    sigma_u, sigma_v = (0.0, 0.0) if has_zero_residuals else _estimate_error_scales(f._sign * residuals)
    mean_u = sigma_u * _HALF_NORMAL_MEAN
    u = _estimate_inefficiency(f._sign * residuals + mean_u, sigma_u, sigma_v)
    if log:
        efficiency = np.exp(-u)
    else:
        frontier = y - residuals - f._sign * mean_u
        cause = 'the frontier is not positive, so there is no score. If errors grow with y, use errors="log"'
        frontier = _mask_undefined(frontier <= 0, frontier, cause)
        efficiency = np.maximum(1 - u / frontier, 0) if concave else frontier / (frontier + u)
    coefficients = dict(zip(context_names, delta.tolist(), strict=True))
    skewness_test = _compute_skewness_test(X, Z, np.log(y) if log else y, f._sign)
    return Frontier(
        f, coefficients, residuals, sigma_u, sigma_v, efficiency, errors, converged, *skewness_test
    )


# ==================================================================================================
# The paper's all-pairs ADMM, for comparison
# ==================================================================================================


def _iterate_paper_admm(X: Array, y: Array, lam: float, rho: float) -> Iterator[Array]:
    """Yield each iteration's slopes A and values f as one (n, d + 1) array. X must be centred.

    Block one solves for f, and then A. Block two is the pairs' slacks, and the prox p of the slopes, whose
    multiplier is eta.
    """
    n, d = X.shape
    # Eliminating the slopes from block one leaves an n by n system for the values.
    inverse = linalg.inv(X.T @ X + np.eye(d) + n * X[:, :, None] * X[:, None, :])
    U = np.c_[X, np.ones(n)]
    Z = np.einsum("ikl,il->ik", inverse, X)
    P = np.dstack([inverse, -Z])
    XP = np.einsum("ik,ikl->il", X, P)
    system = U @ (-np.vstack([P.sum(axis=0), -XP.sum(axis=0)]) @ U.T - n * XP.T) - n * XP @ U.T - 2
    system.flat[:: n + 1] += 2 / (n * rho) + 2 * n - n * n * _compute_row_dots(X, Z)
    system = linalg.inv(system)

    u = np.zeros((n, n))  # each pair's multiplier minus its slack, so that |u| is their sum
    column_sums = np.zeros(n)  # of |u|
    moments = np.zeros((n, d + 1))
    p, eta = np.zeros((2, n, d))
    while True:
        t = np.einsum("ikl,il->ik", inverse, p - eta + moments[:, d:] * X - moments[:, :d])
        xt = _compute_row_dots(X, t)
        f = system @ (2 * y / (n * rho) + n * xt - xt.sum() + X @ t.sum(axis=0) + column_sums - moments[:, d])
        A = t + (n * f - f.sum())[:, None] * Z + inverse @ (f @ X)

        planes = np.c_[A, f - (A * X).sum(axis=1)]
        column_sums[:] = 0
        for first in range(0, n, 32):  # A block of 32 rows fits in the cache.
            rows = slice(first, first + 32)
            u[rows] = np.maximum(u[rows], 0) + planes[rows] @ U.T - f
            magnitude = abs(u[rows])
            moments[rows] = magnitude @ U
            column_sums += magnitude.sum(axis=0)
        p = prox_linf(A + eta, lam / rho)
        eta += A - p
        yield np.c_[A, f]


def paper_admm(
    X: ArrayLike, y: ArrayLike, lam: float, n_iter: int, rho: float | None = None, average: bool = True
) -> ConvexFunction:
    """The paper's two-block ADMM on all n² pairs, for `fit_convex`'s problem with standardize=False.

    It runs exactly `n_iter` iterations and returns one piece per row, in order: the mean of the
    iterates, or the last if not `average`. The step size `rho` defaults to Theorem 2's,
    ``sqrt(d) * lam² / n``. It certifies nothing, so ``info.lower_bound`` is 0. It refuses data that
    would need over 2 GiB, which is from about 8,000 rows.
    """
    X, y, _, names = _check_table(X, y)
    n, d = X.shape
    lam = _check_positive_float(lam, "lam", allow_zero=True)
    n_iter = _check_positive_int(n_iter, "n_iter")
    if rho is None and lam == 0:
        raise ValueError("rho must be given when lam is 0, as Theorem 2's step size is then 0")
    rho = _check_positive_float(d**0.5 * lam**2 / n if rho is None else rho, "rho")
    gibibytes = 8 * (4 * n * n + 3 * n * d * d) / 2**30
    if gibibytes > 2:
        raise ValueError(
            f"X has {n} rows: paper_admm would need {gibibytes:.1f} GiB, over its limit of 2 GiB"
        )
    centered = X - X.mean(axis=0)
    radius = abs(centered).max()
    if n * radius**2 * _TIE_RTOL > 1:  # The linear systems add 1 to such terms.
        raise ValueError(f"X reaches {radius:.1e} from its mean, too far for paper_admm: standardise X")

    total: Any = 0
    for iterate in islice(_iterate_paper_admm(centered, y, lam, rho), n_iter):
        total = total + iterate / n_iter if average else iterate
    slopes = total[:, :d]
    function = ConvexFunction(slopes, total[:, d] - (slopes * X).sum(axis=1), feature_names=names)
    objective = float(((function(X) - y) ** 2).mean() + lam * abs(slopes).max(axis=0).sum())
    return replace(function, info=FitInfo(lam, objective, 0.0, 1.0, False, n_iter))


# ==================================================================================================
# Online convex optimisation
#
# Each round a learner outputs weights w, receives a subgradient g of that round's loss, and steps at some
# rate. Let R be its regulariser, 1-strongly convex in a norm, with minimum 0 at the first weights. If the
# rate never increases then, with dual norms, the regret against any u in the domain is at most
#
#     lazy,   w = argmin (sum of g)·w + R(w) / rate:   max R / last rate + sum of rate |g|² / 2
#     greedy, w = project(w - rate * g):               max R / first rate + sum of rate |g|² / 2
#                                                        + diameter² / 2 * (1 / last - 1 / first rate)
#
# The sum is the stability term. Its lazy terms use the rate that chose w, and are also at most diameter *
# |g|. On the simplex, adding a constant to g changes nothing, so g is centred first, which tightens the
# bound.
#
# The rate can increase only in a free learner whose radius follows the data. There w = -rate * G, for the sum
# G of subgradients, and summing g·w = -rate * (|G + g|² - |G|² - |g|²) / 2 by parts gives the lazy bound
# again, plus |G|² / 2 times each increase of the rate.
# ==================================================================================================

_FREE, _BALL, _BOX, _SIMPLEX, _ENTROPIC = range(5)
# rows of a learner's `_vectors`
_WEIGHTS, _SUBGRADIENT_SUM, _CENTER, _LOW, _HIGH, _PADDING_MASK, _SCRATCH = range(7)
_DOMAIN, _LAZY, _RADIUS, _MAX_REGULARIZER, _DIAMETER, _RATE, _HORIZON = range(7)  # entries of `_scalars`
_ROUNDS, _MAX_NORM, _FIRST_RATE, _LAST_RATE, _LOSS, _STABILITY = range(7, 13)


@_compile_inline
def _project_weights(vectors: Array, scalars: Array, d: int) -> None:
    """Map the weights into the domain: by Euclidean projection, or by softmax if entropic."""
    w, domain = vectors[_WEIGHTS], scalars[_DOMAIN]
    maximum, total = -inf, 0.0
    for k in range(d):
        maximum = max(maximum, w[k])
    if domain == _BOX:
        for k in range(d):
            w[k] = min(max(w[k], vectors[_LOW, k]), vectors[_HIGH, k])
    elif domain == _SIMPLEX:  # The projection subtracts a threshold, as in the l-infinity prox.
        for k in range(d):
            w[k] = w[k] - maximum + 1
        threshold = _find_prox_threshold(w, vectors[_PADDING_MASK], (1.0, 0.0), 1.0, 0.0)
        for k in range(d):
            w[k] = max(w[k] - threshold, 0.0)
    else:
        if domain == _BALL:
            total = max(np.sqrt(_compute_dot(w, w)) / scalars[_RADIUS], 1.0)
        else:
            for k in range(d):
                w[k] = np.exp(w[k] - maximum)
                total += w[k]
        for k in range(d):
            w[k] /= total


@_compile_inline
def _compute_rate(scalars: Array) -> float:
    """Return the user's fixed rate, or the one that minimises the regret bound."""
    if scalars[_RATE]:
        return scalars[_RATE]
    if scalars[_HORIZON]:
        max_regularizer = 2 * scalars[_MAX_REGULARIZER]
    else:
        max_regularizer = scalars[_MAX_REGULARIZER] if scalars[_LAZY] else scalars[_DIAMETER] ** 2 / 2
    return np.sqrt(max_regularizer / max(scalars[_ROUNDS], scalars[_HORIZON])) / max(
        scalars[_MAX_NORM], _TINY
    )


@_compile_cached
def _update_learner(vectors: Array, scalars: Array, subgradient: Array) -> bool:
    """Run one round of any learner. If `subgradient` has an entry out of range, only return False."""
    d, domain, w, g = len(subgradient), scalars[_DOMAIN], vectors[_WEIGHTS], vectors[_SCRATCH]
    minimum, maximum, mean = inf, -inf, 0.0
    for entry in subgradient:
        if not abs(entry) < _HUGE:
            return False
        minimum = min(minimum, entry)
        maximum = max(maximum, entry)
        mean += entry / d
    shift = mean if domain == _SIMPLEX else 0.0
    if domain == _ENTROPIC:
        shift = (minimum + maximum) / 2
    squared_norm = loss = 0.0
    for k in range(d):
        g[k] = subgradient[k] - shift
        squared_norm += g[k] * g[k]
        loss += g[k] * (w[k] - vectors[_CENTER, k])  # Centring prevents cancellation in `regret`.
        vectors[_SUBGRADIENT_SUM, k] += g[k]
    norm = (maximum - minimum) / 2 if domain == _ENTROPIC else np.sqrt(squared_norm)  # in the dual norm
    scalars[_ROUNDS] += 1
    scalars[_LOSS] += loss
    scalars[_MAX_NORM] = max(scalars[_MAX_NORM], norm)
    if scalars[_MAX_NORM] == 0 or scalars[_MAX_REGULARIZER] == 0:
        return True

    rate = _compute_rate(scalars)
    if scalars[_FIRST_RATE] == 0:
        scalars[_FIRST_RATE] = scalars[_LAST_RATE] = rate
    if scalars[_LAZY]:
        scalars[_STABILITY] += norm * min(scalars[_LAST_RATE] * norm / 2, scalars[_DIAMETER])
    else:
        scalars[_STABILITY] += rate * norm * norm / 2
    G = vectors[_SUBGRADIENT_SUM]
    if rate > scalars[_LAST_RATE]:
        scalars[_STABILITY] += (rate - scalars[_LAST_RATE]) * _compute_dot(G, G) / 2
    scalars[_LAST_RATE] = rate
    for k in range(d):
        w[k] = vectors[_CENTER, k] - rate * G[k] if scalars[_LAZY] else w[k] - rate * g[k]
    if domain != _FREE:
        _project_weights(vectors, scalars, d)
    return True


@_compile_cached
def _run_learner(
    vectors: Array, scalars: Array, rows: Array, y: Array, radii: Array, iterates: Array
) -> None:
    """Run a round on each of `rows`, and write the weights before each to `iterates`.

    A row is a subgradient or, if y is not empty, the features of the loss |w·row - y|. If `radii` is not
    empty, each positive entry becomes the radius in its round.
    """
    g = np.empty(rows.shape[1])
    for t in range(len(rows)):
        if len(radii) and radii[t] > 0:
            scalars[_RADIUS], scalars[_MAX_REGULARIZER] = radii[t], radii[t] ** 2 / 2
        for k in range(len(g)):
            iterates[t, k] = vectors[_WEIGHTS, k]
        sign = np.sign(_compute_dot(iterates[t], rows[t]) - y[t]) if len(y) else 1.0
        for k in range(len(g)):
            g[k] = rows[t, k] * sign
        _update_learner(vectors, scalars, g)


class _Learner(_VersionedPickle):
    """The base class of the online learners."""

    feature_names: _OptionalNames = None  # the columns of the first table that it was given
    _squared_sums: _FloatPair | None = None  # of y and of X so far, if the radius follows the data

    def __init__(
        self,
        dim: int,
        domain: str = "free",
        *,
        radius: float | None = None,
        bounds: tuple[ArrayLike, ArrayLike] | None = None,
        rate: float | None = None,
        horizon: int | None = None,
        lipschitz: float | None = None,
    ) -> None:
        self.dim = d = _check_positive_int(dim, "dim")
        code = _check_choice(domain, "domain", ("free", "ball", "box", "simplex"))
        if radius is None and code == _FREE:
            self._squared_sums = 0.0, 0.0
        radius = 1.0 if radius is None else _check_positive_float(radius, "radius", _HUGE)
        vectors = np.zeros((7, _pad_to_lanes(d)))
        if (bounds is None) == (code == _BOX):
            raise ValueError("bounds=(low, high) is needed for domain='box', and for no other")
        max_regularizer = radius**2 / 2
        diameter = 2 * radius if code == _BALL else inf
        if code == _BOX:
            if not isinstance(bounds, Sized) or len(bounds) != 2:
                raise ValueError(f"bounds must be (low, high), got {bounds!r}")
            low, high = (_check_per_feature(side, "bounds", d, None, nan) for side in bounds)
            if not ((low > -_HUGE) & (low <= high) & (high < _HUGE)).all():
                raise ValueError(f"bounds must have -{_HUGE:g} < low <= high < {_HUGE:g}, got {bounds!r}")
            vectors[[_CENTER, _LOW, _HIGH], :d] = (low + high) / 2, low, high
            diameter = float(linalg.norm(high - low))
            max_regularizer = diameter**2 / 8
        elif code == _SIMPLEX:
            vectors[_CENTER, :d], vectors[_PADDING_MASK, :d] = 1 / d, 1
            max_regularizer, diameter = (1 - 1 / d) / 2, 2**0.5
        vectors[_WEIGHTS] = vectors[_CENTER]
        self._vectors, self._scalars = vectors, np.zeros(13)
        self._scalars[:_RATE] = code, code == _FREE, radius, max_regularizer, diameter
        self._scalars[_RATE] = 0 if rate is None else _check_positive_float(rate, "rate", _HUGE)
        self._scalars[_HORIZON] = 0 if horizon is None else _check_positive_int(horizon, "horizon")
        self._scalars[_MAX_NORM] = 0 if lipschitz is None else _check_positive_float(lipschitz, "lipschitz")

    def __getstate__(self) -> _PickleState:
        version, values = super().__getstate__()
        return version, values | {"_vectors": self._vectors[:, : self.dim].copy()}

    def __setstate__(self, state: _PickleState) -> None:
        super().__setstate__(state)  # Arrays may arrive shared or read-only, so both are copied.
        vectors = self._vectors[:, : self.dim]  # Format 1 stored the padding too.
        self._vectors = np.pad(vectors, [(0, 0), (0, -self.dim % _LANES)])
        self._scalars = self._scalars.copy()
        if state[0] < 3:  # Up to format 2, the loss was not centred.
            self._scalars[_LOSS] -= vectors[_SUBGRADIENT_SUM] @ vectors[_CENTER]

    @property
    def weights(self) -> Array:
        """A copy of the weights to play next."""
        return self._vectors[_WEIGHTS, : self.dim].copy()

    @property
    def n_rounds(self) -> int:
        """The number of updates so far."""
        return int(self._scalars[_ROUNDS])

    def update(self, subgradient: ArrayLike) -> None:
        """Take one step, given a subgradient at `weights` of this round's loss.

        Bad input raises a ValueError and leaves the learner as it was.
        """
        g: Any = subgradient
        if not (_is_kernel_vector(g, self.dim) and _update_learner(self._vectors, self._scalars, g)):
            if np.ndim(g) > 1 or np.size(g) != self.dim:
                raise ValueError(f"subgradient must have shape ({self.dim},), got {np.shape(g)}")
            self._run_rounds(g, "subgradient")

    def run(self, subgradients: ArrayLike) -> Array:
        """`update` on each row in turn, compiled. Returns the weights played in each round.

        The first table's columns become `feature_names`, and later tables are matched to them by name.
        """
        return self._run_rounds(subgradients, "subgradients")[1]

    def run_regression(self, X: ArrayLike, y: ArrayLike) -> Array:
        """Learn online under the loss ``|weights @ x - y|``, as `run` does on its subgradients.

        Returns each prediction, made before its y was seen. For an intercept, add a constant column.
        """
        _check_row_order(X=X, y=y)
        return _compute_row_dots(*self._run_rounds(X, "X", _check_float_array(y, "y")))

    def _run_rounds(self, table: Any, name: str, y: Array | None = None) -> _ArrayPair:
        """Run a round on each row of `table`. Return the rows, and the weights before each."""
        rows = _check_queries(table, self.dim, self.feature_names, name)[0]
        y = rows[:0, 0] if y is None else _check_per_row(y, "y", rows)
        for label, array in ((name, rows), ("y", y)):
            if abs(array).max(initial=0) >= _HUGE:
                raise ValueError(f"{label} has an entry of size {_HUGE:g} or more, which would overflow")
        self.feature_names = self.feature_names or _get_column_names(table)
        radii = _EMPTY
        if self._squared_sums and len(y):
            squares = np.column_stack([y**2, _compute_squared_norms(rows)])
            y_sums, X_sums = np.vstack([self._squared_sums, squares]).cumsum(axis=0)[1:].T
            self._squared_sums = float(y_sums[-1]), float(X_sums[-1])
            radii = np.minimum(np.sqrt(self.dim * y_sums) / np.sqrt(np.where(X_sums, X_sums, inf)), _HUGE)
        iterates: Array = np.empty_like(rows)
        _run_learner(self._vectors, self._scalars, rows, y.copy(), radii, iterates)
        return rows, iterates

    @property
    def regret(self) -> float:
        """``sum of g @ (w - u)`` so far, against the best fixed u in the domain.

        That is the regret on linear losses, and at least the regret on any convex losses with these
        subgradients. A free learner is compared with the ball of its present radius.
        """
        vectors, domain = self._vectors[:, : self.dim], self._scalars[_DOMAIN]
        G = vectors[_SUBGRADIENT_SUM]
        if domain == _BOX:
            best = (G * (vectors[_LOW : _HIGH + 1] - vectors[_CENTER])).min(axis=0).sum()
        else:
            best = G.min() - G.mean() if domain >= _SIMPLEX else -self._scalars[_RADIUS] * dual_norm(G)
        return float(self._scalars[_LOSS] - best)

    @property
    def regret_bound(self) -> float:
        """A proven bound on `regret`, from the rates used and the sizes of the subgradients seen."""
        scalars = self._scalars
        first, last = scalars[_FIRST_RATE], scalars[_LAST_RATE]
        if first == 0:
            return 0.0
        bias = (  # A greedy learner's second term is the cost of lowering the rate.
            scalars[_MAX_REGULARIZER] / last
            if scalars[_LAZY]
            else scalars[_MAX_REGULARIZER] / first + scalars[_DIAMETER] ** 2 / 2 * (1 / last - 1 / first)
        )
        return float(bias + scalars[_STABILITY])

    def __repr__(self) -> str:
        regrets = f"regret={self.regret:.4g}, regret_bound={self.regret_bound:.4g}"
        return f"{type(self).__name__}(dim={self.dim}, n_rounds={self.n_rounds}, {regrets})"


class OnlineGradientDescent(_Learner):
    """Step against each subgradient, then project on the domain.

    It has `weights`, `update`, `run`, `run_regression`, `regret` and `regret_bound`.

    Args:
        dim: The number of weights. They start at the domain's centre.
        domain: "free", "ball" (about 0), "box" or "simplex". A free learner plays minus the rate
            times the sum of subgradients, which keeps its guarantee when the rate falls.
        radius: The ball's radius, by default 1. A free learner competes with that ball, and steps in
            proportion to it, so choose about the norm that good weights have. If it is not given,
            `run_regression` estimates that in each round, as ``sqrt(dim * sum(y²) / sum(|x|²))`` so far.
        bounds: The box, as (low, high): numbers, or one per weight.
        rate: A fixed rate. By default it is the one that minimises the regret bound.
        horizon: The number of rounds T, if known. With B the farthest that the domain reaches from
            its centre, regret is then at most ``B * lipschitz * sqrt(T)``. Otherwise the rate falls
            as one over the root of the round, and the bound is up to 2.83 times that.
        lipschitz: A bound on the dual norm of subgradients. By default, the largest seen so far.
            The rate treats a norm under 1e-150 as that, and any number of size 1e100 or more is refused.

    >>> learner = OnlineGradientDescent(2, rate=0.5)
    >>> learner.update([1, -2])
    >>> learner.weights
    array([-0.5,  1. ])
    """


class FollowTheRegularizedLeader(_Learner):
    """Play the weights that minimise the past linearised losses plus a regulariser over the rate.

    `regularizer` is "euclidean", half the squared distance from the domain's centre, or "entropic",
    ``sum(w * log(w))``. The domain defaults to "free" for the first and must be "simplex" for the
    second. The keyword `options` are those of `OnlineGradientDescent`: `radius`, `bounds`, `rate`, `horizon`
    and `lipschitz`.
    """

    def __init__(self, dim: int, regularizer: str = "euclidean", domain: str | None = None, **options: Any):
        entropic = _check_choice(regularizer, "regularizer", ("euclidean", "entropic"))
        if entropic and domain not in (None, "simplex"):
            raise ValueError(f"domain must be 'simplex' for the entropic regularizer, got {domain!r}")
        domain = "simplex" if entropic else domain or "free"
        super().__init__(dim, domain, **options)
        self._scalars[_LAZY] = True
        if entropic:
            self._scalars[[_DOMAIN, _MAX_REGULARIZER, _DIAMETER]] = _ENTROPIC, np.log(dim), 2


class Hedge(FollowTheRegularizedLeader):
    """Exponential weights over experts. `update` takes each expert's loss.

    The keyword `options` are `rate`, `horizon` and `lipschitz`, as for `OnlineGradientDescent`.

    With a `horizon` T and losses of size at most `lipschitz`, regret against the best expert is at
    most ``lipschitz * sqrt(2 * T * log(n_experts))``.

    >>> hedge = Hedge(2, rate=1)
    >>> hedge.update([1e6, 1e6 + 1])
    >>> hedge.weights.round(6)
    array([0.731059, 0.268941])
    """

    def __init__(self, n_experts: int, **options: Any):
        super().__init__(_check_positive_int(n_experts, "n_experts"), "entropic", **options)


# ==================================================================================================
# Estimators: scikit-learn's interface, without importing it
# ==================================================================================================


def _get_sklearn_class(name: str, fallback: type) -> Any:
    """Return scikit-learn's exception or warning class `name` if that is loaded, else `fallback`."""
    return getattr(sys.modules.get("sklearn.exceptions"), name, fallback)


class _WeightRequests(_ByName):
    """By method, the name under which scikit-learn passes `sample_weight`. Pickles refer to this class.

    It is an estimator's `_metadata_request`, which scikit-learn's BaseEstimator also clones and reads.
    """

    def __sklearn_clone__(self) -> _WeightRequests:
        return self

    def get_metadata_routing(self) -> Any:
        from sklearn.utils.metadata_routing import MetadataRequest

        request = MetadataRequest(owner="convexfit's estimator")
        for method, alias in self.items():
            getattr(request, method).add_request(param="sample_weight", alias=alias)
        return request


@dataclass(eq=False)
class _Estimator(_VersionedPickle):
    lam: _Lam = "auto"

    def get_params(self, deep: bool = True) -> _ByName:
        """The constructor's arguments."""
        return {name: getattr(self, name) for name in signature(type(self)).parameters}

    def set_params(self, **params: Any) -> Any:
        """Change constructor arguments, and return the estimator."""
        for name in params:
            _check_choice(name, f"a parameter of {type(self).__name__}", list(self.get_params()))
        vars(self).update(params)
        return self

    def _get_changed_params(self) -> _ByName:
        """Return the parameters that differ from their defaults, each of which is None or a scalar."""
        defaults = signature(type(self)).parameters
        return {
            name: value
            for name, value in self.get_params().items()
            if not (value is None or np.isscalar(value)) or value != defaults[name].default
        }

    def __repr__(self) -> str:
        arguments = ", ".join(f"{name}={value!r}" for name, value in self._get_changed_params().items())
        return f"{type(self).__name__}({arguments})"

    def _check_two_dimensional(self, X: Any) -> Array:
        array = _check_features(X, "X")
        if array.ndim != 2:
            raise ValueError(f"X must be 2-D, got shape {array.shape}. Reshape your data to (n, d).")
        return array

    def _check_fit_input(self, X: Any, y: Any) -> None:
        if y is None:
            raise ValueError(f"{type(self).__name__} requires y to be passed, but the target y is None")
        _check_row_order(X=X, y=y)
        self._check_two_dimensional(X)
        if np.asarray(y).shape[1:] == (1,):
            warn(
                "A column-vector y was passed when a 1d array was expected",
                _get_sklearn_class("DataConversionWarning", UserWarning),
                stacklevel=3,
            )

    def _store_fit_attributes(self, function: _AffinePieces, info: FitInfo | None) -> None:
        self.n_features_in_, self._names = function.slopes.shape[1], function.feature_names
        self.info_, self.n_iter_ = info, max(getattr(info, "n_iter", 1), 1)
        vars(self).pop("feature_names_in_", None)
        if self._names and all(isinstance(name, str) for name in self._names):
            self.feature_names_in_ = np.array(self._names, dtype=object)

    def _check_rows(self, X: Any) -> Array:
        """Check the argument of `predict`, and return it with the fit's column order."""
        name = type(self).__name__
        if not hasattr(self, "info_"):
            raise _get_sklearn_class("NotFittedError", ValueError)(f"this {name} is not fitted yet: call fit")
        d = self.n_features_in_
        if (
            not (self._names and _get_column_names(X))
            and (given := self._check_two_dimensional(X).shape[1]) != d
        ):
            raise ValueError(f"X has {given} features, but {name} is expecting {d} features as input")
        return _check_queries(X, d, self._names)[0]

    def _check_score_input(self, X: Any, y: Any, sample_weight: Any) -> _ArrayPair:
        """Check the arguments of `score`, and return the rows and their weights."""
        _check_row_order(X=X, y=y, sample_weight=sample_weight)
        rows = _check_matrix(self._check_rows(X))
        return rows, _check_weights(sample_weight, rows)

    def _get_requests(self) -> _WeightRequests:
        methods = ["fit", "score"] if hasattr(self, "set_fit_request") else ["score"]
        return _WeightRequests(dict.fromkeys(methods, True) | vars(self).get("_metadata_request", {}))

    def get_metadata_routing(self) -> Any:
        """For scikit-learn's metadata routing: which methods take `sample_weight`."""
        return self._get_requests().get_metadata_routing()

    def _set_request(self, method: str, *, sample_weight: Any = ...) -> Any:
        """Set whether scikit-learn's routing passes `sample_weight` to this method, or under what name."""
        self._metadata_request = self._get_requests()
        if sample_weight is not ...:
            self._metadata_request[method] = sample_weight
        return self

    set_score_request = partialmethod(_set_request, "score")

    def __sklearn_tags__(self) -> Any:
        from sklearn.utils import ClassifierTags, RegressorTags, Tags, TargetTags

        if isinstance(self, BregmanClassifier):
            return Tags("classifier", TargetTags(required=True), classifier_tags=ClassifierTags())
        return Tags("regressor", TargetTags(required=True), regressor_tags=RegressorTags())


@dataclass(eq=False, repr=False, kw_only=True)
class _Regressor(_Estimator):
    monotone: _PerFeature = None
    max_slope: _PerFeature = None
    loss: str = "squared"
    tau: float = 0.5
    standardize: bool = True
    tol: float = 1e-3
    max_iter: int = _MAX_ITER
    verbose: bool = False

    set_fit_request = partialmethod(_Estimator._set_request, "fit")

    def _fit_function(self, X: Any, y: Any, sample_weight: Any) -> Any:
        return fit_dc(X, y, sample_weight=sample_weight, **self.get_params())

    def fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Any:
        """Fit `function_`, with its report in `info_`, and return the estimator."""
        self._check_fit_input(X, y)
        fitted = self._fit_function(X, y, sample_weight)
        self.function_ = copy.copy(fitted)  # without the solver's state
        self._store_fit_attributes(getattr(fitted, "plus", fitted), getattr(fitted, "info", None))
        return self

    def predict(self, X: ArrayLike) -> Array:
        """The fitted function's values."""
        rows = self._check_rows(X)
        return self.function_(rows)

    def score(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> float:
        """R², the fraction of the variance of y that the predictions explain."""
        rows, weight = self._check_score_input(X, y, sample_weight)
        y = _check_row_values(y, "y", rows)
        if len(y) < 2:
            warn(
                "R² is not defined for fewer than two rows",
                _get_sklearn_class("UndefinedMetricWarning", UserWarning),
                stacklevel=2,
            )
            return nan
        error = weight @ (y - self.function_(rows)) ** 2
        total = weight @ (y - np.average(y, weights=weight)) ** 2
        return float(1 - error / total if total else error == 0)


@dataclass(eq=False, repr=False, kw_only=True)
class ConvexRegressor(_Regressor):
    """`fit_convex` as an estimator, with its parameters but `warm_start`. `function_` is the fit.

    With ``smooth=True`` it is `fit_smooth`, and `info_` is None. Only the parameters that `fit_smooth`
    has may then differ from their defaults.
    """

    concave: bool = False
    side: str | None = None
    linear: Sequence[Hashable] | None = None
    homogeneous: bool = False
    smooth: bool = False
    tol: float = 1e-4

    def _fit_function(self, X: Any, y: Any, sample_weight: Any) -> Any:
        options = self.get_params()
        if not _check_bool(options.pop("smooth"), "smooth"):
            return fit_convex(X, y, sample_weight=sample_weight, **options)
        options = self._get_changed_params()
        del options["smooth"]
        if unknown := sorted(options.keys() - signature(fit_smooth).parameters):
            raise ValueError(f"smooth=True can't be used with {', '.join(unknown)}")
        return fit_smooth(X, y, sample_weight=sample_weight, **options)


class DCRegressor(_Regressor):
    """`fit_dc` as an estimator, with its parameters but `warm_start`. `function_` is the fit."""


@dataclass(eq=False, repr=False, kw_only=True)
class BregmanClassifier(_Estimator):
    """A vote of the `n_neighbors` nearest training rows, under the divergence `divergence_`.

    The other parameters are those of `fit_bregman`, but ``lam="auto"`` also tries a lam that makes the
    divergence 0, as its repr then says. Neighbours are then Euclidean, which can be better with many classes.
    Equal rows share their votes. A tied vote goes to the first of `classes_`.
    """

    n_neighbors: int = 5
    max_pairs: int = 40_000
    standardize: bool = True
    tol: float = 1e-2
    max_iter: int = _MAX_ITER
    verbose: bool = False

    def fit(self, X: ArrayLike, y: ArrayLike) -> Any:
        """Learn the divergence, keep the training rows, and return the estimator."""
        self._check_fit_input(X, y)
        pool = _check_matrix(X).copy()
        classes, codes = _encode_labels(y, pool, "y")
        if classes.dtype.kind == "f" and (classes % 1).any():
            raise ValueError("Unknown label type: y is continuous, but it must hold classes")
        if _check_positive_int(self.n_neighbors, "n_neighbors") > len(pool):
            raise ValueError(f"n_neighbors is {self.n_neighbors}, but X has only {len(pool)} rows")
        data = _BregmanData(X, codes, None, None, self.max_pairs, self.standardize)
        select_lam = partial(_select_bregman_lam, allow_zero_divergence=True)
        fit = _fit_certified(
            data, data.make_divergence, select_lam, self.lam, self.tol, self.max_iter, verbose=self.verbose
        )
        self.divergence_ = copy.copy(fit)  # without the solver's state
        self.classes_, self._pool, self._codes = classes, pool, codes
        self._store_fit_attributes(fit.generator, fit.info)
        return self

    def predict_proba(self, X: ArrayLike) -> Array:
        """Each class's fraction of the neighbours, in the order of `classes_`."""
        rows = self._check_rows(X)
        return self.divergence_._count_votes(rows, self._pool, self._codes, int(self.n_neighbors))

    def predict(self, X: ArrayLike) -> Array:
        """The most frequent class among the neighbours."""
        best = self.predict_proba(X).argmax(axis=1)
        return self.classes_[best]

    def score(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> float:
        """The fraction of rows classified correctly."""
        rows, weight = self._check_score_input(X, y, sample_weight)
        return float(np.average(self.predict(rows) == _check_labels(y, rows, "y"), weights=weight))
