"""Every family of causal language models that transformers can build small."""

from contextlib import suppress

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

_SIZES = {
    257: "vocab_size vocab_size_per_layer_input",
    32: "hidden_size d_model n_embd embed_dim emb_dim word_embed_proj_dim lru_width attention_hidden_size"
    " intermediate_size ffn_dim n_inner dff decoder_ffn_dim ffn_hidden_size moe_intermediate_size"
    " shared_expert_intermediate_size shared_intermediate_size intermediate_size_mlp dense_intermediate_size",
    16: "head_dim kv_lora_rank q_lora_rank v_head_dim mamba_d_head linear_key_head_dim linear_value_head_dim",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim state_size mamba_d_state chunk_size mamba_chunk_size"
    " hidden_size_per_layer_input",
    4: "num_hidden_layers n_layer n_layers num_layers decoder_layers num_experts num_local_experts n_routed_experts"
    " mamba_n_heads",
    2: "num_attention_heads n_head n_heads num_heads decoder_attention_heads num_key_value_heads num_experts_per_tok"
    " linear_num_key_heads linear_num_value_heads",
    1: "n_group topk_group n_groups mamba_n_groups",
    0: "num_kv_shared_layers",
}
SMALL = {name: size for size, names in _SIZES.items() for name in names.split()}
_ALSO = {
    "mamba2": {"num_heads": 4},
    "lfm2": {"full_attn_idxs": [1, 3]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
}
_MOST_WEIGHTS = 3_000_000


def small_model(family):
    """With the family's default config in all but its sizes. None where that does not run."""
    with suppress(Exception):
        usual = transformers.AutoConfig.for_model(family).get_text_config()
        sizes = {name: size for name, size in SMALL.items() if name in vars(usual)}
        if "qk_rope_head_dim" in sizes:
            sizes.pop("head_dim", None)
        ids = {name: 256 for name in ("pad_token_id", "bos_token_id", "eos_token_id") if getattr(usual, name, None)}
        config = type(usual)(**sizes | ids | _ALSO.get(family, {}))
        with torch.device("meta"):
            if transformers.AutoModelForCausalLM.from_config(config).num_parameters() > _MOST_WEIGHTS:
                return None
        torch.manual_seed(0)
        network = transformers.AutoModelForCausalLM.from_config(config).float().eval()
        with torch.no_grad():
            ids = torch.arange(16).view(2, 8)
            assert network(input_ids=ids, labels=ids).logits.shape[:2] == ids.shape
        return network
    return None


FAMILIES = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
