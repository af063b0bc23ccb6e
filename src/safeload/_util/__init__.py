"""Small tools that know nothing about native libraries."""
