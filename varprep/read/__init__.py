"""Files to records.

`discovery` turns what the user named into sources, with the help of `listing` and `folders`. Each is decompressed
and decoded by `opening`, and the `from_*` module of its format cuts it into `blocks`, which any process can load and
parse. Importing this package imports neither NumPy nor pyarrow.
"""

from varprep.read.blocks import BadRecord, Block, IdRange, Loaded, ParsedRecords, first_records
from varprep.read.discovery import Inputs, find_inputs
from varprep.read.input_source import InputSource

__all__ = [
    "BadRecord",
    "Block",
    "IdRange",
    "InputSource",
    "Inputs",
    "Loaded",
    "ParsedRecords",
    "find_inputs",
    "first_records",
]
