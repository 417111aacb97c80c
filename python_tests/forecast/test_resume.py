"""An interrupted fit goes on to the very weights of an unbroken one."""

import errno
import os
import shutil
import signal
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from forecast_cases import plant, small
from interrupted_fits import (
    assert_complete,
    assert_identical,
    fit_command,
    status_of,
    watching_steps,
    write_plant,
)

from cwt_ext.forecast import InputError, training_run
from cwt_ext.forecast.training import run as run_module

pytestmark = pytest.mark.slow

OPTIONS = "--epochs 3 --batch-size 16"
CHECKPOINT = "checkpoint.safetensors"


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    """One whole fit, with a copy of its folder as a kill during each write would have left it."""
    folder = tmp_path_factory.mktemp("unbroken")
    file, out, killed = write_plant(folder), folder / "run", []
    rename = Path.replace

    def copy_then_rename(partial, target):
        copy = shutil.copytree(out, folder / f"killed-{len(killed)}")
        os.truncate(copy / partial.name, partial.stat().st_size // 2)
        killed.append(SimpleNamespace(out=copy, writing=target.name, steps=len(steps)))
        return rename(partial, target)

    with watching_steps() as steps, mock.patch.object(Path, "replace", copy_then_rename):
        assert status_of(fit_command(file, out, OPTIONS)) == 0
    assert_complete(out)
    return SimpleNamespace(file=file, out=out, steps=len(steps), killed=killed)


@pytest.fixture
def interrupted(unbroken, tmp_path):
    """A folder with the checkpoint of a fit that was stopped in its first epoch."""
    with watching_steps({5: lambda: signal.raise_signal(signal.SIGTERM)}):
        assert status_of(fit_command(unbroken.file, tmp_path / "run", OPTIONS)) == 143
    return tmp_path / "run"


def kill():
    """As far as the files can tell: nothing catches this, so nothing is saved."""
    raise GeneratorExit


def test_a_kill_during_any_write_loses_only_the_steps_since_the_last_checkpoint(unbroken):
    assert {CHECKPOINT, "model.json", "report.html"} < {kill.writing for kill in unbroken.killed}
    saved_steps = 0
    for moment in unbroken.killed:
        with watching_steps() as steps:
            assert status_of(fit_command(unbroken.file, moment.out, OPTIONS)) == 0
        assert_identical(moment.out, unbroken.out)
        assert len(steps) == unbroken.steps - saved_steps
        if moment.writing == CHECKPOINT:
            saved_steps = moment.steps
    assert saved_steps == unbroken.steps


def test_signals_save_first_so_that_no_step_is_done_twice(unbroken, tmp_path, caplog):
    command = fit_command(unbroken.file, tmp_path, OPTIONS)
    epoch = unbroken.killed[0].steps
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    stops = [
        (7, [signal.SIGTERM], 143),
        (epoch - 7, [signal.SIGINT], 130),  # on an epoch's last batch
        (unbroken.steps - epoch - 2, [signal.SIGTERM, signal.SIGTERM], 143),  # in the update
    ]
    try:
        for step, numbers, status in stops:
            with watching_steps({step: lambda n=numbers: [*map(signal.raise_signal, n)]}) as steps:
                assert status_of(command) == status
            assert len(steps) == step
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, handler)
    with watching_steps() as steps:
        assert status_of(command) == 0
    assert len(steps) == 2
    assert_identical(tmp_path, unbroken.out)
    assert "Stopped and saved after batch 7 of epoch 1" in caplog.text


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--lr 0.5", "instead of 0.5"),
        ("--seed 4", "seed 0 instead of 4"),
        ("--drop lead", "drop [] instead of ['lead']"),
        ("--known plan", "known [] instead of ['plan']"),
    ],
)
def test_other_settings_are_refused(unbroken, interrupted, capsys, options, cause):
    before = (interrupted / CHECKPOINT).read_bytes()
    assert status_of(fit_command(unbroken.file, interrupted, f"{OPTIONS} {options}")) == 1
    assert cause in capsys.readouterr().err
    assert [path.read_bytes() for path in interrupted.iterdir()] == [before]


def test_other_data_is_refused_until_the_user_discards_the_checkpoint(interrupted, capsys):
    table, file = plant(), interrupted.parent / "plant.csv"
    table.iloc[-1, 1] += 0.001
    table.to_csv(file)
    assert status_of(fit_command(file, interrupted, OPTIONS)) == 1
    assert "other data" in capsys.readouterr().err

    fresh = interrupted.parent / "fresh"
    assert status_of(fit_command(file, interrupted, f"{OPTIONS} --overwrite")) == 0
    assert status_of(fit_command(file, fresh, OPTIONS)) == 0
    assert_identical(interrupted, fresh)


def test_results_that_the_run_did_not_write_need_overwrite(unbroken, interrupted):
    (interrupted / "backtest.csv").write_text("mine")
    assert status_of(fit_command(unbroken.file, interrupted, OPTIONS)) == 1
    assert (interrupted / "backtest.csv").read_text() == "mine"
    with watching_steps() as steps:
        assert status_of(fit_command(unbroken.file, interrupted, f"{OPTIONS} --overwrite")) == 0
    assert len(steps) == unbroken.steps - 5


@pytest.mark.parametrize("damage", ["flipped bit", "cut short", "empty"])
def test_a_damaged_checkpoint_is_refused(unbroken, interrupted, capsys, damage):
    content = bytearray((interrupted / CHECKPOINT).read_bytes())
    content[len(content) // 2] ^= 1
    length = {"flipped bit": len(content), "cut short": 100, "empty": 0}[damage]
    (interrupted / CHECKPOINT).write_bytes(content[:length])
    assert status_of(fit_command(unbroken.file, interrupted, OPTIONS)) == 1
    assert "damaged" in capsys.readouterr().err


def test_a_full_disk_leaves_the_previous_checkpoint_whole(unbroken, interrupted, capsys):
    command = fit_command(unbroken.file, interrupted, OPTIONS)
    before, write = (interrupted / CHECKPOINT).read_bytes(), Path.write_bytes

    def run_out_of_room(path, content):
        write(path, content[:1000])
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with mock.patch.object(Path, "write_bytes", run_out_of_room):
        assert status_of(command) == 1
    assert "No space left on device; the previous one is whole" in capsys.readouterr().err
    assert [path.read_bytes() for path in interrupted.iterdir()] == [before]
    assert status_of(command) == 0
    assert_identical(interrupted, unbroken.out)


def test_a_long_epoch_is_saved_on_the_way(tmp_path, monkeypatch):
    monkeypatch.setattr(run_module, "_MOST_SECONDS_UNSAVED", -1)
    with watching_steps() as all_steps:
        expected = small().fit(plant(), "y").predict(plant())
    with (
        watching_steps({10: kill}),
        pytest.raises(GeneratorExit),
        training_run(tmp_path / CHECKPOINT) as run,
    ):
        small().fit(plant(), "y", run=run)
    with watching_steps() as steps, training_run(tmp_path / CHECKPOINT) as run:
        assert small().fit(plant(), "y", run=run).predict(plant()).equals(expected)
    assert len(steps) == len(all_steps) - 9
    assert not list(tmp_path.iterdir())


def test_an_update_does_not_resume_on_another_model(tmp_path):
    ours, theirs = (small(linear=False).fit(plant(seed=seed), "y") for seed in (0, 1))
    with (
        watching_steps({3: lambda: signal.raise_signal(signal.SIGTERM)}),
        pytest.raises(SystemExit),
        training_run(tmp_path / CHECKPOINT) as run,
    ):
        ours.update(plant(700), run=run)
    with (
        pytest.raises(InputError, match="another model"),
        training_run(tmp_path / CHECKPOINT) as run,
    ):
        theirs.update(plant(700), run=run)


def test_a_diverged_fit_does_not_bar_the_next(tmp_path, monkeypatch):
    def diverge(epoch, epochs):
        assert (tmp_path / CHECKPOINT).exists()
        monkeypatch.setattr(torch.Tensor, "norm", lambda self: torch.tensor(torch.nan))

    with pytest.raises(InputError, match="diverged"), training_run(tmp_path / CHECKPOINT) as run:
        small().fit(plant(), "y", progress=diverge, run=run)
    assert not list(tmp_path.iterdir())
