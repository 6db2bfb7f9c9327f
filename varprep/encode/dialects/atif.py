"""The Agent Trajectory Interchange Format, as in `harbor.models.trajectories`. A step holds its own results."""

from varprep.encode.records.keys import Fields, as_parts, drop, lift, put, rename

COLUMNS = ("agent",)
SIGNS_OF_A_REQUEST = ("schema_version",)
_ROLES = {"system": "system", "user": "user", "agent": "assistant"}


def request(fields: Fields) -> None:
    if not str(fields.get("schema_version")).startswith("ATIF"):
        return
    rename(fields, "messages", "steps")
    drop(fields, "notes", "extra", "continued_trajectory_ref")
    if isinstance(agent := fields.get("agent"), dict):
        put(fields, "tools", agent.get("tool_definitions") or [])
        known = ("name", "version", "model_name", "tool_definitions", "extra")
        fields["agent"] = {key: value for key, value in agent.items() if key not in known}


def message(fields: Fields) -> None:
    if "role" in fields or "message" not in fields or str(fields.get("source")) not in _ROLES:
        return
    fields["role"] = _ROLES[fields.pop("source")]
    drop(fields, "extra", "reasoning_effort")
    if fields.pop("is_copied_context", False) is True:  # the format asks that such steps are not trained
        put(fields, "weight", 0)
    parts = as_parts(fields.pop("message"))
    if isinstance(fields.get("tool_calls"), list):
        parts += [_with_type("tool_call", call) for call in fields.pop("tool_calls")]
    if isinstance(observation := fields.get("observation"), dict) and isinstance(observation.get("results"), list):
        parts += [_with_type("tool_result", result) for result in observation["results"]]
        fields["observation"] = {key: value for key, value in observation.items() if key != "results"}
        lift(fields, "observation")
    put(fields, "content", parts)


def _with_type(kind: str, item: object) -> object:
    if not isinstance(item, dict):
        return item
    return {"type": kind} | {k: value for k, value in item.items() if k not in ("extra", "subagent_trajectory_ref")}


def part(fields: Fields) -> None:
    if "function_name" in fields:
        rename(fields, "name", "function_name")
        rename(fields, "id", "tool_call_id")
    rename(fields, "tool_call_id", "source_call_id")
