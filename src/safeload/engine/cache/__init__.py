"""The cache of passes, in the folder that SAFELOAD_CACHE names."""
