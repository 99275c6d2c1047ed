"""Bring the `run.json` of an earlier release to today's form. Nothing else in jbert knows how those differed."""

from typing import Any

from jbert.data.labelled.columns import FIELDS, TEXT_ALONE

_LAST_READING_WITHOUT_BLOCKS = 2


def migrate(record: dict[str, Any]) -> dict[str, Any]:
    """Return the record as this release would have written it."""
    record = record if "reading" in record else _with_reading(record)
    config = record["config"]
    if (task := _earlier_task(config)) and "task" not in (pretrain := config.get("pretrain", {})):
        return record | {"config": config | {"pretrain": pretrain | {"task": task}}}
    return record


def _earlier_task(config: dict[str, Any]) -> str | None:
    """Return the pre-training task that a config had when its other keys decided that. None means fine-tuning."""
    model, pretrain = config.get("model", {}), config.get("pretrain", {})
    if config.get("finetune", {}).get("task"):
        return None
    if model.get("decoder_layers"):
        return (
            "span_corruption" if model.get("relative_buckets") and not config["data"].get("directions") else "seq2seq"
        )
    holds = {
        "lm": model.get("causal"),
        "plm": model.get("layer_type") == "relative",
        "electra": pretrain.get("generator_size"),
        "distill": pretrain.get("teacher") and (pretrain["soft_weight"] or pretrain["cosine_weight"]),
    }
    return next(filter(holds.get, holds), "mlm")


def _with_reading(record: dict[str, Any]) -> dict[str, Any]:
    config = _without_data_versions(record["config"])
    data, finetune, optimizer = (config.setdefault(section, {}) for section in ("data", "finetune", "optimizer"))
    reading = record["config"].get("data", {}).get("version", 1)
    migrated = record | {"config": config, "reading": reading, "first_reading": reading}
    if shipped := record.get("shipped_configs"):
        migrated["shipped_configs"] = _without_data_versions(shipped)

    # These runs never read in blocks, however large their store.
    model = config.get("model", {})
    translates = model.get("decoder_layers") and (data.get("directions") or not model.get("relative_buckets"))
    if reading <= _LAST_READING_WITHOUT_BLOCKS and not (finetune.get("task") or translates):
        data["order"] = data.get("order") or "random"

    # A steady stretch that reached past the run's end simply ended with it.
    warmup = optimizer.get("warmup_fraction", 0)
    if optimizer.get("long_learning_rate") is not None:
        warmup = max(warmup, optimizer["long_warmup_fraction"])
    if round(warmup + optimizer.get("steady_fraction", 0), 9) > 1:
        optimizer["steady_fraction"] = 1 - warmup

    # The first reading recorded no columns but those that the config named.
    if reading == 1 and finetune.get("task"):
        named = {field: data[field] for field in FIELDS if data.get(field)}
        if data.get("text_field") or data.get("pair_field"):
            named["pairs"] = bool(data.get("pair_field"))
        migrated["inputs"] = named | TEXT_ALONE | record.get("inputs", {})
    return migrated


def _without_data_versions(values: dict[str, Any], section: str = "") -> dict[str, Any]:
    """Copy nested or dotted keys, without `data.version`."""
    return {
        key: _without_data_versions(value, key) if isinstance(value, dict) else value
        for key, value in values.items()
        if not f"{section}.{key}".endswith("data.version")
    }
