"""Timing a contender at the loosest tolerance that is accurate enough."""

import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

OUR_EXCESS = 1e-10
PEER_EXCESS = 1e-8
TOLERANCES = tuple(10.0 ** (-k / 2) for k in range(2, 25))
HOPELESS = 4  # a peer this many times slower than the best one so far is not tightened further


@dataclass
class Contender:
    name: str
    run: Callable[[Any], Any]  # takes a tolerance and returns an answer
    tolerances: Sequence[Any] = TOLERANCES


class SelfTimed(NamedTuple):
    """The answer of a peer in another process."""

    seconds: float
    answer: Any


class Workload(NamedTuple):
    ours: Contender
    peers: Iterable[Contender]
    excess: Callable[[Any], float]


def installed(libraries: Iterable[Callable[..., Iterator[Contender]]], *args: Any) -> Iterator[Contender]:
    """The contenders of each library that is installed and was not ruled out by --peers."""
    only = os.environ.get("BENCHMARK_PEERS")
    for library in libraries:
        if only is None or library.__name__ in only.split(","):
            with suppress(ImportError):
                yield from library(*args)


def timed(run: Callable[[Any], Any], tolerance: Any) -> tuple[float, Any]:
    began = time.perf_counter()
    answer = run(tolerance)
    return answer if isinstance(answer, SelfTimed) else (time.perf_counter() - began, answer)


def measure(contender: Contender, excess: Callable[[Any], float], needed: float, best: float) -> dict[str, Any]:
    """The first call, and the median of later ones. Without the accuracy, `later` is only a lower bound."""
    first = None
    for tolerance in contender.tolerances:
        seconds, answer = timed(contender.run, tolerance)
        first, error = first or seconds, excess(answer)
        # A slow call is timed again before it is given up on, because a new tolerance may have compiled.
        if error <= needed or (
            seconds > HOPELESS * best and (seconds := timed(contender.run, tolerance)[0]) > HOPELESS * best
        ):
            break
    if error <= needed:
        time.sleep(0.3)  # BLAS threads spin for a while after the excess is computed
        times = [timed(contender.run, tolerance)[0]]
        repeats = 0 if times[0] > HOPELESS * best else min(200, max(4, int(1.5 / times[0])))
        times += [timed(contender.run, tolerance)[0] for _ in range(repeats)]
        seconds = sorted(times)[len(times) // 2]
    accurate = bool(error <= needed)
    return {
        "name": contender.name,
        "tol": tolerance,
        "first": first,
        "later": seconds,
        "excess": error,
        "accurate": accurate,
    }


def race(
    peers: Iterable[Contender], excess: Callable[[Any], float], needed: float = PEER_EXCESS
) -> list[dict[str, Any]]:
    """Measure each peer, against the best time so far."""
    results, best = [], float("inf")
    for contender in peers:
        results.append(measure(contender, excess, needed, best))
        best = min(best, results[-1]["later"]) if results[-1]["accurate"] else best
    return results


def fastest(peers: list[dict[str, Any]]) -> dict[str, Any]:
    """The quickest of those that were accurate enough, if any was."""
    return min(peers, key=lambda peer: (not peer["accurate"], peer["later"]))


def duration(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 1 else f"{1e3 * seconds:.3g} ms"
