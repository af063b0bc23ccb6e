"""The vendors that safeload knows. Importing this package adds them to the catalog.

The engine never imports a vendor. It reaches vendors only through `catalog`.
"""

from ... import catalog
from .amd import Amd
from .intel import Intel
from .nvidia import Nvidia

catalog.register(Nvidia())
catalog.register(Intel())
catalog.register(Amd())
