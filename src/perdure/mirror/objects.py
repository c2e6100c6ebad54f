"""The objects under one prefix of an object store, through obstore. Its errors are reworded, and hold no secret."""

import contextlib
import functools
import math
import os
import re
from collections.abc import Iterable, Iterator
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple
from urllib.parse import unquote, urlsplit

from obstore import exceptions
from obstore.store import from_url

from perdure import processes
from perdure.errors import BadInput
from perdure.mirror.sync import Unavailable, Unwritable

if TYPE_CHECKING:
    from obstore.store import ObjectStore

#: The client gives each request 30 seconds, so a large file travels in parts. This is the smallest that S3 takes.
PART_BYTES = 5 * 2**20
MAX_PARTS = 10_000
PARTS_AT_ONCE = 4
#: The client tries a request again only this soon after its first try. Later, the mirror's own back-off takes over.
RETRY_TIME = timedelta(seconds=5)

_ENDPOINTS = ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT")
_ENDPOINT = re.compile(r"(?a)https?://([\w.-]+|\[[\da-fA-F:]+\])(:(?P<port>\d{1,5}))?(/[\w./-]*)?")
_SOURCES_OF_KEYS = ("AWS_ACCESS_KEY_ID", "AWS_WEB_IDENTITY_TOKEN_FILE", "AWS_CONTAINER_CREDENTIALS_")
_NO_KEYS = "there are no access keys for the store. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
_BAD_KEYS = ("AuthorizationHeaderMalformed", "ExpiredToken", "InvalidToken")
_SECRET_NAME = re.compile(r"(AWS|AZURE|GOOGLE)_.*(KEY|SECRET|TOKEN|SAS)")


class Listed(NamedTuple):
    size: int
    #: It changes with the content.
    tag: str


class Objects:
    def __init__(self, address: str, prefix: str) -> None:
        self.address = address
        self._prefix = prefix
        self._is_s3 = address.startswith("s3")

    @functools.cached_property
    def _store(self) -> "ObjectStore":
        if self.address.startswith("file:"):
            # Do not create it: a drive that is not mounted would then look like an empty store.
            if not os.path.isdir(folder := unquote(urlsplit(self.address).path)):
                raise BadInput(f"{folder} is not a folder. Create it, or mount its drive.")
            return from_url(self.address)
        # Any `client_options` would replace all that the environment says, such as AWS_TIMEOUT.
        with processes.variables_set(_s3_variables() if self._is_s3 else {}):
            try:
                return from_url(self.address, retry_config={"max_retries": 3, "retry_timeout": RETRY_TIME})
            except (exceptions.BaseError, ValueError) as error:
                raise BadInput(f"{self.address} cannot be used: {_summary(error)}.") from None

    @contextlib.contextmanager
    def _calling(self, *, writing: bool = False) -> Iterator["ObjectStore"]:
        try:
            yield self._store
        except (exceptions.BaseError, FileNotFoundError) as error:
            raise self._reworded(error, writing=writing) from None

    def _reworded(self, error: Exception, *, writing: bool) -> Exception:
        """A response's body may repeat the keys, so only its status and error code are shown."""
        text = str(error)
        status, code = _found(r"status code: (\d+)", text), _found(r"<Code>(\w{1,60})</Code>", text)
        answer = f"{status} {code}".strip()
        if self._is_s3 and "/latest/api/token" in text:  # The client fell back to the cloud machine's role.
            return Unavailable(_NO_KEYS)
        if code in ("NoSuchBucket", "ContainerNotFound") or (status == "404" and "list request" in text):
            return BadInput(f"the bucket of {self.address} does not exist. Create it, or correct its name.")
        if status in ("401", "403") or code in _BAD_KEYS:
            names = "AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and AWS_REGION" if self._is_s3 else "the environment"
            kind, right = (Unwritable, "write to") if writing else (BadInput, "read")
            return kind(
                f"the access keys are not valid, or are not allowed to {right} {self.address} ({answer}). Check "
                f"{names}."
            )
        if status == "501" and writing:
            return Unwritable(f"the server of {self.address} does not support conditional writes ({answer}).")
        if "incorrectly configured region" in text:
            return BadInput(f"the bucket of {self.address} is in another region. Set AWS_REGION.")
        if status:
            return Unavailable(f"the server answered {answer}")
        if "TimedOut" in text:
            return Unavailable("the server did not answer in time")
        if "HTTP error" not in text:
            return Unavailable(_summary(error))
        cause = _found(r'message: "([^"]+)"', text) or _found(r"(InvalidCertificate|InvalidMessage|BadScheme)", text)
        return Unavailable("the connection failed" + (f" ({cause})" if cause else ""))

    def listing(self, folder: str) -> dict[str, Listed]:
        """Every object under the folder, at any depth, by its relative name."""
        start = f"{self._prefix}/{folder}/"
        with self._calling() as store:
            found = store.list(start).collect()
        return {each["path"].removeprefix(start): Listed(each["size"], each["e_tag"] or "") for each in found}

    def put(self, name: str, content: Path | bytes) -> None:
        size = content.stat().st_size if isinstance(content, Path) else len(content)
        part = max(PART_BYTES, math.ceil(size / MAX_PARTS))
        with self._calling(writing=True) as store:
            store.put(f"{self._prefix}/{name}", content, chunk_size=part, max_concurrency=PARTS_AT_ONCE)

    def create(self, name: str, content: bytes) -> bool:
        """Returns False if the object already exists. Of several concurrent calls, exactly one succeeds."""
        with self._calling(writing=True) as store, contextlib.suppress(exceptions.AlreadyExistsError):
            store.put(f"{self._prefix}/{name}", content, mode="create")
            return True
        return False

    def size(self, name: str) -> int | None:
        with self._calling() as store, contextlib.suppress(FileNotFoundError):
            return store.head(f"{self._prefix}/{name}")["size"]
        return None

    def download(self, name: str, size: int, target: Path) -> bool:
        """Returns False if the object does not exist."""
        target.parent.mkdir(parents=True, exist_ok=True)
        step = PART_BYTES * PARTS_AT_ONCE
        with target.open("wb") as file, self._calling() as store, contextlib.suppress(FileNotFoundError):
            for start in range(0, size, step):
                file.write(store.get_range(f"{self._prefix}/{name}", start=start, end=min(size, start + step)))
            return True
        return False

    def delete(self, names: Iterable[str]) -> None:
        """One at a time, since some stores give up on the rest when another machine has just deleted one."""
        for name in names:
            with self._calling(writing=True) as store, contextlib.suppress(FileNotFoundError):
                store.delete(f"{self._prefix}/{name}")


def _s3_variables() -> dict[str, str]:
    """What obstore needs in order to treat the environment as Amazon's own tools do. Raises `BadInput`."""
    has_keys = any(value and name.startswith(_SOURCES_OF_KEYS) for name, value in os.environ.items())
    if not has_keys and os.environ.get("AWS_EC2_METADATA_DISABLED", "").lower() == "true":
        raise BadInput(f"{_NO_KEYS}.")
    # These would make the client panic.
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SESSION_TOKEN", "AWS_REGION", "AWS_DEFAULT_REGION"):
        if not re.fullmatch(r"[!-~]*", os.environ.get(name, "")):
            raise BadInput(f"{name} contains a space, a line break or another invalid character.")
    endpoints = {name: os.environ[name] for name in _ENDPOINTS if name in os.environ}
    for name, endpoint in endpoints.items():
        if not (match := _ENDPOINT.fullmatch(endpoint)) or int(match["port"] or 0) > 65535:
            raise BadInput(
                f'{name} should look like "https://host" or "http://host:9000", and must not contain credentials.'
            )
    is_plain = any(endpoint.startswith("http:") for endpoint in endpoints.values())
    return {"AWS_ALLOW_HTTP": os.environ.get("AWS_ALLOW_HTTP", "true")} if is_plain else {}


def _found(pattern: str, text: str) -> str:
    return match[1] if (match := re.search(pattern, text)) else ""


def _summary(error: Exception) -> str:
    text = re.sub(r"https?://\S+", "the server", str(error).partition("\n")[0])
    for name, value in os.environ.items():
        if _SECRET_NAME.match(name) and value.strip():
            text = text.replace(value.strip(), "[key]")
    return text[:300]
