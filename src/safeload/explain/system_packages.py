"""The system libraries that wheels most often expect, and the packages that have them."""

from __future__ import annotations

from ..system import loader

# The soname, then the package on Debian and Ubuntu, and the package on Fedora.
_PACKAGES = {
    "libGL.so.1": ("libgl1", "libglvnd-glx"),
    "libEGL.so.1": ("libegl1", "libglvnd-egl"),
    "libOpenGL.so.0": ("libopengl0", "libglvnd-opengl"),
    "libGLU.so.1": ("libglu1-mesa", "mesa-libGLU"),
    "libvulkan.so.1": ("libvulkan1", "vulkan-loader"),
    "libOpenCL.so.1": ("ocl-icd-libopencl1", "ocl-icd"),
    "libglib-2.0.so.0": ("libglib2.0-0", "glib2"),
    "libgthread-2.0.so.0": ("libglib2.0-0", "glib2"),
    "libgobject-2.0.so.0": ("libglib2.0-0", "glib2"),
    "libX11.so.6": ("libx11-6", "libX11"),
    "libXext.so.6": ("libxext6", "libXext"),
    "libXrender.so.1": ("libxrender1", "libXrender"),
    "libSM.so.6": ("libsm6", "libSM"),
    "libICE.so.6": ("libice6", "libICE"),
    "libxcb.so.1": ("libxcb1", "libxcb"),
    "libxkbcommon.so.0": ("libxkbcommon0", "libxkbcommon"),
    "libdbus-1.so.3": ("libdbus-1-3", "dbus-libs"),
    "libfontconfig.so.1": ("libfontconfig1", "fontconfig"),
    "libfreetype.so.6": ("libfreetype6", "freetype"),
    "libcairo.so.2": ("libcairo2", "cairo"),
    "libpango-1.0.so.0": ("libpango-1.0-0", "pango"),
    "libasound.so.2": ("libasound2", "alsa-lib"),
    "libsndfile.so.1": ("libsndfile1", "libsndfile"),
    "libportaudio.so.2": ("libportaudio2", "portaudio"),
    "libgomp.so.1": ("libgomp1", "libgomp"),
    "libgfortran.so.5": ("libgfortran5", "libgfortran"),
    "libatomic.so.1": ("libatomic1", "libatomic"),
    "libstdc++.so.6": ("libstdc++6", "libstdc++"),
    "libnuma.so.1": ("libnuma1", "numactl-libs"),
    "libibverbs.so.1": ("libibverbs1", "libibverbs"),
    "librdmacm.so.1": ("librdmacm1", "librdmacm"),
    "libz.so.1": ("zlib1g", "zlib"),
    "libexpat.so.1": ("libexpat1", "expat"),
    "libcrypt.so.1": ("libcrypt1", "libxcrypt-compat"),
    "libsqlite3.so.0": ("libsqlite3-0", "sqlite-libs"),
    "libpq.so.5": ("libpq5", "libpq"),
    "libodbc.so.2": ("libodbc2", "unixODBC"),
    "libmagic.so.1": ("libmagic1", "file-libs"),
    "libusb-1.0.so.0": ("libusb-1.0-0", "libusb1"),
}
_VISUAL_CPP = ("msvcp140", "vcruntime140", "vcomp140", "concrt140")

# The libraries that a file most often uses without declaring them.
COMMONLY_UNDECLARED = (
    *("libm.so.6", "libmvec.so.1", "librt.so.1", "libdl.so.2", "libpthread.so.0", "libutil.so.1"),
    *("libresolv.so.2", "libgcc_s.so.1", "libstdc++.so.6", "libatomic.so.1", "libgomp.so.1"),
    *("libgfortran.so.5", "libz.so.1", "libbz2.so.1", "liblzma.so.5", "libcrypt.so.1"),
    *("libuuid.so.1", "libcrypto.so.3", "libssl.so.3", "libblas.so.3", "liblapack.so.3"),
)


def install_advice(file_name: str) -> str | None:
    """Say how to install a well-known system library."""
    if file_name in _PACKAGES:
        debian, fedora = _PACKAGES[file_name]
        return f"apt-get install {debian} on Debian or Ubuntu, or dnf install {fedora} on Fedora"
    if loader.name_key(file_name).startswith(_VISUAL_CPP):
        return "install Microsoft's Visual C++ Redistributable"
    return None
