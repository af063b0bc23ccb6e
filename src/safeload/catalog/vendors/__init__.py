"""The vendors that safeload knows. Importing this package adds them to the catalog.

A vendor may import the engine. The engine never imports a vendor.
"""

from ... import catalog
from .amd import Amd
from .intel import Intel
from .nvidia import Nvidia

catalog.register(Nvidia())
catalog.register(Intel())
catalog.register(Amd())
