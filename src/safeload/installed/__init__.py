"""What pip and conda have installed.

`owners` goes from one file to its package, and is all that a healthy load of NVIDIA's needs.
`wheels` and `conda` list each `Package` with its native files, and `environment` joins the two.
`requirements` compares the packages' versions with what other packages need.
"""
