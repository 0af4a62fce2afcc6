"""A model's tokenizer, and what the files beside it say."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer

from . import InputError
from .files import read_json


def find_model(name: str) -> Path:
    """A path, or else a Hub id's folder in the cache, to which parorch fetches the tokenizer."""
    if (
        Path(name).exists()
        or name.endswith(".json")
        or not re.fullmatch(r"\w[\w.-]*/[\w.-]+", name)
    ):
        return Path(name)
    # The scripts lie in a checkout, or in PREFIX/share/parorch.
    scripts = Path(__file__).resolve().parents[1]
    folders = [str(scripts / "../build/bin"), str(scripts / "../../../bin"), *os.get_exec_path()]
    parorch = shutil.which("parorch", path=os.pathsep.join(folders))
    if parorch is None:
        raise InputError(
            f"{name} is not a path, and fetching it as an id needs parorch on the PATH"
        )
    done = subprocess.run([parorch, "fetch", name, "--only", "tokenizer"], stdout=subprocess.PIPE)
    if done.returncode != 0:
        sys.exit(2)
    return Path(os.fsdecode(done.stdout.removesuffix(b"\n")))


def read_template(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except UnicodeError:
        raise InputError(f"{path} is not UTF-8 text; convert it with iconv") from None


class Model:
    def __init__(self, path: Path) -> None:
        file = path / "tokenizer.json" if path.is_dir() else path
        if not file.is_file():
            raise InputError(f"{file} is not there; download it with the model")
        try:
            self.tokenizer = Tokenizer.from_file(str(file))
        except Exception as error:  # The library has no class of its own.
            raise InputError(f"{file} is not a tokenizer: {error}") from None
        self.tokenizer.no_truncation()
        self.tokenizer.no_padding()
        self.folder = file.parent
        self.settings = self.read("tokenizer_config.json")
        self.special_tokens = self.read_special_tokens()
        self.add_tokens()
        named_end = self.tokenizer.token_to_id(self.special_tokens.get("eos_token", ""))
        # Any of these ends a turn, and the first a document.
        self.end_ids: list[int] = [] if named_end is None else [named_end]
        for name in ("config.json", "generation_config.json"):
            ids = self.read(name).get("eos_token_id")
            self.end_ids += [i for i in (ids if isinstance(ids, list) else [ids]) if type(i) is int]
        if not self.end_ids:
            raise InputError(
                f"no tokenizer_config.json or config.json beside {file} names an end token"
            )

    def read(self, name: str) -> dict[str, Any]:
        path = self.folder / name
        settings = read_json(path.read_bytes(), str(path)) if path.exists() else {}
        if not isinstance(settings, dict):
            raise InputError(f"{path} is not a JSON object")
        return settings

    def read_special_tokens(self) -> dict[str, str]:
        """By the names that a chat template knows them by, such as bos_token."""
        settings = self.settings
        if "added_tokens_decoder" not in settings:  # As transformers saved them before 4.34.
            settings = settings | self.read("special_tokens_map.json")
        tokens = {
            name: token.get("content") if isinstance(token, dict) else token
            for name, token in settings.items()
            if name.endswith("_token")
        }
        return {name: token for name, token in tokens.items() if isinstance(token, str)}

    def add_tokens(self) -> None:
        """Those that only tokenizer_config.json has, which transformers also never splits."""
        known = {token.content for token in self.tokenizer.get_added_tokens_decoder().values()}
        listed = self.settings.get("added_tokens_decoder") or {}
        tokens = [AddedToken(**listed[number]) for number in sorted(listed, key=int)]
        tokens += [
            AddedToken(token, special=True, normalized=False)
            for token in self.special_tokens.values()
            if self.tokenizer.token_to_id(token) is not None
        ]
        for token in tokens:
            if token.content not in known:
                self.tokenizer.add_tokens([token])
                known.add(token.content)

    def chat_templates(self) -> dict[str, str]:
        """By name: "default", and maybe "tool_use"."""
        files = {path.stem: path for path in self.folder.glob("additional_chat_templates/*.jinja")}
        if (path := self.folder / "chat_template.jinja").exists():
            files["default"] = path
        if files:
            return {name: read_template(path) for name, path in files.items()}
        found = self.settings.get("chat_template")
        found = found or self.read("chat_template.json").get("chat_template") or {}
        if isinstance(found, list):
            return {entry["name"]: entry["template"] for entry in found}
        return found if isinstance(found, dict) else {"default": found}
