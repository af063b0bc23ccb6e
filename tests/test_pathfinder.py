"""`safeload.pathfinder`, against the real cuda-pathfinder."""

import dataclasses
import json
import os

import pytest

import safeload
from safeload import pathfinder
from support import WINDOWS, package, python, script

pytestmark = pytest.mark.safeload


@pytest.fixture
def peer(on_path):
    on_path("peer")
    import cuda.pathfinder

    return cuda.pathfinder


@pytest.mark.quick
def test_names_fields_errors_and_tables_equal_the_peers(peer):
    for name in (name for name in dir(peer) if not name.startswith("_")):
        theirs, ours = getattr(peer, name), getattr(pathfinder, name)
        if name.startswith("SUPPORTED_"):
            # The peer knows that cudla is for Arm64 alone on Windows.
            assert (type(ours), set(ours) - {"cudla"}) == (type(theirs), set(theirs) - {"cudla"})
        elif dataclasses.is_dataclass(theirs):
            assert list(ours.__dataclass_fields__) == list(theirs.__dataclass_fields__)
        elif isinstance(theirs, type):
            assert {c.__name__ for c in theirs.__mro__} <= {c.__name__ for c in ours.__mro__}
    assert pathfinder.SUPPORTED_HEADERS_CTK == peer.SUPPORTED_HEADERS_CTK


@pytest.mark.portable
def test_it_works_without_the_peer(on_path):
    on_path("cuda13")
    loaded = pathfinder.load_nvidia_dynamic_lib("cudart")
    assert (loaded.found_via, loaded.was_already_loaded_from_elsewhere) == ("site-packages", False)
    assert loaded._handle_uint == safeload.load("cudart").handle
    loaded.found_via = "assigned"
    assert pathfinder.locate_nvidia_header_directory("nvrtc").found_via == "site-packages"
    assert pathfinder.find_nvidia_header_directory("cupauliprop") is None
    with pytest.raises(pathfinder.DynamicLibUnknownError):
        pathfinder.load_nvidia_dynamic_lib("sqlite3")
    with pytest.raises(ImportError, match="cuda-pathfinder is not installed"):
        pathfinder.install()


@pytest.mark.quick
@pytest.mark.portable
def test_install_keeps_the_peers_classes_and_reaches_earlier_imports(peer, on_path):
    on_path("cuda13")  # which the peer itself would not find
    imported_earlier = peer.load_nvidia_dynamic_lib
    pathfinder.install()
    patched = peer.load_nvidia_dynamic_lib
    pathfinder.install()
    assert peer.load_nvidia_dynamic_lib is patched
    for load, name in ((imported_earlier, "nvrtc"), (patched, "cudart")):
        assert (type(load(name)), load(name).found_via) == (peer.LoadedDL, "site-packages")
    with pytest.raises(peer.DynamicLibNotFoundError, match="cannot find cutensorMg"):
        patched("cutensorMg")


@pytest.mark.linux
def test_cuda_bindings_compiles_past_a_truncated_nvrtc(tmp_path):
    broken = tmp_path / "nvidia/cu13/lib/libnvrtc.so.13"
    broken.parent.mkdir(parents=True)
    with (package("cuda13") / broken.relative_to(tmp_path)).open("rb") as sound:
        broken.write_bytes(sound.read(1 << 20))
    code = script("compile_with_cuda_bindings")
    path = os.pathsep.join(map(str, [tmp_path, *map(package, ["bindings", "peer", "cuda13"])]))
    assert python(code, env={"PYTHONPATH": path}) == "NVRTC_SUCCESS True"


@pytest.mark.parametrize(
    "name",
    [
        pytest.param("cuda12", marks=pytest.mark.portable),
        "cuda13",
        *[
            pytest.param(n, marks=[pytest.mark.large, pytest.mark.linux])
            for n in ("all12", "all13", "conda")
        ],
    ],
)
def test_finds_all_that_the_peer_finds(name):
    folder = package(name)
    env = {"PYTHONPATH": package("peer")} | ({"CONDA_PREFIX": folder} if name == "conda" else {})
    theirs, ours = (
        json.loads(python(script("ask_pathfinder"), face, folder, env=env).splitlines()[-1])
        for face in ("cuda.pathfinder", "safeload.pathfinder")
    )
    theirs = {
        key: path for key, path in theirs.items() if path.lower().startswith(str(folder).lower())
    }
    assert len(theirs) >= (6 if WINDOWS else 8)
    assert {key: ours.get(key) for key in theirs} == theirs


@pytest.mark.portable
@pytest.mark.parametrize(
    "release", ["peer", *[pytest.param(n, marks=pytest.mark.linux) for n in ("peer1.1", "peer1.3")]]
)
def test_install_works_with_each_release_and_its_private_loader(release):
    code = """
        import safeload.pathfinder; safeload.pathfinder.install()
        import cuda.pathfinder as peer
        from cuda.pathfinder._dynamic_libs.load_nvidia_dynamic_lib import _load_lib_no_cache as load
        print(*[load("nvrtc").was_already_loaded_from_elsewhere for _ in range(2)])
        try: peer.load_nvidia_dynamic_lib("nosuchthing")
        except peer.DynamicLibNotFoundError: print(type(peer.load_nvidia_dynamic_lib("nvrtc")) is peer.LoadedDL)
    """
    path = os.pathsep.join(map(str, [package(release), package("cuda13")]))
    assert python(code, env={"PYTHONPATH": path}).split() == ["False", "True", "True"]


@pytest.mark.linux
@pytest.mark.large
def test_unchanged_cupy_compiles_under_the_guard():
    code = """
        import safeload.pathfinder; safeload.pathfinder.install(); safeload.guard(strict=True)
        from cupy.cuda import compiler
        source = 'extern "C" __global__ void twice(float *x) { *x *= 2; }'
        program = compiler._NVRTCProgram(source, method="cubin")
        print(program.compile(("-arch=sm_80",))[0][:4], safeload.load("nvrtc").reused)
    """
    path = os.pathsep.join(map(str, [package("cupy"), package("all13")]))
    assert python(code, env={"PYTHONPATH": path}) == "b'\\x7fELF' True"
