"""One spelling for each name. macOS stores an accent apart from its letter, and other systems with it."""

import unicodedata
from typing import Annotated

from pydantic import AfterValidator


def canonical_name(name: str) -> str:
    return unicodedata.normalize("NFC", name)


Name = Annotated[str, AfterValidator(canonical_name)]
