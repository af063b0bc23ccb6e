"""A load, step by step: reuse or search (`choice`), `plan`, probe (`trial`, `mirror`), `commit`.

`session` runs those steps. `blame` and `report` explain a failure.
"""
