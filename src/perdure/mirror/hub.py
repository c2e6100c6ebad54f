"""One repository on the Hugging Face Hub, with a branch for each run."""

import contextlib
import json
import logging
import re
import tempfile
import textwrap
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Annotated

import httpx2
import huggingface_hub as hf
from huggingface_hub import constants, errors
from huggingface_hub.utils import disable_progress_bars, parse_ratelimit_headers  # type: ignore[attr-defined]
from pydantic import BaseModel, Field, ValidationError

from perdure.config.file import CampaignFile
from perdure.config.identity import ID_LENGTH
from perdure.errors import BadInput, Damaged
from perdure.formatting import strict_json
from perdure.mirror.bundle import MANIFEST, MAX_BYTES, RUN, Manifest, is_plain, read_manifest
from perdure.mirror.remote import campaign_name
from perdure.mirror.sync import Unavailable
from perdure.results.record import RunRecord
from perdure.store.records import State

#: The Hub may take a minute over a commit. Reading has the client's own, shorter, HF_HUB_DOWNLOAD_TIMEOUT.
WRITE_SECONDS = 120

#: A branch has this file while an upload of several commits is under way.
UNFINISHED = "unfinished-upload.json"

_OF_ANY_RUN = re.compile(rf".+-[0-9a-f]{{{ID_LENGTH}}}")
#: Matches every title that `commit_title` returns.
_OUR_TITLE = re.compile(rf"({'|'.join(state.capitalize() for state in State)}) at step \d+(, in part)?")


class Unfinished(BaseModel, frozen=True):
    #: The last commit in which the run is whole. Readers use that one.
    whole: Annotated[str, Field(pattern=r"^[0-9a-f]{40,64}$")] | None
    #: What has been committed since: the checksum of each file, or None if it was deleted.
    changed: dict[str, str | None] = {}


class Repository:
    def __init__(self, file: CampaignFile) -> None:
        assert file.settings.mirror.hub is not None
        self.name = file.settings.mirror.hub
        self._private = file.settings.mirror.private
        self._prefix = campaign_name(file)
        self._token = hf.get_token()
        self._api = hf.HfApi(token=self._token)
        self._unfinished: tuple[str, Unfinished] | None = None
        self._seconds: float = constants.HF_HUB_DOWNLOAD_TIMEOUT
        # By itself the client waits for ever, and logs signed addresses.
        hf.set_client_factory(lambda: httpx2.Client(follow_redirects=True, event_hooks={"request": [self._limit]}))
        hf.logging.set_verbosity(logging.CRITICAL)
        disable_progress_bars()

    def _limit(self, request: httpx2.Request) -> None:
        request.extensions["timeout"] = httpx2.Timeout(self._seconds).as_dict()

    def branch(self, id: str) -> str:
        return f"{self._prefix}-{id}"

    @contextlib.contextmanager
    def _calling(self, seconds: float = 0) -> Iterator[None]:
        if constants.HF_HUB_OFFLINE:
            raise Unavailable("HF_HUB_OFFLINE is set")
        self._seconds = max(seconds, constants.HF_HUB_DOWNLOAD_TIMEOUT)
        try:
            yield
        except BadInput:
            raise
        except errors.HfHubHTTPError as error:
            status, limit = error.response.status_code, parse_ratelimit_headers(error.response.headers)
            wait = limit.reset_in_seconds if limit and status == 429 else 0
            raise Unavailable(f"the server answered {status} {error.server_message or ''}", wait, self._token) from None
        except (httpx2.HTTPError, OSError, RuntimeError, ValueError, KeyError) as error:
            raise Unavailable(f"{type(error).__name__}: {error.__cause__ or error}", 0, self._token) from None

    def open_for_writing(self) -> None:
        """Creates the repository if needed. Raises `BadInput` if this user cannot write to it."""
        if not self._token:
            raise BadInput('there is no token for the Hub. Set HF_TOKEN, or run "hf auth login".')
        with self._calling(), self._refusing("write to"):
            try:
                public = not self._api.repo_info(self.name).private
            except errors.RepositoryNotFoundError:
                self._api.create_repo(self.name, private=self._private, exist_ok=True)
                public = not self._private
            self._api.auth_check(self.name, write=True)
        if public and self._private:
            raise BadInput(f"{self.name} is public. Make it private, or set private = false to publish the runs.")

    @contextlib.contextmanager
    def _refusing(self, right: str) -> Iterator[None]:
        try:
            yield
        except errors.HfHubHTTPError as error:
            if error.response.status_code not in (401, 403, 404):
                raise
            who = "the Hub token is not valid, or is" if self._token else "without a Hub token, you are"
            raise BadInput(f'{who} not allowed to {right} {self.name}. Set HF_TOKEN, or run "hf auth login".') from None

    def heads(self) -> dict[str, str]:
        """By the id of each of this campaign's runs, the newest commit of its branch. A new repository has none."""
        with self._calling(), self._refusing("read"):
            try:
                branches = self._api.list_repo_refs(self.name).branches
            except errors.RepositoryNotFoundError as error:
                if error.response.status_code != 404:
                    raise
                return {}
        pattern = re.compile(self.branch(f"([0-9a-f]{{{ID_LENGTH}}})"))
        return {match[1]: branch.target_commit for branch in branches if (match := pattern.fullmatch(branch.name))}

    def unfinished(self, commit: str | None) -> Unfinished:
        """The upload in progress at this commit. Without one, `changed` is empty. Raises `Damaged`."""
        if commit is None:
            return Unfinished(whole=None)
        if self._unfinished is None or self._unfinished[0] != commit:
            with tempfile.TemporaryDirectory(prefix="perdure-hub-") as scratch:
                path = self._download(commit, UNFINISHED, Path(scratch))
                self._unfinished = commit, Unfinished(whole=commit) if path is None else _read_unfinished(path)
        return self._unfinished[1]

    def manifest(self, commit: str) -> Manifest | None:
        """None for a branch that no upload has been finished on. Raises `Damaged`."""
        with tempfile.TemporaryDirectory(prefix="perdure-hub-") as scratch:
            path = self.download(commit, MANIFEST, Path(scratch))
            return None if path is None else read_manifest(path)

    def download(self, commit: str, name: str, scratch: Path) -> Path | None:
        """As of the last upload that was whole by that commit. None only if the Hub says there is no such file."""
        whole = self.unfinished(commit).whole
        return None if whole is None else self._download(whole, name, scratch)

    def _download(self, commit: str, name: str, scratch: Path) -> Path | None:
        with self._calling():
            try:
                return Path(self._api.hf_hub_download(self.name, name, revision=commit, local_dir=scratch))
            except errors.RemoteEntryNotFoundError:
                return None

    def sizes(self, commit: str | None, names: list[str]) -> dict[str, int]:
        """The sizes of those of the files that exist."""
        with self._calling():
            found = self._api.get_paths_info(self.name, names, revision=commit) if commit else []
        return {file.path: file.size for file in found if isinstance(file, hf.RepoFile)}

    def commit(
        self, id: str, parent: str | None, add: Mapping[str, Path | bytes], delete: Collection[str], message: str
    ) -> str:
        """All or nothing, and only if the branch is still at `parent`."""
        with self._calling(WRITE_SECONDS):
            if parent is None:
                self._api.create_branch(self.name, branch=self.branch(id))
            changes: list[hf.CommitOperation] = [hf.CommitOperationDelete(name, is_folder=False) for name in delete]
            changes += [hf.CommitOperationAdd(name, content) for name, content in add.items()]
            return self._api.create_commit(
                self.name, changes, commit_message=message, revision=self.branch(id), parent_commit=parent
            ).oid

    def why_not_to_squash(self, id: str) -> str | None:
        """Squashing cannot be undone, so it must drop no commit of anyone else's, and none that they have built on."""
        with self._calling():
            refs = self._api.list_repo_refs(self.name, include_pull_requests=True)
            others = [ref for ref in refs.branches if not _OF_ANY_RUN.fullmatch(ref.name)]
            others += [*refs.tags, *(refs.pull_requests or ())]
            theirs = {ref.name: self._history(ref.target_commit) for ref in others}
            history = self._history(self.branch(id))
        for commit, title in history.items():
            users = [name for name, commits in theirs.items() if commit in commits]
            is_ours = _OUR_TITLE.fullmatch(title) or title.startswith(f"Super-squash branch '{self.branch(id)}'")
            if is_ours and users:
                return f'"{users[0]}" depends on one of its commits'
            if not is_ours and not users:  # What the branch began from stays in main.
                return f'its commit "{title[:60]}" was not made by Perdure'
        return None

    def _history(self, revision: str) -> dict[str, str]:
        """The title of each commit, by its id."""
        return {commit.commit_id: commit.title for commit in self._api.list_repo_commits(self.name, revision=revision)}

    def squash(self, id: str) -> None:
        with self._calling(WRITE_SECONDS):
            self._api.super_squash_history(self.name, branch=self.branch(id))


def _read_unfinished(path: Path) -> Unfinished:
    with contextlib.suppress(ValidationError):
        found = Unfinished.model_validate_json(path.read_bytes()) if path.stat().st_size <= MAX_BYTES else None
        if found is not None and all(map(is_plain, found.changed)):
            return found
    raise Damaged(f"its {UNFINISHED} is damaged")


def commit_title(run: RunRecord, manifest: Manifest, *, is_last: bool) -> str:
    return f"{run.state.capitalize()} at step {manifest.progress[1]}" + ("" if is_last else ", in part")


def model_card(run: RunRecord, manifest: Manifest) -> bytes:
    about = {"name": run.name, "experiment": run.experiment, "seed": run.seed, "fold": run.fold, "state": run.state}
    about |= {"step": manifest.step, "steps": run.steps, "digest": run.digest, "best": run.best}
    changes = [{key: change[key] for key in ("step", "values")} for change in run.changes if change["values"]]
    sections = {
        "Run": about,
        "Config": run.config,
        "Changes while it trained": changes,
        "Results": run.results,
        "Final window": run.evaluation and run.evaluation["metrics"],
    }
    lines = ["---", "tags:", "- perdure", "- pytorch", "---", "", f"# Run {run.id}", ""]
    lines += ["Trained with Perdure. `perdure pull` restores this run, and `perdure export` then writes its weights."]
    if manifest.checkpoints:
        lines += [f"The weights are the tensors under `model/` in `{RUN}/{manifest.checkpoints[-1].files[0]}`."]
    for title, values in sections.items():
        if values:
            lines += [
                "",
                f"## {title}",
                "",
                textwrap.indent(json.dumps(json.loads(strict_json(values)), indent=2), "    "),
            ]
    return "\n".join([*lines, ""]).encode()
