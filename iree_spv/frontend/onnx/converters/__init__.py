"""One function for each ONNX op, in all its versions. Importing this package registers them."""

import importlib
import pkgutil

from iree_spv.frontend.onnx.node import CONVERTERS

__all__ = ["CONVERTERS"]

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
