"""Copy whatever a script passes as `config` into plain JSON values."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from evbus._core.text import counted, encodable
from evbus._values.config_objects import item, simplify
from evbus._values.redaction import (
    REDACTED,
    is_credential,
    is_option_value,
    is_pair_value,
    redact_text,
    secrets_in_environment,
)

_MAX_VALUES = 50_000  # in all; a hundred characters of text count as one more
_MAX_ITEMS = 1_000  # in one container
_MAX_DEPTH = 20
_MAX_CHARACTERS = 10_000  # in one string
_FEW_CHARACTERS = 100  # the same, once the allowance is spent


def snapshot(config: object) -> dict[str, Any]:
    """A deep copy of `config` that is strict JSON, bounded in size and free of credentials.

    It never raises and never waits for a device. What cannot be copied is described in a string.
    A `config` that has no named fields is kept under `"value"`.
    """
    if config is None:
        return {}
    copy = _Copier().copy(config, name="", allowance=_MAX_VALUES)
    return copy if isinstance(copy, dict) else {"value": copy}


class _Copier:
    """Walks one config, minding cycles, depth and size."""

    def __init__(self) -> None:
        self._ancestors: list[object] = []
        self._spent = 0
        self._secrets = secrets_in_environment()

    def copy(self, value: object, name: str, allowance: int) -> Any:
        self._spent += 1
        if any(value is ancestor for ancestor in self._ancestors):
            return f"<cycle: {type(value).__name__}>"
        try:
            plain = simplify(value, nested=bool(self._ancestors))
            if isinstance(plain, str):
                length = _MAX_CHARACTERS if allowance > 0 else _FEW_CHARACTERS
                text = REDACTED if plain in self._secrets else _text(plain, length, self._secrets)
                self._spent += len(text) // 100
                return text
            if plain is None or isinstance(plain, int | float):
                return plain
            if len(self._ancestors) < _MAX_DEPTH and allowance > 0:
                return self._container(value, plain, name, self._spent + allowance)
        except Exception:
            pass  # any hook of a foreign object may raise, and its type is still worth recording
        return f"<{type(value).__name__}>"

    def _container(self, source: object, plain: Any, name: str, limit: int) -> Any:
        self._ancestors.append(source)
        try:
            if isinstance(plain, Mapping):
                return self._mapping(plain, name, limit)
            return self._sequence(plain, name, limit)
        finally:
            self._ancestors.pop()

    def _mapping(self, mapping: Mapping[Any, Any], parent: str, limit: int) -> dict[str, Any]:
        copied: dict[str, Any] = {}
        for key in list(itertools.islice(mapping, _MAX_ITEMS)):
            name, value = self._key(key), item(mapping, key)
            # A bare `key` takes its meaning from its section, as in `wandb.key`.
            hidden = is_credential(f"{parent}.{name}" if name == "key" else name, value)
            if name in copied:  # 1 and "1"
                name = f"{name} ({len(copied)})"
            copied[name] = REDACTED if hidden else self.copy(value, name, self._share(limit))
        if len(mapping) > len(copied):
            copied["..."] = f"{len(mapping) - len(copied):,} more"
        return copied

    def _sequence(self, sequence: Sequence[Any], name: str, limit: int) -> list[Any]:
        copied: list[Any] = []
        previous: object = None
        # A pair in a list, as in HTTP headers, is a name and its value.
        is_pair = len(sequence) == 2 and not name and len(self._ancestors) > 1
        names_secret = is_pair_value if is_pair else is_option_value
        for index in range(min(len(sequence), _MAX_ITEMS)):
            if self._spent > limit:
                break
            value = item(sequence, index)
            if type(previous) is str and type(value) is str and names_secret(previous, value):
                copied.append(REDACTED)
            else:
                copied.append(self.copy(value, "", self._share(limit)))
            previous = value
        if len(sequence) > len(copied):
            copied.append(f"... {len(sequence) - len(copied):,} more")
        return copied

    def _key(self, key: object) -> str:
        name = self.copy(key, "", _MAX_ITEMS)
        return name if isinstance(name, str) else str(name)

    def _share(self, limit: int) -> int:
        """No value gets all that is left, so a huge one does not crowd out those after it."""
        return (limit - self._spent) * 3 // 4


def _text(text: str, length: int, secrets: set[str]) -> str:
    # Redaction sees more than is kept, so that the cut cannot disguise a credential.
    kept = redact_text(encodable(text[: length + 1_000]), secrets)
    if len(text) > length:
        return f"{kept[:length]}... ({counted(len(text), 'character')})"
    return kept
