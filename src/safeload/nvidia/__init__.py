"""What is particular to NVIDIA: names, layouts, versions and the rules between them."""
