"""The response models of an explanation. Class names and descriptions are public: see `/openapi.json`."""

from pydantic import BaseModel, Field

MAX_EXPLANATION_PATHS = 5  # The maximum number of paths in one explanation.


class PathNode(BaseModel):
    type: str
    id: str | None = Field(description="Null for a node that was deleted.")


class PathEdge(BaseModel):
    kind: str
    time: str | None


class SharedValue(BaseModel):
    name: str = Field(description="An edge attribute, or `day` for the day in UTC.")
    value: str | float | None = Field(description="Null where the store no longer has the value's text.")
    edges: list[int] = Field(description="The places in `edges` of the adjacent edges that hold it.")


class Path(BaseModel):
    nodes: list[PathNode] = Field(description="From the source to the candidate.")
    edges: list[PathEdge] = Field(description="Edge i joins nodes i and i + 1.")
    shared: list[SharedValue]


class HistoryShare(BaseModel):
    type: str
    id: str
    share: float = Field(description="From 0 to 1. The shares sum to 1, unless no node raises the score.")
    score_without: float = Field(description="The score without this node's message.")


class Explanation(BaseModel):
    """The evidence that the model saw, and the share of the score that each history item accounts for."""

    path_count: int = Field(description="All paths of length 1 to 3 in the records that scoring reads.")
    paths: list[Path] = Field(description=f"The strongest {MAX_EXPLANATION_PATHS}, strongest first.")
    history: list[HistoryShare] | None = Field(
        default=None,
        description="The source's history, greatest share first. Null unless a history network gave the score.",
    )
    rules: list[str] = Field(
        default=[], description="What moved the item: blend, boost.N, diversity, max_per.NAME, explore or pin."
    )
