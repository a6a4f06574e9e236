"""One gateway that serves every real chat template, as it is and with its markers renamed, over a scripted engine.

The publishers' tokenizers are not used. A stand-in has a token for each byte, and a special one for each marker that
looks like one.
"""

import codecs
import json
import os
import re
import subprocess
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import pytest
from scripted_engine import Engine, Handler, templates
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

SPECIAL = re.compile(r"<[|｜][^<>\s'{}]+[|｜]>|\[/?[A-Z_]{4,}\]")
MARKER_NAME = re.compile(r"(?<=[<\[|｜/])[A-Za-z][\w▁:]{2,}(?=[>|｜=]| \w+=)|(?<=[\[/])[A-Z_]{4,}(?=\])")


@dataclass
class Gateway:
    url: str
    engine: Engine
    tokenizer: Tokenizer
    # The templates' sources, by the names of their models.
    original: dict[str, str]
    renamed: dict[str, str]

    def script(self, text: str) -> None:
        """Has the engine say `text`, and then end its turn."""
        self.engine.ids = self.tokenizer.encode(text + "</s>").ids
        self.engine.step = 7


def rename_markers(source: str) -> str:
    """Gives each marker a name that no model has, so that only the template can tell what it means."""
    marker = re.compile(r"<[^<>\s'\"{}%]+(?: \w+=)?>?|\[/?[A-Z_]{4,}\]|｜\w+｜")
    return marker.sub(lambda tag: MARKER_NAME.sub(lambda name: codecs.encode(name[0], "rot13"), tag[0]), source)


def write_tokenizer(folder: Path, sources: list[str]) -> Tokenizer:
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({byte: place for place, byte in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    special = sorted({marker for source in sources for marker in SPECIAL.findall(source)})
    tokenizer.add_special_tokens([AddedToken(token, normalized=False) for token in ["<s>", "</s>", *special]])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"bos_token": "<s>", "eos_token": "</s>"}))
    return tokenizer


@pytest.fixture(scope="session")
def binary() -> Path:
    return Path(os.environ.get("ROUNDHOUSE", "target/debug/roundhouse")).resolve()


@pytest.fixture(scope="session")
def gateway(binary: Path, tmp_path_factory: pytest.TempPathFactory) -> Iterator[Gateway]:
    folder = tmp_path_factory.mktemp("templates")
    original = {name: path.read_text() for name, path in templates().items()}
    renamed = {f"renamed-{name}": rename_markers(source) for name, source in original.items()}
    sources = original | renamed
    tokenizer = write_tokenizer(folder, list(sources.values()))
    with Engine(("127.0.0.1", 0), Handler) as engine:
        threading.Thread(target=engine.serve_forever, daemon=True).start()
        config = [
            "listen = '127.0.0.1:0'",
            f"backends.scripted = {{ driver = 'vllm', url = 'http://127.0.0.1:{engine.server_port}' }}",
        ]
        for name, source in sources.items():
            (folder / f"{name}.jinja").write_text(source)
            entry = f"backends = ['scripted'], tokenizer = '{folder}', chat_template = '{name}.jinja'"
            config.append(f"models.'{name}' = {{ {entry} }}")
        (folder / "roundhouse.toml").write_text("\n".join(config))
        command = [str(binary), "serve", "--config", str(folder / "roundhouse.toml")]
        with (
            (folder / "log").open("w") as log,
            subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True) as process,
        ):
            try:
                assert process.stdout
                greeting = process.stdout.readline()
                assert greeting, (folder / "log").read_text()[-2000:]
                yield Gateway(greeting.split()[-1], engine, tokenizer, original, renamed)
            finally:
                process.kill()
                engine.shutdown()
