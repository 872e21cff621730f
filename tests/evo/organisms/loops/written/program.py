"""program.py LOAD SAVE METRICS STEPS SEED LR [WORD]...: descent on noisy data, without torch."""

import json
import os
import random
import subprocess
import sys
import time
from pathlib import Path

from momentum import MOMENTUM

load, save, metrics, steps, seed, lr, *words = sys.argv[1:]
state, data = {"x": 5.0, "velocity": 0.0, "count": 0, "lr": float(lr)}, random.Random(int(seed))
if file := next(Path(load).iterdir(), None):
    state = json.loads(file.read_text()) | ({} if "rate" in words else {"lr": float(lr)})
    data.setstate((3, tuple(state["data"]), None))
for _ in range(int(steps)):
    state["count"] += 1
    if os.environ.get("HANG_AT") == str(state["count"]) and not Path(os.environ["HANGING"]).exists():
        stray = subprocess.Popen(
            [sys.executable, "-c", "import time; time.sleep(600)"], start_new_session=True
        )
        Path(os.environ["HANGING"]).write_text(f"{os.getpid()} {stray.pid}")
        print("about to hang")
        time.sleep(600)
    state["velocity"] = MOMENTUM * state["velocity"] + state["x"] - data.random()
    state["x"] -= state["lr"] * state["velocity"]
print("given", json.dumps(words))
if "crash" in words and float(lr) > 0.03:
    raise ValueError(f"too fast for {save}")
Path(save, "state.json").write_text(json.dumps(state | {"data": data.getstate()[1]}))
if "silent" not in words:
    Path(metrics).write_text(json.dumps({"loss": state["x"] ** 2, "count": state["count"], "name": "text"}))
