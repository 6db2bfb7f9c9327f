"""Makes an output appear whole or not at all: in a folder, in an object store or on the Hub."""
