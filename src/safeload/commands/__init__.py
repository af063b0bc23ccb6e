"""The implementation of each public call and each subcommand. `cli` is the command line."""
