//! How the providers that LiteLLM knows by a prefix are reached by our drivers.

/// The prefix of a `model`, and what LiteLLM assumes for it where the config says nothing.
pub(super) struct Provider {
    pub(super) prefix: &'static str,
    pub(super) driver: &'static str,
    pub(super) url: Option<&'static str>,
    pub(super) key_variable: Option<&'static str>,
}

const fn hosted(prefix: &'static str, url: &'static str, key_variable: &'static str) -> Provider {
    Provider { prefix, driver: "openai", url: Some(url), key_variable: Some(key_variable) }
}

const fn engine(prefix: &'static str, driver: &'static str, url: Option<&'static str>) -> Provider {
    Provider { prefix, driver, url, key_variable: None }
}

const PROVIDERS: &[Provider] = &[
    hosted("openai", "https://api.openai.com", "OPENAI_API_KEY"),
    hosted("azure", "${AZURE_API_BASE}", "AZURE_API_KEY"),
    hosted("anthropic", "https://api.anthropic.com", "ANTHROPIC_API_KEY"),
    hosted("gemini", "https://generativelanguage.googleapis.com", "GEMINI_API_KEY"),
    hosted("mistral", "https://api.mistral.ai", "MISTRAL_API_KEY"),
    hosted("groq", "https://api.groq.com/openai", "GROQ_API_KEY"),
    hosted("cerebras", "https://api.cerebras.ai", "CEREBRAS_API_KEY"),
    hosted("xai", "https://api.x.ai", "XAI_API_KEY"),
    hosted("openrouter", "https://openrouter.ai/api", "OPENROUTER_API_KEY"),
    hosted("deepseek", "https://api.deepseek.com", "DEEPSEEK_API_KEY"),
    hosted("together_ai", "https://api.together.xyz", "TOGETHERAI_API_KEY"),
    hosted("fireworks_ai", "https://api.fireworks.ai/inference", "FIREWORKS_AI_API_KEY"),
    hosted("sambanova", "https://api.sambanova.ai", "SAMBANOVA_API_KEY"),
    hosted("nvidia_nim", "https://integrate.api.nvidia.com", "NVIDIA_NIM_API_KEY"),
    engine("hosted_vllm", "vllm", Some("${HOSTED_VLLM_API_BASE}")),
    engine("ollama", "ollama", Some("http://localhost:11434")),
    engine("ollama_chat", "ollama", Some("http://localhost:11434")),
    engine("lm_studio", "openai", Some("${LM_STUDIO_API_BASE}")),
    engine("llamafile", "openai", Some("http://127.0.0.1:8080")),
    engine("huggingface", "tgi", None),
    engine("litellm_proxy", "openai", None),
    engine("openai_like", "openai", None),
    engine("custom_openai", "openai", None),
];

/// The families that LiteLLM knows without a prefix.
const FAMILIES: [(&str, &str); 7] = [
    ("gpt-", "openai"),
    ("chatgpt-", "openai"),
    ("o1", "openai"),
    ("o3", "openai"),
    ("o4", "openai"),
    ("text-embedding-", "openai"),
    ("claude-", "anthropic"),
];

/// Returns the provider of a `model`, and the model's name there. `named` is its `custom_llm_provider`.
pub(super) fn split<'a>(model: &'a str, named: Option<&str>) -> Result<(&'static Provider, &'a str), String> {
    let (prefix, name) = match (named, model.split_once('/')) {
        (Some(named), Some((prefix, name))) if named == prefix => (prefix, name),
        (Some(named), _) => (named, model),
        (None, Some(parts)) => parts,
        (None, None) => {
            let family = FAMILIES.iter().find(|(start, _)| model.starts_with(start));
            (family.ok_or("its `model` names no provider; write one before it, such as openai/")?.1, model)
        }
    };
    let provider = PROVIDERS.iter().find(|provider| provider.prefix.eq_ignore_ascii_case(prefix));
    Ok((provider.ok_or_else(|| format!("there is no driver for the provider {prefix:.40}"))?, name))
}
