"""What release 0.1.0 saved still opens and gives the same numbers. Never rewrite these files."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

from cwt_ext import CWTLSTM, State

SAVED = Path(__file__).parent / "saved_0_1"
EXPECTED = torch.load(SAVED / "expected.pt")
X = EXPECTED["x"]


@pytest.mark.parametrize("name", ["lstm", "rnn", "attention"])
def test_pickled_layers(name):
    result = torch.load(SAVED / "layers.pt", weights_only=False)[name](X)
    torch.testing.assert_close(result if name == "attention" else result[0], EXPECTED[name])


@pytest.mark.parametrize("weights_only", [False, True])
def test_a_state_and_a_state_dict(weights_only):
    layer = CWTLSTM(3, 5, num_layers=2, periods=(1, 3), group_sizes=(3, 2), dormant="hold")
    layer.load_state_dict(torch.load(SAVED / "state_dict.pt"))
    state = torch.load(SAVED / "state.pt", weights_only=weights_only)
    assert (type(state), state.clock) == (State, 2)
    torch.testing.assert_close(layer(X[2:], state)[0], EXPECTED["lstm"][2:])


@pytest.mark.slow
def test_an_exported_program():
    module = torch.export.load(SAVED / "program.pt2").module()
    output, state = module(X[2:], torch.load(SAVED / "state.pt"))
    torch.testing.assert_close(output, EXPECTED["lstm"][2:])
    assert state.clock == 7


@pytest.mark.slow
def test_a_pickle_opens_in_a_program_that_never_imported_the_package():
    code = "import sys, torch; print(torch.load(sys.argv[1], weights_only=False)['rnn'].periods)"
    printed = subprocess.check_output([sys.executable, "-c", code, SAVED / "layers.pt"], text=True)
    assert printed == "(1, 2)\n"
