"""The three trackers. Each finds its copy of a run by the run's id, so a resume continues it.

A run that is restored from a backup keeps its id and goes on otherwise. MLflow and W&B cannot take steps
back, so a copy of the lost history is renamed, and the run gets a new one.
"""

import hashlib
import json
import os
import re
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import count, islice
from pathlib import Path
from typing import Any, Protocol

from ecology import InputError
from ecology.writing import write_whole
from evo.genealogy.queries import Genealogy
from evo.locations import Location
from evo.settings import flattened
from evo.storage import individuals
from evo.storage.individuals import Row
from evo.storage.record import Record
from evo.storage.run import StoredRun
from evo.strict_json import strict

FOLDER = "tracking"
"""Within a run, for the trackers' local files. Nothing of the run depends on it."""
_ABANDONED = "{} (abandoned history)"
_CURVE_POINTS = 300

Curves = Mapping[str, Sequence[tuple[int, float]]]
"""By name, the training steps along a line and the values there."""


class Tracker(Protocol):
    next_step: int
    """The first generation that it lacks."""

    def log(self, step: int, time: float, scalars: Mapping[str, float]) -> None: ...

    def finish(self, state: str, winner: Row | None, curves: Curves) -> None: ...


def finish(tracker: Tracker, genealogy: Genealogy) -> None:
    """The winner's curves come last, as its line changes while a run goes on."""
    state, winner = genealogy.status()["state"], genealogy.best()
    curves: Curves = {}
    if winner:
        with suppress(InputError):  # Redis has none, and `verify` names a damaged file.
            line = genealogy.line_curves(winner["id"], _CURVE_POINTS).finite()
            curves = {f"line_of_{winner['id']}/{name}": points for name, points in line.items() if points}
    tracker.finish(state, winner, curves)


def opened(name: str, run: Location, record: Record, notice: Callable[[str], None]) -> Tracker:
    if name == "tensorboard":
        return TensorBoard(StoredRun(run).local_notes / FOLDER / name, record)
    return (MLflow if name == "mlflow" else WeightsAndBiases)(run, record, notice)


def _is_of_this_history(run: Location, step: int, milliseconds: int | None) -> bool:
    """Return whether the run has this generation, committed at this time if the tracker knows one."""
    stored = StoredRun(run)
    if (last := individuals.last_generation(stored)) is None or last < step:
        return False
    committed = individuals.read_generation(stored, step)["time_committed"][0].as_py()
    return milliseconds in (None, int(1000 * committed))


def settings(record: Record) -> dict[str, object]:
    """The config that the run began with, by dotted key, and each change as `from_generation_N.KEY`."""
    first = record.changes[0].config if record.changes else record.config
    found = flattened(first.model_dump(mode="json", exclude_none=True))
    found["generations"] = record.config.generations  # A new total is not among the changes.
    for change in record.changes_made()[len(record.changes_made()) - len(record.changes) :]:
        prefix = f"from_generation_{change['generation']}"
        found |= {f"{prefix}.{key}": value["to"] for key, value in change["set"].items()}
        found |= {f"{prefix}.new_code": True} if change["new_code"] else {}
    return found


def winner_fields(winner: Row | None) -> dict[str, object]:
    kept = ("id", "generation", "risk", "weights_sha256", "trait_", "metric_")
    return {f"winner.{key}": strict(value) for key, value in (winner or {}).items() if key.startswith(kept)}


class MLflow:
    """Where MLFLOW_TRACKING_URI says, in the experiment MLFLOW_EXPERIMENT_NAME or else `evo-ecology`."""

    # The last metric of a generation to be sent. Its latest step says how far the copy has come.
    _MARK = "generation"
    _STATES = {"finished": "FINISHED", "failed": "FAILED"}  # noqa: RUF012
    _METRICS_PER_CALL, _PARAMS_PER_CALL, _LONGEST_KEY, _LONGEST_VALUE = 1000, 100, 250, 500

    def __init__(self, run: Location, record: Record, notice: Callable[[str], None]) -> None:
        import mlflow
        from mlflow.entities import Param

        self._client = client = mlflow.MlflowClient()
        wanted = os.environ.get("MLFLOW_EXPERIMENT_NAME", "evo-ecology")
        # A deleted experiment keeps its name and takes no runs. Restoring it would bring its runs back too.
        names = (wanted if number == 1 else f"{wanted}-{number}" for number in count(1))
        experiment = next(one for one in map(self._experiment, names) if one.lifecycle_stage == "active")
        if experiment.name != wanted:
            notice(f"MLflow's experiment {wanted} is deleted, so this run is in {experiment.name}.")
        place = experiment.experiment_id
        found = client.search_runs([place], f"tags.evo_run_id = '{record.id}'")
        marks = client.get_metric_history(found[0].info.run_id, self._MARK) if found else []
        newest = max(marks, key=lambda mark: mark.step, default=None)
        if newest and not _is_of_this_history(run, newest.step, newest.timestamp):
            lost, found = found[0].info.run_id, []
            client.update_run(lost, "KILLED", name := _ABANDONED.format(run.name))
            client.set_tag(lost, "evo_run_id", f"{record.id}-abandoned")
            notice(f"MLflow has steps that this run does not. They stay as {name!r}, beside a new copy.")
        tracked = (
            found[0] if found else client.create_run(place, tags={"evo_run_id": record.id}, run_name=run.name)
        )
        self._id = tracked.info.run_id
        self.next_step = int(tracked.data.metrics.get(self._MARK, -1)) + 1
        client.update_run(self._id, "RUNNING")
        values = {self._key(key): self._value(value) for key, value in settings(record).items()}
        params = iter([Param(key, value) for key, value in values.items() if key not in tracked.data.params])
        while batch := list(islice(params, self._PARAMS_PER_CALL)):
            client.log_batch(self._id, params=batch)
        # MLflow refuses a second value for a parameter, such as a new total of generations.
        for key, first in tracked.data.params.items():
            tag = self._key(f"now.{key}")
            if key in values and values[key] != tracked.data.tags.get(tag, first):
                client.set_tag(self._id, tag, values[key])

    def log(self, step: int, time: float, scalars: Mapping[str, float]) -> None:
        """A metric that is sent again has the same time and value, so MLflow keeps it once."""
        from mlflow.entities import Metric

        values = {self._key(key): value for key, value in scalars.items()} | {self._MARK: step}
        self._send(Metric(key, value, int(1000 * time), step) for key, value in values.items())

    def _send(self, metrics: Iterator[Any]) -> None:
        while batch := list(islice(metrics, self._METRICS_PER_CALL)):
            self._client.log_batch(self._id, metrics=batch, synchronous=True)

    def finish(self, state: str, winner: Row | None, curves: Curves) -> None:
        from mlflow.entities import Metric

        milliseconds = int(1000 * winner["time_committed"]) if winner else 0
        self._send(
            Metric(self._key(name), value, milliseconds, step)
            for name, points in curves.items()
            for step, value in points
        )
        for key, value in winner_fields(winner).items():
            self._client.set_tag(self._id, self._key(key), value)
        self._client.set_terminated(self._id, self._STATES.get(state, "KILLED"))

    def _experiment(self, name: str) -> Any:
        """Return the experiment of this name, which is made if there is none."""
        from mlflow.exceptions import MlflowException

        if not self._client.get_experiment_by_name(name):
            try:
                self._client.create_experiment(name)
            except MlflowException as error:
                if error.error_code != "RESOURCE_ALREADY_EXISTS":  # Another run has just made it.
                    raise
        return self._client.get_experiment_by_name(name)

    def _key(self, name: str) -> str:
        """Return a key that MLflow takes. A name that must change gets its hash, so no two become one."""
        # MLflow takes only some characters, and nothing that looks like a path to elsewhere.
        key = re.sub(r"[^\w\-. /]|/(?=[/.]|$)", "_", name)[: self._LONGEST_KEY]
        if key == name:
            return key
        suffix = f"-{hashlib.sha256(name.encode()).hexdigest()[:8]}"
        return key[: self._LONGEST_KEY - len(suffix)] + suffix

    def _value(self, value: object) -> str:
        text = str(value)
        return text if len(text) <= self._LONGEST_VALUE else f"{text[: self._LONGEST_VALUE - 3]}..."


class WeightsAndBiases:
    """As WANDB_MODE, WANDB_ENTITY and the other variables say; the project is `evo-ecology` by default."""

    _MARK, _TIME = "generation", "committed_ms"

    def __init__(self, run: Location, record: Record, notice: Callable[[str], None]) -> None:
        import wandb

        folder = StoredRun(run).local_notes / FOLDER
        folder.mkdir(exist_ok=True)
        # Not every version of wandb resumes offline. So each start writes the whole run, in a new folder.
        is_offline = wandb.setup().settings.mode in ("offline", "dryrun")
        for number in count(1):
            self._run = wandb.init(
                project=os.environ.get("WANDB_PROJECT", "evo-ecology"),
                id=record.id if number == 1 else f"{record.id}-{number}",
                name=run.name,
                dir=os.environ.get("WANDB_DIR", folder),
                resume=None if is_offline else "allow",
                settings=wandb.Settings(
                    console="off", x_disable_stats=True, x_disable_meta=True, disable_git=True
                ),
            )
            # A resumed run's `step` can be 0, and its summary loses `_step` in a start that logs nothing.
            # If the summary lags behind the history, wandb drops the steps that come twice.
            summary = self._run.summary
            step = summary.get(self._MARK, summary.get("_step", -1))
            milliseconds = summary.get(self._TIME)
            if step < 0 or _is_of_this_history(run, step, milliseconds):
                break
            self._run.name = name = _ABANDONED.format(run.name)
            summary.update({self._MARK: step, self._TIME: milliseconds or 0})  # It must not pass later.
            self._run.finish()
            notice(f"W&B has steps that this run does not. They stay as {name!r}, beside a new copy.")
        self.next_step = step + 1
        self._run.config.update(settings(record), allow_val_change=True)
        current = Path(self._run.dir).parent
        offline_folders = set(current.parent.glob(f"offline-run-*-{record.id}"))
        self._superseded = offline_folders - {current} if is_offline else set()

    def log(self, step: int, time: float, scalars: Mapping[str, float]) -> None:
        self._run.log({**scalars, self._MARK: step, self._TIME: int(1000 * time)}, step=step, commit=True)

    def finish(self, state: str, winner: Row | None, curves: Curves) -> None:
        """The history has a row for each generation and no others, so the curves go into the summary."""
        self._run.summary.update(winner_fields(winner))
        self._run.summary.update({name: list(map(list, points)) for name, points in curves.items()})
        self._run.finish(exit_code=1 if state == "failed" else 0)
        for folder in self._superseded:
            shutil.rmtree(folder)


class TensorBoard:
    """One file of events, named for the run. It is written anew at each start, so no point is doubled."""

    next_step = 0

    def __init__(self, folder: Path, record: Record) -> None:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter

        self._event, self._time = Event, record.created
        file = folder / f"events.out.tfevents.{record.id}"
        write_whole(file, [])
        self._records = RecordWriter(file.open("ab"))
        self._write(Event(wall_time=self._time, file_version="brain.Event:2"))
        self._write_text("config", settings(record))

    def log(self, step: int, time: float, scalars: Mapping[str, float]) -> None:
        event, self._time = self._event(wall_time=time, step=step), time
        for tag, value in scalars.items():
            event.summary.value.add(tag=tag, simple_value=value)
        self._write(event)

    def finish(self, state: str, winner: Row | None, curves: Curves) -> None:
        for name, points in curves.items():
            for step, value in points:
                self.log(step, self._time, {name: value})
        self._write_text("winner", winner_fields(winner))
        self._records.close()

    def _write_text(self, tag: str, fields: Mapping[str, object]) -> None:
        from tensorboard.plugins.text.summary_v2 import text_pb

        # Indented lines are a code block, in which Markdown leaves users' text alone.
        text = "".join(
            f"    {line}\n" for line in json.dumps(fields, indent=1, ensure_ascii=False).splitlines()
        )
        self._write(self._event(wall_time=self._time, summary=text_pb(tag, text)))

    def _write(self, event: Any) -> None:
        self._records.write(event.SerializeToString())
        self._records.flush()
