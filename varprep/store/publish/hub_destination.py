"""An output in a repository on the Hugging Face Hub. It is built on disk, and appears in one commit."""

import contextlib
import os
from collections.abc import Collection, Iterable

from varprep.base import files
from varprep.errors import UsageError, VarprepError
from varprep.runtime.scratch import work_folder
from varprep.store.publish.remote_destination import check_empty
from varprep.store.publish.staging import StagingFolder


class HubDestination:
    def __init__(self, output: str, *, temp_dir: str | None, on_cluster: bool) -> None:
        self.name, self._url = files.redact(output), output.rstrip("/")
        if output.startswith("hf://buckets/"):
            raise UsageError(f"{self.name} is a bucket. Write to a repository: hf://datasets/OWNER/NAME.")
        if files.is_url(temp_dir or "") or (on_cluster and not temp_dir):
            raise UsageError(f"{self.name} is built on disk first. Pass --temp-dir with a folder that all workers see.")
        try:
            with files.remote_errors(output):
                self._place = files.filesystem(output)[0].resolve_path(self._url)
        except FileNotFoundError:
            # Whether it is public is not for varprep to decide.
            raise VarprepError(
                f"{self.name}: no such repository or branch, or no access to it. Create it first, and log in with "
                "`hf auth login`."
            ) from None
        self._check_vacant()
        self._staging = StagingFolder(work_folder(temp_dir, self._url), self.name)
        self.folder, self.scratch = self._staging.folder, self._staging.scratch
        try:
            self._staging.begin()
        except BaseException:
            self.close(keep_work=True)
            raise

    def _check_vacant(self) -> None:
        with contextlib.suppress(FileNotFoundError):  # a folder that the repository doesn't have yet
            check_empty(self.name, [name for name in files.list_files(self._url) if name != ".gitattributes"])

    def protect(self, inputs: Iterable[str]) -> None:
        """Does nothing: an output on the Hub never replaces an input."""

    def publish(self, written: Collection[str], last: dict[str, bytes]) -> None:
        from huggingface_hub import CommitOperationAdd, HfApi

        self._staging.complete(written, last)
        api, place = HfApi(), self._place
        with files.remote_errors(self._url):
            additions = [
                CommitOperationAdd(f"{place.path_in_repo}/{name}".lstrip("/"), os.path.join(self.folder, name))
                for name in [*written, *last]
            ]
            where = {"repo_type": place.repo_type, "revision": place.revision}
            api.preupload_lfs_files(place.repo_id, additions, **where, free_memory=False)
            # The Hub refuses the commit if another has come since the repository was seen to have room.
            parent = api.repo_info(place.repo_id, **where).sha
            self._check_vacant()
            api.create_commit(
                place.repo_id, additions, commit_message="Add a varprep dataset", parent_commit=parent, **where
            )
        self._staging.is_finished = True

    def close(self, *, keep_work: bool) -> None:
        self._staging.close(keep_work=keep_work)
