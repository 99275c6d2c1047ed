"""Assemble a fine-tuning run from its config and labelled examples."""

import dataclasses
import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

from jax.sharding import Mesh

from jbert import sharding
from jbert.api.attention import choose_kernel
from jbert.api.predictor import Predictor, decide
from jbert.api.run import Run, checked_compiler
from jbert.api.splits import Splits
from jbert.config import Config, ModelConfig
from jbert.config.sections import Kernel
from jbert.data.example_rows import ExampleRows, steps_per_epoch
from jbert.errors import UserError
from jbert.model.sizes import encoder_flops_per_token
from jbert.tasks import TASKS
from jbert.tasks.finetune import FinetuneTask
from jbert.tokenizer import Tokenizer
from jbert.training.loop import Stage
from jbert.training.phases import Phase
from jbert.training.step import Trainer
from jbert.types import Params

# The smaller the model, the higher the rate and the longer the run that it wants: up to this width, this rate.
_RATES = {128: 3e-4, 256: 1e-4, 512: 5e-5, 768: 3e-5}
_LARGE_RATE, _FEATURES_RATE = 2e-5, 3e-3
_EPOCHS, _SMALL_EPOCHS, _BASE_WIDTH = 3, 4, 768


def default_rate(model: ModelConfig) -> float:
    return next((rate for width, rate in _RATES.items() if model.hidden <= width), _LARGE_RATE)


def assemble(
    config: Config, splits: Splits, tokenizer: Tokenizer, mesh: Mesh, earlier_kernels: Mapping[int, Kernel]
) -> Run:
    kind, seq_len = TASKS[str(config.finetune.task)], config.train.seq_len
    _check_layers(config)
    finetune = kind.settle(config.finetune, splits.given_for_training)
    platform = mesh.devices.flat[0].platform
    precision = config.model.precision or sharding.default_precision(platform)
    plain = dataclasses.replace(config.model, precision=precision, attention="xla", scan=platform != "cpu", remat="off")
    judge = kind(plain, finetune, tokenizer, seq_len)  # predicts at lengths that a kernel may not take
    for examples in splits.held_out.values():
        judge.check(examples)
    units = judge.units(splits.train)
    judge.tell_notes()
    config = _settled(dataclasses.replace(config, finetune=finetune), judge, len(units))

    rows = ExampleRows(units, kind.name, config.train.batch_size, config.train.last_step, config.seed)
    kernels = choose_kernel(dataclasses.replace(plain, attention=config.model.attention), platform, 128).ranked
    attention_cost = encoder_flops_per_token(plain, 1) / encoder_flops_per_token(plain, 0) - 1
    unit = sharding.row_shards(mesh) * (config.train.micro_batches or 1)
    shape = rows.lay_out(unit, 128 if "splash" in kernels else 8, attention_cost)
    phase, predictor = Phase(0, config.train.last_step, shape.length, shape.rows), Predictor(judge, mesh)
    compiler = checked_compiler(
        config, lambda model: kind(model, finetune, tokenizer, seq_len), tokenizer.size, mesh, [phase], earlier_kernels
    )

    def evaluate(_: Trainer, params: Params) -> dict[str, float]:
        line: dict[str, float] = {}
        for number, (name, examples) in enumerate(splits.held_out.items()):
            figures = judge.score(examples, decide(judge, examples, [predictor(params, examples)])).figures
            prefixes = ["eval"] * (number == 0) + [f"eval/{name}"] * (len(splits.held_out) > 1)
            line |= {f"{prefix}/{key}": value for prefix in prefixes for key, value in figures.items()}
        return line

    steps, tokens = config.train.last_step, sum(len(sequence.ids) for unit in units for sequence in unit)
    epochs = steps / steps_per_epoch(len(units), config.train.batch_size)
    fill = tokens * epochs / (steps * shape.rows * shape.length)
    summary = [
        ("objective", _objective(config)),
        (
            "steps",
            f"{steps:,} of {config.train.batch_size} sequences, in {shape.rows} x {shape.length} ({fill:.0%} full)",
        ),
        ("examples", f"{len(splits.train):,} ({len(units):,} sequences, {tokens:,} tokens), {epochs:.3g} epochs"),
        *(("held out", f"{name}: {len(examples):,} examples") for name, examples in splits.held_out.items()),
    ]
    return Run(
        config=config,
        tokenizer=tokenizer,
        network=judge.network,
        compiler=compiler,
        stages=[Stage(phase, rows, evaluate)],
        summary=summary,
        training_data=[_digest(splits.train)],
        held_out_data=list(map(_digest, splits.held_out.values())),
    )


def _check_layers(config: Config) -> None:
    layers, finetune = config.model.layers, config.finetune
    if (finetune.frozen_layers or 0) > layers:
        raise UserError(f"finetune.frozen_layers={finetune.frozen_layers} is too many. Set it to {layers} or fewer.")
    if config.model.layer_groups and (finetune.frozen_layers not in (None, 0, layers) or finetune.layer_decay != 1):
        raise UserError(
            "The model's layers share their parameters, so they cannot be treated apart. "
            f"Leave finetune.layer_decay at 1, and set finetune.frozen_layers to 0, {layers} or None."
        )
    if not all(-layers - 1 <= layer <= layers for layer in finetune.feature_layers):
        raise UserError(
            f"The model has {layers} layers. Keep finetune.feature_layers between {-layers - 1} and {layers}."
        )


def _settled(config: Config, task: FinetuneTask[Any], units: int) -> Config:
    finetune, train = config.finetune, config.train
    if finetune.metric not in (None, *task.metrics()):
        raise UserError(f"finetune.metric cannot be {finetune.metric} here. Choose from: {', '.join(task.metrics())}.")
    epoch = steps_per_epoch(units, train.batch_size)
    epochs = finetune.epochs or (_SMALL_EPOCHS if config.model.hidden < _BASE_WIDTH else _EPOCHS)
    steps = train.steps or max(round(epochs * epoch), 1)
    rate = config.optimizer.learning_rate
    if rate is None:
        rate = _FEATURES_RATE if finetune.feature_layers else default_rate(config.model)
    # After each epoch; but an epoch of a few examples is not worth a checkpoint.
    every = epoch * max(steps // epoch // 10, 1)
    return dataclasses.replace(
        config,
        finetune=dataclasses.replace(finetune, metric=finetune.metric or task.metrics()[0]),
        optimizer=dataclasses.replace(config.optimizer, learning_rate=rate),
        train=dataclasses.replace(train, steps=steps, eval_every=min(train.eval_every, every), long_fraction=0),
    )


def _objective(config: Config) -> str:
    finetune = config.finetune
    parts = [
        f"{finetune.task}",
        f"{len(finetune.labels)} label(s): {', '.join(finetune.labels[:12])}" * bool(finetune.labels),
    ]
    if finetune.feature_layers:
        parts.append(f"on frozen layers {', '.join(map(str, finetune.feature_layers))}")
    elif finetune.frozen_layers is not None:
        parts.append(f"with the embeddings and {finetune.frozen_layers} layer(s) frozen")
    return "; ".join([*filter(None, parts), f"the best checkpoint is chosen by {finetune.metric}"])


def _digest(examples: Sequence[Any]) -> str:
    digest = hashlib.sha256()
    for example in examples:
        digest.update(ascii([value for name, value in example._asdict().items() if name != "place"]).encode())
    return digest.hexdigest()[:24]
