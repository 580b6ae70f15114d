from tests.fuzz import (
    adapters,
    folders,
    gguf_files,
    pictures,
    sentence_files,
    stores,
    texts,
    towers,
    vocabularies,
    weights,
)

TARGETS = {
    target.__name__: target
    for target in (
        texts.tool_calls,
        texts.event_streams,
        texts.prompt_files,
        texts.batch_inputs,
        texts.traffic_logs,
        folders.checkpoints,
        folders.families,
        folders.packed_weights,
        folders.prefix_caches,
        folders.quantized_models,
        weights.quantized_safetensors,
        weights.pickles,
        adapters.adapters,
        folders.drafters,
        folders.hidden_states,
        folders.comparisons,
        folders.training_runs,
        gguf_files.gguf_bytes,
        gguf_files.gguf_settings,
        vocabularies.tokenizers,
        sentence_files.sentence_modules,
        towers.vision_settings,
        pictures.image_files,
        pictures.image_messages,
        stores.ollama_manifests,
        stores.download_records,
    )
}
