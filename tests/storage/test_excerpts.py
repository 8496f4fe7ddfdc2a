from jaxinspect.model import Location
from jaxinspect.storage.excerpts import excerpt_of
from jaxinspect.widgets.catalog import Catalog


def test_the_panel_shows_a_line_that_only_another_rank_kept():
    lines, catalog = [f"line_{n}\n" for n in range(1, 41)], Catalog()
    for n in (5, 30):
        catalog.place(Location("job.py", n, "main", None, excerpt_of(lines, [n])))
    [source] = catalog.tables()["sources"]
    assert "line_5" in str(source[5]) and "line_30" in str(source[30])
