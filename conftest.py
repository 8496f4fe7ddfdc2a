"""Settings for the tutorials, which nbval runs as tests."""


def pytest_collectstart(collector):
    # Pictures depend on the installed Graphviz. Their text twins are compared instead.
    if collector.path.suffix == ".ipynb":
        collector.skip_compare += ("text/html",)
