"""File formats to records.

`find_inputs` turns what the user named into sources. A source is cut into blocks, which any process can load and
parse. Importing this package imports neither NumPy nor pyarrow.
"""

from varprep.read.blocks import Block, Loaded, first_records
from varprep.read.finding import Inputs, find_inputs
from varprep.read.records import BadRecord, Records
from varprep.read.source import Source

__all__ = ["BadRecord", "Block", "Inputs", "Loaded", "Records", "Source", "find_inputs", "first_records"]
