import graphlib

import pytest


def test_no_imports_form_a_cycle_not_even_inside_functions():
    grimp = pytest.importorskip("grimp")
    graph = grimp.build_graph("varprep", exclude_type_checking_imports=True, cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(imports)  # or it names the cycle
