"""What each command does, from its arguments to its files. The command line and tools/ both call these."""
