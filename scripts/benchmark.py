"""Time whole jaxgd calls beside every installed peer, at equal accuracy.

    python scripts/benchmark.py [WORKLOAD ...] [--device cpu|gpu|simulated] [--json FILE]

On the CPU, each workload runs in a process of its own, so a first call includes all its compilation. A GPU has other
workloads, which follow a check of each feature. "simulated" runs those on CPU devices, at a small size.
"""

import argparse
import json
import os
import platform
import subprocess
import sys
import tomllib
import warnings
from importlib import metadata
from pathlib import Path
from typing import Any

from bench.timing import OUR_EXCESS, duration, fastest, measure, race

CONFIG = Path(__file__).resolve().parent.parent / "configs" / "benchmark.toml"
LIBRARIES = "jax numpy scipy scikit-learn glum statsmodels celer skglm jaxopt optimistix optax diffrax osqp cvxpy"


def run_workload(settings: dict[str, Any]) -> dict[str, Any]:
    import jax
    from bench.workloads import KINDS

    warnings.simplefilter("ignore")  # peers warn at the loose tolerances that are tried first
    title, target = settings.pop("title"), settings.pop("target")
    device = jax.devices()[0].device_kind
    workload = KINDS[settings.pop("kind", "linear")](**settings)
    ours = measure(workload.ours, workload.excess, OUR_EXCESS, float("inf"))
    peers = race(workload.peers, workload.excess)
    return {
        "title": title,
        "target": target,
        "device": device,
        "jaxgd": ours,
        "peers": peers,
    }


def table_row(result: dict[str, Any]) -> str:
    ours = result["jaxgd"]
    cells = [result["title"], duration(ours["first"]), duration(ours["later"]), f"{ours['excess']:.0e}"]
    if not ours["accurate"]:
        cells[-1] += " (TOO LARGE)"
    if result["peers"]:
        peer = fastest(result["peers"])
        name = peer["name"] + ("" if peer["accurate"] else f" (stops at {peer['excess']:.0e})")
        cells += [name, duration(peer["later"]), *(f"{peer['later'] / ours[call]:.1f}x" for call in ("first", "later"))]
    else:
        cells += ["none installed", "", "", ""]
    return "| " + " | ".join([*cells, f"{result['target']}x"]) + " |"


def require_known(parser: argparse.ArgumentParser, given: list[str], known: list[str]) -> None:
    if unknown := [name for name in given if name not in known]:
        parser.error(f"unknown workload {unknown[0]}; choose from {', '.join(known)}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", help="names from the config; all by default")
    parser.add_argument("--config", type=Path, default=CONFIG)
    parser.add_argument("--device", choices=("cpu", "gpu", "simulated"), default="cpu")
    parser.add_argument("--peers", help="only these libraries, as in scikit_learn,glum")
    parser.add_argument("--json", type=Path, help="also write every figure here")
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.peers is not None:
        os.environ["BENCHMARK_PEERS"] = options.peers
    if options.device != "cpu":
        from bench import gpu

        names = ["checks", *gpu.WORKLOADS]
        require_known(parser, options.workloads, names)
        return gpu.run(options.workloads or names, options.device == "simulated", options.json)
    workloads = tomllib.loads(options.config.read_text(encoding="utf-8"))
    require_known(parser, options.workloads, list(workloads))
    if options.child:
        print(json.dumps(run_workload(workloads[options.workloads[0]])))
        return 0

    environment = os.environ | {"JAX_PLATFORMS": "cpu"}
    installed = {each.name: each.version for each in metadata.distributions() if each.name in LIBRARIES.split()}
    report = {"versions": installed, "machine": f"{platform.machine()}, {os.cpu_count()} cores", "results": {}}
    print(
        "| workload | first call | later calls | excess | fastest peer | its time | speed-up, first | later | target |"
    )
    print("|---" * 9 + "|")
    for name in options.workloads or workloads:
        if not (CONFIG.parent.parent / workloads[name].get("file", "")).exists():
            print(f"| {name} | skipped: there is no {workloads[name]['file']} |")
            continue
        command = [sys.executable, __file__, name, "--child", "--config", str(options.config)]
        child = subprocess.run(command, env=environment, capture_output=True, text=True)
        if child.returncode:
            sys.exit(f"{name} failed:\n{child.stderr[-2000:]}")
        report["results"][name] = json.loads(child.stdout.splitlines()[-1])
        print(table_row(report["results"][name]), flush=True)
        if options.json:
            options.json.write_text(json.dumps(report, indent=1), encoding="utf-8")
    return int(not all(result["jaxgd"]["accurate"] for result in report["results"].values()))


if __name__ == "__main__":
    sys.exit(main())
