"""What other projects call our tensors. Keys are our names; {} is a layer's number.

An entry that names a module covers its weight and bias. Three names stand for queries, keys and values.
"""

Names = dict[str, str | tuple[str, ...]]
VQA_ANSWERS = 3129


def _stack(ours: str, blocks: str, norm: str, layers: dict[str, str]) -> Names:
    return {f"{ours}.norm": norm, **{f"{ours}.blocks.{{}}.{a}": f"{blocks}.{{}}.{b}" for a, b in layers.items()}}


def _timm_stack(ours: str, blocks: str, norm: str) -> Names:
    layers = {"attention_norm": "norm1", "qkv": "attn.qkv", "projection": "attn.proj"}
    layers |= {"mlp_norm": "norm2", "up": "mlp.fc1", "down": "mlp.fc2"}
    return _stack(ours, blocks, norm, layers)


def _hugging_face_stack(ours: str, blocks: str, norm: str) -> Names:
    layers = {"attention_norm": "layernorm_before", "projection": "attention.output.dense"}
    layers |= {"mlp_norm": "layernorm_after", "up": "intermediate.dense", "down": "output.dense"}
    qkv = tuple(f"{blocks}.{{}}.attention.attention.{part}" for part in ("query", "key", "value"))
    return {**_stack(ours, blocks, norm, layers), f"{ours}.blocks.{{}}.qkv": qkv}


def _positions(ours: str, prefix: str, time: str, place: str, modality: str) -> Names:
    names = {"time": time, "place": place, "modality": modality}
    return {f"{ours}.positions.{a}": prefix + b for a, b in names.items()}


def _matching_head(ours: str, theirs: str) -> Names:
    return {f"{ours}.pooler": f"{theirs}.pooler.dense", f"{ours}.out": f"{theirs}.fc"}


def authors_classifier(theirs: str) -> Names:
    layers = {"pooler": "0.dense", "hidden": "1", "norm": "2", "out": "4"}
    return {f"classifier.{a}": f"{theirs}.{b}" for a, b in layers.items()}


_AUDIO = "decoder.modalities.audio"
_VIDEO = "decoder.modalities.video"
_AUDIO_TABLES = "pos_embed_a", "freq_embed", "type_embed_a"
_VIDEO_TABLES = "temporal_embed", "pos_embed_v", "type_embed_v"

_TIMM_STACKS: Names = {
    "cls_token": "cls_token",
    **_timm_stack("encoder", "blocks", "norm"),
    "decoder.bridge": "decoder_embed",
    **_timm_stack("decoder.transformer", "decoder_blocks", "decoder_norm"),
}

AUTHORS: Names = {
    **_TIMM_STACKS,
    "audio_embedding": "patch_embed_a.proj",
    "video_embedding": "patch_embed_v.proj",
    **_positions("audio_embedding", "", *_AUDIO_TABLES),
    **_positions("video_embedding", "", *_VIDEO_TABLES),
    **_positions(_AUDIO, "decoder_", *_AUDIO_TABLES),
    **_positions(_VIDEO, "decoder_", *_VIDEO_TABLES),
    f"{_AUDIO}.mask_token": "mask_token_a",
    f"{_VIDEO}.mask_token": "mask_token_v",
    f"{_AUDIO}.head": "mae_score_audio.decoder",
    f"{_VIDEO}.head": "mae_score_video.decoder",
    **_matching_head("matching_head", "matching_score"),
    **_matching_head("ranking_head", "rank_output"),
    **authors_classifier("classifier"),
    "text_embedding.words": "text_embeddings.word_embeddings",
    "text_embedding.places": "text_embeddings.position_embeddings",
    "text_embedding.types": "text_embeddings.token_type_embeddings",
    "text_embedding.norm": "text_embeddings.LayerNorm",
    "word_head.hidden": "mlm_score.transform.dense",
    "word_head.norm": "mlm_score.transform.LayerNorm",
    "word_head.out.weight": "mlm_score.decoder.weight",
    "word_head.out.bias": "mlm_score.bias",
}

HUGGING_FACE_TVLT: Names = {
    "cls_token": "tvlt.cls_embedding",
    "audio_embedding": "tvlt.audio_embeddings.patch_embeddings.projection",
    "video_embedding": "tvlt.pixel_embeddings.patch_embeddings.projection",
    **_positions("audio_embedding", "tvlt.audio_embeddings.", *_AUDIO_TABLES),
    **_positions("video_embedding", "tvlt.pixel_embeddings.", *_VIDEO_TABLES),
    **_hugging_face_stack("encoder", "tvlt.encoder.layer", "tvlt.layernorm"),
    "decoder.bridge": "encoder_to_decoder",
    **_hugging_face_stack("decoder.transformer", "decoder.decoder_layers", "decoder.layernorm"),
    **_positions(_AUDIO, "decoder_", "audio_pos_embed", "freq_embed", "audio_type_embed"),
    **_positions(_VIDEO, "decoder_", "temporal_embed", "pixel_pos_embed", "pixel_type_embed"),
    f"{_AUDIO}.mask_token": "audio_mask_token",
    f"{_VIDEO}.mask_token": "pixel_mask_token",
    f"{_AUDIO}.head": "audio_mae_head.decoder",
    f"{_VIDEO}.head": "pixel_mae_head.decoder",
    **_matching_head("matching_head", "matching_head"),
    "classifier.hidden": "classifier.0",
    "classifier.norm": "classifier.1",
    "classifier.out": "classifier.3",
}

# timm's ViT, and the original MAE, which adds a decoder to it.
TIMM: Names = {
    **_TIMM_STACKS,
    "video_embedding": "patch_embed.proj",
    "video_embedding.positions.place": "pos_embed",
    f"{_VIDEO}.positions.place": "decoder_pos_embed",
    f"{_VIDEO}.mask_token": "mask_token",
    f"{_VIDEO}.head": "decoder_pred",
}

# ViT and MAE.
HUGGING_FACE_VIT: Names = {
    "cls_token": "vit.embeddings.cls_token",
    "video_embedding": "vit.embeddings.patch_embeddings.projection",
    "video_embedding.positions.place": "vit.embeddings.position_embeddings",
    **_hugging_face_stack("encoder", "vit.encoder.layer", "vit.layernorm"),
    "decoder.bridge": "decoder.decoder_embed",
    **_hugging_face_stack("decoder.transformer", "decoder.decoder_layers", "decoder.decoder_norm"),
    f"{_VIDEO}.positions.place": "decoder.decoder_pos_embed",
    f"{_VIDEO}.mask_token": "decoder.mask_token",
    f"{_VIDEO}.head": "decoder.decoder_pred",
}

_SIGLIP_LAYERS = {"attention_norm": "layer_norm1", "projection": "self_attn.out_proj"}
_SIGLIP_LAYERS |= {"mlp_norm": "layer_norm2", "up": "mlp.fc1", "down": "mlp.fc2"}

SIGLIP: Names = {
    "video_embedding": "vision_model.embeddings.patch_embedding",
    "video_embedding.positions.place": "vision_model.embeddings.position_embedding.weight",
    **_stack("encoder", "vision_model.encoder.layers", "vision_model.post_layernorm", _SIGLIP_LAYERS),
    "encoder.blocks.{}.qkv": tuple(f"vision_model.encoder.layers.{{}}.self_attn.{part}_proj" for part in "qkv"),
}

IMAGE_MODELS = TIMM, HUGGING_FACE_VIT, SIGLIP

# What transformers 5 calls a ViT's or an MAE's tensors, in memory or in what it saves, and what version 4 did.
TRANSFORMERS_5 = {
    r"^decoder\.decoder_encoder\.layer\.": "decoder.decoder_layers.",
    r"^vit\.layers\.": "vit.encoder.layer.",
    r"\.attention\.q_proj\.": ".attention.attention.query.",
    r"\.attention\.k_proj\.": ".attention.attention.key.",
    r"\.attention\.v_proj\.": ".attention.attention.value.",
    r"\.attention\.o_proj\.": ".attention.output.dense.",
    r"\.mlp\.fc1\.": ".intermediate.dense.",
    r"\.mlp\.fc2\.": ".output.dense.",
}
