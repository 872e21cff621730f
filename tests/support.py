"""What tests in every folder share."""

import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
import time
import warnings
from contextlib import suppress
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import redis

from evo.errors import InputWarning
from evo.settings import flattened
from evo.storage.run import weights_name

ROOT = Path(__file__).parent.parent
EVOCTL = [sys.executable, "-m", "evoctl"]
VOCABULARY, END = 320, "<|end|>"
SHAPE = {"vocab_size": VOCABULARY, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
SHAPE |= {"max_position_embeddings": 48, "bos_token_id": 0, "eos_token_id": 0}


def need(condition, why):
    """Skip a test for want of something on this machine. CI must have everything."""
    if not condition:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(why)


def environment(extra=None):
    modules = [str(ROOT), str(ROOT / "tests" / "plugins"), os.environ.get("PYTHONPATH")]
    paths = {
        "PYTHONPATH": os.pathsep.join(filter(None, modules)),
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
    }
    return os.environ | paths | (extra or {})


def evoctl(*args, cwd=None, env=None, status=0):
    done = subprocess.run(
        [*EVOCTL, *map(str, args)], cwd=cwd, env=environment(env), capture_output=True, text=True, timeout=600
    )
    assert done.returncode == status, done.stdout + done.stderr
    assert "Traceback" not in done.stderr, done.stderr
    return done


def in_process(*args, status=0):
    """What a command prints. A subprocess would spend most of its time on loading torch."""
    from typer.testing import CliRunner

    from evoctl.main import app

    done = CliRunner().invoke(app, list(map(str, args)), catch_exceptions=False)
    assert done.exit_code == status, done.output
    return done.stdout


def tiny(**overrides):
    """The config of a run that takes milliseconds a generation. Keys may be dotted."""
    from evo.runs.definition import overridden

    config = {
        "organism": "tiny_organism:Tiny",
        "generations": 5,
        "population": {"size": 6},
        "traits": {"alpha": {"low": 0.0, "high": 1.0, "sigma": 0.1}},
        "development": {"steps": 2, "lr": 0.05},
        "mutation": {"weight_sigma": 0.01},
    }
    return overridden(config, overrides)


def warnings_of(action, *arguments, **options):
    """The messages of the InputWarnings that a call raises."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", InputWarning)
        action(*arguments, **options)
    return [str(warning.message) for warning in caught if warning.category is InputWarning]


def write_config(path, config):
    path.write_text("".join(f"{key} = {json.dumps(value)}\n" for key, value in flattened(config).items()))
    return path


def plain_table(run):
    """As pyarrow alone reads it. A bucket is on the server that the test's variables name."""
    if not str(run).startswith("s3://"):
        return pq.read_table(Path(run) / "individuals")
    return pq.read_table(f"{run}/individuals/".removeprefix("s3://"), filesystem=s3_files())


def s3_files():
    from pyarrow.fs import S3FileSystem

    keys = {"access_key": os.environ["AWS_ACCESS_KEY_ID"], "secret_key": os.environ["AWS_SECRET_ACCESS_KEY"]}
    return S3FileSystem(endpoint_override=os.environ["AWS_ENDPOINT_URL"], region="us-east-1", **keys)


def own_file(row):
    """The name that an individual's checkpoint has if it is in no stack."""
    return weights_name(row["generation"], row["slot"], row["weights_sha256"])


def genealogy(run):
    """The rows of a run, without the columns that may differ between equal runs."""
    table = plain_table(run)
    return table.select([name for name in table.column_names if not name.startswith("time_")]).to_pylist()


def until(condition, seconds=180, every=0.05):
    """Wait for a condition, and return its value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(every)
    return value


def free_port():
    """Above the ports of Ray's workers, and below those that Linux may give to any connection meanwhile."""
    while True:
        port = 20_000 + secrets.randbelow(12_000)
        with socket.socket() as probe, suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port


def write_corpus(folder):
    """Three made-up languages, each with its own sounds."""
    folder.mkdir(parents=True, exist_ok=True)
    sounds = {"north": ("ktnsrl", "aiu"), "south": ("bdmgvl", "aeo"), "west": ("bdmgvrp", "aeoi")}
    for seed, (name, (consonants, vowels)) in enumerate(sounds.items()):
        rng = np.random.default_rng(seed)
        syllables = [consonant + vowel for consonant in consonants for vowel in vowels]
        words = ["".join(rng.choice(syllables, rng.integers(1, 4))) for _ in range(200)]
        lines = [" ".join(rng.choice(words, 10)).capitalize() + "." for _ in range(300)]
        (folder / f"{name}.txt").write_text("\n".join(lines) + "\n")
    return folder


def train_tokenizer(corpus):
    import tokenizers
    import transformers

    trained = tokenizers.ByteLevelBPETokenizer()
    trained.train([str(corpus / "north.txt")], VOCABULARY, special_tokens=[END], show_progress=False)
    core = tokenizers.Tokenizer.from_str(trained.to_str())
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, bos_token=END, eos_token=END)


def write_tiny_model(folder, corpus, **shape):
    """A Hugging Face model with its tokenizer. It has dropout, and its head is tied to its embedding."""
    import torch
    import transformers

    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(transformers.GPT2Config(**SHAPE | shape)).save_pretrained(
        folder
    )
    train_tokenizer(corpus).save_pretrained(folder)
    return folder


def made_by_this_python(run):
    """A notebook's class is stored as bytecode, which belongs to one minor version."""
    version = json.loads((run / "run.json").read_text())["versions"]["python"]
    return version.startswith("{}.{}.".format(*sys.version_info))


class RedisServer:
    """A real server on loopback that keeps nothing on disk, so that a restart empties it."""

    def __init__(self, password=None):
        self.program = shutil.which("redis-server") or shutil.which("valkey-server")
        need(self.program, "no redis-server is installed")
        self.port, self.password = free_port(), password
        self.url = f"redis://{f':{password}@' if password else ''}127.0.0.1:{self.port}"
        self.start()

    def start(self):
        options = ["--bind", "127.0.0.1", "--port", str(self.port), "--save", ""]
        guard = ["--requirepass", self.password] if self.password else []
        self.process = subprocess.Popen([self.program, *options, *guard], stdout=subprocess.DEVNULL)
        until(self._answers)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def client(self):
        return redis.Redis.from_url(self.url)

    def _answers(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0
