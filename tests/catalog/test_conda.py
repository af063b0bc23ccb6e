"""A Python package that conda has installed is conda's, although it has a wheel's record too."""

import hashlib
import json

from safeload.advice import packages
from support import native_wheel, truncate


def test_advice_on_condas_python_package_goes_by_condas_record(tmp_path):
    site = tmp_path / "lib/python3/site-packages"
    site.mkdir(parents=True)
    core = native_wheel(site, "fast", version="2.3")
    files = {
        path.relative_to(tmp_path).as_posix(): path for path in site.rglob("*") if path.is_file()
    }
    rows = [
        {"_path": name, "sha256": hashlib.sha256(path.read_bytes()).hexdigest()}
        for name, path in files.items()
    ]
    record = {
        "name": "py-fast",
        "version": "2.3",
        "files": list(files),
        "paths_data": {"paths": rows},
    }
    (tmp_path / "conda-meta").mkdir()
    (tmp_path / "conda-meta/py-fast-2.3-0.json").write_text(json.dumps(record))
    assert "just as py-fast 2.3 shipped it" in str(
        packages.replace_file(str(core), is_defect_seen=False)[0]
    )
    truncate(core)
    assert str(packages.replace_file(str(core), is_defect_seen=False)[0]).startswith(
        "reinstall py-fast=2.3 from "
    )
