"""The choice of a file for a request: loaded copies first, and then the candidates."""
