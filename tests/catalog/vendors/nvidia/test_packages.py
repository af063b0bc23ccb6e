"""Which of NVIDIA's packages has which library."""

import pytest

from safeload import catalog
from safeload.catalog.packages import Package
from safeload.catalog.vendors.nvidia import layouts, libraries, wheels


@pytest.mark.parametrize(
    ("name", "advice"),
    [("nvpl_fftw", "pip install nvpl-fft"), ("cudla", "install cuDLA with CUDA 12, ")],
)
def test_advice_names_no_wheel_that_does_not_exist(name, advice):
    fix, _ = wheels.install_advice(libraries.by_name(name), name, 12, "pip install {}".format)
    assert str(fix).startswith(advice)


def test_a_wheel_that_bundles_a_driver_does_not_ship_it():
    entry = libraries.by_name("cuda")
    assert not catalog.vendor_of(entry).ships(Package("wheel", "torch", "2.14.1", ""), entry)


@pytest.mark.parametrize(
    ("name", "library"),
    [("npp", "nppc"), ("nvshmem_device", "nvshmem_host"), ("cudart_static", "cudart")],
)
def test_a_header_or_static_library_follows_its_shared_library(name, library):
    assert libraries.by_name(layouts.library_of(name)).name == library
