"""Run every benchmark, and draw the plot of docs/performance.md.

python benchmarks/run.py --peer DIR
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).parent
PLOT = HERE.parent / "docs" / "performance.svg"


def run(script, *arguments):
    print(f"\n== {script} {' '.join(arguments)}", flush=True)
    subprocess.run([sys.executable, str(HERE / script), *arguments], check=True)


def plot(figures):
    from matplotlib import pyplot

    ratios = {case["name"]: case["us"]["peer"] / case["us"]["ours"] for case in figures["cases"]}
    names = sorted(ratios, key=ratios.get)
    pyplot.rcParams.update({"svg.fonttype": "none", "font.size": 9})
    figure, axes = pyplot.subplots(figsize=(7.5, 9), layout="constrained")
    bars = axes.barh(names, [ratios[name] for name in names], color="#4051b5")
    axes.bar_label(bars, fmt="%.1f", padding=2)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xlabel="times as fast as PyPI's tensordict 0.15.7", ylim=(-0.7, len(names) - 0.3))
    figure.savefig(PLOT, metadata={"Date": None})


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--peer", metavar="DIR", required=True)
    peer = ("--peer", parser.parse_args().peer)
    with tempfile.TemporaryDirectory() as folder:
        figures = Path(folder, "core.json")
        run("core.py", *peer, "--json", str(figures))
        plot(json.loads(figures.read_text()))
    run("core.py", *peer, "--scale", "16")
    run("costs.py", *peer)
    run("growth.py")
    run("files.py")
    run("backends.py", *peer)


if __name__ == "__main__":
    main()
