"""Other people's libraries, each unchanged but for `accelerate`: the same results, and how soon.

    python3 bench/libraries.py [--env FOLDER] [NAME ...]

The first run installs them and this project into an environment of their own.
"""

import argparse
import subprocess
import venv
from pathlib import Path

ROOT = Path(__file__).parents[1]
REQUIREMENTS = [
    "torch==2.13.0",
    "darts==0.48.1",
    "lightning==2.6.6",
    "neuralforecast==3.3.0",
    "pytorch-forecasting==1.8.0",
    "sb3-contrib==2.9.2",
    "transformers==5.27.1",
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--env", type=Path, default=ROOT / "build" / "libraries")
    parser.add_argument("names", nargs="*", help="run only the cases whose names contain these")
    arguments = parser.parse_args()
    python = arguments.env / "bin" / "python"
    if not python.exists():
        venv.create(arguments.env, with_pip=True)
    subprocess.run([python, "-m", "pip", "install", "-q", *REQUIREMENTS, ROOT], check=True)
    cases = ROOT / "bench" / "library_cases.py"
    raise SystemExit(subprocess.run([python, cases, *arguments.names]).returncode)


if __name__ == "__main__":
    main()
