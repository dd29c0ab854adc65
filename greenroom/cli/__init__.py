"""The `greenroom` command. `main` finds each subcommand in `commands`."""
