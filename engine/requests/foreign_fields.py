"""The request fields of OpenAI, vLLM and transformers that would change an answer, and that spd does not apply."""

from typing import Any

_FIELDS = """
    audio bad_words_ids begin_suppress_tokens cache_implementation dola_layers exponential_decay_length_penalty
    extra_args extra_body force_words_ids forced_bos_token_id forced_eos_token_id functions generation_config
    generation_kwargs grammar guided_decoding json_schema logits_processors logprob_token_ids lora_request max_length
    max_time mm_processor_kwargs multi_modal_data output_attentions output_hidden_states output_logits output_scores
    parameters prompt_embeds return_tokens_as_token_ids sampling sampling_params
    sequence_bias structural_tag suffix suppress_tokens token_healing top_h use_beam_search
    vllm_xargs watermarking_config echo eos_token_id renormalize_logits
"""
# Each field, with the values besides null at which it asks for nothing.
UNAPPLIED: dict[str, tuple[Any, ...]] = dict.fromkeys(_FIELDS.split(), (False, "", [], {})) | {
    "eos_token_id": (), "forced_bos_token_id": (), "forced_eos_token_id": (),
    "web_search_options": (), "add_special_tokens": (),
    "best_of": (1,), "num_beams": (1,), "num_beam_groups": (1,), "length_penalty": (1,), "typical_p": (1,),
    "guidance_scale": (1,), "encoder_repetition_penalty": (1,),
    "min_length": (0,), "no_repeat_ngram_size": (0,), "encoder_no_repeat_ngram_size": (0,), "epsilon_cutoff": (0,),
    "eta_cutoff": (0,), "diversity_penalty": (0,), "penalty_alpha": (0,),
    "detokenize": (True,), "spaces_between_special_tokens": (True,), "truncation_side": ("left",),
    "modalities": (["text"], []), "verbosity": ("medium",), "function_call": ("none", "auto"),
}  # fmt: skip


def is_unapplied(name: str, value: Any) -> bool:
    """Whether a request that has this field asks for something that it would not get."""
    return name in UNAPPLIED and value is not None and value not in UNAPPLIED[name]
