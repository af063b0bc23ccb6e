"""Step 4 of a load: carries out a plan in a child that mirrors the host.

`probe` decides where a `job` is tried. `native_calls` applies it to the loads of other code.
A `mirror` manages one `replica` at a time. `linux_fork` gives the second opinion.
`blame` and `culprit` are needed only after a failure.
"""
