"""Graph-to-graph passes, which replace patterns by primitives that have faster kernels."""

import importlib
import pkgutil

# Importing a module registers its pattern rewrites.
for _module in pkgutil.iter_modules(__path__, f"{__name__}."):
    importlib.import_module(_module.name)
