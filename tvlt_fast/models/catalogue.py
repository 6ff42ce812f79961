from .base import Model
from .merlot import Merlot
from .reserve import Reserve
from .tvlt import Tvlt
from .vatt import Vatt

MODELS: dict[str, type[Model]] = {each.name: each for each in (Tvlt, Vatt, Merlot, Reserve)}
