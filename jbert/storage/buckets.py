"""Cloud Storage: paths on gs://, and copies to and from them."""

import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path, PurePath
from typing import Any, cast

from jbert.errors import UserError, first_line

_TRANSFERS = 8  # at a time


def is_remote(path: PurePath | str) -> bool:
    return "://" in str(path)


def file_system(url: PurePath | str) -> Any:
    if not str(url).startswith("gs://"):
        raise UserError(f"{url} is neither a local path nor on gs://. Download it, or mount its storage.")
    import fsspec

    os.environ.setdefault("GCSFS_NO_TELEMETRY", "1")  # or gcsfs probes the cloud's metadata server to report usage
    # Orbax makes a client of its own, which must also see what other hosts have written.
    settings = fsspec.config.conf.setdefault("gs", {})
    settings.setdefault("use_listings_cache", False)
    if emulator := os.environ.get("STORAGE_EMULATOR_HOST"):
        settings.setdefault("token", "anon")
        _keep_other_clients_on(emulator)
    try:
        return fsspec.filesystem("gs")
    except ImportError:
        raise UserError(f"{url} needs the `gcs` extra. Run `uv sync --extra gcs` in the checkout.") from None


def _keep_other_clients_on(emulator: str) -> None:
    """Only gcsfs's plain client heeds STORAGE_EMULATOR_HOST, and the rest would go to the real service."""
    os.environ.setdefault("TENSORSTORE_GCS_HTTP_URL", emulator)
    os.environ.setdefault("TENSORSTORE_GCS_BACKEND", "gcs")
    os.environ.setdefault("GOOGLE_AUTH_TOKEN_FOR_TESTING", "emulator")
    os.environ.setdefault("GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT", "false")
    os.environ.setdefault("NO_GCE_CHECK", "true")


def unreachable(url: str, error: Exception) -> UserError:
    return UserError(
        f"Cannot list {url}: {first_line(error)}. "
        "Check the name, and sign in with `gcloud auth application-default login`."
    )


def bucket_path(url: str) -> Path:
    """A path with the everyday methods of `Path`, in a bucket that is known to answer."""
    from etils import epath

    storage, bucket = file_system(url), url.removeprefix("gs://").partition("/")[0]
    try:
        storage.call("GET", "b/{}/o", bucket, maxResults=1, json_out=True)
    except Exception as error:  # gcsfs, aiohttp and google-auth each have errors of their own
        raise unreachable(f"gs://{bucket}", error) from None
    return cast(Path, epath.Path(url))


def objects_in(folder: Path) -> dict[str, dict[str, Any]]:
    """What the storage knows of every object under a folder, by relative name."""
    prefix = f"{str(folder).removeprefix('gs://')}/"
    found = file_system(folder).find(prefix, detail=True)
    return {
        name.removeprefix(prefix): details
        for name, details in found.items()
        if name.startswith(prefix) and not name.endswith("/")
    }


def upload(folder: Path, target: Path, names: Iterable[str]) -> None:
    storage = file_system(target)
    with ThreadPoolExecutor(_TRANSFERS) as pool:
        list(pool.map(lambda name: storage.put_file(str(folder / name), str(target / name)), names))


def download(folder: Path, target: Path, names: Iterable[str]) -> None:
    storage = file_system(folder)

    def fetch(name: str) -> None:
        if ".." in PurePath(name).parts or name.startswith("/"):
            raise UserError(f"{folder} holds an object called {name}, which cannot be a file here. Remove it.")
        partial = (target / name).with_name(f".{PurePath(name).name}.{os.getpid()}")
        partial.parent.mkdir(parents=True, exist_ok=True)
        storage.get_file(str(folder / name), str(partial))
        partial.replace(target / name)

    with ThreadPoolExecutor(_TRANSFERS) as pool:
        list(pool.map(fetch, names))


def remove(folder: Path, names: Iterable[str]) -> None:
    storage = file_system(folder)
    with ThreadPoolExecutor(_TRANSFERS) as pool:
        list(pool.map(lambda name: storage.rm_file(str(folder / name)), names))
