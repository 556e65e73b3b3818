"""Run every benchmark but the wide one.

python benchmarks/run.py --peer DIR
"""

import argparse
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent


def run(script, *arguments):
    print(f"\n== {script} {' '.join(arguments)}", flush=True)
    subprocess.run([sys.executable, str(HERE / script), *arguments], check=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--peer", metavar="DIR", required=True)
    peer = ("--peer", parser.parse_args().peer)
    run("core.py", *peer)
    run("core.py", *peer, "--scale", "16")
    run("costs.py", *peer)
    run("growth.py")
    run("large.py")
    run("sequences.py")
    run("inspection.py")
    run("files.py")
    run("backends.py", *peer)


if __name__ == "__main__":
    main()
