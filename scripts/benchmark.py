"""Time whole jaxgd calls beside every installed peer, at equal accuracy.

    python scripts/benchmark.py [WORKLOAD ...] [--device cpu|gpu] [--json FILE]

Each workload runs in a process of its own, so a first call includes all its compilation.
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

CONFIG = Path(__file__).resolve().parent.parent / "configs" / "benchmark.toml"
OUR_EXCESS = 1e-10
LIBRARIES = ("jax", "numpy", "scipy", "scikit-learn", "glum", "statsmodels", "celer", "jaxopt", "optimistix", "optax")


def run_workload(settings: dict[str, Any]) -> dict[str, Any]:
    import jax
    from bench.timing import PEER_EXCESS, measure
    from bench.workloads import KINDS

    warnings.simplefilter("ignore")  # peers warn at the loose tolerances that are tried first
    title, target = settings.pop("title"), settings.pop("target")
    settings.pop("device", None)
    device = jax.devices()[0].device_kind
    workload = KINDS[settings.pop("kind", "linear")](**settings)
    ours = measure(workload.ours, workload.excess, OUR_EXCESS, float("inf"))
    peers, best = [], float("inf")
    for contender in workload.peers:
        peers.append(measure(contender, workload.excess, PEER_EXCESS, best))
        best = min(best, peers[-1]["later"]) if peers[-1]["accurate"] else best
    return {
        "title": title,
        "target": target,
        "device": device,
        "jaxgd": ours,
        "peers": peers,
        "other": workload.other_times(),
    }


def duration(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 1 else f"{1e3 * seconds:.3g} ms"


def table_row(result: dict[str, Any]) -> str:
    ours = result["jaxgd"]
    cells = [result["title"], duration(ours["first"]), duration(ours["later"]), f"{ours['excess']:.0e}"]
    if not ours["accurate"]:
        cells[-1] += " (TOO LARGE)"
    if peer := min(result["peers"], key=lambda peer: (not peer["accurate"], peer["later"]), default=None):
        name = peer["name"] + ("" if peer["accurate"] else f" (stops at {peer['excess']:.0e})")
        cells += [name, duration(peer["later"]), f"{peer['later'] / ours['later']:.1f}x"]
    else:
        cells += ["none installed", "", ""]
    return "| " + " | ".join([*cells, f"{result['target']}x"]) + " |"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", help="names from the config; all by default")
    parser.add_argument("--config", type=Path, default=CONFIG)
    parser.add_argument("--device", choices=("cpu", "gpu"), default="cpu")
    parser.add_argument("--peers", help="only these libraries, as in scikit_learn,glum")
    parser.add_argument("--json", type=Path, help="also write every figure here")
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    workloads = tomllib.loads(options.config.read_text(encoding="utf-8"))
    if unknown := [name for name in options.workloads if name not in workloads]:
        parser.error(f"unknown workload {unknown[0]}; choose from {', '.join(workloads)}")
    if options.child:
        print(json.dumps(run_workload(workloads[options.workloads[0]])))
        return 0

    environment = os.environ | {"JAX_PLATFORMS": "cpu" if options.device == "cpu" else "cuda"}
    environment["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # PyTorch shares the card
    if options.peers is not None:
        environment["BENCHMARK_PEERS"] = options.peers
    installed = {each.name: each.version for each in metadata.distributions() if each.name in LIBRARIES}
    report = {"versions": installed, "machine": f"{platform.machine()}, {os.cpu_count()} cores", "results": {}}
    print("| workload | first call | later calls | excess | fastest peer | its time | speed-up | target |")
    print("|---" * 8 + "|")
    usual = [name for name, each in workloads.items() if each.get("device", options.device) == options.device]
    for name in options.workloads or usual:
        if not (CONFIG.parent.parent / workloads[name].get("file", "")).exists():
            print(f"| {name} | skipped: there is no {workloads[name]['file']} |")
            continue
        command = [sys.executable, __file__, name, "--child", "--config", str(options.config)]
        child = subprocess.run(command, env=environment, capture_output=True, text=True)
        if child.returncode:
            sys.exit(f"{name} failed on the {options.device}:\n{child.stderr[-2000:]}")
        report["results"][name] = json.loads(child.stdout.splitlines()[-1])
        print(table_row(report["results"][name]), flush=True)
        for label, seconds in report["results"][name]["other"].items():
            print(f"| {label} | | {duration(seconds)} |")
        if options.json:
            options.json.write_text(json.dumps(report, indent=1), encoding="utf-8")
    return int(not all(result["jaxgd"]["accurate"] for result in report["results"].values()))


if __name__ == "__main__":
    sys.exit(main())
