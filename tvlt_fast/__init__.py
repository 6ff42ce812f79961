"""TVLT, the Textless Vision-Language Transformer, on fused kernels. The public names are in __init__.pyi."""

import lazy_loader

# Each name is imported on first use: the model then needs no media library, and reading a clip no model.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
