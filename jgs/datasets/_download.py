"""Fetches Planetoid files from their authors' repository, with checksums and a cache."""

from collections.abc import Sequence
from pathlib import Path

from jgs.datasets._common import import_extra

BASE_URL = "https://raw.githubusercontent.com/kimiyoung/planetoid/af6abf468a/data/"
# How long a silent server is waited for, so that a machine without a network fails soon.
_TIMEOUT_SECONDS = 20

# Of Pubmed only the graph is fetched: no checksum of its features (ind.pubmed.allx) is on record.
SHA256 = {
    "ind.citeseer.allx": "2ac30345d95c9ec933a817ee0bdd6a5f077f8c184a20e696910192d534414668",
    "ind.citeseer.ally": "f704b2d986dde6c2669934de1f3ae5696a6cf9455c0f6b2646a2d135ea0a1c95",
    "ind.citeseer.graph": "d79a4ef9d3e7169aee8946145f6b7306e35bc79bffad26346cfb94e10e9912a7",
    "ind.citeseer.test.index": "2af990671580b6b2df5d158d1038f8292e30c9cd821b5453f399659b25b723d4",
    "ind.citeseer.tx": "539a8906a2da97628d212f2fdd668c109a8b3f0d36574b59e5d3fd5b5303da21",
    "ind.citeseer.ty": "55e5bd1ba1e733a04598753ad1a8d57957f4b8f89e74519f41f4f4938767e4ce",
    "ind.citeseer.y": "8ba87e515d8e3ee3cf52f6d2c5b86aa73f11ecad825a808455209ec26cd54924",
    "ind.cora.allx": "9419ba2f26f5c35243db64aba110e0f35a04851609e0dc5433450676ca6b8543",
    "ind.cora.ally": "2b998f5cc7fedc86e7f97ca2498f47a1ffc1462c29e2d578b23bf3f62b6e7d71",
    "ind.cora.graph": "58f13302f39dde8852dad6fe6d15b89b077b6d7f837626bce671ef80344b383d",
    "ind.cora.test.index": "297ce89af2b51a6a194181c7dbe1796c6a1cf9cd9349a88383b1b1e227867875",
    "ind.cora.tx": "b9afbaa4a400df991f6f02ef677e1e44da55ffc04801fd02f9e673987829226a",
    "ind.cora.ty": "41f5ac76596a1699cc33f53084a2419e92961c42bb75f36fc38e616d348532ad",
    "ind.cora.y": "94465c14eb53e04ca262198dcbb2521ee8af60fb3f3d546cd6ca24a511b0e7d1",
    "ind.pubmed.graph": "5b89f0036ca22909471f1e6558eb42fa06e0c730a577bde5b058b40638f81dc9",
}


def download(files: Sequence[str]) -> Path:
    """Returns the cache folder, after fetching those of `files` that it lacks or holds damaged."""
    remedy = (
        f"Put {', '.join(files)} from {BASE_URL} in a folder named planetoid, "
        "and set JGS_DATA to the folder that holds it."
    )
    pooch = import_extra("pooch", "Downloading a dataset", f" Or do without: {remedy}")
    folder = Path(pooch.os_cache("jgs")) / "planetoid"
    cache = pooch.create(path=folder, base_url=BASE_URL, registry=SHA256)
    for file in files:
        try:
            cache.fetch(file, downloader=pooch.HTTPDownloader(timeout=_TIMEOUT_SECONDS))
        except (OSError, ValueError) as error:  # pooch raises ValueError for a wrong checksum
            raise OSError(f"Could not download {file} to {folder}. {remedy} The cause: {error}") from error
    return folder
