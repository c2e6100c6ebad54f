"""One repository on the Hugging Face Hub, with a branch for each run."""

import contextlib
import json
import logging
import re
import tempfile
import textwrap
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

import httpx2
import huggingface_hub as hf
from huggingface_hub import constants, errors
from huggingface_hub.utils import disable_progress_bars, parse_ratelimit_headers  # type: ignore[attr-defined]

from perdure.config.file import CampaignFile
from perdure.config.identity import ID_LENGTH
from perdure.errors import BadInput
from perdure.formatting import strict_json
from perdure.mirror.bundle import MANIFEST, RUN, Manifest, read_manifest
from perdure.mirror.sync import Unavailable
from perdure.results.record import RunRecord

#: The Hub may take a minute over a commit. Reading has the client's own, shorter, HF_HUB_DOWNLOAD_TIMEOUT.
WRITE_SECONDS = 120


class Repository:
    def __init__(self, file: CampaignFile) -> None:
        assert file.settings.mirror.hub is not None
        self.name = file.settings.mirror.hub
        self._private = file.settings.mirror.private
        self._prefix = re.sub(r"[^A-Za-z0-9_]+", "-", file.path.stem).strip("-")[:60] or "campaign"
        self._token = hf.get_token()
        self._api = hf.HfApi(token=self._token)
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
            raise Unavailable(f"it answered {status} {error.server_message or ''}", wait, self._token) from None
        except (httpx2.HTTPError, OSError, RuntimeError, ValueError, KeyError) as error:
            raise Unavailable(f"{type(error).__name__}: {error.__cause__ or error}", 0, self._token) from None

    def open_for_writing(self) -> None:
        """Make it, if it is new. Raises `BadInput` if this user cannot write to it."""
        if not self._token:
            raise BadInput('there is no token for the Hub. Set HF_TOKEN, or run "hf auth login".')
        with self._calling(), self._refusing("may not write to"):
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
            who = "the Hub's token is not valid, or" if self._token else "without a token for the Hub, you"
            raise BadInput(f'{who} {right} {self.name}. Set HF_TOKEN, or run "hf auth login".') from None

    def heads(self) -> dict[str, str]:
        """By the id of each of this campaign's runs, the newest commit of its branch. A new repository has none."""
        with self._calling(), self._refusing("may not read"):
            try:
                branches = self._api.list_repo_refs(self.name).branches
            except errors.RepositoryNotFoundError as error:
                if error.response.status_code != 404:
                    raise
                return {}
        pattern = re.compile(self.branch(f"([0-9a-f]{{{ID_LENGTH}}})"))
        return {match[1]: branch.target_commit for branch in branches if (match := pattern.fullmatch(branch.name))}

    def manifest(self, commit: str) -> Manifest | None:
        """None for a branch that nothing has been committed to. Raises `Damaged`."""
        with tempfile.TemporaryDirectory(prefix="perdure-hub-") as scratch:
            path = self.download(commit, MANIFEST, Path(scratch))
            return None if path is None else read_manifest(path)

    def download(self, commit: str, name: str, scratch: Path) -> Path | None:
        """None only if the Hub says that there is no such file."""
        with self._calling():
            try:
                return Path(self._api.hf_hub_download(self.name, name, revision=commit, local_dir=scratch))
            except errors.RemoteEntryNotFoundError:
                return None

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

    def squash(self, id: str) -> None:
        with self._calling(WRITE_SECONDS):
            self._api.super_squash_history(self.name, branch=self.branch(id))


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
    lines += ["Trained with Perdure. `perdure pull` restores it, and `perdure export` then writes its weights."]
    if manifest.checkpoints:
        lines += [f"They are the tensors under `model/` in `{RUN}/{manifest.checkpoints[-1].files[0]}`."]
    for title, values in sections.items():
        if values:
            lines += [
                "",
                f"## {title}",
                "",
                textwrap.indent(json.dumps(json.loads(strict_json(values)), indent=2), "    "),
            ]
    return "\n".join([*lines, ""]).encode()
