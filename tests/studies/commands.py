from typer.testing import CliRunner

from evoctl.main import app


def in_process(*args):
    """What a command prints. A subprocess would spend most of its time on loading torch."""
    done = CliRunner().invoke(app, list(map(str, args)), catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return done.stdout
