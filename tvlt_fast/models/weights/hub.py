"""Weights on the Hugging Face hub: how they are named, fetching just the files that are needed, and uploading."""

import dataclasses
import logging
import re
import urllib.parse
from pathlib import Path

from ...errors import WeightsError
from . import formats

AUTHORS_REPOSITORY = "TVLT/models"
AUTHORS_FILES = ("TVLT.ckpt", "TVLT-MOSEI-SA.ckpt", "TVLT-MOSEI-EA.ckpt", "TVLT-MOSEI-EA-text.ckpt")

_REPOSITORY = r"(?P<repository>\w[\w.-]*/\w[\w.-]*)"
_NAME = re.compile(rf"(?P<scheme>hf://)?{_REPOSITORY}(?:@(?P<revision>refs/pr/\d+|[^/]+))?(?:/(?P<file>.+))?")
_LINK = re.compile(
    rf"https://(?:huggingface\.co|hf\.co)/{_REPOSITORY}"
    r"(?:/(?:resolve|blob|tree)/(?P<revision>[^/?]+)(?:/(?P<file>[^?]+))?)?/?(?:\?.*)?"
)

logger = logging.getLogger("tvlt_fast")


@dataclasses.dataclass(frozen=True)
class Address:
    repository: str
    revision: str | None = None
    file: str | None = None  # or a subfolder

    def fetch(self, file: str) -> Path:
        import huggingface_hub  # slow to import, and rarely needed

        try:
            return Path(huggingface_hub.hf_hub_download(self.repository, file, revision=self.revision))
        except Exception as error:  # its HTTP library, and so its errors, differ between major versions
            name = f"{self.repository}/{file}" + (f" at {self.revision}" if self.revision else "")
            raise WeightsError(f"{name} is not a local path, and Hugging Face did not supply it: {error}") from error


def address_of(name: str, revision: str | None = None) -> Address:
    """For a name that is no local path. A mistyped path must not be sent to the hub, which might even have it."""
    if name in AUTHORS_FILES:
        logger.info("%s is not a local file, so it is the authors', from %s", name, AUTHORS_REPOSITORY)
        name = f"{AUTHORS_REPOSITORY}/{name}"
    found = _LINK.fullmatch(name) or _NAME.fullmatch(name)
    if not found:
        raise WeightsError(f"{name} does not exist")
    repository = found["repository"]
    if "://" not in name and repository != AUTHORS_REPOSITORY:
        if Path(repository).parent.is_dir() or repository.endswith(formats.SUFFIXES):
            raise WeightsError(f"{name} does not exist")
        if found["file"] and not found["revision"]:
            raise WeightsError(f"{name} does not exist; if it is on Hugging Face, write hf://{name}")
    if repository == AUTHORS_REPOSITORY and not found["file"]:
        raise WeightsError(f"{name} holds several models; name one of {', '.join(AUTHORS_FILES)}")
    named = found["revision"] and urllib.parse.unquote(found["revision"])
    if named and revision and named != revision:
        raise WeightsError(f"{name} names revision {named}, and the argument {revision}")
    return Address(repository, named or revision, found["file"] and urllib.parse.unquote(found["file"]))


def check_repository_name(name: str) -> None:
    if not re.fullmatch(_REPOSITORY, name):
        raise WeightsError(f"a repository on Hugging Face is named OWNER/NAME, not {name!r}")


def upload(folder: Path, repository: str, private: bool, token: str | None) -> str:
    """Upload a folder's files as one commit, and return its URL."""
    import huggingface_hub

    api = huggingface_hub.HfApi(token=token)
    try:
        api.create_repo(repository, private=private, exist_ok=True)
        return api.upload_folder(repo_id=repository, folder_path=folder, commit_message="Upload the model").commit_url
    except Exception as error:  # as in `Address.fetch`
        advice = "It takes a token that may write there; `hf auth login` stores one"
        raise WeightsError(f"cannot upload to {repository} on Hugging Face: {error}. {advice}") from error
