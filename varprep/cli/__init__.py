"""The command line: flags in, a call of the library, a summary out."""
