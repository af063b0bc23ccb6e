"""What vendors have said about their libraries. The engine learns of a vendor only from here.

A vendor describes each library in an `Entry`, its folders in a `Layout`, and everything else in a
subclass of `Vendor`. It then calls `register`.
"""

from .describing import describe, origin, warning
from .entry import Entry
from .layout import Layout
from .registry import (
    binding_conflicts,
    by_file_name,
    by_name,
    driver_too_old_for,
    entries,
    entry_of,
    has_parts,
    is_driver,
    process_conflicts,
    register,
    vendor_of,
    vendors_searched_for,
)
from .releases import (
    cuda_of,
    is_part_of,
    owner_of,
    owner_of_path,
    packaged_version,
    release_order,
    version_of,
)
from .vendor import ImporterOf, MayRun, Vendor

__all__ = [
    "Entry",
    "ImporterOf",
    "Layout",
    "MayRun",
    "Vendor",
    "binding_conflicts",
    "by_file_name",
    "by_name",
    "cuda_of",
    "describe",
    "driver_too_old_for",
    "entries",
    "entry_of",
    "has_parts",
    "is_driver",
    "is_part_of",
    "origin",
    "owner_of",
    "owner_of_path",
    "packaged_version",
    "process_conflicts",
    "register",
    "release_order",
    "vendor_of",
    "vendors_searched_for",
    "version_of",
    "warning",
]
