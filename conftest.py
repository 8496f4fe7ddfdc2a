"""Settings for the tutorials, which nbval runs as tests."""

import IPython


def pytest_collectstart(collector):
    # Pictures depend on the installed Graphviz. Their text twins are compared instead.
    if collector.path.suffix == ".ipynb":
        collector.skip_compare += ("text/html",)
        if IPython.version_info < (8,):  # It numbers a cell only by its history, which nbval omits.
            collector.sanitize_patterns[r"\b\d+\.py\b"] = "In[N]"
