"""Brings the model card of an export up to date, without touching its weights or a card that the user has edited."""

import zlib
from pathlib import Path

from data_utils.support.files import write_json, written_aside
from pretrain.storage.exporting import CARD, CARD_BESIDE_YOURS, ORIGIN, read_origin


def rewrite_card(export: Path, text: str) -> None:
    origin, content = read_origin(export), text.encode()
    if not origin:
        return
    present = (export / CARD).read_bytes() if (export / CARD).is_file() else content
    edited = present != content and zlib.crc32(present) != origin["card_crc"]
    with written_aside(export / (CARD_BESIDE_YOURS if edited else CARD)) as draft:
        draft.write_bytes(content)
    write_json(export / ORIGIN, {**origin, "card_crc": zlib.crc32(content)})
