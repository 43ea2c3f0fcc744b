"""`ModelRef`: a pinned model, and the keys under which its results are stored."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatch

from tokenkiln.core.files import digest
from tokenkiln.core.pins import Pinned
from tokenkiln.models.config import LoadingConfig, ServingConfig

_DECIDING_FILES = ("config.json", "adapter_config.json", "*quant*config.json", "*.safetensors", "*.index.json")


@dataclass(frozen=True)
class ModelRef:
    """A model's pinned files, and how it is loaded or served. Plans name every model this way."""

    origin: Pinned
    loading: LoadingConfig
    serving: ServingConfig | None = None  # None: transformers computes it
    edition: int | None = None
    folder: str | None = None  # a hash of its path or its address, if nothing else tells it from other served models
    base: Pinned | None = None  # the model that it changes, if it is an adapter
    output: list[str] | None = None  # the artifact that holds it, if a stage made it: ["students", "tuned"]

    @property
    def files(self) -> dict[str, str]:
        """Return the hashes of the model's local files, less its subfolders, which hold only chat templates."""
        return {name: sha256 for name, sha256 in self.origin.files.items() if "/" not in name}

    @property
    def extra_key_parts(self) -> list[object]:
        """Return the server, base model and edition, where set. They join the weights' hashes in every key.

        `url` and `key_env` are not among them: they say where a model is reached, and not which one it is.
        """
        # A server gives no log-sum-exp, and nothing proves that it holds the pinned weights.
        served: list[object] = [self.serving.engine, self.serving.served_as, self.folder] if self.serving else []
        if self.serving and self.serving.extra_body:
            served.append({"extra_body": self.serving.extra_body})
        if self.base:
            served.append([self.base.commit, self._deciding(self.base).files])
        return [*served, self.edition] if self.edition else served

    @property
    def key_parts(self) -> list[object]:
        """Return all that decides the model's numbers. Stored keys are hashes of this list, so it must not change."""
        return [self.origin.commit, self.files, self.loading.dtype, self.extra_key_parts]

    @property
    def identity(self) -> list[object]:
        """Return a value that is equal for all entries that can share one loaded model. It is never stored."""
        return [self.origin.repo, self.loading, self.output, *self.deciding().key_parts]

    def runs_elsewhere(self, servers: Sequence[str]) -> bool:
        """Say whether it is on a server that the run does not start itself. `servers` is `runtime.servers`."""
        return bool(self.serving and (self.serving.engine == "openai" or self.serving.url or servers))

    def probe_key(self) -> str:
        """Return the key that a server's probes are stored under."""
        return digest(self.key_parts)[:16]

    def writer_key(self, version: int) -> str:
        """Return the key that all of the model's generated samples share."""
        return digest([version, *self.deciding().key_parts])

    def shard_salt(self, version: int, settings: list[object]) -> bytes:
        """Return the bytes that the names of all shards made with these settings are hashed with."""
        return digest([version, *self.key_parts[:-1], *settings, *self.extra_key_parts]).encode()

    def base_key(self) -> str:
        """Return the key of the weights that an adapter changes, if it is trained from this model."""
        model = self.deciding()
        base = model.base or model.origin
        return digest([base.commit, base.files])[:16]

    def deciding(self) -> "ModelRef":
        """Return a copy with only the files that decide the model's distribution for given ids."""
        return replace(self, origin=self._deciding(self.origin), base=self.base and self._deciding(self.base))

    def _deciding(self, origin: Pinned) -> Pinned:
        patterns = (*_DECIDING_FILES, "*.py", "*.json") if self.loading.trust_remote_code else _DECIDING_FILES
        names = [name for name in origin.files if "/" not in name and any(fnmatch(name, each) for each in patterns)]
        return replace(origin, files={name: origin.files[name] for name in names})
