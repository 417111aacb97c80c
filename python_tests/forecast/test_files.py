"""Nothing is lost when results are written over, or written twice at once."""

import os
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest
from forecast_cases import plant, small

from cwt_ext.forecast import Forecaster, InputError, storage, training_run
from cwt_ext.forecast.files import replacing


@pytest.fixture(scope="module")
def models():
    return [small(model=name).fit(plant(), "y") for name in ("linear", "persistence")]


def test_a_file_keeps_its_mode_and_a_link_is_followed(tmp_path):
    real, link = tmp_path / "real.csv", tmp_path / "link.csv"
    real.write_text("old")
    real.chmod(0o440)
    link.symlink_to(real)
    with replacing(link) as path:
        assert not path.stat().st_mode & 0o077
        path.write_text("new")
    assert link.is_symlink()
    assert real.read_text() == "new"
    assert stat.S_IMODE(real.stat().st_mode) == 0o440


def test_a_pipe_is_written_to_and_not_replaced(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with ThreadPoolExecutor() as pool:
        text = pool.submit(pipe.read_text)
        with replacing(pipe) as path:
            path.write_text("forecast")
    assert text.result() == "forecast"
    assert pipe.is_fifo()


def test_a_private_model_stays_private(models, tmp_path):
    models[0].save(tmp_path)
    for path in tmp_path.iterdir():
        path.chmod(0o600)
    models[1].save(tmp_path, overwrite=True)
    assert [stat.S_IMODE(path.stat().st_mode) for path in tmp_path.iterdir()] == [0o600] * 2


def test_saving_through_a_link_leaves_both_folders_whole(models, tmp_path):
    models[0].save(tmp_path / "real")
    (tmp_path / "link").mkdir()
    (tmp_path / "link/model.json").symlink_to(tmp_path / "real/model.json")
    models[1].save(tmp_path / "link", overwrite=True)
    for name in ("real", "link"):
        assert Forecaster.load(tmp_path / name).settings.model == "persistence"


def test_of_two_saves_into_one_folder_one_is_refused(models, tmp_path):
    for attempt in range(5):
        with ThreadPoolExecutor() as pool:
            saves = [pool.submit(model.save, tmp_path / str(attempt)) for model in models]
        (kept,) = (model for model, save in zip(models, saves, strict=True) if not save.exception())
        assert Forecaster.load(tmp_path / str(attempt)).settings.model == kept.settings.model


def test_a_model_can_be_read_while_it_is_replaced(models, tmp_path, monkeypatch):
    models[0].save(tmp_path)
    read = storage._read_description

    def read_then_lose_the_race(folder):
        description = read(folder)
        monkeypatch.undo()
        models[1].save(tmp_path, overwrite=True)
        return description

    monkeypatch.setattr(storage, "_read_description", read_then_lose_the_race)
    assert Forecaster.load(tmp_path).settings.model == "persistence"


def test_two_runs_do_not_share_a_checkpoint(tmp_path):
    path = tmp_path / "new" / "checkpoint"
    with training_run(path), pytest.raises(InputError, match="another fit"), training_run(path):
        pass
    assert not list(tmp_path.iterdir())
