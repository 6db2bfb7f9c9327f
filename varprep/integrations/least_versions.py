"""The oldest releases of the trainers' libraries that the hand-off works with, as the `trainers` extra declares."""

import importlib.metadata

from packaging.version import Version

from varprep.errors import VarprepError

LEAST = {
    "transformers": "5.18",  # earlier ones load an adapter without the embeddings that it has trained
    "accelerate": "1.12",
    "trl": "1.20",  # earlier ones ignore the boundaries in packed rows
}


def require(*libraries: str) -> None:
    """Raise `VarprepError` if one of these is too old, or missing."""
    for library in libraries:
        try:
            installed = importlib.metadata.version(library)
        except importlib.metadata.PackageNotFoundError:
            installed = None
        if installed is None or Version(installed).release < Version(LEAST[library]).release:
            raise VarprepError(
                f"varprep needs {library} {LEAST[library]} or later to hand a dataset to a trainer, and "
                f"{installed or 'none'} is installed. Run `pip install '{library}>={LEAST[library]}'`."
            )
