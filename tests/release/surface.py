"""Prints the public surface of the evo-ecology on Python's path: a line for each thing in it.

python -m tests.release.surface > tests/fixtures/surface-VERSION.txt
"""

import dataclasses
import inspect
import json
import os
import re
import shutil
import tempfile
from contextlib import chdir
from enum import EnumType
from pathlib import Path
from typing import Literal, get_args, get_origin

import typer.main
from fastapi.testclient import TestClient
from pydantic import BaseModel
from typer.testing import CliRunner

import actors
import ecology
import evo
from ecology.queries import QUERIES
from evo import presets
from evo.config import Config
from evo.organisms.canonicaliser.organism import Canonicaliser
from evo.organisms.huggingface.organism import HuggingFaceOrganism
from evo.organisms.microgpt.organism import MicroGPTOrganism
from evoctl.main import app
from evoctl.server.app import create_app
from evoctl.server.run_routes import run_router
from evoctl.server.runs import Runs

FIXTURES = Path(__file__).parents[1] / "fixtures" / "format-1"
SHORT = "--set generations=1 --set population.size=2 --set development.steps=1 --set evaluation.sequences=4"
SMALL = f"{SHORT} --set task.pairs=200 --set task.width=8 --set task.hidden=8 --set task.bottleneck=4"
CELLS = "--partition north|south,west"
PREPARATION = [
    f"study quickstart --out study --seeds 2 --control --workers 0 {SHORT}",
    "study own/code/classifier.toml --out sweep --seeds 2 --sweep lr=0.01,0.1 --workers 0",
    "run own/code/classifier.toml --out fresh --workers 0",
    f"run canonicaliser --out canonicaliser --workers 0 {SMALL}",
]
QUESTIONS = [
    "status run",
    "verify run",
    "report run",
    "sample run --tokens 1",
    "stats own",
    "stats own --trait lr",
    "check own/code/classifier.toml",
    "compare study",
    "compare sweep",
    "probe run",
    "runs --redis $REDIS",
    "runs .",
    "evaluate own",
    "replay fresh",  # The fixtures' individuals replay only on the kind of processor that made them.
    "export own best",
    "prune run",
    *(f"{question} bred" for question in ("status", "stats", "lineage best", "lineage front")),
    "lineage ancestors bred best --donors",
    *(f"lineage {query} run" for query in ("best", "founders", "tree")),
    *(f"lineage {query} run 1" for query in ("show", "ancestors", "descendants", "mrca")),
    "canonicaliser excess",
    "canonicaliser corpus canonicaliser --set task.pairs=200",
    "canonicaliser measure canonicaliser --sentences 200",
    "ecology build texts --out built.json",
    *(f"ecology {query} ecology.json" for query in ("summary", "distances", "kernel", "quotient", "path")),
    *(f"ecology {query} ecology.json" for query in ("rate-distortion", "sample-size")),
    *(f"ecology {query} ecology.json {CELLS}" for query in ("decoder", "stability")),
    *(f"ecology {query} ecology.json built.json" for query in ("gap-pairs", "off-ecology")),
    f"ecology excess ecology.json {CELLS} --beta 0.1 --resamples 9",
    f"ecology decoding-gap ecology.json {CELLS} --decoder decoder.json",
    "ecology js ecology.json north south --resamples 9",
    "ecology split ecology.json north south --beta 0.1",
    "ecology optimum ecology.json --beta 0.1",
    "ecology mixture ecology.json built.json --alpha 0.5",
]
ROUTES = [
    "/limits",
    "/ecologies",
    "/ecologies/three",
    "/runs",
    *(f"/runs/own{tail}" for tail in ("", "/best", "/founders", "/stats", "/tree", "/mrca?id=1")),
    *(f"/runs/own/individuals/1{tail}" for tail in ("", "/ancestors", "/descendants")),
]


def literals(annotation):
    return get_args(annotation) if get_origin(annotation) is Literal else ()


def commands(command, name="evoctl"):
    yield f"command {name}"
    arguments = [p for p in command.params if p.param_type_name == "argument"]
    # Each number that is enough, so that an argument may become optional, and none required.
    for enough in range(sum(p.required for p in arguments), len(arguments) + 1) if arguments else ():
        yield f"command {name} needs {enough} arguments"
    for place, argument in enumerate(arguments):
        yield f"command {name} argument {place}{' repeats' if argument.nargs < 0 else ''}"
    options = [p for p in command.params if p.param_type_name == "option"]
    yield f"command {name} needs the flags [{' '.join(p.opts[0] for p in options if p.required)}]"
    for option in options:
        kind = "" if option.is_flag else " VALUE..." if option.multiple else " VALUE"
        annotation = option.type_descriptor.annotation
        choices = annotation if isinstance(annotation, EnumType) else literals(annotation)
        for flag in option.opts:
            yield f"command {name} {flag}{kind}"
            yield from (f"command {name} {flag} {choice}" for choice in choices)
            if option.envvar:
                yield f"command {name} {flag} ${option.envvar}"
    for word, inner in getattr(command, "commands", {}).items():
        yield from commands(inner, f"{name} {word}")


def settings(kind, key):
    """The dotted keys below `key`, and the values of those that are one of a few."""
    if isinstance(kind, type) and issubclass(kind, BaseModel):
        for name, field in kind.model_fields.items():
            yield f"{key}{name}"
            yield from settings(field.annotation, f"{key}{name}.")
    elif get_origin(kind) is Literal:
        yield from (f"{key[:-1]} = {value}" for value in get_args(kind))
    else:
        for inner in get_args(kind):
            yield from settings(inner, f"{key}NAME." if get_origin(kind) is dict else key)


def parameters(function, name):
    found = [p for p in inspect.signature(function).parameters.values() if not re.match("self$|_", p.name)]
    named = [p for p in found if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    yield f"python {name} needs ({', '.join(p.name for p in named if p.default is p.empty)})"
    for place, parameter in enumerate(found):
        if parameter.kind is not parameter.POSITIONAL_ONLY:
            yield f"python {name}({parameter.name}=)"
        if parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD):
            yield f"python {name} takes {parameter.name} in place {place}"


def python_names():
    for package in (ecology, evo, actors):
        for short in package.__all__:
            name, thing = f"{package.__name__}.{short}", getattr(package, short)
            yield f"python {name}"
            if hasattr(thing, "__ray_metadata__"):
                thing = thing.__ray_metadata__.modified_class.__ray_actor_class__
            if not inspect.isclass(thing):
                yield from parameters(thing, name)
                continue
            yield from (
                f"python {name} is a {base.__name__}" for base in thing.__mro__ if issubclass(base, Exception)
            )
            if dataclasses.is_dataclass(thing):
                yield from (f"python {name}.{field.name}" for field in dataclasses.fields(thing))
            if issubclass(thing, BaseModel):
                continue
            # Programs get a Genealogy from open_genealogy alone.
            if "__init__" in vars(thing) and thing is not evo.Genealogy:
                yield from parameters(inspect.unwrap(thing.__init__), name)
            for member in (member for member in vars(thing) if not member.startswith("_")):
                yield f"python {name}.{member}"
                if inspect.isroutine(method := getattr(thing, member)) and callable(method):
                    yield from parameters(inspect.unwrap(method), f"{name}.{member}")


def json_keys(value, path):
    if isinstance(value, dict):
        # Many tables of one shape, as one for each factor, are recorded once.
        shapes = {tuple(inner) if isinstance(inner, dict) else None for inner in value.values()}
        alike = len(value) > 5 and len(shapes) == 1 and None not in shapes
        for key, inner in value.items():
            yield (place := f"{path}.{'*' if alike else key}")
            yield from json_keys(inner, place)
    elif isinstance(value, list):
        for inner in value:
            yield from json_keys(inner, f"{path}[]")


def evoctl(line):
    done = CliRunner().invoke(app, line.split(), catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return done.stdout


def answers(redis_url):
    """The keys of every command's JSON, and every route with its parameters and the keys of its answer."""
    from tests.support import write_corpus

    write_corpus(Path("texts"))
    shutil.copytree(FIXTURES.with_name("format-2") / "bred", "bred")
    shutil.copy(Path(__file__).with_name("classifier.toml"), "own/code")
    for line in [*PREPARATION, f"verify run --redis {redis_url} --rebuild-redis"]:
        evoctl(line)
    Path("decoder.json").write_text(evoctl(f"ecology decoder ecology.json {CELLS} --json"))
    for question in QUESTIONS:
        answer = json.loads(evoctl(f"{question.replace('$REDIS', redis_url)} --json"))
        yield from json_keys(answer, f"json {question.partition(' --set')[0]}: ")
    evoctl("export run best --out exported")
    exported = json.loads(Path("exported/individual.json").read_text())
    yield from (f"json individual.json: .{key}" for key in exported)

    routers = [run_router(Runs([evo.open_genealogy("own")]))]
    server = create_app(ecologies={"three": ecology.load("ecology.json")}, token=None, routers=routers)
    for path, methods in server.openapi()["paths"].items():
        for method, operation in methods.items():
            yield (route := f"route {method.upper()} {path}")
            yield from (
                f"{route} ?{p['name']}" for p in operation.get("parameters", ()) if p["in"] == "query"
            )
    with TestClient(server, base_url="http://127.0.0.1") as client:
        yield from (
            f"route GET {path}" for path in ("/", "/docs", "/openapi.json") if client.get(path).is_success
        )
        for path in ROUTES:
            yield from json_keys(client.get(path).raise_for_status().json(), f"json GET {path}: ")


def declared():
    """What can be read off the code, without running any of it."""
    yield from commands(typer.main.get_command(app))
    yield from (f"preset {name}" for name in presets.names())
    yield from settings(Config, "key ")
    for organism in (MicroGPTOrganism, HuggingFaceOrganism, Canonicaliser):
        yield from settings(organism.Settings, f"key {organism.__name__} task.")
        yield f"python {organism.__module__}.{organism.__name__}"  # A stored notebook class may name it.
    for name, query in QUERIES.items():
        yield f"query {name}"
        yield from settings(query, f"query {name} ")
    yield from python_names()


def answered(redis_url):
    with tempfile.TemporaryDirectory() as folder, chdir(shutil.copytree(FIXTURES, Path(folder, "fixtures"))):
        return set(answers(redis_url))


if __name__ == "__main__":
    from tests.support import RedisServer

    os.environ["OMP_NUM_THREADS"] = "1"
    redis = RedisServer()
    try:
        print(*sorted({*declared(), *answered(redis.url)}), sep="\n")
    finally:
        redis.kill()
