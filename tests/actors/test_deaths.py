import pytest

from actors.deaths import Traces


@pytest.mark.parametrize(
    ("file", "shown"),
    [
        ("{}/run/code/mine.py", "mine.py"),
        ("{}/run/code-2-7/mine/code/layers.py", "mine/code/layers.py"),
        ("{}/evo-bucket-1a/2b/3c/code-1/mine.py", "mine.py"),
        ("{}/code/library/layers.py", "{}/code/library/layers.py"),
    ],
)
def test_only_a_runs_copy_of_the_code_is_left_out_of_a_crashs_place(tmp_path, file, shown):
    (tmp_path / "run").mkdir()
    (tmp_path / "run" / "run.json").touch()
    stderr = tmp_path / "stderr"
    stderr.write_text(f'Fatal Python error: Aborted\n\n  File "{file.format(tmp_path)}", line 7 in loss\n')
    cause = Traces("node", str(stderr), 0).cause()
    assert cause == f"its process died: Aborted ({shown.format(tmp_path)}, line 7)"
