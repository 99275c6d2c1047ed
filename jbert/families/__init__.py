"""The families of models: which shapes each has, and how Hugging Face names its settings and its tensors."""

import dataclasses

from jbert.config import Architecture
from jbert.errors import UserError
from jbert.families import albert, bart, bert, distilbert, electra, gpt2, modernbert, reformer, roberta, t5, xlnet
from jbert.families.family import Family

FAMILIES = {
    family.model_type: family
    for family in (
        bert.FAMILY,
        distilbert.FAMILY,
        roberta.FAMILY,
        roberta.XLM_ROBERTA,
        roberta.CAMEMBERT,
        albert.FAMILY,
        electra.FAMILY,
        roberta.LONGFORMER,
        modernbert.FAMILY,
        roberta.MPNET,
        gpt2.FAMILY,
        gpt2.GPT,
        gpt2.CTRL,
        reformer.FAMILY,
        xlnet.FAMILY,
        bart.MARIAN,
        bart.FAMILY,
        t5.FAMILY,
    )
}


def family_named(name: str) -> Family:
    if name not in FAMILIES:
        raise UserError(f"There is no family {name}. Choose from: {', '.join(sorted(FAMILIES))}.")
    return FAMILIES[name]


def family_of(config: Architecture) -> Family:
    """Return the family that the config names, or else the first with its shape. Any may have mean pooling."""
    candidates = [family_named(config.family)] if config.family else list(FAMILIES.values())
    for pooling in (config.pooling, *(("cls", "last") if config.pooling == "mean" else ())):
        for family in candidates:
            if not family.unsupported_setting(dataclasses.replace(config, pooling=pooling)):
                return family
    family = next((candidate for candidate in candidates if candidate.is_of_kind(config)), candidates[0])
    key, value = family.unsupported_setting(config) or ("", None)
    spelt = ",".join(map(str, value)) if isinstance(value, tuple) else value
    raise UserError(
        f"Transformers has no {family.model_type} with this model.{key}, so the model could not be exported. "
        f"Set model.{key}={spelt}, or choose another model.family."
    )


def keeps_pooling(config: Architecture) -> bool:
    """Return whether Transformers can pool as this model does."""
    return not family_of(config).unsupported_setting(config)


def moved_to(config: Architecture, name: str) -> Architecture:
    """Return the shape with another family's traits. `jbert.models.derive` makes the weights follow."""
    return dataclasses.replace(config, family=name, **family_named(name).traits)
