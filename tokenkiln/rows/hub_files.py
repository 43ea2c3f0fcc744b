"""A Hub data set's files. `datasets` finds them; its readers are not used, because they retype values."""

from collections.abc import Callable
from functools import partial
from typing import IO

from tokenkiln.config.plans import RowsPlan
from tokenkiln.errors import KilnError, nearest

Opener = Callable[[], IO[bytes]]
_BLOCK_BYTES = 4 * 2**20


def hub_files(plan: RowsPlan) -> tuple[dict[str, Opener], str | None]:
    """Each file of the split by name, and the key under which the data set's card says that JSON rows lie."""
    import datasets
    from huggingface_hub import HfFileSystem, hf_hub_download

    datasets.config.USE_PARQUET_EXPORT = False  # it would ask another host for column types, which are not used
    origin, reading = plan.origin, plan.reading
    try:
        config = datasets.load_dataset_builder(origin.repo, reading.name, revision=origin.commit).config
    except (ValueError, RuntimeError, datasets.exceptions.DataFilesNotFoundError) as error:
        raise KilnError(f"{origin.key}: {origin.repo}: {error}") from None
    splits = {str(name): urls for name, urls in config.data_files.items()}
    split = reading.split or (next(iter(splits)) if len(splits) == 1 else "train")
    if split not in splits:
        raise KilnError(f'{origin.key}.split: {origin.repo} has no split "{split}". {nearest(split, splits)}')

    def open_file(url: str, name: str) -> IO[bytes]:
        if reading.limit:  # fetch only the blocks that are read
            return HfFileSystem().open(url, "rb", block_size=_BLOCK_BYTES)
        return open(hf_hub_download(origin.repo, name, repo_type="dataset", revision=origin.commit), "rb")

    names = {url: url.partition(f"@{origin.commit}/")[2] for url in splits[split]}
    return {name: partial(open_file, url, name) for url, name in names.items()}, getattr(config, "field", None)
