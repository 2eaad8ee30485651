import argparse
import collections
import dataclasses
import datetime
import enum
import functools
import json
import subprocess
import sys
import types
from pathlib import PurePosixPath
from unittest import mock

import attrs
import ml_collections
import numpy as np
import orjson
import pandas as pd
import pydantic
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from omegaconf import OmegaConf

import evbus
from evbus._values.config import snapshot
from evbus._values.redaction import REDACTED, redact_argv

SETTINGS = {"lr": 0.1, "layers": [2, 3]}


def recorded(config):
    """The snapshot, checked to survive strict JSON unchanged."""
    copy = snapshot(config)
    assert orjson.loads(orjson.dumps(copy)) == copy
    return copy


@dataclasses.dataclass
class Data:
    lr: float = 0.1
    layers: tuple = (2, 3)


@attrs.define
class Attrs:
    lr: float = 0.1
    layers: tuple = (2, 3)


class Model(pydantic.BaseModel, extra="allow"):
    lr: float = 0.1


class Base:
    lr = 0.1


class Namespaced(Base):
    layers = (2, 3)


class Plain(Base):
    def __init__(self):
        self.layers = [2, 3]
        self._cache = "private"

    @property
    def costly(self):
        pytest.fail("a property was evaluated")


class Slotted:
    __slots__ = ("layers", "lr", "unset")

    def __init__(self):
        self.lr, self.layers = 0.1, [2, 3]


class Exported:
    internal = 1

    def to_dict(self):
        return SETTINGS


class Mode(enum.IntEnum):
    FAST = 1


class Schedule(enum.Enum):
    COSINE = "cosine"


class Hostile:
    def __repr__(self):
        raise RuntimeError("no repr")

    def __getattr__(self, name):
        raise RuntimeError("no attributes")


def settings_module():
    module = types.ModuleType("settings")
    vars(module).update(SETTINGS, json=json)
    return module


@pytest.mark.parametrize(
    "config",
    [
        SETTINGS,
        types.MappingProxyType(SETTINGS),
        argparse.Namespace(**SETTINGS),
        types.SimpleNamespace(**SETTINGS),
        collections.namedtuple("Settings", SETTINGS)(**SETTINGS),
        Data(),
        Data,
        Attrs(),
        Model(layers=[2, 3]),
        OmegaConf.create(SETTINGS),
        OmegaConf.structured(Data),
        ml_collections.ConfigDict(SETTINGS),
        ml_collections.FrozenConfigDict(SETTINGS),
        Exported(),
        Namespaced,
        Plain(),
        Slotted(),
        settings_module(),
    ],
    ids=lambda config: type(config).__name__,
)
def test_every_style_of_config_gives_the_same_record(config):
    assert recorded(config) == SETTINGS


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (None, None),
        (True, True),
        (float("nan"), "NaN"),
        (float("inf"), "Infinity"),
        (float("-inf"), "-Infinity"),
        (2**63 - 1, 2**63 - 1),
        (2**70, str(2**70)),
        (1 + 2j, "(1+2j)"),
        ("caf\udce9", "caf\\udce9"),
        (b"ok\xff", "ok\\xff"),
        (bytes(5_000), "<5,000 bytes>"),
        (PurePosixPath("data/train"), "data/train"),
        (datetime.date(2020, 1, 2), "2020-01-02"),
        (Mode.FAST, "FAST"),
        (Schedule.COSINE, "cosine"),
        ({"b", "a", 3}, [3, "a", "b"]),
        (range(10**12), "range(0, 1000000000000)"),
        (np.float32(0.5), 0.5),
        (np.float64("nan"), "NaN"),
        (np.longdouble(2), 2.0),
        (np.int64(3), 3),
        (np.bool_(True), True),
        (np.datetime64("2020-01-02"), "2020-01-02"),
        (np.array([[1.0, np.inf]]), [[1.0, "Infinity"]]),
        (np.zeros((100, 3)), "<array float64 [100, 3]>"),
        (np.dtype("float16"), "float16"),
        (np.float32, "numpy.float32"),
        (pd.DataFrame({"a": [1, 2]}), "<DataFrame (2, 1)>"),
        (torch.tensor(0.5, requires_grad=True), 0.5),
        (torch.tensor([1, 2], dtype=torch.bfloat16), [1.0, 2.0]),
        (torch.zeros(100, 3), "<tensor torch.float32 [100, 3] on cpu>"),
        (torch.zeros(2, device="meta"), "<tensor torch.float32 [2] on meta>"),
        (torch.Size([2, 3]), [2, 3]),
        (torch.bfloat16, "torch.bfloat16"),
        (torch.device("cuda:1"), "cuda:1"),
        (torch.nn.Linear(3, 2), "<Linear with 8 parameters>"),
        (torch.nn.LeakyReLU(0.2), "LeakyReLU(negative_slope=0.2)"),
        (torch.nn.Linear, "torch.nn.modules.linear.Linear"),
        (json.dumps, "json.dumps"),
        (functools.partial(round, ndigits=2), {"_type": "round", "ndigits": 2}),
        (Data(), SETTINGS),
        (Namespaced, SETTINGS),
        (Plain(), {"_type": "Plain", **SETTINGS}),
        (object(), "<object>"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_value_is_recorded_as_people_would_write_it(value, expected):
    copy = recorded({"x": value})["x"]
    assert copy == expected
    assert type(copy) is type(expected)


def test_a_config_without_names_is_kept_under_value():
    assert recorded(None) == {}
    assert recorded("base.yaml") == {"value": "base.yaml"}
    assert recorded([1, 2]) == {"value": [1, 2]}


def test_later_changes_do_not_show():
    config = {"model": {"layers": [2]}}
    copy = recorded(config)
    config["model"]["layers"].append(3)
    assert copy == {"model": {"layers": [2]}}


def test_keys_become_text_and_none_is_lost():
    config = {1: "a", "1": "b", None: "c", Mode.FAST.name: "d", "\udce9": "e"}
    assert recorded(config) == {"1": "a", "1 (1)": "b", "None": "c", "FAST": "d", "\\udce9": "e"}


def test_omegaconf_is_resolved_as_far_as_it_goes():
    config = OmegaConf.create({"a": 1, "b": "${a}", "c": "???", "d": ["${nowhere}", "???", 2]})
    assert recorded(config) == {"a": 1, "b": 1, "c": "???", "d": ["${nowhere}", "???", 2]}


def test_an_optimizer_gives_its_settings_and_not_its_weights():
    optimizer = torch.optim.SGD(torch.nn.Linear(2, 2).parameters(), lr=0.5)
    copy = recorded({"optimizer": optimizer})["optimizer"]
    assert (copy["_type"], copy["lr"]) == ("SGD", 0.5)
    assert "param_groups" not in copy


def test_a_device_tensor_is_never_read():
    reads = []
    spies = {name: lambda *_: reads.append(1) for name in ("tolist", "item", "cpu", "__repr__")}
    tensor = torch.zeros(1, device="meta")
    holder = types.new_class("Holder", exec_body=lambda body: body.update(weight=tensor))()
    with mock.patch.multiple(torch.Tensor, **spies):
        copy = recorded({"list": [tensor], "held": holder, "keyed": {tensor: 1}})
    assert reads == []
    assert copy["held"]["weight"] == "<tensor torch.float32 [1] on meta>"


def test_an_iterator_is_not_consumed():
    numbers = iter([1, 2])
    assert recorded({"numbers": numbers}) == {"numbers": "<list_iterator>"}
    assert list(numbers) == [1, 2]


def test_a_broken_object_spares_its_neighbours():
    assert recorded({"a": Hostile(), Hostile(): 1, "b": 2}) == {
        "a": "<Hostile>",
        "<Hostile>": 1,
        "b": 2,
    }
    assert recorded(Hostile()) == {"value": "<Hostile>"}


def test_a_cycle_is_cut_and_a_shared_value_is_not():
    shared = [1]
    config = {"a": shared, "b": shared}
    config["self"] = config
    assert recorded(config) == {"a": [1], "b": [1], "self": "<cycle: dict>"}


def doubled(times):
    value = {"leaf": 1}
    for _ in range(times):
        value = {"left": value, "right": value}
    return value


@pytest.mark.parametrize(
    "build",
    [
        lambda: doubled(5_000),
        lambda: [[["x"] * 1_000] * 1_000] * 1_000,
        lambda: dict.fromkeys(range(100_000), "x" * 100_000),
        lambda: "a=" * 5_000_000,
        lambda: 10**10_000,
    ],
    ids=["deep", "wide", "many", "long", "large"],
)
def test_a_huge_value_is_cut_and_those_after_it_survive(build):
    copy = recorded({"huge": build(), "after": {"model": SETTINGS}})
    assert copy["after"] == {"model": SETTINGS}
    assert len(orjson.dumps(copy)) < 5_000_000  # the limit is 50,000 values of 100 characters


def test_a_cut_says_how_much_is_missing():
    copy = recorded({"list": list(range(1_500)), "dict": dict.fromkeys(range(1_500))})
    assert copy["list"][-2:] == [999, "... 500 more"]
    assert copy["dict"]["..."] == "500 more"


_TEXT = st.text(st.characters(exclude_categories=()))
_SCALARS = st.none() | st.integers() | st.floats() | _TEXT | st.binary() | st.decimals()


@given(st.recursive(_SCALARS, lambda inner: st.lists(inner) | st.dictionaries(_TEXT, inner)))
def test_anything_becomes_strict_json(config):
    copy = snapshot(config)
    assert orjson.loads(orjson.dumps(copy)) == copy


def test_no_library_is_imported():
    code = (
        "import sys; from evbus._values.config import snapshot; snapshot({'a': object()});"
        "print({'attr', 'numpy', 'omegaconf', 'pydantic', 'torch'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


CREDENTIALS = """
    api_key apiKey APIKey APIKEY x-api-key COMET_API_KEY wandb_key hf_token HF_TOKEN hub_token token
    accessToken slack_token password db_passwd PGPASSWORD secret client_secret authorization auth
    aws_secret_access_key aws_access_key_id private_key credentials api_keys wandb.api_key
"""
ML_WORDS = """
    max_tokens tokenizer tokenizer_name pad_token eos_token eos_token_id key_dim num_key_value_heads
    token_dropout tokens_per_step special_tokens key sort_key metric_key author passes forward_pass
    keypoints loss_per_token monkey
"""


@pytest.mark.parametrize("name", CREDENTIALS.split())
def test_a_credential_is_hidden_at_any_depth(name):
    config = {name: "hunter2", "jobs": [argparse.Namespace(**{name: ["hunter2"]})]}
    assert recorded(config) == {name: REDACTED, "jobs": [{name: REDACTED}]}


@pytest.mark.parametrize("name", ML_WORDS.split())
def test_a_machine_learning_word_is_no_credential(name):
    assert recorded({name: "kept"}) == {name: "kept"}


def test_the_value_settles_what_the_name_cannot():
    harmless = {"use_auth_token": True, "api_key": None, "think_token": "<think>", "go_token": 7}
    assert recorded(harmless) == harmless
    assert recorded({"password": 1234}) == {"password": REDACTED}
    assert recorded({"wandb": {"key": "hunter2"}}) == {"wandb": {"key": REDACTED}}


@pytest.mark.parametrize(
    "template",
    [
        "postgresql://user:{}@db.example/runs",
        "redis://:{}@cache.example:6379",
        "https://data.example/shard?token={}&part=1",
        "python train.py --api-key {} --lr 3",
        "Client(api_key='{}', retries=3)",
        '{{"password": "{}", "lr": 3}}',
        "Authorization: Bearer {}",
    ],
)
def test_a_credential_inside_text_is_hidden(template):
    assert recorded({"x": template.format("hunter2hunter2")}) == {"x": template.format(REDACTED)}


def test_awkward_credentials_are_hidden_whole():
    config = {"url": "s3://id:p@ss/w:rd@bucket/a", "x": "hf_" + "a" * 34, "y": ["--token", "abc"]}
    assert recorded(config) == {
        "url": f"s3://id:{REDACTED}@bucket/a",
        "x": REDACTED,
        "y": ["--token", REDACTED],
    }


@pytest.mark.parametrize(
    "text",
    [
        "http://localhost:8080/models/bert@v2",
        "ssh://git@example.org/repo",
        "Predict the next token: cat",
        "max_tokens=512,eos_token=</s>",
    ],
)
def test_ordinary_text_is_kept(text):
    assert recorded({"x": text}) == {"x": text}


@pytest.mark.parametrize(
    "template",
    [
        "train.py --api-key {} --lr 3",
        "train.py --token={} --max-tokens 5",
        "train.py wandb.api_key={} +hub.token={} pad_token=x",
        "train.py --use-auth-token --db postgresql://me:{}@db.example/runs",
        "train.py --password",
    ],
)
def test_a_command_line_loses_only_its_credentials(template):
    argv = template.format("a,b&c", "d").split()
    assert redact_argv(argv) == template.format(REDACTED, REDACTED).split()


def test_an_update_to_an_equal_value_of_another_type_is_kept(make_run, tmp_path):
    with make_run(config={"amp": 0}) as run:
        run.update_config({"amp": False})
    assert evbus.read(tmp_path).config["amp"] is False


def test_a_losss_settings_that_are_not_the_defaults():
    losses = [torch.nn.CrossEntropyLoss(label_smoothing=0.1), torch.nn.HuberLoss(), torch.nn.ELU(2)]
    said = ["CrossEntropyLoss(label_smoothing=0.1)", "HuberLoss()", "ELU(alpha=2)"]
    losses.append(torch.nn.BCEWithLogitsLoss(pos_weight=torch.tensor([2.0])))
    said.append("BCEWithLogitsLoss(pos_weight=[2.0])")
    assert snapshot({"losses": losses}) == {"losses": said}


def test_a_config_dict_with_a_value_that_is_not_set():
    config = ml_collections.ConfigDict({"model": {"width": 3}})
    config.model.path = ml_collections.config_dict.required_placeholder(str)
    assert snapshot(config) == {"model": {"width": 3, "path": "<RequiredValueError>"}}


def test_a_credential_is_found_by_its_copy_in_the_environment(monkeypatch, tmp_path):
    monkeypatch.setenv("WANDB_API_KEY", key := "0123456789abcdef")
    monkeypatch.setenv("POSTGRES_PASSWORD", "postgres")
    monkeypatch.setenv("PWD", str(tmp_path))
    harmless = {"db": "postgres", "root": str(tmp_path), "secret_size": 100}
    assert recorded({"logger": {"key": key}, **harmless}) == {
        "logger": {"key": REDACTED},
        **harmless,
    }


def test_a_credential_in_a_list_of_overrides_is_hidden():
    frozen = ["model.dist_token", "model.pos_embed", "MODEL.DIST_TOKEN", "True"]
    found = recorded({"opts": ["WANDB.API_KEY", "hunter2", "SOLVER.LR", "1"], "frozen": frozen})
    assert found == {"opts": ["WANDB.API_KEY", REDACTED, "SOLVER.LR", "1"], "frozen": frozen}


def test_a_credential_in_a_list_of_pairs_is_hidden():
    config = {"headers": [("X-Api-Key", "hunter2"), ("lr", "3")], "columns": ["token", "label"]}
    assert recorded(config) == {
        "headers": [["X-Api-Key", REDACTED], ["lr", "3"]],
        "columns": ["token", "label"],
    }


def test_pairs_that_name_no_credential_are_kept():
    pairs = [["data/secret/a.csv", "b.csv"], ["The secret?", "42"], ["--use-auth-token", "--fast"]]
    assert recorded({"pairs": pairs}) == {"pairs": pairs}


def test_a_hash_in_a_url_is_hidden_only_in_a_password():
    harmless = {"page": "http://db.example:80#id@2", "local": "http://[::1]:80/#/a@b"}
    harmless |= {"query": "http://db.example:80?to=a@b", "template": "http://{db}:{port}/a?to=a@b"}
    assert recorded(harmless) == harmless
    for password, url in [("pa#ss", "mysql://id:{}@db/a"), ("pass", "https://id:{}@db/a#b@main")]:
        assert recorded({"url": url.format(password)}) == {"url": url.format(REDACTED)}


@pytest.mark.parametrize("password", ["ab?cd", "ab#c/d", "ab/c#d", "{a#b", "${a}#b"])
def test_a_password_that_should_have_been_percent_encoded_is_hidden(password):
    assert recorded({"url": f"mysql://id:{password}@db/a"}) == {
        "url": f"mysql://id:{REDACTED}@db/a"
    }


def test_a_credential_within_text_is_hidden(monkeypatch, tmp_path):
    monkeypatch.setenv("WANDB_API_KEY", key := "0123456789abcdef")
    monkeypatch.setattr("sys.argv", ["train.py", "--key", key])
    yaml, toml = "lr: 1\nwandb:\n  api_key: hunter2\n", 'hub_token = "hunter2"\neos_token = "x"'
    config = {"yaml": yaml, "toml": toml, "setup": f"wandb login {key}"}
    evbus.Run(tmp_path, config=config, sinks=[]).close()
    hidden = {n: v.replace("hunter2", REDACTED).replace(key, REDACTED) for n, v in config.items()}
    assert evbus.read(tmp_path).config == hidden
    assert key not in (tmp_path / "run.json").read_text()


def test_text_keeps_its_settings_and_hides_a_nested_credential():
    settings = "use_auth_token: true\nhf_token: null\nmax_token = 512\nSecret: do not tell"
    found = recorded({"settings": settings, "nested": 'credentials: {"password": "hunter2"}'})
    assert found == {"settings": settings, "nested": f'credentials: {{"password": "{REDACTED}"}}'}
