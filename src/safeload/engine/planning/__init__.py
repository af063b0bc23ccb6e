"""Plans: which files a load opens, and in which order. No library's code runs here."""
