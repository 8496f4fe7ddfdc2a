"""An editable install hides what a wheel would lack."""

import zipfile
from pathlib import Path

from hatchling import build

ROOT = Path(__file__).parent.parent


def test_the_wheel_has_the_whole_package_and_nothing_else(tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    with zipfile.ZipFile(tmp_path / build.build_wheel(str(tmp_path))) as wheel:
        about = {Path(name).name: name for name in wheel.namelist() if ".dist-info/" in name}
        packed = set(wheel.namelist()) - set(about.values())
        entry_points = wheel.read(about["entry_points.txt"]).decode()
    sources = {
        path.relative_to(ROOT).as_posix()
        for path in (ROOT / "jaxinspect").rglob("*")
        if path.suffix in (".py", ".js", ".css")
    }
    assert packed == sources | {"jaxinspect/py.typed"}
    assert "LICENSE" in about
    assert "[console_scripts]\njaxinspect = " in entry_points
    assert "[pytest11]\njaxinspect = " in entry_points
