"""The package has no import cycle, counting imports for type checkers and imports inside functions."""

import graphlib

import grimp


def test_no_modules_import_each_other():
    graph = grimp.build_graph("vkinfer", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(imports) > 100
