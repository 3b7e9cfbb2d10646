//! Reading config.json, as transformers 4 and 5 write it.

use anyhow::{Result, bail, ensure};
use decoder::Config;
use serde::Deserialize;
use serde_json::Value;

/// The fields that bear on the result. One that is missing or null has transformers' default.
#[derive(Deserialize)]
struct Llama {
    vocab_size: u32,
    num_hidden_layers: u32,
    hidden_size: u32,
    intermediate_size: u32,
    num_attention_heads: u32,
    num_key_value_heads: Option<u32>,
    head_dim: Option<u32>,
    max_position_embeddings: Option<u32>,
    rms_norm_eps: Option<f32>,
    tie_word_embeddings: Option<bool>,
    hidden_act: Option<String>,
    attention_bias: Option<bool>,
    mlp_bias: Option<bool>,
    quantization_config: Option<Value>,
    eos_token_id: Option<Tokens>,
    // Version 4 writes the first two, and version 5 the third.
    rope_theta: Option<f32>,
    rope_scaling: Option<Rope>,
    rope_parameters: Option<Rope>,
}

#[derive(Deserialize)]
struct Rope {
    rope_theta: Option<f32>,
    rope_type: Option<String>,
    /// The older name of `rope_type`. Some files have both.
    r#type: Option<String>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "eos_token_id must be a token or a list of tokens")]
enum Tokens {
    One(u32),
    Many(Vec<u32>),
}

/// The model's shape, and the tokens that end a text.
pub(crate) fn parse(json: &Value) -> Result<(Config, Vec<u32>)> {
    // This comes first, as other architectures have other fields.
    let model_type = &json["model_type"];
    ensure!(
        model_type == "llama",
        "its model_type is {model_type}, and only \"llama\" is supported"
    );
    let llama = Llama::deserialize(json)?;

    if let Some(activation) = llama.hidden_act.filter(|name| name != "silu") {
        bail!("its hidden_act is {activation:?}, and only \"silu\" is supported");
    }
    ensure!(
        llama.attention_bias != Some(true),
        "it has attention_bias, and biases are not supported"
    );
    ensure!(llama.mlp_bias != Some(true), "it has mlp_bias, and biases are not supported");
    ensure!(llama.quantization_config.is_none(), "quantized weights are not supported");
    let ropes = || llama.rope_scaling.iter().chain(&llama.rope_parameters);
    let mut rope_types = ropes().flat_map(|rope| rope.rope_type.iter().chain(&rope.r#type));
    if let Some(scaling) = rope_types.find(|name| *name != "default") {
        bail!("it has rope scaling of type {scaling:?}, and rope scaling is not supported");
    }

    let heads = llama.num_attention_heads;
    let config = Config {
        vocabulary: llama.vocab_size,
        layers: llama.num_hidden_layers,
        hidden_size: llama.hidden_size,
        intermediate_size: llama.intermediate_size,
        heads,
        kv_heads: llama.num_key_value_heads.unwrap_or(heads),
        head_size: llama.head_dim.or(llama.hidden_size.checked_div(heads)).unwrap_or(0),
        max_context: llama.max_position_embeddings.unwrap_or(2048),
        norm_epsilon: llama.rms_norm_eps.unwrap_or(1e-6),
        rope_theta: ropes().find_map(|rope| rope.rope_theta).or(llama.rope_theta).unwrap_or(1e4),
        tied_embeddings: llama.tie_word_embeddings.unwrap_or(false),
    };
    config.validate()?;
    let end_tokens = match llama.eos_token_id {
        None => Vec::new(),
        Some(Tokens::One(token)) => vec![token],
        Some(Tokens::Many(tokens)) => tokens,
    };
    Ok((config, end_tokens))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn smollm2(more: Value) -> Value {
        let mut json = json!({
            "model_type": "llama", "vocab_size": 49152, "num_hidden_layers": 30,
            "hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9,
        });
        json.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
        json
    }

    #[test]
    fn transformers_4_and_5_describe_the_same_model() -> Result<()> {
        let four = smollm2(json!({
            "num_key_value_heads": 3, "max_position_embeddings": 8192, "rms_norm_eps": 1e-5,
            "tie_word_embeddings": true, "eos_token_id": 2,
            "rope_theta": 100000, "rope_scaling": null,
        }));
        let five = smollm2(json!({
            "num_key_value_heads": 3, "max_position_embeddings": 8192, "rms_norm_eps": 1e-5,
            "tie_word_embeddings": true, "eos_token_id": [2, 7], "head_dim": 64,
            "rope_parameters": { "rope_theta": 100000.0, "rope_type": "default" },
        }));
        assert_eq!(parse(&four)?, (Config::SMOLLM2_135M, vec![2]));
        assert_eq!(parse(&five)?, (Config::SMOLLM2_135M, vec![2, 7]));
        Ok(())
    }

    #[test]
    fn missing_fields_have_transformers_defaults() -> Result<()> {
        let expected = Config {
            kv_heads: 9,
            max_context: 2048,
            norm_epsilon: 1e-6,
            rope_theta: 1e4,
            tied_embeddings: false,
            ..Config::SMOLLM2_135M
        };
        assert_eq!(parse(&smollm2(json!({})))?.0, expected);
        Ok(())
    }
}
