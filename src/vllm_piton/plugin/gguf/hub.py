"""Finds and downloads a GGUF model on the Hugging Face Hub, or only the headers of its parts."""

import posixpath
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import huggingface_hub as hub
from huggingface_hub import errors
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, httpx

from vllm_piton.errors import StartupError
from vllm_piton.plugin.gguf.names import HubName, choose_file
from vllm_piton.quant.gguf.families import family_of
from vllm_piton.quant.gguf.header import has_whole_header
from vllm_piton.quant.gguf.model import GgufModel, part_names

_CHUNK_BYTES = 4 << 20


@dataclass(frozen=True)
class HubModel:
    """A GGUF model on the Hub, with the values of `--revision`, `--download-dir`, `--hf-token`."""

    name: HubName
    revision: str | None = None
    download_dir: str | None = None
    token: bool | str | None = None

    def download(self) -> Path:
        """Download all parts that the Hub's cache lacks, and return the first."""
        with self._explaining():
            parts = self._parts()
            if not all(map(self._cached, parts)):
                # A family that Piton does not read is refused before gigabytes have arrived.
                with TemporaryDirectory() as folder:
                    family_of(GgufModel(self._copy_headers(parts, Path(folder))))
            download = partial(
                hub.hf_hub_download,
                self.name.repository,
                revision=self.revision,
                cache_dir=self.download_dir,
                token=self.token,
            )
            files = [str(download(x)) for x in parts]
        return Path(files[0])

    def headers_only(self, folder: Path) -> Path:
        """Return the first part, if all are downloaded, or else a copy in `folder` with no data."""
        with self._explaining():
            first, *rest = map(self._cached, parts := self._parts())
            return first if first and all(rest) else self._copy_headers(parts, folder)

    def _parts(self) -> list[str]:
        repository, file, tag = self.name
        folder, name = posixpath.split(file or choose_file(self._files(), tag, repository))
        return [posixpath.join(folder, x) for x in part_names(name)]

    def _files(self) -> list[str]:
        repository = self.name.repository
        try:
            return hub.list_repo_files(repository, revision=self.revision, token=self.token)
        except (errors.OfflineModeIsEnabled, httpx.TransportError):
            with suppress(errors.LocalEntryNotFoundError):
                snapshot = hub.snapshot_download(
                    repository,
                    revision=self.revision,
                    cache_dir=self.download_dir,
                    local_files_only=True,
                    ignore_patterns="*",
                )
                return [x.relative_to(snapshot).as_posix() for x in Path(snapshot).rglob("*.gguf")]
            raise

    def _cached(self, file: str) -> Path | None:
        found = hub.try_to_load_from_cache(
            self.name.repository, file, self.download_dir, self.revision
        )
        return Path(found) if isinstance(found, str) else None

    def _copy_headers(self, parts: list[str], folder: Path) -> Path:
        """Write each part's header to a sparse file of the part's size, and return the first."""
        copies = [folder / posixpath.basename(part) for part in parts]
        for part, copy in zip(parts, copies, strict=True):
            url = hub.hf_hub_url(self.name.repository, part, revision=self.revision)
            headers = build_hf_headers(token=self.token) | {"Accept-Encoding": "identity"}
            size = hub.get_hf_file_metadata(url, token=self.token).size
            request = hub.get_session().stream("GET", url, headers=headers, follow_redirects=True)
            with request as response, copy.open("wb", buffering=0) as file:
                hf_raise_for_status(response)
                for chunk in response.iter_bytes(_CHUNK_BYTES):
                    file.write(chunk)
                    if has_whole_header(copy):
                        file.truncate(size)
                        break
        return copies[0]

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        repository, file, tag = self.name
        try:
            yield
            return
        except errors.RepositoryNotFoundError:
            cause = "the Hugging Face Hub does not have that repository, or needs HF_TOKEN for it"
        except errors.RemoteEntryNotFoundError as error:
            cause = f"the repository lacks {posixpath.basename(error.response.url.path)}"
        except (OSError, httpx.HTTPError, errors.HFValidationError) as error:
            cause = f"it cannot be downloaded ({' '.join(str(error).split())[:300]})"
        name = f"{repository}/{file}" if file else f"{repository}:{tag}"
        raise StartupError(f"There is no GGUF file at {name!r}: it is no local path, and {cause}.")
