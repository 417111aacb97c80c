import pytest
from forecast_cases import plant


@pytest.fixture
def cwt(tmp_path, monkeypatch, capsys):
    """Runs a command beside a `plant.csv`, checks its status and gives its output."""
    from cwt_ext.cli import main  # `make gpu-check` runs tests of this folder without typer

    monkeypatch.chdir(tmp_path)
    plant().to_csv("plant.csv")

    def run(line, status=0):
        with pytest.raises(SystemExit) as stop:
            main(line.split())
        output = capsys.readouterr()
        assert stop.value.code == status, output.err
        return output

    return run
