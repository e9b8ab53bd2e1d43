"""Draw the README's chart from a benchmark run: python scripts/chart.py RUN.json docs/images/speed.png"""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt

if __name__ == "__main__":
    ratios, previous = {}, ""
    for result in json.loads(Path(sys.argv[1]).read_text(encoding="utf-8"))["results"].values():
        peer = min(result["peers"], key=lambda peer: (not peer["accurate"], peer["later"]))
        title = result["title"].replace("the same", previous)
        previous = ", ".join(title.split(", ")[:2])
        ratios[title] = peer["later"] / result["jaxgd"]["later"], peer["name"].split()[0].rstrip(",")
    ratios = dict(sorted(ratios.items(), key=lambda item: item[1]))
    _, ax = plt.subplots(figsize=(9, 1 + 0.25 * len(ratios)), layout="constrained")
    for place, (ratio, peer) in enumerate(ratios.values()):
        ax.barh(place, ratio - 1, left=1, color="C0" if ratio >= 1 else "C3")
        ax.text(1.04 * max(ratio, 1), place, f"{ratio:.1f}x {peer}", va="center", fontsize=8)
    ax.set_yticks(range(len(ratios)), ratios, fontsize=8)
    ax.set(xscale="log", xlim=(0.3, 120), xlabel="speed-up over the fastest peer, later calls")
    ax.set_xticks([0.5, 1, 2, 5, 10, 20, 50], ["0.5", "1", "2", "5", "10", "20", "50"])
    ax.axvline(1, color="0.2", linewidth=1)
    ax.spines[["top", "right"]].set_visible(False)
    plt.savefig(sys.argv[2], dpi=110)
