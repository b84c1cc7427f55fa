"""A group of trajectories and its result as JSON, between `RewardClient` and the service."""

import base64
from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from ..criteria import MAX_RUBRIC_SIZE, Criteria, Criterion
from ..rewards import Group, GroupScores
from ..trajectory import SplitText, Step, Trajectory, as_frame, as_step
from ..usage import Usage
from ..verifier import Explanation

FORMAT_VERSION = 1
TOKEN_VARIABLE = "LLMV_SERVICE_TOKEN"


def group_to_json(group: Group) -> dict[str, Any]:
    """A frame is sent once, though every completion of a group may show it."""
    pictures: dict[str, Any] = {}

    def written(step: Any) -> Any:
        if isinstance(shown := as_step(step), str):
            return shown
        for each in (each for each in shown if each.digest not in pictures):
            pictures[each.digest] = {"shape": each.pixels.shape, "pixels": base64.b64encode(each.pixels.data).decode()}
        return [[each.digest, each.camera] for each in shown]

    members = [
        {
            **{name: getattr(each, name) for name in ("task", "reference", "evidence")},
            **{name: None if (it := getattr(each, name)) is None else bool(it) for name in ("success", "terminated")},
            "steps": list(map(written, each.steps)),
            "context": list(map(written, each.context)) if isinstance(each, SplitText) else None,
            "criteria": each.criteria and asdict(each.criteria),
        }
        for each in group
    ]
    return {"group": members, "pictures": pictures}


def group_from_json(body: Mapping[str, Any]) -> list[Trajectory]:
    pictures = {
        name: as_frame(np.frombuffer(base64.b64decode(each["pixels"]), np.uint8).reshape(each["shape"]))
        for name, each in body["pictures"].items()
    }

    def read(step: Any) -> Step:
        if isinstance(step, str):
            return step
        return as_step([replace(pictures[name], camera=camera and str(camera)) for name, camera in step])

    group: list[Trajectory] = []
    for given in body["group"]:
        fields = given | {"steps": list(map(read, given["steps"])), "criteria": _criteria(given["criteria"])}
        context = fields.pop("context")
        group.append(
            Trajectory(**fields) if context is None else SplitText(**fields, context=tuple(map(read, context)))
        )
    return group


def _criteria(given: Any) -> Criteria | None:
    if given is None:
        return None
    if len(given["items"]) > MAX_RUBRIC_SIZE:
        raise ValueError(f"a rubric needs 1 to {MAX_RUBRIC_SIZE} criteria, not {len(given['items']):,}")
    items = [Criterion(str(e["id"]), str(e["name"]), str(e["description"]), e["weight"]) for e in given["items"]]
    return Criteria(tuple(items), str(given["note"]))


def result_to_json(result: GroupScores) -> dict[str, Any]:
    """A score that was not read is null, since JSON has no NaN."""
    lists = {
        name: [None if each is None else each.tolist() for each in getattr(result, name)]
        for name in ("rewards", "progress", "unweighted")
    }
    return asdict(result) | lists | {"scores": [None if np.isnan(each) else each for each in result.scores.tolist()]}


def result_from_json(given: dict[str, Any]) -> GroupScores:
    fields: dict[str, Any] = given | {
        name: [None if each is None else np.array(each, dtype=float) for each in given[name]]
        for name in ("rewards", "progress", "unweighted")
    }
    fields["explanations"] = [each and Explanation(**each) for each in given["explanations"]]
    fields["scores"], fields["usage"] = np.array(given["scores"], dtype=float), Usage(**given["usage"])
    return GroupScores(**fields)


def checked_token(token: str) -> str:
    """An HTTP library would quote a token that it cannot send in its error."""
    if not (token.isascii() and token.isprintable()):
        raise ValueError(f"{TOKEN_VARIABLE} may hold only printable ASCII")
    return token
