"""Draw the README's chart from a benchmark run: python scripts/chart.py RUN.json docs/images/speed.png"""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt
from bench.timing import duration, fastest

TICKS = [0.001, 0.01, 0.1, 1, 10]

if __name__ == "__main__":
    rows, previous = {}, ""
    for result in json.loads(Path(sys.argv[1]).read_text(encoding="utf-8"))["results"].values():
        title = result["title"].replace("the same", previous)
        previous = ", ".join(title.split(", ")[:2])
        rows[title] = result["jaxgd"], fastest(result["peers"])
    rows = dict(sorted(rows.items(), key=lambda item: item[1][1]["later"] / item[1][0]["later"]))
    _, ax = plt.subplots(figsize=(10, 1.2 + 0.25 * len(rows)), layout="constrained")
    first, later, peers = zip(
        *((ours["first"], ours["later"], peer["later"]) for ours, peer in rows.values()), strict=True
    )
    places = range(len(rows))
    ax.hlines(places, later, first, color="C0", linewidth=1, alpha=0.4)
    ax.plot(later, places, "o", color="C0", label="jaxgd, later calls")
    ax.plot(first, places, "o", color="C0", markerfacecolor="white", label="jaxgd, first call")
    ax.plot(peers, places, "D", color="C3", markersize=5, label="fastest peer, later calls")
    for place, (ours, peer) in enumerate(rows.values()):
        label = f"{peer['later'] / ours['later']:.1f}x {peer['name'].split()[0].rstrip(',')}"
        ax.text(1.01, place, label, va="center", fontsize=8, transform=ax.get_yaxis_transform())
    ax.set_yticks(places, rows, fontsize=8)
    ax.set(xscale="log", xlabel="time at equal accuracy (further left is faster)", ylim=(-1, len(rows)))
    ax.set_xticks(TICKS, [duration(tick).replace(".00", "") for tick in TICKS])
    ax.grid(color="0.92")
    ax.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=3, frameon=False, fontsize=8)
    ax.spines[["top", "right"]].set_visible(False)
    plt.savefig(sys.argv[2], dpi=110)
