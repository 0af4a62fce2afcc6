#!/usr/bin/env python3
"""Turns conversations, instructions or text into tokens for `parorch finetune` and `parorch run`.

A file of records is JSON, JSON lines, CSV or parquet, and may be compressed. A record has
`messages`, or ShareGPT's `conversations`; `instruction`, `output` and maybe `input`; `prompt` and
`completion`; or `text`. Any other file is one document of text.
Needs `pip install 'tokenizers<1' numpy jinja2`, and pyarrow for parquet.

Example:
  scripts/make_tokens.py SmolLM2-135M-Instruct chats.jsonl --mask-prompts -o train.npy
"""

import argparse
import os
import re
import sys
from array import array
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

if sys.version_info < (3, 10):  # noqa: UP036
    sys.exit("make_tokens.py needs Python 3.10 or newer; a cluster has it as a module")
try:
    import numpy as np
    from tokenizers import Encoding, Tokenizer
except ImportError as missing:
    sys.exit(f"make_tokens.py needs {missing.name}: pip install 'tokenizers<1' numpy jinja2")
if not hasattr(Tokenizer, "encode_batch"):
    # Version 1 gives no offsets, by which a prompt is told from its answer.
    sys.exit("make_tokens.py needs tokenizers 0.x: pip install 'tokenizers<1'")

from tokenizing import InputError
from tokenizing.files import read_file
from tokenizing.model import Model, find_model
from tokenizing.records import CHAT, Document, Formatter

DOCUMENTS_A_BATCH = 256


def answer_mask(document: Document, encoding: Encoding) -> bytes:
    """1 for each token that has a character of an answer."""
    if document.answers is None:
        return b"\1" * len(encoding)
    mask = np.zeros(len(encoding), np.uint8)
    starts, stops = np.array(encoding.offsets, np.int64).reshape(-1, 2).T
    for start, stop in document.answers:
        if start == stop:
            continue
        # Trimmed offsets leave a token of spaces empty, at its end.
        first, end = stops.searchsorted(start, "right"), starts.searchsorted(stop)
        if stop == len(document.text):
            end = len(mask)
        if document.tagged:  # Of the tokens that share the last character, transformers takes one.
            end = min(end, stops.searchsorted(stop) + 1)
        mask[first:end] = 1
    return mask.tobytes()


def encode(
    model: Model, documents: Iterator[Document]
) -> Iterator[tuple[Document, list[int], bytes]]:
    """Each document with its ids and its answer_mask."""
    sample = model.tokenizer.encode("a")
    begin = sample.ids[: sample.special_tokens_mask.index(0)] if sample.ids else []
    end = model.end_ids[0]
    while batch := list(islice(documents, DOCUMENTS_A_BATCH)):
        # A prompt with its answer, since a tokenizer may treat the start of a text in its own way.
        texts = [document.text for document in batch]
        encodings = model.tokenizer.encode_batch(texts, add_special_tokens=False)
        for document, encoding in zip(batch, encodings, strict=True):
            ids = encoding.ids
            head = begin if document.add_start and ids[: len(begin)] != begin else []
            tail = [end] if document.add_end and ids[-1:] != [end] else []
            mask = bytes([document.answers is None] * len(head)) + answer_mask(document, encoding)
            yield document, head + ids + tail, mask + b"\1" * len(tail)


def save(arrays: "dict[Path, np.ndarray[Any, Any] | None]") -> None:
    """Replaces none of the files until all are written. None removes one."""
    drafts = {path: path.with_name(f".{path.name}.{os.getpid()}.partial") for path in arrays}
    try:
        for path, values in arrays.items():
            if values is not None:
                with drafts[path].open("wb") as file:
                    np.save(file, values)
        for path, values in arrays.items():
            if values is None:
                path.unlink(missing_ok=True)
            else:
                os.replace(drafts[path], path)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error}") from None
    finally:
        for draft in drafts.values():
            draft.unlink(missing_ok=True)


def check_options(args: argparse.Namespace) -> None:
    if args.output.suffix != ".npy":
        raise InputError(f"the output is a NumPy array; name it {args.output.stem}.npy")
    if args.template not in (None, CHAT) and not re.search(
        r"{(instruction|prompt)}", args.template
    ):
        raise InputError(f"--template needs {{instruction}} in it, or is the word {CHAT}")
    if min(args.pack, args.as_finetune) < 0:
        raise InputError("--pack is the --seq that you will train with")


def convert(args: argparse.Namespace) -> list[str]:
    """Returns what there is to say."""
    check_options(args)
    pack, masking = args.pack or args.as_finetune, args.mask_prompts or args.as_finetune > 0
    model = Model(find_model(args.model))
    template = args.template and args.template.replace("\\n", "\n")
    formatter = Formatter(model, template, args.chat_template)
    documents = (formatter.document(one, masking) for path in args.files for one in read_file(path))
    end = model.end_ids[0]
    dtype = np.uint16 if max(end, *model.tokenizer.get_vocab().values()) < 1 << 16 else np.uint32
    ids, counted, offsets = bytearray(), bytearray(), array("q")
    prompts = too_long = unanswered = 0
    for document, some, mask in encode(model, documents):
        has_prompt = document.answers is not None
        prompts += has_prompt
        unanswered += masking and 1 not in mask
        if not masking:
            mask = b"\1" * len(some)
        if pack and has_prompt:
            too_long += len(some) > pack
            if len(some) > (room := -len(counted) % pack) > 0:
                ids += np.full(room, end, dtype).tobytes()
                counted += bytes(room)
                mask = b"\0" + mask[1:]
        if some and not document.continues:
            offsets.append(len(counted))
        ids += np.array(some, dtype).tobytes()
        counted += mask
    if len(counted) < 2:
        raise InputError("the files hold no text")
    if args.mask_prompts and not prompts:
        raise InputError('--mask-prompts needs records with "messages", "instruction" or "prompt"')
    if 1 not in counted:
        raise InputError("the records have no turn of the assistant's, so nothing would be learned")
    if template and not formatter.used_template and (template != CHAT or not formatter.chats):
        raise InputError(
            '--template is for records with "instruction" or "prompt", and here are none'
        )
    if args.chat_template and not formatter.chats:
        raise InputError(
            f"--chat-template is for conversations; for other records add --template {CHAT}"
        )

    # A mask that is left from an earlier run would be taken for this file's.
    mask_path = args.output.with_suffix(".mask.npy")
    args.output.parent.mkdir(parents=True, exist_ok=True)
    save(
        {
            mask_path: np.frombuffer(counted, np.uint8) if 0 in counted else None,
            args.output.with_suffix(".offsets.npy"): np.array([*offsets, len(counted)], np.int64),
            args.output: np.frombuffer(ids, dtype),
        }
    )
    said = [f"{args.output}: {len(counted)} tokens"]
    if 0 in counted:
        said[0] += f"; {mask_path} counts {counted.count(1)} of them in the loss"
    if too_long:
        said.append(f"{too_long} records are longer than a sample of {pack}, and span samples")
    if unanswered:
        said.append(f"{unanswered} records have no answer, so nothing in them counts")
    if formatter.unused_fields:
        said.append("fields that are not used: " + ", ".join(sorted(formatter.unused_fields)))
    return said


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("model", help="the model's Hugging Face id, its folder, or its tokenizer.json")
    add("files", type=Path, nargs="+", help="records or text")
    add("-o", "--output", type=Path, required=True, help="the .npy file to write")
    add("--mask-prompts", action="store_true", help="count only the answers in the loss")
    add(
        "--template",
        help=f"the prompt, with {{instruction}}, {{input}} and \\n; or {CHAT}, for the model's "
        "chat template [Alpaca's headings for an instruction, and none for a prompt]",
    )
    add("--chat-template", type=Path, metavar="FILE", help="Jinja, in place of the model's own")
    add("--pack", type=int, default=0, metavar="SEQ", help="keep each record within one sample")
    add(
        "--as-finetune",
        type=int,
        default=0,
        metavar="SEQ",
        help="as `parorch finetune --data` does: --pack SEQ, and --mask-prompts if there are any",
    )
    try:
        print("\n".join(convert(parser.parse_args())))
    except (InputError, OSError) as error:
        print(f"make_tokens.py: {error}", file=sys.stderr)
        return 2
    return 0


if __name__ == "__main__":
    sys.exit(main())
