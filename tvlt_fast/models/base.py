"""What all models share: loading and saving, with their labels and tokenizer, and what the tasks ask of them."""

import abc
import contextlib
import dataclasses
import functools
import json
import os
import tempfile
from collections.abc import Callable, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

from torch import Tensor, nn

from .. import files
from ..batch import ClipSettings
from ..errors import SettingError, WeightsError
from ..settings import Settings, setting
from . import heads
from .layers import SkipUniformInit
from .other_trainers import tolerate_use_cache
from .tokenizer import Tokenizer
from .transformer import Transformer
from .weights import hub, model_card, storage


@dataclasses.dataclass(frozen=True)
class StackConfig(Settings):
    """The fields that all models have in common."""

    width: int = setting(768, "the encoder's width", low=1)
    depth: int = setting(12, "the encoder's layers", low=1)
    heads: int = setting(12, "the encoder's attention heads", low=1)
    _: dataclasses.KW_ONLY
    drop_path: float = setting(0.0, "stochastic depth: how often training skips a branch of the last block", high=0.9)
    outputs: int = setting(0, "the classifier's outputs; 0 for no classifier")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.width % self.heads:
            raise SettingError("width must be a multiple of heads")

    def to_dict(self) -> dict[str, Any]:
        """Return the fields. The loggers of transformers' `Trainer` call this, or `to_json_string`."""
        return dataclasses.asdict(self)

    def to_json_string(self) -> str:
        return json.dumps(self.to_dict(), indent=2) + "\n"


@dataclasses.dataclass(frozen=True)
class DropoutConfig(StackConfig):
    dropout: float = setting(0.1, "on the embeddings and on each block's two branches", high=0.9)


class Origin(NamedTuple):
    """Where a model was loaded from. `evaluate` finds a run's held-out rows there."""

    path: str
    document: dict[str, Any]  # its config.json


class Model(nn.Module, abc.ABC):
    name: ClassVar[str]
    config_class: ClassVar[type[Settings]]
    reserved_ids: ClassVar[int] = 0  # the token ids that the model keeps for itself

    config: Any
    embed: Callable[..., Tensor]  # a method, from the model's own inputs to [clips, width]
    classifier: nn.Module | None  # of `config.outputs` logits, on `embed`
    load_report: storage.LoadReport  # set by from_pretrained
    origin: Origin | None = None  # likewise
    labels: Sequence[str] = ()  # the names of the classifier's outputs, where they are known
    new_parameters: Sequence[str] = ()  # those that the weights it started from lacked, which layer decay spares
    _stored_tokenizer: str | None = None

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "config_class" in vars(cls):
            tolerate_use_cache(cls.config_class)

    def __init__(self) -> None:
        super().__init__()
        # The recipe fields that it was trained with, such as task, modality and num_frames. They are saved with it.
        self.recipe: dict[str, Any] = {}

    @classmethod
    def untrained(cls, labels: Sequence[str] = (), **config: Any) -> Self:
        model = cls._built(labels, config)
        model.start()
        return model

    @classmethod
    def _built(cls, labels: Sequence[str], config: dict[str, Any]) -> Self:
        settings = cls.config_class(**config | ({"outputs": len(labels)} if labels else {}))
        model = cls(settings)  # type: ignore[call-arg]  # a subclass takes its configuration
        model.labels = list(labels)
        return model

    @classmethod
    def from_pretrained(
        cls, source: str | PathLike, labels: Sequence[str] = (), *, revision: str | None = None, **config: Any
    ) -> Self:
        """Load a run, an export or someone else's weights; see docs/model.md. `load_report` says what was loaded.

        Keywords override the stored configuration. With other `labels`, the classifier's last layer starts anew.
        """
        return cls.from_stored(storage.read(source, revision), labels, **config)

    @classmethod
    def from_stored(cls, stored: storage.Stored, labels: Sequence[str] = (), **config: Any) -> Self:
        if stored.model != cls.name:
            raise WeightsError(f"{stored.source} holds a {stored.model} model, not a {cls.name} one")
        stored_labels = stored.document.get("labels", [])
        fits_head = len(labels) == stored.config.get("outputs") and stored_labels in ([], list(labels))
        is_relabelled = bool(labels) and not fits_head
        if is_relabelled:
            kept = {name: tensor for name, tensor in stored.tensors.items() if not name.startswith("classifier.out.")}
            stored = dataclasses.replace(stored, tensors=kept)
        arguments = labels or ([] if "outputs" in config else stored_labels), stored.config | config
        is_as_saved = "format" in stored.document and not labels and not config
        with SkipUniformInit() if is_as_saved else contextlib.nullcontext():
            model = cls._built(*arguments)
        if is_as_saved and not model.state_dict().keys() <= stored.tensors.keys():
            model = cls._built(*arguments)  # some tensors need their random start after all
        model.load_report = storage.load_into(model, model.adapted(stored), model.essential)
        model.new_parameters = [*model.load_report.missing, *model.load_report.derived]
        if is_as_saved:
            _check_nothing_was_swapped(stored.source, model.load_report)
        model.origin = Origin(os.path.abspath(os.path.expanduser(stored.source)), stored.document)
        model.recipe = dict(stored.document.get("recipe", {}))
        if is_relabelled or model.config.outputs != stored.config.get("outputs", 0):
            model.recipe = model.clip_fields  # the task went with the old classifier
        if config.get("tokenizer") in (None, stored.config.get("tokenizer")):
            model._stored_tokenizer = stored.tokenizer
        return model.eval()

    def save_pretrained(
        self, folder: str | PathLike, *, scores: Mapping[str, float] | None = None, card: bool = True, **extras: Any
    ) -> None:
        """Write model.safetensors and config.json into `folder`, which must hold neither, and a model card.

        config.json gets the configuration, the labels, the recipe and any `extras`. The card is README.md, unless
        there is one already. It shows `scores`, or else a run's validation scores if its model is unchanged.
        """
        document = self._document() | extras
        storage.write(folder, document, self.state_dict(), self._tokenizer_text())
        if card and not os.path.lexists(Path(folder, model_card.CARD_FILE)):
            self._write_card(Path(folder), document, scores, "PATH/TO/THIS/FOLDER")

    def save_config(self, folder: str | PathLike, overwrite: bool = False) -> None:
        """Write config.json beside a state dict that other code has saved, so that `from_pretrained` can load it."""
        if not overwrite and Path(folder, storage.CONFIG_FILE).exists():
            raise WeightsError(f"{folder} has a {storage.CONFIG_FILE} already; pass overwrite=True to replace it")
        storage.write_config(Path(folder), self._document(), self._tokenizer_text())

    def push_to_hub(
        self,
        repository: str,
        *,
        private: bool = True,
        token: str | None = None,
        scores: Mapping[str, float] | None = None,
    ) -> str:
        """Upload what `save_pretrained` writes, less any local paths, to the Hugging Face hub. Return the commit's URL.

        `repository` is OWNER/NAME. It is created if it does not exist, and only then does `private` apply.
        """
        hub.check_repository_name(repository)
        storage.check_finite(dict(self.named_parameters()), "this model")
        document = self._document()
        document["recipe"] = storage.without_paths(self.recipe)
        for name in storage.PATH_FIELDS:  # the tokenizer itself is uploaded, and word vectors are among the weights
            value = document["config"].get(name, "")
            if os.path.isabs(value) or os.path.exists(os.path.expanduser(value)):
                document["config"][name] = Path(value).name
        with tempfile.TemporaryDirectory() as folder:
            storage.write(folder, document, self.state_dict(), self._tokenizer_text())
            self._write_card(Path(folder), document, scores, repository)
            return hub.upload(Path(folder), repository, private, token)

    def _document(self) -> dict[str, Any]:
        document = {"model": self.name, "config": dataclasses.asdict(self.config), "labels": list(self.labels)}
        if self.recipe:
            document["recipe"] = self.recipe
        if self.new_parameters:
            document["new_parameters"] = list(self.new_parameters)
        return document

    def _tokenizer_text(self) -> str | None:
        return self.tokenizer.stored if self.has_words else None

    def _write_card(
        self, folder: Path, document: dict[str, Any], scores: Mapping[str, float] | None, source: str
    ) -> None:
        shown = model_card.CardScores(scores, "As reported by whoever saved the model.") if scores else None
        if scores is None and self.origin and self._has_settings_of(self.origin.document):
            shown = model_card.validation_scores(Path(self.origin.path), folder / storage.TENSOR_FILE)
        parameters = sum(parameter.numel() for parameter in self.parameters())
        files.write_text(folder / model_card.CARD_FILE, model_card.card_text(document, parameters, shown, source))

    def _has_settings_of(self, stored: dict[str, Any]) -> bool:
        if "config" not in stored:  # someone else's format
            return False
        is_same_config = self.config == self.config_class(**stored["config"])
        return is_same_config and list(self.labels) == stored.get("labels", []) and self.recipe == stored.get("recipe")

    def forward(self, *inputs: Any, **options: Any) -> Any:
        """Return the classifier's logits if there is one, else the states from `embed`, whose arguments it takes."""
        states = self.embed(*inputs, **options)
        return states if self.classifier is None else heads.logits_of(self.classifier, states)

    def set_activation_checkpointing(self, enabled: bool = True) -> None:
        """Save memory in training: keep only each block's input, and run the block again in the backward."""
        for module in self.modules():
            if isinstance(module, Transformer):
                module.activation_checkpointing = enabled

    @property
    def clip_fields(self) -> dict[str, Any]:
        """The fields of `recipe` that say how a clip is read, as keywords for `ClipDataset`."""
        names = {field.name for field in dataclasses.fields(ClipSettings)}
        return {name: value for name, value in self.recipe.items() if name in names}

    @property
    def modality(self) -> str:
        """What the model was trained on: "both", "video" or "audio"."""
        return self.recipe.get("modality", "both")

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self.config.tokenizer, self.config.vocabulary, self.reserved_ids, self._stored_tokenizer)

    @property
    def has_words(self) -> bool:
        return hasattr(self.config, "tokenizer")

    @property
    def reads_text(self) -> bool:
        """Whether it reads text when it embeds a clip; likewise `reads_sound`."""
        return False

    @property
    def reads_sound(self) -> bool:
        return False

    def start(self) -> None:
        """Fill in what an untrained model takes from files."""

    def essential(self, name: str) -> bool:
        """Whether loading fails without this tensor."""
        return not name.startswith("classifier.")

    def adapted(self, stored: storage.Stored) -> storage.Stored:
        return stored

    @abc.abstractmethod
    def check_fits(self, clips: ClipSettings) -> None:
        """Raise unless the model can take such clips."""


def _check_nothing_was_swapped(source: str, report: storage.LoadReport) -> None:
    """Refuse weights whose layers were replaced before saving, as those would come back random."""
    expected = {"classifier"} | {name.partition(".")[0] for name in report.missing}
    swapped = [name for name in report.unused if name.partition(".")[0] in expected]
    if swapped:
        raise WeightsError(
            f"{source} was saved with layers that its configuration does not build, such as {swapped[0]}. Load its "
            f"{storage.TENSOR_FILE} into a model with the same changes, or merge any adapters before saving"
        )
