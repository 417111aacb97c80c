"""Checks the awkward cases, as a program for a sanitizer to watch.

python run_cases.py cuda       on a GPU
python run_cases.py FLAVOUR    emulated, in one of emulator.FLAGS
"""

import sys
from contextlib import nullcontext

import torch
from emulator import emulated
from kernel_cases import AWKWARD, CROWDED, MMA, check


def main(flavour):
    torch.manual_seed(0)
    on_gpu = flavour == "cuda"
    cases = [*MMA.items(), *AWKWARD.items(), *(CROWDED.items() if on_gpu else ())]
    failed = False
    with nullcontext() if on_gpu else emulated(flavour):
        for name, case in cases:
            print(name, flush=True)
            try:
                check(case, "cuda" if on_gpu else "cpu")
            except AssertionError as error:
                print(error, file=sys.stderr)
                failed = True
    sys.exit(failed)


if __name__ == "__main__":
    main(*sys.argv[1:])
