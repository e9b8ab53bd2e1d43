"""How often each library reaches the lowest known value on CUTEst's small problems, and how often it claims falsely.

The problems are sif2jax's, which takes a minute to import. Every solver has exact derivatives and its default settings.
"""

import argparse
import json
import re
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.flatten_util import ravel_pytree
from scipy import optimize

import jaxgd

MOST_VARIABLES = 50
ACCURACY = 1e-6  # of a value, relative to its size or to 1; and of a constraint
NEARBY = 1e-3  # of each variable's size: the box in which a claimed minimum must be the lowest point
type Answer = tuple[np.ndarray, bool]  # a point, and whether it is claimed to be a minimum


@dataclass
class Problem:
    source: Any

    @cached_property
    def start(self) -> np.ndarray:
        return np.array(self.source.y0, float)

    @cached_property
    def bounds(self) -> tuple[np.ndarray, np.ndarray] | None:
        bounds = getattr(self.source, "bounds", None)
        return None if bounds is None else (np.array(bounds[0], float), np.array(bounds[1], float))

    def objective(self, x: Any) -> Any:
        return self.source.objective(x, self.source.args)

    def rows(self, x: Any) -> Any:
        """The equalities, and then the inequalities, which are to be 0 or more."""
        return ravel_pytree(self.source.constraint(x))[0]

    @cached_property
    def upper(self) -> np.ndarray:
        """Of the constraints' rows."""
        if not hasattr(self.source, "constraint"):
            return np.zeros(0)
        counts = [ravel_pytree(part)[0].size for part in self.source.constraint(self.source.y0)]
        return np.repeat([0, np.inf], counts)

    @cached_property
    def value_and_gradient(self) -> Callable:
        return _compiled(jax.value_and_grad(self.objective))

    @cached_property
    def scipy_constraints(self) -> list[optimize.NonlinearConstraint]:
        if not len(self.upper):
            return []
        hessian = jax.hessian(lambda x, multipliers: multipliers @ self.rows(x))
        derivatives = map(_compiled, (jax.jacfwd(self.rows), hessian))
        return [optimize.NonlinearConstraint(_compiled(self.rows), 0, self.upper, *derivatives)]

    def feasible_value(self, x: np.ndarray, accuracy: float = ACCURACY) -> float:
        """Infinite if x breaks a constraint or a bound."""
        ranges = [(each.fun(x), 0, self.upper) for each in self.scipy_constraints]
        ranges += [(x, *self.bounds)] if self.bounds else []
        is_feasible = all(np.all((low - accuracy <= at) & (at <= high + accuracy)) for at, low, high in ranges)
        value = float(self.value_and_gradient(x)[0])
        return value if is_feasible and np.isfinite(value) else np.inf

    def by_scipy(self, method: str, start: np.ndarray, bounds: tuple | None, **options: Any) -> Answer:
        if method.startswith("trust"):
            options["hess"] = _compiled(jax.hessian(self.objective))
        options |= {"bounds": bounds and optimize.Bounds(*bounds), "constraints": self.scipy_constraints}
        found = optimize.minimize(self.value_and_gradient, start, method=method, jac=True, **options)
        return found.x, bool(found.success)

    def is_false_minimum(self, x: np.ndarray) -> bool:
        """Whether x is infeasible, or a tight search from beside it finds a clearly lower point nearby."""
        value = self.feasible_value(x)
        reach = NEARBY * (np.abs(x) + NEARBY)
        lower, upper = self.bounds or (-np.inf, np.inf)
        box = (np.clip(x - reach, lower, upper), np.clip(x + reach, lower, upper))
        start = np.random.default_rng(0).uniform(*box)
        nearby, _ = self.by_scipy("SLSQP" if len(self.upper) else "L-BFGS-B", start, box, tol=1e-14)
        return value == np.inf or not is_as_low(value, self.feasible_value(nearby, ACCURACY**2))


def _compiled(function: Callable) -> Callable:
    program = jax.jit(function)
    return lambda *args: jax.tree.map(np.array, program(*args))


def is_as_low(value: float, lowest: float) -> bool:
    return value < np.inf and value <= lowest + ACCURACY * max(1, abs(lowest))


def by_jaxgd(problem: Problem) -> Answer:
    constraints = optimize.NonlinearConstraint(problem.rows, 0, problem.upper) if len(problem.upper) else None
    try:
        return jaxgd.minimize(
            problem.objective, problem.start, bounds=problem.bounds, constraints=constraints
        ).params, True
    except jaxgd.ConvergenceError as error:
        return error.result.params, False


def by_optimistix(problem: Problem) -> Answer:
    import optimistix as optx

    solver = optx.BFGS(1e-10, 1e-10)
    found = optx.minimise(lambda x, _: problem.objective(x), solver, problem.start, max_steps=10_000, throw=False)
    return np.asarray(found.value), bool(found.result == optx.RESULTS.successful)


def peers(problem: Problem) -> Iterator[tuple[str, Callable[[Problem], Answer]]]:
    if len(problem.upper):
        methods = {"SciPy SLSQP": "SLSQP", "SciPy trust-constr": "trust-constr"}
    elif problem.bounds:
        methods = {"SciPy default": "L-BFGS-B", "SciPy trust region": "trust-constr"}
    else:
        methods = {"SciPy default": "BFGS", "SciPy trust region": "trust-exact"}
        yield "optimistix BFGS", by_optimistix
    for name, method in methods.items():
        yield name, lambda problem, method=method: problem.by_scipy(method, problem.start, problem.bounds)


def outcome(problem: Problem, solve: Callable[[Problem], Answer]) -> dict[str, Any]:
    try:
        x, is_claimed = solve(problem)
    except (jaxgd.JaxgdError, ValueError, ArithmeticError) as error:
        return {"value": np.inf, "claimed": False, "false": False, "error": str(error)}
    return {
        "value": problem.feasible_value(x),
        "claimed": is_claimed,
        "false": is_claimed and problem.is_false_minimum(x),
    }


def report(results: dict[str, dict[str, dict]]) -> None:
    lowest = {name: min(each["value"] for each in found.values()) for name, found in results.items()}
    print("| solver | problems | reached the lowest value | and said so | false claims |\n|---|---|---|---|---|")
    for solver in dict.fromkeys(solver for found in results.values() for solver in found):
        own = {name: found[solver] for name, found in results.items() if solver in found}
        reached = [name for name, each in own.items() if is_as_low(each["value"], lowest[name])]
        claimed = sum(own[name]["claimed"] for name in reached)
        false = sum(each["false"] for each in own.values())
        print(f"| {solver} | {len(own)} | {len(reached)} ({len(reached) / len(own):.1%}) | {claimed} | {false} |")
    ours = {name: found["jaxgd"] for name, found in results.items()}
    print("jaxgd missed:", *(name for name, each in ours.items() if not is_as_low(each["value"], lowest[name])))
    print("and claimed falsely:", *(name for name, each in ours.items() if each["false"]))


def problem_sets() -> dict[str, list[Any]]:
    jax.config.update("jax_enable_x64", True)
    import sif2jax

    def by_name(*groups: tuple) -> list[Any]:
        return list({each.name: each for group in groups for each in group}.values())

    bounded = by_name(sif2jax.unconstrained_minimisation_problems, sif2jax.bounded_minimisation_problems)
    constrained = by_name(sif2jax.constrained_minimisation_problems)
    return {
        "unconstrained and bounded": [each for each in bounded if np.size(each.y0) <= MOST_VARIABLES],
        "Hock-Schittkowski": [each for each in constrained if re.fullmatch(r"HS\d+", each.name)],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, help="write each outcome here")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    everything = {}
    for title, sources in problem_sets().items():
        results = everything[title] = {}
        for problem in map(Problem, sources):
            solvers = [("jaxgd", by_jaxgd), *peers(problem)]
            results[problem.source.name] = {name: outcome(problem, solve) for name, solve in solvers}
            jax.clear_caches()
        print(f"\n{title}\n")
        report(results)
    if options.json:
        options.json.write_text(json.dumps(everything, indent=1))


if __name__ == "__main__":
    main()
