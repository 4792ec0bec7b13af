"""The models that a host serves, by the names that clients use.

Every file is found at start-up. A client's name is only ever looked up here, so it cannot reach a
path or start a download.
"""

import itertools
import math
import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import structlog
import trio

from bonsai.config import Config
from bonsai.engine.loading import configured_model, public_name
from bonsai.errors import BonsaiError, UnknownModelError
from bonsai.host.loader import Files, Loader
from bonsai.text.template import reasons, supports_tools
from bonsai.weights.model import Model

_log = structlog.get_logger()


@dataclass(frozen=True)
class ListedModel:
    name: str
    path: Path  # of the weights; never shown to clients
    size: int  # in bytes
    modified: float  # in POSIX seconds
    loaded: bool


@dataclass(frozen=True)
class ModelFacts:
    """What a model's header says."""

    architecture: str
    parameters: int
    packing: str  # of most of its weights
    trained_context: int
    sees: bool
    thinks: bool
    calls_tools: bool  # whether its template has a form for tools
    template: str

    @classmethod
    def of(cls, model: Model) -> Self:
        weights: Counter[str] = Counter()
        for tensor in model.tensors.values():
            weights[tensor.packing.name] += math.prod(tensor.shape)
        template = model.vocabulary.chat_template or ""
        return cls(
            architecture=_architecture(model),
            parameters=weights.total(),
            packing=weights.most_common(1)[0][0],
            trained_context=model.shape.context,
            sees=model.vision is not None,
            thinks=reasons(template),
            calls_tools=supports_tools(template),
            template=template,
        )


def _architecture(model: Model) -> str:
    """As GGUF names it."""
    if model.shape.deltanet:
        return "qwen35"
    return "qwen3" if model.shape.attention.qk_norm else "llama"


class Entry:
    """One model, whether or not it is loaded."""

    def __init__(self, name: str, model: Model, loader: Loader) -> None:
        self.name = name
        self.loader = loader
        self.files = Files.of(model)
        self.facts = ModelFacts.of(model)
        self.context = loader.config.context or model.shape.context  # until a load has planned it
        self.idle_ms: float | None = None  # in place of idle_unload_ms, until it is next unloaded
        self._stat = model.path.stat()

    def listed(self, *, loaded: bool) -> ListedModel:
        return ListedModel(self.name, self.files.weights, self._stat.st_size, self._stat.st_mtime, loaded)

    def without_paths(self, cause: str) -> str:
        """An error's message, fit for a client."""
        paths = [self.files.weights, Path(self.files.projector), self.loader.config.cache_dir]
        folders = [str(path.parent) for path in paths if path and path.parent.name]
        for folder in sorted(folders, key=len, reverse=True):
            cause = cause.replace(folder + os.sep, "")
        return cause


class Catalog:
    def __init__(self, config: Config) -> None:
        self._config = config
        self._entries: dict[str, Entry] = {}  # in the settings' order
        self._left_out: set[str] = set()

    def __iter__(self) -> Iterator[Entry]:
        return iter(self._entries.values())

    def __len__(self) -> int:
        return len(self._entries)

    def add(self, entry: Entry) -> None:
        """The first is the default model."""
        self._entries[entry.name] = entry

    def find(self, name: str | None) -> Entry:
        if name and name not in self._entries and name not in self._config.aliases:
            name = name.removesuffix(":latest")  # as Ollama's API lists it
        if name in self._entries:
            return self._entries[name]
        if name in self._left_out:  # before the aliases, or another model would answer in its name
            raise UnknownModelError(
                f"the model {name!r} could not be opened at start-up; the server's log has the cause"
            )
        aliases = self._config.aliases
        if not name or name in aliases or "*" in aliases:
            return next(iter(self))
        names = ", ".join(map(repr, self._entries))
        raise UnknownModelError(
            f"there is no model {name[:100]!r}: this server has {names}. "
            "Its settings `models` and `aliases` can add others"
        )

    async def add_further_models(self, *, owns_process: bool) -> None:
        """Find those of `models`, and download any that are missing. One that cannot be had is left out."""
        for given in dict.fromkeys(self._config.models):
            try:
                await self._add_further(given, owns_process)
            except Exception as error:
                is_expected = isinstance(error, BonsaiError)
                _log.error("model left out", model=given, cause=str(error), exc_info=not is_expected)
                self._left_out.add(self._free_name(_likely_name(given), given))

    async def _add_further(self, given: str, owns_process: bool) -> None:
        config = _settings_for(given, self._config)
        model = await trio.to_thread.run_sync(configured_model, config, abandon_on_cancel=True)
        name = public_name(given, model)
        if name in self._entries and self._entries[name].files.weights.samefile(model.path):
            return
        if config.context and config.context > model.shape.context:
            config = config.model_copy(update={"context": model.shape.context})
        loader = Loader(config, owns_process=owns_process, files=Files.of(model))
        self.add(Entry(self._free_name(name, given), model, loader))

    def _free_name(self, wanted: str, given: str) -> str:
        """A model that is left out keeps its name, so that no name passes to another model."""
        taken = {*self._entries, *self._left_out}
        if wanted not in taken:
            return wanted
        numbered = (f"{wanted}-{number}" for number in itertools.count(2))
        name = next(each for each in numbered if each not in taken)
        _log.warning("two models have one name, so the later gets a number", model=given, name=name)
        return name


def _settings_for(given: str, config: Config) -> Config:
    """A named projector and the pinned prompts belong to the default model alone."""
    mmproj = "off" if config.mmproj == "off" else "auto"
    return config.model_copy(update={"model": given, "mmproj": mmproj, "system_prompts": ()})


def _likely_name(given: str) -> str:
    """What clients would have called a model that could not be opened."""
    path = Path(os.path.expanduser(given))
    if path.suffix == ".gguf":
        return path.stem
    if path.suffix == ".safetensors":
        return path.absolute().parent.name
    is_folder = os.path.exists(path) or given.startswith((".", "~", os.sep))
    return path.name if is_folder else given
