"""Find a model's files, in a folder or on the Hugging Face hub."""

import contextlib
import contextvars
import errno
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from jbert.errors import ServiceError, UserError, causes, first_line

Finder = Callable[[str], Path | None]  # a file's path, from its name

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?(@\w[\w./-]*)?")
_ONE_OF_SEVERAL_FORMS = ("vocab.json", ".index.json")  # as with weights, another file may hold the same
_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES, errno.ENOTDIR)
_commits: contextvars.ContextVar[dict[str, str] | None] = contextvars.ContextVar("commits", default=None)


def is_hub_name(source: str) -> bool:
    """Return True for `NAME` or `OWNER/NAME`, with or without `@REVISION`."""
    return bool(_HUB_NAME.fullmatch(source))


def in_folder(folder: Path) -> Finder:
    return lambda name: folder / name if (folder / name).is_file() else None


@contextlib.contextmanager
def pinned(recorded: Mapping[str, str] | None = None) -> Iterator[dict[str, str]]:
    """Take all of a model's files from one commit during the block. Yield those commits, by the models' names."""
    outer = _commits.get()
    commits = outer if recorded is None and outer is not None else dict(recorded or {})
    token = _commits.set(commits)
    try:
        yield commits
    finally:
        _commits.reset(token)


def on_hub(model: str) -> Finder:
    """Return a finder that downloads the model's files. Only a 404 means that a file is absent."""
    import huggingface_hub.constants

    repository, _, revision = model.partition("@")
    commits = shared if (shared := _commits.get()) is not None else {}

    def find(name: str) -> Path | None:
        commit = commits.get(model)
        wanted, trusts_cache = commit or revision or None, commit or huggingface_hub.constants.HF_HUB_OFFLINE
        cached = huggingface_hub.try_to_load_from_cache(repository, name, revision=wanted) if trusts_cache else None
        if cached is not None and not isinstance(cached, str):  # the cache knows that this commit has no such file
            return None
        try:
            path = Path(huggingface_hub.hf_hub_download(repository, name, revision=wanted))
        except Exception as error:  # the client and its HTTP library each have errors of their own
            _raise_unless_absent(error, model, name)
            return None
        commits.setdefault(model, path.parent.name)  # the cache keeps a commit's files in a folder of its name
        return path

    return find


def _raise_unless_absent(error: Exception, model: str, name: str) -> None:
    from huggingface_hub import constants, errors

    chain = list(causes(error))
    answers = [cause for cause in chain if isinstance(cause, errors.HfHubHTTPError)]
    answer, repository = answers[0] if answers else None, model.partition("@")[0]
    status = answer.response.status_code if answer else None
    if isinstance(answer, errors.GatedRepoError):
        raise UserError(
            f"{repository} is gated. Accept its terms on its page on the Hugging Face hub, and log in with "
            "`hf auth login` or set HF_TOKEN."
        )
    if isinstance(answer, errors.RevisionNotFoundError):
        raise UserError(f"{model}: the hub has no such revision. Name a branch, a tag or a commit of {repository}.")
    if isinstance(answer, errors.RepositoryNotFoundError | errors.DisabledRepoError) or status in (401, 403):
        raise UserError(
            f"{model} is neither a folder nor on the Hugging Face hub, which answers {status} for its {name}. "
            "Check the name; for a private or gated model, log in with `hf auth login` or set HF_TOKEN."
        )
    if status == 404:
        return
    if isinstance(error, errors.HFValidationError):
        raise UserError(f"{model} is neither a folder nor a name that the Hugging Face hub could have. Check it.")
    if constants.HF_HUB_OFFLINE and isinstance(error, errors.LocalEntryNotFoundError):
        if not name.endswith(".json") or name.endswith(_ONE_OF_SEVERAL_FORMS):
            return
        raise UserError(
            f"HF_HUB_OFFLINE is set, and the cache neither has the {name} of {model} nor knows that there is none. "
            f"Run this once without HF_HUB_OFFLINE, or pass a folder that `hf download {repository} --local-dir "
            "FOLDER` has filled."
        )
    if disk := next((cause for cause in chain if isinstance(cause, OSError) and cause.errno in _DISK_ERRORS), None):
        raise UserError(
            f"The {name} of {model} could not be saved in {constants.HF_HUB_CACHE} ({disk.strerror}). "
            "Make room there, or set HF_HOME to another folder."
        )
    if status is not None and status < 500 and status not in (408, 429):
        raise UserError(f"The hub refused the {name} of {model}: {first_line(answer or error)}")
    raise ServiceError(f"{model} is not a folder, and for its {name} the Hugging Face hub", answer or chain[-1])
