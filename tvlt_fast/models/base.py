"""What all models share: loading and saving, with their labels and tokenizer, and what the tasks ask of them."""

import abc
import dataclasses
import functools
import os
from collections.abc import Callable, Sequence
from os import PathLike
from typing import Any, ClassVar, NamedTuple, Self

from torch import Tensor, nn

from ..batch import ClipSettings
from ..errors import SettingError, WeightsError
from ..settings import Settings, setting
from . import heads
from .tokenizer import Tokenizer
from .transformer import Transformer
from .weights import storage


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
        model = cls(cls.config_class(**config | ({"outputs": len(labels)} if labels else {})))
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
        model = cls._built(labels or ([] if "outputs" in config else stored_labels), stored.config | config)
        model.load_report = storage.load_into(model, model.adapted(stored), model.essential)
        model.new_parameters = [*model.load_report.missing, *model.load_report.derived]
        if "format" in stored.document and not labels and not config:
            _check_nothing_was_swapped(stored.source, model.load_report)
        model.origin = Origin(os.path.abspath(os.path.expanduser(stored.source)), stored.document)
        model.recipe = dict(stored.document.get("recipe", {}))
        if is_relabelled or model.config.outputs != stored.config.get("outputs", 0):
            model.recipe = model.clip_fields  # the task went with the old classifier
        if config.get("tokenizer") in (None, stored.config.get("tokenizer")):
            model._stored_tokenizer = stored.tokenizer
        return model.eval()

    def save_pretrained(self, folder: str | PathLike, **extras: Any) -> None:
        """Write model.safetensors and config.json into `folder`, which must hold neither.

        config.json gets the configuration, the labels, the recipe and any `extras`.
        """
        document = {"model": self.name, "config": dataclasses.asdict(self.config), "labels": list(self.labels)}
        if self.recipe:
            document["recipe"] = self.recipe
        if self.new_parameters:
            document["new_parameters"] = list(self.new_parameters)
        storage.write(folder, document | extras, self.state_dict(), self.tokenizer.stored if self.has_words else None)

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
