"""From a primitive, its shapes and the device's limits to a shader, its constants and a grid. All pure functions."""

import importlib
import pkgutil

# Importing a module registers its planners.
for _module in pkgutil.walk_packages(__path__, f"{__name__}."):
    importlib.import_module(_module.name)
