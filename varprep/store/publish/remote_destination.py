"""An output in an object store, which has neither locks nor renames.

Each try writes its shards below a prefix of its own, so no run can touch another's. To publish, a try creates the
claim, which names the dataset's content and which the store gives to only one. Then the store copies the shards into
place, and the manifest comes last. Whoever has the same content may finish that, and nobody else.
"""

import contextlib
import json
import uuid
from collections.abc import Collection, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor

from varprep.base import digests, files
from varprep.errors import VarprepError
from varprep.model.manifest import EXPORT_MANIFEST, MANIFEST
from varprep.runtime.scratch import work_folder
from varprep.store.publish.staging import PARTIAL, StagingFolder

_CLAIM = f"{PARTIAL}/claim.json"
_STARTED = ".started"
_COPIES = 32


class RemoteDestination:
    def __init__(self, output: str, *, temp_dir: str | None, on_cluster: bool) -> None:
        self.name, self._url = files.redact(output), output.rstrip("/")
        self._partial = files.join(self._url, PARTIAL)
        self.folder = files.join(self._partial, uuid.uuid4().hex)
        self._is_published = False
        self._check_vacant()
        self._staging = None
        if temp_dir or not on_cluster:
            self.scratch = work_folder(temp_dir, self._url)
        else:
            self.scratch = files.join(self._partial, "work")
        if not files.is_url(self.scratch):
            self._staging = StagingFolder(self.scratch, self.name)
            self.scratch = self._staging.scratch
        try:
            if self._staging:
                self._staging.begin()
            # This shows other tries that the scratch folder is in use, and shows now whether writing is allowed.
            files.write(files.join(self.folder, _STARTED), b"\n")
        except BaseException:
            if self._staging:
                self._staging.close(keep_work=False)
            raise

    def _check_vacant(self) -> None:
        names = [name for name in files.list_files(self._url) if name and not name.endswith("/")]
        outside = [name for name in names if not name.startswith(f"{PARTIAL}/")]
        if not _is_published(names):
            claimed = set(self._claimed().get("files", ())) if _CLAIM in names else set()
            outside = [name for name in outside if name not in claimed]
        elif len(outside) < len(names):  # its run was stopped while it cleaned up
            with contextlib.suppress(files.StoreError):
                files.clear(self._partial)
        check_empty(self.name, outside)

    def _claimed(self) -> dict[str, list[str]]:
        try:
            return dict(json.loads(files.read(files.join(self._url, _CLAIM))))
        except (FileNotFoundError, ValueError, TypeError):
            return {}

    def _claim(self, claim: dict[str, list[str]]) -> None:
        url = files.join(self._url, _CLAIM)
        try:
            with files.remote_errors(url):
                system, key = files.filesystem(url)
                system.pipe_file(key, json.dumps(claim).encode(), mode="create")
        except files.StoreError:
            if files.size(url) is None:
                raise
        if self._claimed() != claim:
            raise VarprepError(
                f"{self.name}: another run is publishing a different dataset there, or was stopped while it did. "
                "Choose another output, run that command again, or delete all that is below this URL."
            )

    def protect(self, inputs: Iterable[str]) -> None:
        """Does nothing: an output in an object store never replaces an input."""

    def publish(self, written: Collection[str], last: dict[str, bytes]) -> None:
        self._check_vacant()
        self._claim({"files": sorted([*written, *last]), "digests": [digests.of_bytes(data) for data in last.values()]})
        self._check_vacant()  # the claim is also free once another run has finished

        def copy(name: str) -> None:
            try:
                files.copy(files.join(self.folder, name), files.join(self._url, name))
            except FileNotFoundError:
                self._check_vacant()
                raise files.StoreError(f"{self.name}: another run took over its shards. Wait for that one.") from None

        with ThreadPoolExecutor(_COPIES) as pool:
            list(pool.map(copy, written))
        for name, data in last.items():
            files.write(files.join(self._url, name), data)
        self._is_published = True

    def close(self, *, keep_work: bool) -> None:
        is_over = self._is_published
        try:
            # Litter is no reason to fail a run. Any later run that is aimed here clears it.
            with contextlib.suppress(files.StoreError):
                names = files.list_files(self._url)
                is_over = is_over or _is_published(names)
                own = f"{PARTIAL}/{self.folder.rpartition('/')[2]}/"
                is_alone = all(name.startswith((own, f"{PARTIAL}/work/")) for name in names)
                if is_over or (is_alone and not keep_work):
                    if self._staging is None:
                        files.clear(self.scratch)
                    files.clear(self._partial if is_over else self.folder)
                else:
                    files.sweep(self.folder)
        finally:
            if self._staging:
                self._staging.is_finished = is_over
                self._staging.close(keep_work=keep_work)


def _is_published(names: Collection[str]) -> bool:
    return MANIFEST in names or EXPORT_MANIFEST in names


def check_empty(output: str, names: Sequence[str]) -> None:
    if _is_published(names):
        raise VarprepError(f"{output} already holds a dataset. Choose another output, or delete it first.")
    if names:
        raise VarprepError(f"{output} holds {names[0]}, and is not a varprep dataset. Choose another output.")
