"""The exceptions of the store."""

from agcn_core.errors import AgcnError


class StoreError(AgcnError):
    """A store operation failed or was rejected. A write that raises this may still take effect."""


class SlotMigrationError(StoreError):
    """A slot migration has temporarily split a command's keys between two shards."""


class StaleGenerationError(StoreError):
    """The generation was replaced, or the store has lost it."""

    def __init__(self) -> None:
        super().__init__("The store has lost a part of the graph, or another load has replaced it. Run: agcn load")


class WriteRefusedError(StoreError):
    """The write was refused before any of it was sent, so it has no effect."""


class LostWritesError(StoreError):
    """A cursor moved backwards during a write, as after a failover."""

    def __init__(self) -> None:
        super().__init__("The store lost its latest writes during this one.")
