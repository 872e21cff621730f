import subprocess
import sys

import pytest

from tests import language, support


@pytest.mark.slow
def test_the_script_prints_both_tables(tmp_path, corpus):
    model = language.write_model(tmp_path / "model", corpus, max_position_embeddings=64)
    script = support.ROOT / "scripts" / "measure-adapters"
    command = [sys.executable, script, "digit", "merge", "--smoke", "--seeds", "2", "--model", model]
    done = subprocess.run(command, env=support.environment(), capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    rows = [line for line in done.stdout.splitlines() if "±" in line]
    assert len(rows) == 6 and rows[-1].startswith("| … less the plain average |")
