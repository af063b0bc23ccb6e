"""Prints the name of each of NVIDIA's libraries that would load."""

import safeload
from safeload.catalog.vendors.nvidia import libraries

print(*[entry.name for entry in libraries.LIBRARIES if safeload.probe(entry.name).ok])
