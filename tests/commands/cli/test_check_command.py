"""`safeload check`: its screen, and its baselines."""

import json
import re
import shutil
from pathlib import Path

import pytest

from safeload.commands.facts import describe_environment
from support import (
    PART,
    USES_PART,
    as_json,
    build,
    cli,
    extension,
    file_name,
    native_wheel,
    on_load,
    wheel,
)

ABORTS = on_load("abort();")
FORMAT_1 = Path(__file__).with_name("report-format-1.json")


def check(site, *words):
    return cli("check", "old", "fast", *words, env={"PYTHONPATH": site})


@pytest.fixture
def saved(site, tmp_path):
    native_wheel(site, "old", ABORTS), native_wheel(site, "fast")
    (tmp_path / "saved.json").write_text(check(site, "--json").stdout)
    return tmp_path / "saved.json"


@pytest.mark.quick
@pytest.mark.portable
def test_the_screen_has_the_worst_first_and_only_counts_what_is_fine(site):
    native_wheel(site, "old", ABORTS), native_wheel(site, "quiet")
    native_wheel(site, "fast", requires=["old>1"])
    done = cli("check", "fast", "old", "quiet", env={"PYTHONPATH": site})
    starts = re.findall(r"^(?:  )?(error|warning|Fix:|Failed:)", done.stdout, re.MULTILINE)
    assert (done.returncode, starts) == (1, ["error", "Fix:", "warning", "Fix:", "Failed:"])
    assert "quiet" not in done.stdout
    assert done.stdout.splitlines()[-1] == (
        "Failed: 1 error, 1 warning, 0 notes. "
        f"Checked 3 packages with 3 native files in {describe_environment()}."
    )


@pytest.mark.portable
def test_a_log_has_no_line_of_progress_twice(site):
    native_wheel(site, "old"), native_wheel(site, "fast")
    (site / "old/__init__.py").write_text("import time; time.sleep(5)")
    lines = check(site).stderr.splitlines()
    assert len(lines) == len(set(lines)) > 0


@pytest.mark.portable
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_baseline_matches_in_another_folder(site, saved, tmp_path, encoding):
    saved.write_bytes(saved.read_text().encode(encoding))
    done = check(site.rename(tmp_path / "moved"), "--against", saved)
    assert (done.returncode, "Differences: none" in done.stdout) == (0, True)


@pytest.mark.quick
def test_a_new_problem_fails_and_the_differences_are_listed(site, saved):
    core = native_wheel(site, "fast", ABORTS)
    shutil.rmtree(site / "old-1.0.dist-info")
    wheel(site, "old", "2.0", site / "old")
    env = {"PYTHONPATH": site, "CUDA_VISIBLE_DEVICES": "7"}
    against = as_json("check", "old", "fast", "--against", saved, env=env, status=1)["against"]
    assert [each["packages"] for each in against["new_problems"]] == [["fast"]]
    variable, file, version = against["differences"]
    assert (variable, version) == ("CUDA_VISIBLE_DEVICES: was none, is 7", "old: was 1.0, is 2.0")
    assert file.startswith(f"fast: fast/{core.name}: was ")


@pytest.mark.portable
def test_the_same_kind_of_problem_in_another_file_is_new(site, saved):
    extension(site / "old", "_other", ABORTS)
    (site / "old/__init__.py").write_text("from . import _other as other")
    wheel(site, "old", "1.0", site / "old")
    assert check(site, "--against", saved).returncode == 1


@pytest.mark.linux
def test_a_report_of_format_1_is_still_read(site, saved):
    """That file was written by version 0.2.0, on Linux. Never change it."""
    assert check(site, "--against", FORMAT_1).returncode == 0
    old, new = json.loads(FORMAT_1.read_bytes()), json.loads(saved.read_bytes())
    for part in (
        lambda report: report,
        lambda report: report["machine"],
        lambda report: report["problems"][0],
        lambda report: report["packages"][0],
        lambda report: report["packages"][0]["files"][0],
    ):
        assert part(old).keys() <= part(new).keys()


@pytest.mark.portable
@pytest.mark.parametrize(
    ("text", "words"),
    [
        (None, "cannot read"),
        ("", "it is empty"),
        ('{\n"format": 1,\n<<<<<<< HEAD', "line 3 column 1"),
        ('{"format": 1}', "lacks the key 'machine'"),
        ("[1]", "is not a report"),
        ('{"format": 1, "machine": {}, "packages": [{}], "problems": []}', "is not a report"),
        ('{"format": 2}', "has format 2"),
    ],
)
def test_a_bad_baseline_is_a_clear_error(tmp_path, text, words):
    if text is not None:
        (tmp_path / "saved.json").write_text(text)
    done = cli("check", "--against", tmp_path / "saved.json")
    assert (done.returncode, words in done.stderr) == (2, True)


@pytest.mark.portable
def test_a_crash_is_new_where_a_library_was_missing(site, tmp_path):
    native_wheel(site, "old", USES_PART, build(tmp_path / file_name("part"), PART))
    native_wheel(site, "fast")
    (tmp_path / "saved.json").write_text(check(site, "--json").stdout)
    native_wheel(site, "old", ABORTS)
    assert check(site, "--against", tmp_path / "saved.json").returncode == 1


@pytest.mark.portable
def test_an_oversize_baseline_is_refused(tmp_path):
    (tmp_path / "saved.json").write_bytes(b" " * (33 << 20))
    done = cli("check", "--against", tmp_path / "saved.json")
    assert (done.returncode, "limit of 32 MiB" in done.stderr) == (2, True)


@pytest.mark.linux
@pytest.mark.parametrize("has_failures", [True, False])
def test_another_death_of_the_same_file_is_new(site, saved, has_failures):
    native_wheel(site, "old", on_load("*(volatile int *)0 = 0;"))
    assert check(site, "--against", saved if has_failures else FORMAT_1).returncode == 1


@pytest.mark.portable
def test_an_old_root_cause_hides_no_newly_broken_package(site, saved):
    (site / "fast/__init__.py").write_text("import old")
    against = json.loads(check(site, "--json", "--against", saved).stdout)["against"]
    assert [each["packages"][0] for each in against["new_problems"]] == ["fast"]


@pytest.mark.portable
def test_an_old_report_excuses_an_extension_of_which_it_only_warned(site, tmp_path):
    extension(site / "old", "_lazy", ABORTS)
    native_wheel(site, "old"), native_wheel(site, "fast")
    report = json.loads(check(site, "--json").stdout)
    del report["failures"], report["environment"]
    assert report["problems"][0]["severity"] == "error"
    report["problems"][0]["severity"] = "warning"
    (tmp_path / "saved.json").write_text(json.dumps(report))
    assert check(site, "--strict", "--against", tmp_path / "saved.json").returncode == 0


@pytest.mark.linux
@pytest.mark.parametrize("change", ["another absent library", "the top import", "a namesake file"])
def test_a_baseline_hides_no_worse_form_of_an_old_failure(site, tmp_path, change):
    absent = [build(tmp_path / file_name(name), f"int {name};") for name in ("first", "second")]
    lost = [build(site / "old" / f"{file_name('core')}.{number}") for number in (1, 2)]
    uses = "extern int first; int get(void) { return first; }"
    extension(site / "old", "_gui", uses, absent[0])
    (site / "old/gui.py").write_text("from . import _gui")
    native_wheel(site, "old"), native_wheel(site, "fast")
    lost[0].unlink()
    (saved := tmp_path / "saved.json").write_text(check(site, "--json").stdout)
    assert check(site, "--against", saved).returncode == 0

    if change == "another absent library":
        uses += "extern int second; int other(void) { return second; }"
        extension(site / "old", "_gui", uses, *absent)
    elif change == "the top import":
        (site / "old/__init__.py").write_text("from . import gui")
    else:
        lost[1].unlink()
    assert check(site, "--against", saved).returncode == 1


@pytest.mark.portable
def test_the_last_line_names_a_package_whose_import_raised(site):
    native_wheel(site, "old"), native_wheel(site, "fast")
    (site / "old/__init__.py").write_text("import nosuchmodule")
    assert check(site).stdout.endswith(" Not fully checked, since the import raised: old.\n")
