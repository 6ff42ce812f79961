from .base import Model
from .merlot import Merlot
from .reserve import Reserve
from .tvlt import Tvlt
from .vatt import Vatt

MODELS: dict[str, type[Model]] = {model.name: model for model in (Tvlt, Vatt, Merlot, Reserve)}
