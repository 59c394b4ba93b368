"""The commands of `attn-backend`, which `cli.COMMANDS` lists.

A command's module has `run`, which takes the options as keywords and returns the exit status. If it
has options, it declares them in `add_arguments(parser)`.
"""
