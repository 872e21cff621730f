"""A causal language model from Hugging Face, on the natural text of a corpus."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field, field_validator
from torch.nn.functional import cross_entropy

from ecology import Ecology, InputError
from evo.corpora.empirical import corpus_ecology
from evo.corpora.mixing import CorpusSettings
from evo.corpora.prose import world_texts
from evo.corpora.splitting import split
from evo.organisms.interface import Arrays, Organism
from evo.randomness import stream
from evo.traits import Traits

try:
    import transformers
except ModuleNotFoundError as error:
    raise InputError(
        "this organism needs the extra huggingface: in evo-ecology's folder, pip install '.[huggingface]'"
    ) from error

Tokens = NDArray[np.int32]

_MIN_SEQUENCES = 5
_MAX_BATCH = 65_536
# A tokenizer takes about a hundred times a text's size, so it gets pieces that end between two words.
_PIECE = re.compile(r".{1,50000}(?:\Z|(?<=\w)(?= \w))|.{50000}", re.DOTALL)
# Predictions over a large vocabulary are large: 10,000 of GPT-2's are 2 GB.
_MAX_PROBABILITIES, _ENOUGH_PREFIXES = 2**25, 200
_GREEDY_BELOW = 1e-6
_OWN_COPY: dict[str, Any] = {"local_files_only": True, "trust_remote_code": False}


class HuggingFaceSettings(CorpusSettings):
    model: str | Path
    pretrained: bool = True
    context: int = Field(128, ge=16)
    batch_size: int = Field(4, ge=1, le=_MAX_BATCH)
    precision: Literal["float32", "bfloat16"] = "float32"

    @field_validator("model")
    @classmethod
    def _folder_or_name(cls, model: str | Path) -> str | Path:
        if not model:
            raise ValueError("give a name on the hub or a folder")
        return Path(model) if Path(model).expanduser().is_dir() else str(model)


class HuggingFaceOrganism(Organism):
    Settings = HuggingFaceSettings
    settings: HuggingFaceSettings
    training_settings = frozenset({"train_weights", "batch_size", "precision"})

    @property
    def _model_folder(self) -> Path:
        return self.folder / "model"

    def prepare(self, rng: np.random.Generator) -> Arrays:
        settings = self.settings
        texts = world_texts(settings.required_corpus(), settings.worlds, settings.encoding)
        settings.check(self.config, list(texts))
        with _quietly(), _fetching(settings.model) as options:
            layout = transformers.AutoConfig.from_pretrained(settings.model, **options)
            tokenizer = transformers.AutoTokenizer.from_pretrained(settings.model, **options)
        self._check_parts(layout, tokenizer)
        arrays: dict[str, NDArray[Any]] = {}
        for index, (world, text) in enumerate(texts.items()):
            arrays[f"training_{index}"], arrays[f"held_out_{index}"] = self._split(world, text, tokenizer)
        with _quietly():
            model = self._fetch_model(layout)
            self._check_model(
                model, max(int(tokens.max()) for tokens in arrays.values()), arrays["held_out_0"]
            )
            (model if settings.pretrained else layout).save_pretrained(self._model_folder)
            tokenizer.save_pretrained(self._model_folder)
        return arrays | {"worlds": np.array(list(texts))}

    def _check_parts(self, layout: Any, tokenizer: Any) -> None:
        name, context = self.settings.model, self.settings.context
        if type(layout) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or layout.is_encoder_decoder:
            raise InputError(f"{name} is a {layout.model_type} model, not a causal language model")
        if getattr(layout, "quantization_config", None):
            raise InputError(f"{name} is quantised, so it cannot be trained: use the original")
        if len(tokenizer) <= len(tokenizer.all_special_ids):  # What transformers makes of missing files.
            raise InputError(f"{name} has no tokenizer: save one there with tokenizer.save_pretrained")
        if context > (limit := _positions(layout)):
            raise InputError(f"task.context is {context}, but {name} reads at most {limit} tokens")

    def _split(self, world: str, text: str, tokenizer: Any) -> tuple[Tokens, Tokens]:
        """Training and held-out sequences [sequence, context]. Each opens with the model's opening token."""
        pieces = [
            np.array(_encoded(tokenizer, piece[0]), np.int32) for piece in _PIECE.finditer(text.strip())
        ]
        tokens = np.concatenate([np.zeros(0, np.int32), *pieces])
        opening = np.array(_opening(tokenizer), np.int32)
        length = self.settings.context - len(opening)
        count = len(tokens) // length
        if count < _MIN_SEQUENCES:
            raise InputError(
                f"the world {world!r} is too small: it has {len(tokens)} tokens, and needs "
                f"{_MIN_SEQUENCES * length} at this task.context"
            )
        sequences = np.hstack([np.tile(opening, (count, 1)), tokens[: count * length].reshape(count, length)])
        starts = np.arange(count)
        training, held_out = split(
            starts, starts + 1, sequences, 1, stream(self.config.seed, f"split {world}")
        )
        if not len(training):
            raise InputError(f"the world {world!r} only repeats itself, so none of it can be held out")
        return sequences[training], sequences[held_out]

    def _fetch_model(self, layout: Any) -> Any:
        name = self.settings.model
        if not self.settings.pretrained:
            return _untrained(layout).eval()
        with _fetching(name) as options:
            model, loaded = transformers.AutoModelForCausalLM.from_pretrained(
                name, dtype=torch.float32, output_loading_info=True, **options
            )
        if missing := loaded["missing_keys"]:
            raise InputError(f"{name} is not a whole causal language model: it lacks {min(missing)}")
        return model

    def _check_model(self, model: Any, highest_token: int, sequences: Tokens) -> None:
        name, vocabulary = self.settings.model, len(model.get_input_embeddings().weight)
        if highest_token >= vocabulary:
            raise InputError(f"the tokenizer of {name} has more tokens than the model's {vocabulary}")
        # BERT and its kin load as causal models, but see the token that they are to predict.
        pair = self._tensor(sequences[[0, 0], :8])
        pair[1, 4:] = (pair[1, 4:] + 1) % vocabulary
        with torch.no_grad():
            first, second = _logits(model, pair)
        if (first - second)[:4].abs().max() > 1e-4 * (first - second)[4:].abs().max():
            raise InputError(f"{name} is not a causal language model: its predictions depend on later tokens")

    def check(self) -> None:
        self.settings.check(self.config, self.worlds)
        self.config.check_trait_range("batch_size", 1, _MAX_BATCH)
        if (trait := self.config.traits.get("batch_size")) and trait.type is not int:
            raise InputError('traits.batch_size needs kind = "integer", or whole numbers as choices')

    def build(self) -> Any:
        with _quietly():
            if not self.settings.pretrained:
                return _untrained(transformers.AutoConfig.from_pretrained(self._model_folder, **_OWN_COPY))
            return transformers.AutoModelForCausalLM.from_pretrained(
                self._model_folder, dtype=torch.float32, **_OWN_COPY
            )

    def loss(self, model: Any, traits: Traits, rng: np.random.Generator) -> torch.Tensor:
        mix = self.settings.training_mix(self.worlds, traits)
        drawn = rng.choice(len(mix), traits.get("batch_size", self.settings.batch_size), p=mix)
        batch = np.stack([rng.choice(self.data[f"training_{index}"]) for index in drawn])
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.settings.precision == "bfloat16"):
            return self._mean_loss(model, batch)

    def evaluate(self, model: Any, traits: Traits) -> Mapping[str, float]:
        """Always in float32: bfloat16's rounding is as large as the differences between siblings."""
        losses = {}
        for world in self.worlds:
            sequences = self._held_out(world)[: self.config.evaluation.sequences]
            total = sum(
                float(self._mean_loss(model, batch)) * len(batch) for batch in self._batches(sequences)
            )
            losses[world] = total / len(sequences)
        return self.settings.loss_metrics(losses)

    @property
    def worlds(self) -> Sequence[str]:
        return list(map(str, self.data["worlds"]))

    @property
    def training_worlds(self) -> Sequence[str]:
        return self.settings.training_worlds(self.worlds)

    def ecology(self) -> Ecology:
        settings = self.settings
        return corpus_ecology(
            settings.corpus, seed=self.config.seed, encoding=settings.encoding, worlds=settings.worlds
        )

    def predictions(
        self, model: Any, world: str, lengths: Sequence[int], limit: int
    ) -> Iterable[NDArray[np.floating]]:
        """Lengths count the model's own tokens. Every held-out sequence is cut into many prefixes."""
        sequences, opening, longest = self._held_out(world), len(_opening(self._tokenizer)), max(lengths)
        starts = range(opening, sequences.shape[1] - longest + 1, longest)
        prefixes = np.vstack([sequences[:, np.r_[:opening, start : start + longest]] for start in starts])
        affordable = max(_MAX_PROBABILITIES // len(model.get_input_embeddings().weight), _ENOUGH_PREFIXES)
        places = [opening + length - 1 for length in lengths]
        after = [
            _logits(model, self._tensor(batch))[:, places].softmax(-1).cpu().numpy()
            for batch in self._batches(prefixes[: min(limit, affordable)])
        ]
        return list(np.concatenate(after).swapaxes(0, 1))

    def sample(self, model: Any, prompt: str, tokens: int, temperature: float) -> str:
        tokenizer = self._tokenizer
        given = _opening(tokenizer) + _encoded(tokenizer, prompt)
        if not given:
            raise InputError("this model has no token that opens a text, so it needs a prompt")
        if (room := _positions(model.config) - len(given)) < 1:
            raise InputError(f"the prompt has {len(given)} tokens, which leaves this model no room for more")
        if not tokens:
            return prompt
        drawing = {"do_sample": True, "temperature": float(temperature), "top_k": 0, "top_p": 1.0}
        inputs = self._tensor(np.array([given]))
        with _quietly():
            (text,) = model.generate(
                inputs,
                attention_mask=torch.ones_like(inputs),
                max_new_tokens=min(tokens, room),
                **(drawing if temperature >= _GREEDY_BELOW else {"do_sample": False}),
            )
        return str(tokenizer.decode(text, skip_special_tokens=True))

    def export(self, model: Any, folder: Path) -> bool:
        with _quietly():
            model.save_pretrained(folder)
            self._tokenizer.save_pretrained(folder)
        return True

    @cached_property
    def _tokenizer(self) -> Any:
        return transformers.AutoTokenizer.from_pretrained(self._model_folder, **_OWN_COPY)

    def _held_out(self, world: str) -> Tokens:
        return self.data[f"held_out_{self.worlds.index(world)}"]

    def _batches(self, sequences: Tokens) -> Iterator[Tokens]:
        """Each has as many tokens as a training batch, so evaluation fits wherever training does."""
        size = self.settings.batch_size * self.settings.context // sequences.shape[1]
        for start in range(0, len(sequences), size):
            self.heartbeat()
            yield sequences[start : start + size]

    def _mean_loss(self, model: Any, sequences: Tokens) -> torch.Tensor:
        tokens = self._tensor(sequences)
        return cross_entropy(_logits(model, tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())

    def _tensor(self, tokens: NDArray[np.integer]) -> torch.Tensor:
        return torch.from_numpy(tokens).to(self.device, torch.long)


def _logits(model: Any, tokens: torch.Tensor) -> torch.Tensor:
    """[sequence, place, token]. The mask says that nothing is padding."""
    logits: torch.Tensor = model(
        input_ids=tokens, attention_mask=torch.ones_like(tokens), use_cache=False
    ).logits
    return logits.float()


def _untrained(layout: Any) -> Any:
    return transformers.AutoModelForCausalLM.from_config(layout, dtype=torch.float32, trust_remote_code=False)


def _encoded(tokenizer: Any, text: str) -> list[int]:
    """A text that spells out a special token is still text."""
    return list(tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True, verbose=False))


def _opening(tokenizer: Any) -> list[int]:
    return [] if tokenizer.bos_token_id is None else [tokenizer.bos_token_id]


def _positions(layout: Any) -> int:
    """The most tokens that a model reads. Recurrent ones have no limit, and some say -1 for that."""
    limit = getattr(layout.get_text_config(), "max_position_embeddings", None) or 0
    return limit if limit > 0 else 2**31


@contextmanager
def _fetching(name: str | Path) -> Iterator[dict[str, Any]]:
    """Gives the options for reading a model from outside the run, and explains a failure."""
    try:
        yield {"trust_remote_code": False}
    except Exception as error:
        cause = (str(error).strip() or type(error).__name__).splitlines()[0]
        if "trust_remote_code" in str(error):
            cause = "it needs code of its own, which is never run"
        elif isinstance(name, str):
            cause = f"there is no such folder, and the hub did not give it ({cause})"
        raise InputError(f"cannot load task.model {name}: {cause}") from error


@contextmanager
def _quietly() -> Iterator[None]:
    """Without the progress bars and advice that transformers would print for every individual."""
    logging = transformers.utils.logging
    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()
