#!/usr/bin/env python3
"""Turns text or Alpaca-style JSON into tokens for `parorch finetune` and `parorch run`.

A .json file is a list of records, and a .jsonl file has one a line. A record has `instruction`,
`output` and maybe `input`; or `prompt` and `completion`; or `text`. Any other file is one document
of UTF-8 text. Needs `pip install 'tokenizers<1' numpy`.

Example:
  scripts/make_tokens.py SmolLM2-135M alpaca.json --mask-prompts -o train.npy
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

if sys.version_info < (3, 10):  # noqa: UP036
    sys.exit("make_tokens.py needs Python 3.10 or newer; a cluster has it as a module")
try:
    import numpy as np
    from tokenizers import Tokenizer
except ImportError as missing:
    sys.exit(f"make_tokens.py needs {missing.name}: pip install 'tokenizers<1' numpy")
if not hasattr(Tokenizer, "encode_batch"):
    # Version 1 gives no offsets, by which a prompt is told from its answer.
    sys.exit("make_tokens.py needs tokenizers 0.x: pip install 'tokenizers<1'")

TEMPLATE = "### Instruction:\n{instruction}\n\n### Response:\n"
TEMPLATE_WITH_INPUT = "### Instruction:\n{instruction}\n\n### Input:\n{input}\n\n### Response:\n"
# A tokenizer takes about 100 bytes of memory a character, so long texts go in parts.
PART_CHARACTERS = 1 << 16
PARTS_A_BATCH = 256


class InputError(Exception):
    pass


class Part(NamedTuple):
    """A document, or a stretch of a long one."""

    prompt: str
    text: str
    first: bool = True
    last: bool = True


def read_json(text: str, where: str) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise InputError(f"{where} is no JSON: {error}") from None


def part_of(record: Any, where: str, template: str | None) -> Part:
    def text(name: str) -> str:
        value = record.get(name)
        if not isinstance(value, str):
            raise InputError(f'{where} needs text under "{name}"')
        return value.encode(errors="replace").decode()  # JSON can hold half a surrogate pair.

    if not isinstance(record, dict):
        raise InputError(f"{where} is no JSON object")
    if "instruction" in record:
        fields = {"instruction": text("instruction")}
        fields["input"] = text("input") if record.get("input") else ""
        if template is None:
            template = TEMPLATE_WITH_INPUT if fields["input"] else TEMPLATE
        elif fields["input"] and "{input}" not in template:
            fields["instruction"] += "\n\n" + fields["input"]
        prompt = re.sub(r"\{(instruction|input)\}", lambda match: fields[match[1]], template)
        return Part(prompt, text("output"))
    if "prompt" in record:
        return Part(text("prompt"), text("completion"))
    if "text" in record:
        return Part("", text("text"))
    raise InputError(f'{where} has no "instruction", "prompt" or "text", only {list(record)}')


def text_parts(lines: Iterable[str]) -> Iterator[Part]:
    """Cuts between a word and its line's end, which no token of GPT-2 or Llama spans."""
    held: list[str] = []
    size, first = 0, True
    for line in lines:
        if size > PART_CHARACTERS and held[-1][-2:-1].isalnum():
            yield Part("", "".join(held)[:-1], first, False)
            held, size, first = ["\n"], 0, False
        held.append(line)
        size += len(line)
    if held:
        yield Part("", "".join(held), first, True)


def parts_in(path: Path, template: str | None) -> Iterator[Part]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            if path.suffix == ".jsonl":
                for number, line in enumerate(file, 1):
                    if line.strip():
                        where = f"{path}, line {number},"
                        yield part_of(read_json(line, where), where, template)
            elif path.suffix == ".json":
                records = read_json(file.read(), str(path))
                if not isinstance(records, list):
                    raise InputError(f"{path} must be a list of records")
                for number, record in enumerate(records, 1):
                    yield part_of(record, f"{path}, record {number},", template)
            else:
                yield from text_parts(file)
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text; convert it with iconv") from None


def find_model(name: str) -> Path:
    """A path, or else a Hub id's folder in the cache, to which parorch fetches the tokenizer."""
    if (
        Path(name).exists()
        or name.endswith(".json")
        or not re.fullmatch(r"\w[\w.-]*/[\w.-]+", name)
    ):
        return Path(name)
    # This script lies in a checkout's scripts/, or in PREFIX/share/parorch/scripts/.
    here = Path(__file__).resolve().parent
    folders = [str(here / "../build/bin"), str(here / "../../../bin"), *os.get_exec_path()]
    parorch = shutil.which("parorch", path=os.pathsep.join(folders))
    if parorch is None:
        raise InputError(f"{name} is no path, and fetching it as an id needs parorch on the PATH")
    done = subprocess.run([parorch, "fetch", name, "--only", "tokenizer"], stdout=subprocess.PIPE)
    if done.returncode != 0:
        sys.exit(2)
    return Path(os.fsdecode(done.stdout.removesuffix(b"\n")))


def load_tokenizer(model: Path) -> tuple[Tokenizer, int]:
    """The tokenizer, and the id that ends a document."""
    file = model / "tokenizer.json" if model.is_dir() else model
    if not file.is_file():
        raise InputError(f"{file} is not there; download it with the model")
    try:
        tokenizer = Tokenizer.from_file(str(file))
    except Exception as error:  # The library has no class of its own.
        raise InputError(f"{file} is no tokenizer: {error}") from None
    tokenizer.no_truncation()
    tokenizer.no_padding()
    for name, key in (("tokenizer_config.json", "eos_token"), ("config.json", "eos_token_id")):
        path = file.with_name(name)
        end = read_json(path.read_text("utf-8"), str(path)).get(key) if path.exists() else None
        if isinstance(end, dict):
            end = end.get("content")
        if isinstance(end, list):  # Llama 3 has several.
            end = end[0]
        if isinstance(end, str):
            end = tokenizer.token_to_id(end)
        if isinstance(end, int):
            return tokenizer, end
    raise InputError(f"no tokenizer_config.json or config.json beside {file} names an end token")


def encode(
    tokenizer: Tokenizer, end: int, parts: Iterator[Part]
) -> Iterator[tuple[list[int], int, bool]]:
    """Each part's ids, how many of them are its prompt, and whether it has one."""
    sample = tokenizer.encode("a")
    begin = sample.ids[: sample.special_tokens_mask.index(0)] if sample.ids else []
    while batch := list(islice(parts, PARTS_A_BATCH)):
        # Together, since a tokenizer may treat the start of a text in its own way.
        texts = [part.prompt + part.text for part in batch]
        encodings = tokenizer.encode_batch(texts, add_special_tokens=False)
        for part, encoding in zip(batch, encodings, strict=True):
            ids = encoding.ids
            head = begin if part.first and ids[: len(begin)] != begin else []
            tail = [end] if part.last and ids[-1:] != [end] else []
            cut = len(part.prompt)
            # Trimmed offsets leave a token of spaces empty, at its end.
            prompt = len(head) + sum(stop <= cut for _, stop in encoding.offsets) if cut else 0
            yield head + ids + tail, prompt, cut > 0


def save(path: Path, array: "np.ndarray[Any, Any]") -> Path:
    draft = path.with_name(f".{path.name}.partial")
    with draft.open("wb") as file:
        np.save(file, array)
    return draft


def convert(args: argparse.Namespace) -> str:
    if args.output.suffix != ".npy":
        raise InputError(f"the output is a NumPy array; name it {args.output.stem}.npy")
    if args.template is not None and "{instruction}" not in args.template:
        raise InputError("--template needs {instruction} in it")
    if args.pack < 0:
        raise InputError("--pack is the --seq that you will train with")
    tokenizer, end = load_tokenizer(find_model(args.model))
    template = args.template and args.template.replace("\\n", "\n")
    parts = (part for path in args.files for part in parts_in(path, template))
    dtype = np.uint16 if max(end, *tokenizer.get_vocab().values()) < 1 << 16 else np.uint32
    ids, counted = bytearray(), bytearray()
    prompts = too_long = 0
    for some, prompt, has_prompt in encode(tokenizer, end, parts):
        prompts += has_prompt
        masked = prompt if args.mask_prompts else 0
        if args.pack and has_prompt:
            too_long += len(some) > args.pack
            if len(some) > (room := -len(counted) % args.pack) > 0:
                some, masked = [end] * room + some, room + max(masked, 1)
        ids += np.array(some, dtype).tobytes()
        counted += b"\0" * masked + b"\1" * (len(some) - masked)
    if len(counted) < 2:
        raise InputError("the files hold no text")
    if args.mask_prompts and not prompts:
        raise InputError('--mask-prompts needs records with "instruction" or "prompt"')

    # A mask that is left from an earlier run would be taken for this file's.
    mask_path = args.output.with_suffix(".mask.npy")
    args.output.parent.mkdir(parents=True, exist_ok=True)
    draft = save(args.output, np.frombuffer(ids, dtype))
    summary = f"{args.output}: {len(counted)} tokens"
    if 0 in counted:
        os.replace(save(mask_path, np.frombuffer(counted, np.uint8)), mask_path)
        summary += f"; {mask_path} counts {counted.count(1)} of them in the loss"
    else:
        mask_path.unlink(missing_ok=True)
    os.replace(draft, args.output)
    if too_long:
        summary += f"\n{too_long} records are longer than --pack {args.pack}, and span samples"
    return summary


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("model", help="the model's Hugging Face id, its folder, or its tokenizer.json")
    add("files", type=Path, nargs="+", help="text, .json or .jsonl")
    add("-o", "--output", type=Path, required=True, help="the .npy file to write")
    add("--mask-prompts", action="store_true", help="leave the prompts out of the loss")
    add("--template", help="the prompt, with {instruction}, {input} and \\n [Alpaca's headings]")
    add("--pack", type=int, default=0, metavar="SEQ", help="keep each record within one sample")
    try:
        print(convert(parser.parse_args()))
    except (InputError, OSError) as error:
        print(f"make_tokens.py: {error}", file=sys.stderr)
        return 2
    return 0


if __name__ == "__main__":
    sys.exit(main())
