"""Keep credentials out of what a run records about itself.

Names are judged by their words, because in machine learning "token" and "key" mostly mean
something else. Where the two senses cannot be told apart, the value is hidden.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Sequence

from evbus._core.text import encodable, words

REDACTED = "[redacted]"
_PLACES = ("_DIR", "_FILE", "_NAME", "_PATH")  # such variables only say where a secret is
_SHORTEST_SECRET = 16  # a shorter one, such as `postgres`, may well be a setting too

# These patterns match a name's words in lower case, joined by single spaces.
_CREDENTIAL = re.compile(
    r"(password|passwd|passphrase|secret|credential|authori[sz]ation)s?\b"
    r"|\b(api|access|account|auth|encryption|licen[cs]e|private|secret|signing|ssh) ?keys?\b"
    r"|\b(anthropic|app|aws|azure|client|comet|gemini|hf|openai|subscription|wandb) ?keys?$"
    r"|\b(access|api|auth|bearer|github|hf|hub|refresh) ?tokens?\b"
    r"|apikey|\b(auth|bearer|cookies?|creds|jwt|pwd|webhook( url)?)$"
    r"|\b(admin|db|ftp|proxy|smtp|user) pass$"
)
_VOCABULARY_TOKEN = re.compile(
    r"\b(audio|begin|blank|bos|class|cls|delimiter|end|eod|eos|eot|first|image|img|initializer|last"
    r"|mask|next|oov|pad|padding|per|placeholder|prefix|sep|separator|sil|sos|special|start"
    r"|stop|suffix|unk|unknown|video) token$"
)
_MEASURE = re.compile(r"\b(bits|dim|len|length|size|weight)$")  # as in `secret_size`
_SPECIAL_TOKEN = re.compile(r"<[^<>]{0,40}>|\[[^\[\]]{0,40}\]")  # <|im_end|>, [CLS]

# Each pattern can start only at the edge of a word, which keeps the search linear.
_URL_PASSWORD = re.compile(
    r"(://(?!\[[\da-f]*:)[^\s:/]*:)(?!\d+/)"  # neither an IPv6 address nor a port
    r"(?:[^\s?#'\"]{1,512}|(?!\d+[#?]|\$?\{\w*\}[/?])[^\s@'\"]{1,512})(?=@)"
)
_ISSUED_TOKEN = re.compile(
    r"(?<![\w-])(hf_[A-Za-z0-9]{30,}|gh[opsu]_\w{30,}|github_pat_\w{30,}|(sk|glpat)-[\w-]{20,})"
    r"|(?<=\bBearer )[\w.~+/=-]{8,}"
    r"|(?<=hooks\.slack\.com/)[\w/-]+|(?<=\.com/api/webhooks/)[\w/-]+"  # Slack's and Discord's
)
_NAME_IN_TEXT = re.compile(
    r"(?<![\w.-])(?:(?P<assigned>[\w.-]+)=|(?P<quoted>[\w.-]+)[\"']: ?|(?P<flag>--[\w.-]+) +(?!-))"
)
_LINE = re.compile(  # of YAML or TOML, with one word that is no number or constant
    r"^( *([\w.-]+)(?:: +| += +)[\"']?)(?!(?i:true|false|null|none|[\d.]+)$)([^\s\"']+)(?=[\"']?$)",
    re.MULTILINE,
)
_VALUE_IN_TEXT = re.compile(r"(?<=\")[^\"]*|(?<=')[^']*|[^\s,&;)}]+")
_SETTING = re.compile(r"True|False|None|[\d.]+")
_PAIR_NAME = re.compile(r"\w[\w-]*")
_OPTION = re.compile(r"[-+]*[\w.-]+")


def is_credential(name: str, value: object) -> bool:
    """Whether `value`, held under `name`, has to be hidden."""
    if value is None or isinstance(value, bool) or (isinstance(value, str) and not value):
        return False  # `use_auth_token=True` gives nothing away, and is worth knowing
    spaced = " ".join(words(name))
    if _CREDENTIAL.search(spaced):
        return not (isinstance(value, int | float) and _MEASURE.search(spaced))
    if not spaced.endswith("token") or _VOCABULARY_TOKEN.search(spaced):
        return False
    if isinstance(value, str):
        return not _SPECIAL_TOKEN.fullmatch(value)
    return not isinstance(value, int | float)  # a number is an index into the vocabulary


def secrets_in_environment() -> set[str]:
    """A config may have one under any name, as through OmegaConf's `${oc.env:...}`."""
    return {
        value
        for name, value in os.environ.items()
        if len(value) >= _SHORTEST_SECRET
        and is_credential(name, value)
        and not (name.endswith(_PLACES) or os.path.exists(value))
    }


def redact_text(text: str, secrets: Iterable[str] = ()) -> str:
    """Hide `secrets`, URL passwords, `api_key=X` and its like, and tokens with a known prefix."""
    for secret in secrets:
        text = text.replace(secret, REDACTED)
    text = _URL_PASSWORD.sub(rf"\1{REDACTED}", text)
    text = _ISSUED_TOKEN.sub(REDACTED, text)
    pieces, copied = [], 0
    for name in _NAME_IN_TEXT.finditer(text):
        if name.start() < copied:
            continue
        key = name["assigned"] or name["quoted"] or name["flag"]
        if not is_credential(key, "any text"):  # first, to scan only the values that matter
            continue
        start = name.end() + text.startswith(("'", '"'), name.end())
        value = _VALUE_IN_TEXT.match(text, start)
        if value and is_credential(key, value[0]):
            pieces += [text[copied:start], REDACTED]
            copied = value.end()
    return _LINE.sub(_redact_line, "".join(pieces) + text[copied:])


def _redact_line(line: re.Match[str]) -> str:
    start, key, value = line.groups()
    return start + (REDACTED if is_credential(key, value) else value)


def redact_argv(argv: Sequence[str]) -> list[str]:
    """A command line without the X of `--api-key X`, `--token=X` or `wandb.api_key=X`."""
    redacted, secrets = [], secrets_in_environment()
    for previous, argument in zip(["", *argv], argv, strict=False):
        name, _, value = argument.partition("=")
        if is_option_value(previous, argument):
            redacted.append(REDACTED)
        elif _OPTION.fullmatch(name) and is_credential(name, value):
            redacted.append(f"{name}={REDACTED}")
        else:
            redacted.append(redact_text(encodable(argument), secrets))
    return redacted


def is_option_value(previous: str, argument: str) -> bool:
    """Whether `argument` follows a credential's option, such as `--api-key` or `WANDB.API_KEY`."""
    is_yacs = "." in previous and previous.isupper() and not _SETTING.fullmatch(argument)
    is_named = previous.startswith("-") or is_yacs
    is_option = is_named and _OPTION.fullmatch(previous) is not None
    return is_option and not argument.startswith("--") and is_credential(previous, argument)


def is_pair_value(name: str, value: str) -> bool:
    """Whether `value` is the secret half of a pair, such as `("X-Api-Key", value)`."""
    if _PAIR_NAME.fullmatch(name):
        return is_credential(name, value)
    return is_option_value(name, value)
