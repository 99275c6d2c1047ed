import os
import subprocess
import sys
import time
from pathlib import Path

SCRIPT = Path(__file__).parents[2] / "launch" / "background.sh"


def test_the_flags_reach_the_trainer_untouched_and_its_output_reaches_the_log(tmp_path):
    log = tmp_path / "my logs" / "run.log"
    command = [SCRIPT, log, "--config=tiny", "--config.data.train=$(date) my *.txt"]
    started = subprocess.run(command, env=os.environ | {"PYTHON": sys.executable}, capture_output=True, check=True)
    assert b"my\\ logs/run.log" in started.stdout
    deadline = time.monotonic() + 60
    while not (log.exists() and log.read_text()) and time.monotonic() < deadline:
        time.sleep(0.1)
    assert "No file matches $(date) my *.txt" in log.read_text()
