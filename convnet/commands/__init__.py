"""The subcommands of `convnet`. Each module has `run(arguments)`, which returns the exit status."""
