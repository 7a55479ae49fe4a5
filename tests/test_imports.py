"""The layers are checked by `lint-imports`. This checks what its contracts cannot say."""

from graphlib import TopologicalSorter

import grimp


def test_no_modules_import_each_other_in_a_circle():
    # The graph includes imports inside functions and under TYPE_CHECKING.
    graph = grimp.build_graph("queue_runtime", "queue_runtime_broker", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert set(TopologicalSorter(imports).static_order()) == graph.modules
