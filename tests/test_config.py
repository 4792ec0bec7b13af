from pathlib import Path

import pytest
from ruamel.yaml import YAML

from bonsai.config import Config, load_config
from bonsai.errors import BonsaiError

SHIPPED = Path(__file__).parents[1] / "config.yaml"


@pytest.fixture
def load(tmp_path, monkeypatch):
    def load(content=None, environment=None, **flags):
        if content is not None:
            Path("config.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_config(flags, environment or {})

    monkeypatch.chdir(tmp_path)
    return load


def test_the_shipped_file_holds_every_default(load):
    assert load() == load(config=str(SHIPPED)) == Config()
    assert set(YAML(typ="safe").load(SHIPPED)) == set(Config.model_fields)


def test_flags_beat_variables_which_beat_the_file(load):
    config = load("port: 1\nslots: 1\ncontext: 11", {"BONSAI_PORT": "2", "BONSAI_SLOTS": "2"}, port="3")
    assert (config.port, config.slots, config.context) == (3, 2, 11)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_as_people_save_it(encoding, load):
    config = load("# café\r\nport: '9000'  \r\nmemory: 8 GiB\r\nslots:\r\ncontext: Auto\r\n".encode(encoding))
    assert config == Config(port=9000, memory=8 << 30)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("contex: 5", "unknown key 'contex'; the nearest is 'context'"),
        ("port: high", "port is 'high'"),
        ("slots: 0", "slots is 0: input should be greater than or equal to 1"),
        ("cache_disk: 1,5 GB", "cache_disk is '1,5 GB': write a size such as"),
        ("memory: 8 000 MB", "write a size such as"),
        ("max_request_size: 4M", "write a size such as"),
        ("api_key: open sesame", "api_key must be ASCII text without spaces$"),
        ("port:9000", "a space after the colon"),
        ("port: 1\nport: 2", "line 2: found duplicate key"),
        (b"# caf\xe9\nport: 1", "saved as UTF-8"),
    ],
)
def test_a_bad_file_names_the_cause(content, message, load):
    with pytest.raises(BonsaiError, match=rf"^config\.yaml.*{message}"):
        load(content)


def test_a_named_file_must_exist(load):
    with pytest.raises(BonsaiError, match=r"other\.yaml: No such file"):
        load(config="other.yaml")
