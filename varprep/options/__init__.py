"""Every option, declared once. A field here is the flag, the recipe key and the library argument."""

from varprep.options import curating as curating  # declaring a stage enters it in `stages.STAGES`
