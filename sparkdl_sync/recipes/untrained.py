"""Fetches a pretrained model in the form of an exported one, so that it gives embeddings with no training."""

from __future__ import annotations

import safetensors.torch
from torch import nn

from sparkdl_sync.columns.schema import Schema, names_of
from sparkdl_sync.columns.text import TOKENIZER, TextColumn
from sparkdl_sync.config.resolve import resolve
from sparkdl_sync.console import say
from sparkdl_sync.errors import UsageError
from sparkdl_sync.extras import loaded_model, required
from sparkdl_sync.formats.encoding_files import TRANSFORMER
from sparkdl_sync.formats.model_card import Embedding, Exported, ModelCard, Preprocessing
from sparkdl_sync.recipes.images import pretrained as image_models
from sparkdl_sync.recipes.images.recipe import ImageRecipe
from sparkdl_sync.recipes.text import pretrained as text_models
from sparkdl_sync.recipes.text.columns import text_column
from sparkdl_sync.recipes.text.model import config_of
from sparkdl_sync.recipes.text.pooled import Pooling
from sparkdl_sync.recipes.text.recipe import TextRecipe
from sparkdl_sync.sources.table import Table
from sparkdl_sync.storage import locate


class _Encoder(TextRecipe):
    """A text model with no training, which has never been told its column."""

    def stored_model(self, exported: Exported) -> nn.Module:
        config = config_of(exported.files[TRANSFORMER], exported.files[TOKENIZER])
        model: nn.Module = required("transformers").AutoModel.from_config(config, trust_remote_code=False)
        return model

    def scored_columns(self, table: Table) -> list[str]:
        return [text_column(table, (), table.names, "column")]


def fetch(name: str, weights: str | None = None) -> Exported:
    """Fetch a timm model of images by its name, or a Hugging Face model of text by its name or its folder."""
    import timm

    plain = name.removeprefix("timm/")
    # timm would take all after the first dot of a folder's name for a tag.
    if plain != name or ("/" not in name and timm.is_model(name)):
        return _of_images(plain, weights)
    if weights:
        raise UsageError(f"weights is for a timm model, and {name} is none. Give a text model's folder as its name.")
    return _of_text(name)


def _of_images(name: str, weights: str | None) -> Exported:
    import timm

    own = image_models.preprocessing(resolve("finetune", {"model": name}))
    settings = resolve("finetune", {"model": name} | own).image
    model = timm.create_model(name, pretrained=False, num_classes=0)
    given = image_models.read_weights(name, locate(weights) if weights else None)
    wanted = model.state_dict()
    if misfits := [key for key in wanted if key not in given or given[key].shape != wanted[key].shape]:
        raise UsageError(f"The weights do not fit {name}, at {misfits[0]}. Give the name of their architecture.")
    model.load_state_dict(given, strict=False)
    schema = Schema.of_images(()).changed(label=None)
    card = ModelCard(
        kind=ImageRecipe.kind,
        architecture=name,
        library="timm",
        schema=schema,
        preprocessing=Preprocessing.of(schema, settings, has_transform=False),
        embedding=Embedding(layer=""),
    )
    return Exported(ImageRecipe(), card, _saved(model))


def _of_text(name: str) -> Exported:
    say(f"Fetching the weights of {name}.")
    with text_models.opened(name) as source:
        encoder, found = loaded_model(required("transformers").AutoModel, source, output_loading_info=True)
        if encoder.main_input_name != "input_ids" or encoder.config.is_encoder_decoder:
            raise UsageError(f"{name} is no encoder of text. For images, give a timm model, such as resnet18.a1_in1k.")
        text_models.require_whole(name, found["missing_keys"])
        pooling = text_models.pooling(name, source) or Pooling()
        pooling.require_supported()
        tokenizer = text_models.tokenizer_file(name, source, max_tokens=None)
    schema = Schema(layout="single", features=(TextColumn(**names_of("text", "text", 0), file=TOKENIZER),))
    card = ModelCard(
        kind=TextRecipe.kind,
        architecture=name,
        library="transformers",
        schema=schema,
        embedding=Embedding(),
    )
    files = {TOKENIZER: tokenizer, TRANSFORMER: text_models.described(encoder.config, pooling)}
    return Exported(_Encoder(), card, _saved(encoder.float()), files=files)


def _saved(model: nn.Module) -> bytes:
    return safetensors.torch.save({name: tensor.contiguous().clone() for name, tensor in model.state_dict().items()})
