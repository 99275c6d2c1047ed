"""One file for each model family: which shapes it has, and how Hugging Face names its settings and its tensors."""

import dataclasses

from jbert.config import Architecture
from jbert.errors import UserError
from jbert.families import (
    albert,
    bart,
    bert,
    ctrl,
    distilbert,
    electra,
    gpt,
    gpt2,
    longformer,
    marian,
    modernbert,
    mpnet,
    reformer,
    roberta,
    t5,
    xlnet,
)
from jbert.families.family import Family

FAMILIES = {
    family.model_type: family
    for family in (
        bert.FAMILY,
        distilbert.FAMILY,
        roberta.FAMILY,
        roberta.XLM_FAMILY,
        roberta.CAMEMBERT_FAMILY,
        albert.FAMILY,
        electra.FAMILY,
        longformer.FAMILY,
        modernbert.FAMILY,
        mpnet.FAMILY,
        gpt2.FAMILY,
        gpt.FAMILY,
        ctrl.FAMILY,
        reformer.FAMILY,
        xlnet.FAMILY,
        marian.FAMILY,
        bart.FAMILY,
        t5.FAMILY,
    )
}


def family_named(name: str) -> Family:
    if name not in FAMILIES:
        raise UserError(f"There is no family {name}. Choose from: {', '.join(sorted(FAMILIES))}.")
    return FAMILIES[name]


def family_of(config: Architecture) -> Family:
    """The one that the config names, or else the first that has its shape. jbert can give any the mean pooling."""
    candidates = [family_named(config.family)] if config.family else list(FAMILIES.values())
    for pooling in (config.pooling, *(("cls", "last") if config.pooling == "mean" else ())):
        for family in candidates:
            if not family.unsupported_setting(dataclasses.replace(config, pooling=pooling)):
                return family
    family = next((own for own in candidates if own.is_of_kind(config)), candidates[0])
    key, value = family.unsupported_setting(config) or ("", None)
    spelt = ",".join(map(str, value)) if isinstance(value, tuple) else value
    raise UserError(
        f"Transformers has no {family.model_type} with this model.{key}, so the model could not be exported. "
        f"Set model.{key}={spelt}, or choose another model.family."
    )


def keeps_pooling(config: Architecture) -> bool:
    """Whether Transformers can pool as this model does."""
    return not family_of(config).unsupported_setting(config)


def moved_to(config: Architecture, name: str) -> Architecture:
    """The shape with another family's traits. `jbert.models.derive` makes the weights follow."""
    return dataclasses.replace(config, family=name, **family_named(name).traits)
