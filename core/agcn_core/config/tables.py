"""The sections of `agcn.yaml` that describe edge and node files."""

from typing import Literal

from pydantic import Field, field_validator

from agcn_core.config.base import ConfigSection

AttributeType = Literal["category", "number", "tags", "text"]
CONTENT_TYPES = ("tags", "text")  # Their values are sets of tokens.
TAG_SEPARATOR = "|"


class FileFormat(ConfigSection):
    """Parsing options that cannot always be inferred from a file."""

    format: Literal["csv", "tsv", "jsonl", "parquet", "xlsx"] | None = Field(
        default=None, description="Needed where the suffix does not say."
    )
    sheet: str | None = Field(default=None, description="Needed if several worksheets have the columns.")
    columns: tuple[str, ...] = Field(default=(), description="The names of the columns of a file without a header.")
    separator: str | None = Field(
        default=None, min_length=1, max_length=4, description="Needed unless it is , ; | or a tab."
    )
    quote: str | None = Field(default=None, description="The character around a cell, or none.")
    escape: str | None = Field(default=None, description="The character before a quote in a cell.")
    encoding: str = Field(default="utf-8", description="Any that Python knows.")
    decimal: Literal["point", "comma"] | None = Field(default=None, description="Needed where 1,234 could be either.")
    time_format: str | None = Field(
        default=None, description="day-first, month-first, a unit such as microseconds, or a strptime pattern."
    )

    @field_validator("quote", "escape")
    @classmethod
    def _validate_character(cls, character: str | None) -> str | None:
        if character not in (None, "none") and not (len(character or "") == 1 and str(character).isascii()):
            raise ValueError("must be one ASCII character, or none")
        return character

    @field_validator("encoding")
    @classmethod
    def _validate_encoding(cls, encoding: str) -> str:
        try:
            "a".encode(encoding)
        except LookupError:
            raise ValueError("is not an encoding that Python knows, such as utf-8, utf-16 or cp1252") from None
        return encoding

    @field_validator("separator")
    @classmethod
    def _unescape_tab(cls, separator: str | None) -> str | None:
        return "\t" if separator == r"\t" else separator  # YAML reads the escape only between double quotes.


class TableSettings(FileFormat):
    where: str | None = None
    time: str | None = None
    attributes: dict[str, AttributeType] = {}
    tag_separator: str = Field(default=TAG_SEPARATOR, min_length=1, max_length=4)


class Endpoint(ConfigSection):
    type: str
    column: str


class EdgeTable(TableSettings):
    file: str | None = Field(default=None, description="Without it, the edge type has only received events.")
    source: Endpoint
    target: Endpoint
    id: str | None = None
    renamed_from: tuple[str, ...] = Field(default=(), description="Earlier names, whose logged events this type takes.")


class NodeTable(TableSettings):
    file: str
    column: str
    hidden: str | None = None
